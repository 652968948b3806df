/* CUDA graphs for a program's pieces. A graph is looked up by what can't be changed after capture, and its other
   addresses are patched before each replay, so it never copies an input and always writes to fresh outputs. */
#ifndef CASTIRON_REPLAY_H
#define CASTIRON_REPLAY_H

#include "core.h"

enum { CI_NEW, CI_WARM, CI_READY, CI_REFUSED };

typedef struct ci_node ci_node;
typedef struct ci_graph {
    struct ci_graph *older;
    const struct ci_graph *like; /* while it is new: the latest with the same sizes, if there is one */
    int state;
    uintptr_t thread; /* the host's */
    const ci_piece *piece;
    void *captured, *ready, *last_kernel;
    ci_node *nodes;    /* the kernels that use a movable slot */
    char **addresses;  /* of the movable slots, as the graph has them */
    uint64_t hash, key[];
} ci_graph;

/* The graphs of one piece. `misses` counts the times that known sizes came with new addresses. */
typedef struct {
    ci_graph *newest;
    int64_t kept, patience, misses, in_use, replays, patches;
} ci_graphs;

static inline const int32_t *ci_pinned(const ci_piece *piece) {
    return (const int32_t *)(piece + 1) + piece->allowed + piece->sizes;
}

static inline const int32_t *ci_body(const ci_piece *piece) { return ci_pinned(piece) + piece->pinned + piece->movable; }

/* False for sizes that get no graph, and while the caller is capturing one of its own. */
int ci_may_replay(const ci_run *, const ci_piece *, void *stream);
/* Adds a new one if need be. NULL if there is no memory for that. */
ci_graph *ci_find_graph(const ci_run *, const ci_piece *, ci_graphs *, void *stream);
int ci_has_moved(const ci_piece *, const ci_graph *, int pinned);
/* Whether a new graph would launch the same kernels as the one that it is `like`. */
int ci_is_aligned_alike(const ci_piece *, const ci_graph *);
void ci_forget_graphs(const ci_driver *, ci_graphs *, int64_t but);

/* These return how the run is to end. During a capture, the host launches through ci_record. */
int ci_capture(ci_run *, const ci_piece *, ci_graph *, void *stream);
int ci_record(ci_run *, const ci_variant *, const ci_kernel_node *, int early, void *stream);
int ci_replay(ci_run *, ci_graphs *, ci_graph *, void *stream);

#endif
