/* Goes through a region in small steps, for records whose length is not known ahead. A failure is
 * sticky: it sets `status` and gives zeros, so a parser can check once for a record. */
#ifndef WP_SOURCE_INPUT_CURSOR_H
#define WP_SOURCE_INPUT_CURSOR_H

#include "base/buffer.h"
#include "source/input/region.h"

/* Starts as {.region = ..., .error = ...}. */
typedef struct wp_byte_cursor {
    wp_region region;
    wp_error *error;
    wp_status
        status; /* WP_CORRUPT after a step past the end, with a message that says "truncated" */
    bool big_endian;
    uint64_t position;
    uint64_t buffer_offset;
    size_t buffer_size;
    uint8_t buffer[8192];
} wp_byte_cursor;

/* Fails unless `count` items of `item_bytes` are left: call it before allocating for them. */
wp_status wp_cursor_expect(wp_byte_cursor *cursor, uint64_t count, uint64_t item_bytes);
wp_status wp_cursor_read(wp_byte_cursor *cursor, void *target, size_t size);
/* The same into a buffer, whose content it replaces. The caller has bounded `size`. */
wp_status wp_cursor_text(wp_byte_cursor *cursor, size_t size, wp_buffer *out);
/* An unsigned integer of 1 to 8 bytes, in the cursor's byte order. */
uint64_t wp_cursor_number(wp_byte_cursor *cursor, size_t size);
/* Passes over `size` bytes without reading them. */
wp_status wp_cursor_take(wp_byte_cursor *cursor, uint64_t size, wp_region *taken);
/* Passes over a line. `line` leaves out the line feed. One over `limit_bytes` is refused. */
wp_status wp_cursor_line(wp_byte_cursor *cursor, uint64_t limit_bytes, wp_buffer *line);

/* Loads the buffer at the position. False after a failure. */
bool wp_cursor_fill(wp_byte_cursor *cursor);

static inline bool wp_cursor_has_byte(wp_byte_cursor *cursor) {
    return cursor->status == WP_OK &&
           (cursor->position - cursor->buffer_offset < cursor->buffer_size ||
            wp_cursor_fill(cursor));
}

static inline uint8_t wp_cursor_byte(wp_byte_cursor *cursor) {
    return wp_cursor_has_byte(cursor) ? cursor->buffer[cursor->position++ - cursor->buffer_offset]
                                      : 0;
}

#endif
