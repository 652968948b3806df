/* A model's threads. They start when first needed, spin briefly between kernels, and then sleep.

   The caller does the work of any thread that hasn't begun it, so a launch never waits for one to wake, and still
   finishes in a forked child that has yet to notice that it has none of them. */
#include <stdlib.h>

#include "library.h"

enum { IDLE, POSTED, WORKING, STOP };
enum { SPINS = 256 };
static const double SECONDS_AWAKE = 0.002;

typedef union {
    struct {
        void (*main)(void *);
        ci_pool *pool;
        ci_atomic state;
        ci_thread thread;
    } is;
    char lines[2 * CI_LINE];
} worker;

struct ci_pool {
    ci_atomic taken, sleepers;
    void (*work)(int64_t, int64_t, void *), *closure;
    int threads, started; /* both count the caller, which is worker 0 */
    int was_alone;        /* the caller did all of the last launch */
    long process;
    ci_mutex lock;
    ci_condition posted;
    worker workers[];
};

static long next_state(worker *self) {
    ci_pool *pool = self->is.pool;
    long state;
    for (double start = ci_seconds(); ci_seconds() - start < SECONDS_AWAKE; ci_yield())
        for (int spin = 0; spin < SPINS; spin++, ci_pause())
            if ((state = ci_load(&self->is.state)) != IDLE) return state;
    ci_lock(&pool->lock);
    ci_add(&pool->sleepers, 1);
    if ((state = ci_load(&self->is.state)) == IDLE) ci_sleep(&pool->posted, &pool->lock);
    ci_add(&pool->sleepers, -1);
    ci_unlock(&pool->lock);
    return state; /* one that was woken too late for this kernel stays awake for the next */
}

static void worker_main(void *closure) {
    worker *self = closure;
    ci_pool *pool = self->is.pool;
    while (next_state(self) != STOP) {
        if (!ci_change(&self->is.state, POSTED, WORKING)) continue;
        pool->work(self - pool->workers, self - pool->workers + 1, pool->closure);
        ci_store(&self->is.state, IDLE);
    }
}

static void wake(ci_pool *pool) {
    if (!ci_load(&pool->sleepers)) return;
    ci_lock(&pool->lock);
    ci_wake_all(&pool->posted);
    ci_unlock(&pool->lock);
}

/* Starts afresh if the pool is new, or its threads are those of the process that this was forked from. */
static void adopt(ci_pool *pool) {
    if (pool->process == ci_process()) return;
    pool->process = ci_process();
    pool->started = 1;
    pool->sleepers = 0;
    ci_init_mutex(&pool->lock);
    ci_init_condition(&pool->posted);
}

ci_pool *ci_new_pool(int threads) {
    ci_pool *pool = calloc(1, sizeof *pool + threads * sizeof *pool->workers);
    if (!pool) return NULL;
    pool->threads = threads;
    adopt(pool);
    return pool;
}

void ci_free_pool(ci_pool *pool) {
    if (!pool) return;
    adopt(pool);
    for (int n = 1; n < pool->started; n++) ci_store(&pool->workers[n].is.state, STOP);
    wake(pool);
    for (int n = 1; n < pool->started; n++) ci_join_thread(pool->workers[n].is.thread);
    free(pool);
}

void ci_parallel_for(ci_pool *pool, int workers, void (*work)(int64_t, int64_t, void *), void *closure) {
    if (!ci_change(&pool->taken, 0, 1)) { /* another session has the threads, and so the cores */
        work(0, workers, closure);
        return;
    }
    /* Asking for the process is a system call, which busy threads are spared. */
    if (pool->was_alone || pool->started < workers || ci_load(&pool->sleepers)) adopt(pool);
    while (pool->started < workers && pool->started < pool->threads) {
        worker *next = &pool->workers[pool->started];
        next->is.main = worker_main;
        next->is.pool = pool;
        if (ci_start_thread(&next->is.thread, pool->started, next)) pool->started++;
        else pool->threads = pool->started;
    }
    pool->work = work;
    pool->closure = closure;
    for (int n = 1; n < workers; n++) ci_store(&pool->workers[n].is.state, POSTED);
    wake(pool);
    work(0, 1, closure);
    pool->was_alone = workers > 1;
    for (int n = 1; n < workers; n++) {
        if (ci_change(&pool->workers[n].is.state, POSTED, IDLE)) work(n, n + 1, closure);
        else pool->was_alone = 0;
    }
    for (int n = 1; n < workers; n++)
        for (unsigned spin = 1; ci_load(&pool->workers[n].is.state) != IDLE; spin++) (spin % SPINS ? ci_pause : ci_yield)();
    ci_store(&pool->taken, 0);
}
