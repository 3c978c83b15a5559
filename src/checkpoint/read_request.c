#include "checkpoint/read_request.h"

#include "base/checked.h"
#include "base/kernels.h"

void wp_read_request_box(const wp_read_request *request, wp_box *box) {
    box->ndim = request->entry->ndim;
    for (int d = 0; d < box->ndim; d++) {
        box->start[d] = request->start ? request->start[d] : 0;
        box->shape[d] = request->shape[d];
    }
}

bool wp_read_request_range(const wp_read_request *request, const wp_tensor *piece, uint64_t *begin,
                           uint64_t *end) {
    if (!request->shape) {
        *begin = request->offset;
        *end = request->offset + request->size_bytes;
        return request->size_bytes > 0;
    }
    size_t item_bytes = wp_dtype_bytes(piece->dtype);
    int64_t strides[WP_MAX_DIMS];
    wp_box requested;
    wp_box held;
    wp_box both;
    wp_read_request_box(request, &requested);
    wp_box_of(piece, &held);
    if (!wp_box_intersect(&requested, &held, &both)) {
        return false;
    }
    wp_strides_dense(held.ndim, held.shape, NULL, item_bytes, strides);
    *begin = (uint64_t)wp_box_offset(&held, &both, strides);
    *end = *begin + item_bytes;
    for (int d = 0; d < both.ndim; d++) {
        *end += (uint64_t)((both.shape[d] - 1) * strides[d]);
    }
    return true;
}

void wp_read_request_fill(const wp_read_request *request, const wp_tensor *piece, uint64_t offset,
                          const char *bytes, uint64_t size) {
    if (!request->shape) {
        uint64_t begin = wp_max(offset, request->offset);
        uint64_t end = wp_min(offset + size, request->offset + request->size_bytes);
        wp_copy_bulk(request->target + (begin - request->offset), bytes + (begin - offset),
                     end - begin);
        return;
    }
    size_t item_bytes = wp_dtype_bytes(piece->dtype);
    int64_t from_strides[WP_MAX_DIMS];
    int64_t packed[WP_MAX_DIMS];
    const int64_t *to_strides = request->strides ? request->strides : packed;
    wp_box requested;
    wp_box held;
    wp_read_request_box(request, &requested);
    wp_box_of(piece, &held);
    wp_strides_dense(held.ndim, held.shape, NULL, item_bytes, from_strides);
    wp_strides_dense(requested.ndim, requested.shape, NULL, item_bytes, packed);
    for (uint64_t done = 0; done < size;) {
        wp_box part;
        wp_box both;
        uint64_t taken =
            wp_box_part(&held, (offset + done) / item_bytes, (size - done) / item_bytes, &part);
        if (wp_box_intersect(&requested, &part, &both)) {
            wp_box_copy(&both, item_bytes,
                        request->target + wp_box_offset(&requested, &both, to_strides), to_strides,
                        bytes + done + wp_box_offset(&part, &both, from_strides), from_strides);
        }
        done += taken * item_bytes;
    }
}
