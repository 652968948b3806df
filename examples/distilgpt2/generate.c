/* generate COUNT ID...: continues the prompt with COUNT tokens, and prints their ids. */
#include <stdio.h>
#include <stdlib.h>

#include "gpt2.h"

enum { PREFILL, DECODE, LONGEST = 256, END_OF_TEXT = 50256 };

static void check(int32_t error) {
    if (error) fprintf(stderr, "%s\n", gpt2_last_error()), exit(2);
}

int main(int count, char **words) {
    int64_t ids[LONGEST], positions[LONGEST], length = count - 2;
    if (length < 1 || length > LONGEST) return fprintf(stderr, "usage: generate COUNT ID...\n"), 2;
    for (int n = 0; n < length; n++) ids[n] = atol(words[n + 2]), positions[n] = n;

    castiron_model *model;
    castiron_session *session; /* it holds the KV cache */
    castiron_tensor next, inputs[] = {{ids, CASTIRON_INT64, CASTIRON_CPU, 1, {length}},
                                      {positions, CASTIRON_INT64, CASTIRON_CPU, 1, {length}}};
    check(gpt2_create(NULL, &model));
    check(gpt2_open_session(model, CASTIRON_CUDA_GRAPHS, &session));
    for (int made = 0; made < atoi(words[1]); made++) {
        check(gpt2_run(session, made ? DECODE : PREFILL, inputs, 2, &next, 1, NULL));
        check(gpt2_copy(session, &next, ids, sizeof *ids, CASTIRON_CPU));
        printf("%lld\n", (long long)ids[0]);
        if (ids[0] == END_OF_TEXT) break;
        positions[0] = length + made;
        inputs[0].shape[0] = inputs[1].shape[0] = 1;
    }
    gpt2_close_session(session);
    gpt2_destroy(model);
    return 0;
}
