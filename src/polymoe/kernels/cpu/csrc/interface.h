// The kernel's whole interface, which library.py mirrors. It knows nothing of PyTorch.
#pragma once
#include <stdint.h>

enum type { FLOAT32, BFLOAT16, FLOAT16, EXPONENT };  // only scales have the last
enum format { MXFP4, INT4, FP8 };
enum function { IDENTITY, SILU, GELU, GELU_TANH, RELU, RELU2, CLAMPED_SWIGLU };

typedef struct {
    const char *data;
    int64_t row_bytes, matrix_bytes;
} stack;

// The parts of packed.py's `PackedWeight`, with any alignment. `zeros` may be absent.
typedef struct {
    int64_t format, scale_type;
    int64_t group;  // a multiple of RUN
    stack codes, scales, zeros;
} packing;

// A matrix, or one for each expert or head. Without `data` it is absent.
typedef struct {
    char *data;
    int64_t type;
    int64_t rows, columns;  // as stored, with a row's values side by side
    int64_t row_bytes, matrix_bytes;
    int64_t is_transposed;  // it stands for the transpose of what is stored
    const int64_t *index;   // if given, row i is the stored row index[i]
    // If given, the other fields describe dense values that do not exist, as if they began at this address. So such a
    // matrix is cut like any other, and only widen.h reads it.
    const packing *packing;
} matrix;

// The entry points of PyTorch's OpenMP runtime. A pool of our own would compete with its spinning workers.
typedef struct {
    void (*parallel)(void (*)(void *), void *, unsigned threads, unsigned flags);
    void (*barrier)(void);
    int (*rank)(void);
    int (*size)(void);
    int64_t threads;
} openmp;

// out = start + left · rightᵀ
typedef struct {
    matrix left, right, start, out;
} product;

enum { WEIGHT, BIAS, LORA_A, LORA_B, PARTS };

typedef struct {
    matrix weights[PARTS], gradients[PARTS];  // [out, in] for each expert; a bias has one column
    matrix low, grad_low;                     // [R, L], times LoRA's scale
    double lora_scale;
} projection;

// Either projection may be absent, so that the caller can apply an activation of its own between two calls.
// The matrices of R rows are in the order of `choice`. Those that are absent live only in scratch memory.
typedef struct {
    int64_t experts, tokens, choices;
    const int64_t *ends;    // [E], where each expert's rows stop; without it, one expert has all tokens
    const int64_t *choice;  // [R], each row's place in [N, K]; absent with `ends`
    const float *routing;   // [N, K]
    float *grad_routing;    // [N, K]
    int64_t function, is_gated;
    double alpha, limit;  // of CLAMPED_SWIGLU
    projection up, down;
    matrix x, grad_y;      // [N, H]
    matrix pre, grad_pre;  // [R, P]
    matrix act;            // [R, I], times the routing weight
    matrix rows, total;    // the output, or the gradient of x: [R, H], and its sum over each token's choices
} layer;

// A query's largest score, and the sum over its keys of e^(score − peak).
typedef struct {
    float peak, total;
} softmax;

// The matrices are [tokens, head size] for each head, and none is transposed. With `grad_out` it runs backward.
typedef struct {
    int64_t heads, groups;  // `groups` neighbouring heads share one head of keys and values
    double scale;
    const char *sees;  // [queries, keys]; without it, query i sees the keys up to i
    softmax *rows;     // [heads, queries], which forward writes and backward reads
    matrix query, key, value, out, grad_out, grad_query;
    matrix grad_key, grad_value;  // in fp32, and added to
} attention;

// Each returns 0, or 1 if there was no memory for scratch space.
#define EXPORT __attribute__((visibility("default")))
EXPORT int polymoe_forward(const openmp *, const layer *);
EXPORT int polymoe_backward(const openmp *, const layer *);
EXPORT int polymoe_multiply(const openmp *, const product *, int64_t count);
EXPORT int polymoe_widen(const openmp *, const matrix *packed, const matrix *out, int64_t count);
EXPORT int polymoe_attend(const openmp *, const attention *);
