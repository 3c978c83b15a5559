#include "support.h"

#include "base/checked.h"
#include "format/json.h"
#include "format/tensor.h"
#include "os/path.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Broadcast tensors and compressed files stand for far more bytes than they hold. */
#define READ_BYTES (64 * WP_KIB)
#define READ_TENSORS 256

#define SEPARATOR "\n--\n"
#define MAX_FILES 8
#define ENVELOPE_BYTES 56

static wp_path folder;

void fuzz_fail(const char *condition, const char *file, int line) {
    (void)fprintf(stderr, "%s:%d: %s does not hold\n", file, line, condition);
    abort();
}

void fuzz_check_error(wp_status status, const wp_error *error) {
    FUZZ_REQUIRE(status == WP_OK || (error->status == status && error->message[0]));
}

static void empty_folder(void) {
    wp_folder_names files = {0};
    FUZZ_REQUIRE(wp_folder_list(fuzz_folder(), &files, NULL) == WP_OK);
    for (size_t i = 0; i < files.count; i++) {
        wp_path path;
        FUZZ_REQUIRE(wp_path_join(&path, folder.text, files.names[i], NULL) == WP_OK);
        FUZZ_REQUIRE(unlink(path.text) == 0);
    }
    wp_folder_names_free(&files);
}

static void remove_folder(void) {
    empty_folder();
    rmdir(folder.text);
}

const char *fuzz_folder(void) {
    if (!folder.text[0]) {
        const char *parent = getenv("TMPDIR");
        FUZZ_REQUIRE(wp_path_join(&folder, parent ? parent : "/tmp", "fuzz-XXXXXX", NULL) == WP_OK);
        FUZZ_REQUIRE(mkdtemp(folder.text) && atexit(remove_folder) == 0);
    }
    return folder.text;
}

const char *fuzz_write(const char *name, const void *data, size_t size) {
    static wp_path path;
    FUZZ_REQUIRE(!strchr(name, '/') && wp_path_join(&path, fuzz_folder(), name, NULL) == WP_OK);
    /* ext4 flushes a file that is truncated and rewritten, which is many times slower. */
    unlink(path.text);
    FILE *file = fopen(path.text, "wb");
    FUZZ_REQUIRE(file && (!size || fwrite(data, size, 1, file) == 1) && fclose(file) == 0);
    return path.text;
}

void fuzz_seal(const void *data, size_t size, wp_buffer *out) {
    wp_buffer_add(out, data, size);
    FUZZ_REQUIRE(size < ENVELOPE_BYTES || wp_envelope_seal(out, NULL) == WP_OK);
}

static const char *write_named(const char *text, size_t size) {
    char name[128] = {0};
    const char *end = memchr(text, '\n', wp_min(size, sizeof name));
    if (!end) {
        return NULL;
    }
    memcpy(name, text, (size_t)(end - text));
    if (strchr(name, '/') || !name[strspn(name, ".")]) {
        return NULL;
    }
    size -= (size_t)(end + 1 - text);
    if (strcmp(name, "manifest.json") != 0 && strcmp(name, "notes.json") != 0) {
        return fuzz_write(name, end + 1, size);
    }
    wp_buffer sealed = {0};
    fuzz_seal(end + 1, size, &sealed);
    const char *path = fuzz_write(name, sealed.data, sealed.size);
    wp_buffer_free(&sealed);
    return path;
}

const char *fuzz_write_folder(const uint8_t *data, size_t size) {
    const char *at = (const char *)data;
    const char *last = NULL;
    empty_folder();
    for (int i = 0; i < MAX_FILES; i++) {
        const char *end = memmem(at, size, SEPARATOR, strlen(SEPARATOR));
        if (!end) {
            break;
        }
        const char *path = write_named(at, (size_t)(end - at));
        last = path ? path : last;
        size -= (size_t)(end - at) + strlen(SEPARATOR);
        at = end + strlen(SEPARATOR);
    }
    return last;
}

/* The buffer has the exact size, so that ASan sees a write past it. NULL if the read fails. */
static char *read_range(wp_source *source, const wp_tensor *tensor, uint64_t offset, size_t size) {
    wp_error error = {0};
    char *bytes = malloc(size);
    FUZZ_REQUIRE(bytes);
    wp_status status = source->read_range(source, tensor, offset, bytes, size, &error);
    fuzz_check_error(status, &error);
    if (status != WP_OK) {
        free(bytes);
        return NULL;
    }
    return bytes;
}

static void read_tensor(wp_source *source, const wp_tensor *tensor) {
    uint64_t total = wp_tensor_bytes(tensor);
    size_t width = tensor->dtype == WP_OPAQUE ? 1 : wp_dtype_bytes(tensor->dtype);
    size_t size = wp_min(total, READ_BYTES);
    size_t third = wp_round_down(size / 3, width);
    if (!size) {
        return;
    }
    char *middle = third ? read_range(source, tensor, third, third) : NULL;
    char *start = read_range(source, tensor, 0, size);
    FUZZ_REQUIRE(!start || !middle || memcmp(start + third, middle, third) == 0);
    free(middle);
    free(start);
    free(read_range(source, tensor, total - width, width));
}

static void read_tree(wp_source *source, const wp_node *node, size_t *left) {
    wp_kind kind = wp_node_kind(node);
    if (kind == WP_TENSOR && *left) {
        --*left;
        read_tensor(source, wp_node_tensor(node));
    }
    for (size_t i = 0; kind >= WP_LIST && i < wp_node_count(node); i++) {
        read_tree(source, wp_node_child(node, i), left);
    }
}

void fuzz_source(const wp_file_format *format, const char *path) {
    wp_error error = {0};
    wp_source *source = NULL;
    wp_status status = wp_source_open(path, format, &source, &error);
    fuzz_check_error(status, &error);
    if (status != WP_OK) {
        return;
    }
    size_t left = READ_TENSORS;
    read_tree(source, source->tree, &left);
    if (source->verify_rest) {
        fuzz_check_error(source->verify_rest(source, &error), &error);
    }
    source->close(source);
}
