/* Creates and destroys a model: opens its device, and loads its kernels and weights. */
#include <stdlib.h>

#include "library.h"

enum { CAPABILITY_MAJOR = 75, CAPABILITY_MINOR = 76 };
enum { MOST_THREADS = 1024, LARGEST_OPTIONS = 256 };

/* Kernels. */

static void unload_kernels(castiron_model *model) {
    for (int n = 0; model->modules && n < model->build->code_count; n++)
        if (model->modules[n]) model->driver.cuModuleUnload(model->modules[n]);
    free(model->modules);
    free(model->codes);
    free((void *)model->kernels);
    model->modules = NULL;
    model->codes = NULL;
    model->kernels = NULL;
}

static int32_t load_kernels(castiron_model *model, const ci_build *build) {
    unload_kernels(model);
    model->build = build;
    model->modules = calloc(build->code_count + 1, sizeof *model->modules);
    model->codes = calloc(build->code_count + 1, sizeof *model->codes);
    model->kernels = calloc(build->kernel_count + 1, sizeof *model->kernels);
    if (!model->modules || !model->codes || !model->kernels) return ci_no_memory();
    for (int n = 0; n < build->code_count; n++) {
        const ci_code *code = &build->codes[n];
        model->codes[n] = code->kernel;
        if (CI_ON_GPU && ci_check_cuda(model, ci_driver_load(&model->driver, ci_data + code->place, code->symbol, code->kernel.shared_bytes,
                                                         &model->modules[n], &model->codes[n].function)))
            return ci_fail(CASTIRON_UNSUPPORTED, "the kernels for %s did not load, and the driver may be too old: %s", build->arch, ci_last_error());
    }
    for (int n = 0; n < build->kernel_count; n++) model->kernels[n] = &model->codes[build->kernels[n]];
    return CASTIRON_OK;
}

static int32_t pick_kernels(castiron_model *model) {
    int major = 0, minor = 0;
    int32_t error = CASTIRON_OK;
    if (CI_ON_GPU) {
        CI_TRY(ci_check_cuda(model, model->driver.cuDeviceGetAttribute(&major, CAPABILITY_MAJOR, model->device)));
        CI_TRY(ci_check_cuda(model, model->driver.cuDeviceGetAttribute(&minor, CAPABILITY_MINOR, model->device)));
    }
    int gpu = 10 * major + minor;
    for (const ci_build *build = ci_library.builds; build < ci_library.builds + ci_library.build_count; build++)
        if (build->lowest_gpu <= gpu && gpu <= build->highest_gpu && ci_cpu_has(build->features))
            if (!(error = load_kernels(model, build))) return CASTIRON_OK;
    if (error) return error;
    if (CI_ON_GPU) return ci_fail(CASTIRON_UNSUPPORTED, "this GPU is sm_%d, and the library has no kernels for it", gpu);
    return ci_fail(CASTIRON_UNSUPPORTED, "this CPU lacks instructions of %s, the least that the library was exported for",
                   ci_library.builds[ci_library.build_count - 1].arch);
}

/* The model. */

static int32_t open_gpu(castiron_model *model, int number) {
    const char *problem = ci_driver_open(&model->driver);
    void *context;
    if (problem) return ci_fail(CASTIRON_UNSUPPORTED, "this model needs an NVIDIA GPU: %s", problem);
    if (model->driver.cuDeviceGet(&model->device, number)) return ci_fail(CASTIRON_UNSUPPORTED, "there is no GPU %d", number);
    CI_TRY(ci_check_cuda(model, ci_driver_context(&model->driver, number, &context)));
    model->context = context;
    return CASTIRON_OK;
}

static int32_t start(castiron_model *model, const castiron_options *options) {
    if (CI_ON_GPU) CI_TRY(open_gpu(model, options->device));
    model->threads = CI_ON_GPU ? 1 : options->threads ? options->threads : ci_cores();
    if (!(model->pool = ci_new_pool(model->threads))) return ci_no_memory();
    CI_TRY(ci_enter(model));
    char *beside = !options->weights && ci_library.weights_file ? ci_beside(ci_library.weights_file) : NULL;
    int32_t error = pick_kernels(model);
    if (!error && !options->weights && ci_library.weights_file && !beside)
        error = ci_fail(CASTIRON_BAD_WEIGHTS, "the library can't find its own folder, so give the path of %s", ci_library.weights_file);
    if (!error) error = ci_read_weights(model, beside ? beside : options->weights, 1, &model->weights);
    free(beside);
    ci_leave(model);
    return error;
}

int32_t ci_create(const castiron_options *options, castiron_model **created) {
    static const castiron_options defaults = CASTIRON_DEFAULT_OPTIONS;
    if (!created) return ci_fail(CASTIRON_BAD_CALL, "the place for the model is a null pointer");
    *created = NULL;
    if (!options) options = &defaults;
    if (options->size < sizeof *options || options->size > LARGEST_OPTIONS)
        return ci_fail(CASTIRON_BAD_CALL, "options must start from CASTIRON_DEFAULT_OPTIONS");
    for (size_t n = sizeof *options; n < options->size; n++)
        if (((const char *)options)[n]) return ci_fail(CASTIRON_BAD_CALL, "an option is set that this library is too old to know");
    if (options->threads < 0 || options->threads > MOST_THREADS)
        return ci_fail(CASTIRON_BAD_CALL, "threads must be from 0 to %d, and is %d", MOST_THREADS, options->threads);
    if (options->device && !CI_ON_GPU) return ci_fail(CASTIRON_BAD_CALL, "this model runs on the CPU, so device must be 0");
    castiron_model *model = calloc(1, sizeof *model);
    if (!model) return ci_no_memory();
    model->users = 1;
    ci_init_mutex(&model->lock);
    int32_t error = start(model, options);
    if (error) ci_destroy(model);
    else *created = model;
    return error;
}

void ci_destroy(castiron_model *model) {
    if (!model || ci_add(&model->users, -1)) return;
    int entered = !ci_enter(model);
    ci_drop_weights(model, model->weights);
    unload_kernels(model);
    if (entered) ci_leave(model);
    if (model->context) model->driver.cuDevicePrimaryCtxRelease(model->device);
    ci_free_pool(model->pool);
    free(model);
}

/* Each open session holds a reference to its model. */

int32_t ci_open_session(castiron_model *model, uint32_t flags, castiron_session **opened) {
    castiron_session *session = NULL;
    if (opened) *opened = NULL;
    if (!model || !opened) return ci_fail(CASTIRON_BAD_CALL, "the %s is a null pointer", model ? "place for the session" : "model");
    if (flags & ~(uint32_t)(CASTIRON_ASYNC | CASTIRON_CUDA_GRAPHS)) return ci_fail(CASTIRON_BAD_CALL, "unknown flags: %u", flags);
    CI_TRY(ci_enter(model));
    int32_t error = ci_new_session(model, flags, &session);
    if (!error && (error = ci_reset_state(session))) ci_free_session(session);
    ci_leave(model);
    if (error) return error;
    ci_add(&model->users, 1);
    *opened = session;
    return CASTIRON_OK;
}

void ci_close_session(castiron_session *session) {
    if (!session) return;
    castiron_model *model = session->model;
    int entered = !ci_enter(model);
    ci_free_session(session);
    if (entered) ci_leave(model);
    ci_destroy(model);
}
