/* CRC-32C, the Castagnoli polynomial, as TensorFlow uses it. */
#ifndef WP_SOURCE_TENSORFLOW_CRC32C_H
#define WP_SOURCE_TENSORFLOW_CRC32C_H

#include <stddef.h>
#include <stdint.h>

/* Extends `crc`, which starts as 0. Uses the processor's instruction where there is one. */
uint32_t wp_crc32c(uint32_t crc, const void *data, size_t size);
/* The same from tables alone. */
uint32_t wp_crc32c_portable(uint32_t crc, const void *data, size_t size);

/* The form that files store, so that data which holds CRCs can itself be checked. */
static inline uint32_t wp_crc32c_mask(uint32_t crc) {
    return (crc >> 15U | crc << 17U) + 0xa282ead8U;
}

#endif
