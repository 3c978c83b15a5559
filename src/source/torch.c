#include "source/torch.h"

#include "base/error.h"
#include "source/pickle_tree.h"
#include "source/torch_storage.h"

#include <string.h>

#define PICKLE_NAME "data.pkl"
#define TAR_MAGIC_OFFSET 257

bool wp_torch_is_legacy(const void *head, size_t size) {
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
    for (size_t i = 0; i < wp_zip_count(zip); i++) {
        const char *name = wp_zip_name(zip, i);
        if (strcmp(wp_path_name(name), PICKLE_NAME) == 0 &&
            (!shortest || strlen(name) < strlen(shortest))) {
            shortest = name;
        }
    }
    return shortest ? wp_zip_find(zip, shortest) : WP_ABSENT;
}

static wp_status parse_zip(wp_strided_source *source, wp_pickle *pickle, wp_value **root,
                           wp_error *error) {
    WP_TRY(wp_strided_source_unzip(source, error));
    pickle->path = source->path;
    size_t member = find_pickle(source->zip);
    if (member == WP_ABSENT) {
        return WP_FAIL(error, WP_UNSUPPORTED,
                       "%s is a zip archive, but not torch's: it has no " PICKLE_NAME ".",
                       source->path);
    }
    return wp_torch_parse_zip(pickle, source->zip, member, root, error);
}

static wp_status parse(wp_strided_source *source, wp_error *error) {
    char head[TAR_MAGIC_OFFSET + sizeof "ustar"] = {0};
    size_t size = wp_min(sizeof head, source->file.size_bytes);
    WP_TRY(wp_file_read(&source->file, 0, head, size, error));
    wp_pickle pickle = {.path = source->path, .arena = &source->arena};
    wp_value *root = NULL;
    if (wp_torch_is_legacy(head, size)) {
        wp_region region = wp_region_of_file(&source->file);
        WP_TRY(wp_torch_parse_legacy(&pickle, &region, &root, error));
    } else if (memcmp(head + TAR_MAGIC_OFFSET, "ustar", strlen("ustar")) == 0 &&
               memcmp(head, "PK\3\4", 4) != 0) {
        return WP_FAIL(
            error, WP_UNSUPPORTED,
            "%s is a tar archive. If it holds checkpoints, unpack it. If torch wrote it, "
            "as its first releases did, load it in torch and save it again.",
            source->path);
    } else if (memcmp(head, "PK", 2) == 0) {
        WP_TRY(parse_zip(source, &pickle, &root, error));
    } else {
        return WP_FAIL(error, WP_UNSUPPORTED, "%s was not written by torch.save.", source->path);
    }
    return wp_pickle_to_tree(source, &pickle, root, error);
}

wp_status wp_torch_open(const char *path, wp_source **out, wp_error *error) {
    return wp_strided_source_open(path, "torch", parse, out, error);
}
