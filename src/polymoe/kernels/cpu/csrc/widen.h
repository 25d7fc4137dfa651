// Turns the codes of a packed weight into values, a few rows at a time. The products then read those rows as they read
// any weight's, so they give the same bits as on the widened weight.
#pragma once
#include "vector.h"

// The rows that are fetched ahead of those being widened.
#define ROWS_AHEAD 8

typedef struct {
    int64_t number, row, column;
} position;

static position position_of(const matrix *m) {
    const int64_t offset = m->data - (const char *)m->packing, inside = offset % m->matrix_bytes;
    return (position){offset / m->matrix_bytes, inside / m->row_bytes, inside % m->row_bytes / size_of(m->type)};
}

INLINE const char *row_in(const stack *s, position at) {
    return s->data + at.number * s->matrix_bytes + at.row * s->row_bytes;
}

INLINE int64_t code_bytes(int64_t format, uint64_t count) { return format == FP8 ? count : (count + 1) / 2; }

INLINE vector load_scale(const char *row, int64_t type, int64_t group) {
    if (type == EXPONENT) {
        const uint32_t exponent = (uint8_t)row[group], is_extreme = (uint8_t)(exponent + 1) < 2;
        return (vector)((bits){0} + (exponent << 23 | is_extreme << 22));  // 0 is subnormal, and 255 is NaN
    }
    if (type == FLOAT32) {
        float scale;
        memcpy(&scale, row + 4 * group, 4);
        return splat(scale);
    }
    uint16_t scale;
    memcpy(&scale, row + 2 * group, 2);
    if (type == BFLOAT16) return (vector)(((bits){0} + scale) << 16);
    return __builtin_convertvector((halves)((short_bits){0} + scale), vector);
}

static const float NIBBLES[][16] = {
    [MXFP4] = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6, -0.0f, -0.5f, -1, -1.5f, -2, -3, -4, -6},
    [INT4] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15},
};
#define INT4_ZERO 8.0f

// Gives the values in fp16, divided by 256. That lines the two formats' subnormal values up.
INLINE void fp8_to_halves(char *to, const char *codes) {
    int8_t bytes __attribute__((vector_size(RUN)));
    memcpy(&bytes, codes, RUN);
    typedef uint16_t run_bits __attribute__((vector_size(2 * RUN)));
    run_bits b = __builtin_convertvector(bytes, run_bits) << 7;
    b ^= (b + 0x80) & 0x4000;  // that bit has a copy of the sign. It becomes 1 for NaN, whose sum carries, and else 0.
    memcpy(to, &b, sizeof b);
}

typedef struct {
    const char *codes, *scales, *zeros;
} packed_row;

INLINE packed_row packed_row_at(const packing *p, position at) {
    return (packed_row){row_in(&p->codes, at), row_in(&p->scales, at), p->zeros.data ? row_in(&p->zeros, at) : NULL};
}

// What a group's codes share.
typedef struct {
    vector scale, zero;
} scaling;

INLINE scaling scaling_of(const packed_row *row, int64_t scale_type, int64_t group, const int64_t format) {
    const vector zero = format == INT4 && row->zeros ? splat((uint8_t)row->zeros[group]) : splat(INT4_ZERO);
    return (scaling){load_scale(row->scales, scale_type, group), zero};
}

INLINE void widen_run(char *to, const char *codes, scaling by, const int64_t format, const int64_t type) {
    char table[2 * 16], unscaled[2 * RUN];
    if (format == FP8) {
        fp8_to_halves(unscaled, codes);
#define VALUES(j) (load(unscaled, FLOAT16, j, LANES) * 256.0f * by.scale)
        UNROLLED for (int j = 0; j < RUN; j += 2 * LANES) store_two(to, type, j, VALUES(j), VALUES(j + LANES));
        return;
    }
    // Only 16 values can occur, so those are scaled and rounded. In fp32 they would not fit the table.
    const bool is_fp32 = type == FLOAT32;
    UNROLLED for (int j = 0; j < 16; j += LANES) {
        vector values = load((const char *)NIBBLES[format], FLOAT32, j, LANES);
        if (format == INT4) values -= by.zero;
        if (is_fp32) store(table, BFLOAT16, j, LANES, values);
        else store(table, type, j, LANES, values * by.scale);
    }
    look_up_nibbles(is_fp32 ? unscaled : to, table, codes);
    UNROLLED for (int j = 0; is_fp32 && j < RUN; j += LANES)
        store(to, FLOAT32, j, LANES, load(unscaled, BFLOAT16, j, LANES) * by.scale);
}

INLINE void widen_as(const packing p, position at, const matrix to, const int64_t format, const int64_t type) {
    const int64_t first_group = at.column / p.group, ahead = ROWS_AHEAD * p.codes.row_bytes;
    const int64_t rest = to.columns % RUN, edge = at.column + to.columns - rest;
    for (int64_t number = 0; number < to.rows; number++, at.row++) {
        const packed_row row = packed_row_at(&p, at);
        const char *codes = row.codes + code_bytes(format, at.column);
        char *out = to.data + number * to.row_bytes;
        for (int64_t group = first_group, column = at.column; column < edge; group++) {
            const scaling by = scaling_of(&row, p.scale_type, group, format);
            const int64_t end = min((group + 1) * p.group, edge);
            _Pragma("GCC unroll 1") do {
                __builtin_prefetch(codes + ahead);
                widen_run(out, codes, by, format, type);
                codes += code_bytes(format, RUN), out += RUN * size_of(type);
            } while ((column += RUN) < end);
        }
        if (!rest) continue;
        char last_codes[RUN] = {0}, last_values[4 * RUN];  // the codes may end where a file does
        memcpy(last_codes, codes, code_bytes(format, rest));
        widen_run(last_values, last_codes, scaling_of(&row, p.scale_type, edge / p.group, format), format, type);
        memcpy(out, last_values, rest * size_of(type));
    }
}

// Runs a statement with the constants `format` and `type`.
#define FOR_FORMAT_AND_TYPE(format_value, type_value, ...) \
    if ((format_value) == MXFP4) WITH_FORMAT(MXFP4, FOR_TYPE(type_value, __VA_ARGS__)) \
    else if ((format_value) == INT4) WITH_FORMAT(INT4, FOR_TYPE(type_value, __VA_ARGS__)) \
    else WITH_FORMAT(FP8, FOR_TYPE(type_value, __VA_ARGS__))
#define WITH_FORMAT(value, ...) \
    { \
        const int64_t format = value; \
        __VA_ARGS__ \
    }

// Fills `to` with the values from `at` on, whose column is a multiple of RUN.
static __attribute__((noinline)) void widen(const packing *p, position at, const matrix *to) {
    FOR_FORMAT_AND_TYPE(p->format, to->type, widen_as(*p, at, *to, format, type))
}

INLINE int64_t widened_floats(int64_t rows, int64_t columns) { return rows * (round_up(columns, RUN) + 2 * RUN); }

// Returns a matrix with the values of the packed `m`, which lie in `buffer`.
static matrix widened(const matrix *m, float *buffer) {
    position at = position_of(m);
    const int64_t size = size_of(m->type), skipped = at.column % RUN;
    at.column -= skipped;
    const int64_t in_runs = round_up(skipped + m->columns, RUN);
    const int64_t columns = min(in_runs, m->row_bytes / size - at.column);
    const int64_t row_bytes = (in_runs + RUN) * size;  // the extra run spreads the rows over the cache's sets
    matrix wide = {(char *)buffer, m->type, m->rows, columns, row_bytes, 0, m->is_transposed, NULL, NULL};
    widen(m->packing, at, &wide);
    wide.data += skipped * size, wide.columns = m->columns;
    return wide;
}
