/* The types of castiron's C interface. They are the same for every exported model. */
#ifndef CASTIRON_INTERFACE_1
#define CASTIRON_INTERFACE_1

#include <stddef.h>
#include <stdint.h>

/* A library of a later version works with this header. Only castiron_description and castiron_options may grow, at
   their ends, and there may be new error codes, dtypes, flags and functions. */
#define CASTIRON_VERSION 1
#define CASTIRON_MAX_RANK 16

/* What a function returns. After any error, the model and the session can still be used. */
enum {
    CASTIRON_OK = 0,
    CASTIRON_BAD_CALL = 1,      /* a null pointer, a wrong count, or a session that another thread is using */
    CASTIRON_BAD_INPUT = 2,     /* a wrong dtype, rank or size, or a check in the model that failed */
    CASTIRON_BAD_INDEX = 3,     /* an index in the data is out of range */
    CASTIRON_BAD_WEIGHTS = 4,   /* missing, cut short, damaged, or of the wrong shape */
    CASTIRON_UNSUPPORTED = 5,   /* the library has no code for this CPU or GPU, or there is no GPU */
    CASTIRON_OUT_OF_MEMORY = 6,
    CASTIRON_DEVICE_ERROR = 7,  /* the CUDA driver reported an error */
    CASTIRON_INTERRUPTED = 8    /* the host asked to stop a loop */
};

/* Element types: DLPack's type code, plus 256 times the number of bits. */
enum {
    CASTIRON_BOOL = 0x0806,
    CASTIRON_INT8 = 0x0800, CASTIRON_INT16 = 0x1000, CASTIRON_INT32 = 0x2000, CASTIRON_INT64 = 0x4000,
    CASTIRON_UINT8 = 0x0801, CASTIRON_UINT16 = 0x1001, CASTIRON_UINT32 = 0x2001, CASTIRON_UINT64 = 0x4001,
    CASTIRON_FLOAT16 = 0x1002, CASTIRON_FLOAT32 = 0x2002, CASTIRON_FLOAT64 = 0x4002, CASTIRON_BFLOAT16 = 0x1004,
    CASTIRON_FLOAT8_E4M3FN = 0x080a, CASTIRON_FLOAT8_E5M2 = 0x080c
};

/* Kinds of memory: DLPack's device types. */
enum { CASTIRON_CPU = 1, CASTIRON_CUDA = 2 };

/* Contiguous, with the last dimension fastest. For example: {data, CASTIRON_FLOAT32, CASTIRON_CPU, 2, {1, 10}}. */
typedef struct {
    void *data;
    int32_t dtype, memory, rank;
    int64_t shape[CASTIRON_MAX_RANK];
} castiron_tensor;

/* An input or an output. Each size is within min and max. A number is a tensor of rank 0 in CPU memory. */
typedef struct {
    const char *name;
    int32_t dtype, rank, is_number, is_written;
    int64_t min[CASTIRON_MAX_RANK], max[CASTIRON_MAX_RANK];
} castiron_port;

typedef struct {
    const char *name;
    int32_t input_count, output_count;
    const castiron_port *inputs, *outputs;
} castiron_entry;

typedef struct {
    int32_t version; /* the CASTIRON_VERSION that the library was built with */
    int32_t memory;  /* where it computes */
    const char *name;
    int32_t entry_count, has_state;
    const castiron_entry *entries;
} castiron_description;

/* Start from CASTIRON_DEFAULT_OPTIONS. */
typedef struct {
    uint32_t size;       /* of this structure, so that it can grow */
    int32_t device;      /* which GPU */
    int32_t threads;     /* 0: one for each core that the process may use */
    const char *weights; /* a UTF-8 path. NULL: the file beside the library */
} castiron_options;
#define CASTIRON_DEFAULT_OPTIONS {sizeof(castiron_options), 0, 0, NULL}

/* Flags for a session. Neither has any effect on a CPU. */
enum {
    CASTIRON_ASYNC = 1,      /* a run returns once its work is queued; a later wait, copy or run reports its errors */
    CASTIRON_CUDA_GRAPHS = 2 /* launches that repeat exactly are replayed as a CUDA graph */
};

typedef struct castiron_model castiron_model;     /* weights and kernels, which any number of threads can share */
typedef struct castiron_session castiron_session; /* workspace, outputs and mutable state, for one thread at a time */

static inline size_t castiron_bytes(const castiron_tensor *tensor) {
    size_t bytes = (size_t)(tensor->dtype >> 11);
    int32_t dim;
    for (dim = 0; dim < tensor->rank; dim++) bytes *= (size_t)tensor->shape[dim];
    return bytes;
}

/* Include dlpack.h first to get these. Neither copies any elements. */
#if defined(DLPACK_MAJOR_VERSION) || defined(DLPACK_VERSION)

/* CASTIRON_BAD_INPUT unless the tensor is contiguous, and in CPU or CUDA memory. */
static inline int32_t castiron_from_dlpack(const DLTensor *from, castiron_tensor *to) {
    int32_t dim, empty = 0, dense = 1;
    uint64_t stride = 1;
    if (!from || !to) return CASTIRON_BAD_CALL;
    if (from->ndim < 0 || from->ndim > CASTIRON_MAX_RANK || from->dtype.lanes != 1) return CASTIRON_BAD_INPUT;
    for (dim = from->ndim - 1; dim >= 0; dim--) {
        to->shape[dim] = from->shape[dim];
        empty |= from->shape[dim] == 0;
        dense &= !from->strides || from->shape[dim] == 1 || (uint64_t)from->strides[dim] == stride;
        stride *= (uint64_t)from->shape[dim];
    }
    to->data = from->data ? (char *)from->data + from->byte_offset : NULL;
    to->dtype = from->dtype.code | from->dtype.bits << 8;
    to->memory = (int32_t)from->device.device_type;
    to->rank = from->ndim;
    return (dense || empty) && (to->memory == CASTIRON_CPU || to->memory == CASTIRON_CUDA) ? CASTIRON_OK : CASTIRON_BAD_INPUT;
}

/* The result points at `from`'s shape, and at `strides`, which this fills. `device` is the model's GPU, or 0. */
static inline DLTensor castiron_to_dlpack(castiron_tensor *from, int32_t device, int64_t strides[CASTIRON_MAX_RANK]) {
    DLTensor to;
    int32_t dim;
    for (dim = from->rank - 1; dim >= 0; dim--)
        strides[dim] = dim == from->rank - 1 ? 1 : strides[dim + 1] * from->shape[dim + 1];
    to.data = from->data;
    to.device.device_type = (DLDeviceType)from->memory;
    to.device.device_id = from->memory == CASTIRON_CUDA ? device : 0;
    to.ndim = from->rank;
    to.dtype.code = (uint8_t)(from->dtype & 0xff);
    to.dtype.bits = (uint8_t)(from->dtype >> 8);
    to.dtype.lanes = 1;
    to.shape = from->shape;
    to.strides = strides;
    to.byte_offset = 0;
    return to;
}

#endif
#endif
