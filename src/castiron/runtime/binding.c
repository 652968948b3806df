/* The runtime's host under PyTorch. */
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "binding.h"

#define EXPORT __attribute__((visibility("default")))

static ci_driver driver;
/* CPU workspaces between calls. A large block that went back to the system would fault its pages in again each time. */
static PyObject *spares[SPARES];
static pthread_key_t scratch_key;

/* The callbacks of ci_host. */

static int select_device(ci_run *run, int device, void **stream) {
    call *c = (call *)run;
    if (c->device != device) {
        hold(run);
        PyObject *previous = PyObject_CallFunction(c->torch->enter_device, "i", device), *found;
        void *context = NULL;
        if (!previous) return CI_STOPPED;
        if (c->device == CI_CPU) c->first_device = (int)PyLong_AsLongLong(previous);
        Py_DecRef(previous);
        c->device = device;
        /* A thread that has made no CUDA call yet, as autograd's may not have, has no context. */
        driver.cuCtxGetCurrent(&context);
        if (!context) driver.cuCtxSetCurrent(c->executable->contexts[device]);
        if (!(found = PyObject_CallFunction(c->torch->stream, "i", device))) return CI_STOPPED;
        c->stream = PyLong_AsVoidPtr(found);
        Py_DecRef(found);
    }
    *stream = c->stream;
    return CI_DONE;
}

static PyObject *gpu_bytes(call *c, int64_t bytes) {
    return PyObject_CallFunction(c->torch->empty_cuda, "(L)(i)O", (long long)bytes, 1, PyTuple_GetItem(c->torch->dtypes, UINT8));
}

static PyObject *cpu_workspace(call *c, int64_t bytes) {
    PyObject *found = NULL;
    int64_t size = 0;
    for (int n = 0; !found && n < SPARES; n++) found = __atomic_exchange_n(&spares[n], NULL, __ATOMIC_ACQ_REL);
    if (found) c->torch->numel(inner(c, found), &size);
    if (!found || size < bytes) {
        Py_DecRef(found);
        found = PyObject_CallFunction(c->torch->workspace, "L", (long long)bytes);
    }
    for (int n = 0; n < SPARES; n++)
        if (!c->lent[n]) return c->lent[n] = found;
    return found;
}

static int allocate(ci_run *run, ci_slot *slot, const ci_layout *layout, int is_workspace) {
    call *c = hold(run);
    int on_cpu = layout->device == CI_CPU;
    int64_t bytes = ci_span(run, layout);
    void *stream;
    if (PyErr_CheckSignals()) return CI_STOPPED; /* so that an endless loop can be interrupted */
    if (bytes < 0 || bytes > INT64_MAX - CI_LINE)
        return stop(PyExc_RuntimeError, "Trying to create a tensor with a negative or overflowing size");
    if (!on_cpu && select_device(run, layout->device, &stream)) return CI_STOPPED;
    PyObject *tensor, *cell = c->torch->none;
    if (c->placed && slot - run->slots < PyTuple_Size(c->placed)) cell = PyTuple_GetItem(c->placed, slot - run->slots);
    if (cell != c->torch->none)
        tensor = alias(c, cell, layout, 0);
    else if (is_workspace) /* rounded up to whole lines, and never empty */
        tensor = (on_cpu ? cpu_workspace : gpu_bytes)(c, (bytes / CI_LINE + 1) * CI_LINE);
    else
        tensor = PyObject_CallFunction(on_cpu ? c->torch->empty_cpu : c->torch->empty_cuda, "NNO",
                                       extents(c, layout, 0), extents(c, layout, 1), dtype_of(c, layout));
    if (fill(c, slot, tensor, 1)) return CI_STOPPED;
    if (on_cpu && bytes >= 2 * HUGE_PAGE) { /* faulting in small pages can cost more than the kernel that fills them */
        size_t skipped = -(uintptr_t)slot->data % HUGE_PAGE;
        madvise(slot->data + skipped, (bytes - skipped) / HUGE_PAGE * HUGE_PAGE, MADV_HUGEPAGE);
    }
    return CI_DONE;
}

static void release(ci_run *run, ci_slot *slot) {
    call *c = hold(run);
    for (int n = 0; n < SPARES; n++) {
        if (c->lent[n] != slot->owner) continue;
        c->lent[n] = NULL;
        for (int m = 0; m < SPARES; m++) {
            PyObject *empty = NULL;
            if (__atomic_compare_exchange_n(&spares[m], &empty, slot->owner, 0, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE)) return;
        }
    }
    Py_DecRef(slot->owner);
}

/* A CPU's belongs to the calling thread, and its first cache line holds its size. */
static int scratch(ci_run *run, int device, int64_t bytes, char **memory) {
    if (device != CI_CPU) {
        call *c = hold(run);
        ci_slot slot = {NULL, NULL};
        Py_DecRef(c->gpu_scratch);
        int end = fill(c, &slot, c->gpu_scratch = gpu_bytes(c, bytes), 1);
        *memory = slot.data;
        return end;
    }
    void *block = pthread_getspecific(scratch_key);
    if (!block || *(int64_t *)block < bytes) {
        free(block);
        if (posix_memalign(&block, CI_LINE, (size_t)bytes + CI_LINE)) block = NULL;
        pthread_setspecific(scratch_key, block);
        if (!block) {
            hold(run);
            PyErr_NoMemory();
            return CI_STOPPED;
        }
        *(int64_t *)block = bytes;
    }
    *memory = (char *)block + CI_LINE;
    return CI_DONE;
}

static int threads(ci_run *run) {
    uint32_t count = 1;
    ((call *)run)->torch->threads(&count);
    return (int)count;
}

static void parallel_for(ci_run *run, int workers, void (*work)(int64_t, int64_t, void *), void *closure) {
    ((call *)run)->torch->parallel_for(0, workers, 1, work, closure);
}

static int take_results(call *c, const ci_call *step, PyObject *results) {
    const int32_t *target = (const int32_t *)((const ci_item *)(step + 1) + step->items);
    if (PyTuple_Size(results) != step->results + step->defines)
        return stop(PyExc_RuntimeError, "an operator did not give castiron as many results as it had when traced");
    for (int n = 0; n < step->results; n++) {
        if (target[n] < 0) continue;
        ci_slot *slot = &c->run.slots[target[n]];
        PyObject *tensor = PyTuple_GetItem(results, n);
        Py_IncRef(tensor);
        if (fill(c, slot, tensor, 1)) return CI_STOPPED;
        if ((uintptr_t)slot->data % 16) { /* kernels count on all but inputs being aligned */
            int end = fill(c, slot, PyObject_CallFunctionObjArgs(c->torch->realign, tensor, NULL), 1);
            Py_DecRef(tensor);
            if (end) return end;
        }
    }
    for (int n = step->results; n < step->results + step->defines; n++)
        if (read_integer(PyTuple_GetItem(results, n), &c->run.registers[target[n]])) return CI_STOPPED;
    return CI_DONE;
}

static int invoke(ci_run *run, const ci_call *step) {
    call *c = hold(run);
    c->last_function = step->function;
    PyObject *operands = gather(c, (const ci_item *)(step + 1), step->items, PyTuple_New(step->items), PyTuple_SetItem);
    PyObject *given = operands ? PyObject_CallObject(PyTuple_GetItem(c->executable->functions, step->function), operands) : NULL;
    PyObject *results = given ? PySequence_Tuple(given) : NULL;
    int end = results ? take_results(c, step, results) : CI_STOPPED;
    Py_DecRef(results);
    Py_DecRef(given);
    Py_DecRef(operands);
    return end;
}

static int prepare(ci_run *run, int kernel) {
    PyObject *result = PyObject_CallFunction(hold(run)->executable->prepare, "i", kernel);
    Py_DecRef(result);
    return result ? CI_DONE : CI_STOPPED;
}

static void mark(ci_run *run, int kernel) {
    call *c = (call *)run;
    if (c->range) c->torch->end_range(c->range);
    c->range = NULL;
    if (kernel >= 0 && c->profiled) c->torch->begin_range(c->executable->names[kernel], NULL, NULL, 0, &c->range);
}

static const ci_host host = {allocate, release, scratch, select_device, threads,   parallel_for,
                             invoke,   prepare, busy,    mark,          run_piece, record};

/* A call. */

typedef struct { uintptr_t begin, end; int written; } range;

static int compare_ranges(const void *a, const void *b) {
    uintptr_t first = ((const range *)a)->begin, second = ((const range *)b)->begin;
    return (first > second) - (first < second);
}

/* Kernels assume that a mutated input aliases no other. */
static int check_overlap(call *c) {
    const ci_input *inputs = (const ci_input *)c->run.program->inputs;
    range *ranges = malloc(sizeof(range) * (c->run.program->input_count + 1));
    uintptr_t reach[2] = {0, 0}; /* how far the ranges so far go: the written ones, and all */
    int count = 0, overlap = 0;
    if (!ranges) return PyErr_NoMemory(), CI_STOPPED;
    for (int n = 0; n < c->run.program->input_count; n++) {
        const ci_slot *slot = &c->run.slots[inputs[n].slot];
        const int64_t *sizes, *strides;
        int64_t rank, span = 1;
        int32_t dtype;
        void *tensor = inner(c, slot->owner);
        if (!slot->data || c->torch->rank(tensor, &rank) || c->torch->sizes(tensor, &sizes) ||
            c->torch->strides(tensor, &strides) || c->torch->dtype(tensor, &dtype))
            continue;
        while (rank--) span += (sizes[rank] - 1) * strides[rank];
        uintptr_t begin = (uintptr_t)slot->data;
        ranges[count++] = (range){begin, begin + span * c->torch->element_bytes(dtype), inputs[n].written};
    }
    qsort(ranges, count, sizeof(range), compare_ranges);
    for (range *next = ranges; next < ranges + count; next++) {
        overlap |= next->begin < reach[next->written];
        for (int n = !next->written; n < 2; n++)
            if (next->end > reach[n]) reach[n] = next->end;
    }
    free(ranges);
    return overlap ? stop(c->executable->overlap_error, "an input that is written shares memory with another") : CI_DONE;
}

static int take_arguments(call *c, PyObject *list) {
    const ci_executable *executable = c->executable;
    const ci_binding *binding = (const ci_binding *)executable->program.bindings;
    const ci_input *input = (const ci_input *)executable->program.inputs;
    for (int n = 0; n < executable->program.binding_count; n++, binding++) {
        PyObject *object = PyList_GetItem(list, binding->argument);
        int64_t *value = &c->run.registers[binding->value];
        if (binding->kind == CI_VALUE ? read_integer(object, value) : expect_tensor(c, object)) return CI_STOPPED;
        if (binding->kind == CI_VALUE) continue;
        const int64_t *values;
        int64_t rank = 0;
        c->torch->rank(inner(c, object), &rank);
        if (binding->dim >= rank || (binding->kind == CI_SIZE ? c->torch->sizes : c->torch->strides)(inner(c, object), &values))
            return stop(PyExc_RuntimeError, "castiron was given a tensor with too few dimensions");
        *value = values[binding->dim];
    }
    for (int n = 0; n < executable->program.input_count; n++, input++) {
        PyObject *tensor = input->argument < executable->arguments
                               ? PyList_GetItem(list, input->argument)
                               : PyTuple_GetItem(executable->constants, input->argument - executable->arguments);
        Py_IncRef(tensor);
        if (fill(c, &c->run.slots[input->slot], tensor, input->written)) return CI_STOPPED;
    }
    if (executable->writes && check_overlap(c)) return CI_STOPPED;
    return PyList_SetSlice(list, 0, executable->arguments, NULL) ? CI_STOPPED : CI_DONE;
}

static void restore_device(call *c) {
    PyObject *kind, *value, *traceback;
    PyErr_Fetch(&kind, &value, &traceback);
    Py_DecRef(PyObject_CallFunction(c->torch->leave_device, "i", c->first_device));
    PyErr_Restore(kind, value, traceback);
}

/* Removes it from the end of the arguments, if it is there. The caller keeps it alive. */
static PyObject *take_placement(const ci_executable *executable, PyObject *list) {
    intptr_t last = PyList_Size(list) - 1;
    if (last != executable->arguments || executable->capturer == executable->torch->none) return NULL;
    PyObject *placement = PyList_GetItem(list, last);
    return PyTuple_Size(placement) != 2 || PyList_SetSlice(list, last, last + 1, NULL) ? NULL : placement;
}

/* `self` is a tuple: the address of a ci_executable, and what keeps it alive. */
static PyObject *run_executable(PyObject *self, PyObject *list) {
    const ci_executable *executable = PyLong_AsVoidPtr(PyTuple_GetItem(self, 0));
    PyObject *placement = take_placement(executable, list);
    if (PyList_Size(list) != executable->arguments)
        return PyErr_Format(PyExc_TypeError, "castiron expected a list of %d arguments", (int)executable->arguments);
    int64_t small[STACK_WORDS];
    size_t bytes = ci_frame_bytes(&executable->program);
    void *frame = bytes <= sizeof small ? small : malloc(bytes);
    if (!frame) return PyErr_NoMemory();
    call c = {.run = {&executable->program, &host, executable->kernels, &driver},
              .executable = executable, .torch = executable->torch, .device = CI_CPU, .first_device = CI_CPU};
    PyObject *returns = NULL;
    if (placement) c.run.placement = PyLong_AsLongLong(PyTuple_GetItem(placement, 0)), c.placed = PyTuple_GetItem(placement, 1);
    c.profiled = c.torch->profiling();
    ci_begin(&c.run, frame);
    int end = take_arguments(&c, list);
    if (!end) end = take_status(&c);
    if (!end) end = ci_execute(&c.run);
    end = give_status(&c, end);
    hold(&c.run);
    if (end == CI_DONE)
        returns = gather(&c, c.run.returns, c.run.return_count, PyList_New(c.run.return_count), PyList_SetItem);
    else if (end == CI_BROKEN)
        PyErr_Format(PyExc_RuntimeError, "castiron: %s%s", c.run.message, c.run.detail);
    else if (end != CI_STOPPED)
        PyObject_CallFunction(executable->fail, "ii", c.run.failure, end == CI_FAILED_BEFORE); /* always raises */
    ci_end(&c.run);
    Py_DecRef(c.gpu_scratch);
    if (c.device != c.first_device) restore_device(&c);
    if (frame != small) free(frame);
    return returns;
}

/* What native.py calls. Those that return text return NULL, or what went wrong. */

__attribute__((constructor)) static void start(void) { pthread_key_create(&scratch_key, free); }

EXPORT PyObject *ci_bind(PyObject *self) {
    static PyMethodDef method = {"castiron_run", run_executable, METH_O, NULL};
    return PyCFunction_NewEx(&method, self, NULL);
}

EXPORT void ci_drop_spares(void) {
    for (int n = 0; n < SPARES; n++) Py_DecRef(__atomic_exchange_n(&spares[n], NULL, __ATOMIC_ACQ_REL));
}

EXPORT void ci_drop_graphs(ci_graphs *graphs, int count) {
    for (int n = 0; n < count; n++) ci_forget_graphs(&driver, &graphs[n], 0);
}

static const char *explain(int result) { return result ? ci_driver_error(&driver, result) : NULL; }

EXPORT const char *ci_open_gpu(int number, void **context) {
    const char *problem = ci_driver_open(&driver);
    return problem ? problem : explain(ci_driver_context(&driver, number, context));
}

EXPORT const char *ci_load_kernel(void *context, const char *image, const char *symbol, ci_kernel *kernel) {
    void *module;
    int result = driver.cuCtxPushCurrent(context);
    if (result) return explain(result);
    result = ci_driver_load(&driver, image, symbol, kernel->shared_bytes, &module, &kernel->function);
    driver.cuCtxPopCurrent(&context);
    return explain(result);
}

EXPORT const char *ci_new_stream(void *context, void **stream) {
    enum { NON_BLOCKING = 1 };
    int result = driver.cuCtxPushCurrent(context);
    if (result) return explain(result);
    result = driver.cuStreamCreate(stream, NON_BLOCKING);
    driver.cuCtxPopCurrent(&context);
    return explain(result);
}

EXPORT const char *ci_map_status(void *context, ci_status *status) { return explain(ci_new_status(&driver, context, status)); }
