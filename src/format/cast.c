/* Conversion between dtypes. The general path widens a block of elements to doubles, which hold
 * every float exactly, and rounds once from there. The common pairs have loops of their own. */
#include "base/checked.h"
#include "base/error.h"

#include <math.h>
#include <string.h>

enum { BLOCK = 256, DOUBLE_MANTISSA_BITS = 52, DOUBLE_BIAS = 1023 };

/* Where a small float keeps its values that are not finite. */
typedef enum specials {
    IEEE,              /* the top exponent holds the infinities and NaNs */
    NAN_ALL_ONES,      /* no infinities */
    NAN_NEGATIVE_ZERO, /* no infinities, and one zero */
    POWERS_OF_TWO      /* no sign, zero or mantissa; all ones is NaN */
} specials;

typedef struct small_float {
    unsigned exponent_bits;
    unsigned mantissa_bits;
    int bias;
    specials specials;
} small_float;

static const small_float SMALL_FLOATS[WP_OPAQUE] = {
    [WP_FLOAT16] = {5, 10, 15, IEEE},
    [WP_BFLOAT16] = {8, 7, 127, IEEE},
    [WP_FLOAT8_E4M3FN] = {4, 3, 7, NAN_ALL_ONES},
    [WP_FLOAT8_E5M2] = {5, 2, 15, IEEE},
    [WP_FLOAT8_E4M3FNUZ] = {4, 3, 8, NAN_NEGATIVE_ZERO},
    [WP_FLOAT8_E5M2FNUZ] = {5, 2, 16, NAN_NEGATIVE_ZERO},
    [WP_FLOAT8_E8M0FNU] = {8, 0, 127, POWERS_OF_TWO},
    [WP_FLOAT8_E4M3] = {4, 3, 7, IEEE},
    [WP_FLOAT8_E3M4] = {3, 4, 3, IEEE},
    [WP_FLOAT8_E4M3B11FNUZ] = {4, 3, 11, NAN_NEGATIVE_ZERO},
};

static bool is_integer(wp_dtype dtype) {
    return dtype <= WP_INT64;
}

static bool is_signed(wp_dtype dtype) {
    return dtype == WP_INT8 || dtype == WP_INT16 || dtype == WP_INT32 || dtype == WP_INT64;
}

/* The type of each half of a complex number, or the type itself. */
static wp_dtype part_of(wp_dtype dtype) {
    switch (dtype) {
    case WP_COMPLEX32:
        return WP_FLOAT16;
    case WP_COMPLEX64:
        return WP_FLOAT32;
    case WP_COMPLEX128:
        return WP_FLOAT64;
    default:
        return dtype;
    }
}

/* Elements need not be aligned, so they move as bits. */
static inline uint64_t load_bits(const uint8_t *at, size_t size) {
    uint64_t bits = 0;
    switch (size) {
    case 1:
        return *at;
    case 2:
        memcpy(&bits, at, 2);
        return bits;
    case 4:
        memcpy(&bits, at, 4);
        return bits;
    default:
        memcpy(&bits, at, 8);
        return bits;
    }
}

static inline void store_bits(uint8_t *at, size_t size, uint64_t bits) {
    switch (size) {
    case 1:
        *at = (uint8_t)bits;
        break;
    case 2:
        memcpy(at, &bits, 2);
        break;
    case 4:
        memcpy(at, &bits, 4);
        break;
    default:
        memcpy(at, &bits, 8);
    }
}

typedef union float_bits {
    uint32_t bits;
    float value;
} float_bits;

typedef union double_bits {
    uint64_t bits;
    double value;
} double_bits;

static uint64_t ones(unsigned count) {
    return count < 64 ? (UINT64_C(1) << count) - 1 : UINT64_MAX;
}

static double power_of_two(int exponent) {
    return (double_bits){.bits = (uint64_t)(exponent + DOUBLE_BIAS) << DOUBLE_MANTISSA_BITS}.value;
}

static double small_decode(const small_float *type, uint64_t bits) {
    if (type->specials == POWERS_OF_TWO) {
        return bits == UINT8_MAX ? NAN : power_of_two((int)bits - type->bias);
    }
    unsigned width = type->exponent_bits + type->mantissa_bits;
    bool negative = bits >> width;
    uint64_t magnitude = bits & ones(width);
    uint64_t exponent = magnitude >> type->mantissa_bits;
    uint64_t mantissa = magnitude & ones(type->mantissa_bits);
    double value;
    if (type->specials == IEEE && exponent == ones(type->exponent_bits)) {
        value = mantissa ? NAN : INFINITY;
    } else if ((type->specials == NAN_ALL_ONES && magnitude == ones(width)) ||
               (type->specials == NAN_NEGATIVE_ZERO && negative && !magnitude)) {
        value = NAN;
    } else {
        uint64_t digits = exponent ? mantissa | UINT64_C(1) << type->mantissa_bits : mantissa;
        int scale = (int)wp_max(exponent, 1) - type->bias - (int)type->mantissa_bits;
        value = (double)digits * power_of_two(scale);
    }
    return negative ? -value : value;
}

/* The exponent and mantissa fields nearest to a magnitude, as if the exponent had no top. */
static uint64_t small_round(const small_float *type, uint64_t magnitude) {
    int exponent = (int)(magnitude >> DOUBLE_MANTISSA_BITS) - DOUBLE_BIAS + type->bias;
    unsigned dropped = DOUBLE_MANTISSA_BITS - type->mantissa_bits;
    if (exponent < 1) {
        dropped += (unsigned)(1 - exponent);
        exponent = 1;
    }
    if (dropped > DOUBLE_MANTISSA_BITS + 1) {
        return 0;
    }
    uint64_t digits = (magnitude & ones(DOUBLE_MANTISSA_BITS)) | UINT64_C(1)
                                                                     << DOUBLE_MANTISSA_BITS;
    digits = (digits + ones(dropped - 1) + (digits >> dropped & 1U)) >> dropped;
    /* The leading digit, and any carry out of the mantissa, add to the exponent field. */
    return ((uint64_t)(exponent - 1) << type->mantissa_bits) + digits;
}

/* With no mantissa there is no even neighbour: ties go up, as in the libraries that define it. */
static uint64_t power_encode(const small_float *type, double value) {
    if (!(value > 0)) {
        return UINT8_MAX;
    }
    uint64_t bits =
        (double_bits){.value = value}.bits + (UINT64_C(1) << (DOUBLE_MANTISSA_BITS - 1));
    int exponent = (int)(bits >> DOUBLE_MANTISSA_BITS) - DOUBLE_BIAS + type->bias;
    return exponent < 0 ? 0 : wp_min((uint64_t)exponent, UINT8_MAX);
}

/* Overflow gives an infinity, or NaN in a type that has none. */
static uint64_t small_encode(const small_float *type, double value) {
    if (type->specials == POWERS_OF_TWO) {
        return power_encode(type, value);
    }
    unsigned width = type->exponent_bits + type->mantissa_bits;
    uint64_t bits = (double_bits){.value = value}.bits;
    uint64_t sign = bits >> 63U << width;
    uint64_t rounded = small_round(type, bits & ones(63));
    if (type->specials == NAN_ALL_ONES) {
        return sign | wp_min(rounded, ones(width));
    }
    if (type->specials == NAN_NEGATIVE_ZERO) {
        return rounded > ones(width) ? UINT64_C(1) << width : rounded ? sign | rounded : 0;
    }
    uint64_t infinity = ones(type->exponent_bits) << type->mantissa_bits;
    uint64_t quiet = isnan(value) ? UINT64_C(1) << (type->mantissa_bits - 1) : 0;
    return sign | wp_min(rounded, infinity) | quiet;
}

typedef struct integer {
    uint64_t magnitude;
    bool negative;
} integer;

static integer integer_decode(wp_dtype dtype, size_t size, uint64_t bits) {
    unsigned width = (unsigned)size * 8;
    if (is_signed(dtype) && bits > ones(width - 1)) {
        return (integer){(0 - bits) & ones(width), true};
    }
    return (integer){dtype == WP_BOOL ? bits != 0 : bits, false};
}

static uint64_t integer_encode(wp_dtype dtype, size_t size, integer value) {
    if (dtype == WP_BOOL) {
        return value.magnitude != 0;
    }
    uint64_t highest = ones((unsigned)size * 8 - is_signed(dtype));
    if (!value.negative) {
        return wp_min(value.magnitude, highest);
    }
    return is_signed(dtype) ? 0 - wp_min(value.magnitude, highest + 1) : 0;
}

static integer integer_nearest(double value) {
    double size = value < 0 ? -value : value;
    if (!(size < 0x1p64)) {
        return (integer){isnan(value) ? 0 : UINT64_MAX, value < 0};
    }
    uint64_t whole = (uint64_t)size;
    double rest = size - (double)whole;
    return (integer){whole + (rest > 0.5 || (rest == 0.5 && (whole & 1U))), value < 0};
}

/* If the result is to be rounded again, digits that a double cannot hold are folded into one odd
 * digit, so that the second rounding sees on which side of a tie the integer lay. */
static double integer_widen(integer value, bool rounds_again) {
    uint64_t digits = value.magnitude;
    if (rounds_again && digits >> 53U && (digits & ones(11))) {
        digits = (digits & ~ones(11)) | UINT64_C(1) << 11U;
    }
    return value.negative ? -(double)digits : (double)digits;
}

static void widen(wp_dtype from, const uint8_t *source, size_t count, bool rounds_again,
                  double *values) {
    size_t size = wp_dtype_bytes(from);
    for (size_t i = 0; i < count; i++) {
        uint64_t bits = load_bits(source + i * size, size);
        if (from == WP_FLOAT64) {
            values[i] = (double_bits){.bits = bits}.value;
        } else if (from == WP_FLOAT32) {
            values[i] = (float_bits){.bits = (uint32_t)bits}.value;
        } else if (is_integer(from)) {
            values[i] = integer_widen(integer_decode(from, size, bits), rounds_again);
        } else {
            values[i] = small_decode(&SMALL_FLOATS[from], bits);
        }
    }
}

static void narrow(wp_dtype to, const double *values, size_t count, size_t stride_bytes,
                   uint8_t *target) {
    size_t size = wp_dtype_bytes(to);
    for (size_t i = 0; i < count; i++) {
        uint64_t bits;
        if (to == WP_FLOAT64) {
            bits = (double_bits){.value = values[i]}.bits;
        } else if (to == WP_FLOAT32) {
            bits = (float_bits){.value = (float)values[i]}.bits;
        } else if (to == WP_BOOL) {
            bits = values[i] != 0;
        } else if (is_integer(to)) {
            bits = integer_encode(to, size, integer_nearest(values[i]));
        } else {
            bits = small_encode(&SMALL_FLOATS[to], values[i]);
        }
        store_bits(target + i * stride_bytes, size, bits);
    }
}

static void convert_general(wp_dtype from, const uint8_t *source, wp_dtype to, uint8_t *target,
                            size_t stride_bytes, size_t count) {
    size_t from_bytes = wp_dtype_bytes(from);
    if (is_integer(from) && is_integer(to)) {
        for (size_t i = 0; i < count; i++) {
            uint64_t bits = load_bits(source + i * from_bytes, from_bytes);
            store_bits(target + i * stride_bytes, stride_bytes,
                       integer_encode(to, stride_bytes, integer_decode(from, from_bytes, bits)));
        }
        return;
    }
    double values[BLOCK];
    for (size_t done = 0; done < count; done += BLOCK) {
        size_t block = wp_min(BLOCK, count - done);
        widen(from, source + done * from_bytes, block, to != WP_FLOAT64, values);
        narrow(to, values, block, stride_bytes, target + done * stride_bytes);
    }
}

/* The four below choose among results that are all computed, so that their loops vectorise. */

static inline uint32_t choose(bool condition, uint32_t yes, uint32_t no) {
    uint32_t mask = 0U - condition;
    return (yes & mask) | (no & ~mask);
}

static inline uint32_t bfloat16_to_float32(uint16_t bits) {
    return (uint32_t)bits << 16U;
}

static inline uint16_t float32_to_bfloat16(uint32_t bits) {
    uint32_t rounded = bits + 0x7fffU + (bits >> 16U & 1U);
    uint32_t quiet_nan = (bits & 0x80000000U) | 0x7fc00000U;
    return (uint16_t)(choose((bits & 0x7fffffffU) > 0x7f800000U, quiet_nan, rounded) >> 16U);
}

static inline uint32_t float16_to_float32(uint16_t bits) {
    uint32_t magnitude = bits & 0x7fffU;
    uint32_t normal = (magnitude << 13U) + (choose(magnitude >= 0x7c00U, 224, 112) << 23U);
    uint32_t tiny = (float_bits){.value = (float)(int32_t)magnitude * 0x1p-24F}.bits;
    return (uint32_t)(bits & 0x8000U) << 16U | choose(magnitude < 0x400U, tiny, normal);
}

static inline uint16_t float32_to_float16(uint32_t bits) {
    uint32_t magnitude = bits & 0x7fffffffU;
    uint32_t normal = (magnitude - (112U << 23U) + 0xfffU + (magnitude >> 13U & 1U)) >> 13U;
    /* Floats near one half are 2^-24 apart, as subnormal halves are, so the addition rounds. */
    uint32_t tiny = (float_bits){.value = (float_bits){.bits = magnitude}.value + 0.5F}.bits;
    uint32_t result = choose(magnitude < 0x38800000U, tiny & 0xffffU, normal);
    result = choose(magnitude >= 0x47800000U, 0x7c00U, result);
    return (uint16_t)((bits >> 16U & 0x8000U) | choose(magnitude > 0x7f800000U, 0x7e00U, result));
}

#define DEFINE_LOOP(name, from_type, to_type, expression)                                          \
    static void name(const uint8_t *restrict source, uint8_t *restrict target, size_t count) {     \
        for (size_t i = 0; i < count; i++) {                                                       \
            from_type x;                                                                           \
            memcpy(&x, source + i * sizeof x, sizeof x);                                           \
            to_type y = expression;                                                                \
            memcpy(target + i * sizeof y, &y, sizeof y);                                           \
        }                                                                                          \
    }

DEFINE_LOOP(bfloat16s_to_float32, uint16_t, uint32_t, bfloat16_to_float32(x))
DEFINE_LOOP(bfloat16s_to_float16, uint16_t, uint16_t, float32_to_float16(bfloat16_to_float32(x)))
DEFINE_LOOP(float16s_to_float32, uint16_t, uint32_t, float16_to_float32(x))
DEFINE_LOOP(float16s_to_bfloat16, uint16_t, uint16_t, float32_to_bfloat16(float16_to_float32(x)))
DEFINE_LOOP(float32s_to_bfloat16, uint32_t, uint16_t, float32_to_bfloat16(x))
DEFINE_LOOP(float32s_to_float16, uint32_t, uint16_t, float32_to_float16(x))
DEFINE_LOOP(float32s_to_float64, float, double, x)
DEFINE_LOOP(float64s_to_float32, double, float, (float)x)
DEFINE_LOOP(bfloat16s_to_float64, uint16_t, double, ((float_bits){bfloat16_to_float32(x)}).value)
DEFINE_LOOP(float16s_to_float64, uint16_t, double, ((float_bits){float16_to_float32(x)}).value)

static const struct {
    wp_dtype from;
    wp_dtype to;
    void (*run)(const uint8_t *source, uint8_t *target, size_t count);
} LOOPS[] = {
    {WP_BFLOAT16, WP_FLOAT32, bfloat16s_to_float32},
    {WP_BFLOAT16, WP_FLOAT16, bfloat16s_to_float16},
    {WP_FLOAT16, WP_FLOAT32, float16s_to_float32},
    {WP_FLOAT16, WP_BFLOAT16, float16s_to_bfloat16},
    {WP_FLOAT32, WP_BFLOAT16, float32s_to_bfloat16},
    {WP_FLOAT32, WP_FLOAT16, float32s_to_float16},
    {WP_FLOAT32, WP_FLOAT64, float32s_to_float64},
    {WP_FLOAT64, WP_FLOAT32, float64s_to_float32},
    {WP_BFLOAT16, WP_FLOAT64, bfloat16s_to_float64},
    {WP_FLOAT16, WP_FLOAT64, float16s_to_float64},
};

wp_status wp_dtype_convert(wp_dtype from, const void *source, wp_dtype to, void *target,
                           size_t count, wp_error *error) {
    if (from < WP_BOOL || from > WP_OPAQUE || to < WP_BOOL || to > WP_OPAQUE) {
        return WP_FAIL(error, WP_INVALID, "Cannot cast from dtype %d to dtype %d: no such dtype.",
                       (int)from, (int)to);
    }
    if (from == WP_OPAQUE || to == WP_OPAQUE) {
        return WP_FAIL(error, WP_UNSUPPORTED, "Cannot cast a type that Waypost does not decode.");
    }
    bool from_complex = part_of(from) != from;
    bool to_complex = part_of(to) != to;
    if (from_complex && !to_complex) {
        return WP_FAIL(error, WP_UNSUPPORTED,
                       "Cannot cast %s to %s: the imaginary part would be lost.",
                       wp_dtype_name(from), wp_dtype_name(to));
    }
    if (count == 0) {
        return WP_OK;
    }
    if (from == to) {
        memmove(target, source, count * wp_dtype_bytes(from));
        return WP_OK;
    }
    if (to_complex && !from_complex) {
        memset(target, 0, count * wp_dtype_bytes(to));
        convert_general(from, source, part_of(to), target, wp_dtype_bytes(to), count);
        return WP_OK;
    }
    size_t parts = from_complex ? 2 * count : count;
    for (size_t i = 0; i < WP_COUNT(LOOPS); i++) {
        if (LOOPS[i].from == part_of(from) && LOOPS[i].to == part_of(to)) {
            LOOPS[i].run(source, target, parts);
            return WP_OK;
        }
    }
    convert_general(part_of(from), source, part_of(to), target, wp_dtype_bytes(part_of(to)), parts);
    return WP_OK;
}
