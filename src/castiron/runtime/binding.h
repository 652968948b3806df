/* What the binding's files share. It declares what they use of CPython's stable ABI and of libtorch, so that they
   build with no headers of theirs. native.py mirrors the structures. */
#ifndef CASTIRON_BINDING_H
#define CASTIRON_BINDING_H

#include "replay.h"

typedef struct PyObject PyObject;
typedef struct { const char *name; PyObject *(*function)(PyObject *, PyObject *); int flags; const char *doc; } PyMethodDef;
enum { METH_O = 8 };
extern PyObject *PyExc_TypeError, *PyExc_RuntimeError;
void Py_IncRef(PyObject *), Py_DecRef(PyObject *), PyEval_RestoreThread(void *);
void *PyEval_SaveThread(void), *PyLong_AsVoidPtr(PyObject *);
void PyErr_Fetch(PyObject **, PyObject **, PyObject **), PyErr_Restore(PyObject *, PyObject *, PyObject *);
long long PyLong_AsLongLong(PyObject *);
intptr_t PyList_Size(PyObject *), PyTuple_Size(PyObject *);
int PyErr_CheckSignals(void), PyType_IsSubtype(PyObject *, PyObject *);
int PyList_SetItem(PyObject *, intptr_t, PyObject *), PyTuple_SetItem(PyObject *, intptr_t, PyObject *);
int PyList_SetSlice(PyObject *, intptr_t, intptr_t, PyObject *);
PyObject *PyCFunction_NewEx(PyMethodDef *, PyObject *, PyObject *), *PyLong_FromLongLong(long long);
PyObject *PyErr_Format(PyObject *, const char *, ...), *PyErr_NoMemory(void), *PyErr_Occurred(void);
PyObject *PyList_New(intptr_t), *PyList_GetItem(PyObject *, intptr_t), *PySequence_Tuple(PyObject *);
PyObject *PyTuple_New(intptr_t), *PyTuple_GetItem(PyObject *, intptr_t), *PyObject_Type(PyObject *);
PyObject *PyObject_CallObject(PyObject *, PyObject *), *PyObject_CallFunction(PyObject *, const char *, ...);
PyObject *PyObject_CallFunctionObjArgs(PyObject *, ...), *PyObject_CallMethod(PyObject *, const char *, const char *, ...);
void PyErr_NormalizeException(PyObject **, PyObject **, PyObject **);

enum { DTYPES = 16, UINT8 = 1, MAX_RANK = 64, SPARES = 4, STACK_WORDS = 1024, HUGE_PAGE = 2 << 20 };

/* compat/tensors.py says what these are. A `void *` tensor is the at::Tensor inside a Python one. */
typedef struct {
    int (*data)(void *, char **), (*data_to_read)(void *, char **), (*numel)(void *, int64_t *), (*dtype)(void *, int32_t *);
    int (*rank)(void *, int64_t *), (*sizes)(void *, const int64_t **), (*strides)(void *, const int64_t **);
    size_t (*element_bytes)(int32_t);
    int (*reinterpret)(void *, int64_t, const int64_t *, const int64_t *, int64_t, void **), (*discard)(void *);
    PyObject *(*wrap)(void *);
    int (*threads)(uint32_t *);
    int (*parallel_for)(int64_t, int64_t, int64_t, void (*)(int64_t, int64_t, void *), void *);
    _Bool (*profiling)(void);
    int (*begin_range)(const char *, void *, void *, uint64_t, void **), (*end_range)(void *);
    PyObject *none, *tensor_type, *dtypes, *empty_cpu, *empty_cuda, *workspace, *restride, *realign;
    PyObject *enter_device, *leave_device, *stream;
    int64_t tensor_offset;
    int32_t scalar_types[DTYPES];
} ci_torch;

/* A status word, in which GPU kernels report failures. A call must not see another's failure, so each stream has its
   own, and concurrent threads get more. The first in a list is for calls that the caller captures. */
typedef struct ci_status {
    struct ci_status *next;
    volatile int32_t *word;
    void *event, *stream;
    int64_t is_claimed, in_use;
} ci_status;

typedef struct {
    ci_program program;
    const ci_torch *torch;
    const ci_kernel *const volatile *kernels;
    const char *const *names; /* of the kernels */
    ci_status *statuses; /* or NULL, if no GPU kernel can fail */
    void **contexts; /* by GPU */
    ci_graphs *graphs; /* by piece */
    PyObject *constants, *functions, *prepare, *fail, *overlap_error, *capturer;
    int64_t arguments, writes, first_gpu, last_gpu;
} ci_executable;

typedef struct {
    ci_run run;
    const ci_executable *executable;
    const ci_torch *torch;
    void *thread; /* not NULL while others may have the GIL */
    int device, first_device, profiled;
    void *stream, *range;
    PyObject *gpu_scratch;
    PyObject *placed; /* by slot, None or the tensor whose memory it gets. NULL if the call has no placement */
    ci_status *status;
    int last_function;
    PyObject *lent[SPARES]; /* the CPU workspaces in use */
} call;

/* The GIL is given up at the first slow thing, and taken back only when Python is next needed. */
static inline void busy(ci_run *run) {
    call *c = (call *)run;
    if (!c->thread) c->thread = PyEval_SaveThread();
}

static inline call *hold(ci_run *run) {
    call *c = (call *)run;
    if (c->thread) PyEval_RestoreThread(c->thread);
    c->thread = NULL;
    return c;
}

static inline int stop(PyObject *kind, const char *message) {
    PyErr_Format(kind, "%s", message);
    return CI_STOPPED;
}

static inline void *inner(const call *c, PyObject *tensor) { return (char *)tensor + c->torch->tensor_offset; }

/* tensors.c */
int expect_tensor(const call *, PyObject *), fill(call *, ci_slot *, PyObject *, int is_written), read_integer(PyObject *, int64_t *);
PyObject *extents(const call *, const ci_layout *, int strides), *dtype_of(const call *, const ci_layout *);
PyObject *alias(call *, PyObject *base, const ci_layout *, int64_t offset);
PyObject *gather(call *, const ci_item *, int count, PyObject *sequence, int (*set)(PyObject *, intptr_t, PyObject *));

/* status.c. A call takes a status before its steps, and gives it back with how they ended. */
int ci_new_status(const ci_driver *, void *context, ci_status *);
int take_status(call *), give_status(call *, int end);

/* capture.c */
int run_piece(ci_run *, const ci_piece *), record(ci_run *, const ci_variant *, const ci_kernel_node *, int early);

#endif
