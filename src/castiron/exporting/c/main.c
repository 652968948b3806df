/* An example: runs the model on the tensors of one safetensors file, and writes its outputs to another.
   It exits with 2 on bad input, and with 1 if the machine can't run the model. */
#define _CRT_SECURE_NO_WARNINGS
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"
#include "src/safetensors.h"
#include "src/system.h"

static const char usage[] = "model_run INPUTS.safetensors OUTPUTS.safetensors [--entry NAME] [--weights FILE]\n"
                            "       [--threads N] [--device N] [--repeat N]";

static void stop(int status, const char *what, const char *why) {
    fprintf(stderr, "model_run: %s: %s\n", what, why);
    exit(status);
}

static void check(int32_t code) {
    if (code) stop(code < CASTIRON_UNSUPPORTED ? 2 : 1, "error", model_last_error());
}

static void *allocate(size_t bytes) {
    void *memory = malloc(bytes + 1);
    if (!memory) stop(1, "error", "out of memory");
    return memory;
}

static int32_t number(const char *text) {
    if (!*text || strlen(text) > 9 || text[strspn(text, "0123456789")]) stop(2, "not a whole number", text);
    return (int32_t)atol(text);
}

static castiron_tensor *read_inputs(const char *path, const castiron_entry *entry) {
    castiron_tensor *inputs = allocate(entry->input_count * sizeof *inputs);
    ci_safetensors stored;
    FILE *file = ci_open_file(path, "r");
    const char *problem = file ? ci_safetensors_open(&stored, file) : strerror(errno);
    if (problem) stop(2, path, problem);
    for (int n = 0; n < entry->input_count; n++) {
        const ci_stored *item = ci_safetensors_find(&stored, entry->inputs[n].name, 0);
        if (!item) stop(2, "an input is missing", entry->inputs[n].name);
        inputs[n] = item->tensor;
        inputs[n].data = allocate((size_t)(item->end - item->begin));
        if (!ci_safetensors_read(&stored, item, 0, inputs[n].data, (size_t)(item->end - item->begin))) stop(2, path, "it is cut short");
    }
    for (const ci_stored *item = stored.items; item && item < stored.items + stored.count; item++) {
        int known = item->text != NULL;
        for (int n = 0; n < entry->input_count; n++) known |= !strcmp(item->name, entry->inputs[n].name);
        if (!known) stop(2, "the model has no such input", item->name);
    }
    ci_safetensors_close(&stored);
    return inputs;
}

static void write_outputs(const char *path, const castiron_entry *entry, castiron_session *session, castiron_tensor *outputs) {
    for (int n = 0; n < entry->output_count; n++) {
        if (outputs[n].memory == CASTIRON_CPU) continue;
        void *copy = allocate(castiron_bytes(&outputs[n]));
        check(model_copy(session, &outputs[n], copy, castiron_bytes(&outputs[n]), CASTIRON_CPU));
        outputs[n].data = copy;
    }
    FILE *file = ci_open_file(path, "w");
    if (!file || !ci_safetensors_write(file, entry->outputs, outputs, entry->output_count) || fclose(file))
        stop(2, path, strerror(errno));
}

static int run(int count, char **words) {
    const castiron_description *description = model_describe();
    castiron_options options = CASTIRON_DEFAULT_OPTIONS;
    const char *paths[2], *name = description->entries[0].name, *weights = NULL;
    int32_t path_count = 0, repeat = 0, chosen = 0;
    for (int n = 1; n < count; n++) {
        const char *word = words[n];
        if (!strcmp(word, "--help") || !strcmp(word, "-h")) return printf("usage: %s\n", usage), 0;
        if (strncmp(word, "--", 2) && path_count < 2) paths[path_count++] = word;
        else if (++n == count) stop(2, "usage", usage);
        else if (!strcmp(word, "--entry")) name = words[n];
        else if (!strcmp(word, "--weights")) weights = words[n];
        else if (!strcmp(word, "--threads")) options.threads = number(words[n]);
        else if (!strcmp(word, "--device")) options.device = number(words[n]);
        else if (!strcmp(word, "--repeat")) repeat = number(words[n]);
        else stop(2, "usage", usage);
    }
    if (path_count < 2) stop(2, "usage", usage);
    while (strcmp(description->entries[chosen].name, name))
        if (++chosen == description->entry_count) stop(2, "the model has no such entry", name);

    const castiron_entry *entry = &description->entries[chosen];
    castiron_tensor *inputs = read_inputs(paths[0], entry), *outputs = allocate(entry->output_count * sizeof *outputs);
    castiron_model *model;
    castiron_session *session;
    check(model_create(&options, &model));
    if (weights) check(model_swap_weights(model, weights));
    check(model_open_session(model, 0, &session));
    check(model_run(session, chosen, inputs, entry->input_count, outputs, entry->output_count, NULL));
    write_outputs(paths[1], entry, session, outputs);

    double start = ci_seconds();
    for (int n = 0; n < repeat; n++) check(model_run(session, chosen, inputs, entry->input_count, outputs, entry->output_count, NULL));
    if (repeat) printf("%.3f us a run on %s\n", (ci_seconds() - start) * 1e6 / repeat, model_arch(model));
    model_close_session(session);
    model_destroy(model);
    return 0;
}

#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#include <windows.h>

int wmain(int count, wchar_t **wide) {
    char **words = allocate(count * sizeof *words);
    for (int n = 0; n < count; n++) {
        int bytes = WideCharToMultiByte(CP_UTF8, 0, wide[n], -1, NULL, 0, NULL, NULL);
        WideCharToMultiByte(CP_UTF8, 0, wide[n], -1, words[n] = allocate(bytes), bytes, NULL, NULL);
    }
    return run(count, words);
}
#else
int main(int count, char **words) { return run(count, words); }
#endif
