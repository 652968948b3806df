/* Loads an exported model.dll from any folder while running, and lists what it takes and gives.

       x86_64-w64-mingw32-gcc -municode -I out load_dll.c -o load_dll.exe      (or: cl /I out load_dll.c)
       load_dll.exe C:\models\café\model.dll
*/
#include <stdio.h>
#include <windows.h>

#include "model.h"

enum { LONGEST_PATH = 32768 };

/* LoadLibraryA would read the path in the system's code page, and so lose most of Unicode. */
static HMODULE load_utf8(const char *path) {
    static wchar_t wide[LONGEST_PATH];
    return MultiByteToWideChar(CP_UTF8, MB_ERR_INVALID_CHARS, path, -1, wide, LONGEST_PATH) ? LoadLibraryW(wide) : NULL;
}

static int show(const char *path) {
    HMODULE library = load_utf8(path);
    if (!library) return fprintf(stderr, "could not load %s: error %lu\n", path, GetLastError()), 2;
    const castiron_description *(*describe)(void) = (void *)GetProcAddress(library, "model_describe");
    int32_t (*create)(const castiron_options *, castiron_model **) = (void *)GetProcAddress(library, "model_create");
    void (*destroy)(castiron_model *) = (void *)GetProcAddress(library, "model_destroy");
    const char *(*last_error)(void) = (void *)GetProcAddress(library, "model_last_error");
    if (!describe || describe()->version < CASTIRON_VERSION) return fprintf(stderr, "%s is not a model\n", path), 2;

    castiron_model *model;
    if (create(NULL, &model)) return fprintf(stderr, "%s\n", last_error()), 2; /* it finds its weights beside itself */
    const castiron_entry *entry = describe()->entries;
    for (int n = 0; n < entry->input_count; n++) printf("input %s\n", entry->inputs[n].name);
    for (int n = 0; n < entry->output_count; n++) printf("output %s\n", entry->outputs[n].name);
    destroy(model);
    FreeLibrary(library);
    return 0;
}

int wmain(int count, wchar_t **words) {
    static char path[3 * LONGEST_PATH];
    if (count != 2) return fprintf(stderr, "usage: load_dll PATH\\model.dll\n"), 2;
    WideCharToMultiByte(CP_UTF8, 0, words[1], -1, path, sizeof path, NULL, NULL);
    return show(path);
}
