/* Decides when a piece is captured, replayed or just run. piece.py says what the capturer does. */
#include <pthread.h>

#include "binding.h"

int record(ci_run *run, const ci_variant *variant, const ci_kernel_node *launch, int early) {
    return ci_record(run, variant, launch, early, ((call *)run)->stream);
}

static int tell(PyObject *result) {
    Py_DecRef(result);
    return result ? CI_DONE : CI_STOPPED;
}

/* The error that a run ended in, as an exception or as text. */
static PyObject *take_error(call *c, int end) {
    PyObject *kind, *value, *traceback;
    if (end == CI_BROKEN) PyErr_Format(PyExc_RuntimeError, "%s%s", c->run.message, c->run.detail);
    else if (end != CI_STOPPED) stop(PyExc_RuntimeError, "a check failed");
    PyErr_Fetch(&kind, &value, &traceback);
    PyErr_NormalizeException(&kind, &value, &traceback);
    Py_DecRef(kind);
    Py_DecRef(traceback);
    return value;
}

/* Nothing runs on the GPU here. If the graph isn't ready afterwards, the piece can still be run without it. */
static int capture(call *c, const ci_piece *piece, ci_graph *graph) {
    PyObject *capturer = c->executable->capturer;
    PyObject *aside = PyObject_CallMethod(capturer, "begin", "iL", piece->device, (long long)(intptr_t)c->stream);
    if (!aside) return CI_STOPPED;
    void *stream = c->stream, *capturing = PyLong_AsVoidPtr(aside);
    Py_DecRef(aside);
    if (!capturing) return CI_DONE;
    PyObject *scratch = c->gpu_scratch;
    c->stream = capturing, c->gpu_scratch = NULL, c->last_function = -1;
    int end = ci_capture(&c->run, piece, graph, capturing);
    hold(&c->run);
    PyObject *error = end ? take_error(c, end) : NULL;
    for (int slot = piece->first; slot < piece->last; slot++) ci_release(&c->run, &c->run.slots[slot]);
    Py_DecRef(c->gpu_scratch);
    c->stream = stream, c->gpu_scratch = scratch;
    end = tell(PyObject_CallMethod(capturer, "end", "LOi", (long long)c->run.registers[piece->size],
                                   error ? error : c->torch->none, c->last_function));
    Py_DecRef(error);
    return end;
}

static int report_moves(call *c, const ci_piece *piece, const ci_graph *graph) {
    for (int n = 0; n < piece->pinned; n++) {
        if (!ci_has_moved(piece, graph, n)) continue;
        PyObject *tensor = c->run.slots[ci_pinned(piece)[n]].owner;
        if (tell(PyObject_CallMethod(c->executable->capturer, "moved", "iiO", piece->number, n, tensor))) return CI_STOPPED;
    }
    return CI_DONE;
}

/* With a placement only the caller's few tensors move, mostly among a few addresses, so these are captured at once. */
static void skip_warm_up(const ci_run *run, const ci_piece *piece, const ci_graphs *graphs, ci_graph *graph) {
    enum { HOPEFUL_MISSES = 4 };
    const ci_graph *like = graph->like;
    if (!run->placement || !like || graphs->misses > HOPEFUL_MISSES || !ci_is_aligned_alike(piece, graph)) return;
    if (like->state == CI_WARM || like->state == CI_READY) graph->state = CI_WARM, graph->thread = like->thread;
}

static int play(call *c, const ci_piece *piece, ci_graphs *graphs) {
    ci_graph *graph = ci_find_graph(&c->run, piece, graphs, c->stream);
    if (!graph) return ci_steps(&c->run, ci_body(piece));
    if (graph->state == CI_READY) graphs->misses = 0;
    if (graph->state == CI_NEW) skip_warm_up(&c->run, piece, graphs, graph);
    if (graph->state == CI_NEW && graphs->misses >= graphs->patience) {
        graphs->misses = 0;
        if (report_moves(c, piece, graph)) return CI_STOPPED;
    }
    /* A run without a graph comes first, in which kernels are loaded and libraries set themselves up for this thread. */
    if (graph->state == CI_WARM && graph->thread == (uintptr_t)pthread_self() && capture(c, piece, graph)) return CI_STOPPED;
    if (graph->state == CI_READY) return ci_replay(&c->run, graphs, graph, c->stream);
    int end = ci_steps(&c->run, ci_body(piece));
    if (!end && graph->state != CI_REFUSED) graph->state = CI_WARM, graph->thread = (uintptr_t)pthread_self();
    return end;
}

int run_piece(ci_run *run, const ci_piece *piece) {
    call *c = (call *)run;
    ci_graphs *graphs = &c->executable->graphs[piece->number];
    void *stream;
    if (run->host->select(run, piece->device, &stream)) return CI_STOPPED;
    hold(run);
    if (graphs->in_use || !ci_may_replay(run, piece, stream)) return ci_steps(run, ci_body(piece));
    graphs->in_use = 1;
    int end = play(c, piece, graphs);
    hold(run);
    graphs->in_use = 0;
    return end;
}
