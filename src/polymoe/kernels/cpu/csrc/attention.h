// Attention, with whole heads as tasks. Scores exist for one block of queries and keys at a time, and stay in cache.
#pragma once
#include <float.h>

#include "activation.h"
#include "product.h"

#define BLOCK_QUERIES 96
#define BLOCK_KEYS 256

// Some of a head's queries, and the keys that they may see.
typedef struct {
    int64_t first;
    matrix query, key, value, out;
    softmax *rows;
} strip;

static strip strip_of(const attention *a, int64_t head, int64_t first, int64_t height) {
    const int64_t queries = lines_of(&a->query), keys = a->sees ? lines_of(&a->key) : first + height;
    return (strip){first,
                   some_lines(one_of(a->query, head), first, height),
                   some_lines(one_of(a->key, head / a->groups), 0, keys),
                   some_lines(one_of(a->value, head / a->groups), 0, keys),
                   some_lines(one_of(a->out, head), first, height),
                   a->rows + head * queries + first};
}

// Tells which of the keys from `key` on a query sees.
INLINE mask seen(const attention *a, int64_t query, int64_t key) {
    if (!a->sees) return (mask){EACH_LANE(FROM, 0)} <= (int32_t)(query - key);
    const int64_t keys = lines_of(&a->key);
    flags sees;
    READ(sees, a->sees + query * keys + key, keys - key);
    return __builtin_convertvector(sees, mask) != 0;
}

static matrix products_of(const team *t, matrix left, matrix right, int buffer) {
    const matrix out = scratch(t, buffer, lines_of(&left), lines_of(&right));
    multiply_whole(t, (product){left, right, {0}, out});
    return out;
}

// Turns a block's scores into weights that lack the division by their total, and returns the factor by which the
// weights of earlier blocks shrink.
static float add_to_softmax(const attention *a, softmax *row, vector *scores, int64_t query, range keys) {
    const int64_t count = ceil_div(keys.end - keys.begin, LANES);
    const float scale = a->scale;
    if (!keys.begin) *row = (softmax){-FLT_MAX, 0};
    vector peaks = splat(row->peak), totals = splat(0);
    for (int64_t j = 0; j < count; j++) {
        scores[j] = where(seen(a, query, keys.begin + j * LANES), scores[j] * scale, splat(-__builtin_inff()));
        peaks = larger(scores[j], peaks);
    }
    const float peak = largest_lane(peaks), shrink = exp_negative(splat(row->peak - peak))[0];
    for (int64_t j = 0; j < count; j++) totals += scores[j] = exp_negative(scores[j] - peak);
    *row = (softmax){peak, row->total * shrink + sum_lanes(totals)};
    return shrink;
}

static void scale_row(const matrix *from, const matrix *to, int64_t row, float factor) {
    for (int64_t j = 0, count = to->columns; count > 0; j += LANES, count -= LANES)
        store(row_of(to, row), to->type, j, count, load(row_of(from, row), FLOAT32, j, count) * factor);
}

static void forward_strip(const team *t, const attention *a, const strip *s) {
    const matrix sums = scratch(t, HEAD_SUMS, s->out.rows, s->out.columns);
    const range mine = share_of(t, sums.rows, 1);
    for (int64_t key = 0; key < lines_of(&s->key); key += BLOCK_KEYS) {
        const matrix scores = products_of(t, s->query, some_lines(s->key, key, BLOCK_KEYS), SCORES);
        for (int64_t row = mine.begin; row < mine.end; row++) {
            const range keys = {key, key + scores.columns};
            const float shrink = add_to_softmax(a, s->rows + row, (vector *)row_of(&scores, row), s->first + row, keys);
            if (key) scale_row(&sums, &sums, row, shrink);
        }
        wait_for(t);
        const matrix value = transposed(some_lines(s->value, key, BLOCK_KEYS));
        multiply_whole(t, (product){scores, value, key ? sums : (matrix){0}, sums});
    }
    for (int64_t row = mine.begin; row < mine.end; row++) scale_row(&sums, &s->out, row, 1 / s->rows[row].total);
    wait_for(t);
}

static float dot_rows(const matrix *a, const matrix *b, int64_t row) {
    vector sums = splat(0);
    for (int64_t j = 0, count = a->columns; count > 0; j += LANES, count -= LANES)
        sums += load(row_of(a, row), a->type, j, count) * load(row_of(b, row), b->type, j, count);
    return sum_lanes(sums);
}

// In place, `scores` become the softmax's weights, and the gradients of those become the gradients of the scores.
static void softmax_back(const attention *a, softmax row, float mean_grad, vector *scores, vector *grads, int64_t query,
                         range keys) {
    const float scale = a->scale, share = 1 / row.total;
    for (int64_t key = keys.begin; key < keys.end; key += LANES, scores++, grads++) {
        *scores = where(seen(a, query, key), exp_negative(*scores * scale - row.peak) * share, splat(0));
        *grads = *scores * (*grads - mean_grad) * scale;
    }
}

static void backward_strip(const team *t, const attention *a, const strip *s, int64_t head) {
    const matrix sums = scratch(t, HEAD_SUMS, s->out.rows, s->out.columns),
                 grad_out = some_lines(one_of(a->grad_out, head), s->first, sums.rows),
                 grad_query = some_lines(one_of(a->grad_query, head), s->first, sums.rows);
    const range mine = share_of(t, sums.rows, 1);
    float *mean_grads = t->buffers[COLUMN];
    for (int64_t row = mine.begin; row < mine.end; row++) mean_grads[row] = dot_rows(&grad_out, &s->out, row);
    for (int64_t first = 0; first < lines_of(&s->key); first += BLOCK_KEYS) {
        const matrix key = some_lines(s->key, first, BLOCK_KEYS), scores = products_of(t, s->query, key, SCORES),
                     grads = products_of(t, grad_out, some_lines(s->value, first, BLOCK_KEYS), GRAD_SCORES);
        const range keys = {first, first + scores.columns};
        for (int64_t row = mine.begin; row < mine.end; row++)
            softmax_back(a, s->rows[row], mean_grads[row], (vector *)row_of(&scores, row),
                         (vector *)row_of(&grads, row), s->first + row, keys);
        wait_for(t);
        const matrix grad_key = some_lines(one_of(a->grad_key, head / a->groups), first, scores.columns),
                     grad_value = some_lines(one_of(a->grad_value, head / a->groups), first, scores.columns);
        multiply_whole(t, (product){transposed(scores), transposed(grad_out), grad_value, grad_value});
        multiply_whole(t, (product){transposed(grads), transposed(s->query), grad_key, grad_key});
        multiply_whole(t, (product){grads, transposed(key), first ? sums : (matrix){0},
                                    keys.end == lines_of(&s->key) ? grad_query : sums});
    }
}

// In backward, heads that share their keys add to the same gradients, and so are one task.
static int64_t heads_per_task(const attention *a) { return a->grad_out.data ? a->groups : 1; }

static void run_heads(const team *t, const void *context, int64_t number) {
    const attention *a = context;
    const int64_t queries = lines_of(&a->query), height = part_size(queries, BLOCK_QUERIES, TILE_ROWS);
    for (int64_t head = number * heads_per_task(a); head < (number + 1) * heads_per_task(a); head++) {
        for (int64_t first = 0; first < queries; first += height) {
            const strip s = strip_of(a, head, first, height);
            if (a->grad_out.data) backward_strip(t, a, &s, head);
            else forward_strip(t, a, &s);
        }
    }
}
