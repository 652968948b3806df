/* The functions that AOTInductor's loader calls, over the C interface. They run in a process that has libtorch. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "library.h"

#define EXPORT __attribute__((visibility("default"))) int32_t

enum { TORCH_CPU = 0, TORCH_CUDA = 1 };
/* By PyTorch's number for each. */
static const int32_t dtypes[] = {
    CASTIRON_UINT8, CASTIRON_INT8, CASTIRON_INT16, CASTIRON_INT32, CASTIRON_INT64, CASTIRON_FLOAT16, CASTIRON_FLOAT32,
    CASTIRON_FLOAT64, [11] = CASTIRON_BOOL, [15] = CASTIRON_BFLOAT16, [23] = CASTIRON_FLOAT8_E5M2,
    CASTIRON_FLOAT8_E4M3FN, [27] = CASTIRON_UINT16, CASTIRON_UINT32, CASTIRON_UINT64};

#define TORCH_FUNCTIONS(F) \
    F(get_data_ptr, (void *, void **)) F(get_dim, (void *, int64_t *)) F(get_sizes, (void *, int64_t **)) \
    F(get_dtype, (void *, int32_t *)) F(get_device_type, (void *, int32_t *)) F(is_contiguous, (void *, bool *)) \
    F(get_strides, (void *, int64_t **)) F(get_device_index, (void *, int32_t *)) \
    F(get_current_device_index, (int32_t *)) \
    F(empty_strided, (int64_t, const int64_t *, const int64_t *, int32_t, int32_t, int32_t, void **)) \
    F(copy_, (void *, void *, int32_t)) F(delete_tensor_object, (void *))
#define CUDA_FUNCTIONS(F) F(create_cuda_stream_guard, (void *, int32_t, void **)) F(delete_cuda_stream_guard, (void *))
#define FIELD(name, parameters) int32_t (*name) parameters;

typedef struct {
    TORCH_FUNCTIONS(FIELD)
    CUDA_FUNCTIONS(FIELD)
    castiron_model *model;
    castiron_session *session;
    ci_mutex lock;
    int32_t device;
} container;

static int32_t refused(int32_t result) { return result ? ci_fail(CASTIRON_BAD_INPUT, "libtorch refused a tensor") : CASTIRON_OK; }

static int32_t start(container *c, const char *device) {
    castiron_options options = CASTIRON_DEFAULT_OPTIONS;
    void *torch = dlopen("libtorch_cpu.so", RTLD_NOW | RTLD_NOLOAD);
    int32_t (*threads)(int32_t *) = torch ? dlsym(torch, "torch_get_num_threads") : NULL;
#define FIND(name, parameters) \
    if (!torch || !(c->name = dlsym(torch, "aoti_torch_" #name))) return ci_fail(CASTIRON_UNSUPPORTED, "libtorch has no aoti_torch_" #name);
    TORCH_FUNCTIONS(FIND)
    if (threads) threads(&options.threads);
    if (strncmp(device, CI_ON_GPU ? "cuda" : "cpu", 3)) return ci_fail(CASTIRON_UNSUPPORTED, "this model was not exported for %s", device);
    if (CI_ON_GPU) {
        torch = dlopen("libtorch_cuda.so", RTLD_NOW | RTLD_NOLOAD);
        CUDA_FUNCTIONS(FIND)
        if (device[4] == ':') c->device = atoi(device + 5);
        else if (c->get_current_device_index(&c->device)) return ci_fail(CASTIRON_UNSUPPORTED, "libtorch has no current GPU");
        options.device = c->device;
    }
    CI_TRY(ci_create(&options, &c->model));
    return ci_open_session(c->model, CASTIRON_ASYNC, &c->session);
}

EXPORT AOTInductorModelContainerDelete(container *c) {
    if (!c) return CASTIRON_OK;
    ci_close_session(c->session);
    ci_destroy(c->model);
    free(c);
    return CASTIRON_OK;
}

EXPORT AOTInductorModelContainerCreateWithDevice(container **created, size_t models, const char *device, const char *folder) {
    container *c = calloc(1, sizeof *c);
    if (!c) return ci_no_memory();
    ci_init_mutex(&c->lock);
    int32_t error = start(c, device);
    if (error) AOTInductorModelContainerDelete(c);
    else *created = c;
    return error != CASTIRON_OK;
}

EXPORT AOTInductorModelContainerCreate(container **created, size_t models, bool is_cpu, const char *folder) {
    return AOTInductorModelContainerCreateWithDevice(created, models, is_cpu ? "cpu" : "cuda", folder);
}

/* Makes a contiguous tensor like this one, and points it there. */
static int32_t make(const container *c, castiron_tensor *tensor, void **made) {
    int64_t strides[CASTIRON_MAX_RANK], stride = 1;
    int32_t dtype = 0, on_gpu = tensor->memory == CASTIRON_CUDA;
    for (int dim = tensor->rank; dim--; stride *= tensor->shape[dim] ? tensor->shape[dim] : 1) strides[dim] = stride;
    while (dtypes[dtype] != tensor->dtype) dtype++;
    return refused(c->empty_strided(tensor->rank, tensor->shape, strides, dtype, on_gpu ? TORCH_CUDA : TORCH_CPU,
                                    on_gpu ? c->device : -1, made) || c->get_data_ptr(*made, &tensor->data));
}

/* `span` is all from the first element to the last, wherever they lay before any copy. */
static int32_t take(const container *c, void *given, castiron_tensor *tensor, castiron_tensor *span, void **copy) {
    int64_t rank, *sizes, *strides;
    int32_t dtype, device, number;
    bool is_contiguous;
    CI_TRY(refused(c->get_dim(given, &rank) || c->get_sizes(given, &sizes) || c->get_dtype(given, &dtype) ||
                   c->get_device_type(given, &device) || c->is_contiguous(given, &is_contiguous) ||
                   c->get_strides(given, &strides) || c->get_data_ptr(given, &tensor->data) || c->get_device_index(given, &number)));
    if (CI_ON_GPU && device == TORCH_CUDA && number != c->device)
        return ci_fail(CASTIRON_BAD_INPUT, "the model was loaded on cuda:%d, and an input is on cuda:%d", c->device, number);
    tensor->dtype = (size_t)dtype < sizeof dtypes / sizeof *dtypes ? dtypes[dtype] : 0;
    tensor->memory = device == TORCH_CPU ? CASTIRON_CPU : device == TORCH_CUDA ? CASTIRON_CUDA : 0;
    tensor->rank = (int32_t)rank;
    if (rank > CASTIRON_MAX_RANK || !tensor->dtype || !tensor->memory) return CASTIRON_OK; /* the run says what is wrong */
    for (int dim = 0; dim < rank; dim++) tensor->shape[dim] = sizes[dim];
    *span = (castiron_tensor){tensor->data, tensor->dtype, tensor->memory, 1, {castiron_bytes(tensor) != 0}};
    for (int dim = 0; span->shape[0] && dim < rank; dim++) span->shape[0] += (sizes[dim] - 1) * strides[dim];
    if (is_contiguous) return CASTIRON_OK;
    CI_TRY(make(c, tensor, copy));
    return refused(c->copy_(*copy, given, 0));
}

/* The copies are only queued. The host waits for the model's checks, so that no result of a failed run is handed on. */
static int32_t give(const container *c, const castiron_tensor *outputs, int count, void **results, void *stream) {
    for (int n = 0; n < count; n++) {
        castiron_tensor result = outputs[n];
        CI_TRY(make(c, &result, &results[n]));
        CI_TRY(ci_copy(c->model, result.data, result.memory, outputs[n].data, result.memory, castiron_bytes(&result), stream));
    }
    return CASTIRON_OK;
}

static int32_t run(container *c, void **given, int inputs, void **results, int outputs, void *stream, castiron_tensor *tensors, void **copies) {
    const castiron_entry *entry = ci_library.description.entries;
    castiron_tensor *spans = tensors + inputs + outputs;
    int uses_host_memory = 0;
    for (int n = 0; n < inputs; n++) CI_TRY(take(c, given[n], &tensors[n], &spans[n], &copies[n]));
    if (inputs == entry->input_count) CI_TRY(ci_check_sharing(entry, spans));
    CI_TRY(ci_run_entry(c->session, 0, tensors, inputs, tensors + inputs, outputs, stream));
    for (int n = 0; n < inputs; n++) uses_host_memory |= tensors[n].memory == CASTIRON_CPU;
    CI_TRY(ci_enter(c->model));
    int32_t error = give(c, tensors + inputs, outputs, results, stream);
    int32_t found = uses_host_memory ? ci_synchronize(c->session) : ci_outcome(c->session, ci_settle(&c->session->run));
    ci_leave(c->model);
    CI_TRY(found ? found : error);
    /* A copy that is not needed still tells autograd of the write. */
    for (int n = 0; n < inputs; n++)
        if (entry->inputs[n].is_written) CI_TRY(refused(c->copy_(given[n], copies[n] ? copies[n] : given[n], 0)));
    return CASTIRON_OK;
}

/* The inputs' handles are ours to delete, and the outputs' are the caller's. */
EXPORT AOTInductorModelContainerRun(container *c, void **given, size_t inputs, void **results, size_t outputs, void *stream, void *executor) {
    castiron_tensor *tensors = calloc(2 * inputs + outputs + 1, sizeof *tensors);
    void **copies = calloc(inputs + 1, sizeof *copies), *guard = NULL;
    for (size_t n = 0; n < outputs; n++) results[n] = NULL;
    ci_lock(&c->lock);
    int32_t error = tensors && copies ? CASTIRON_OK : ci_no_memory();
    /* libtorch allocates and copies on its current stream. */
    if (!error && CI_ON_GPU && c->create_cuda_stream_guard(stream, c->device, &guard)) error = ci_fail(CASTIRON_BAD_CALL, "libtorch refused the stream");
    if (!error) error = run(c, given, (int)inputs, results, (int)outputs, stream, tensors, copies);
    if (guard) c->delete_cuda_stream_guard(guard);
    ci_unlock(&c->lock);
    for (size_t n = 0; n < inputs; n++) {
        if (copies && copies[n]) c->delete_tensor_object(copies[n]);
        c->delete_tensor_object(given[n]);
        given[n] = NULL;
    }
    for (size_t n = 0; error && n < outputs; n++) {
        if (results[n]) c->delete_tensor_object(results[n]);
        results[n] = NULL;
    }
    free(tensors);
    free(copies);
    return error != CASTIRON_OK;
}

EXPORT AOTInductorModelContainerRunSingleThreaded(container *c, void **given, size_t inputs, void **results, size_t outputs, void *stream, void *executor) {
    return AOTInductorModelContainerRun(c, given, inputs, results, outputs, stream, executor);
}

EXPORT AOTInductorGetLastError(const char **message) { return *message = ci_last_error(), 0; }
EXPORT AOTInductorModelContainerGetNumInputs(container *c, size_t *count) { return *count = ci_library.description.entries[0].input_count, 0; }
EXPORT AOTInductorModelContainerGetNumOutputs(container *c, size_t *count) { return *count = ci_library.description.entries[0].output_count, 0; }
EXPORT AOTInductorModelContainerGetNumConstants(container *c, size_t *count) { return *count = 0, 0; }
EXPORT AOTInductorModelContainerDidCallLoadConstants(container *c, bool *did) { return *did = true, 0; }

EXPORT AOTInductorModelContainerGetCallSpec(container *c, const char **inputs, const char **outputs) {
    *inputs = @IN_SPEC@;
    *outputs = @OUT_SPEC@;
    return 0;
}

/* The loader looks these up, and warns or fails if they are missing. Their arguments are C++ containers. */
#define REFUSE(name) \
    EXPORT AOTInductor##name(void) { return ci_fail(1, "a castiron package can't do " #name ": export a folder to swap weights"); }
REFUSE(ModelContainerGetConstantName)
REFUSE(ModelContainerGetConstantOriginalFQN)
REFUSE(ModelContainerGetConstantDtype)
REFUSE(ModelContainerUpdateConstantBuffer)
REFUSE(ModelContainerUpdateInactiveConstantBuffer)
REFUSE(ModelContainerRunConstantFolding)
REFUSE(ModelContainerSwapConstantBuffer)
REFUSE(ModelContainerFreeInactiveConstantBuffer)
REFUSE(ModelContainerExtractConstantsMap)
REFUSE(ModelContainerUpdateUserManagedConstantBuffer)
REFUSE(ModelContainerUpdateConstantBufferFromCpu)
REFUSE(ModelContainerGetConstantsBlobSize)
REFUSE(ModelUpdateConstantsFromBlob)
REFUSE(ModelContainerCreateWithExternalConstants)
REFUSE(ModelContainerRunWithLazyCudaGraphs)
REFUSE(ModelContainerSetUseStreamAffinity)
REFUSE(ModelContainerGetStreamAffinityModelIndexForTesting)
