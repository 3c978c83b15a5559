#include "source/scan.h"

#include "base/bytes.h"
#include "base/checked.h"
#include "base/error.h"

#include <inttypes.h>
#include <string.h>

void wp_scan_start(wp_scan *scan, const wp_file *file, uint64_t offset, uint64_t end,
                   wp_error *error) {
    scan->file = file;
    scan->at = offset;
    scan->end = end;
    scan->big_endian = false;
    scan->status = WP_OK;
    scan->error = error;
    scan->window_at = offset;
    scan->window_bytes = 0;
}

bool wp_scan_expect(wp_scan *scan, uint64_t count, uint64_t item_bytes) {
    if (scan->status == WP_OK && count > (scan->end - scan->at) / item_bytes) {
        scan->status = WP_FAIL(scan->error, WP_CORRUPT,
                               "%s is truncated or damaged: the record at byte %" PRIu64
                               " runs past the end. Copy or download it again.",
                               scan->file->path, scan->at);
    }
    return scan->status == WP_OK;
}

void wp_scan_bytes(wp_scan *scan, void *target, size_t size) {
    uint8_t *to = target;
    while (size && wp_scan_expect(scan, size, 1)) {
        size_t used = scan->at - scan->window_at;
        if (used == scan->window_bytes) {
            scan->window_at = scan->at;
            scan->window_bytes = wp_min(sizeof scan->window, scan->end - scan->at);
            scan->status =
                wp_file_read(scan->file, scan->at, scan->window, scan->window_bytes, scan->error);
            continue;
        }
        size_t step = wp_min(size, scan->window_bytes - used);
        memcpy(to, scan->window + used, step);
        scan->at += step;
        to += step;
        size -= step;
    }
    if (size) {
        memset(to, 0, size);
    }
}

uint64_t wp_scan_number(wp_scan *scan, size_t size) {
    uint8_t raw[8];
    wp_scan_bytes(scan, raw, size);
    wp_bytes bytes = {.at = raw, .left = size};
    return scan->big_endian ? wp_bytes_big(&bytes, size) : wp_bytes_little(&bytes, size);
}

uint64_t wp_scan_varint(wp_scan *scan) {
    uint64_t value = 0;
    for (unsigned shift = 0; shift < 64; shift += 7) {
        uint64_t byte = wp_scan_number(scan, 1);
        value |= (byte & 0x7fU) << shift;
        if (byte < 0x80) {
            break;
        }
    }
    return value;
}
