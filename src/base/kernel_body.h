/* The body of one set of kernels. Each file that includes it is compiled for another instruction
 * set, and xxHash picks its vector code from the compiler's flags in the same way. */
#include "base/kernels.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#ifdef __x86_64__
#include <immintrin.h>
#endif

static wp_hash kernel_hash(const void *data, size_t size) {
    XXH128_canonical_t canonical;
    wp_hash hash;
    XXH128_canonicalFromHash(&canonical, XXH3_128bits(data, size));
    memcpy(hash.bytes, canonical.digest, sizeof hash.bytes);
    return hash;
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
