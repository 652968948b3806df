#define _CRT_SECURE_NO_WARNINGS
#include "safetensors.h"

#include <stdlib.h>
#include <string.h>

#include "system.h"

enum { LONGEST_HEADER = 100000000, DEEPEST = 32 };

static const struct { int32_t dtype; const char *stored, *name; } dtypes[] = {
    {CASTIRON_BOOL, "BOOL", "bool"}, {CASTIRON_INT8, "I8", "int8"}, {CASTIRON_INT16, "I16", "int16"},
    {CASTIRON_INT32, "I32", "int32"}, {CASTIRON_INT64, "I64", "int64"}, {CASTIRON_UINT8, "U8", "uint8"},
    {CASTIRON_UINT16, "U16", "uint16"}, {CASTIRON_UINT32, "U32", "uint32"}, {CASTIRON_UINT64, "U64", "uint64"},
    {CASTIRON_FLOAT16, "F16", "float16"}, {CASTIRON_FLOAT32, "F32", "float32"}, {CASTIRON_FLOAT64, "F64", "float64"},
    {CASTIRON_BFLOAT16, "BF16", "bfloat16"}, {CASTIRON_FLOAT8_E4M3FN, "F8_E4M3", "float8_e4m3fn"},
    {CASTIRON_FLOAT8_E5M2, "F8_E5M2", "float8_e5m2"},
    {0x4005, "C64", "complex64"}, {0x080e, "F8_E8M0", "float8_e8m0fnu"}, /* only a weight can be one of these */
    {0, "", "an unknown dtype"}};

static int dtype_number(int32_t dtype) {
    int n = 0;
    while (dtypes[n].dtype && dtypes[n].dtype != dtype) n++;
    return n;
}

const char *ci_dtype_name(int32_t dtype) { return dtypes[dtype_number(dtype)].name; }

const char *ci_shape_text(const castiron_tensor *tensor, char text[CI_SHAPE_TEXT]) {
    char *end = text + sprintf(text, "[");
    for (int dim = 0; dim < tensor->rank; dim++) end += sprintf(end, dim ? ", %lld" : "%lld", (long long)tensor->shape[dim]);
    strcpy(end, "]");
    return text;
}

/* JSON. The text ends in a zero, which no rule accepts, and strings are decoded where they lie. */

static int take(char **at, char wanted) {
    *at += strspn(*at, " \t\n\r");
    if (**at != wanted) return 0;
    ++*at;
    return 1;
}

static long hexadecimal(char **at) {
    char digits[5] = {0};
    if (strspn(*at, "0123456789abcdefABCDEF") < 4) return 0;
    memcpy(digits, *at, 4);
    *at += 4;
    return strtol(digits, NULL, 16);
}

/* After "\u". Zero for a bad one, and for the zero that a C string can't hold. */
static long code_point(char **at) {
    long high = hexadecimal(at), low;
    if (high < 0xd800 || high > 0xdfff) return high;
    if (high > 0xdbff || strncmp(*at, "\\u", 2)) return 0;
    *at += 2;
    low = hexadecimal(at) - 0xdc00;
    return low < 0 || low > 0x3ff ? 0 : 0x10000 + ((high - 0xd800) << 10) + low;
}

static const char *string(char **at) {
    static const char escapes[] = "\"\\/bfnrt", meanings[] = "\"\\/\b\f\n\r\t";
    if (!take(at, '"')) return NULL;
    for (char *start = *at, *to = start; (unsigned char)**at >= ' ';) {
        char next = *(*at)++;
        if (next == '"') return *to = 0, start;
        if (next != '\\') {
            *to++ = next;
        } else if (**at == 'u') {
            ++*at;
            long code = code_point(at);
            int more = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
            if (!code) return NULL;
            *to++ = (char)((more ? 0xff80 >> more : 0) | code >> 6 * more);
            while (more--) *to++ = (char)(0x80 | (code >> 6 * more & 0x3f));
        } else {
            const char *escape = **at ? strchr(escapes, *(*at)++) : NULL;
            if (!escape) return NULL;
            *to++ = meanings[escape - escapes];
        }
    }
    return NULL;
}

/* How many natural numbers a list holds, or -1. */
static int numbers(char **at, int64_t *values, int most) {
    int count = 0;
    if (!take(at, '[')) return -1;
    if (take(at, ']')) return 0;
    do {
        *at += strspn(*at, " \t\n\r");
        size_t digits = strspn(*at, "0123456789");
        if (!digits || digits > 18 || count == most) return -1;
        values[count++] = strtoll(*at, at, 10);
    } while (take(at, ','));
    return take(at, ']') ? count : -1;
}

/* The next key of an object, whose brace has been taken. NULL at its end, which clears `open`, or after an error. */
static const char *key(char **at, int *open) {
    const char *name;
    if (take(at, '}')) return *open = 0, NULL;
    if (*open > 1 && !take(at, ',')) return NULL;
    *open = 2;
    return (name = string(at)) && take(at, ':') ? name : NULL;
}

static int skip(char **at, int depth) {
    int open = 1;
    if (depth > DEEPEST) return 0;
    if (take(at, '{')) {
        while (key(at, &open))
            if (!skip(at, depth + 1)) return 0;
        return !open;
    }
    if (take(at, '[')) {
        if (take(at, ']')) return 1;
        do {
            if (!skip(at, depth + 1)) return 0;
        } while (take(at, ','));
        return take(at, ']');
    }
    if (**at == '"') return string(at) != NULL;
    size_t length = strspn(*at, "0123456789+-.Etruefalsn");
    *at += length;
    return length > 0;
}

static int tensor(char **at, ci_stored *item) {
    const char *field, *dtype = NULL;
    int64_t offsets[2];
    int open = take(at, '{'), offset_count = 0, n = 0;
    item->tensor.rank = -1;
    while (open && (field = key(at, &open))) {
        int read;
        if (!strcmp(field, "dtype")) read = (dtype = string(at)) != NULL;
        else if (!strcmp(field, "shape")) read = (item->tensor.rank = numbers(at, item->tensor.shape, CASTIRON_MAX_RANK)) >= 0;
        else if (!strcmp(field, "data_offsets")) read = (offset_count = numbers(at, offsets, 2)) == 2;
        else read = skip(at, 0);
        if (!read) return 0;
    }
    if (open || !dtype || item->tensor.rank < 0 || !offset_count) return 0;
    while (dtypes[n].dtype && strcmp(dtypes[n].stored, dtype)) n++;
    item->tensor.dtype = dtypes[n].dtype;
    item->tensor.memory = CASTIRON_CPU;
    item->begin = offsets[0];
    item->end = offsets[1];
    return 1;
}

static ci_stored *new_item(ci_safetensors *s, const char *name) {
    if (!(s->count & (s->count + 1))) { /* it has room for one less than a power of two */
        ci_stored *grown = realloc(s->items, (2 * s->count + 1) * sizeof *grown);
        if (!grown) return s->is_out_of_memory = 1, NULL;
        s->items = grown;
    }
    ci_stored *item = memset(&s->items[s->count++], 0, sizeof *item);
    item->name = name;
    return item;
}

static int parse(ci_safetensors *s, const char *end) {
    char *at = s->header;
    const char *name;
    ci_stored *item;
    int open = 1, inner = 1;
    if (!take(&at, '{')) return 0;
    while ((name = key(&at, &open))) {
        if (strcmp(name, "__metadata__")) {
            if (!(item = new_item(s, name)) || !tensor(&at, item)) return 0;
        } else if (take(&at, '{')) {
            for (inner = 1; (name = key(&at, &inner));)
                if (!(item = new_item(s, name)) || !(item->text = string(&at))) return 0;
            if (inner) return 0;
        } else if (!skip(&at, 0)) {
            return 0;
        }
    }
    return !open && at + strspn(at, " \t\n\r") == end;
}

/* The file. */

static int by_name(const void *a, const void *b) {
    const ci_stored *x = a, *y = b;
    return !x->text != !y->text ? !x->text - !y->text : strcmp(x->name, y->name);
}

static int by_place(const void *a, const void *b) {
    const ci_stored *x = a, *y = b;
    return x->begin != y->begin ? (x->begin > y->begin ? 1 : -1) : (x->end > y->end) - (x->end < y->end);
}

static int has_its_size(const ci_stored *item) {
    int64_t bytes = item->end - item->begin;
    if (!item->tensor.dtype) return bytes >= 0;
    for (int dim = 0; dim < item->tensor.rank; dim++)
        if (!item->tensor.shape[dim]) return !bytes;
    for (int dim = 0; dim < item->tensor.rank; dim++) {
        if (bytes % item->tensor.shape[dim]) return 0;
        bytes /= item->tensor.shape[dim];
    }
    return bytes == item->tensor.dtype >> 11;
}

const char *ci_safetensors_open(ci_safetensors *s, FILE *file) {
    static const char no_memory[] = "there is no memory for its header";
    uint64_t length;
    int64_t size = ci_file_size(file), reached = 0;
    memset(s, 0, sizeof *s);
    s->file = file;
    if (size < 0 || ci_seek(file, 0) || fread(&length, sizeof length, 1, file) != 1)
        return size < 0 || ferror(file) ? "it is not a file that can be read" : "it is cut short";
    if (length > LONGEST_HEADER) return "it is not a safetensors file";
    if ((s->start = (int64_t)length + 8) > size) return "it is cut short";
    if (!(s->header = calloc(1, (size_t)length + 1))) return s->is_out_of_memory = 1, no_memory;
    if (fread(s->header, 1, (size_t)length, file) != length) return "it is cut short";
    if (!parse(s, s->header + length)) return s->is_out_of_memory ? no_memory : "its header is damaged";
    if (s->count) qsort(s->items, s->count, sizeof *s->items, by_place);
    for (size_t n = 0; n < s->count; n++) {
        if (s->items[n].begin != reached || !has_its_size(&s->items[n]))
            return "its header is damaged: the offsets and shapes of its tensors don't agree";
        reached = s->items[n].end;
    }
    if (reached != size - s->start) return reached > size - s->start ? "it is cut short" : "it has bytes after its last tensor";
    if (s->count) qsort(s->items, s->count, sizeof *s->items, by_name);
    for (size_t n = 1; n < s->count; n++)
        if (!by_name(&s->items[n - 1], &s->items[n])) return "its header is damaged: a name is in it twice";
    return NULL;
}

void ci_safetensors_close(ci_safetensors *s) {
    if (s->file) fclose(s->file);
    free(s->header);
    free(s->items);
    memset(s, 0, sizeof *s);
}

const ci_stored *ci_safetensors_find(const ci_safetensors *s, const char *name, int is_metadata) {
    ci_stored wanted;
    wanted.name = name;
    wanted.text = is_metadata ? "" : NULL;
    return s->count ? bsearch(&wanted, s->items, s->count, sizeof wanted, by_name) : NULL;
}

int ci_safetensors_read(const ci_safetensors *s, const ci_stored *item, int64_t offset, void *to, size_t bytes) {
    return !bytes || (!ci_seek(s->file, s->start + item->begin + offset) && fread(to, 1, bytes, s->file) == bytes);
}

int ci_safetensors_write(FILE *file, const castiron_port *names, const castiron_tensor *tensors, int count) {
    size_t room = 32;
    for (int n = 0; n < count; n++) room += 6 * strlen(names[n].name) + CI_SHAPE_TEXT + 128;
    char *header = malloc(room), *end = header, shape[CI_SHAPE_TEXT];
    unsigned long long offset = 0;
    if (!header) return 0;
    *end++ = '{';
    for (int n = 0; n < count; n++) {
        end += sprintf(end, n ? ",\"" : "\"");
        for (const unsigned char *c = (const unsigned char *)names[n].name; *c; c++)
            end += sprintf(end, *c < ' ' || *c == '"' || *c == '\\' ? "\\u%04x" : "%c", *c);
        end += sprintf(end, "\":{\"dtype\":\"%s\",\"shape\":%s,\"data_offsets\":[%llu,%llu]}",
                       dtypes[dtype_number(tensors[n].dtype)].stored, ci_shape_text(&tensors[n], shape), offset,
                       offset + castiron_bytes(&tensors[n]));
        offset += castiron_bytes(&tensors[n]);
    }
    for (*end++ = '}'; (end - header) % 8;) *end++ = ' ';
    uint64_t length = (uint64_t)(end - header);
    int written = fwrite(&length, sizeof length, 1, file) && fwrite(header, (size_t)length, 1, file);
    for (int n = 0; n < count && written; n++)
        written = !castiron_bytes(&tensors[n]) || fwrite(tensors[n].data, castiron_bytes(&tensors[n]), 1, file);
    free(header);
    return written;
}
