/* Finding NaN and infinities in a tensor's bytes while they are hashed. */
#include "format/tensor.h"

/* Without its sign, a float's bits rise with its size. Infinity follows the largest number, if the
 * type has one, and all that follows is NaN. */
static const struct layout {
    unsigned bits;
    uint64_t largest;
    bool has_infinity;
    int nan_byte; /* for the types whose only NaN lies elsewhere */
} layouts[WP_OPAQUE + 1] = {
    [WP_FLOAT16] = {16, 0x7bff, true, 0},
    [WP_COMPLEX32] = {16, 0x7bff, true, 0},
    [WP_BFLOAT16] = {16, 0x7f7f, true, 0},
    [WP_FLOAT32] = {32, 0x7f7fffff, true, 0},
    [WP_COMPLEX64] = {32, 0x7f7fffff, true, 0},
    [WP_FLOAT64] = {64, 0x7fefffffffffffff, true, 0},
    [WP_COMPLEX128] = {64, 0x7fefffffffffffff, true, 0},
    [WP_FLOAT8_E4M3FN] = {8, 0x7e, false, 0},
    [WP_FLOAT8_E5M2] = {8, 0x7b, true, 0},
    [WP_FLOAT8_E4M3] = {8, 0x77, true, 0},
    [WP_FLOAT8_E3M4] = {8, 0x6f, true, 0},
    [WP_FLOAT8_E4M3FNUZ] = {.nan_byte = 0x80},
    [WP_FLOAT8_E5M2FNUZ] = {.nan_byte = 0x80},
    [WP_FLOAT8_E4M3B11FNUZ] = {.nan_byte = 0x80},
    [WP_FLOAT8_E8M0FNU] = {.nan_byte = 0xff},
};

/* Adding the distance from `limit` to the top carries into the sign of each element above it. */
static bool any_above(unsigned bits, uint64_t limit, const void *data, size_t size, wp_hash *hash) {
    uint64_t top = (UINT64_C(1) << (bits - 1)) - 1;
    uint64_t each = UINT64_MAX / (2 * top + 1);
    uint64_t sums = 0;
    *hash = wp_kernels_get(0)->hash_and_sum(data, size, top * each, (top - limit) * each, &sums);
    return sums & ~(top * each);
}

wp_hash wp_hash_values(wp_dtype dtype, const void *data, size_t size, unsigned *holds) {
    const struct layout *type = &layouts[dtype];
    wp_hash hash;
    *holds = type->nan_byte && memchr(data, type->nan_byte, size) ? WP_HAS_NAN : WP_FINITE;
    if (!type->bits) {
        return wp_hash_bytes(data, size);
    }
    if (any_above(type->bits, type->largest, data, size, &hash)) {
        bool nan =
            !type->has_infinity || any_above(type->bits, type->largest + 1, data, size, &hash);
        *holds = nan ? WP_HAS_NAN : WP_HAS_INFINITY;
    }
    return hash;
}
