#include "format/tensor.h"

#include "base/checked.h"
#include "base/error.h"
#include "base/kernels.h"

#include <inttypes.h>
#include <stdio.h>

/* An empty array's other dimensions must not overflow either, since strides come from them. */
bool wp_shape_bytes(int ndim, const int64_t *shape, uint64_t item_bytes, uint64_t *size_bytes) {
    bool empty = false;
    for (int i = 0; i < ndim; i++) {
        empty = empty || shape[i] == 0;
        if (shape[i] < 0 || !wp_multiply(item_bytes, wp_max((uint64_t)shape[i], 1), &item_bytes)) {
            return false;
        }
    }
    *size_bytes = empty ? 0 : item_bytes;
    return true;
}

bool wp_axes_are_valid(const uint8_t *axes, int count) {
    if (!axes || count < 1 || count > WP_MAX_DIMS) {
        return false;
    }
    bool seen[WP_MAX_DIMS] = {0};
    for (int i = 0; i < count; i++) {
        if (axes[i] >= count || seen[axes[i]]) {
            return false;
        }
        seen[axes[i]] = true;
    }
    return true;
}

static wp_status check_shard(const wp_tensor *tensor, wp_error *error) {
    if (tensor->dtype == WP_OPAQUE || (tensor->ndim && (!tensor->full_shape || !tensor->start))) {
        return WP_FAIL(error, WP_INVALID, "A shard needs a known dtype, full_shape and start.");
    }
    bool fits = wp_shape_bytes(tensor->ndim, tensor->full_shape, wp_dtype_bytes(tensor->dtype),
                               &(uint64_t){0});
    for (int d = 0; fits && d < tensor->ndim; d++) {
        fits = wp_within(tensor->start[d], tensor->shape[d], tensor->full_shape[d]);
    }
    return fits ? WP_OK : WP_FAIL(error, WP_INVALID, "The shard lies outside its full shape.");
}

wp_status wp_tensor_check(const wp_tensor *tensor, wp_error *error) {
    char text[128];
    if (!tensor || !wp_dtype_bytes(tensor->dtype)) {
        return WP_FAIL(error, WP_INVALID, "The tensor has no valid dtype.");
    }
    if (tensor->ndim < 0 || tensor->ndim > WP_MAX_DIMS || (tensor->ndim && !tensor->shape)) {
        return WP_FAIL(error, WP_INVALID, "A tensor needs a shape of 0 to %d dimensions, not %d.",
                       WP_MAX_DIMS, tensor->ndim);
    }
    if (!wp_shape_bytes(tensor->ndim, tensor->shape, wp_dtype_bytes(tensor->dtype),
                        &(uint64_t){0})) {
        return WP_FAIL(error, WP_INVALID, "The shape %s is negative or too large.",
                       wp_shape_format(tensor->ndim, tensor->shape, text));
    }
    if (tensor->dtype == WP_OPAQUE &&
        (!tensor->opaque_type || !*tensor->opaque_type || wp_dtype_from_name(tensor->opaque_type) ||
         tensor->opaque_bytes > INT64_MAX)) {
        return WP_FAIL(error, WP_INVALID, "An opaque tensor needs a type name of its own.");
    }
    if ((unsigned)tensor->placement > WP_OWN) {
        return WP_FAIL(error, WP_INVALID, "The tensor has no valid placement.");
    }
    if (!tensor->data && !(tensor->flags & WP_INDIRECT) && wp_tensor_bytes(tensor)) {
        return WP_FAIL(error, WP_INVALID, "The tensor's data is NULL.");
    }
    return tensor->placement == WP_SHARDED ? check_shard(tensor, error) : WP_OK;
}

uint64_t wp_tensor_bytes(const wp_tensor *tensor) {
    if (tensor->dtype == WP_OPAQUE) {
        return tensor->opaque_bytes;
    }
    uint64_t size = wp_dtype_bytes(tensor->dtype);
    for (int d = 0; d < tensor->ndim; d++) {
        size *= (uint64_t)tensor->shape[d];
    }
    return size;
}

const char *wp_tensor_type(const wp_tensor *tensor) {
    return tensor->dtype == WP_OPAQUE ? tensor->opaque_type : wp_dtype_name(tensor->dtype);
}

const int64_t *wp_tensor_whole_shape(const wp_tensor *tensor) {
    return tensor->placement == WP_SHARDED ? tensor->full_shape : tensor->shape;
}

bool wp_tensor_is_contiguous(const wp_tensor *tensor) {
    if (!tensor->strides_bytes || tensor->dtype == WP_OPAQUE) {
        return true;
    }
    int64_t expected = (int64_t)wp_dtype_bytes(tensor->dtype);
    for (int d = tensor->ndim - 1; d >= 0; d--) {
        if (tensor->shape[d] != 1 && tensor->strides_bytes[d] != expected) {
            return false;
        }
        expected *= tensor->shape[d];
    }
    return true;
}

/* A dimension of 1 shares its stride with the next slower one, so on a tie it comes second. That
 * tells a channels-last 1x1 kernel from a plain one. */
static bool is_slower(const wp_tensor *tensor, int a, int b) {
    const int64_t *strides = tensor->strides_bytes;
    return strides[a] != strides[b] ? strides[a] > strides[b]
                                    : tensor->shape[a] != 1 && tensor->shape[b] == 1;
}

bool wp_tensor_order(const wp_tensor *tensor, uint8_t order[WP_MAX_DIMS]) {
    bool permuted = false;
    if (!tensor->strides_bytes || tensor->dtype == WP_OPAQUE) {
        return false;
    }
    for (int d = 0; d < tensor->ndim; d++) {
        if (tensor->strides_bytes[d] <= 0 || tensor->shape[d] == 0) {
            return false;
        }
        int at = d;
        for (; at > 0 && is_slower(tensor, d, order[at - 1]); at--) {
            order[at] = order[at - 1];
            permuted = true;
        }
        order[at] = (uint8_t)d;
    }
    return permuted;
}

void wp_strides_dense(int ndim, const int64_t *shape, const uint8_t *order, size_t item_bytes,
                      int64_t *strides_bytes) {
    uint64_t stride = item_bytes;
    for (int left = ndim; left > 0; left--) {
        int d = order ? order[left - 1] : left - 1;
        strides_bytes[d] = (int64_t)stride;
        stride *= wp_max(shape[d], 1);
    }
}

bool wp_shape_equal(int ndim, const int64_t *a, const int64_t *b) {
    return ndim == 0 || memcmp(a, b, (size_t)ndim * sizeof *a) == 0;
}

const char *wp_shape_format(int ndim, const int64_t *shape, char text[128]) {
    int used = snprintf(text, 128, "[");
    int d = 0;
    for (; d < ndim && used < 96; d++) {
        used += snprintf(text + used, 128 - (size_t)used, "%s%" PRId64, d ? ", " : "", shape[d]);
    }
    (void)snprintf(text + used, 128 - (size_t)used, "%s]", d < ndim ? ", ..." : "");
    return text;
}

void wp_box_of(const wp_tensor *tensor, wp_box *box) {
    if (tensor->dtype == WP_OPAQUE) {
        box->ndim = 1;
        box->start[0] = 0;
        box->shape[0] = (int64_t)tensor->opaque_bytes;
        return;
    }
    box->ndim = tensor->ndim;
    for (int d = 0; d < tensor->ndim; d++) {
        box->start[d] = tensor->placement == WP_SHARDED ? tensor->start[d] : 0;
        box->shape[d] = tensor->shape[d];
    }
}

uint64_t wp_box_elements(const wp_box *box) {
    uint64_t count = 1;
    for (int d = 0; d < box->ndim; d++) {
        count *= (uint64_t)box->shape[d];
    }
    return count;
}

uint64_t wp_box_part(const wp_box *box, uint64_t first, uint64_t count, wp_box *part) {
    uint64_t taken = 1;
    bool whole_so_far = true;
    part->ndim = box->ndim;
    for (int d = box->ndim; d-- > 0;) {
        uint64_t size = (uint64_t)box->shape[d];
        uint64_t index = first % size;
        uint64_t length = whole_so_far ? wp_min(size - index, count / taken) : 1;
        part->start[d] = box->start[d] + (int64_t)index;
        part->shape[d] = (int64_t)length;
        whole_so_far = whole_so_far && length == size;
        taken *= length;
        first /= size;
    }
    return taken;
}

bool wp_box_intersect(const wp_box *a, const wp_box *b, wp_box *both) {
    both->ndim = a->ndim;
    for (int d = 0; d < a->ndim; d++) {
        int64_t end = (int64_t)wp_min(a->start[d] + a->shape[d], b->start[d] + b->shape[d]);
        both->start[d] = (int64_t)wp_max(a->start[d], b->start[d]);
        both->shape[d] = end - both->start[d];
        if (both->shape[d] <= 0) {
            return false;
        }
    }
    return true;
}

int64_t wp_box_offset(const wp_box *outer, const wp_box *inner, const int64_t *strides) {
    int64_t offset = 0;
    for (int d = 0; d < outer->ndim; d++) {
        offset += (inner->start[d] - outer->start[d]) * strides[d];
    }
    return offset;
}

typedef struct axis {
    int64_t count;
    int64_t target_stride;
    int64_t source_stride;
} axis;

/* Inlined for each small size, so that an element moves as one load and one store. */
static inline __attribute__((always_inline)) void copy_row(const axis *row, size_t size,
                                                           char *target, const char *source) {
    for (int64_t i = 0; i < row->count; i++) {
        memcpy(target + i * row->target_stride, source + i * row->source_stride, size);
    }
}

static void copy_axes(const axis *axes, int count, size_t size, char *target, const char *source) {
    if (count == 0) {
        wp_copy_bulk(target, source, size);
    } else if (count == 1 && size == 1) {
        copy_row(axes, 1, target, source);
    } else if (count == 1 && size == 2) {
        copy_row(axes, 2, target, source);
    } else if (count == 1 && size == 4) {
        copy_row(axes, 4, target, source);
    } else if (count == 1 && size == 8) {
        copy_row(axes, 8, target, source);
    } else {
        for (int64_t i = 0; i < axes->count; i++) {
            copy_axes(axes + 1, count - 1, size, target + i * axes->target_stride,
                      source + i * axes->source_stride);
        }
    }
}

void wp_box_copy(const wp_box *box, size_t item_bytes, char *target, const int64_t *target_strides,
                 const char *source, const int64_t *source_strides) {
    axis axes[WP_MAX_DIMS];
    int count = 0;
    for (int d = 0; d < box->ndim; d++) {
        if (box->shape[d] != 1) {
            axes[count++] = (axis){box->shape[d], target_strides[d], source_strides[d]};
        }
    }
    int64_t run = (int64_t)item_bytes;
    while (count && axes[count - 1].target_stride == run && axes[count - 1].source_stride == run) {
        run *= axes[--count].count;
    }
    copy_axes(axes, count, (size_t)run, target, source);
}

void wp_tensor_gather(const wp_tensor *tensor, uint64_t offset, uint64_t size, void *target) {
    if (size == 0) {
        return;
    }
    if (wp_tensor_is_contiguous(tensor)) {
        wp_copy_bulk(target, (const char *)tensor->data + offset, size);
        return;
    }
    size_t item_bytes = wp_dtype_bytes(tensor->dtype);
    int64_t packed[WP_MAX_DIMS];
    wp_box whole;
    wp_box part;
    wp_box_of(tensor, &whole);
    wp_strides_dense(whole.ndim, whole.shape, NULL, item_bytes, packed);
    for (uint64_t done = 0; done < size;) {
        uint64_t taken =
            wp_box_part(&whole, (offset + done) / item_bytes, (size - done) / item_bytes, &part);
        const char *source =
            (const char *)tensor->data + wp_box_offset(&whole, &part, tensor->strides_bytes);
        wp_box_copy(&part, item_bytes, (char *)target + done, packed, source,
                    tensor->strides_bytes);
        done += taken * item_bytes;
    }
}
