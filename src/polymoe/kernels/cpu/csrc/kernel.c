// The entry points, which size the scratch space and list the tasks. Each instruction set gets a library of its own.
#include "attention.h"
#include "layer.h"

// Reading a weight from memory takes about as long as multiplying this many rows by it.
#define ROWS_PER_READ 8

static void size_projection(schedule *s, const projection *p, int64_t rows, bool has_blocks, bool is_forward,
                            int sums) {
    const int64_t size_out = lines_of(&p->weights[WEIGHT]), size_in = depth_of(&p->weights[WEIGHT]);
    const int64_t widest = max(max(size_out, size_in), rank_of(p));
    size_products(s, rows, is_forward ? size_in : size_out);
    if (p->weights[WEIGHT].packing) {
        const int64_t strip = widened_floats(LANES, max(BLOCK_WORDS * PER_WORD, BLOCK_COLUMNS));
        s->floats[WIDENED] = max(s->floats[WIDENED], max(strip, widened_floats(DOT_LINES, size_in)));
    }
    s->floats[LEFT_LOW] = max(s->floats[LEFT_LOW], left_floats(rows, rank_of(p)));
    s->floats[LOW] = max(s->floats[LOW], rows * spread(rank_of(p)));
    for (int part = 0; part < PARTS; part++) {
        if (p->gradients[part].data) size_products(s, widest, rows);
        if (has_blocks) s->floats[sums] += sum_floats(&p->gradients[part]);
    }
}

static int run_layer(const openmp *runtime, const layer *l, void (*run)(const team *, const void *, int64_t)) {
    const int64_t num_rows = rows_of_expert(l, l->experts - 1).end, num_choices = l->tokens * l->choices;
    task *tasks = malloc(l->experts * sizeof(task) + num_choices * (2 * sizeof(int64_t) + sizeof(float)) + 1);
    if (!tasks) return 1;
    int64_t *tables = (int64_t *)(tasks + l->experts);
    sorted_layer sorted = {*l, tables, tables + num_choices, (float *)(tables + 2 * num_choices)};
    for (int64_t row = 0; row < num_choices; row++) {
        sorted.token[row] = l->choice[row] / l->choices;
        sorted.row[l->choice[row]] = row < num_rows ? row : -1;
        sorted.scale[row] = l->routing[l->choice[row]];
    }

    const matrix *up = &l->up.weights[WEIGHT], *down = &l->down.weights[WEIGHT];
    int64_t most = 0;
    for (int64_t expert = 0; expert < l->experts; expert++) {
        const range own = rows_of_expert(l, expert);
        const int64_t count = own.end - own.begin, size = up->rows * up->columns + down->rows * down->columns;
        tasks[expert] = (task){count ? (count + ROWS_PER_READ) * size : 0, expert};
        most = max(most, count);
    }

    const int64_t rows = min(most, BLOCK_ROWS);
    schedule s = {runtime, &sorted, run, l->total.data ? sum_choices : NULL, tasks, l->experts, .floats = {0}};
    size_projection(&s, &l->up, rows, most > rows, run == forward_expert, UP_SUMS);
    size_projection(&s, &l->down, rows, most > rows, run == forward_expert, DOWN_SUMS);
    s.floats[PRE] = rows * spread(pre_width(l));
    s.floats[ACT] = s.floats[GRAD_ACT] = rows * spread(act_width(l));
    s.floats[LEFT_BIAS] = left_floats(rows, 1);
    s.floats[COLUMN] = rows;
    const int status = run_tasks(&s);
    free(tasks);
    return status;
}

int polymoe_forward(const openmp *runtime, const layer *l) { return run_layer(runtime, l, forward_expert); }

int polymoe_backward(const openmp *runtime, const layer *l) { return run_layer(runtime, l, backward_expert); }

static void run_product(const team *t, const void *products, int64_t number) {
    multiply_whole(t, ((const product *)products)[number]);
}

int polymoe_multiply(const openmp *runtime, const product *products, int64_t count) {
    schedule s = {runtime, products, run_product, NULL, malloc(count * sizeof(task) + 1), count, .floats = {0}};
    if (!s.tasks) return 1;
    for (int64_t i = 0; i < count; i++) {
        const product *p = &products[i];
        s.tasks[i] = (task){(p->out.rows + ROWS_PER_READ) * p->out.columns * (depth_of(&p->left) + 1), i};
        size_products(&s, p->out.rows, depth_of(&p->left));
    }
    const int status = run_tasks(&s);
    free(s.tasks);
    return status;
}

static void widen_one(const team *t, const void *packed_and_out, int64_t number) {
    const matrix *both = packed_and_out;
    const range mine = share_of(t, both[1].rows, 1);
    const matrix out = some_lines(one_of(both[1], number), mine.begin, mine.end - mine.begin);
    widen(both[0].packing, (position){number, mine.begin, 0}, &out);
}

int polymoe_widen(const openmp *runtime, const matrix *packed, const matrix *out, int64_t count) {
    const matrix both[] = {*packed, *out};
    schedule s = {runtime, both, widen_one, NULL, malloc(count * sizeof(task) + 1), count, .floats = {0}};
    if (!s.tasks) return 1;
    for (int64_t i = 0; i < count; i++) s.tasks[i] = (task){out->rows * out->columns, i};
    const int status = run_tasks(&s);
    free(s.tasks);
    return status;
}

int polymoe_attend(const openmp *runtime, const attention *a) {
    const int64_t count = a->heads / heads_per_task(a), size = a->query.columns;
    schedule s = {runtime, a, run_heads, NULL, malloc(count * sizeof(task) + 1), count, .floats = {0}};
    if (!s.tasks) return 1;
    for (int64_t i = 0; i < count; i++)
        s.tasks[i] = (task){2 * heads_per_task(a) * a->query.rows * a->key.rows * size, i};
    size_products(&s, BLOCK_QUERIES, max(size, BLOCK_KEYS));
    size_products(&s, BLOCK_KEYS, BLOCK_QUERIES);
    s.floats[SCORES] = s.floats[GRAD_SCORES] = BLOCK_QUERIES * spread(BLOCK_KEYS);
    s.floats[HEAD_SUMS] = BLOCK_QUERIES * spread(size);
    s.floats[COLUMN] = BLOCK_QUERIES;
    const int status = run_tasks(&s);
    free(s.tasks);
    return status;
}
