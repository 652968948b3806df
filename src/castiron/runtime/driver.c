#include "driver.h"

#include <string.h>

#ifdef _WIN32
#include <windows.h>
#define OPEN_DRIVER() ((void *)LoadLibraryExW(L"nvcuda.dll", NULL, LOAD_LIBRARY_SEARCH_SYSTEM32))
#define FIND(library, name) ((void *)GetProcAddress((HMODULE)library, name))
#else
#include <dlfcn.h>
#define OPEN_DRIVER() dlopen("libcuda.so.1", RTLD_NOW)
#define FIND dlsym
#endif

enum { MAX_DYNAMIC_SHARED_SIZE_BYTES = 8, SHARED_BYTES_BY_DEFAULT = 48 << 10, PORTABLE_AND_MAPPED = 3, WITHOUT_TIMING = 2 };

const char *ci_driver_open(ci_driver *driver) {
    void *library = OPEN_DRIVER(), *found;
    if (!library) return "the NVIDIA driver is not installed";
#define LOAD(name, suffix, parameters) \
    if (!(found = FIND(library, #name suffix))) return "the NVIDIA driver is too old: it has no " #name; \
    memcpy(&driver->name, &found, sizeof found);
    CI_DRIVER_FUNCTIONS(LOAD)
    int result = driver->cuInit(0);
    return result ? ci_driver_error(driver, result) : NULL;
}

const char *ci_driver_error(const ci_driver *driver, int result) {
    const char *text = NULL;
    driver->cuGetErrorString(result, &text);
    return text ? text : "unknown error";
}

int ci_driver_context(const ci_driver *driver, int number, void **context) {
    int device, result = driver->cuDeviceGet(&device, number);
    return result ? result : driver->cuDevicePrimaryCtxRetain(context, device);
}

int ci_driver_load(const ci_driver *driver, const void *image, const char *symbol, int64_t shared_bytes, void **module,
                   void **function) {
    int result = driver->cuModuleLoadData(module, image);
    if (!result) result = driver->cuModuleGetFunction(function, *module, symbol);
    if (!result && shared_bytes >= SHARED_BYTES_BY_DEFAULT)
        result = driver->cuFuncSetAttribute(*function, MAX_DYNAMIC_SHARED_SIZE_BYTES, (int)shared_bytes);
    return result;
}

int ci_driver_status(const ci_driver *driver, volatile int32_t **status) {
    void *memory;
    int result = driver->cuMemHostAlloc(&memory, sizeof(int32_t), PORTABLE_AND_MAPPED);
    if (!result) *(*status = memory) = 0;
    return result;
}

int ci_driver_event(const ci_driver *driver, void **event) { return driver->cuEventCreate(event, WITHOUT_TIMING); }
