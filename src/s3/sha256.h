/* SHA-256 and its HMAC, for signing requests. libcurl exports neither, and the TLS library behind
 * it differs between systems. */
#ifndef WP_S3_SHA256_H
#define WP_S3_SHA256_H

#include <stddef.h>
#include <stdint.h>

#define WP_SHA256_BYTES 32
#define WP_SHA256_BLOCK_BYTES 64

typedef struct wp_sha256 {
    uint32_t state[8];
    uint64_t size_bytes;
    uint8_t block[WP_SHA256_BLOCK_BYTES];
} wp_sha256;

typedef struct wp_sha256_text {
    char text[2 * WP_SHA256_BYTES + 1];
} wp_sha256_text;

void wp_sha256_start(wp_sha256 *hash);
void wp_sha256_add(wp_sha256 *hash, const void *data, size_t size);
void wp_sha256_finish(wp_sha256 *hash, uint8_t digest[WP_SHA256_BYTES]);

wp_sha256_text wp_sha256_hex(const uint8_t digest[WP_SHA256_BYTES]);
wp_sha256_text wp_sha256_of(const void *data, size_t size);

/* `digest` may be the same memory as `key`. */
void wp_sha256_hmac(const void *key, size_t key_bytes, const char *text,
                    uint8_t digest[WP_SHA256_BYTES]);

#endif
