/* The geometry of reading: which bytes of a stored piece go where in a target. */
#ifndef WP_CHECKPOINT_READ_REQUEST_H
#define WP_CHECKPOINT_READ_REQUEST_H

#include "format/tensor.h"

/* Part of a tensor, requested in host memory: a range of its bytes or, if `shape` is set, a box. */
typedef struct wp_read_request {
    const wp_entry *entry;
    char *target;
    uint64_t offset;
    uint64_t size_bytes;
    const int64_t *start; /* NULL for the origin */
    const int64_t *shape;
    const int64_t *strides; /* NULL for C order */
} wp_read_request;

/* The bytes of `piece` that hold what is requested, from the first to the last. False if none do.
 */
bool wp_read_request_range(const wp_read_request *request, const wp_tensor *piece, uint64_t *begin,
                           uint64_t *end);

/* Copies what is requested out of `size` bytes that lie at `offset` in `piece`. */
void wp_read_request_fill(const wp_read_request *request, const wp_tensor *piece, uint64_t offset,
                          const char *bytes, uint64_t size);

/* Of a request that has a shape. */
void wp_read_request_box(const wp_read_request *request, wp_box *box);

#endif
