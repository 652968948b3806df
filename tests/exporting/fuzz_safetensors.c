/* Damages a safetensors file at random, again and again, and reads all of whatever the reader accepts. */
#define _GNU_SOURCE
#include <stdlib.h>
#include <string.h>

#include "safetensors.h"

enum { ROOM = 1 << 14 };
static const char *const words[] = {
    "{", "}", "[", "]", "\"", ",", ":", "\\", "\\u", "\\u0000", "\\ud83d\\ude00", "\\ud800", "\\u00e9", "-1", "0", " ", "null",
    "9223372036854775807", "999999999999999999", "4294967296,", "1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,", "\"__metadata__\":{},",
    "\"x\":[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[", "\"x\":{\"y\":[1.5,true]},", "\"shape\":[],", "\"dtype\":\"F4\","};

int main(int count, char **arguments) {
    static char seed[ROOM], file[2 * ROOM], data[2 * ROOM];
    size_t seed_size = fread(seed, 1, sizeof seed, fopen(arguments[1], "rb"));
    long rounds = atol(arguments[2]), accepted = 0;
    for (long round = 0; round < rounds; round++) {
        size_t size = seed_size;
        uint64_t header;
        memcpy(file, seed, size);
        memcpy(&header, file, 8);
        for (int edits = rand() % 4; edits >= 0 && header > 16; edits--) {
            const char *word = words[rand() % (sizeof words / sizeof *words)];
            size_t at = 8 + rand() % (header - 8), added = rand() % 3 ? strlen(word) : 0, removed = rand() % 2 ? rand() % 8 : 0;
            memmove(file + at + added, file + at + removed, size - at - removed);
            memcpy(file + at, word, added);
            size += added - removed;
            header += added - removed;
        }
        if (rand() % 8 == 0) header = rand() % (header + 1);
        memcpy(file, &header, 8);
        if (rand() % 4 == 0) file[rand() % size] = (char)rand();
        if (rand() % 16 == 0) size = 1 + rand() % size;
        ci_safetensors s;
        if (!ci_safetensors_open(&s, fmemopen(file, size, "rb"))) {
            accepted++;
            for (const ci_stored *item = s.items; item && item < s.items + s.count; item++)
                if (ci_safetensors_find(&s, item->name, item->text != NULL) != item ||
                    !ci_safetensors_read(&s, item, 0, data, item->end - item->begin) ||
                    (item->tensor.dtype && castiron_bytes(&item->tensor) != (size_t)(item->end - item->begin)))
                    abort();
        }
        ci_safetensors_close(&s);
    }
    printf("%ld\n", accepted);
}
