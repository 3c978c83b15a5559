/* Hashing and bulk copying, with the instruction set chosen at run time. */
#ifndef WP_BASE_KERNELS_H
#define WP_BASE_KERNELS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

/* XXH3-128 with no seed, in its canonical big-endian form. */
typedef struct wp_hash {
    uint8_t bytes[16];
} wp_hash;

typedef struct wp_kernels {
    wp_hash (*hash)(const void *data, size_t size);
    /* Stores past the cache, for data that this core will not read again soon. */
    void (*stream)(void *target, const void *source, size_t size);
    /* The same hash. In the same pass, ORs `(word & mask) + bias` for each 64-bit word into `sums`.
     * A short last word is padded with zeros. */
    wp_hash (*hash_and_sum)(const void *data, size_t size, uint64_t mask, uint64_t bias,
                            uint64_t *sums);
} wp_kernels;

/* The sets that this processor can run, fastest first. NULL past the last. */
const wp_kernels *wp_kernels_get(size_t index);

wp_hash wp_hash_bytes(const void *data, size_t size);
void wp_copy_bulk(void *target, const void *source, size_t size);

static inline bool wp_hash_equal(wp_hash a, wp_hash b) {
    return memcmp(a.bytes, b.bytes, sizeof a.bytes) == 0;
}

static inline uint64_t wp_hash_word(wp_hash hash) {
    uint64_t word = 0;
    memcpy(&word, hash.bytes, sizeof word);
    return word;
}

#endif
