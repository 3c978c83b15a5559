/* Shapes, strides and boxes. */
#ifndef WP_FORMAT_TENSOR_H
#define WP_FORMAT_TENSOR_H

#include "base/buffer.h"
#include "base/kernels.h"
#include "waypost.h"

/* Refuses a view that is malformed, or whose size does not fit 63 bits. */
wp_status wp_tensor_check(const wp_tensor *tensor, wp_error *error);

/* False if a dimension is negative or the others are too large to address together. */
bool wp_shape_bytes(int ndim, const int64_t *shape, uint64_t item_bytes, uint64_t *size_bytes);
/* Whether each axis is listed once. */
bool wp_axes_are_valid(const uint8_t *axes, int count);

/* The rest take a checked tensor. */
uint64_t wp_tensor_bytes(const wp_tensor *tensor);
const char *wp_tensor_type(const wp_tensor *tensor);
/* `full_shape` for a shard, else `shape`. */
const int64_t *wp_tensor_whole_shape(const wp_tensor *tensor);
bool wp_tensor_is_contiguous(const wp_tensor *tensor);
/* Finds the dimensions from slowest to fastest in memory. False if that is C order. */
bool wp_tensor_order(const wp_tensor *tensor, uint8_t order[WP_MAX_DIMS]);
/* Strides with the given order, or C order if that is NULL. */
void wp_strides_dense(int ndim, const int64_t *shape, const uint8_t *order, size_t item_bytes,
                      int64_t *strides_bytes);

bool wp_shape_equal(int ndim, const int64_t *a, const int64_t *b);
/* "[3, 4]", cut short if need be. */
const char *wp_shape_format(int ndim, const int64_t *shape, char text[128]);

/* A block of elements within a tensor. */
typedef struct wp_box {
    int ndim;
    int64_t start[WP_MAX_DIMS];
    int64_t shape[WP_MAX_DIMS];
} wp_box;

/* The box that a view covers in its whole tensor. WP_OPAQUE counts as one dimension of bytes. */
void wp_box_of(const wp_tensor *tensor, wp_box *box);
uint64_t wp_box_elements(const wp_box *box);

/* Walks a range of a box's elements in C order as a few smaller boxes: sets `part` to the largest
 * that begins at element `first` and has at most `count` elements, and returns how many it has. */
uint64_t wp_box_part(const wp_box *box, uint64_t first, uint64_t count, wp_box *part);

/* False if they share no element. */
bool wp_box_intersect(const wp_box *a, const wp_box *b, wp_box *both);

/* Where `inner` begins, in memory that holds `outer` with the given strides. */
int64_t wp_box_offset(const wp_box *outer, const wp_box *inner, const int64_t *strides);

/* Copies a box's elements between two strided layouts. */
void wp_box_copy(const wp_box *box, size_t item_bytes, char *target, const int64_t *target_strides,
                 const char *source, const int64_t *source_strides);

/* Copies whole elements from a range of the C-order bytes of a tensor in host memory. */
void wp_tensor_gather(const wp_tensor *tensor, uint64_t offset, uint64_t size, void *target);

/* The worst that some values hold. As bits, each includes the one before. */
enum { WP_FINITE = 0U, WP_HAS_INFINITY = 1U, WP_HAS_NAN = 3U };

/* Hashes whole elements as wp_hash_bytes does, and says what they hold. */
wp_hash wp_hash_values(wp_dtype dtype, const void *data, size_t size, unsigned *holds);

#endif
