/* Checks each input by itself. Conditions between inputs are the first steps of the entry's program. */
#include "library.h"
#include "safetensors.h"

enum { DEVICE_POINTER = 3 };

static int32_t check_shape(const castiron_port *port, const castiron_tensor *input) {
    char text[CI_SHAPE_TEXT], allowed[64];
    int64_t bytes = input->dtype >> 11;
    if (input->rank != port->rank)
        return ci_fail(CASTIRON_BAD_INPUT, "input '%s' must have rank %d, and has rank %d", port->name, port->rank, input->rank);
    for (int dim = 0; dim < port->rank; dim++) {
        long long size = input->shape[dim], min = port->min[dim], max = port->max[dim];
        if (size < min || size > max) {
            snprintf(allowed, sizeof allowed, min == max ? "%lld" : max == INT64_MAX ? "at least %lld" : "from %lld to %lld", min, max);
            return ci_fail(CASTIRON_BAD_INPUT, "input '%s' has the shape %s, and the size of its dimension %d must be %s",
                           port->name, ci_shape_text(input, text), dim, allowed);
        }
        if ((size | bytes) >> 31 && size && bytes > INT64_MAX / size)
            return ci_fail(CASTIRON_BAD_INPUT, "input '%s' has the shape %s, which no memory can hold", port->name, ci_shape_text(input, text));
        bytes *= size;
    }
    return CASTIRON_OK;
}

static int32_t check_memory(const castiron_model *model, const castiron_port *port, const castiron_tensor *input) {
    int may_be_on_gpu = CI_ON_GPU && !port->is_number;
    void *address;
    if (input->memory != CASTIRON_CPU && (input->memory != CASTIRON_CUDA || !may_be_on_gpu))
        return ci_fail(CASTIRON_BAD_INPUT, "input '%s' must be in %s memory", port->name, may_be_on_gpu ? "CPU or CUDA" : "CPU");
    if (!castiron_bytes(input)) return CASTIRON_OK;
    if (!input->data) return ci_fail(CASTIRON_BAD_CALL, "the data of input '%s' is a null pointer", port->name);
    if ((uintptr_t)input->data & (uintptr_t)((input->dtype >> 11) - 1))
        return ci_fail(CASTIRON_BAD_INPUT, "the data of input '%s' is not aligned for %s", port->name, ci_dtype_name(input->dtype));
    if (input->memory == CASTIRON_CUDA && model->driver.cuPointerGetAttribute(&address, DEVICE_POINTER, input->data))
        return ci_fail(CASTIRON_BAD_INPUT, "the data of input '%s' is not memory that this model's GPU can reach", port->name);
    return CASTIRON_OK;
}

int ci_overlap(const castiron_tensor *tensor, const void *data, size_t bytes) {
    uintptr_t first = (uintptr_t)tensor->data, second = (uintptr_t)data;
    size_t own = castiron_bytes(tensor);
    return own && bytes && first < second + bytes && second < first + own;
}

int32_t ci_check_inputs(const castiron_model *model, const castiron_entry *entry, const castiron_tensor *inputs) {
    for (int n = 0; n < entry->input_count; n++) {
        const castiron_port *port = &entry->inputs[n];
        if (inputs[n].dtype != port->dtype)
            return ci_fail(CASTIRON_BAD_INPUT, "input '%s' must have the dtype %s, and has %s", port->name,
                           ci_dtype_name(port->dtype), ci_dtype_name(inputs[n].dtype));
        CI_TRY(check_shape(port, &inputs[n]));
        CI_TRY(check_memory(model, port, &inputs[n]));
    }
    return ci_check_sharing(entry, inputs);
}

int32_t ci_check_sharing(const castiron_entry *entry, const castiron_tensor *inputs) {
    for (int n = 0; n < entry->input_count; n++)
        for (int other = 0; entry->inputs[n].is_written && other < entry->input_count; other++)
            if (other != n && ci_overlap(&inputs[n], inputs[other].data, castiron_bytes(&inputs[other])))
                return ci_fail(CASTIRON_BAD_INPUT, "the model writes to input '%s', so it may not share memory with input '%s'",
                               entry->inputs[n].name, entry->inputs[other].name);
    return CASTIRON_OK;
}
