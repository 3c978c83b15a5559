/* NumPy's arrays and scalars inside a pickle. Arrays of objects or of records stay inert. */
#include "source/pickle/tree.h"

#include "base/error.h"
#include "base/utf8.h"
#include "source/numpy/numpy.h"

#include <stdio.h>
#include <string.h>

/* NumPy 2 renamed numpy.core to numpy._core. */
static bool is_core(const char *name, const char *function) {
    if (strncmp(name, "numpy.", strlen("numpy.")) != 0) {
        return false;
    }
    name += strlen("numpy.");
    name += *name == '_';
    return strncmp(name, "core.", strlen("core.")) == 0 &&
           strcmp(name + strlen("core."), function) == 0;
}

/* dtype("f4", ...) with the state (version, byte order, subarray, field names, ...). The types of
 * ml_dtypes give their class in place of the code. */
static bool read_dtype(const wp_value *value, wp_element *element) {
    if (!wp_value_is(value, WP_VALUE_OBJECT) || strcmp(wp_value_name(value), "numpy.dtype") != 0) {
        return false;
    }
    const wp_value *code = wp_value_at(value->object->args, 0);
    const wp_value *state = value->object->state;
    const char *order = wp_value_text(wp_value_at(state, 1));
    const char *type = wp_value_name(code);
    if (strncmp(type, "ml_dtypes.", strlen("ml_dtypes.")) == 0) {
        wp_dtype dtype = wp_dtype_from_name(strrchr(type, '.') + 1);
        *element = wp_element_of(dtype, *order == '>');
        return dtype != 0;
    }
    if (!wp_value_is(wp_value_at(state, 2), WP_VALUE_NONE) ||
        !wp_value_is(wp_value_at(state, 3), WP_VALUE_NONE)) {
        return false;
    }
    char descr[WP_PICKLE_SHORT_BYTES + 2];
    (void)snprintf(descr, sizeof descr, "%.1s%s", order, wp_value_text(code));
    /* A date's unit is deeper in the state, and its numbers mean nothing without it. */
    return !strpbrk(descr, "Mm") && wp_npy_dtype_parse(descr, element);
}

static bool read_bytes(const wp_walk *walk, const wp_value *value, wp_region *region) {
    return (wp_value_is(value, WP_VALUE_BYTES) || wp_value_is(value, WP_VALUE_OLD_STRING)) &&
           wp_value_region(walk->pickle, value, region);
}

static wp_status add_array(wp_walk *walk, wp_view *view, const wp_value *data, wp_node **out) {
    uint64_t size_bytes = 0;
    if (!read_bytes(walk, data, &view->region) || !wp_view_size(view, &size_bytes) ||
        size_bytes != view->region.size) {
        return WP_PICKLE_MALFORMED(walk->pickle, "a NumPy array", walk->error);
    }
    return wp_view_add(walk->source, view, out, walk->error);
}

/* The state is (version, shape, dtype, is_fortran, bytes). */
static wp_status convert_array(wp_walk *walk, const wp_value *state, wp_node **out) {
    wp_view view = {.tag = "numpy", .owner = state};
    if (wp_value_length(state) < 5 || !read_dtype(wp_value_at(state, 2), &view.element)) {
        return WP_OK;
    }
    const wp_value *fortran = wp_value_at(state, 3);
    if (!wp_value_dims(wp_value_at(state, 1), &view.ndim, view.shape) ||
        (fortran->kind != WP_VALUE_FLAG && fortran->kind != WP_VALUE_INTEGER)) {
        return WP_PICKLE_MALFORMED(walk->pickle, "a NumPy array", walk->error);
    }
    wp_view_pack(&view, fortran->integer != 0);
    return add_array(walk, &view, wp_value_at(state, 4), out);
}

/* Order "K" gives the shape as it lies in memory, and the transposition that undoes that. */
static bool transpose(wp_view *view, const wp_value *axes) {
    const wp_view stored = *view;
    int64_t order[WP_MAX_DIMS];
    int count = 0;
    uint64_t seen = 0;
    if (!wp_value_dims(axes, &count, order) || count != view->ndim) {
        return false;
    }
    for (int i = 0; i < count; i++) {
        if (order[i] >= count || seen >> order[i] & 1U) {
            return false;
        }
        seen |= UINT64_C(1) << order[i];
        view->shape[i] = stored.shape[order[i]];
        view->strides[i] = stored.strides[order[i]];
    }
    return true;
}

/* _frombuffer(bytes, dtype, shape, order, axes), for protocol 5. */
static wp_status convert_buffer(wp_walk *walk, const wp_value *args, wp_node **out) {
    wp_view view = {.tag = "numpy", .owner = args};
    if (!read_dtype(wp_value_at(args, 1), &view.element)) {
        return WP_OK;
    }
    const char *order = wp_value_text(wp_value_at(args, 3));
    bool valid = wp_value_dims(wp_value_at(args, 2), &view.ndim, view.shape);
    wp_view_pack(&view, *order == 'F');
    if (!valid || (*order == 'K' && !transpose(&view, wp_value_at(args, 4)))) {
        return WP_PICKLE_MALFORMED(walk->pickle, "a NumPy array", walk->error);
    }
    return add_array(walk, &view, wp_value_at(args, 0), out);
}

static wp_status convert_text(wp_walk *walk, const wp_element *element, const wp_region *region,
                              wp_node **out) {
    WP_TRY(wp_walk_spend(walk, 0, region->size));
    wp_status status = WP_OK;
    wp_byte_cursor cursor = {*region, .error = walk->error};
    wp_buffer text = {0};
    while (cursor.position < region->size) {
        uint32_t point = 0;
        WP_CHECK(wp_cursor_read(&cursor, &point, sizeof point));
        if (!wp_code_point_write(&text, element->swap_bytes ? __builtin_bswap32(point) : point)) {
            WP_CHECK(WP_PICKLE_MALFORMED(walk->pickle, "a NumPy string", walk->error));
        }
    }
    *out = text.failed ? NULL : wp_node_new_data(WP_TEXT, text.data, text.size);
    status = *out ? WP_OK : WP_OUT_OF_MEMORY(walk->error);
done:
    wp_buffer_free(&text);
    return status;
}

/* scalar(dtype, bytes) */
static wp_status convert_scalar(wp_walk *walk, const wp_value *args, wp_node **out) {
    wp_element element;
    wp_region region;
    if (!read_dtype(wp_value_at(args, 0), &element) ||
        !read_bytes(walk, wp_value_at(args, 1), &region)) {
        return WP_OK;
    }
    if (element.dtype == WP_OPAQUE) {
        return element.opaque_type[0] == 'U' ? convert_text(walk, &element, &region, out) : WP_OK;
    }
    uint8_t data[16];
    if (region.size != element.size_bytes) {
        return WP_PICKLE_MALFORMED(walk->pickle, "a NumPy scalar", walk->error);
    }
    WP_TRY(wp_region_read(&region, 0, data, region.size, walk->error));
    wp_swap_bytes(data, element.size_bytes, element.swap_bytes);
    *out = wp_node_new_data(WP_BYTES, data, region.size);
    wp_node *detail = wp_node_new_text(wp_dtype_name(element.dtype));
    return detail ? wp_node_set_tag(*out, "numpy.scalar", detail, walk->error)
                  : WP_OUT_OF_MEMORY(walk->error);
}

wp_status wp_convert_numpy(wp_walk *walk, wp_value *value, wp_node **out) {
    if (value->kind != WP_VALUE_OBJECT) {
        return WP_OK;
    }
    const wp_object *object = value->object;
    const char *name = wp_value_name(value);
    if (is_core(name, "multiarray._reconstruct")) {
        return convert_array(walk, object->state, out);
    }
    if (is_core(name, "numeric._frombuffer")) {
        return convert_buffer(walk, object->args, out);
    }
    if (is_core(name, "multiarray.scalar")) {
        return convert_scalar(walk, object->args, out);
    }
    if (strcmp(name, "jax._src.array._reconstruct_array") == 0) {
        return convert_array(walk, wp_value_at(object->args, 2), out);
    }
    return WP_OK;
}
