/* A stand-in for libcuda. Its "cubin" is the text "ARGUMENTS SIZES CAN_FAIL PATH", which names a library of CPU
   kernels. PTX runs through `mock_emulate`, if that is set. Launches wait in a queue until something synchronises, as
   they may on a GPU. */
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { INVALID_VALUE = 1, INVALID_IMAGE = 200, INVALID_CONTEXT = 201, GPUS = 2, MOST = 256 };
typedef struct {
    int arguments, sizes, can_fail, shared;
    void *context, *library;
    const char *ptx;
    void (*run)(void **, int64_t *, int64_t, int64_t, char *, int32_t *, int32_t);
} kernel;
typedef struct { kernel *kernel; void *arguments[MOST]; int64_t sizes[MOST], tasks; int32_t *status, site, threads, shared; } launch;

static __thread void *stack[8];
static __thread int depth;
static launch queue[1024];
static int queued;
static char scratch[1 << 24] __attribute__((aligned(64)));
int mock_waits, mock_allocations, mock_replays, mock_captures, mock_at_once;
typedef struct { int count; launch launches[256]; } graph;
static graph *capturing;
static int spoiled;
void *mock_stream;
void (*mock_emulate)(const char *ptx, void **parameters, int64_t blocks, int threads, int shared);
char *mock_memory[4096][2]; /* where each allocation starts and ends */

void mock_finish(void) {
    for (launch *l = queue; l < queue + queued; l++)
        if (l->kernel->ptx) mock_emulate(l->kernel->ptx, l->arguments, l->tasks, l->threads, l->shared);
        else l->kernel->run(l->arguments, l->sizes, 0, l->tasks, scratch, l->status, l->site);
    queued = 0;
}

#define NEED_CONTEXT if (!stack[depth]) return INVALID_CONTEXT
int cuInit(unsigned flags) { return 0; }
int cuGetErrorString(int error, const char **text) {
    *text = error == INVALID_CONTEXT ? "invalid context" : error == INVALID_IMAGE ? "invalid image" : "invalid value";
    return 0;
}
int cuDeviceGet(int *device, int number) { return (*device = number) < 0 || number >= GPUS; }
int cuDeviceGetAttribute(int *value, int attribute, int device) {
    int arch = atoi(getenv("MOCK_ARCH") ? getenv("MOCK_ARCH") : "90");
    *value = attribute == 75 ? arch / 10 : arch % 10;
    return attribute != 75 && attribute != 76;
}
int cuDevicePrimaryCtxRetain(void **context, int device) { *context = (void *)(intptr_t)(device + 1); return 0; }
int cuDevicePrimaryCtxRelease_v2(int device) { return 0; }
int cuCtxGetCurrent(void **context) { *context = stack[depth]; return 0; }
int cuCtxSetCurrent(void *context) { stack[depth] = context; return 0; }
int cuCtxPushCurrent_v2(void *context) { stack[++depth] = context; return 0; }
int cuCtxPopCurrent_v2(void **context) { *context = stack[depth--]; return 0; }
int cuCtxSynchronize(void) { NEED_CONTEXT; mock_waits++; mock_finish(); return 0; }
int cuStreamSynchronize(void *stream) { return capturing && stream == &capturing ? spoiled = 1 : cuCtxSynchronize(); }

/* An event is how many launches were queued before it. Waiting for it runs just those. */
int cuEventCreate(int **event, unsigned flags) { NEED_CONTEXT; return !(*event = calloc(1, sizeof **event)); }
int cuEventDestroy_v2(int *event) { free(event); return 0; }
int cuEventRecord(int *event, void *stream) { *event = queued; return capturing && stream == &capturing; }
int cuEventSynchronize(int *event) {
    int before = *event < queued ? *event : queued, rest = queued - before;
    queued = before;
    mock_finish();
    memmove(queue, queue + before, sizeof *queue * (queued = rest));
    return *event = 0;
}
int mock_queued(void) { return queued; }

int cuModuleLoadData(kernel **module, const char *image) {
    NEED_CONTEXT;
    kernel *k = *module = calloc(1, sizeof *k);
    int used = 0;
    sscanf(image, "%d %d %d %n", &k->arguments, &k->sizes, &k->can_fail, &used);
    k->context = stack[depth];
    k->shared = 48 << 10;
    if (mock_emulate && strstr(image, ".entry")) return !(k->ptx = image);
    return used && (k->library = dlopen(image + used, RTLD_NOW)) ? 0 : INVALID_IMAGE;
}
int cuModuleUnload(kernel *module) { free(module); return 0; }
int cuModuleGetFunction(kernel **function, kernel *module, const char *name) {
    *function = module;
    return module->ptx ? !strstr(module->ptx, name) : !(module->run = dlsym(module->library, name));
}
int cuFuncSetAttribute(kernel *function, int attribute, int value) { function->shared = value; return attribute != 8; }

static int describe(launch *l, kernel *k, unsigned tasks, void **parameter) {
    l->kernel = k;
    l->tasks = tasks;
    if (k->ptx) {
        const char *at = strstr(k->ptx, ".entry"), *end = strchr(at, ')');
        for (void **to = l->arguments; (at = strstr(at + 1, ".param .u")) && at < end; to++)
            memcpy(to, *parameter++, at[9] == '3' ? 4 : 8);
        return 0;
    }
    for (int n = 0; n < k->arguments; n++) l->arguments[n] = *(void **)*parameter++;
    for (int n = 0; n < k->sizes; n++) l->sizes[n] = *(int64_t *)*parameter++;
    if (k->can_fail) {
        l->status = *(int32_t **)*parameter++;
        l->site = *(int32_t *)*parameter++;
    }
    return *(void **)parameter[1] ? INVALID_VALUE : 0;
}

static launch *next_launch(void *stream) {
    if (queued == sizeof queue / sizeof *queue) mock_finish();
    return capturing && stream == &capturing ? &capturing->launches[capturing->count++] : &queue[queued++];
}

/* Stands for a library's kernel, whose parameters nobody else knows. */
static void call(void **arguments, int64_t *sizes, int64_t begin, int64_t end, char *scratch, int32_t *status, int32_t site) {
    ((void (*)(void))arguments[0])();
}
void mock_library_launch(void (*work)(void), void *stream) {
    static kernel caller = {.run = call};
    *next_launch(stream) = (launch){&caller, {work}};
}

int cuLaunchKernel(kernel *k, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned ty, unsigned tz,
                   unsigned shared, void *stream, void **parameter, void **extra) {
    if (k->context != stack[depth]) return INVALID_CONTEXT;
    if (!x || y * z * ty * tz != 1 || !threads || threads % 32 || shared > k->shared || extra) return INVALID_VALUE;
    mock_stream = stream;
    launch *l = next_launch(stream);
    l->threads = threads, l->shared = shared;
    int result = describe(l, k, x, parameter);
    if (mock_at_once) mock_finish();
    return result;
}

typedef struct { unsigned grid[3], block[3], shared; void *stream; int *attributes; unsigned count; } configuration;
int cuLaunchKernelEx(const configuration *c, kernel *k, void **parameters, void **extra) {
    if (c->count > 1 || (c->count && (c->attributes[0] != 6 || c->attributes[2] != 1))) return INVALID_VALUE;
    return cuLaunchKernel(k, c->grid[0], c->grid[1], c->grid[2], c->block[0], c->block[1], c->block[2], c->shared, c->stream,
                          parameters, extra);
}

int cuMemAlloc_v2(void **memory, size_t bytes) {
    NEED_CONTEXT;
    mock_allocations++;
    if (!bytes || posix_memalign(memory, 256, bytes)) return 1;
    char **span = mock_memory[(mock_allocations - 1) % 4096];
    span[1] = (span[0] = *memory) + bytes;
    return 0;
}
int cuMemFree_v2(void *memory) {
    NEED_CONTEXT;
    mock_finish();
    for (int n = 0; n < 4096; n++)
        if (mock_memory[n][0] == memory) mock_memory[n][0] = mock_memory[n][1] = NULL;
    free(memory);
    return 0;
}
int cuMemHostAlloc(void **memory, size_t bytes, unsigned flags) { return flags != 3 || cuMemAlloc_v2(memory, bytes); }
int cuMemFreeHost(void *memory) { return cuMemFree_v2(memory); }
static int copy(void *to, void *from, size_t bytes) { NEED_CONTEXT; mock_finish(); memcpy(to, from, bytes); return 0; }
int cuMemcpyHtoDAsync_v2(void *to, void *from, size_t bytes, void *stream) { return copy(to, from, bytes); }
int cuMemcpyDtoHAsync_v2(void *to, void *from, size_t bytes, void *stream) { return copy(to, from, bytes); }
int cuMemcpyDtoDAsync_v2(void *to, void *from, size_t bytes, void *stream) { return copy(to, from, bytes); }
int cuMemsetD8Async(void *to, char byte, size_t bytes, void *stream) { mock_finish(); return !memset(to, byte, bytes); }
int cuPointerGetAttribute(void **value, int attribute, void *pointer) { *value = pointer; return attribute != 3; }

int cuStreamCreate(void **stream, unsigned flags) { NEED_CONTEXT; *stream = &capturing; return 0; }
int cuStreamDestroy_v2(void *stream) { return 0; }
int cuStreamBeginCapture_v2(void *stream, int mode) { return !stream || !(capturing = calloc(1, sizeof(graph))); }
int cuStreamEndCapture(void *stream, graph **captured) {
    int result = spoiled;
    *captured = spoiled ? NULL : capturing;
    capturing = NULL;
    spoiled = 0;
    mock_captures += !result;
    return result;
}
int cuStreamIsCapturing(void *stream, int *status) { *status = capturing && stream == &capturing; return 0; }
/* A node is its number, counted from one. */
int cuStreamGetCaptureInfo_v2(void *stream, int *status, uint64_t *id, graph **captured, intptr_t **nodes, size_t *count) {
    static intptr_t last;
    cuStreamIsCapturing(stream, status);
    last = capturing->count;
    *nodes = &last;
    *count = 1;
    return 0;
}
typedef struct { kernel *kernel; unsigned grid[3], block[3], shared; void **parameters, **extra; } kernel_node;
int cuGraphExecKernelNodeSetParams(graph *ready, intptr_t node, const kernel_node *given) {
    launch *l = &ready->launches[node - 1];
    if (given->kernel != l->kernel || given->extra || given->block[0] % 32) return INVALID_VALUE;
    return describe(l, given->kernel, given->grid[0], given->parameters);
}
int cuGraphInstantiateWithFlags(graph **ready, graph *captured, unsigned long long flags) {
    *(*ready = malloc(sizeof(graph))) = *captured;
    return 0;
}
int cuGraphLaunch(graph *ready, void *stream) {
    NEED_CONTEXT;
    mock_finish();
    mock_replays++;
    memcpy(queue, ready->launches, sizeof(launch) * (queued = ready->count));
    if (mock_at_once) mock_finish();
    return 0;
}
int cuGraphDestroy(graph *captured) { free(captured); return 0; }
int cuGraphExecDestroy(graph *ready) { free(ready); return 0; }
