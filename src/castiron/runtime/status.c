/* Ensures that a call returns no result if one of its GPU kernels fails. plan/checks.py says how each check is
   reported. */
#include <stdlib.h>

#include "binding.h"

/* Gives a CUresult. Nothing here is ever freed: queued work or a CUDA graph may still use it. */
int ci_new_status(const ci_driver *driver, void *context, ci_status *status) {
    int result = driver->cuCtxPushCurrent(context);
    if (result) return result;
    if (!(result = ci_driver_status(driver, &status->word))) result = ci_driver_event(driver, &status->event);
    driver->cuCtxPopCurrent(&context);
    return result;
}

/* The GIL guards the list. */
static ci_status *status_for(call *c, void *stream) {
    ci_status **link = &c->executable->statuses->next, *status;
    for (; (status = *link); link = &status->next)
        if (!status->is_claimed || (status->stream == stream && !status->in_use)) break;
    if (!status) {
        status = calloc(1, sizeof *status);
        if (!status || ci_new_status(c->run.driver, c->executable->contexts[c->executable->first_gpu], status))
            return free(status), NULL;
        *link = status;
    }
    status->stream = stream;
    status->is_claimed = status->in_use = 1;
    return status;
}

int take_status(call *c) {
    const ci_executable *executable = c->executable;
    ci_run *run = &c->run;
    void *stream;
    if (!executable->statuses) return CI_DONE;
    if (run->host->select(run, (int)executable->first_gpu, &stream)) return CI_STOPPED;
    run->driver->cuStreamIsCapturing(stream, &run->is_captured);
    if (!(c->status = run->is_captured ? executable->statuses : status_for(c, stream)))
        return stop(PyExc_RuntimeError, "castiron could not allocate pinned memory");
    run->gpu_status = c->status->word;
    run->event = executable->first_gpu == executable->last_gpu ? c->status->event : NULL; /* an event is one GPU's */
    return CI_DONE;
}

/* After an error, queued kernels may still fail, and that must not be reported to the next call. */
static int drain(call *c, int end) {
    const ci_executable *executable = c->executable;
    ci_run ended = c->run;
    PyObject *kind, *value, *traceback;
    hold(&c->run);
    PyErr_Fetch(&kind, &value, &traceback);
    for (int gpu = (int)executable->first_gpu; gpu <= executable->last_gpu; gpu++) {
        int found = executable->contexts[gpu] ? ci_wait(&c->run, gpu) : CI_DONE;
        if (found == CI_FAILED_BEFORE && end == CI_BROKEN) end = found, ended.failure = c->run.failure;
    }
    hold(&c->run);
    PyErr_Restore(kind, value, traceback);
    c->run.failure = ended.failure, c->run.message = ended.message, c->run.detail = ended.detail;
    return end;
}

int give_status(call *c, int end) {
    if (!c->status) return end;
    if (!end) end = ci_settle(&c->run);
    else if (!c->run.is_captured) end = drain(c, end);
    hold(&c->run);
    c->status->in_use = 0;
    return end;
}
