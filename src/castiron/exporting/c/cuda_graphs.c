/* CUDA graphs. Launches are written to a log, and not made, until something needs their results. A log that has been
   seen before, to the last address and size, is replayed as a graph, so a graph can never be stale. */
#include <stdlib.h>
#include <string.h>

#include "library.h"

enum { KEPT = 32, NON_BLOCKING = 1, THREAD_LOCAL_CAPTURE = 1, OUT_OF_MEMORY = 2 };
enum { FUNCTION, BLOCKS, THREADS, SHARED_BYTES, PARAMETER_COUNT, HEAD }; /* the words of a launch before its parameters */

typedef struct { uint64_t *words; size_t count; } launches;
typedef struct { launches log; void *graph; uint64_t used; } seen;

struct ci_recorder {
    ci_driver stand_in;
    const ci_driver *driver;
    void *const *stream, *capturing;
    launches log;
    void **parameters;
    size_t room;
    seen seen[KEPT];
    uint64_t clock;
};

/* Gives the place for `count` words after the head, or NULL. */
static uint64_t *append(ci_recorder *r, uintptr_t function, uintptr_t blocks, unsigned threads, unsigned shared_bytes, size_t count) {
    if (r->log.count + HEAD + count > r->room) {
        size_t room = 2 * (r->log.count + HEAD + count);
        void *words = realloc(r->log.words, room * sizeof(uint64_t)), *pointers = realloc(r->parameters, room * sizeof(void *));
        if (words) r->log.words = words;
        if (pointers) r->parameters = pointers;
        if (!words || !pointers) return NULL;
        r->room = room;
    }
    uint64_t head[HEAD] = {function, blocks, threads, shared_bytes, count};
    uint64_t *word = memcpy(r->log.words + r->log.count, head, sizeof head);
    r->log.count += HEAD + count;
    return word + HEAD;
}

static int record(void *function, unsigned blocks, unsigned y, unsigned z, unsigned threads, unsigned thread_y,
                  unsigned thread_z, unsigned shared_bytes, void *stream, void **parameters, void **extra) {
    size_t count = 0;
    (void)y, (void)z, (void)thread_y, (void)thread_z, (void)extra;
    while (parameters[count]) count++;
    uint64_t *word = append(stream, (uintptr_t)function, blocks, threads, shared_bytes, count);
    for (size_t n = 0; word && n < count; n++) memcpy(&word[n], parameters[n], sizeof *word);
    return word ? 0 : OUT_OF_MEMORY;
}

/* It is logged as a launch of no threads, with its closure for the blocks. */
int ci_record_action(ci_recorder *r, ci_action *action, void *closure, const void *words, size_t bytes) {
    uint64_t *word = append(r, (uintptr_t)action, (uintptr_t)closure, 0, 0, bytes / sizeof *word);
    if (word) memcpy(word, words, bytes);
    return word ? 0 : OUT_OF_MEMORY;
}

static int launch_all(ci_recorder *r, void *stream) {
    int result = 0;
    for (uint64_t *word = r->log.words; !result && word < r->log.words + r->log.count; word += HEAD + word[PARAMETER_COUNT]) {
        if (!word[THREADS]) {
            result = ((ci_action *)(uintptr_t)word[FUNCTION])((void *)(uintptr_t)word[BLOCKS], word + HEAD, stream);
            continue;
        }
        for (size_t n = 0; n < word[PARAMETER_COUNT]; n++) r->parameters[n] = &word[HEAD + n];
        result = r->driver->cuLaunchKernel((void *)(uintptr_t)word[FUNCTION], (unsigned)word[BLOCKS], 1, 1, (unsigned)word[THREADS],
                                           1, 1, (unsigned)word[SHARED_BYTES], stream, r->parameters, NULL);
    }
    return result;
}

/* On a stream of its own, since the default one can't be captured. NULL if it fails, as it does when any other thread
   waits for the whole GPU meanwhile. Nothing has run then. */
static void *capture(ci_recorder *r) {
    void *graph = NULL, *ready = NULL;
    if (!r->capturing && r->driver->cuStreamCreate(&r->capturing, NON_BLOCKING)) return NULL;
    if (r->driver->cuStreamBeginCapture(r->capturing, THREAD_LOCAL_CAPTURE)) return NULL;
    int failed = launch_all(r, r->capturing);
    failed |= r->driver->cuStreamEndCapture(r->capturing, &graph);
    failed = failed || r->driver->cuGraphInstantiateWithFlags(&ready, graph, 0);
    if (graph) r->driver->cuGraphDestroy(graph);
    return failed ? NULL : ready;
}

static void forget(ci_recorder *r, seen *old) {
    if (old->graph) r->driver->cuGraphExecDestroy(old->graph);
    free(old->log.words);
    memset(old, 0, sizeof *old);
}

static int play(ci_recorder *r) {
    size_t bytes = r->log.count * sizeof(uint64_t);
    seen *oldest = r->seen;
    for (seen *s = r->seen; s < r->seen + KEPT; s++) {
        if (s->used < oldest->used) oldest = s;
        if (s->log.count != r->log.count || memcmp(s->log.words, r->log.words, bytes)) continue;
        s->used = ++r->clock;
        if (!s->graph) s->graph = capture(r);
        return s->graph ? r->driver->cuGraphLaunch(s->graph, *r->stream) : launch_all(r, *r->stream);
    }
    forget(r, oldest);
    if ((oldest->log.words = malloc(bytes))) {
        memcpy(oldest->log.words, r->log.words, bytes);
        oldest->log.count = r->log.count;
        oldest->used = ++r->clock;
    }
    return launch_all(r, *r->stream);
}

int ci_flush(ci_recorder *r) {
    int result = r->log.count ? play(r) : 0;
    r->log.count = 0;
    return result;
}

static int synchronize(void *stream) {
    ci_recorder *r = stream;
    int result = ci_flush(r);
    return result ? result : r->driver->cuStreamSynchronize(*r->stream);
}

static int copy_to_host(void *to, const void *from, size_t bytes, void *stream) {
    ci_recorder *r = stream;
    int result = ci_flush(r);
    return result ? result : r->driver->cuMemcpyDtoHAsync(to, from, bytes, *r->stream);
}

static int copy_on_device(void *to, const void *from, size_t bytes, void *stream) {
    ci_recorder *r = stream;
    int result = ci_flush(r);
    return result ? result : r->driver->cuMemcpyDtoDAsync(to, from, bytes, *r->stream);
}

ci_recorder *ci_new_recorder(const ci_driver *driver, void *const *stream, const ci_driver **stand_in) {
    ci_recorder *r = calloc(1, sizeof *r);
    if (!r) return NULL;
    r->driver = driver;
    r->stream = stream;
    r->stand_in = *driver;
    r->stand_in.cuLaunchKernel = record;
    r->stand_in.cuStreamSynchronize = synchronize;
    r->stand_in.cuMemcpyDtoHAsync = copy_to_host;
    r->stand_in.cuMemcpyDtoDAsync = copy_on_device;
    *stand_in = &r->stand_in;
    return r;
}

void ci_free_recorder(ci_recorder *r) {
    if (!r) return;
    for (seen *s = r->seen; s < r->seen + KEPT; s++) forget(r, s);
    if (r->capturing) r->driver->cuStreamDestroy(r->capturing);
    free(r->log.words);
    free(r->parameters);
    free(r);
}
