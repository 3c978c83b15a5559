/* A range of bytes, wherever it lies, and a buffered reader of one. Formats nest (an MXNet array in
 * a Latin-1 string in a pickle in a zip), and regions let each parser ignore what is around it. */
#ifndef WP_SOURCE_REGION_H
#define WP_SOURCE_REGION_H

#include "os/file.h"
#include "source/zip.h"

/* Exactly one of `file`, `zip`, `memory` and `latin1` is set. All is borrowed. */
typedef struct wp_region {
    const char *path; /* for messages */
    const wp_file *file;
    wp_zip *zip;
    size_t member;
    const char *memory;
    const struct wp_latin1 *latin1;
    uint64_t offset;
    uint64_t size;
} wp_region;

wp_region wp_region_of_file(const wp_file *file);
wp_region wp_region_of_member(wp_zip *zip, size_t member);
/* The caller has checked the range. */
wp_region wp_region_part(const wp_region *region, uint64_t offset, uint64_t size);

/* The bytes that a UTF-8 text stands for, one for each code point: how pickle protocols before 3
 * hold bytes. Reads the text once, and keeps a small index of it in `arena`. */
wp_status wp_region_latin1(const wp_region *text, wp_arena *arena, wp_region *out, wp_error *error);

wp_status wp_region_read(const wp_region *region, uint64_t offset, void *target, size_t size,
                         wp_error *error);

/* Starts as {.region = ...}. Reading past the end gives WP_CORRUPT, and says "truncated". */
typedef struct wp_scanner {
    wp_region region;
    uint64_t position;
    uint64_t buffer_offset;
    size_t buffer_size;
    uint8_t buffer[4096];
} wp_scanner;

wp_status wp_scanner_read(wp_scanner *scanner, void *target, size_t size, wp_error *error);
/* A little-endian unsigned integer of 1 to 8 bytes. */
wp_status wp_scanner_number(wp_scanner *scanner, size_t size, uint64_t *value, wp_error *error);
/* Passes over `size` bytes without reading them. */
wp_status wp_scanner_take(wp_scanner *scanner, uint64_t size, wp_region *taken, wp_error *error);
/* Passes over a line. `line` leaves out the line feed. One over `limit_bytes` is refused. */
wp_status wp_scanner_line(wp_scanner *scanner, uint64_t limit_bytes, wp_buffer *line,
                          wp_error *error);

#endif
