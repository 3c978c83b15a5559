#include "source/flat.h"

#include "base/checked.h"
#include "base/error.h"
#include "format/json.h"
#include "os/anchor.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static wp_status read_tensor(wp_source *source, const wp_tensor *tensor, uint64_t offset,
                             void *target, size_t size, wp_error *error) {
    wp_flat *flat = (wp_flat *)source;
    wp_flat_token *token = tensor->data;
    WP_TRY(token->read
               ? token->read(flat, token, offset, target, size, error)
               : wp_flat_read(flat, token->file, token->offset + offset, target, size, error));
    wp_flat_swap(target, size, token->swap_bytes);
    return WP_OK;
}

static wp_status verify_inner(wp_source *source, wp_error *error) {
    wp_flat *flat = (wp_flat *)source;
    for (size_t i = 0; i < flat->inner_count; i++) {
        if (flat->inner[i]->verify_rest) {
            WP_TRY(flat->inner[i]->verify_rest(flat->inner[i], error));
        }
    }
    return WP_OK;
}

static void close_flat(wp_source *source) {
    wp_flat *flat = (wp_flat *)source;
    wp_node_free(source->tree);
    for (size_t i = 0; i < flat->file_count; i++) {
        wp_file_close(&flat->files[i].handle);
    }
    for (size_t i = 0; i < flat->inner_count; i++) {
        flat->inner[i]->close(flat->inner[i]);
    }
    free(flat->files);
    free(flat->inner);
    wp_table_free(&flat->names);
    wp_arena_free(&flat->arena);
    free(flat);
}

wp_status wp_flat_new(const char *format, wp_flat **out, wp_error *error) {
    wp_flat *flat = calloc(1, sizeof *flat);
    wp_node *tree = wp_node_new(WP_DICT);
    if (!flat || !tree) {
        free(flat);
        wp_node_free(tree);
        return WP_OUT_OF_MEMORY(error);
    }
    flat->source = (wp_source){&wp_read_by_ranges,
                               format,
                               .tree = tree,
                               .read_range = read_tensor,
                               .verify_rest = verify_inner,
                               .close = close_flat};
    *out = flat;
    return WP_OK;
}

wp_status wp_flat_finish(wp_flat *flat, wp_status status, wp_source **out) {
    if (status == WP_OK) {
        flat->owners = NULL;
        *out = &flat->source;
    } else if (flat) {
        close_flat(&flat->source);
    }
    return status;
}

static wp_status open_file(wp_flat *flat, size_t file, wp_error *error) {
    wp_file *handle = &flat->files[file].handle;
    if (flat->spare) {
        wp_file_close(&flat->files[flat->spare].handle);
    }
    WP_TRY(wp_file_open(handle, flat->files[file].path, error));
    flat->spare = wp_file_may_stay_open(handle) ? 0 : file;
    return WP_OK;
}

wp_status wp_flat_add_file(wp_flat *flat, const char *path, size_t *file, wp_error *error) {
    WP_TRY(WP_RESERVE(flat->files, flat->file_capacity, flat->file_count + 1, error));
    const char *kept = wp_arena_text(&flat->arena, path);
    if (!kept) {
        return WP_OUT_OF_MEMORY(error);
    }
    *file = flat->file_count++;
    flat->files[*file] = (wp_flat_file){.path = kept};
    WP_TRY(open_file(flat, *file, error));
    flat->files[*file].size_bytes = flat->files[*file].handle.size_bytes;
    flat->files[*file].stamp = flat->files[*file].handle.stamp;
    return WP_OK;
}

wp_status wp_flat_handle(wp_flat *flat, size_t file, const wp_file **out, wp_error *error) {
    wp_flat_file *entry = &flat->files[file];
    wp_status status = entry->handle.path ? WP_OK : open_file(flat, file, error);
    bool same =
        entry->handle.size_bytes == entry->size_bytes && entry->handle.stamp == entry->stamp;
    if (status == WP_NOT_FOUND || (status == WP_OK && !same)) {
        return wp_anchor_lost(entry->path, error);
    }
    WP_TRY(status);
    *out = &entry->handle;
    return WP_OK;
}

wp_status wp_flat_read(wp_flat *flat, size_t file, uint64_t offset, void *target, size_t size,
                       wp_error *error) {
    const wp_file *handle = NULL;
    WP_TRY(wp_flat_handle(flat, file, &handle, error));
    return wp_file_read(handle, offset, target, size, error);
}

static wp_status check_name(const wp_flat *flat, const char *path, const char *name,
                            size_t name_bytes, wp_error *error) {
    if (flat->names.count >= WP_FLAT_MAX_TENSORS) {
        return WP_FAIL(error, WP_UNSUPPORTED, "%s is over the limit of %d tensors.", path,
                       WP_FLAT_MAX_TENSORS);
    }
    if (name_bytes > WP_FLAT_MAX_NAME_BYTES) {
        return WP_FAIL(error, WP_UNSUPPORTED, "%s has a name over the limit of %d bytes.", path,
                       WP_FLAT_MAX_NAME_BYTES);
    }
    if (!wp_utf8_is_valid(name, name_bytes)) {
        return WP_FAIL(error, WP_CORRUPT, "%s is damaged: the name of a tensor is not text.", path);
    }
    return WP_OK;
}

wp_status wp_flat_add(wp_flat *flat, const char *path, const char *name, size_t name_bytes,
                      const wp_tensor *tensor, const char *tag, wp_error *error) {
    WP_TRY(check_name(flat, path, name, name_bytes, error));
    size_t owner = flat->owners ? wp_table_get(flat->owners, name, name_bytes) : WP_ABSENT;
    if (owner != WP_ABSENT && owner != flat->part) {
        return WP_OK;
    }
    const char *kept = wp_arena_copy(&flat->arena, name, name_bytes);
    if (!kept) {
        return WP_OUT_OF_MEMORY(error);
    }
    size_t earlier = WP_ABSENT;
    WP_TRY(wp_table_add(&flat->names, kept, name_bytes, flat->part, &earlier, error));
    if (earlier != WP_ABSENT) {
        return WP_FAIL(error, WP_CORRUPT, "%s holds a second tensor named %s.", path, kept);
    }

    wp_tensor indirect = *tensor;
    indirect.flags |= WP_INDIRECT;
    wp_node *node = NULL;
    wp_status status = wp_node_new_tensor(&indirect, &node, error);
    if (status == WP_INVALID) {
        return WP_FAIL(error, WP_CORRUPT, "%s is damaged: %s has an impossible shape.", path, kept);
    }
    if (status == WP_OK) {
        status = wp_node_set_tag(node, tag, NULL, error);
    }
    if (status != WP_OK) {
        wp_node_free(node);
        return status;
    }
    return wp_node_put(flat->source.tree, kept, node, error);
}

bool wp_flat_count_elements(const int64_t *shape, int ndim, uint64_t *count) {
    uint64_t product = 1;
    bool empty = false;
    for (int i = 0; i < ndim; i++) {
        if (shape[i] == 0) {
            empty = true;
        } else if (shape[i] < 0 || !wp_multiply(product, (uint64_t)shape[i], &product)) {
            return false;
        }
    }
    *count = empty ? 0 : product;
    return true;
}

size_t wp_flat_number_bytes(wp_dtype dtype) {
    if (dtype == WP_OPAQUE) {
        return 0;
    }
    bool complex = dtype == WP_COMPLEX32 || dtype == WP_COMPLEX64 || dtype == WP_COMPLEX128;
    return wp_dtype_bytes(dtype) / (complex ? 2 : 1);
}

void wp_flat_swap(void *data, size_t size, size_t swap_bytes) {
    uint8_t *bytes = data;
    for (size_t at = 0; swap_bytes > 1 && at + swap_bytes <= size; at += swap_bytes) {
        for (size_t low = at, high = at + swap_bytes - 1; low < high; low++, high--) {
            uint8_t held = bytes[low];
            bytes[low] = bytes[high];
            bytes[high] = held;
        }
    }
}

bool wp_flat_stays_inside(const char *relative) {
    for (const char *part = relative;; part++) {
        size_t length = strcspn(part, "/");
        if (length == 0 || (length == 2 && part[0] == '.' && part[1] == '.')) {
            return false;
        }
        part += length;
        if (!*part) {
            return true;
        }
    }
}

wp_status wp_flat_truncated(const char *path, uint64_t size_bytes, uint64_t needed_bytes,
                            wp_error *error) {
    return WP_FAIL(error, WP_CORRUPT,
                   "%s is truncated: it has %" PRIu64 " bytes and needs at least %" PRIu64
                   ". Copy or download it again.",
                   path, size_bytes, needed_bytes);
}
