#include "replay.h"

#include <stdlib.h>
#include <string.h>

enum { RELAXED_CAPTURE = 2, OUT_OF_MEMORY = 2, INVALID_VALUE = 1, MAY_START_EARLY = 6 };

/* A parameter of a kernel: `word`, which is `offset` bytes into `slot` unless that is -1. */
typedef struct { uint64_t word, offset; int32_t slot; } parameter;

struct ci_node {
    ci_node *next;
    void *handle;
    ci_kernel_node launch;
    int count;
    parameter parameters[];
};

static int driven(ci_run *run, int result) {
    if (!result) return CI_DONE;
    run->message = "the CUDA driver reported an error: ";
    run->detail = ci_driver_error(run->driver, result);
    return CI_BROKEN;
}

static const int32_t *movable(const ci_piece *piece) { return ci_pinned(piece) + piece->pinned; }

int ci_may_replay(const ci_run *run, const ci_piece *piece, void *stream) {
    const int32_t *allowed = (const int32_t *)(piece + 1);
    int found = !piece->allowed, capturing = 0;
    for (int n = 0; !found && n < piece->allowed; n++) found = run->registers[allowed[n]] == run->registers[piece->size];
    return found && !run->driver->cuStreamIsCapturing(stream, &capturing) && !capturing;
}

/* A graph's key: the stream, the status word, the placement, the sizes, the pinned addresses, and each movable
   address's low four bits, which select kernel variants. */
enum { HEAD = 3 };

static size_t key_words(const ci_piece *piece) { return HEAD + piece->sizes + piece->pinned + (piece->movable + 15) / 16; }

static uint64_t write_key(const ci_run *run, const ci_piece *piece, void *stream, uint64_t *key) {
    const int32_t *word = (const int32_t *)(piece + 1) + piece->allowed;
    uint64_t *next = key, hash = 0;
    *next++ = (uintptr_t)stream;
    *next++ = (uintptr_t)run->gpu_status;
    *next++ = (uint64_t)run->placement;
    for (int n = 0; n < piece->sizes; n++) *next++ = (uint64_t)run->registers[*word++];
    for (int n = 0; n < piece->pinned; n++) *next++ = (uintptr_t)run->slots[*word++].data;
    for (int n = 0; n < piece->movable; n++) {
        if (n % 16 == 0) *next++ = 0;
        next[-1] = next[-1] << 4 | (uintptr_t)run->slots[*word++].data % 16;
    }
    while (key < next) hash = hash * 31 + *key++;
    return hash;
}

int ci_has_moved(const ci_piece *piece, const ci_graph *graph, int pinned) {
    return graph->like && graph->like->key[HEAD + piece->sizes + pinned] != graph->key[HEAD + piece->sizes + pinned];
}

int ci_is_aligned_alike(const ci_piece *piece, const ci_graph *graph) {
    enum { WIDEST = 256 }; /* the largest alignment by which a library chooses its kernel */
    size_t first = HEAD + piece->sizes, movable = first + piece->pinned;
    for (size_t n = first; n < key_words(piece); n++)
        if (n < movable ? (graph->key[n] ^ graph->like->key[n]) % WIDEST : graph->key[n] != graph->like->key[n]) return 0;
    return 1;
}

static void discard(const ci_driver *driver, ci_graph *graph) {
    if (graph->ready) driver->cuGraphExecDestroy(graph->ready);
    if (graph->captured) driver->cuGraphDestroy(graph->captured);
    for (ci_node *node; (node = graph->nodes); free(node)) graph->nodes = node->next;
    graph->ready = graph->captured = NULL;
}

void ci_forget_graphs(const ci_driver *driver, ci_graphs *graphs, int64_t but) {
    ci_graph **link = &graphs->newest;
    for (; *link && but > 0; but--) link = &(*link)->older;
    for (ci_graph *graph; (graph = *link); free(graph)) {
        *link = graph->older;
        discard(driver, graph);
    }
}

ci_graph *ci_find_graph(const ci_run *run, const ci_piece *piece, ci_graphs *graphs, void *stream) {
    size_t words = key_words(piece);
    uint64_t key[words], hash = write_key(run, piece, stream, key);
    ci_graph **link = &graphs->newest, *graph;
    while ((graph = *link) && (graph->hash != hash || memcmp(graph->key, key, sizeof key))) link = &graph->older;
    if (graph) {
        *link = graph->older;
        graph->like = NULL;
    } else {
        if (!(graph = calloc(1, sizeof *graph + sizeof key + sizeof(char *) * piece->movable))) return NULL;
        ci_forget_graphs(run->driver, graphs, graphs->kept - 1);
        memcpy(graph->key, key, sizeof key);
        graph->hash = hash, graph->piece = piece, graph->addresses = (char **)(graph->key + words);
        for (graph->like = graphs->newest; graph->like; graph->like = graph->like->older)
            if (!memcmp(graph->like->key, key, sizeof *key * (HEAD + piece->sizes))) break;
        graphs->misses += graph->like != NULL;
    }
    graph->older = graphs->newest;
    return graphs->newest = graph;
}

/* The one node that the next would follow, or NULL. */
static void *last_node(const ci_driver *driver, void *stream) {
    void *const *nodes;
    size_t count = 0;
    int status;
    return !driver->cuStreamGetCaptureInfo(stream, &status, NULL, NULL, &nodes, &count) && count == 1 ? *nodes : NULL;
}

/* Programmatic dependent launch: such a kernel waits for its predecessors itself, so the GPU may start it early. */
static int add_node(const ci_driver *driver, ci_graph *graph, const ci_kernel_node *node, int early, void *stream) {
    ci_attribute attribute = {MAY_START_EARLY, 0, {1}};
    int overlap = early && graph->last_kernel && graph->last_kernel == last_node(driver, stream);
    ci_launch launch = {{node->grid[0], 1, 1}, {node->block[0], 1, 1}, node->shared_bytes, stream, &attribute, overlap};
    int result = driver->cuLaunchKernelEx(&launch, node->function, node->parameters, NULL);
    return result ? result : (graph->last_kernel = last_node(driver, stream)) ? 0 : INVALID_VALUE;
}

int ci_record(ci_run *run, const ci_variant *variant, const ci_kernel_node *launch, int early, void *stream) {
    const int32_t *argument = (const int32_t *)(variant + 1) + variant->conditions;
    ci_graph *graph = run->recording;
    int count = 0, moves = 0;
    while (run->parameters[count]) count++;
    ci_node *node = malloc(sizeof *node + (sizeof(parameter) + sizeof(void *)) * count);
    if (!node) return driven(run, OUT_OF_MEMORY);
    void **pointers = (void **)(node->parameters + count);
    for (int n = 0; n < count; n++) {
        parameter *p = &node->parameters[n];
        memcpy(pointers[n] = &p->word, run->parameters[n], sizeof p->word);
        p->slot = -1;
        if (n >= variant->arguments || argument[3 * n] >= graph->piece->first) continue;
        p->slot = argument[3 * n];
        p->offset = p->word - (uintptr_t)run->slots[p->slot].data;
        moves = 1;
    }
    int result = add_node(run->driver, graph, launch, early, stream);
    if (result || !moves) {
        free(node);
        return driven(run, result);
    }
    node->launch = *launch, node->launch.parameters = pointers;
    node->handle = graph->last_kernel, node->count = count, node->next = graph->nodes;
    graph->nodes = node;
    return CI_DONE;
}

/* A relaxed capture lets other threads, and Python's collector on this one, go on using CUDA. */
int ci_capture(ci_run *run, const ci_piece *piece, ci_graph *graph, void *stream) {
    const ci_driver *driver = run->driver;
    graph->state = CI_REFUSED;
    int end = driven(run, driver->cuStreamBeginCapture(stream, RELAXED_CAPTURE));
    if (end) return end;
    run->recording = graph;
    end = ci_steps(run, ci_body(piece));
    run->recording = NULL;
    int result = driver->cuStreamEndCapture(stream, &graph->captured);
    if (result) graph->captured = NULL;
    if (!end) end = driven(run, result ? result : driver->cuGraphInstantiateWithFlags(&graph->ready, graph->captured, 0));
    if (end) discard(driver, graph);
    else graph->state = CI_READY;
    for (int n = 0; n < piece->movable; n++) graph->addresses[n] = run->slots[movable(piece)[n]].data;
    return end;
}

/* Launches that are already queued keep the addresses that they had. */
static int readdress(ci_run *run, ci_graphs *graphs, ci_graph *graph) {
    for (ci_node *node = graph->nodes; node; node = node->next) {
        int changed = 0;
        for (parameter *p = node->parameters; p < node->parameters + node->count; p++) {
            if (p->slot < 0) continue;
            uint64_t word = (uintptr_t)run->slots[p->slot].data + p->offset;
            changed |= word != p->word;
            p->word = word;
        }
        if (!changed) continue;
        graphs->patches++;
        int result = run->driver->cuGraphExecKernelNodeSetParams(graph->ready, node->handle, &node->launch);
        if (result) return result;
    }
    return 0;
}

int ci_replay(ci_run *run, ci_graphs *graphs, ci_graph *graph, void *stream) {
    const int32_t *slot = movable(graph->piece);
    int moved = 0;
    for (int n = 0; n < graph->piece->movable; n++) {
        moved |= graph->addresses[n] != run->slots[slot[n]].data;
        graph->addresses[n] = run->slots[slot[n]].data;
    }
    if (moved && readdress(run, graphs, graph)) {
        discard(run->driver, graph);
        graph->state = CI_REFUSED;
        return ci_steps(run, ci_body(graph->piece));
    }
    graphs->replays++;
    run->host->busy(run);
    return driven(run, run->driver->cuGraphLaunch(graph->ready, stream));
}
