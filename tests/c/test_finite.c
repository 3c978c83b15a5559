/* NaN and infinities are found in every floating type, wherever they lie. */
#include "format/tensor.h"
#include "support/test.h"

#include <math.h>

static unsigned holds(wp_dtype dtype, const void *data, size_t size) {
    unsigned found = 0;
    wp_hash hash = wp_hash_values(dtype, data, size, &found);
    assert_true(wp_hash_equal(hash, wp_hash_bytes(data, size)));
    return found;
}

static void every_value_of_the_narrow_types_is_judged_as_its_cast_is(void **state) {
    (void)state;
    for (wp_dtype dtype = WP_BOOL; dtype < WP_OPAQUE; dtype++) {
        size_t bytes = wp_dtype_bytes(dtype);
        for (uint32_t bits = 0; bytes <= 2 && bits < 1U << (8 * bytes); bits++) {
            double value = 0;
            assert_ok(wp_dtype_convert(dtype, &bits, WP_FLOAT64, &value, 1, &test_error));
            assert_int_equal(holds(dtype, &bits, bytes), isnan(value)   ? WP_HAS_NAN
                                                         : isinf(value) ? WP_HAS_INFINITY
                                                                        : WP_FINITE);
        }
    }
}

static void one_bad_element_is_found_at_any_place(void **state) {
    (void)state;
    enum { COUNT = 9001 };
    static float floats[COUNT];
    static double doubles[COUNT];
    static const double values[] = {-3e38, INFINITY, -INFINITY, NAN, -NAN};
    static const unsigned expected[] = {WP_FINITE, WP_HAS_INFINITY, WP_HAS_INFINITY, WP_HAS_NAN,
                                        WP_HAS_NAN};
    for (size_t at = 0; at < COUNT; at += 45) {
        for (size_t i = 0; i < sizeof values / sizeof *values; i++) {
            floats[at] = (float)(doubles[at] = values[i]);
            assert_int_equal(holds(WP_FLOAT32, floats, sizeof floats), expected[i]);
            assert_int_equal(holds(WP_FLOAT64, doubles, sizeof doubles), expected[i]);
            assert_int_equal(holds(WP_INT32, floats, sizeof floats), WP_FINITE);
            floats[at] = (float)(doubles[at] = 1);
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_value_of_the_narrow_types_is_judged_as_its_cast_is),
        cmocka_unit_test(one_bad_element_is_found_at_any_place),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
