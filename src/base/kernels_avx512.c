#include "base/kernels.h"

#ifdef __x86_64__
#include "base/kernel_body.h"

const wp_kernels wp_kernels_avx512 = {kernel_hash, kernel_stream, kernel_hash_and_sum};
#endif
