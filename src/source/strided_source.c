#include "source/strided_source.h"

#include "base/checked.h"
#include "base/error.h"

#include <stdlib.h>
#include <string.h>

/* Strides of 0 and overlapping views let a few stored bytes stand for any number of elements. */
#define FREE_EXPANSION_BYTES (4 * WP_GIB)
#define MAX_EXPANSION 64

/* Every byte counts, as the key of a hash table. The shape and the strides follow. */
typedef struct identity {
    const void *owner;
    wp_strided array;
} identity;

static wp_status read_array(wp_source *base, const wp_tensor *tensor, uint64_t offset, void *target,
                            size_t size, wp_error *error) {
    return wp_strided_read(tensor->data, &((wp_strided_source *)base)->cache, offset, target, size,
                           error);
}

static wp_status verify_zip(wp_source *base, wp_error *error) {
    return wp_zip_verify(((wp_strided_source *)base)->zip, error);
}

static void close_source(wp_source *base) {
    wp_strided_source *source = (wp_strided_source *)base;
    wp_node_free(base->tree);
    wp_strided_cache_free(&source->cache);
    wp_table_free(&source->arrays);
    free((void *)source->tokens);
    wp_arena_free(&source->arena);
    wp_zip_close(source->zip);
    wp_file_close(&source->file);
    free(source);
}

wp_status wp_strided_source_open(const char *path, const char *format,
                                 wp_status (*parse)(wp_strided_source *source, wp_error *error),
                                 wp_source **out, wp_error *error) {
    *out = NULL;
    wp_strided_source *source = calloc(1, sizeof *source);
    if (!source) {
        return WP_OUT_OF_MEMORY(error);
    }
    source->base =
        (wp_source){&wp_read_by_ranges, format, .read_range = read_array, .close = close_source};
    wp_status status = wp_file_open(&source->file, path, error);
    if (status == WP_OK) {
        source->path = source->file.path;
        source->stored_bytes = source->file.size_bytes;
        status = parse(source, error);
    }
    if (status == WP_OK) {
        *out = &source->base;
    } else {
        close_source(&source->base);
    }
    return status;
}

wp_status wp_strided_source_unzip(wp_strided_source *source, wp_error *error) {
    WP_TRY(wp_zip_open(source->path, &source->zip, error));
    wp_file_close(&source->file);
    source->path = wp_zip_path(source->zip);
    source->base.verify_rest = verify_zip;
    source->stored_bytes = 0;
    for (size_t i = 0; i < wp_zip_count(source->zip); i++) {
        source->stored_bytes =
            wp_min(source->stored_bytes + wp_zip_size(source->zip, i), INT64_MAX);
    }
    return WP_OK;
}

bool wp_view_size(const wp_view *view, uint64_t *size_bytes) {
    /* An empty array's other dimensions must not overflow either, since strides come from them. */
    bool empty = false;
    *size_bytes = view->element.size_bytes;
    for (int i = 0; i < view->ndim; i++) {
        empty = empty || view->shape[i] == 0;
        if (view->shape[i] < 0 ||
            !wp_multiply(*size_bytes, wp_max((uint64_t)view->shape[i], 1), size_bytes)) {
            return false;
        }
    }
    *size_bytes = empty ? 0 : *size_bytes;
    return true;
}

void wp_view_pack(wp_view *view, bool fortran_order) {
    uint64_t stride = 1;
    for (int i = 0; i < view->ndim; i++) {
        int dimension = fortran_order ? i : view->ndim - 1 - i;
        view->strides[dimension] = (int64_t)(stride & INT64_MAX);
        stride *= (uint64_t)view->shape[dimension];
    }
}

void wp_view_make_opaque(wp_view *view, const char *type) {
    uint64_t size_bytes = view->region.size;
    uint64_t count = 0;
    wp_view packed = *view;
    view->element = wp_element_opaque(type, 1);
    if (!wp_view_size(view, &count) || count == 0) {
        return;
    }
    wp_view_pack(&packed, false);
    if (view->offset == 0 && size_bytes >= count && size_bytes % count == 0 &&
        size_bytes / count <= WP_MAX_ELEMENT_BYTES &&
        memcmp(view->strides, packed.strides, (size_t)view->ndim * sizeof *view->strides) == 0) {
        view->element.size_bytes = (uint32_t)(size_bytes / count);
    } else {
        view->offset = 0;
        view->ndim = 1;
        view->shape[0] = (int64_t)size_bytes;
        view->strides[0] = 1;
    }
}

/* Whether the last element lies within the region. */
static bool fits(const wp_view *view) {
    uint64_t last = view->offset;
    for (int i = 0; i < view->ndim; i++) {
        uint64_t reach = 0;
        if (!wp_multiply((uint64_t)view->shape[i] - 1, (uint64_t)view->strides[i], &reach) ||
            !wp_add(last, reach, &last)) {
            return false;
        }
    }
    return last < view->region.size / view->element.size_bytes;
}

/* The one record of all equal views, whose address is their token. */
static wp_status intern(wp_strided_source *source, const wp_view *view, uint64_t size_bytes,
                        wp_strided **out, wp_error *error) {
    struct {
        identity head;
        int64_t numbers[2 * WP_MAX_DIMS];
    } key;
    size_t ndim = (size_t)view->ndim;
    size_t key_bytes = sizeof key.head + 2 * ndim * sizeof(int64_t);
    memset(&key, 0, key_bytes);
    key.head.owner = view->owner;
    wp_strided *array = &key.head.array;
    uint64_t skipped = size_bytes ? view->offset * view->element.size_bytes : 0;
    array->region = wp_region_part(&view->region, skipped, view->region.size - skipped);
    array->element = view->element;
    array->conjugate = view->conjugate;
    array->negate = view->negate;
    array->ndim = view->ndim;
    array->size_bytes = size_bytes;
    memcpy(key.numbers, view->shape, ndim * sizeof(int64_t));
    memcpy(key.numbers + ndim, view->strides, ndim * sizeof(int64_t));

    size_t index = wp_table_get(&source->arrays, &key, key_bytes);
    if (index != WP_ABSENT) {
        *out = source->tokens[index];
        return WP_OK;
    }
    if (!wp_add(source->array_bytes, size_bytes, &source->array_bytes) ||
        (source->array_bytes > FREE_EXPANSION_BYTES &&
         (source->array_bytes - FREE_EXPANSION_BYTES) / MAX_EXPANSION > source->stored_bytes)) {
        return WP_FAIL(error, WP_UNSUPPORTED,
                       "%s has views that expand past the limit of 4 GiB plus %d times its size.",
                       source->path, MAX_EXPANSION);
    }
    index = source->arrays.count;
    WP_TRY(WP_RESERVE(source->tokens, source->token_capacity, index + 1, error));
    identity *kept = wp_arena_copy(&source->arena, &key, key_bytes);
    *out = kept ? wp_arena_copy(&source->arena, array, sizeof *array) : NULL;
    if (!*out) {
        return WP_OUT_OF_MEMORY(error);
    }
    (*out)->shape = (const int64_t *)(kept + 1);
    (*out)->strides = (*out)->shape + ndim;
    source->tokens[index] = *out;
    return wp_table_add(&source->arrays, kept, key_bytes, index, NULL, error);
}

wp_status wp_strided_source_add(wp_strided_source *source, const wp_view *view, wp_node **out,
                                wp_error *error) {
    uint64_t size_bytes = 0;
    if (!wp_view_size(view, &size_bytes)) {
        return WP_FAIL(error, WP_CORRUPT, "%s is damaged: a tensor has an impossible shape.",
                       source->path);
    }
    if (size_bytes && !fits(view)) {
        return WP_FAIL(error, WP_CORRUPT,
                       "%s is truncated or damaged: a tensor reaches past the end of its data.",
                       source->path);
    }
    wp_strided *array = NULL;
    WP_TRY(intern(source, view, size_bytes, &array, error));
    wp_tensor tensor = {.dtype = view->element.dtype,
                        .ndim = view->ndim,
                        .shape = view->shape,
                        .data = array,
                        .flags = WP_INDIRECT};
    int64_t strides_bytes[WP_MAX_DIMS];
    if (tensor.dtype == WP_OPAQUE) {
        tensor.opaque_type = array->element.opaque_type;
        tensor.opaque_bytes = size_bytes;
    } else if (size_bytes) {
        /* A broadcast tensor has no order worth keeping. */
        tensor.strides_bytes = strides_bytes;
        for (int i = 0; i < view->ndim; i++) {
            uint64_t stride = 0;
            if (!wp_multiply((uint64_t)view->strides[i], view->element.size_bytes, &stride) ||
                stride == 0) {
                tensor.strides_bytes = NULL;
            }
            strides_bytes[i] = (int64_t)stride;
        }
    }
    WP_TRY(wp_node_new_tensor(&tensor, out, error));
    return wp_node_set_tag(*out, view->tag, NULL, error);
}

wp_status wp_record_new(const char *name, wp_node **out, wp_error *error) {
    *out = wp_node_new(WP_DICT);
    wp_node *detail = *out ? wp_node_new_text(name) : NULL;
    return detail ? wp_node_set_tag(*out, "record", detail, error) : WP_OUT_OF_MEMORY(error);
}
