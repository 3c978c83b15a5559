/* The calls that torch pickles its tensors as. A tensor that is not a plain strided one becomes a
 * record of the plain tensors that it is made of. */
#include "source/torch/torch.h"

#include "base/error.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#define PREFIX "torch."
#define TENSOR_CLASS "torch.Tensor"

typedef wp_status rebuild_fn(wp_walk *walk, const wp_object *call, wp_node **out);

static wp_status malformed(const wp_walk *walk) {
    return WP_PICKLE_MALFORMED(walk->pickle, "a tensor", walk->error);
}

static wp_value text_value(const char *text) {
    return (wp_value){.kind = WP_VALUE_TEXT, .data = text, .size = strlen(text)};
}

/* From a global such as torch.float32. */
static bool read_dtype(const wp_value *value, bool big_endian, wp_element *element) {
    static const struct {
        const char *name;
        uint32_t size_bytes;
    } opaque[] = {{"float4_e2m1fn_x2", 1}, {"bits8", 1},   {"bits16", 2},    {"bits1x8", 1},
                  {"bits2x4", 1},          {"bits4x2", 1}, {"bcomplex32", 4}};
    if (!wp_value_is(value, WP_VALUE_GLOBAL) || strncmp(value->data, PREFIX, strlen(PREFIX)) != 0) {
        return false;
    }
    const char *name = value->data + strlen(PREFIX);
    for (size_t i = 0; i < WP_COUNT(opaque); i++) {
        if (strcmp(name, opaque[i].name) == 0) {
            *element = wp_element_opaque(name, opaque[i].size_bytes);
            /* The wider two are made of 16-bit numbers. */
            element->swap_bytes = big_endian && element->size_bytes > 1 ? 2 : 0;
            return true;
        }
    }
    *element = wp_element_of(wp_dtype_from_name(name), big_endian);
    return element->dtype != 0;
}

/* Outside torch.save, a storage is pickled as _load_from_bytes(a whole legacy file). */
static wp_status find_storage(wp_walk *walk, const wp_value *value, const wp_torch_storage **out) {
    *out = wp_value_is(value, WP_VALUE_PERSISTENT) ? value->meaning : NULL;
    if (wp_value_is(value, WP_VALUE_OBJECT) &&
        strcmp(wp_value_name(value), "torch.storage._load_from_bytes") == 0) {
        wp_value *file = wp_value_at(value->object->args, 0);
        wp_region region;
        if (!wp_value_region(walk->pickle, file, &region) || file->kind < WP_VALUE_BYTES) {
            return malformed(walk);
        }
        if (!file->meaning) {
            wp_value *root = NULL;
            WP_TRY(wp_torch_parse_legacy(walk->pickle, &region, &root, walk->error));
            file->meaning = root->kind == WP_VALUE_PERSISTENT ? root->meaning : NULL;
        }
        *out = file->meaning;
    }
    return *out ? WP_OK : malformed(walk);
}

static void view_storage(const wp_torch_storage *storage, wp_view *view) {
    *view = (wp_view){.tag = "torch",
                      .region = storage->region,
                      .element = storage->element,
                      .ndim = 1,
                      .shape = {(int64_t)(storage->region.size / storage->element.size_bytes)},
                      .strides = {1}};
}

static wp_status convert_storage(wp_walk *walk, const wp_value *value, wp_node **out) {
    const wp_torch_storage *storage = NULL;
    wp_view view;
    WP_TRY(find_storage(walk, value, &storage));
    view_storage(storage, &view);
    return wp_view_add(walk->source, &view, out, walk->error);
}

/* (storage, offset, shape, strides, ...) */
static wp_status read_view(wp_walk *walk, const wp_value *args, const wp_torch_storage **storage,
                           wp_view *view) {
    WP_TRY(find_storage(walk, wp_value_at(args, 0), storage));
    view_storage(*storage, view);
    if (wp_value_length(wp_value_at(args, 2)) > WP_MAX_DIMS) {
        return WP_FAIL(walk->error, WP_UNSUPPORTED,
                       "%s has a tensor with more than the limit of %d dimensions.",
                       walk->pickle->path, WP_MAX_DIMS);
    }
    int stride_count = 0;
    return wp_value_size(wp_value_at(args, 1), &view->offset) &&
                   wp_value_dims(wp_value_at(args, 2), &view->ndim, view->shape) &&
                   wp_value_dims(wp_value_at(args, 3), &stride_count, view->strides) &&
                   stride_count == view->ndim
               ? WP_OK
               : malformed(walk);
}

static bool has_flag(const wp_value *flags, const char *name) {
    const wp_value *flag = wp_value_get(flags, name);
    return wp_value_is(flag, WP_VALUE_FLAG) && flag->integer;
}

static wp_status add_view(wp_walk *walk, wp_view *view, const wp_value *flags, wp_node **out) {
    WP_TRY(wp_walk_spend(walk, wp_value_pairs(flags)->count, 0));
    view->conjugate = has_flag(flags, "conj");
    view->negate = has_flag(flags, "neg");
    return wp_view_add(walk->source, view, out, walk->error);
}

/* (storage, offset, shape, strides, requires_grad, hooks, flags), the last three being optional. */
static wp_status rebuild_typed(wp_walk *walk, const wp_object *call, wp_node **out) {
    const wp_torch_storage *storage = NULL;
    wp_view view;
    WP_TRY(read_view(walk, call->args, &storage, &view));
    /* Before torch had scalars, no dimensions meant no elements. */
    if (view.ndim == 0 && view.region.size == 0 && wp_value_length(call->args) == 4) {
        view_storage(storage, &view);
    }
    return add_view(walk, &view, wp_value_at(call->args, 6), out);
}

/* The same with a dtype before the flags, for the types that have no storage class. */
static wp_status rebuild_untyped(wp_walk *walk, const wp_object *call, wp_node **out) {
    const wp_torch_storage *storage = NULL;
    wp_view view;
    WP_TRY(read_view(walk, call->args, &storage, &view));
    const wp_value *dtype = wp_value_at(call->args, 6);
    if (!wp_value_is(dtype, WP_VALUE_GLOBAL)) {
        return malformed(walk);
    }
    if (!read_dtype(dtype, storage->big_endian, &view.element)) {
        const char *dot = strrchr(dtype->data, '.');
        wp_view_make_opaque(&view, dot ? dot + 1 : dtype->data);
    }
    return add_view(walk, &view, wp_value_at(call->args, 7), out);
}

/* Parameters, and tensors of devices that have no storage, wrap a tensor. Old files have it first
 * in the state, and not among the arguments. */
static wp_status rebuild_wrapped(wp_walk *walk, const wp_object *call, wp_node **out) {
    wp_value *inner = wp_value_at(wp_value_length(call->args) ? call->args : call->state, 0);
    return inner ? wp_walk_value(walk, inner, out) : WP_OK;
}

/* (function, subclass, its arguments, state). Subclasses such as DTensor have no storage of their
 * own, and keep their tensors in the state. */
static wp_status rebuild_subclass(wp_walk *walk, const wp_object *call, wp_node **out) {
    wp_object inner = {.callable = wp_value_at(call->args, 0), .args = wp_value_at(call->args, 2)};
    if (!inner.callable || !wp_value_is(inner.args, WP_VALUE_TUPLE)) {
        return malformed(walk);
    }
    if (strcmp(wp_value_name(inner.callable), "torch._utils._rebuild_wrapper_subclass") == 0) {
        inner.callable = wp_value_at(call->args, 1);
        inner.state = wp_value_at(call->args, 3);
        return wp_walk_object(walk, wp_value_name(inner.callable), &inner, out);
    }
    return wp_walk_value(walk, &(wp_value){.kind = WP_VALUE_OBJECT, .object = &inner}, out);
}

/* (layout, (indices, values, size, ...)), or for compressed layouts two arrays of indices. */
static wp_status rebuild_sparse(wp_walk *walk, const wp_object *call, wp_node **out) {
    wp_value *layout = wp_value_at(call->args, 0);
    const wp_value *parts = wp_value_at(call->args, 1);
    if (wp_value_is(layout, WP_VALUE_OBJECT)) {
        layout = wp_value_at(layout->object->args, 0);
    }
    size_t compressed = strcmp(wp_value_text(layout), "torch.sparse_coo") != 0;
    const wp_field fields[] = {
        {"layout", layout},
        {"compressed_indices", compressed ? wp_value_at(parts, 0) : NULL},
        {"indices", wp_value_at(parts, compressed)},
        {"values", wp_value_at(parts, compressed + 1)},
        {"size", wp_value_at(parts, compressed + 2)},
    };
    return wp_walk_record(walk, TENSOR_CLASS, fields, WP_COUNT(fields), out);
}

/* (storage, offset, shape, strides, (scheme, scale, zero point, axis), ...). Where a byte packs
 * several elements, the integers are the storage as it is. */
static wp_status rebuild_quantized(wp_walk *walk, const wp_object *call, wp_node **out) {
    const wp_torch_storage *storage = NULL;
    WP_TRY(find_storage(walk, wp_value_at(call->args, 0), &storage));
    if (!storage->quantized) {
        return malformed(walk);
    }
    wp_value function = text_value("torch._utils._rebuild_tensor");
    function.kind = WP_VALUE_GLOBAL;
    wp_object plain = {.callable = &function, .args = call->args};
    wp_value integers = {.kind = WP_VALUE_OBJECT, .object = &plain};
    wp_value dtype = text_value(storage->quantized);
    const wp_value *parameters = wp_value_at(call->args, 4);
    bool packed = strchr(storage->quantized, 'x') != NULL;
    const wp_field fields[] = {
        {"dtype", &dtype},
        {"size", wp_value_at(call->args, 2)},
        {"int_repr", packed ? wp_value_at(call->args, 0) : &integers},
        {"scale", wp_value_at(parameters, 1)},
        {"zero_point", wp_value_at(parameters, 2)},
        {"axis", wp_value_at(parameters, 3)},
    };
    return wp_walk_record(walk, TENSOR_CLASS, fields, WP_COUNT(fields), out);
}

/* (dtype, shape, strides, requires_grad), and no data. */
static wp_status rebuild_meta(wp_walk *walk, const wp_object *call, wp_node **out) {
    wp_value device = text_value("meta");
    const wp_field fields[] = {
        {"device", &device},
        {"dtype", wp_value_at(call->args, 0)},
        {"size", wp_value_at(call->args, 1)},
    };
    return wp_walk_record(walk, TENSOR_CLASS, fields, WP_COUNT(fields), out);
}

static wp_status rebuild_nested(wp_walk *walk, const wp_object *call, wp_node **out) {
    const wp_field fields[] = {
        {"values", wp_value_at(call->args, 0)},
        {"sizes", wp_value_at(call->args, 1)},
        {"strides", wp_value_at(call->args, 2)},
        {"offsets", wp_value_at(call->args, 3)},
    };
    return wp_walk_record(walk, TENSOR_CLASS, fields, WP_COUNT(fields), out);
}

static wp_status rebuild_size(wp_walk *walk, const wp_object *call, wp_node **out) {
    int64_t dims[WP_MAX_DIMS];
    int ndim = 0;
    if (!wp_value_dims(wp_value_at(call->args, 0), &ndim, dims)) {
        return WP_OK;
    }
    WP_TRY(wp_walk_spend(walk, (uint64_t)ndim, 0));
    WP_TRY(wp_walk_tagged(walk, wp_node_new(WP_TUPLE), "torch.Size", out));
    for (int i = 0; i < ndim; i++) {
        WP_TRY(wp_node_append(*out, wp_node_new_integer(dims[i]), walk->error));
    }
    return WP_OK;
}

/* (type) or (type, index) */
static wp_status rebuild_device(wp_walk *walk, const wp_object *call, wp_node **out) {
    const char *type = wp_value_text(wp_value_at(call->args, 0));
    char text[64];
    uint64_t index = 0;
    if (wp_value_size(wp_value_at(call->args, 1), &index)) {
        (void)snprintf(text, sizeof text, "%.32s:%" PRIu64, type, index);
        type = text;
    }
    return *type ? wp_walk_tagged(walk, wp_node_new_text(type), "torch.device", out) : WP_OK;
}

static wp_status convert_dtype(wp_walk *walk, const wp_value *value, wp_node **out) {
    static const char *const quantized[] = {"qint8", "quint8", "qint32", "quint4x2", "quint2x4"};
    const char *name = value->data + strlen(PREFIX);
    wp_element element;
    bool known = read_dtype(value, false, &element);
    for (size_t i = 0; i < WP_COUNT(quantized); i++) {
        known = known || strcmp(name, quantized[i]) == 0;
    }
    return known ? wp_walk_tagged(walk, wp_node_new_text(name), "torch.dtype", out) : WP_OK;
}

wp_status wp_convert_torch(wp_walk *walk, wp_value *value, wp_node **out) {
    static const struct {
        const char *name;
        rebuild_fn *rebuild;
    } rebuilders[] = {
        {"_utils._rebuild_tensor_v2", rebuild_typed},
        {"_utils._rebuild_tensor_v3", rebuild_untyped},
        {"_utils._rebuild_tensor", rebuild_typed},
        {"_utils._rebuild_parameter", rebuild_wrapped},
        {"_utils._rebuild_parameter_with_state", rebuild_wrapped},
        {"_utils._rebuild_device_tensor_from_cpu_tensor", rebuild_wrapped},
        {"_utils._rebuild_device_tensor_from_numpy", rebuild_wrapped},
        {"_utils._rebuild_xla_tensor", rebuild_wrapped},
        {"nn.parameter.Parameter", rebuild_wrapped},
        {"autograd.variable.Variable", rebuild_wrapped},
        {"_tensor._rebuild_from_type_v2", rebuild_subclass},
        {"_tensor._rebuild_from_type", rebuild_subclass},
        {"tensor._rebuild_from_type", rebuild_subclass},
        {"_utils._rebuild_sparse_tensor", rebuild_sparse},
        {"_utils._rebuild_sparse_csr_tensor", rebuild_sparse},
        {"_utils._rebuild_qtensor", rebuild_quantized},
        {"_utils._rebuild_meta_tensor_no_storage", rebuild_meta},
        {"_utils._rebuild_nested_tensor", rebuild_nested},
        {"Size", rebuild_size},
        {"device", rebuild_device},
    };
    if (value->kind == WP_VALUE_PERSISTENT) {
        return value->meaning ? convert_storage(walk, value, out) : WP_OK;
    }
    const char *name = wp_value_name(value);
    if (strncmp(name, PREFIX, strlen(PREFIX)) != 0) {
        return WP_OK;
    }
    if (value->kind == WP_VALUE_GLOBAL) {
        return convert_dtype(walk, value, out);
    }
    name += strlen(PREFIX);
    for (size_t i = 0; i < WP_COUNT(rebuilders); i++) {
        if (strcmp(name, rebuilders[i].name) == 0) {
            return rebuilders[i].rebuild(walk, value->object, out);
        }
    }
    return strcmp(name, "storage._load_from_bytes") == 0 ? convert_storage(walk, value, out)
                                                         : WP_OK;
}
