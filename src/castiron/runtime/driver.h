/* The little of the CUDA driver API that castiron uses, found at run time so that nothing needs CUDA to build. */
#ifndef CASTIRON_DRIVER_H
#define CASTIRON_DRIVER_H

#include <stddef.h>
#include <stdint.h>

typedef struct { void *function; unsigned grid[3], block[3], shared_bytes; void **parameters, **extra; } ci_kernel_node;
typedef struct { int id, padding; int64_t value[8]; } ci_attribute;
typedef struct { unsigned grid[3], block[3], shared_bytes; void *stream; ci_attribute *attributes; unsigned count; } ci_launch;

/* Name, the suffix of its current version, parameters. Each returns a CUresult. Device addresses are pointers. */
#define CI_DRIVER_FUNCTIONS(F) \
    F(cuInit, "", (unsigned)) \
    F(cuGetErrorString, "", (int, const char **)) \
    F(cuDeviceGet, "", (int *, int)) \
    F(cuDeviceGetAttribute, "", (int *, int, int)) \
    F(cuDevicePrimaryCtxRetain, "", (void **, int)) \
    F(cuDevicePrimaryCtxRelease, "_v2", (int)) \
    F(cuCtxGetCurrent, "", (void **)) \
    F(cuCtxSetCurrent, "", (void *)) \
    F(cuCtxPushCurrent, "_v2", (void *)) \
    F(cuCtxPopCurrent, "_v2", (void **)) \
    F(cuCtxSynchronize, "", (void)) \
    F(cuModuleLoadData, "", (void **, const void *)) \
    F(cuModuleUnload, "", (void *)) \
    F(cuModuleGetFunction, "", (void **, void *, const char *)) \
    F(cuFuncSetAttribute, "", (void *, int, int)) \
    F(cuLaunchKernel, "", (void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void *, \
                           void **, void **)) \
    F(cuLaunchKernelEx, "", (const ci_launch *, void *, void **, void **)) \
    F(cuStreamSynchronize, "", (void *)) \
    F(cuEventCreate, "", (void **, unsigned)) \
    F(cuEventRecord, "", (void *, void *)) \
    F(cuEventSynchronize, "", (void *)) \
    F(cuEventDestroy, "_v2", (void *)) \
    F(cuMemAlloc, "_v2", (void **, size_t)) \
    F(cuMemFree, "_v2", (void *)) \
    F(cuMemHostAlloc, "", (void **, size_t, unsigned)) \
    F(cuMemFreeHost, "", (void *)) \
    F(cuMemcpyHtoDAsync, "_v2", (void *, const void *, size_t, void *)) \
    F(cuMemcpyDtoHAsync, "_v2", (void *, const void *, size_t, void *)) \
    F(cuMemcpyDtoDAsync, "_v2", (void *, const void *, size_t, void *)) \
    F(cuMemsetD8Async, "", (void *, unsigned char, size_t, void *)) \
    F(cuPointerGetAttribute, "", (void *, int, const void *)) \
    F(cuStreamCreate, "", (void **, unsigned)) \
    F(cuStreamDestroy, "_v2", (void *)) \
    F(cuStreamBeginCapture, "_v2", (void *, int)) \
    F(cuStreamEndCapture, "", (void *, void **)) \
    F(cuStreamIsCapturing, "", (void *, int *)) \
    F(cuStreamGetCaptureInfo, "_v2", (void *, int *, uint64_t *, void **, void *const **, size_t *)) \
    F(cuGraphExecKernelNodeSetParams, "", (void *, void *, const ci_kernel_node *)) \
    F(cuGraphInstantiateWithFlags, "", (void **, void *, unsigned long long)) \
    F(cuGraphLaunch, "", (void *, void *)) \
    F(cuGraphDestroy, "", (void *)) \
    F(cuGraphExecDestroy, "", (void *))

#define CI_DRIVER_FIELD(name, suffix, parameters) int (*name) parameters;
typedef struct { CI_DRIVER_FUNCTIONS(CI_DRIVER_FIELD) } ci_driver;

/* NULL, or what went wrong. */
const char *ci_driver_open(ci_driver *);
const char *ci_driver_error(const ci_driver *, int result);

/* These return a CUresult, and all but the first need a current context. */
int ci_driver_context(const ci_driver *, int number, void **context);
int ci_driver_load(const ci_driver *, const void *image, const char *symbol, int64_t shared_bytes, void **module,
                   void **function);
/* A zeroed word that the host and every GPU can reach at the same address. */
int ci_driver_status(const ci_driver *, volatile int32_t **status);
int ci_driver_event(const ci_driver *, void **event);

#endif
