/* Reads a sentence's token ids from each line, embeds them all as one batch, and prints a line for each. */
#include <stdio.h>
#include <stdlib.h>

#include "minilm.h"

enum { MOST_SENTENCES = 256, MOST_TOKENS = 256 };

static void check(int32_t error) {
    if (error) fprintf(stderr, "%s\n", minilm_last_error()), exit(2);
}

int main(void) {
    static int64_t tokens[MOST_SENTENCES][MOST_TOKENS], ids[MOST_SENTENCES * MOST_TOKENS], mask[MOST_SENTENCES * MOST_TOKENS];
    static int lengths[MOST_SENTENCES];
    static char line[1 << 16];
    int batch = 0, longest = 0;
    for (; fgets(line, sizeof line, stdin); batch++) {
        char *at = line, *end;
        for (long id; id = strtol(at, &end, 10), end != at; at = end) {
            if (batch >= MOST_SENTENCES || lengths[batch] == MOST_TOKENS) return fprintf(stderr, "too much input\n"), 2;
            tokens[batch][lengths[batch]++] = id;
            if (lengths[batch] > longest) longest = lengths[batch];
        }
        if (at == line) return fprintf(stderr, "line %d has no token ids\n", batch + 1), 2;
    }
    for (int n = 0; n < batch * longest; n++) {
        ids[n] = tokens[n / longest][n % longest];
        mask[n] = n % longest < lengths[n / longest];
    }

    castiron_model *model;
    castiron_session *session;
    castiron_tensor output, inputs[] = {{ids, CASTIRON_INT64, CASTIRON_CPU, 2, {batch, longest}},
                                        {mask, CASTIRON_INT64, CASTIRON_CPU, 2, {batch, longest}}};
    check(minilm_create(NULL, &model));
    check(minilm_open_session(model, 0, &session));
    check(minilm_run(session, 0, inputs, 2, &output, 1, NULL));

    float *embeddings = malloc(castiron_bytes(&output)); /* on a CPU, output.data could be read where it is */
    check(minilm_copy(session, &output, embeddings, castiron_bytes(&output), CASTIRON_CPU));
    for (int64_t n = 0; n < batch * output.shape[1]; n++) printf("%.8g%c", embeddings[n], (n + 1) % output.shape[1] ? ' ' : '\n');
    free(embeddings);
    minilm_close_session(session);
    minilm_destroy(model);
    return 0;
}
