/* The library's only visible functions. Each has the model's name in its own, so that two models can be linked. */
#ifdef _WIN32
#define CASTIRON_API __declspec(dllexport)
#else
#define CASTIRON_API __attribute__((visibility("default")))
#endif
#include "../model.h"
#include "library.h"

const castiron_description *model_describe(void) { return &ci_library.description; }
const char *model_last_error(void) { return ci_last_error(); }
int32_t model_create(const castiron_options *options, castiron_model **model) { return ci_create(options, model); }
void model_destroy(castiron_model *model) { ci_destroy(model); }
const char *model_arch(const castiron_model *model) { return model ? model->build->arch : ""; }
int32_t model_swap_weights(castiron_model *model, const char *path) { return ci_swap_weights(model, path); }
void model_close_session(castiron_session *session) { ci_close_session(session); }
int32_t model_reset(castiron_session *session) { return ci_reset(session); }
int32_t model_wait(castiron_session *session) { return ci_finish(session); }

int32_t model_open_session(castiron_model *model, uint32_t flags, castiron_session **session) {
    return ci_open_session(model, flags, session);
}

int32_t model_run(castiron_session *session, int32_t entry, const castiron_tensor *inputs, int32_t input_count,
                  castiron_tensor *outputs, int32_t output_count, void *stream) {
    return ci_run_entry(session, entry, inputs, input_count, outputs, output_count, stream);
}

int32_t model_copy(castiron_session *session, const castiron_tensor *output, void *to, size_t capacity, int32_t memory) {
    return ci_copy_output(session, output, to, capacity, memory);
}

int32_t model_set_interrupt(castiron_session *session, int32_t (*should_stop)(void *), void *closure) {
    return ci_set_interrupt(session, should_stop, closure);
}
