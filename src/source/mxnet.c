/* A .params file. Its names come last, so every array's header is walked to reach them. */
#include "source/mxnet.h"

#include "base/checked.h"
#include "base/error.h"
#include "source/mxnet_array.h"

#include <stdlib.h>

enum { LIST_MAGIC = 0x112, MAX_ARRAYS = 1000000, MAX_NAME_BYTES = 65536 };

typedef struct params {
    wp_strided_source *source;
    wp_scanner scanner;
    wp_node **arrays; /* each is NULL once the tree has it */
    size_t count;
    size_t capacity;
    wp_table names;
} params;

static wp_status damaged(const params *file, const char *cause, wp_error *error) {
    return WP_FAIL(error, WP_CORRUPT, "%s is damaged: %s.", file->source->path, cause);
}

static wp_status read_arrays(params *file, wp_error *error) {
    uint64_t header[3];
    WP_TRY(wp_scanner_read(&file->scanner, header, sizeof header, error));
    if (header[0] != LIST_MAGIC) {
        return damaged(file, "it does not start with MXNet's magic number", error);
    }
    if (header[2] > MAX_ARRAYS) {
        return WP_FAIL(error, WP_UNSUPPORTED, "%s has more than the limit of %d arrays.",
                       file->source->path, MAX_ARRAYS);
    }
    while (file->count < header[2]) {
        WP_TRY(WP_RESERVE(file->arrays, file->capacity, file->count + 1, error));
        wp_node **array = &file->arrays[file->count++];
        *array = NULL;
        WP_TRY(wp_mxnet_array_read(file->source, &file->scanner, array, error));
    }
    return WP_OK;
}

static wp_status read_name(params *file, wp_node **out, wp_error *error) {
    uint64_t size = 0;
    WP_TRY(wp_scanner_number(&file->scanner, sizeof size, &size, error));
    if (size > MAX_NAME_BYTES) {
        return WP_FAIL(error, WP_UNSUPPORTED, "%s has a name past the limit of 64 KiB.",
                       file->source->path);
    }
    char *name = wp_arena_allocate(&file->source->arena, size + 1, 1);
    size_t earlier = WP_ABSENT;
    WP_TRY(name ? wp_scanner_read(&file->scanner, name, size, error) : WP_OUT_OF_MEMORY(error));
    WP_TRY(wp_table_add(&file->names, name, size, 0, &earlier, error));
    if (earlier != WP_ABSENT) {
        return WP_FAIL(error, WP_CORRUPT, "%s is damaged: it has the name %.200s twice.",
                       file->source->path, name);
    }
    *out = wp_node_new_data(WP_TEXT, name, size);
    return WP_OK;
}

static wp_status build_tree(params *file, wp_error *error) {
    uint64_t name_count = 0;
    WP_TRY(wp_scanner_number(&file->scanner, sizeof name_count, &name_count, error));
    if (name_count && name_count != file->count) {
        return damaged(file, "it does not have one name for each array", error);
    }
    wp_node *tree = file->source->base.tree = wp_node_new(name_count ? WP_DICT : WP_LIST);
    for (size_t i = 0; i < file->count; i++) {
        wp_node *key = NULL;
        if (name_count) {
            WP_TRY(read_name(file, &key, error));
        }
        wp_node *array = file->arrays[i];
        file->arrays[i] = NULL;
        WP_TRY(name_count ? wp_node_insert(tree, key, array, error)
                          : wp_node_append(tree, array, error));
    }
    return tree ? WP_OK : WP_OUT_OF_MEMORY(error);
}

static wp_status parse(wp_strided_source *source, wp_error *error) {
    params file = {.source = source, .scanner = {.region = wp_region_of_file(&source->file)}};
    wp_status status = read_arrays(&file, error);
    if (status == WP_OK) {
        status = build_tree(&file, error);
    }
    for (size_t i = 0; i < file.count; i++) {
        wp_node_free(file.arrays[i]);
    }
    free((void *)file.arrays);
    wp_table_free(&file.names);
    return status;
}

wp_status wp_mxnet_open(const char *path, wp_source **out, wp_error *error) {
    return wp_strided_source_open(path, "mxnet", parse, out, error);
}
