// The innermost loops of a product.
#pragma once
#include "pack.h"

// Walks over the weights that will be packed next, so that memory delivers them while tiles compute.
typedef struct {
    const char *at, *end;
    int64_t rows, bytes, row_bytes, pace;  // `pace` cache lines for every LANES words
} prefetcher;

INLINE void prefetch(prefetcher *p) {
    for (int64_t i = 0; i < p->pace; i++) {
        __builtin_prefetch(p->at, 0, 2);
        if ((p->at += CACHE_LINE) < p->end) continue;
        p->end += p->row_bytes, p->at = p->end - p->bytes;
        if (!--p->rows) p->pace = 0;
    }
}

// to = from + left · panel. `from` is in fp32 or absent, and `to` in fp32 or bf16.
typedef struct {
    const float *left, *panel;
    int64_t words;
    const char *from;
    char *to;
    int64_t from_bytes, to_bytes;
    bool is_bf16;
} tile;

INLINE void add_word(vector sums[TILE_ROWS][2], const float *left, const vector *right, const int rows,
                     const int vectors) {
    UNROLLED for (int i = 0; i < rows; i++) {
        vector value = splat(left[i * LANES]);
        UNROLLED for (int j = 0; j < vectors; j++) sums[i][j] = add_product(sums[i][j], value, right[j]);
    }
}

INLINE void run_tile_of(const tile *t, prefetcher *ahead, const int rows, const int vectors) {
    vector sums[TILE_ROWS][2];
    UNROLLED for (int i = 0; i < rows; i++) {
        UNROLLED for (int j = 0; j < vectors; j++) sums[i][j] = splat(0);
        __builtin_prefetch(t->to + i * t->to_bytes, 1);
    }
    const float *left = t->left;
    const vector *right = (const vector *)t->panel;
    prefetcher p = *ahead;
    int64_t words = t->words;
    for (; words >= LANES; words -= LANES, left += TILE_ROWS * LANES, right += 2 * LANES) {
        prefetch(&p);
        _Pragma("GCC unroll 4") for (int k = 0; k < LANES; k++) add_word(sums, left + k, right + 2 * k, rows, vectors);
    }
    _Pragma("GCC unroll 1") for (int k = 0; k < words; k++) add_word(sums, left + k, right + 2 * k, rows, vectors);
    *ahead = p;
    const tile ends = *t;
#define EACH_SUM UNROLLED for (int i = 0; i < rows; i++) UNROLLED for (int j = 0; j < vectors; j++)
    if (ends.from) EACH_SUM sums[i][j] += load(ends.from + i * ends.from_bytes, FLOAT32, j * LANES, LANES);
    if (ends.is_bf16) EACH_SUM store(ends.to + i * ends.to_bytes, BFLOAT16, j * LANES, LANES, sums[i][j]);
    else EACH_SUM store(ends.to + i * ends.to_bytes, FLOAT32, j * LANES, LANES, sums[i][j]);
}

static __attribute__((noinline)) void run_tile(const tile *t, prefetcher *ahead, int64_t rows, bool is_wide) {
#define TILE(n) \
    case n: return is_wide ? run_tile_of(t, ahead, n, 2) : run_tile_of(t, ahead, n, 1);
    switch (rows) {
        TILE(1) TILE(2) TILE(3) TILE(4) TILE(5) TILE(6)
#if LANES == 16
        TILE(7) TILE(8) TILE(9) TILE(10) TILE(11) TILE(12)
#endif
    }
}

// With as few rows as decoding has, packing the weights would cost more than using them. So they are read as they are
// stored, DOT_LINES of them at a time, and each sum is spread over a vector's lanes.
#define DOT_ROWS (LANES == 8 ? 3 : 6)
#define DOT_LINES 4

INLINE void add_dot_step(vector sums[DOT_ROWS][DOT_LINES], const vector *left, const char *const *lines, uint64_t k,
                         int64_t count, const int rows, const int64_t type) {
    left += k / (LANES * PER_WORD) * TILE_ROWS;
    UNROLLED for (int j = 0; j < DOT_LINES; j++) {
        vector words = load_words(lines[j], NULL, false, type, k, count);
        UNROLLED for (int i = 0; i < rows; i++) sums[i][j] = add_product(sums[i][j], left[i], words);
    }
}

INLINE void add_dots_of(float *out, const vector *left, const matrix *right, const int rows, const int64_t type) {
    const char *lines[DOT_LINES];
    vector sums[DOT_ROWS][DOT_LINES] = {0};
    UNROLLED for (int j = 0; j < DOT_LINES; j++) lines[j] = row_of(right, min(j, right->rows - 1));
    const int64_t depth = right->columns, step = LANES * PER_WORD, stride = max(step, CACHE_LINE / size_of(type));
    // The next lines usually follow in memory, and are fetched from their start to their end.
    const char *ahead = *lines + DOT_LINES * right->row_bytes;
    int64_t k = 0;
    for (; k + stride <= depth; k += stride) {
        UNROLLED for (int j = 0; j < DOT_LINES * stride * size_of(type) / CACHE_LINE; j++, ahead += CACHE_LINE)
            __builtin_prefetch(ahead, 0, 2);
        UNROLLED for (int j = 0; j < stride; j += step) add_dot_step(sums, left, lines, k + j, step, rows, type);
    }
    for (; k < depth; k += step) add_dot_step(sums, left, lines, k, depth - k, rows, type);
    UNROLLED for (int i = 0; i < rows; i++) {
        UNROLLED for (int j = 0; j < DOT_LINES; j++) out[i * TILE_COLUMNS + j] += sum_lanes(sums[i][j]);
    }
}

// Adds left · rightᵀ to a tile's worth of sums, for the first DOT_LINES lines of `right`.
static void add_dots(float *out, const float *left, const matrix *right, int64_t rows) {
#define DOTS(n) \
    case n: FOR_TYPE(right->type, add_dots_of(out, (const vector *)left, right, n, type)) break;
    switch (rows) {
        DOTS(1) DOTS(2) DOTS(3)
#if LANES == 16
        DOTS(4) DOTS(5) DOTS(6)
#endif
    }
}

INLINE void add_packed_dots_of(float *out, const vector *left, const matrix *right, const int64_t format,
                               const int64_t type) {
    const packing *p = right->packing;
    packed_row lines[DOT_LINES];
    vector sums[DOT_LINES] = {0};
    position at = position_of(right);
    UNROLLED for (int j = 0; j < DOT_LINES; j++, at.row++) lines[j] = packed_row_at(p, at);
    const char *ahead = lines->codes + ROWS_AHEAD * p->codes.row_bytes;
    const int64_t depth = right->columns, step = LANES * PER_WORD;
    for (int64_t k = 0, group = 0; k < depth; group++) {
        scaling scalings[DOT_LINES];
        UNROLLED for (int j = 0; j < DOT_LINES; j++) scalings[j] = scaling_of(&lines[j], p->scale_type, group, format);
        for (const int64_t end = min(k + p->group, depth); k < end; k += RUN, left += RUN / step * TILE_ROWS) {
            UNROLLED for (int j = 0; j < DOT_LINES * code_bytes(format, RUN) / CACHE_LINE; j++, ahead += CACHE_LINE)
                __builtin_prefetch(ahead);
            UNROLLED for (int j = 0; j < DOT_LINES; j++) {
                char values[4 * RUN];
                widen_run(values, lines[j].codes + code_bytes(format, k), scalings[j], format, type);
                UNROLLED for (int i = 0; i < RUN / step; i++) {
                    const vector words = load_words(values, NULL, false, type, i * step, step);
                    sums[j] = add_product(sums[j], left[i * TILE_ROWS], words);
                }
            }
        }
    }
    UNROLLED for (int j = 0; j < DOT_LINES; j++) out[j] += sum_lanes(sums[j]);
}

// `add_dots` for codes. A single row uses each value once, so without an edge the values stay in registers.
static __attribute__((noinline)) void add_packed_dots(const team *t, float *out, const float *left, const matrix *right,
                                                      int64_t rows) {
    if (rows == 1 && right->rows == DOT_LINES && right->columns % RUN == 0) {
        FOR_FORMAT_AND_TYPE(right->packing->format, right->type,
                            add_packed_dots_of(out, (const vector *)left, right, format, type))
        return;
    }
    const matrix wide = widened(right, t->buffers[WIDENED]);
    add_dots(out, left, &wide, rows);
}
