// The routed experts. An expert takes a block of its rows from gather to result, with the mathematics of rows.py.
#pragma once
#include "activation.h"
#include "product.h"

typedef struct {
    layer l;
    int64_t *token;  // [R]
    int64_t *row;    // [N, K], negative for a choice that is skipped
    float *scale;    // [R], the routing weights
} sorted_layer;

// Some of one expert's rows.
typedef struct {
    int64_t expert, first, count;
    bool is_first, is_last;
} block;

static matrix of_expert(matrix m, const block *b) { return one_of(m, b->expert); }
static matrix rows_of(matrix m, const block *b) { return some_lines(m, b->first, b->count); }

static matrix gathered(matrix m, const sorted_layer *s, const block *b) {
    if (s->l.choice) m.index = s->token, m.rows = b->first + b->count;
    return rows_of(m, b);
}

// The block's rows of `m` if the caller wants them, and else scratch space.
static matrix rows_or_scratch(const team *t, matrix m, const block *b, int buffer, int64_t columns) {
    return m.data ? rows_of(m, b) : scratch(t, buffer, b->count, columns);
}

static bool has(const projection *p, int part) { return p->weights[part].data; }
static int64_t rank_of(const projection *p) { return lines_of(&p->weights[LORA_A]); }

// A bias is a weight of one column, whose input is 1 on the way up and the routing weight on the way down.
static matrix bias_input(const sorted_layer *s, const projection *p, const block *b) {
    static const float one = 1;
    if (p == &s->l.down) return dense(s->scale + b->first, b->count, 1);
    return (matrix){(char *)&one, FLOAT32, b->count, 1, 0, 0, false, NULL, NULL};
}

static void project(const team *t, const sorted_layer *s, const projection *p, const block *b, matrix in, matrix out) {
    const float *left = pack_left(t, in, LEFT);
    sum result = {out, {0}, 1, 1, {{left, of_expert(p->weights[WEIGHT], b)}}};
    if (has(p, LORA_A)) {
        matrix low = rows_or_scratch(t, p->low, b, LOW, rank_of(p));
        multiply(t, &(sum){low, {0}, p->lora_scale, 1, {{left, of_expert(p->weights[LORA_A], b)}}});
        result.terms[result.count++] = (term){pack_left(t, low, LEFT_LOW), of_expert(p->weights[LORA_B], b)};
    }
    if (has(p, BIAS))
        result.terms[result.count++] =
            (term){pack_left(t, bias_input(s, p, b), LEFT_BIAS), of_expert(p->weights[BIAS], b)};
    multiply(t, &result);
}

// Finds the gradient of the input if `grad_in` is given, and returns that of LoRA's intermediate.
static matrix project_back(const team *t, const projection *p, const block *b, matrix grad, matrix grad_in) {
    const float *left = pack_left(t, grad, LEFT);
    sum result = {grad_in, {0}, 1, 1, {{left, transposed(of_expert(p->weights[WEIGHT], b))}}};
    matrix grad_low = rows_or_scratch(t, p->grad_low, b, LOW, rank_of(p));
    if (has(p, LORA_A)) {
        multiply(t, &(sum){grad_low, {0}, p->lora_scale, 1, {{left, transposed(of_expert(p->weights[LORA_B], b))}}});
        result.terms[result.count++] =
            (term){pack_left(t, grad_low, LEFT_LOW), transposed(of_expert(p->weights[LORA_A], b))};
    }
    if (grad_in.data) multiply(t, &result);
    return grad_low;
}

// A gradient in 16 bits is added up in fp32 until the expert's last block.
static int64_t sum_floats(const matrix *gradient) {
    return gradient->type == FLOAT32 ? 0 : gradient->rows * gradient->columns;
}

static void add_weight_gradients(const team *t, const sorted_layer *s, const projection *p, const block *b, matrix in,
                                 matrix grad, matrix grad_low) {
    const matrix lefts[PARTS] = {grad, grad, grad_low, grad},
                 rights[PARTS] = {in, bias_input(s, p, b), in, rows_of(p->low, b)};
    float *free_sums = t->buffers[p == &s->l.up ? UP_SUMS : DOWN_SUMS];
    for (int part = 0; part < PARTS; part++) {
        matrix out = of_expert(p->gradients[part], b), sums = out;
        if (!out.data) continue;
        if (sum_floats(&out)) sums = dense(free_sums, out.rows, out.columns), sums.is_transposed = out.is_transposed;
        free_sums += sum_floats(&out);
        multiply_whole(t, (product){transposed(lefts[part]), transposed(rights[part]), b->is_first ? (matrix){0} : sums,
                                    b->is_last ? out : sums});
    }
}

static void activate_rows(const team *t, const layer *l, const float *scale, const matrix pre, const matrix act) {
    const int64_t width = act.columns, function = l->function, is_gated = l->is_gated;
    const float alpha = l->alpha, limit = l->limit;
    const range mine = share_of(t, act.rows, 1);
    for (int64_t row = mine.begin; row < mine.end; row++) {
        const char *from = row_of(&pre, row);
        char *to = row_of(&act, row);
        for (int64_t j = 0; j < width; j += LANES) {
            if (function == CLAMPED_SWIGLU) {
                const gated pair = clamped_swiglu(from, pre.type, j, width - j, alpha, limit);
                store(to, act.type, j, width - j, pair.value * scale[row]);
                continue;
            }
            vector value = activate(function, load(from, pre.type, j, width - j)).value * scale[row];
            store(to, act.type, j, width - j, is_gated ? value * load(from, pre.type, width + j, width - j) : value);
        }
    }
    wait_for(t);
}

// From `grad_act`, which lacks the routing weight, it finds `grad_pre` and that weight's gradient, and `act` again.
static void activate_rows_back(const team *t, const sorted_layer *s, const block *b, const matrix grad_act,
                               const matrix act, const matrix grad_pre) {
    const matrix pre = rows_of(s->l.pre, b);
    const int64_t width = act.columns, function = s->l.function, is_gated = s->l.is_gated;
    const float alpha = s->l.alpha, limit = s->l.limit;
    const range mine = share_of(t, b->count, 1);
    for (int64_t row = mine.begin; row < mine.end; row++) {
        const float scale = s->scale[b->first + row];
        const char *from = row_of(&pre, row), *grads = row_of(&grad_act, row);
        char *to_act = row_of(&act, row), *to = row_of(&grad_pre, row);
        vector grad_scale = splat(0);
        for (int64_t j = 0, count = width; count > 0; j += LANES, count -= LANES) {
            const vector grad = load(grads, FLOAT32, j, count);
            if (function == CLAMPED_SWIGLU) {
                const gated pair = clamped_swiglu(from, pre.type, j, count, alpha, limit);
                grad_scale += grad * pair.value;
                store(to_act, act.type, j, count, pair.value * scale);
                store_pairs(to, grad_pre.type, j, count, grad * scale * pair.gate_slope, grad * scale * pair.up_slope);
                continue;
            }
            activated gate = activate(function, load(from, pre.type, j, count));
            vector up = is_gated ? load(from, pre.type, width + j, count) : splat(1);
            grad_scale += grad * gate.value * up;
            store(to_act, act.type, j, count, gate.value * up * scale);
            store(to, grad_pre.type, j, count, grad * scale * up * gate.slope);
            if (is_gated) store(to, grad_pre.type, width + j, count, grad * scale * gate.value);
        }
        float through_bias = has(&s->l.down, BIAS) ? t->buffers[COLUMN][row] : 0;
        s->l.grad_routing[s->l.choice[b->first + row]] = sum_lanes(grad_scale) + through_bias;
    }
    wait_for(t);
}

static int64_t act_width(const layer *l) { return depth_of(&l->down.weights[WEIGHT]); }
static int64_t pre_width(const layer *l) { return act_width(l) * (l->is_gated ? 2 : 1); }

static void forward_block(const team *t, const sorted_layer *s, const block *b) {
    const layer *l = &s->l;
    const matrix pre = rows_or_scratch(t, l->pre, b, PRE, pre_width(l)),
                 act = rows_or_scratch(t, l->act, b, ACT, act_width(l));
    if (has(&l->up, WEIGHT)) project(t, s, &l->up, b, gathered(l->x, s, b), pre);
    if (!has(&l->down, WEIGHT)) return;
    activate_rows(t, l, s->scale + b->first, pre, act);
    project(t, s, &l->down, b, act, rows_of(l->rows, b));
}

static void backward_block(const team *t, const sorted_layer *s, const block *b) {
    const layer *l = &s->l;
    const matrix grad_pre = rows_or_scratch(t, l->grad_pre, b, PRE, pre_width(l));
    if (has(&l->down, WEIGHT)) {
        const matrix grad = gathered(l->grad_y, s, b), act = rows_or_scratch(t, l->act, b, ACT, act_width(l));
        const matrix grad_act = rows_or_scratch(t, (matrix){0}, b, GRAD_ACT, act_width(l));
        const matrix grad_low = project_back(t, &l->down, b, grad, grad_act);
        if (has(&l->down, BIAS)) {
            term packed_grad = {t->buffers[LEFT], transposed(of_expert(l->down.weights[BIAS], b))};
            multiply(t, &(sum){dense(t->buffers[COLUMN], b->count, 1), {0}, 1, 1, {packed_grad}});
        }
        activate_rows_back(t, s, b, grad_act, act, grad_pre);
        add_weight_gradients(t, s, &l->down, b, act, grad, grad_low);
    }
    if (has(&l->up, WEIGHT)) {
        const matrix grad_low = project_back(t, &l->up, b, grad_pre, rows_of(l->rows, b));
        add_weight_gradients(t, s, &l->up, b, gathered(l->x, s, b), grad_pre, grad_low);
    }
}

static range rows_of_expert(const layer *l, int64_t expert) {
    if (!l->ends) return (range){0, l->tokens};
    return (range){expert ? l->ends[expert - 1] : 0, l->ends[expert]};
}

static void run_blocks(const team *t, const sorted_layer *s, int64_t expert,
                       void (*run)(const team *, const sorted_layer *, const block *)) {
    const range rows = rows_of_expert(&s->l, expert);
    const int64_t height = part_size(rows.end - rows.begin, BLOCK_ROWS, TILE_ROWS);
    for (int64_t row = rows.begin; row < rows.end; row += height)
        run(t, s, &(block){expert, row, min(height, rows.end - row), row == rows.begin, row + height >= rows.end});
}

static void forward_expert(const team *t, const void *context, int64_t expert) {
    run_blocks(t, context, expert, forward_block);
}

static void backward_expert(const team *t, const void *context, int64_t expert) {
    const layer *l = &((const sorted_layer *)context)->l;
    const range rows = rows_of_expert(l, expert);
    run_blocks(t, context, expert, backward_block);
    for (int part = 0; part < 2 * PARTS && rows.begin == rows.end; part++) {
        matrix idle = one_of((part < PARTS ? &l->up : &l->down)->gradients[part % PARTS], expert);
        for (int64_t row = 0; row < idle.rows; row++) memset(row_of(&idle, row), 0, idle.columns * size_of(idle.type));
    }
}

static void sum_choices(const team *t, const void *context) {
    const sorted_layer *s = context;
    const matrix rows = s->l.rows, total = s->l.total;
    const range mine = share_of(t, s->l.tokens, 1);
    const int64_t choices = s->l.choices, width = total.columns;
    for (int64_t token = mine.begin; token < mine.end; token++) {
        const int64_t *row = s->row + token * choices, *ahead = s->row + min(token + 2, mine.end - 1) * choices;
        char *to = row_of(&total, token);
        for (int64_t j = 0; j < width; j += LANES) {
            vector v = splat(0);
            for (int64_t k = 0; k < choices; k++) {
                __builtin_prefetch(rows.data + ahead[k] * rows.row_bytes + j * size_of(rows.type));
                if (row[k] >= 0) v += load(rows.data + row[k] * rows.row_bytes, rows.type, j, width - j);
            }
            store(to, total.type, j, width - j, v);
        }
    }
}
