/* A host of the Tagger model that misuses the C interface in every way that it can check. It is C and C++ at once. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <ATen/dlpack.h>

#include "model.h"

#define CHECK(condition) if (!(condition)) { printf("line %d: %s\n", __LINE__, model_last_error()); return 1; }
#define FAILS(call, code, words) CHECK((call) == (code) && strstr(model_last_error(), words))

int main(void) {
    static int64_t ids[64 * 64];
    static char mask[64 * 64];
    static float first[64 * 16];
    castiron_tensor in[2] = {{ids, CASTIRON_INT64, CASTIRON_CPU, 2, {64, 64}}, {mask, CASTIRON_BOOL, CASTIRON_CPU, 2, {64, 64}}};
    castiron_tensor out[2], bad[2], back;
    castiron_options options = CASTIRON_DEFAULT_OPTIONS;
    castiron_model *model;
    castiron_session *session;
    const castiron_entry *entry = model_describe()->entries;
    int64_t strides[CASTIRON_MAX_RANK];

    /* Programs are compiled against these, so they can never change. */
    CHECK(sizeof(castiron_tensor) == 152 && sizeof(castiron_port) == 280 && sizeof(castiron_entry) == 32)
    CHECK(sizeof(castiron_description) == 32 && model_describe()->version == 1 && CASTIRON_FLOAT32 == 0x2002)
    CHECK(!strcmp(entry->inputs[1].name, "mask") && entry->inputs[1].max[1] == 64 && entry->outputs[0].min[2] == 50)

    FAILS(model_create(NULL, NULL), CASTIRON_BAD_CALL, "null")
    options.size = 1u << 31;
    FAILS(model_create(&options, &model), CASTIRON_BAD_CALL, "CASTIRON_DEFAULT_OPTIONS")
    options.size = sizeof options;
    options.weights = "nowhere";
    FAILS(model_create(&options, &model), CASTIRON_BAD_WEIGHTS, "nowhere")
    options.weights = ".";
    FAILS(model_create(&options, &model), CASTIRON_BAD_WEIGHTS, "not a file")
    FAILS(model_open_session(model, 0, &session), CASTIRON_BAD_CALL, "null")
    options.weights = NULL;
    options.threads = 3;
    CHECK(!model_create(&options, &model))
    FAILS(model_swap_weights(model, NULL), CASTIRON_BAD_CALL, "null")
    FAILS(model_open_session(model, 64, &session), CASTIRON_BAD_CALL, "flags")
    CHECK(!model_open_session(model, 0, &session))
    model_destroy(model); /* the session keeps it alive */

    memset(mask, 1, sizeof mask);
    CHECK(!model_run(session, 0, in, 2, out, 2, NULL) && out[1].rank == 2 && out[1].shape[1] == 16)
    FAILS(model_copy(session, &out[1], first, sizeof first - 1, CASTIRON_CPU), CASTIRON_BAD_CALL, "room")
    CHECK(!model_copy(session, &out[1], first, sizeof first, CASTIRON_CPU))

    FAILS(model_run(NULL, 0, in, 2, out, 2, NULL), CASTIRON_BAD_CALL, "session")
    FAILS(model_run(session, 1, in, 2, out, 2, NULL), CASTIRON_BAD_CALL, "no entry 1")
    FAILS(model_run(session, 0, NULL, 2, out, 2, NULL), CASTIRON_BAD_CALL, "inputs")
    FAILS(model_run(session, 0, in, 2, NULL, 2, NULL), CASTIRON_BAD_CALL, "outputs")
    FAILS(model_run(session, 0, in, 1, out, 2, NULL), CASTIRON_BAD_CALL, "has 2 inputs")
#define REFUSES(change, code, words) \
    memcpy(bad, in, sizeof in); change; FAILS(model_run(session, 0, bad, 2, out, 2, NULL), code, words)
    REFUSES(bad[0].data = NULL, CASTIRON_BAD_CALL, "'ids' is a null pointer")
    REFUSES(bad[0].data = (char *)ids + 1, CASTIRON_BAD_INPUT, "not aligned")
    REFUSES(bad[0].rank = 1 << 30, CASTIRON_BAD_INPUT, "rank")
    REFUSES(bad[0].shape[0] = -1, CASTIRON_BAD_INPUT, "at least 1")
    REFUSES(bad[0].shape[0] = INT64_MAX / 8, CASTIRON_BAD_INPUT, "no memory can hold")
    REFUSES(bad[1].memory = CASTIRON_CUDA, CASTIRON_BAD_INPUT, "CPU memory")
    REFUSES(bad[1].dtype = -1, CASTIRON_BAD_INPUT, "unknown dtype")
    REFUSES(bad[0].shape[0] = bad[1].shape[0] = 1ll << 40, CASTIRON_OUT_OF_MEMORY, "out of memory")
    REFUSES(ids[4000] = INT64_MIN, CASTIRON_BAD_INDEX, "embed")
    ids[4000] = 0;

    CHECK(!model_run(session, 0, in, 2, out, 2, NULL) && !memcmp(first, out[1].data, sizeof first))
    void *place = out[0].data;
    CHECK(!model_run(session, 0, in, 2, out, 2, NULL) && out[0].data == place && !model_wait(session))

    DLTensor packed = castiron_to_dlpack(&out[0], 0, strides);
    CHECK(packed.dtype.code == 2 && packed.dtype.bits == 32 && packed.strides[0] == 64 * 50)
    CHECK(!castiron_from_dlpack(&packed, &back) && back.data == place && back.dtype == CASTIRON_FLOAT32)
    strides[1] = 51;
    CHECK(castiron_from_dlpack(&packed, &back) == CASTIRON_BAD_INPUT)

    model_close_session(session);
    model_close_session(NULL);
    model_destroy(NULL);
    return 0;
}
