#include "source/torch/torch.h"

#include "base/error.h"
#include "source/common/sniff.h"

#include <string.h>

#define PICKLE_NAME "data.pkl"

/* Whether a file's first bytes are the legacy format's magic number, in any pickle protocol. */
static bool is_legacy(const void *head, size_t size) {
    static const char binary[] = "\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
    static const char text[] = "L119547037146038801333356";
    const uint8_t *bytes = head;
    if (size < 3 || bytes[0] != 0x80) {
        return size >= strlen(text) && memcmp(head, text, strlen(text)) == 0;
    }
    /* After the protocol, and from protocol 4 on the opcode and length of a frame. */
    size_t offset = bytes[2] == 0x95 ? 11 : 2;
    return size >= offset + strlen(binary) && memcmp(bytes + offset, binary, strlen(binary)) == 0;
}

/* The top folder is named after the file as it was saved, and zipping again may add or drop one. */
static size_t find_pickle(const wp_zip *zip) {
    const char *shortest = NULL;
    for (size_t i = 0; i < zip->count; i++) {
        const char *name = zip->members[i].name;
        if (strcmp(wp_path_name(name), PICKLE_NAME) == 0 &&
            (!shortest || strlen(name) < strlen(shortest))) {
            shortest = name;
        }
    }
    return shortest ? wp_zip_find(zip, shortest) : WP_ABSENT;
}

static wp_status parse_zip(wp_foreign *source, wp_pickle *pickle, wp_value **root,
                           wp_error *error) {
    WP_TRY(wp_foreign_unzip(source, pickle->path, error));
    size_t member = find_pickle(source->zip);
    if (member == WP_ABSENT) {
        return WP_FAIL(error, WP_UNSUPPORTED,
                       "%s is a zip archive, but not torch's: it has no " PICKLE_NAME ".",
                       source->file.path);
    }
    return wp_torch_parse_zip(pickle, source->zip, member, root, error);
}

wp_status wp_torch_read(wp_foreign *source, const char *path, wp_node **out, wp_error *error) {
    WP_TRY(wp_foreign_open_file(source, path, error));
    char head[64] = {0};
    size_t size = wp_min(sizeof head, source->file.size);
    WP_TRY(wp_region_read(&source->file, 0, head, size, error));
    wp_pickle pickle = {.path = source->file.path, .arena = &source->arena};
    wp_value *root = NULL;
    WP_TRY(is_legacy(head, size) ? wp_torch_parse_legacy(&pickle, &source->file, &root, error)
                                 : parse_zip(source, &pickle, &root, error));
    return wp_pickle_to_tree(source, &pickle, root, out, error);
}

static wp_status read_file(wp_foreign *source, const char *path, wp_error *error) {
    return wp_torch_read(source, path, wp_foreign_new_tree(source), error);
}

static bool recognise(const wp_sample *file) {
    return is_legacy(file->head, file->head_bytes);
}

static bool recognise_zip(const wp_zip *zip) {
    return find_pickle(zip) != WP_ABSENT;
}

static wp_status unpickle(wp_walk *walk, wp_value *value, wp_node **out) {
    WP_TRY(wp_convert_torch(walk, value, out));
    return *out ? WP_OK : wp_convert_module(walk, value, out);
}

const wp_file_format wp_torch_format = {"torch",
                                        "torch.save",
                                        WP_HOLDS_VALUES | WP_MAY_HAVE_CHECKSUMS,
                                        {".pt", ".pth", ".pth.tar", ".ckpt"},
                                        .recognise = recognise,
                                        .recognise_zip = recognise_zip,
                                        .read = read_file,
                                        .unpickle = unpickle};
