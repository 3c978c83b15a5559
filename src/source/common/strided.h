/* Arrays that lie in a region in any order and either byte order, read as little-endian C order. */
#ifndef WP_SOURCE_COMMON_STRIDED_H
#define WP_SOURCE_COMMON_STRIDED_H

#include "source/input/region.h"

#define WP_MAX_ELEMENT_BYTES (UINT64_C(1) << 20U)

typedef struct wp_element {
    wp_dtype dtype;
    uint32_t size_bytes;
    uint32_t swap_bytes;  /* big-endian data: the size of each number in an element; else 0 */
    char opaque_type[28]; /* WP_OPAQUE only */
} wp_element;

wp_element wp_element_of(wp_dtype dtype, bool big_endian);
/* The name comes from a file, and is cut down to what fits and is ASCII. */
wp_element wp_element_opaque(const char *type, uint32_t size_bytes);

typedef struct wp_strided {
    wp_region region; /* from the first element on */
    wp_element element;
    bool conjugate; /* the values are the conjugates of what is stored */
    bool negate;
    int ndim;
    const int64_t *shape;
    const int64_t *strides; /* in elements; never negative */
    uint64_t size_bytes;
} wp_strided;

/* Starts as {0}. Holds a stretch of one array in C order, so that many small reads of a transposed
 * array do not each cross the whole file. */
typedef struct wp_strided_cache {
    const wp_strided *array;
    uint64_t offset;
    uint8_t *data;
    size_t capacity;
    uint8_t *scratch;
} wp_strided_cache;

/* Every element of the array must lie within its region. */
wp_status wp_strided_read(const wp_strided *array, wp_strided_cache *cache, uint64_t offset,
                          void *target, size_t size, wp_error *error);
void wp_strided_cache_free(wp_strided_cache *cache);

#endif
