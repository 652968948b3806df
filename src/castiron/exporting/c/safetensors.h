/* Reads and writes safetensors files. Nothing in a file is trusted. */
#ifndef CASTIRON_SAFETENSORS_H
#define CASTIRON_SAFETENSORS_H

#include <stdio.h>

#include "castiron.h"

/* A tensor; or with `text`, an item of the metadata. */
typedef struct {
    const char *name, *text;
    castiron_tensor tensor; /* has no data; its dtype is 0 if castiron has no such type */
    int64_t begin, end;
} ci_stored;

typedef struct {
    FILE *file;
    char *header;
    int64_t start; /* of the data */
    ci_stored *items;
    size_t count;
    int is_out_of_memory; /* if it didn't open, the file is not to blame */
} ci_safetensors;

/* Takes over the file. NULL, or what is wrong with it. Close it either way. */
const char *ci_safetensors_open(ci_safetensors *, FILE *);
void ci_safetensors_close(ci_safetensors *);
const ci_stored *ci_safetensors_find(const ci_safetensors *, const char *name, int is_metadata);
/* These are true on success. */
int ci_safetensors_read(const ci_safetensors *, const ci_stored *, int64_t offset, void *to, size_t bytes);
int ci_safetensors_write(FILE *, const castiron_port *names, const castiron_tensor *, int count);

/* PyTorch's name for a dtype, and a shape as text. */
const char *ci_dtype_name(int32_t dtype);
enum { CI_SHAPE_TEXT = 24 * CASTIRON_MAX_RANK };
const char *ci_shape_text(const castiron_tensor *, char text[CI_SHAPE_TEXT]);

#endif
