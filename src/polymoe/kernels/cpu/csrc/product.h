// Matrix products by a team. The right operand, usually a weight, is packed a block at a time, and the block stays in
// the second-level cache while all rows pass over it.
#pragma once
#include "tile.h"

#define BLOCK_ROWS 384
#define BLOCK_WORDS 384
#define BLOCK_FLOATS 32768
#define BLOCK_COLUMNS 512

// Cuts `count` into equal parts of at most `most`, and returns their size.
static int64_t part_size(int64_t count, int64_t most, int64_t unit) {
    return count ? round_up(ceil_div(count, ceil_div(count, most)), unit) : unit;
}

// A transposed operand gets shallower and so wider blocks, since memory delivers long runs of a row faster.
static int64_t block_words(const matrix *right) {
    return part_size(words_of(right), right->is_transposed ? BLOCK_WORDS / 2 : BLOCK_WORDS, LANES);
}

static void size_products(schedule *s, int64_t rows, int64_t depth) {
    s->floats[PANELS] = BLOCK_FLOATS + BLOCK_COLUMNS / TILE_COLUMNS * panel_floats(0);
    s->floats[PARTIAL] = max(s->floats[PARTIAL], min(rows, BLOCK_ROWS) * (BLOCK_COLUMNS + LANES));
    s->floats[LEFT] = max(s->floats[LEFT], left_floats(min(rows, BLOCK_ROWS), depth));
}

typedef struct {
    const float *left;  // packed
    matrix right;
} term;

// out = factor · (start + the sum of the terms), with at most BLOCK_ROWS rows. `start` may be absent, or be `out`.
typedef struct {
    matrix out, start;
    float factor;
    int count;
    term terms[3];
} sum;

static matrix some_columns(matrix m, int64_t first, int64_t count) {
    return transposed(some_lines(transposed(m), first, count));
}

// Rows that are a power of two apart would all compete for a few of the cache's sets.
static int64_t spread(int64_t columns) { return round_up(columns, CACHE_LINE / 2) + CACHE_LINE / 4; }

static matrix scratch(const team *t, int buffer, int64_t rows, int64_t columns) {
    return some_columns(dense(t->buffers[buffer], rows, spread(columns)), 0, columns);
}

// Stores a tile that the fast path cannot: one at an edge, in fp16, or with a factor.
static void store_tile(const float *sums, const matrix *from, const matrix *to, float factor, range rows,
                       int64_t column) {
    for (int64_t row = rows.begin; row < rows.end; row++, sums += TILE_COLUMNS) {
        for (int64_t j = column; j < min(column + TILE_COLUMNS, to->columns); j += LANES) {
            vector v = *(const vector *)(sums + j - column);
            if (from->data) v += load(row_of(from, row), from->type, j, to->columns - j);
            store(row_of(to, row), to->type, j, to->columns - j, v * factor);
        }
    }
}

static prefetcher prefetcher_of(const matrix *next, int64_t steps) {
    if (next->index || next->rows <= 0 || next->columns <= 0 || !steps) return (prefetcher){0};
    const char *start = next->data;
    int64_t bytes = next->columns * size_of(next->type), row_bytes = next->row_bytes;
    if (next->packing) {
        const packing *p = next->packing;
        const position at = position_of(next);
        start = row_in(&p->codes, at) + code_bytes(p->format, at.column), row_bytes = p->codes.row_bytes;
        bytes = code_bytes(p->format, next->columns) + CACHE_LINE - 1;  // such short rows seldom begin with a line
    }
    const int64_t pace = ceil_div(next->rows * ceil_div(bytes, CACHE_LINE), steps);
    return (prefetcher){start, start + bytes, next->rows, bytes, row_bytes, pace};
}

// to = factor · (from + left · rightᵀ) on one block. `tile_step` is the distance between the left operand's tiles.
static void multiply_block(const team *t, const float *left, int64_t tile_step, const matrix *right, const matrix *next,
                           const matrix *from, const matrix *to, float factor) {
    const int64_t words = words_of(right), tiles = ceil_div(to->rows, TILE_ROWS) * ceil_div(to->columns, TILE_COLUMNS);
    const bool is_plain = factor == 1 && to->type != FLOAT16 && (!from->data || from->type == FLOAT32);
    pack_right(t, right);
    prefetcher ahead = prefetcher_of(next, tiles * (words / LANES));
    for (int64_t row = 0; row < to->rows; row += TILE_ROWS, left += tile_step) {
        const int64_t rows = min(TILE_ROWS, to->rows - row);
        const float *panel = t->buffers[PANELS];
        for (int64_t column = 0; column < to->columns; column += TILE_COLUMNS, panel += panel_floats(words)) {
            if (is_plain && column + TILE_COLUMNS <= to->columns) {
                const char *start = from->data ? row_of(from, row) + 4 * column : NULL;
                char *end = row_of(to, row) + size_of(to->type) * column;
                tile whole = {left, panel, words, start, end, from->row_bytes, to->row_bytes, to->type == BFLOAT16};
                run_tile(&whole, &ahead, rows, true);
                continue;
            }
            vector sums[TILE_ROWS][2];
            run_tile(&(tile){left, panel, words, NULL, (char *)sums, 0, sizeof *sums, false}, &ahead, rows,
                     to->columns - column > LANES);
            store_tile((const float *)sums, from, to, factor, (range){row, row + rows}, column);
        }
    }
}

static void multiply_in_blocks(const team *t, const sum *s, range rows, range columns) {
    int64_t deepest = LANES;
    for (int i = 0; i < s->count; i++) deepest = max(deepest, block_words(&s->terms[i].right));
    const int64_t most = min(BLOCK_FLOATS / deepest, BLOCK_COLUMNS) / TILE_COLUMNS * TILE_COLUMNS;
    const int64_t width = part_size(columns.end - columns.begin, most, TILE_COLUMNS), height = rows.end - rows.begin;
    for (int64_t column = columns.begin; column < columns.end; column += width) {
        const int64_t count = min(width, columns.end - column), next_count = min(width, columns.end - column - count);
        matrix out = some_columns(some_lines(s->out, rows.begin, height), column, count);
        matrix from = some_columns(some_lines(s->start, rows.begin, height), column, count);
        // Sums stay in fp32 and in cache until their last block.
        matrix partial = some_columns(dense(t->buffers[PARTIAL], height, width + LANES), 0, count);
        for (int i = 0; i < s->count; i++) {
            const matrix right = some_lines(s->terms[i].right, column, count);
            const int64_t words = words_of(&right), step = block_words(&right);
            const float *left = s->terms[i].left + left_floats(rows.begin, depth_of(&right));
            int64_t word = 0;
            do {  // once even without any depth, to write the result
                const bool is_deepest = word + step >= words, is_last = is_deepest && i == s->count - 1;
                matrix block = some_words(right, word, step), next = some_words(right, word + step, step);
                if (is_deepest && !i)
                    next = some_words(some_lines(s->terms[0].right, column + count, next_count), 0, step);
                multiply_block(t, left + word * TILE_ROWS, tile_floats(words), &block, &next, &from,
                               is_last ? &out : &partial, is_last ? s->factor : 1);
                from = partial;
            } while ((word += step) < words);
        }
    }
}

static void multiply_by_dots(const team *t, const sum *s, range columns) {
    for (int64_t column = columns.begin; column < columns.end; column += TILE_COLUMNS) {
        vector sums[DOT_ROWS][2] = {0};
        for (int i = 0; i < s->count; i++) {
            for (int64_t j = 0; j < min(TILE_COLUMNS, columns.end - column); j += DOT_LINES) {
                matrix lines = some_lines(s->terms[i].right, column + j, DOT_LINES);
                if (lines.packing) add_packed_dots(t, (float *)sums + j, s->terms[i].left, &lines, s->out.rows);
                else add_dots((float *)sums + j, s->terms[i].left, &lines, s->out.rows);
            }
        }
        store_tile((const float *)sums, &s->start, &s->out, s->factor, (range){0, s->out.rows}, column);
    }
}

static void multiply(const team *t, const sum *s) {
    range rows = {0, s->out.rows}, columns = {0, s->out.columns};
    bool by_dots = rows.end <= DOT_ROWS;
    for (int i = 0; i < s->count; i++) by_dots &= !s->terms[i].right.is_transposed;
    if (by_dots || columns.end >= t->size * TILE_COLUMNS) columns = share_of(t, columns.end, TILE_COLUMNS);
    else rows = share_of(t, rows.end, TILE_ROWS);
    if (by_dots) multiply_by_dots(t, s, columns);
    else if (rows.begin < rows.end) multiply_in_blocks(t, s, rows, columns);
    wait_for(t);
}

// Takes any number of rows, and a result in either layout.
static void multiply_whole(const team *t, product p) {
    if (p.out.is_transposed) p = (product){p.right, p.left, transposed(p.start), transposed(p.out)};
    const int64_t height = part_size(p.out.rows, BLOCK_ROWS, TILE_ROWS);
    for (int64_t row = 0; row < p.out.rows; row += height) {
        const float *left = pack_left(t, some_lines(p.left, row, height), LEFT);
        multiply(t, &(sum){some_lines(p.out, row, height), some_lines(p.start, row, height), 1, 1, {{left, p.right}}});
    }
}
