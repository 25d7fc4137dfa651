// Copies the operands of left · rightᵀ into the order in which a tile reads them. An operand has lines, which become
// the result's rows or columns, and a depth, which is summed over.
//
//   left:  [lines / TILE_ROWS][words / LANES][TILE_ROWS][LANES]
//   right: [lines / TILE_COLUMNS][words][TILE_COLUMNS], of which each outer part is a panel
#pragma once
#include "team.h"
#include "widen.h"

// A tile's sums take three quarters of the vector registers.
#define TILE_ROWS (LANES == 8 ? 6 : 12)
#define TILE_COLUMNS (2 * LANES)

INLINE int64_t lines_of(const matrix *m) { return m->is_transposed ? m->columns : m->rows; }
INLINE int64_t depth_of(const matrix *m) { return m->is_transposed ? m->rows : m->columns; }
INLINE int64_t words_of(const matrix *m) { return ceil_div(depth_of(m), PER_WORD); }
INLINE char *row_of(const matrix *m, int64_t row) { return m->data + (m->index ? m->index[row] : row) * m->row_bytes; }

INLINE matrix transposed(matrix m) {
    m.is_transposed = !m.is_transposed;
    return m;
}

static matrix one_of(matrix stack, int64_t number) {
    if (stack.data) stack.data += number * stack.matrix_bytes;
    return stack;
}

// Takes up to `count` lines from `first` on.
static matrix some_lines(matrix m, int64_t first, int64_t count) {
    if (!m.data) return m;
    if (m.is_transposed) m.data += first * size_of(m.type), m.columns = min(count, m.columns - first);
    else if (m.index) m.index += first, m.rows = min(count, m.rows - first);
    else m.data += first * m.row_bytes, m.rows = min(count, m.rows - first);
    return m;
}

static matrix some_words(matrix m, int64_t first, int64_t count) {
    return transposed(some_lines(transposed(m), first * PER_WORD, count * PER_WORD));
}

static matrix dense(float *data, int64_t rows, int64_t columns) {
    return (matrix){(char *)data, FLOAT32, rows, columns, 4 * columns, 0, false, NULL, NULL};
}

INLINE int64_t tile_floats(int64_t words) { return TILE_ROWS * round_up(words, LANES); }
// The extra cache line spreads the panels over the cache's sets.
INLINE int64_t panel_floats(int64_t words) { return TILE_COLUMNS * words + CACHE_LINE / 4; }
INLINE int64_t left_floats(int64_t lines, int64_t depth) {
    return ceil_div(lines, TILE_ROWS) * tile_floats(ceil_div(depth, PER_WORD));
}

// Where the `j`th vector goes: of line `i` on the left, and of word `i` on the right.
INLINE vector *place(float *to, bool is_left, int64_t words, uint64_t i, uint64_t j) {
    if (is_left) return (vector *)(to + i / TILE_ROWS * tile_floats(words) + (j * TILE_ROWS + i % TILE_ROWS) * LANES);
    return (vector *)(to + j / 2 * panel_floats(words) + i * TILE_COLUMNS + j % 2 * LANES);
}

// `m` may be a part of an operand, which has `words` in all.
INLINE void pack_as(const matrix m, float *to, const int64_t words, const bool is_left, const bool is_across,
                    const int64_t type) {
    const int64_t row_step = is_across ? PER_WORD : 1, step = LANES * PER_WORD / row_step;
    const int64_t height = ceil_div(m.rows, row_step), width = is_across ? m.columns : words;
    const int group = is_left == is_across ? LANES : 1;  // the rows that are read together, to transpose them
    for (int64_t first = 0; first < height; first += group) {
        const char *rows[LANES], *next_rows[LANES];
        UNROLLED for (int i = 0; i < group; i++) {
            int64_t row = min(first + i, height - 1) * row_step;
            rows[i] = row_of(&m, row);
            next_rows[i] = row_step > 1 && row + 1 < m.rows ? row_of(&m, row + 1) : NULL;
        }
#define WORDS(i, j, count) load_words(rows[i], next_rows[i], is_across, type, (j) * step, count)
#define PLACE(i, j) *place(to, is_left, words, i, j)
        // In each case, the first loop takes whole vectors and the second the edge.
        int64_t j = 0;
        if (group == 1) {
            const char *ahead = row_of(&m, min(first + 4, height - 1) * row_step);  // gathered rows lie anywhere
            for (const int64_t bytes = step * size_of(type); (j + 2) * step <= m.columns; j += 2) {
                for (int64_t at = 0; at < 2 * bytes; at += CACHE_LINE) __builtin_prefetch(ahead + j * bytes + at);
                PLACE(first, j) = WORDS(0, j, step);
                PLACE(first, j + 1) = WORDS(0, j + 1, step);
            }
            for (; j * step < m.columns; j++) PLACE(first, j) = WORDS(0, j, m.columns - j * step);
            continue;
        }
        for (vector v[LANES]; (j + 1) * step <= m.columns && first + LANES <= height; j++) {
            UNROLLED for (int i = 0; i < LANES; i++) v[i] = WORDS(i, j, step);
            transpose(v);
            UNROLLED for (int i = 0; i < LANES; i++) PLACE(j * LANES + i, first / LANES) = v[i];
        }
        for (vector v[LANES]; j * step < m.columns; j++) {
            for (int i = 0; i < LANES; i++) v[i] = WORDS(i, j, first + i < height ? m.columns - j * step : 0);
            transpose(v);
            for (int i = 0; i < min(LANES, width - j * LANES); i++) PLACE(j * LANES + i, first / LANES) = v[i];
        }
    }
}

static __attribute__((noinline)) void pack_values(const matrix *m, float *to, int64_t words) {
    FOR_TYPE(m->type,
             m->is_transposed ? pack_as(*m, to, words, false, true, type) : pack_as(*m, to, words, false, false, type))
}

// Packs `m` into the thread's panels. Codes go through a strip of LANES rows, which stays in the first-level cache.
static void pack_right(const team *t, const matrix *m) {
    float *to = t->buffers[PANELS];
    const int64_t words = words_of(m);
    if (!m->packing) return pack_values(m, to, words);
    for (int64_t row = 0; row < m->rows; row += LANES) {
        matrix strip = *m;
        strip.data = row_of(m, row), strip.rows = min(LANES, m->rows - row);
        strip = widened(&strip, t->buffers[WIDENED]);
        const int64_t word = m->is_transposed ? row / PER_WORD : 0, line = m->is_transposed ? 0 : row;
        pack_values(&strip, (float *)place(to, false, words, word, line / LANES), words);
    }
}

// Packs `m` into one of the team's buffers, and returns that.
static const float *pack_left(const team *t, matrix m, int buffer) {
    range mine = share_of(t, lines_of(&m), 3 * LANES);  // whole tiles and whole vectors
    matrix part = some_lines(m, mine.begin, mine.end - mine.begin);
    float *to = t->buffers[buffer] + left_floats(mine.begin, depth_of(&m));
    if (mine.begin < mine.end) {
        const int64_t words = words_of(&m);
        FOR_TYPE(m.type, m.is_transposed ? pack_as(part, to, words, true, true, type)
                                         : pack_as(part, to, words, true, false, type))
    }
    wait_for(t);
    return t->buffers[buffer];
}
