/* Goes through a range of a file in small steps, for records whose length is not known ahead.
 * A failure is sticky: it sets `status` and gives zeros, so a parser can check once for a record.
 */
#ifndef WP_SOURCE_SCAN_H
#define WP_SOURCE_SCAN_H

#include "os/file.h"

typedef struct wp_scan {
    const wp_file *file;
    uint64_t at;
    uint64_t end;
    bool big_endian;
    wp_status status; /* WP_CORRUPT after a step past `end` */
    wp_error *error;
    uint64_t window_at;
    size_t window_bytes;
    uint8_t window[8192];
} wp_scan;

void wp_scan_start(wp_scan *scan, const wp_file *file, uint64_t offset, uint64_t end,
                   wp_error *error);
/* Fails unless `count` items of `item_bytes` are left: call it before allocating for them. */
bool wp_scan_expect(wp_scan *scan, uint64_t count, uint64_t item_bytes);
void wp_scan_bytes(wp_scan *scan, void *target, size_t size);
/* An unsigned integer of 1 to 8 bytes, in the file's byte order. */
uint64_t wp_scan_number(wp_scan *scan, size_t size);
uint64_t wp_scan_varint(wp_scan *scan);

#endif
