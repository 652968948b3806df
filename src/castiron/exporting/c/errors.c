/* The calling thread's last error message. */
#include <stdarg.h>
#include <string.h>

#include "library.h"

enum { CUDA_OUT_OF_MEMORY = 2, MESSAGE = 1024 };

static CI_THREAD_LOCAL char message[MESSAGE];

const char *ci_last_error(void) { return message; }

int32_t ci_fail(int32_t code, const char *format, ...) {
    char text[MESSAGE]; /* an argument may be the last message */
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    memcpy(message, text, sizeof text);
    return code;
}

int32_t ci_no_memory(void) { return ci_fail(CASTIRON_OUT_OF_MEMORY, "out of memory"); }

int32_t ci_check_cuda(const castiron_model *model, int result) {
    if (!result) return CASTIRON_OK;
    return ci_fail(result == CUDA_OUT_OF_MEMORY ? CASTIRON_OUT_OF_MEMORY : CASTIRON_DEVICE_ERROR,
                   "the CUDA driver reported an error: %s", ci_driver_error(&model->driver, result));
}
