#include "source/common/view.h"

#include "base/checked.h"
#include "base/error.h"

#include <string.h>

/* Strides of 0 and overlapping views let a few stored bytes stand for any number of elements. */
#define FREE_EXPANSION_BYTES (4 * WP_GIB)
#define MAX_EXPANSION 64

/* Every byte counts, as the key of a hash table. The shape and the strides follow. */
typedef struct identity {
    const void *owner;
    wp_strided array;
} identity;

typedef struct array_token {
    wp_token base;
    wp_strided array;
    wp_strided_cache *cache;
} array_token;

static wp_status read_array(const wp_region *region, uint64_t offset, void *target, size_t size,
                            wp_error *error) {
    const array_token *token = region->input;
    return wp_strided_read(&token->array, token->cache, offset, target, size, error);
}

bool wp_view_size(const wp_view *view, uint64_t *size_bytes) {
    return wp_shape_bytes(view->ndim, view->shape, view->element.size_bytes, size_bytes);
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
static wp_status intern(wp_foreign *source, const wp_view *view, uint64_t size_bytes,
                        wp_token **out, wp_error *error) {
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

    size_t index = wp_table_get(&source->views, &key, key_bytes);
    if (index != WP_ABSENT) {
        *out = source->tokens[index];
        return WP_OK;
    }
    if (!wp_add(source->view_bytes, size_bytes, &source->view_bytes) ||
        (source->view_bytes > FREE_EXPANSION_BYTES &&
         (source->view_bytes - FREE_EXPANSION_BYTES) / MAX_EXPANSION > source->stored_bytes)) {
        return WP_FAIL(error, WP_UNSUPPORTED,
                       "%s has views that expand past the limit of 4 GiB plus %d times its size.",
                       source->file.path, MAX_EXPANSION);
    }
    index = source->views.count;
    WP_TRY(WP_RESERVE(source->tokens, source->token_capacity, index + 1, error));
    identity *kept = wp_arena_copy(&source->arena, &key, key_bytes);
    array_token *token = kept ? wp_arena_allocate(&source->arena, 1, sizeof *token) : NULL;
    WP_TRY(token ? WP_OK : WP_OUT_OF_MEMORY(error));
    array->shape = (const int64_t *)(kept + 1);
    array->strides = array->shape + ndim;
    *token = (array_token){{.bytes = {source->file.path, read_array, token, .size = size_bytes}},
                           *array,
                           &source->cache};
    *out = &token->base;
    source->tokens[index] = *out;
    return wp_table_add(&source->views, kept, key_bytes, index, NULL, error);
}

wp_status wp_view_add(wp_foreign *source, const wp_view *view, wp_node **out, wp_error *error) {
    uint64_t size_bytes = 0;
    if (!wp_view_size(view, &size_bytes)) {
        return WP_FAIL(error, WP_CORRUPT, "%s is damaged: a tensor has an impossible shape.",
                       source->file.path);
    }
    if (size_bytes && !fits(view)) {
        return WP_FAIL(error, WP_CORRUPT,
                       "%s is truncated or damaged: a tensor reaches past the end of its data.",
                       source->file.path);
    }
    wp_token *token = NULL;
    WP_TRY(intern(source, view, size_bytes, &token, error));
    wp_tensor tensor = {.dtype = view->element.dtype,
                        .ndim = view->ndim,
                        .shape = view->shape,
                        .data = token,
                        .flags = WP_INDIRECT};
    int64_t strides_bytes[WP_MAX_DIMS];
    if (tensor.dtype == WP_OPAQUE) {
        tensor.opaque_type = view->element.opaque_type;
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
