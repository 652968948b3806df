/* Sessions, and the run of an entry point. */
#include <stdlib.h>
#include <string.h>

#include "library.h"

/* The last run's stream may have been destroyed, so only the whole GPU can be waited for. */
static int32_t wait_for_last_run(castiron_session *session) {
    if (session->queued) CI_TRY(ci_check_cuda(session->model, session->model->driver.cuCtxSynchronize()));
    ci_set_queued(session, NULL);
    return CASTIRON_OK;
}

void ci_free_session(castiron_session *session) {
    castiron_model *model = session->model;
    if (wait_for_last_run(session)) ci_set_queued(session, NULL); /* closing can't fail */
    ci_free_recorder(session->recorder);
    if (CI_ON_GPU) ci_close_blas(session);
    ci_give_back(session, &session->scratch);
    for (ci_block *block; (block = session->blocks); free(block)) {
        session->blocks = block->next;
        ci_grow(model, block, 0);
    }
    for (int n = 0; session->state && n < ci_library.weight_count; n++) ci_drop_block(model, &session->state[n]);
    if (session->run.gpu_status) model->driver.cuMemFreeHost((void *)session->run.gpu_status);
    if (session->run.event) model->driver.cuEventDestroy(session->run.event);
    free(session->state);
    free(session->numbers);
    free(session->frame);
    free(session);
}

static int32_t init_session(castiron_session *session, uint32_t flags) {
    castiron_model *model = session->model;
    size_t frame = 1, ports = 1;
    for (int n = 0; n < model->build->routine_count; n++) {
        size_t bytes = ci_frame_bytes(&model->build->routines[n].program);
        if (bytes > frame) frame = bytes;
    }
    for (int n = 0; n < ci_library.description.entry_count; n++)
        ports += (size_t)ci_library.description.entries[n].input_count + ci_library.description.entries[n].output_count;
    session->frame = malloc(frame);
    session->numbers = calloc(ports, sizeof *session->numbers);
    session->state = calloc(ci_library.weight_count + 2 * ports, sizeof *session->state);
    if (!session->frame || !session->numbers || !session->state) return ci_no_memory();
    session->inputs = session->state + ci_library.weight_count;
    session->outputs = session->inputs + ports;
    session->is_async = flags & CASTIRON_ASYNC;
    session->run.host = &ci_library_host;
    session->run.driver = &model->driver;
    if (!CI_ON_GPU) return CASTIRON_OK;
    if (flags & CASTIRON_CUDA_GRAPHS && !(session->recorder = ci_new_recorder(&model->driver, &session->stream, &session->run.driver)))
        return ci_no_memory();
    if (model->build->uses_cublaslt) CI_TRY(ci_open_blas(session));
    CI_TRY(ci_check_cuda(model, ci_driver_event(&model->driver, &session->run.event)));
    return ci_check_cuda(model, ci_driver_status(&model->driver, &session->run.gpu_status));
}

int32_t ci_new_session(castiron_model *model, uint32_t flags, castiron_session **result) {
    castiron_session *session = calloc(1, sizeof *session);
    if (!session) return ci_no_memory();
    session->model = model;
    int32_t error = init_session(session, flags);
    if (error) ci_free_session(session);
    else *result = session;
    return error;
}

static int32_t reset_one(castiron_session *session, const ci_weight *weight, const ci_slot *first, ci_slot *state) {
    castiron_model *model = session->model;
    size_t bytes = (size_t)weight->bytes;
    if (!bytes) return CASTIRON_OK;
    if (!state->owner) CI_TRY(ci_new_block(model, bytes, state));
    if (first->data) return ci_copy(model, state->data, ci_library.description.memory, first->data, ci_library.description.memory, bytes, session->stream);
    if (CI_ON_GPU) return ci_check_cuda(model, model->driver.cuMemsetD8Async(state->data, 0, bytes, session->stream));
    memset(state->data, 0, bytes);
    return CASTIRON_OK;
}

int32_t ci_reset_state(castiron_session *session) {
    ci_weights *weights = ci_take_weights(session->model);
    int32_t error = CASTIRON_OK;
    for (int n = 0; !error && n < ci_library.weight_count; n++)
        if (ci_library.weights[n].is_state) error = reset_one(session, &ci_library.weights[n], &weights->held[n], &session->state[n]);
    int32_t late = ci_synchronize(session);
    ci_drop_weights(session->model, weights);
    return late ? late : error;
}

static int32_t claim(castiron_session *session) {
    if (!session) return ci_fail(CASTIRON_BAD_CALL, "the session is a null pointer");
    if (!ci_change(&session->busy, 0, 1)) return ci_fail(CASTIRON_BAD_CALL, "another thread is using this session: open one for each");
    int32_t error = ci_enter(session->model);
    if (error) ci_store(&session->busy, 0);
    return error;
}

static int32_t unclaim(castiron_session *session, int32_t error) {
    ci_leave(session->model);
    ci_store(&session->busy, 0);
    return error;
}

int32_t ci_reset(castiron_session *session) {
    CI_TRY(claim(session));
    return unclaim(session, ci_reset_state(session));
}

int32_t ci_set_interrupt(castiron_session *session, int32_t (*should_stop)(void *), void *closure) {
    CI_TRY(claim(session));
    session->should_stop = should_stop;
    session->closure = closure;
    return unclaim(session, CASTIRON_OK);
}

int32_t ci_finish(castiron_session *session) {
    CI_TRY(claim(session));
    return unclaim(session, ci_synchronize(session));
}

int32_t ci_copy_output(castiron_session *session, const castiron_tensor *output, void *to, size_t capacity, int32_t memory) {
    if (!output || output->rank < 0 || output->rank > CASTIRON_MAX_RANK) return ci_fail(CASTIRON_BAD_CALL, "the tensor to copy is not an output");
    size_t bytes = castiron_bytes(output);
    if (bytes && (!to || !output->data)) return ci_fail(CASTIRON_BAD_CALL, "the copy is from or to a null pointer");
    if (bytes > capacity)
        return ci_fail(CASTIRON_BAD_CALL, "the output has %llu bytes, and there is room for %llu", (unsigned long long)bytes, (unsigned long long)capacity);
    if ((memory != CASTIRON_CPU && memory != ci_library.description.memory) ||
        (output->memory != CASTIRON_CPU && output->memory != ci_library.description.memory))
        return ci_fail(CASTIRON_BAD_CALL, "this model can't copy from or to that kind of memory");
    CI_TRY(claim(session));
    int32_t error = ci_copy(session->model, to, memory, output->data, output->memory, bytes, session->stream);
    return unclaim(session, error ? error : ci_synchronize(session));
}

/* A run. */

/* Frees the last run's outputs. Those that are inputs of this run are freed once it is over. */
static void drop_outputs(castiron_session *session, const castiron_tensor *inputs, int input_count) {
    for (int n = 0; n < session->output_count; n++) {
        const ci_block *block = session->outputs[n].owner;
        int is_input = 0;
        for (int m = 0; block && m < input_count; m++) is_input |= ci_overlap(&inputs[m], block->data, block->bytes);
        if (!is_input) ci_give_back(session, &session->outputs[n]);
    }
}

static int32_t take_inputs(castiron_session *session, const castiron_entry *entry, const ci_routine *routine,
                           const castiron_tensor *inputs, const ci_weights *weights) {
    ci_run *run = &session->run;
    for (int n = 0; n < entry->input_count; n++) {
        size_t bytes = castiron_bytes(&inputs[n]);
        session->inputs[n].data = inputs[n].data;
        if (!CI_ON_GPU || inputs[n].memory == CASTIRON_CUDA || entry->inputs[n].is_number) continue;
        CI_TRY(ci_borrow(session, CI_UPLOAD, bytes, &session->inputs[n]));
        CI_TRY(ci_copy(session->model, session->inputs[n].data, CASTIRON_CUDA, inputs[n].data, CASTIRON_CPU, bytes, session->stream));
    }
    const ci_binding *binding = (const ci_binding *)routine->program.bindings;
    for (int n = 0; n < routine->program.binding_count; n++, binding++) {
        const castiron_tensor *input = &inputs[~routine->sources[binding->argument]];
        int64_t value = binding->kind == CI_VALUE ? *(const int64_t *)input->data : binding->kind == CI_SIZE ? input->shape[binding->dim] : 1;
        for (int dim = binding->dim + 1; binding->kind == CI_STRIDE && dim < input->rank; dim++) value *= input->shape[dim];
        run->registers[binding->value] = value;
    }
    const ci_input *input = (const ci_input *)routine->program.inputs;
    for (int n = 0; n < routine->program.input_count; n++, input++) {
        int source = routine->sources[input->argument];
        int is_state = source >= 0 && source < ci_library.weight_count && ci_library.weights[source].is_state;
        run->slots[input->slot].data = (source < 0 ? session->inputs[~source] : is_state ? session->state[source] : weights->held[source]).data;
    }
    return CASTIRON_OK;
}

static int32_t return_uploads(castiron_session *session, const castiron_entry *entry, const castiron_tensor *inputs) {
    if (session->recorder) CI_TRY(ci_check_cuda(session->model, ci_flush(session->recorder)));
    for (int n = 0; n < entry->input_count; n++)
        if (entry->inputs[n].is_written && session->inputs[n].owner)
            CI_TRY(ci_copy(session->model, inputs[n].data, CASTIRON_CPU, session->inputs[n].data, CASTIRON_CUDA,
                           castiron_bytes(&inputs[n]), session->stream));
    return session->is_async ? CASTIRON_OK : ci_synchronize(session);
}

static void give_outputs(castiron_session *session, const castiron_entry *entry, castiron_tensor *outputs) {
    const ci_run *run = &session->run;
    session->output_count = entry->output_count;
    for (int n = 0; n < entry->output_count; n++) {
        const ci_item *item = &run->returns[n];
        castiron_tensor *output = &outputs[n];
        output->dtype = entry->outputs[n].dtype;
        output->rank = entry->outputs[n].rank;
        if (item->kind == CI_INTEGER) {
            session->numbers[n] = run->registers[item->value];
            output->data = &session->numbers[n];
            output->memory = CASTIRON_CPU;
            continue;
        }
        output->data = ci_address(run, item->slot, item->value);
        output->memory = ci_library.description.memory;
        for (int dim = 0; dim < output->rank; dim++) output->shape[dim] = run->registers[ci_layout_of(run, item)->extents[dim]];
        session->outputs[n] = ci_share_block(run->slots[item->slot]);
    }
}

static int32_t run_checked(castiron_session *session, int number, const castiron_tensor *inputs, castiron_tensor *outputs) {
    const castiron_entry *entry = &ci_library.description.entries[number];
    const ci_routine *routine = &session->model->build->routines[number];
    ci_weights *weights = ci_take_weights(session->model);
    drop_outputs(session, inputs, entry->input_count);
    ci_start(session, routine);
    int32_t error = session->queued && session->queued != weights ? ci_synchronize(session) : CASTIRON_OK;
    int end = CI_DONE;
    if (!error) error = take_inputs(session, entry, routine, inputs, weights);
    if (!error) error = ci_outcome(session, end = ci_execute(&session->run));
    if (!error && CI_ON_GPU) error = return_uploads(session, entry, inputs);
    if (error) { /* Nothing is left to trouble the next run. What a queued kernel finds came first, and must not be lost. */
        if (CI_ON_GPU && ci_wait(&session->run, 0) == CI_FAILED && end != CI_FAILED_BEFORE) error = ci_outcome(session, CI_FAILED);
        ci_set_queued(session, NULL);
    } else {
        drop_outputs(session, NULL, 0);
        give_outputs(session, entry, outputs);
    }
    ci_end(&session->run);
    for (int n = 0; n < entry->input_count; n++) ci_give_back(session, &session->inputs[n]);
    if (CI_ON_GPU && session->is_async && !error) ci_set_queued(session, weights);
    else ci_drop_weights(session->model, weights);
    return error;
}

int32_t ci_run_entry(castiron_session *session, int32_t number, const castiron_tensor *inputs, int32_t input_count,
                     castiron_tensor *outputs, int32_t output_count, void *stream) {
    if (number < 0 || number >= ci_library.description.entry_count)
        return ci_fail(CASTIRON_BAD_CALL, "there is no entry %d: they are numbered from 0 to %d", number, ci_library.description.entry_count - 1);
    const castiron_entry *entry = &ci_library.description.entries[number];
    if (input_count != entry->input_count || output_count != entry->output_count)
        return ci_fail(CASTIRON_BAD_CALL, "'%s' has %d inputs and %d outputs, and was given %d and %d", entry->name,
                       entry->input_count, entry->output_count, input_count, output_count);
    if ((input_count && !inputs) || (output_count && !outputs))
        return ci_fail(CASTIRON_BAD_CALL, "the %s are a null pointer", input_count && !inputs ? "inputs" : "outputs");
    CI_TRY(claim(session));
    int32_t error = ci_check_inputs(session->model, entry, inputs);
    if (!error && stream != session->stream) error = wait_for_last_run(session); /* or two streams would share the workspace */
    if (!error) {
        session->stream = stream;
        error = run_checked(session, number, inputs, outputs);
    }
    return unclaim(session, error);
}
