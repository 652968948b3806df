/* Reads, verifies and prepares weights. */
#define _CRT_SECURE_NO_WARNINGS
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "library.h"
#include "safetensors.h"

enum { CHUNK = 1 << 20, SLICES = 16 };

typedef struct {
    castiron_model *model;
    const char *path;
    int exported; /* the file must hold the very weights that were exported */
    ci_safetensors file;
    uint32_t table[SLICES][256];
    unsigned char chunk[CHUNK]; /* for what isn't read straight into place */
} reader;

/* zlib's CRC-32, sixteen bytes at a time. */
static void fill_table(reader *r) {
    for (uint32_t n = 0; n < 256; n++) {
        uint32_t sum = n;
        for (int bit = 0; bit < 8 * SLICES; bit++) {
            sum = sum >> 1 ^ (sum & 1 ? 0xedb88320u : 0);
            r->table[bit / 8][n] = sum;
        }
    }
}

static uint32_t checksum(const reader *r, uint32_t sum, const unsigned char *data, size_t bytes) {
#define FOUR(word, slice) (r->table[slice][(word) & 255] ^ r->table[slice - 1][(word) >> 8 & 255] ^ \
                           r->table[slice - 2][(word) >> 16 & 255] ^ r->table[slice - 3][(word) >> 24])
    uint32_t words[4];
    for (sum = ~sum; bytes >= sizeof words; data += sizeof words, bytes -= sizeof words) {
        memcpy(words, data, sizeof words);
        sum = FOUR(words[0] ^ sum, 15) ^ FOUR(words[1], 11) ^ FOUR(words[2], 7) ^ FOUR(words[3], 3);
    }
    while (bytes--) sum = sum >> 8 ^ r->table[0][(sum ^ *data++) & 255];
    return ~sum;
}

static int32_t check_shape(const reader *r, const ci_weight *weight, const ci_stored *stored) {
    castiron_tensor wanted = {NULL, weight->dtype, CASTIRON_CPU, weight->rank, {0}};
    char found_text[CI_SHAPE_TEXT], wanted_text[CI_SHAPE_TEXT];
    for (int dim = 0; dim < weight->rank; dim++) wanted.shape[dim] = weight->shape[dim];
    if (stored->tensor.dtype == wanted.dtype && stored->tensor.rank == wanted.rank &&
        !memcmp(stored->tensor.shape, wanted.shape, wanted.rank * sizeof *wanted.shape))
        return CASTIRON_OK;
    return ci_fail(CASTIRON_BAD_WEIGHTS, "the weight '%s' must be %s %s, and is %s %s in %s", stored->name,
                   ci_dtype_name(wanted.dtype), ci_shape_text(&wanted, wanted_text), ci_dtype_name(stored->tensor.dtype),
                   ci_shape_text(&stored->tensor, found_text), r->path);
}

/* The driver may read `from` at any time until it is waited for. */
static int32_t upload(castiron_model *model, char *to, const void *from, size_t bytes) {
    CI_TRY(ci_copy(model, to, CASTIRON_CUDA, from, CASTIRON_CPU, bytes, NULL));
    return ci_check_cuda(model, model->driver.cuStreamSynchronize(NULL));
}

/* Reads a tensor to the device, or only through its checksum if `to` is NULL. */
static int32_t read_tensor(reader *r, const ci_weight *weight, const ci_stored *stored, char *to, uint32_t *sum) {
    CI_TRY(check_shape(r, weight, stored));
    *sum = 0;
    for (int64_t done = 0; done < weight->bytes; done += CHUNK) {
        size_t bytes = (size_t)(weight->bytes - done < CHUNK ? weight->bytes - done : CHUNK);
        unsigned char *place = to && !CI_ON_GPU ? (unsigned char *)to + done : r->chunk;
        if (!ci_safetensors_read(&r->file, stored, done, place, bytes))
            return ci_fail(CASTIRON_BAD_WEIGHTS, "could not read the weight '%s' from %s", stored->name, r->path);
        *sum = checksum(r, *sum, place, bytes);
        if (to && CI_ON_GPU) CI_TRY(upload(r->model, to + done, place, bytes));
    }
    char key[1024];
    snprintf(key, sizeof key, "castiron.crc32.%s", stored->name);
    const ci_stored *stated = ci_safetensors_find(&r->file, key, 1);
    if (stated && strtoul(stated->text, NULL, 16) != *sum)
        return ci_fail(CASTIRON_BAD_WEIGHTS, "the weight '%s' is damaged: its checksum is wrong in %s", stored->name, r->path);
    if (r->exported && *sum != weight->checksum)
        return ci_fail(CASTIRON_BAD_WEIGHTS, "the weight '%s' in %s is damaged, or is not the one that was exported: its "
                       "checksum is wrong. Other weights can be swapped in after the model is created", stored->name, r->path);
    return CASTIRON_OK;
}

static int32_t read_stored(reader *r, const ci_weight *weight, char *to) {
    const ci_stored *first = NULL, *stored;
    uint32_t sums[2];
    for (const char *const *name = weight->names; *name; name++) {
        if (!(stored = ci_safetensors_find(&r->file, *name, 0))) continue;
        CI_TRY(read_tensor(r, weight, stored, first ? NULL : to, &sums[first != NULL]));
        if (first && sums[0] != sums[1])
            return ci_fail(CASTIRON_BAD_WEIGHTS, "'%s' and '%s' are one weight in this model, and differ in %s", first->name, *name, r->path);
        if (!first) first = stored;
    }
    if (first) return CASTIRON_OK;
    return ci_fail(CASTIRON_BAD_WEIGHTS, "the weight '%s' is missing from %s", weight->names[0], r->path);
}

static int32_t read_weight(reader *r, const ci_weight *weight, int is_used, ci_slot *slot) {
    int from_file = r->path && weight->names[0];
    size_t bytes = (size_t)weight->bytes;
    if (!is_used) return from_file && r->exported ? read_stored(r, weight, NULL) : CASTIRON_OK;
    if (!from_file && weight->place >= 0) {
        const unsigned char *embedded = ci_data + weight->place;
        if (checksum(r, 0, embedded, bytes) != weight->checksum)
            return ci_fail(CASTIRON_BAD_WEIGHTS, "the library is damaged: the checksum of an embedded tensor is wrong");
        if (!CI_ON_GPU) return slot->data = (char *)embedded, CASTIRON_OK;
        CI_TRY(ci_new_block(r->model, bytes, slot));
        return upload(r->model, slot->data, embedded, bytes);
    }
    if (!from_file) return CASTIRON_OK; /* state that starts as zeros, which each session makes for itself */
    CI_TRY(ci_new_block(r->model, bytes, slot));
    return read_stored(r, weight, slot->data);
}

/* Entries that prepare a weight in the same way share the result. */
static void share_equal(castiron_model *model, ci_weights *weights, int number) {
    ci_slot *slot = &weights->held[number];
    const ci_block *block = slot->owner;
    for (ci_slot *other = weights->held + ci_library.weight_count; block && block->bytes && other < slot; other++) {
        const ci_block *found = other->owner;
        if (!found || found == block || found->bytes != block->bytes || found->data != other->data ||
            block->data != slot->data || memcmp(found->data, block->data, block->bytes))
            continue;
        ci_drop_block(model, slot);
        *slot = ci_share_block(*other);
        return;
    }
}

/* `uses` counts the routines that have yet to read each tensor, so that a weight is freed as soon as it is packed. */
static int32_t prepare(castiron_session *session, const ci_routine *routine, ci_weights *weights, int *uses) {
    const ci_input *inputs = (const ci_input *)routine->program.inputs;
    ci_run *run = &session->run;
    ci_start(session, routine);
    for (int n = 0; n < routine->program.input_count; n++) {
        int source = routine->sources[inputs[n].argument];
        ci_slot *held = &weights->held[source];
        run->slots[inputs[n].slot] = ci_share_block(*held);
        if (!--uses[source]) ci_drop_block(session->model, held);
    }
    int32_t error = ci_outcome(session, ci_execute(run)), count = error ? 0 : run->return_count;
    for (int n = 0; n < count; n++) {
        ci_slot *held = &weights->held[routine->first_result + n];
        *held = ci_share_block(run->slots[run->returns[n].slot]);
        held->data = ci_address(run, run->returns[n].slot, run->returns[n].value);
    }
    ci_end(run);
    for (int n = 0; n < count && !CI_ON_GPU; n++) share_equal(session->model, weights, routine->first_result + n);
    return error ? error : ci_synchronize(session);
}

static int32_t read_all(reader *r, ci_weights *weights, int *uses) {
    const ci_build *build = r->model->build;
    for (const ci_routine *routine = build->routines; routine < build->routines + build->routine_count; routine++)
        for (int n = 0; n < routine->program.input_count; n++) {
            int source = routine->sources[((const ci_input *)routine->program.inputs)[n].argument];
            if (source >= 0) uses[source]++;
        }
    if (r->path) {
        FILE *file = ci_open_file(r->path, "r");
        const char *problem = file ? ci_safetensors_open(&r->file, file) : strerror(errno);
        if (r->file.is_out_of_memory) return ci_no_memory();
        if (problem) return ci_fail(CASTIRON_BAD_WEIGHTS, "could not read weights from %s: %s", r->path, problem);
    }
    fill_table(r);
    for (int n = 0; n < ci_library.weight_count; n++) CI_TRY(read_weight(r, &ci_library.weights[n], uses[n], &weights->held[n]));
    castiron_session *session;
    CI_TRY(ci_new_session(r->model, 0, &session));
    session->is_preparing = 1;
    int32_t error = CASTIRON_OK;
    for (int n = ci_library.description.entry_count; !error && n < build->routine_count; n++)
        error = prepare(session, &build->routines[n], weights, uses);
    ci_free_session(session);
    for (int n = 0; n < ci_library.weight_count; n++) /* the embedded ones that have been packed or copied */
        if (ci_library.weights[n].place >= 0 && (!weights->held[n].data || weights->held[n].owner))
            ci_release_pages(ci_data + ci_library.weights[n].place, (size_t)ci_library.weights[n].bytes);
    return error;
}

int32_t ci_read_weights(castiron_model *model, const char *path, int exported, ci_weights **result) {
    ci_weights *weights = calloc(1, sizeof *weights + model->build->held_count * sizeof *weights->held);
    int *uses = calloc(model->build->held_count + 1, sizeof *uses);
    reader *r = calloc(1, sizeof *r);
    int32_t error;
    if (weights) weights->users = 1;
    if (weights && uses && r) {
        r->model = model;
        r->path = path;
        r->exported = exported;
        error = read_all(r, weights, uses);
        ci_safetensors_close(&r->file);
    } else {
        error = ci_no_memory();
    }
    free(r);
    free(uses);
    if (error) ci_drop_weights(model, weights);
    else *result = weights;
    return error;
}

int32_t ci_swap_weights(castiron_model *model, const char *path) {
    ci_weights *weights;
    if (!model || !path) return ci_fail(CASTIRON_BAD_CALL, "the %s is a null pointer", model ? "path" : "model");
    CI_TRY(ci_enter(model));
    int32_t error = ci_read_weights(model, path, 0, &weights);
    if (!error) {
        ci_lock(&model->lock);
        ci_weights *old = model->weights;
        model->weights = weights;
        ci_unlock(&model->lock);
        ci_drop_weights(model, old);
    }
    ci_leave(model);
    return error;
}
