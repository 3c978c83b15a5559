/* Finding a model: detection, shard indexes, split GGUF and TensorFlow's "checkpoint" file. The
 * input is a folder: for each file, its name, a line feed, its bytes and SEPARATOR. */
#include "base/checked.h"
#include "support.h"

#include <string.h>

#define SEPARATOR "\n--\n"
#define MAX_FILES 8

static const char *write_file(const char *text, size_t size) {
    char name[128] = {0};
    const char *end = memchr(text, '\n', wp_min(size, sizeof name));
    if (!end) {
        return NULL;
    }
    memcpy(name, text, (size_t)(end - text));
    if (strchr(name, '/') || !name[strspn(name, ".")]) {
        return NULL;
    }
    return fuzz_write(name, end + 1, size - (size_t)(end + 1 - text));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    const char *at = (const char *)data;
    const char *last = NULL;
    fuzz_empty_folder();
    for (int i = 0; i < MAX_FILES; i++) {
        const char *end = memmem(at, size, SEPARATOR, strlen(SEPARATOR));
        if (!end) {
            break;
        }
        const char *path = write_file(at, (size_t)(end - at));
        last = path ? path : last;
        size -= (size_t)(end - at) + strlen(SEPARATOR);
        at = end + strlen(SEPARATOR);
    }
    fuzz_source(wp_source_open, fuzz_folder());
    if (last) {
        fuzz_source(wp_source_open, last);
    }
    return 0;
}
