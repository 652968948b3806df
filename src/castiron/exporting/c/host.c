/* The callbacks through which core.c gets a session's memory, stream, threads and library calls. */
#include "library.h"

static int stopped_by(castiron_session *session, int32_t error) {
    session->error = error;
    return error ? CI_STOPPED : CI_DONE;
}

static int allocate(ci_run *run, ci_slot *slot, const ci_layout *layout, int is_workspace) {
    castiron_session *session = (castiron_session *)run;
    int64_t bytes = ci_span(run, layout);
    if (bytes < 0) return stopped_by(session, ci_fail(CASTIRON_BAD_INPUT, "these inputs give a tensor a negative or overflowing size"));
    return stopped_by(session, ci_borrow(session, is_workspace ? CI_WORKSPACE : CI_TENSOR, (size_t)bytes, slot));
}

static void release(ci_run *run, ci_slot *slot) { ci_give_back((castiron_session *)run, slot); }

static int scratch(ci_run *run, int device, int64_t bytes, char **memory) {
    castiron_session *session = (castiron_session *)run;
    (void)device;
    if (!session->scratch.owner || ((ci_block *)session->scratch.owner)->bytes < (size_t)bytes) {
        ci_give_back(session, &session->scratch);
        if (stopped_by(session, ci_borrow(session, CI_SCRATCH, (size_t)bytes, &session->scratch))) return CI_STOPPED;
    }
    *memory = session->scratch.data;
    return CI_DONE;
}

static int select_device(ci_run *run, int device, void **stream) {
    castiron_session *session = (castiron_session *)run;
    (void)device; /* there is one, and it is current for the whole call */
    *stream = session->recorder ? (void *)session->recorder : session->stream;
    return CI_DONE;
}

static int threads(ci_run *run) { return ((castiron_session *)run)->model->threads; }

static void parallel_for(ci_run *run, int workers, void (*work)(int64_t, int64_t, void *), void *closure) {
    ci_parallel_for(((castiron_session *)run)->model->pool, workers, work, closure);
}

static int invoke(ci_run *run, const ci_call *call) {
    return CI_ON_GPU ? stopped_by((castiron_session *)run, ci_run_matmul((castiron_session *)run, call)) : CI_DONE;
}

static int again(ci_run *run) {
    castiron_session *session = (castiron_session *)run;
    if (!session->should_stop || ci_seconds() - session->asked < 0.01) return CI_DONE;
    session->asked = ci_seconds();
    return session->should_stop(session->closure) ? stopped_by(session, ci_fail(CASTIRON_INTERRUPTED, "the run was interrupted")) : CI_DONE;
}

const ci_host ci_library_host = {.allocate = allocate, .release = release, .scratch = scratch, .select = select_device,
                                 .threads = threads, .parallel_for = parallel_for, .invoke = invoke, .again = again};

void ci_start(castiron_session *session, const ci_routine *routine) {
    session->run.program = &routine->program;
    session->run.kernels = session->model->kernels + routine->first_kernel;
    ci_begin(&session->run, session->frame);
}

/* Every routine of a build numbers its failures in one list, since a GPU's may be found during another's run. */
int32_t ci_outcome(castiron_session *session, int end) {
    const ci_run *run = &session->run;
    if (end == CI_DONE) return CASTIRON_OK;
    if (end == CI_STOPPED) return session->error;
    if (end == CI_BROKEN) return ci_fail(*run->detail ? CASTIRON_DEVICE_ERROR : CASTIRON_BAD_INPUT, "%s%s", run->message, run->detail);
    const ci_failure *failure = &session->model->build->failures[run->failure];
    return ci_fail(failure->code, end == CI_FAILED ? "%s" : "in an earlier run: %s", failure->message);
}

int32_t ci_synchronize(castiron_session *session) {
    if (!CI_ON_GPU) return CASTIRON_OK;
    int end = ci_wait(&session->run, 0);
    ci_set_queued(session, NULL);
    return ci_outcome(session, end);
}

void ci_set_queued(castiron_session *session, ci_weights *weights) {
    ci_drop_weights(session->model, session->queued);
    session->queued = weights;
}
