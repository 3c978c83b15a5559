#include "source/common/foreign.h"

#include "base/checked.h"
#include "base/error.h"
#include "format/json.h"
#include "format/tree.h"
#include "os/anchor.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

typedef struct wp_foreign_file {
    wp_foreign *source;
    const char *path;
    wp_file handle;
    uint64_t size_bytes;
    uint64_t stamp;
    wp_zip *zip;
    struct wp_foreign_file *next;
} foreign_file;

static wp_status read_tensor(wp_source *base, const wp_tensor *tensor, uint64_t offset,
                             void *target, size_t size, wp_error *error) {
    (void)base;
    const wp_token *token = tensor->data;
    WP_TRY(wp_region_read(&token->bytes, offset, target, size, error));
    wp_swap_bytes(target, size, token->swap_bytes);
    return WP_OK;
}

static wp_status verify_zips(wp_source *base, wp_error *error) {
    for (const foreign_file *file = ((wp_foreign *)base)->files; file; file = file->next) {
        WP_TRY(file->zip ? wp_zip_verify(file->zip, error) : WP_OK);
    }
    return WP_OK;
}

static void close_source(wp_source *base) {
    wp_foreign *source = (wp_foreign *)base;
    wp_node_free(base->tree);
    if (source->free_extra) {
        source->free_extra(source->extra);
    }
    for (foreign_file *file = source->files; file; file = file->next) {
        wp_zip_close(file->zip);
        wp_file_close(&file->handle);
    }
    wp_strided_cache_free(&source->cache);
    free((void *)source->tokens);
    wp_table_free(&source->views);
    wp_table_free(&source->names);
    wp_arena_free(&source->arena);
    free(source);
}

wp_status wp_foreign_new(wp_format_table formats, wp_foreign **out, wp_error *error) {
    wp_node *tree = wp_node_new(WP_DICT);
    *out = tree ? malloc(sizeof **out) : NULL;
    if (!*out) {
        wp_node_free(tree);
        return WP_OUT_OF_MEMORY(error);
    }
    **out = (wp_foreign){{wp_ranges_read, wp_ranges_verify, .tree = tree, .read_range = read_tensor,
                          .verify_rest = verify_zips, .close = close_source},
                         .formats = formats};
    return WP_OK;
}

void wp_foreign_set_format(wp_foreign *source, const wp_file_format *format) {
    source->base.format = format->name;
    source->base.abilities = format->abilities;
}

wp_node **wp_foreign_new_tree(wp_foreign *source) {
    wp_node_free(source->base.tree);
    source->base.tree = NULL;
    return &source->base.tree;
}

/* The first file stays open, however few descriptors are left. */
static wp_status open_handle(foreign_file *file, wp_error *error) {
    wp_foreign *source = file->source;
    if (source->spare) {
        wp_file_close(&source->spare->handle);
    }
    WP_TRY(wp_file_open(&file->handle, file->path, error));
    source->spare = file == source->files || wp_file_may_stay_open(&file->handle) ? NULL : file;
    return WP_OK;
}

static wp_status read_file(const wp_region *region, uint64_t offset, void *target, size_t size,
                           wp_error *error) {
    foreign_file *file = region->input;
    wp_status status = file->handle.path ? WP_OK : open_handle(file, error);
    bool same = file->handle.size_bytes == file->size_bytes && file->handle.stamp == file->stamp;
    if (status == WP_NOT_FOUND || (status == WP_OK && !same)) {
        return wp_anchor_lost(file->path, error);
    }
    return status == WP_OK ? wp_file_read(&file->handle, offset, target, size, error) : status;
}

static wp_status add_file(wp_foreign *source, const char *path, wp_error *error) {
    foreign_file *file = wp_arena_allocate(&source->arena, 1, sizeof *file);
    const char *kept = wp_arena_text(&source->arena, path);
    WP_TRY(file && kept ? WP_OK : WP_OUT_OF_MEMORY(error));
    *file = (foreign_file){source, .path = kept};
    *(source->last ? &source->last->next : &source->files) = file;
    source->last = file;
    source->zip = NULL;
    source->view_bytes = 0;
    return WP_OK;
}

wp_status wp_foreign_open_file(wp_foreign *source, const char *path, wp_error *error) {
    if (source->file.path && strcmp(source->file.path, path) == 0) {
        return WP_OK;
    }
    WP_TRY(add_file(source, path, error));
    foreign_file *file = source->last;
    WP_TRY(open_handle(file, error));
    file->size_bytes = source->stored_bytes = file->handle.size_bytes;
    file->stamp = file->handle.stamp;
    source->file = (wp_region){file->path, read_file, file, .size = file->size_bytes};
    return WP_OK;
}

wp_status wp_foreign_open_region(wp_foreign *source, const wp_region *region, wp_error *error) {
    WP_TRY(add_file(source, region->path, error));
    source->file = *region;
    source->stored_bytes = region->size;
    return WP_OK;
}

wp_status wp_foreign_unzip(wp_foreign *source, const char *path, wp_error *error) {
    WP_TRY(wp_foreign_open_file(source, path, error));
    WP_TRY(source->zip ? WP_OK : wp_zip_open(&source->file, &source->zip, error));
    source->last->zip = source->zip;
    source->stored_bytes = 0;
    for (size_t i = 0; i < source->zip->count; i++) {
        source->stored_bytes =
            wp_min(source->stored_bytes + wp_zip_region(source->zip, i).size, INT64_MAX);
    }
    return WP_OK;
}

static wp_status check_name(const wp_foreign *source, const char *path, const char *name,
                            size_t name_bytes, wp_error *error) {
    if (source->names.count >= WP_FOREIGN_MAX_TENSORS) {
        return WP_FAIL(error, WP_UNSUPPORTED, "%s is over the limit of %d tensors.", path,
                       WP_FOREIGN_MAX_TENSORS);
    }
    if (name_bytes > WP_FOREIGN_MAX_NAME_BYTES) {
        return WP_FAIL(error, WP_UNSUPPORTED, "%s has a name over the limit of %d bytes.", path,
                       WP_FOREIGN_MAX_NAME_BYTES);
    }
    if (!wp_utf8_is_valid(name, name_bytes)) {
        return WP_FAIL(error, WP_CORRUPT, "%s is damaged: the name of a tensor is not text.", path);
    }
    return WP_OK;
}

wp_status wp_foreign_put(wp_foreign *source, const char *path, const char *name, size_t name_bytes,
                         const wp_tensor *tensor, const char *tag, wp_error *error) {
    WP_TRY(check_name(source, path, name, name_bytes, error));
    size_t owner = source->owners ? wp_table_get(source->owners, name, name_bytes) : WP_ABSENT;
    if (owner != WP_ABSENT && owner != source->part) {
        return WP_OK;
    }
    size_t earlier = WP_ABSENT;
    WP_TRY(wp_table_add_copy(&source->names, name, name_bytes, source->part, &earlier, error));
    if (earlier != WP_ABSENT) {
        return WP_FAIL(error, WP_CORRUPT, "%s holds a second tensor named %s.", path, name);
    }

    wp_tensor indirect = *tensor;
    indirect.flags |= WP_INDIRECT;
    wp_node *node = NULL;
    wp_status status = wp_node_new_tensor(&indirect, &node, error);
    if (status == WP_INVALID) {
        return WP_FAIL(error, WP_CORRUPT, "%s is damaged: %s has an impossible shape.", path, name);
    }
    status = status == WP_OK ? wp_node_set_tag(node, tag, NULL, error) : status;
    return wp_node_add(source->base.tree, wp_node_new_text(name), node, status, error);
}

wp_status wp_foreign_truncated(const char *path, uint64_t size_bytes, uint64_t needed_bytes,
                               wp_error *error) {
    return WP_FAIL(error, WP_CORRUPT,
                   "%s is truncated: it has %" PRIu64 " bytes and needs at least %" PRIu64
                   ". Copy or download it again.",
                   path, size_bytes, needed_bytes);
}
