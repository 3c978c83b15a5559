#include "source/input/cursor.h"

#include "base/checked.h"
#include "base/error.h"

#include <inttypes.h>
#include <string.h>

bool wp_cursor_fill(wp_byte_cursor *cursor) {
    const wp_region *region = &cursor->region;
    cursor->buffer_offset = cursor->position;
    cursor->buffer_size = wp_min(sizeof cursor->buffer, region->size - cursor->position);
    cursor->status =
        cursor->buffer_size
            ? wp_region_read(region, cursor->position, cursor->buffer, cursor->buffer_size,
                             cursor->error)
            : WP_FAIL(cursor->error, WP_CORRUPT,
                      "%s is truncated or damaged: its data ends too early.", region->path);
    return cursor->status == WP_OK;
}

wp_status wp_cursor_expect(wp_byte_cursor *cursor, uint64_t count, uint64_t item_bytes) {
    if (cursor->status == WP_OK && count > (cursor->region.size - cursor->position) / item_bytes) {
        cursor->status = WP_FAIL(cursor->error, WP_CORRUPT,
                                 "%s is truncated or damaged: the record at byte %" PRIu64
                                 " runs past the end. Copy or download it again.",
                                 cursor->region.path, cursor->position);
    }
    return cursor->status;
}

wp_status wp_cursor_read(wp_byte_cursor *cursor, void *target, size_t size) {
    size_t done = 0;
    while (done < size && wp_cursor_has_byte(cursor)) {
        size_t at = cursor->position - cursor->buffer_offset;
        size_t piece = wp_min(size - done, cursor->buffer_size - at);
        memcpy((char *)target + done, cursor->buffer + at, piece);
        cursor->position += piece;
        done += piece;
    }
    if (done < size) {
        memset(target, 0, size);
    }
    return cursor->status;
}

wp_status wp_cursor_text(wp_byte_cursor *cursor, size_t size, wp_buffer *out) {
    WP_TRY(cursor->status);
    WP_TRY(WP_RESERVE(out->data, out->capacity, size + 1, cursor->error));
    out->data[out->size = size] = '\0';
    return wp_cursor_read(cursor, out->data, size);
}

uint64_t wp_cursor_number(wp_byte_cursor *cursor, size_t size) {
    uint64_t value = 0;
    for (size_t i = 0; i < size; i++) {
        value |= (uint64_t)wp_cursor_byte(cursor) << 8 * (cursor->big_endian ? size - 1 - i : i);
    }
    return cursor->status == WP_OK ? value : 0;
}

wp_status wp_cursor_take(wp_byte_cursor *cursor, uint64_t size, wp_region *taken) {
    WP_TRY(cursor->status);
    WP_TRY(cursor->status =
               wp_region_check(&cursor->region, cursor->position, size, cursor->error));
    *taken = wp_region_part(&cursor->region, cursor->position, size);
    cursor->position += size;
    return WP_OK;
}

wp_status wp_cursor_line(wp_byte_cursor *cursor, uint64_t limit_bytes, wp_buffer *line) {
    wp_buffer_truncate(line, 0);
    for (const uint8_t *end = NULL; !end && wp_cursor_has_byte(cursor);) {
        size_t at = cursor->position - cursor->buffer_offset;
        const uint8_t *start = cursor->buffer + at;
        end = memchr(start, '\n', cursor->buffer_size - at);
        size_t piece = end ? (size_t)(end - start) : cursor->buffer_size - at;
        wp_buffer_add(line, start, piece);
        cursor->position += piece + (end != NULL);
        cursor->status = line->size <= limit_bytes
                             ? wp_buffer_check(line, cursor->error)
                             : WP_FAIL(cursor->error, WP_UNSUPPORTED,
                                       "%s has a line of text past the limit of %" PRIu64 " bytes.",
                                       cursor->region.path, limit_bytes);
    }
    return cursor->status;
}
