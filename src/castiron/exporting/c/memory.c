/* Allocates, shares and copies memory on the model's device. */
#include <stdlib.h>
#include <string.h>

#include "library.h"

/* Device memory, in reference-counted blocks. */

int32_t ci_enter(castiron_model *model) {
    return model->context ? ci_check_cuda(model, model->driver.cuCtxPushCurrent(model->context)) : CASTIRON_OK;
}

void ci_leave(castiron_model *model) {
    void *context;
    if (model->context) model->driver.cuCtxPopCurrent(&context);
}

int32_t ci_grow(castiron_model *model, ci_block *block, size_t bytes) {
    void *memory = NULL;
    if (block->data && CI_ON_GPU) model->driver.cuMemFree(block->data);
    else if (block->data) ci_free(block->data, block->bytes);
    block->data = NULL;
    block->bytes = 0;
    if (!bytes) return CASTIRON_OK;
    if (CI_ON_GPU) CI_TRY(ci_check_cuda(model, model->driver.cuMemAlloc(&memory, bytes)));
    else if (!(memory = ci_allocate(bytes)))
        return ci_fail(CASTIRON_OUT_OF_MEMORY, "out of memory: could not allocate %llu bytes", (unsigned long long)bytes);
    block->data = memory;
    block->bytes = bytes;
    return CASTIRON_OK;
}

int32_t ci_new_block(castiron_model *model, size_t bytes, ci_slot *slot) {
    ci_block *block = calloc(1, sizeof *block);
    int32_t error = block ? ci_grow(model, block, bytes) : ci_no_memory();
    if (error) return free(block), error;
    block->users = 1;
    slot->data = block->data;
    slot->owner = block;
    return CASTIRON_OK;
}

ci_slot ci_share_block(ci_slot slot) {
    if (slot.owner) ((ci_block *)slot.owner)->users++;
    return slot;
}

void ci_drop_block(castiron_model *model, ci_slot *slot) {
    ci_block *block = slot->owner;
    if (block && !--block->users) {
        ci_grow(model, block, 0);
        free(block);
    }
    slot->owner = slot->data = NULL;
}

int32_t ci_copy(castiron_model *model, void *to, int32_t to_memory, const void *from, int32_t from_memory, size_t bytes,
                void *stream) {
    const ci_driver *driver = &model->driver;
    if (!bytes) return CASTIRON_OK;
    if (to_memory == CASTIRON_CPU && from_memory == CASTIRON_CPU) return memmove(to, from, bytes), CASTIRON_OK;
    if (to_memory == CASTIRON_CPU) return ci_check_cuda(model, driver->cuMemcpyDtoHAsync(to, from, bytes, stream));
    if (from_memory == CASTIRON_CPU) return ci_check_cuda(model, driver->cuMemcpyHtoDAsync(to, from, bytes, stream));
    return ci_check_cuda(model, driver->cuMemcpyDtoDAsync(to, from, bytes, stream));
}

/* References to a model's weights, which may be swapped while a run still uses them. */

ci_weights *ci_take_weights(castiron_model *model) {
    ci_lock(&model->lock);
    ci_weights *weights = model->weights;
    ci_add(&weights->users, 1);
    ci_unlock(&model->lock);
    return weights;
}

void ci_drop_weights(castiron_model *model, ci_weights *weights) {
    if (!weights || ci_add(&weights->users, -1)) return;
    for (int n = 0; n < model->build->held_count; n++) ci_drop_block(model, &weights->held[n]);
    free(weights);
}

/* A session's pool of blocks, which it reuses from run to run. */

/* Before memory is freed. It waits for one stream, since a wait for the whole GPU would break any thread's capture. */
static int32_t drain(castiron_session *session) {
    if (session->recorder) CI_TRY(ci_check_cuda(session->model, ci_flush(session->recorder)));
    return CI_ON_GPU ? ci_check_cuda(session->model, session->model->driver.cuStreamSynchronize(session->stream)) : CASTIRON_OK;
}

/* The first free block of its kind. The same requests then get the same blocks, which by then are large enough. */
int32_t ci_borrow(castiron_session *session, int kind, size_t bytes, ci_slot *slot) {
    ci_block **link = &session->blocks, *block;
    if (session->is_preparing) return ci_new_block(session->model, bytes, slot);
    while (*link && ((*link)->users || (*link)->kind != kind)) link = &(*link)->next;
    if (!*link && !(*link = calloc(1, sizeof **link))) return ci_no_memory();
    block = *link;
    block->kind = kind;
    if (block->bytes < bytes) {
        size_t ample = block->bytes + block->bytes / 8; /* for sizes that creep up, as a sequence's does */
        if (block->data) CI_TRY(drain(session));
        CI_TRY(ci_grow(session->model, block, bytes > ample ? bytes : ample));
    }
    block->users = 1;
    slot->data = block->data;
    slot->owner = block;
    return CASTIRON_OK;
}

void ci_give_back(castiron_session *session, ci_slot *slot) {
    if (session->is_preparing) drain(session), ci_drop_block(session->model, slot);
    else if (slot->owner) ((ci_block *)slot->owner)->users--;
    slot->owner = slot->data = NULL;
}
