/* The body of one set of kernels. Each file that includes it is compiled for another instruction
 * set, and xxHash picks its vector code from the compiler's flags in the same way. */
#include "base/kernels.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#ifdef __x86_64__
#include <immintrin.h>
#endif

static wp_hash canonical_hash(XXH128_hash_t value) {
    XXH128_canonical_t canonical;
    wp_hash hash;
    XXH128_canonicalFromHash(&canonical, value);
    memcpy(hash.bytes, canonical.digest, sizeof hash.bytes);
    return hash;
}

static wp_hash kernel_hash(const void *data, size_t size) {
    return canonical_hash(XXH3_128bits(data, size));
}

static inline uint64_t sum_words(const char *bytes, size_t size, uint64_t mask, uint64_t bias) {
    uint64_t sums = 0;
    uint64_t word = 0;
    size_t whole = size - size % sizeof word;
#pragma GCC unroll 4
    for (size_t at = 0; at < whole; at += sizeof word) {
        memcpy(&word, bytes + at, sizeof word);
        sums |= (word & mask) + bias;
    }
    word = 0;
    memcpy(&word, bytes + whole, size - whole);
    return sums | ((word & mask) + bias);
}

/* The hash leaves each block in the nearest cache, where a second look costs next to nothing,
 * as long as the next block is on its way meanwhile. */
static wp_hash kernel_hash_and_sum(const void *data, size_t size, uint64_t mask, uint64_t bias,
                                   uint64_t *sums) {
    enum { BLOCK_BYTES = 2048, LINE_BYTES = 64 };
    XXH3_state_t state;
    XXH3_INITSTATE(&state);
    XXH3_128bits_reset(&state);
    for (size_t at = 0; at < size; at += BLOCK_BYTES) {
        const char *block = (const char *)data + at;
        size_t block_bytes = size - at < BLOCK_BYTES ? size - at : BLOCK_BYTES;
        XXH3_128bits_update(&state, block, block_bytes);
        size_t next_end = size - at < 2UL * BLOCK_BYTES ? size - at : 2UL * BLOCK_BYTES;
        for (size_t ahead = BLOCK_BYTES; ahead < next_end; ahead += LINE_BYTES) {
            __builtin_prefetch(block + ahead);
        }
        *sums |= sum_words(block, block_bytes, mask, bias);
    }
    return canonical_hash(XXH3_128bits_digest(&state));
}

#ifdef __x86_64__
enum { LINE = 64 };

static inline void stream_line(char *to, const char *from) {
#if defined(__AVX512F__)
    _mm512_stream_si512((void *)to, _mm512_loadu_si512(from));
#elif defined(__AVX2__)
    for (size_t i = 0; i < LINE; i += sizeof(__m256i)) {
        _mm256_stream_si256((void *)(to + i), _mm256_loadu_si256((const void *)(from + i)));
    }
#else
    for (size_t i = 0; i < LINE; i += sizeof(__m128i)) {
        _mm_stream_si128((void *)(to + i), _mm_loadu_si128((const void *)(from + i)));
    }
#endif
}

static void kernel_stream(void *target, const void *source, size_t size) {
    char *to = target;
    const char *from = source;
    size_t at = -(uintptr_t)to % LINE;
    at = at < size ? at : size;
    memcpy(to, from, at);
    for (; size - at >= LINE; at += LINE) {
        stream_line(to + at, from + at);
    }
    memcpy(to + at, from + at, size - at);
    _mm_sfence();
}
#else
static void kernel_stream(void *target, const void *source, size_t size) {
    memcpy(target, source, size);
}
#endif
