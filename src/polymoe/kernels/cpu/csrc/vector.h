// The vector type, and all that depends on the instruction set. The build gives LANES, and PAIRS, which is 1 where a
// 32-bit word of an operand holds two bf16 values and 0 where it holds one fp32 value.
#pragma once
#include <immintrin.h>
#include <stdbool.h>
#include <string.h>

#include "interface.h"

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#define PER_WORD (PAIRS + 1)

typedef float vector __attribute__((vector_size(4 * LANES)));
typedef int32_t mask __attribute__((vector_size(4 * LANES)));
typedef uint32_t bits __attribute__((vector_size(4 * LANES)));
typedef uint16_t short_bits __attribute__((vector_size(2 * LANES)));
typedef uint8_t flags __attribute__((vector_size(LANES)));
typedef _Float16 halves __attribute__((vector_size(2 * LANES)));

#if LANES == 8
#define EACH_LANE(F, x) F(0, x), F(1, x), F(2, x), F(3, x), F(4, x), F(5, x), F(6, x), F(7, x)
#else
#define EACH_LANE(F, x) \
    F(0, x), F(1, x), F(2, x), F(3, x), F(4, x), F(5, x), F(6, x), F(7, x), F(8, x), F(9, x), F(10, x), F(11, x), \
        F(12, x), F(13, x), F(14, x), F(15, x)
#endif
#define SHUFFLE(a, b, F, x) __builtin_shufflevector(a, b, EACH_LANE(F, x))

INLINE int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
INLINE int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
INLINE int64_t size_of(int64_t type) { return type == FLOAT32 ? 4 : 2; }

// Runs a statement with `type` as a constant, so that the compiler makes a version for each.
#define FOR_TYPE(value, ...) \
    switch (value) { \
    case FLOAT32: { \
        const int64_t type = FLOAT32; \
        __VA_ARGS__; \
        break; \
    } \
    case BFLOAT16: { \
        const int64_t type = BFLOAT16; \
        __VA_ARGS__; \
        break; \
    } \
    default: { \
        const int64_t type = FLOAT16; \
        __VA_ARGS__; \
    } \
    }

#define SAME(lane, x) x
INLINE vector splat(float value) { return (vector){EACH_LANE(SAME, value)}; }
INLINE vector where(mask is, vector a, vector b) { return (vector)((is & (mask)a) | (~is & (mask)b)); }

#define PARTNER(lane, distance) ((lane) ^ (distance))
INLINE float sum_lanes(vector v) {
#if LANES == 16
    v += SHUFFLE(v, v, PARTNER, 8);
#endif
    v += SHUFFLE(v, v, PARTNER, 4);
    v += SHUFFLE(v, v, PARTNER, 2);
    return v[0] + v[1];
}

INLINE vector larger(vector a, vector b) { return where(a > b, a, b); }
INLINE float largest_lane(vector v) {
#if LANES == 16
    v = larger(v, SHUFFLE(v, v, PARTNER, 8));
#endif
    v = larger(v, SHUFFLE(v, v, PARTNER, 4));
    v = larger(v, SHUFFLE(v, v, PARTNER, 2));
    return v[0] > v[1] ? v[0] : v[1];
}

#ifdef __AVX512BF16__
INLINE short_bits to_bf16(vector v) { return (short_bits)_mm512_cvtneps_pbh(v); }
INLINE vector add_pairs(vector sum, vector a, vector b) { return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b); }
#else
// The same two instructions spelled out. Rounding is to the nearest, with ties to even.
INLINE short_bits to_bf16(vector v) {
    bits b = (bits)v, rounded = b + 0x7fff + (b >> 16 & 1);
    return __builtin_convertvector((bits)where(v == v, (vector)rounded, (vector)(b | 0x400000)) >> 16, short_bits);
}
INLINE vector add_pairs(vector sum, vector a, vector b) {
    sum += (vector)((bits)a & 0xffff0000) * (vector)((bits)b & 0xffff0000);
    return sum + (vector)((bits)a << 16) * (vector)((bits)b << 16);
}
#endif

INLINE vector add_product(vector sum, vector a, vector b) { return PAIRS ? add_pairs(sum, a, b) : sum + a * b; }

// Copies at most `whole` bytes, of which the usual case is one instruction.
INLINE void copy(void *to, const void *from, int64_t bytes, int64_t whole) {
    if (__builtin_expect(bytes >= whole, 1)) memcpy(to, from, whole);
    else if (2 * bytes == whole) memcpy(to, from, whole / 2);
    else if (bytes > 0) memcpy(to, from, bytes);
}

// The detour for a partial vector keeps a whole one in its register.
#define READ(result, from, bytes) \
    if (__builtin_expect((bytes) >= (int64_t)sizeof result, 1)) memcpy(&result, from, sizeof result); \
    else { \
        __typeof__(result) part = {0}; \
        copy(&part, from, bytes, sizeof part); \
        result = part; \
    }

// Reads up to `count` values from `column` on. Further lanes are zero.
INLINE vector load(const char *row, int64_t type, int64_t column, int64_t count) {
    if (type == FLOAT32) {
        vector v;
        READ(v, row + 4 * column, 4 * count);
        return v;
    }
    short_bits s;
    READ(s, row + 2 * column, 2 * count);
    if (type == FLOAT16) return __builtin_convertvector((halves)s, vector);
    return (vector)(__builtin_convertvector(s, bits) << 16);
}

INLINE void store(char *row, int64_t type, int64_t column, int64_t count, vector v) {
    if (type == FLOAT32) return copy(row + 4 * column, &v, 4 * count, sizeof v);
    short_bits s = type == FLOAT16 ? (short_bits) __builtin_convertvector(v, halves) : to_bf16(v);
    copy(row + 2 * column, &s, 2 * count, sizeof s);
}

// Stores two whole vectors side by side.
INLINE void store_two(char *row, int64_t type, int64_t column, vector first, vector second) {
#ifdef __AVX512BF16__
    if (type == BFLOAT16) return _mm512_storeu_si512(row + 2 * column, (__m512i)_mm512_cvtne2ps_pbh(second, first));
#endif
    store(row, type, column, LANES, first);
    store(row, type, column + LANES, LANES, second);
}

INLINE short_bits load_bf16(const char *row, int64_t type, int64_t column, int64_t count) {
    if (type != BFLOAT16) return to_bf16(load(row, type, column, count));
    short_bits s;
    READ(s, row + 2 * column, 2 * count);
    return s;
}

#define FROM(lane, first) ((first) + (lane))
// Products read all values through this function, so weights are converted in cache and never as a whole.
// A word is made of neighbours in `row`, or if `is_across`, of the values at one column of `row` and `next_row`.
INLINE vector load_words(const char *row, const char *next_row, bool is_across, int64_t type, int64_t column,
                         int64_t count) {
    if (!PAIRS) return load(row, type, column, count);
    if (!is_across && type == BFLOAT16) {
        vector v;
        READ(v, row + 2 * column, 2 * count);
        return v;
    }
    short_bits first = load_bf16(row, type, column, count), second = {0};
    if (!is_across) {
        second = load_bf16(row, type, column + LANES, count - LANES);
        return (vector)__builtin_shufflevector(first, second, EACH_LANE(FROM, 0), EACH_LANE(FROM, LANES));
    }
    if (next_row) second = load_bf16(next_row, type, column, count);
    return (vector)(__builtin_convertvector(first, bits) | __builtin_convertvector(second, bits) << 16);
}

// Codes are widened in runs of this many, which share a scale.
#define RUN 32

// Writes the 16-bit entry of `table` for each nibble of a run, with a byte's low nibble first.
INLINE void look_up_nibbles(char *to, const char *table, const char *codes) {
    const __m128i bytes = _mm_loadu_si128((const __m128i *)codes);
    const __m256i entries = _mm256_loadu_si256((const __m256i *)table);
#ifdef __AVX512BW__
    const bits spread = (bits)_mm512_cvtepu8_epi32(bytes), nibbles = (spread | spread << 12) & 0x000f000f;
    _mm512_storeu_si512(to, _mm512_permutexvar_epi16((__m512i)nibbles, _mm512_castsi256_si512(entries)));
#else
    // AVX2 looks up only bytes, and only within 128 bits. So the entries' low and high bytes get a table each.
    const __m128i evens_first = _mm_setr_epi8(0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15);
    const __m256i sorted = _mm256_shuffle_epi8(entries, _mm256_broadcastsi128_si256(evens_first));
    const __m256i spread = _mm256_permute4x64_epi64(_mm256_cvtepu8_epi16(bytes), 0xd8);
    const __m256i nibbles = (spread | _mm256_slli_epi16(spread, 4)) & _mm256_set1_epi8(15);
    const __m256i low = _mm256_shuffle_epi8(_mm256_permute4x64_epi64(sorted, 0x88), nibbles);
    const __m256i high = _mm256_shuffle_epi8(_mm256_permute4x64_epi64(sorted, 0xdd), nibbles);
    _mm256_storeu_si256((__m256i *)to, _mm256_unpacklo_epi8(low, high));
    _mm256_storeu_si256((__m256i *)to + 1, _mm256_unpackhi_epi8(low, high));
#endif
}

// Each shuffle is one instruction: the first two kinds stay within 128 bits, and the third moves whole groups of them.
#define ZIP_ONES(lane, high) (((lane) & ~3) + 2 * (high) + ((lane) >> 1 & 1) + ((lane) & 1) * LANES)
#define ZIP_TWOS(lane, high) (((lane) & ~3) + 2 * (high) + ((lane) & 1) + ((lane) >> 1 & 1) * LANES)
#define UNZIP_FOURS(lane, high) (2 * ((lane) & ~3) + 4 * (high) + ((lane) & 3))
INLINE void transpose(vector v[LANES]) {
    UNROLLED for (int i = 0; i < LANES; i += 4) {
        vector a = SHUFFLE(v[i], v[i + 1], ZIP_ONES, 0), b = SHUFFLE(v[i + 2], v[i + 3], ZIP_ONES, 0);
        vector c = SHUFFLE(v[i], v[i + 1], ZIP_ONES, 1), d = SHUFFLE(v[i + 2], v[i + 3], ZIP_ONES, 1);
        v[i] = SHUFFLE(a, b, ZIP_TWOS, 0), v[i + 1] = SHUFFLE(a, b, ZIP_TWOS, 1);
        v[i + 2] = SHUFFLE(c, d, ZIP_TWOS, 0), v[i + 3] = SHUFFLE(c, d, ZIP_TWOS, 1);
    }
    UNROLLED for (int distance = 4; distance < LANES; distance *= 2) {
        UNROLLED for (int i = 0; i < LANES; i++) {
            if (i & distance) continue;
            vector a = v[i], b = v[i + distance];
            v[i] = SHUFFLE(a, b, UNZIP_FOURS, 0), v[i + distance] = SHUFFLE(a, b, UNZIP_FOURS, 1);
        }
    }
}
