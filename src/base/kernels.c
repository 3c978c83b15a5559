#include "base/kernel_body.h"

/* Below this, the fence after streaming stores costs more than they save. */
enum { STREAM_FROM_BYTES = 32 * 1024 };

static const wp_kernels baseline = {kernel_hash, kernel_stream, kernel_hash_and_sum};

extern const wp_kernels wp_kernels_avx2;
extern const wp_kernels wp_kernels_avx512;

const wp_kernels *wp_kernels_get(size_t index) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512f") && index-- == 0) {
        return &wp_kernels_avx512;
    }
    if (__builtin_cpu_supports("avx2") && index-- == 0) {
        return &wp_kernels_avx2;
    }
#endif
    return index == 0 ? &baseline : NULL;
}

wp_hash wp_hash_bytes(const void *data, size_t size) {
    return wp_kernels_get(0)->hash(data, size);
}

void wp_copy_bulk(void *target, const void *source, size_t size) {
    if (size >= STREAM_FROM_BYTES) {
        wp_kernels_get(0)->stream(target, source, size);
    } else if (size) {
        memcpy(target, source, size);
    }
}
