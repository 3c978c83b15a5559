/* A cursor over untrusted bytes. Reading past the end is sticky: it sets `overrun` and gives zeros,
 * so a parser can read a whole record and check once. */
#ifndef WP_BASE_BYTES_H
#define WP_BASE_BYTES_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct wp_bytes {
    const uint8_t *at;
    size_t left;
    bool overrun;
} wp_bytes;

/* The next `size` bytes, or NULL. */
static inline const uint8_t *wp_bytes_take(wp_bytes *bytes, uint64_t size) {
    if (bytes->overrun || size > bytes->left) {
        bytes->overrun = true;
        bytes->left = 0;
        return NULL;
    }
    const uint8_t *taken = bytes->at;
    if (size) {
        bytes->at += size;
        bytes->left -= size;
    }
    return taken;
}

/* An unsigned integer of 1 to 8 bytes. */
static inline uint64_t wp_bytes_little(wp_bytes *bytes, size_t size) {
    const uint8_t *at = wp_bytes_take(bytes, size);
    uint64_t value = 0;
    for (size_t i = size; at && i > 0; i--) {
        value = value << 8U | at[i - 1];
    }
    return value;
}

#endif
