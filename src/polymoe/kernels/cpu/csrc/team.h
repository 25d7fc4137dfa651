// One parallel region for a list of tasks, such as experts. A task is run by a team: one thread, which keeps the task's
// rows in its own cache, or all threads, if one would hold up the rest. Each sum has the same order in both, so results
// depend neither on timing nor on the number of threads.
#pragma once
#include <stdatomic.h>
#include <stdlib.h>

#include "vector.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(start, bytes) (void)0
#endif

#define CACHE_LINE 64
// Below this many multiply-adds, waking the other threads takes longer than the work.
#define LEAST_PARALLEL_WORK (1 << 18)

// Scratch buffers. The first three are a thread's own, and a team shares the rest.
enum {
    PANELS, WIDENED, PARTIAL, LEFT, COLUMN,
    LEFT_LOW, LEFT_BIAS, PRE, ACT, GRAD_ACT, LOW, UP_SUMS, DOWN_SUMS,  // the experts'
    SCORES, GRAD_SCORES, HEAD_SUMS,                                    // attention's
    BUFFERS
};

typedef struct {
    int64_t rank, size;
    void (*barrier)(void);
    float *buffers[BUFFERS];
} team;

typedef struct {
    int64_t begin, end;
} range;

// Every step that a team takes together ends with this.
INLINE void wait_for(const team *t) {
    if (t->size > 1) t->barrier();
}

// This thread's part of `count` items. It begins at a multiple of `unit`.
static range share_of(const team *t, int64_t count, int64_t unit) {
    int64_t units = ceil_div(count, unit);
    return (range){min(units * t->rank / t->size * unit, count), min(units * (t->rank + 1) / t->size * unit, count)};
}

typedef struct {
    int64_t cost, number;
} task;

typedef struct {
    const openmp *runtime;
    const void *context;
    void (*run)(const team *, const void *context, int64_t number);
    void (*finish)(const team *, const void *context);  // optional, after all tasks
    task *tasks;
    int64_t count;
    int64_t floats[BUFFERS];
    // The rest is set by `run_tasks`.
    int64_t num_split;
    char *scratch[BUFFERS];
    int64_t step[BUFFERS];  // from one thread's buffer to the next one's
    atomic_long next;
} schedule;

static team make_team(const schedule *s, int64_t thread, int64_t rank, int64_t size) {
    team t = {rank, size, s->runtime->barrier, {0}};
    for (int buffer = 0; buffer < BUFFERS; buffer++) {
        int64_t owner = buffer <= PARTIAL ? thread : thread - rank;
        t.buffers[buffer] = (float *)(s->scratch[buffer] + owner * s->step[buffer]);
        ASAN_POISON_MEMORY_REGION(t.buffers[buffer] + s->floats[buffer], CACHE_LINE);
    }
    return t;
}

static void work(void *argument) {
    schedule *s = argument;
    int64_t thread = s->runtime->rank();
    team all = make_team(s, thread, thread, s->runtime->size()), alone = make_team(s, thread, 0, 1);
    for (int64_t i = 0; i < s->num_split; i++) s->run(&all, s->context, s->tasks[i].number);
    for (int64_t i; (i = atomic_fetch_add(&s->next, 1)) < s->count;) s->run(&alone, s->context, s->tasks[i].number);
    if (s->finish) {
        wait_for(&all);
        s->finish(&all, s->context);
    }
}

static int costliest_first(const void *a, const void *b) {
    int64_t first = ((const task *)a)->cost, second = ((const task *)b)->cost;
    return (first < second) - (first > second);
}

// Finds how many of the costliest tasks all threads should split, to finish soonest.
static int64_t plan(const task *tasks, int64_t count, int64_t threads, double total) {
    double penalty = 1.1 + 0.01 * threads, best = penalty * total / threads, split = 0;
    int64_t num_split = count;
    for (int64_t i = 0; i < count && tasks[i].cost; split += tasks[i++].cost) {
        double in_turns = ceil_div(count - i, threads) * (total - split) / (count - i);
        double time = penalty * split / threads + (in_turns > tasks[i].cost ? in_turns : tasks[i].cost);
        if (time < best) best = time, num_split = i;
    }
    return num_split;
}

static int run_tasks(schedule *s) {
    double total = 0;
    int64_t busy = 0;
    for (int64_t i = 0; i < s->count; i++) total += s->tasks[i].cost, busy += s->tasks[i].cost > 0;
    int64_t threads = total < LEAST_PARALLEL_WORK ? 1 : s->runtime->threads;
    qsort(s->tasks, s->count, sizeof(task), costliest_first);
    s->next = s->num_split = plan(s->tasks, busy, threads, total);

    int64_t starts[BUFFERS + 1] = {0};
    for (int buffer = 0; buffer < BUFFERS; buffer++) {
        const int64_t bytes = round_up(4 * s->floats[buffer], CACHE_LINE) + CACHE_LINE;
        s->step[buffer] = buffer <= PARTIAL || s->num_split < busy ? bytes : 0;  // else one team has all the work
        starts[buffer + 1] = starts[buffer] + bytes + (threads - 1) * s->step[buffer];
    }
    char *block = malloc(starts[BUFFERS] + CACHE_LINE);
    if (!block) return 1;
    for (int buffer = 0; buffer < BUFFERS; buffer++)
        s->scratch[buffer] = block + -(uintptr_t)block % CACHE_LINE + starts[buffer];
    s->runtime->parallel(work, s, threads, 0);
    free(block);
    return 0;
}
