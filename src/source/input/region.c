#include "source/input/region.h"

#include "base/checked.h"
#include "base/error.h"

#include <inttypes.h>
#include <string.h>

static wp_status read_memory(const wp_region *region, uint64_t offset, void *target, size_t size,
                             wp_error *error) {
    (void)error;
    memcpy(target, (const char *)region->input + offset, size);
    return WP_OK;
}

wp_region wp_region_of_memory(const char *path, const void *data, uint64_t size) {
    return (wp_region){path, read_memory, (void *)data, .size = size};
}

wp_region wp_region_part(const wp_region *region, uint64_t offset, uint64_t size) {
    wp_region part = *region;
    part.offset += offset;
    part.size = size;
    return part;
}

wp_status wp_region_check(const wp_region *region, uint64_t offset, uint64_t size,
                          wp_error *error) {
    if (wp_within(offset, size, region->size)) {
        return WP_OK;
    }
    return WP_FAIL(error, WP_CORRUPT,
                   "%s is truncated or damaged: its data ends %" PRIu64 " bytes too early.",
                   region->path, size - (region->size - offset));
}

wp_status wp_region_read(const wp_region *region, uint64_t offset, void *target, size_t size,
                         wp_error *error) {
    WP_TRY(wp_region_check(region, offset, size, error));
    return size ? region->read(region, region->offset + offset, target, size, error) : WP_OK;
}

wp_status wp_region_load(const wp_region *region, uint64_t offset, size_t size, wp_buffer *out,
                         wp_error *error) {
    WP_TRY(WP_RESERVE(out->data, out->capacity, size + 1, error));
    out->data[out->size = size] = '\0';
    return wp_region_read(region, offset, out->data, size, error);
}

void wp_swap_bytes(void *data, size_t size, size_t width) {
    uint8_t *bytes = data;
    for (size_t at = 0; width > 1 && at + width <= size; at += width) {
        for (size_t low = at, high = at + width - 1; low < high; low++, high--) {
            uint8_t held = bytes[low];
            bytes[low] = bytes[high];
            bytes[high] = held;
        }
    }
}
