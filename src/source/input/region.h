/* A range of bytes, wherever it lies. Formats nest (an MXNet array in a Latin-1 string in a pickle
 * in a zip), and regions let each parser ignore what is around it. */
#ifndef WP_SOURCE_INPUT_REGION_H
#define WP_SOURCE_INPUT_REGION_H

#include "base/buffer.h"
#include "waypost.h"

typedef struct wp_region wp_region;

/* `offset` counts from the start of the input. The range is valid and not empty. */
typedef wp_status wp_input_fn(const wp_region *region, uint64_t offset, void *target, size_t size,
                              wp_error *error);

/* All is borrowed. */
struct wp_region {
    const char *path; /* for messages */
    wp_input_fn *read;
    void *input;
    size_t member; /* of an input that has several */
    uint64_t offset;
    uint64_t size;
};

wp_region wp_region_of_memory(const char *path, const void *data, uint64_t size);
/* The caller has checked the range. */
wp_region wp_region_part(const wp_region *region, uint64_t offset, uint64_t size);

/* Both give WP_CORRUPT, and say "truncated", for a range that goes past the end. */
wp_status wp_region_check(const wp_region *region, uint64_t offset, uint64_t size, wp_error *error);
wp_status wp_region_read(const wp_region *region, uint64_t offset, void *target, size_t size,
                         wp_error *error);

/* The same into a buffer, whose content it replaces. The caller frees that whatever the result. */
wp_status wp_region_load(const wp_region *region, uint64_t offset, size_t size, wp_buffer *out,
                         wp_error *error);

/* Reverses the bytes of each number. A width of 0 does nothing. */
void wp_swap_bytes(void *data, size_t size, size_t width);

#endif
