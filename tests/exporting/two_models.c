/* Four threads run two models, and count their own allocations after the first call at each size. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"
#include "second.h"

enum { THREADS = 4, ROWS = 64 };
static castiron_model *tagger, *mlp;
static __thread int is_counting;
static _Atomic int allocations, wrong;

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_memalign(size_t, size_t);
void *malloc(size_t bytes) { return allocations += is_counting, __libc_malloc(bytes); }
void *calloc(size_t count, size_t bytes) { return allocations += is_counting, __libc_calloc(count, bytes); }
int posix_memalign(void **to, size_t step, size_t bytes) { return allocations += is_counting, !(*to = __libc_memalign(step, bytes)); }

static void *serve(void *number) {
    int64_t ids[ROWS][8], first[2][2];
    char mask[ROWS][8];
    float x[ROWS][10];
    castiron_session *sessions[2];
    for (int n = 0; n < ROWS * 8; n++) ids[n / 8][n % 8] = (n + (size_t)number) % 50, mask[n / 8][n % 8] = 1;
    for (int n = 0; n < ROWS * 10; n++) x[n / 10][n % 10] = (n + (size_t)number) % 7;
    if (model_open_session(tagger, 0, &sessions[0]) || second_open_session(mlp, 0, &sessions[1])) exit(1);
    for (int call = 0; call < 200; call++) {
        int64_t rows = call % 2 ? ROWS : 2, now[2];
        castiron_tensor in[] = {{ids, CASTIRON_INT64, CASTIRON_CPU, 2, {rows, 8}}, {mask, CASTIRON_BOOL, CASTIRON_CPU, 2, {rows, 8}},
                                {x, CASTIRON_FLOAT32, CASTIRON_CPU, 2, {rows, 10}}}, out[3];
        is_counting = call >= 2;
        if (model_run(sessions[0], 0, in, 2, out, 2, NULL) || second_run(sessions[1], 0, in + 2, 1, out + 2, 1, NULL)) exit(1);
        is_counting = 0;
        memcpy(&now[0], out[0].data, sizeof *now);
        memcpy(&now[1], out[2].data, sizeof *now);
        if (call < 2) memcpy(first[call], now, sizeof now);
        wrong += memcmp(first[call % 2], now, sizeof now) != 0;
    }
    model_close_session(sessions[0]);
    second_close_session(sessions[1]);
    return NULL;
}

int main(void) {
    pthread_t threads[THREADS];
    if (model_create(NULL, &tagger) || second_create(NULL, &mlp)) return 1;
    for (size_t n = 0; n < THREADS; n++) pthread_create(&threads[n], NULL, serve, (void *)n);
    for (size_t n = 0; n < THREADS; n++) pthread_join(threads[n], NULL);
    model_destroy(tagger);
    second_destroy(mlp);
    printf("%d allocations, %d wrong\n", allocations, wrong);
    return 0;
}
