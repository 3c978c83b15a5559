#include "s3/sha256.h"

#include "base/checked.h"

#include <string.h>

/* The constants and the round are those of FIPS 180-4. */
static const uint32_t round_constants[64] = {
    0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4, 0xab1c5ed5,
    0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174,
    0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da,
    0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7, 0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967,
    0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85,
    0xa2bfe8a1, 0xa81a664b, 0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070,
    0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
    0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2};

static uint32_t rotate(uint32_t word, unsigned bits) {
    return word >> bits | word << (32U - bits);
}

static void expand(const uint8_t *block, uint32_t words[64]) {
    memcpy(words, block, WP_SHA256_BLOCK_BYTES);
    for (size_t i = 0; i < 16; i++) {
        words[i] = __builtin_bswap32(words[i]);
    }
    for (size_t i = 16; i < 64; i++) {
        uint32_t far = words[i - 15];
        uint32_t near = words[i - 2];
        words[i] = words[i - 16] + (rotate(far, 7) ^ rotate(far, 18) ^ far >> 3U) + words[i - 7] +
                   (rotate(near, 17) ^ rotate(near, 19) ^ near >> 10U);
    }
}

static void compress(uint32_t state[8], const uint8_t *block) {
    uint32_t words[64];
    expand(block, words);
    uint32_t a = state[0], b = state[1], c = state[2], d = state[3];
    uint32_t e = state[4], f = state[5], g = state[6], h = state[7];
    for (size_t i = 0; i < 64; i++) {
        uint32_t first = h + (rotate(e, 6) ^ rotate(e, 11) ^ rotate(e, 25)) + ((e & f) ^ (~e & g)) +
                         round_constants[i] + words[i];
        uint32_t second =
            (rotate(a, 2) ^ rotate(a, 13) ^ rotate(a, 22)) + ((a & b) ^ (a & c) ^ (b & c));
        h = g;
        g = f;
        f = e;
        e = d + first;
        d = c;
        c = b;
        b = a;
        a = first + second;
    }
    const uint32_t mixed[8] = {a, b, c, d, e, f, g, h};
    for (size_t i = 0; i < 8; i++) {
        state[i] += mixed[i];
    }
}

void wp_sha256_start(wp_sha256 *hash) {
    *hash = (wp_sha256){.state = {0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a, 0x510e527f,
                                  0x9b05688c, 0x1f83d9ab, 0x5be0cd19}};
}

void wp_sha256_add(wp_sha256 *hash, const void *data, size_t size) {
    const uint8_t *at = data;
    while (size) {
        size_t held = hash->size_bytes % WP_SHA256_BLOCK_BYTES;
        size_t taken = wp_min(size, WP_SHA256_BLOCK_BYTES - held);
        memcpy(hash->block + held, at, taken);
        if (held + taken == WP_SHA256_BLOCK_BYTES) {
            compress(hash->state, hash->block);
        }
        hash->size_bytes += taken;
        at += taken;
        size -= taken;
    }
}

void wp_sha256_finish(wp_sha256 *hash, uint8_t digest[WP_SHA256_BYTES]) {
    static const uint8_t padding[WP_SHA256_BLOCK_BYTES] = {0x80};
    uint64_t size_bits = __builtin_bswap64(hash->size_bytes * 8);
    uint64_t padded = wp_round_up(hash->size_bytes + 1 + sizeof size_bits, WP_SHA256_BLOCK_BYTES);
    wp_sha256_add(hash, padding, padded - sizeof size_bits - hash->size_bytes);
    wp_sha256_add(hash, &size_bits, sizeof size_bits);
    for (size_t i = 0; i < 8; i++) {
        uint32_t word = __builtin_bswap32(hash->state[i]);
        memcpy(digest + i * sizeof word, &word, sizeof word);
    }
}

wp_sha256_text wp_sha256_hex(const uint8_t digest[WP_SHA256_BYTES]) {
    static const char digits[] = "0123456789abcdef";
    wp_sha256_text hex = {0};
    for (size_t i = 0; i < WP_SHA256_BYTES; i++) {
        hex.text[2 * i] = digits[digest[i] >> 4U];
        hex.text[2 * i + 1] = digits[digest[i] & 15U];
    }
    return hex;
}

static void digest_of(const void *data, size_t size, uint8_t digest[WP_SHA256_BYTES]) {
    wp_sha256 hash;
    wp_sha256_start(&hash);
    wp_sha256_add(&hash, data, size);
    wp_sha256_finish(&hash, digest);
}

wp_sha256_text wp_sha256_of(const void *data, size_t size) {
    uint8_t digest[WP_SHA256_BYTES];
    digest_of(data, size, digest);
    return wp_sha256_hex(digest);
}

static void keyed_digest(const uint8_t *key, uint8_t mask, const void *data, size_t size,
                         uint8_t digest[WP_SHA256_BYTES]) {
    uint8_t masked[WP_SHA256_BLOCK_BYTES];
    for (size_t i = 0; i < sizeof masked; i++) {
        masked[i] = key[i] ^ mask;
    }
    wp_sha256 hash;
    wp_sha256_start(&hash);
    wp_sha256_add(&hash, masked, sizeof masked);
    wp_sha256_add(&hash, data, size);
    wp_sha256_finish(&hash, digest);
}

void wp_sha256_hmac(const void *key, size_t key_bytes, const char *text,
                    uint8_t digest[WP_SHA256_BYTES]) {
    uint8_t block[WP_SHA256_BLOCK_BYTES] = {0};
    if (key_bytes > sizeof block) {
        digest_of(key, key_bytes, block);
    } else {
        memcpy(block, key, key_bytes);
    }
    keyed_digest(block, 0x36, text, strlen(text), digest);
    keyed_digest(block, 0x5c, digest, WP_SHA256_BYTES, digest);
}
