/* The runtime: an interpreter for a program's tables. Its host (PyTorch's binding, or an exported library) provides
   memory, streams and threads through the callbacks of ci_host. */
#ifndef CASTIRON_CORE_H
#define CASTIRON_CORE_H

#include <stddef.h>
#include <stdint.h>

#include "driver.h"

#define CI_CPU (-1) /* any other device is the number of a GPU */
#define CI_LINE 64  /* bytes in a cache line */

/* An instruction is the word `operation | length << 8`, then its fields. Every number that a run computes or needs
   is in a register, and every block of memory is in a slot. encode.py writes these. */
enum {
    CI_ADD, CI_MUL, CI_DIV, CI_MOD, CI_MIN, CI_MAX, /* result, a, b */
    CI_JUMP,     /* register, where to go if it is zero */
    CI_REQUIRE,  /* register, the failure if it is negative */
    CI_ALLOCATE, /* slot, layout, whether it is a workspace */
    CI_RELEASE,  /* slot */
    CI_MOVE,     /* to slot, from slot */
    CI_COPY,     /* to slot, a ci_item */
    CI_READ,     /* for each size: register, a ci_item */
    CI_LAUNCH,   /* device, whether it is brief, site, a bit for each failure that traps, then each ci_variant */
    CI_INVOKE,   /* a ci_call */
    CI_RETURN,   /* a ci_item for each */
    CI_PIECE,    /* a ci_piece */
    CI_MARK,     /* device. Records an event: failures of the kernels so far must be reported before any result is exposed */
    CI_SETTLE    /* waits for the mark */
};

/* `extents` are the registers of the shape, then of the strides. */
typedef struct { int32_t dtype, element_bytes, device, rank, extents[]; } ci_layout;

/* An integer, or a tensor that starts `value` bytes into a slot. WHOLE says that it is the slot's own tensor. */
enum { CI_NONE, CI_INTEGER, CI_VIEW, CI_WHOLE };
typedef struct { int32_t kind, value, slot, layout; } ci_item;

/* Followed by its conditions, then (slot, offset, must be aligned) for each argument, then its sizes. */
typedef struct { int32_t kernel, tasks, scratch, can_fail, conditions, arguments, sizes; } ci_variant;

/* Followed by its items, a slot or -1 for each result, and a register for each size that it defines. */
typedef struct { int32_t function, items, results, defines; } ci_call;

/* Steps that a CUDA graph may stand for. Followed by the registers of the values that `size` may have (if there are
   none, any), those of the sizes that the steps depend on, the slots whose addresses a graph can't change, the slots
   whose addresses it can, and the steps, which end with a CI_RETURN. Slots from `first` up to `last` are its own. */
typedef struct { int32_t number, device, size, allowed, sizes, pinned, movable, first, last; } ci_piece;

/* The host fills these slots and registers before a run. Arguments past the program's own are its constants. */
enum { CI_VALUE, CI_SIZE, CI_STRIDE };
typedef struct { int32_t slot, argument, written; } ci_input;
typedef struct { int32_t value, argument, kind, dim; } ci_binding;

typedef struct {
    const int32_t *code, *layouts, *inputs, *bindings;
    const int64_t *registers; /* as a run starts */
    int32_t input_count, binding_count, register_count, slot_count;
    int32_t widest; /* the most arguments and sizes that a kernel has */
} ci_program;

typedef void ci_function(void *const *arguments, const int64_t *sizes, int64_t begin, int64_t end, char *scratch,
                         volatile int32_t *status, int32_t site);
typedef struct {
    void *function; /* a ci_function, or a CUfunction */
    int64_t threads, shared_bytes, scratch_bytes;
    int64_t uses_pdl; /* programmatic dependent launch: in a CUDA graph, it may start before the previous kernel ends */
} ci_kernel;

typedef struct {
    char *data;
    void *owner; /* the host's; NULL if there is nothing to release */
} ci_slot;

/* How a run ends. */
enum {
    CI_DONE,
    CI_FAILED,  /* `failure` says which of the program's checks */
    CI_STOPPED, /* the host stopped it, and knows why */
    CI_BROKEN,  /* `message` says why */
    CI_FAILED_BEFORE /* like CI_FAILED, but in a GPU kernel that no run waited for, or that trapped */
};

typedef struct ci_run ci_run;

/* Those that return an int return CI_DONE, or how the run is to end. */
typedef struct {
    int (*allocate)(ci_run *, ci_slot *, const ci_layout *, int is_workspace);
    void (*release)(ci_run *, ci_slot *);
    int (*scratch)(ci_run *, int device, int64_t bytes, char **memory); /* on a cache line; good until the next */
    int (*select)(ci_run *, int device, void **stream);                 /* makes that GPU's context current */
    int (*threads)(ci_run *);
    /* Calls `work` once for each worker, on any threads, and waits. */
    void (*parallel_for)(ci_run *, int workers, void (*work)(int64_t begin, int64_t end, void *), void *closure);
    /* The rest may be NULL, if the program has no call and no kernel is missing. */
    int (*invoke)(ci_run *, const ci_call *);
    int (*prepare)(ci_run *, int kernel); /* fills in a kernel that is NULL */
    void (*busy)(ci_run *);               /* something slow is about to happen */
    void (*mark)(ci_run *, int kernel);   /* for a profiler: a launch of that kernel begins, or with -1 it is over */
    int (*piece)(ci_run *, const ci_piece *);
    int (*record)(ci_run *, const ci_variant *, const ci_kernel_node *, int early); /* launches while `recording` */
    int (*again)(ci_run *); /* a loop is about to start another iteration */
} ci_host;

struct ci_run {
    const ci_program *program;
    const ci_host *host;
    const ci_kernel *const volatile *kernels;
    const ci_driver *driver;
    volatile int32_t *gpu_status; /* mapped memory, or NULL if no GPU kernel can fail */
    void *event;                  /* for CI_MARK, which with none waits at once */
    int is_captured;              /* by the caller, in a CUDA graph. Nothing can wait then, so every failure traps */
    int64_t placement;            /* names the addresses that the host gives to allocations, or 0 if they may be any */
    /* Set by ci_begin. */
    int marked; /* a device, or CI_CPU */
    int64_t *registers, *sizes;
    ci_slot *slots;
    void **arguments, **parameters, *recording;
    /* Set by ci_execute. */
    const ci_item *returns;
    int32_t return_count, failure;
    const char *message, *detail;
};

/* A run is: ci_begin with a frame of this size, the host's inputs and bindings, ci_execute, and always ci_end. */
size_t ci_frame_bytes(const ci_program *);
void ci_begin(ci_run *, void *frame);
int ci_execute(ci_run *);
void ci_end(ci_run *);

/* Runs instructions up to a CI_RETURN. */
int ci_steps(ci_run *, const int32_t *code);
void ci_release(ci_run *, ci_slot *);
/* Waits for a GPU, and reports what its kernels found. */
int ci_wait(ci_run *, int device);
/* The same, but only as far as the last mark. */
int ci_settle(ci_run *);
/* The bytes from a tensor's first element to its last, or -1 if no tensor can have that layout. */
int64_t ci_span(const ci_run *, const ci_layout *);

static inline const ci_layout *ci_layout_of(const ci_run *run, const ci_item *item) {
    return (const ci_layout *)(run->program->layouts + item->layout);
}

/* A tensor with no elements may have no memory, so the sum is one of integers. */
static inline char *ci_address(const ci_run *run, int32_t slot, int32_t offset) {
    return (char *)((uintptr_t)run->slots[slot].data + (uintptr_t)run->registers[offset]);
}

#endif
