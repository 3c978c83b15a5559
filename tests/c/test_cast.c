/* The corners of wp_dtype_convert that NumPy cannot check, because it rounds twice or leaves them
 * undefined. tests/python/test_load_into.py compares the floats with ml_dtypes. */
#include "support/test.h"

#include <math.h>

#define assert_cast(from, from_type, value, to, to_type, expected)                                 \
    do {                                                                                           \
        from_type given = value;                                                                   \
        to_type got;                                                                               \
        assert_ok(wp_dtype_convert(from, &given, to, &got, 1, &test_error));                       \
        assert_true(got == (to_type)(expected));                                                   \
    } while (0)

/* Each value is just above a tie, by less than the type in between can hold. */
static void values_are_rounded_once(void **state) {
    (void)state;
    assert_cast(WP_FLOAT64, double, 1 + 0x1p-8 + 0x1p-40, WP_BFLOAT16, uint16_t, 0x3f81);
    assert_cast(WP_FLOAT64, double, 1 + 0x1p-8, WP_BFLOAT16, uint16_t, 0x3f80);
    assert_cast(WP_FLOAT64, double, 1 + 0x1p-11 + 0x1p-40, WP_FLOAT16, uint16_t, 0x3c01);
    assert_cast(WP_FLOAT64, double, 0x1p-25 + 0x1p-70, WP_FLOAT16, uint16_t, 1);
    assert_cast(WP_FLOAT64, double, 1 + 0x1p-4 + 0x1p-40, WP_FLOAT8_E4M3FN, uint8_t, 0x39);
    assert_cast(WP_INT64, int64_t, 0x1000001000000001, WP_FLOAT32, float, 0x1.000002p60F);
    assert_cast(WP_INT64, int64_t, 0x1000001000000000, WP_FLOAT32, float, 0x1p60F);
    assert_cast(WP_UINT64, uint64_t, 0x8080000000000001, WP_BFLOAT16, uint16_t, 0x5f01);
    assert_cast(WP_INT64, int64_t, 0x20000000000003, WP_FLOAT64, double, 0x20000000000004);
}

static void integers_saturate(void **state) {
    (void)state;
    assert_cast(WP_FLOAT32, float, 1e30F, WP_INT64, int64_t, INT64_MAX);
    assert_cast(WP_FLOAT64, double, -INFINITY, WP_INT64, int64_t, INT64_MIN);
    assert_cast(WP_FLOAT64, double, 0x1p64, WP_UINT64, uint64_t, UINT64_MAX);
    assert_cast(WP_FLOAT64, double, -3, WP_UINT8, uint8_t, 0);
    assert_cast(WP_FLOAT64, double, NAN, WP_INT32, int32_t, 0);
    assert_cast(WP_INT32, int32_t, -300, WP_INT8, int8_t, INT8_MIN);
    assert_cast(WP_UINT64, uint64_t, UINT64_MAX, WP_INT64, int64_t, INT64_MAX);
    assert_cast(WP_INT64, int64_t, INT64_MAX, WP_UINT64, uint64_t, INT64_MAX);
}

static void floats_become_the_nearest_even_integer(void **state) {
    (void)state;
    assert_cast(WP_FLOAT32, float, 2.5F, WP_INT8, int8_t, 2);
    assert_cast(WP_FLOAT32, float, -3.5F, WP_INT8, int8_t, -4);
    assert_cast(WP_FLOAT32, float, 0.25F, WP_BOOL, uint8_t, 1);
}

static void nothing_is_dropped_silently(void **state) {
    (void)state;
    float pair[2] = {1, 2};
    double wide[2] = {0};
    assert_fails(wp_dtype_convert(WP_COMPLEX64, pair, WP_FLOAT64, wide, 1, &test_error),
                 WP_UNSUPPORTED, "imaginary");
    assert_fails(wp_dtype_convert(WP_OPAQUE, pair, WP_UINT8, wide, 1, &test_error), WP_UNSUPPORTED,
                 "does not decode");
    assert_fails(wp_dtype_convert(0, pair, WP_UINT8, wide, 1, &test_error), WP_INVALID,
                 "no such dtype");
    assert_ok(wp_dtype_convert(WP_COMPLEX64, pair, WP_COMPLEX128, wide, 1, &test_error));
    assert_true(wide[0] == 1 && wide[1] == 2);
    assert_ok(wp_dtype_convert(WP_FLOAT32, pair + 1, WP_COMPLEX128, wide, 1, &test_error));
    assert_true(wide[0] == 2 && wide[1] == 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(values_are_rounded_once),
        cmocka_unit_test(integers_saturate),
        cmocka_unit_test(floats_become_the_nearest_even_integer),
        cmocka_unit_test(nothing_is_dropped_silently),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
