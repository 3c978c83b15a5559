#include "source/tensorflow/table.h"

#include <pthread.h>
#include <string.h>

#if defined(__x86_64__)
#include <nmmintrin.h>
#elif defined(__ARM_FEATURE_CRC32)
#include <arm_acle.h>
#endif

#define POLYNOMIAL 0x82f63b78U

/* tables[n][b] is the effect of the byte b followed by n zero bytes. */
static uint32_t tables[8][256];
static pthread_once_t tables_once = PTHREAD_ONCE_INIT;

static void fill_tables(void) {
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t crc = byte;
        for (size_t zeros = 0; zeros < 8; zeros++) {
            for (int bit = 0; bit < 8; bit++) {
                crc = crc >> 1U ^ (crc & 1U ? POLYNOMIAL : 0);
            }
            tables[zeros][byte] = crc;
        }
    }
}

static uint64_t load_word(const uint8_t *at) {
    uint64_t word = 0;
    memcpy(&word, at, sizeof word);
    return word;
}

uint32_t wp_crc32c_portable(uint32_t crc, const void *data, size_t size) {
    pthread_once(&tables_once, fill_tables);
    const uint8_t *at = data;
    crc = ~crc;
    for (; size >= 8; at += 8, size -= 8) {
        uint64_t word = load_word(at) ^ crc;
        crc = 0;
        for (size_t i = 0; i < 8; i++) {
            crc ^= tables[7 - i][(uint8_t)(word >> 8 * i)];
        }
    }
    for (; size; at++, size--) {
        crc = crc >> 8U ^ tables[0][(uint8_t)(crc ^ *at)];
    }
    return ~crc;
}

#if defined(__x86_64__)

__attribute__((target("sse4.2"))) static uint32_t with_sse42(uint32_t crc, const uint8_t *at,
                                                             size_t size) {
    uint64_t wide = ~crc;
    for (; size >= 8; at += 8, size -= 8) {
        wide = _mm_crc32_u64(wide, load_word(at));
    }
    crc = (uint32_t)wide;
    for (; size; at++, size--) {
        crc = _mm_crc32_u8(crc, *at);
    }
    return ~crc;
}

#endif

uint32_t wp_crc32c(uint32_t crc, const void *data, size_t size) {
#if defined(__x86_64__)
    if (__builtin_cpu_supports("sse4.2")) {
        return with_sse42(crc, data, size);
    }
#elif defined(__ARM_FEATURE_CRC32)
    const uint8_t *at = data;
    for (; size >= 8; at += 8, size -= 8) {
        crc = ~__crc32cd(~crc, load_word(at));
    }
    data = at;
#endif
    return wp_crc32c_portable(crc, data, size);
}
