/* Reading arrays of any strides, against a loop that fetches one element at a time. */
#include "source/common/strided.h"

#include "base/checked.h"
#include "support/test.h"

#include <stdlib.h>
#include <string.h>

enum { STORED_BYTES = 40 << 20 };

static uint8_t *stored;
static wp_random generator;

static int fill_storage(void **state) {
    (void)state;
    wp_random_seed(&generator, 1);
    stored = malloc(STORED_BYTES);
    for (size_t at = 0; stored && at < STORED_BYTES; at += sizeof(uint64_t)) {
        uint64_t bits = wp_random_next(&generator);
        memcpy(stored + at, &bits, sizeof bits);
    }
    return !stored;
}

static int free_storage(void **state) {
    (void)state;
    free(stored);
    return 0;
}

static wp_strided array_of(wp_element element, int ndim, const int64_t *shape,
                           const int64_t *strides) {
    wp_strided array = {.region = wp_region_of_memory("memory", stored, STORED_BYTES),
                        .element = element,
                        .ndim = ndim,
                        .shape = shape,
                        .strides = strides,
                        .size_bytes = element.size_bytes};
    for (int d = 0; d < ndim; d++) {
        array.size_bytes *= (uint64_t)shape[d];
    }
    return array;
}

static void expect_range(const wp_strided *array, wp_strided_cache *cache, uint64_t offset,
                         size_t size) {
    uint8_t *got = malloc(size);
    assert_non_null(got);
    assert_ok(wp_strided_read(array, cache, offset, got, size, &test_error));
    size_t width = array->element.size_bytes;
    size_t wrong = 0;
    for (uint64_t at = offset; at < offset + size;) {
        uint64_t index = at / width;
        uint64_t position = 0;
        for (int d = array->ndim - 1; d >= 0; d--) {
            position += index % (uint64_t)array->shape[d] * (uint64_t)array->strides[d];
            index /= (uint64_t)array->shape[d];
        }
        size_t piece = wp_min(width - at % width, offset + size - at);
        wrong += memcmp(got + (at - offset), stored + position * width + at % width, piece) != 0;
        at += piece;
    }
    free(got);
    assert_int_equal(wrong, 0);
}

static void any_strides_give_the_elements_in_c_order(void **state) {
    (void)state;
    static const wp_dtype dtypes[] = {WP_UINT8, WP_FLOAT16, WP_FLOAT32, WP_INT64, WP_COMPLEX128};
    /* From broadcast and overlapping, through gaps that are read over, to gaps that are not. */
    static const uint64_t reaches[] = {1, 3, 30, 600, 40000};
    for (int trial = 0; trial < 1000; trial++) {
        int64_t shape[5];
        int64_t strides[5];
        int ndim = (int)wp_random_below(&generator, 6);
        for (int d = 0; d < ndim; d++) {
            shape[d] = 1 + (int64_t)wp_random_below(&generator, 9);
            strides[d] =
                (int64_t)wp_random_below(&generator, reaches[wp_random_below(&generator, 5)]);
        }
        wp_element element = wp_element_of(dtypes[trial % 5], false);
        wp_strided array = array_of(element, ndim, shape, strides);
        wp_strided_cache cache = {0};
        uint64_t count = array.size_bytes / element.size_bytes;
        uint64_t first = wp_random_below(&generator, count);
        expect_range(&array, &cache, 0, array.size_bytes);
        expect_range(&array, &cache, first * element.size_bytes,
                     (1 + wp_random_below(&generator, count - first)) * element.size_bytes);
        wp_strided_cache_free(&cache);
    }
}

static void an_array_larger_than_the_cache_is_read_in_pieces_or_at_once(void **state) {
    (void)state;
    const int64_t shape[] = {131, 127, 149};
    const int64_t strides[] = {1, 131 * 149, 131};
    wp_strided array = array_of(wp_element_of(WP_COMPLEX128, false), 3, shape, strides);
    wp_strided_cache cache = {0};
    expect_range(&array, &cache, 16 * 1001, array.size_bytes - 16 * 3003);
    assert_int_equal(cache.capacity, 0);
    for (uint64_t at = 0; at < array.size_bytes; at += 3 * WP_MIB) {
        expect_range(&array, &cache, at, wp_min(3 * WP_MIB, array.size_bytes - at));
    }
    assert_in_range(cache.capacity, 1, 32 * WP_MIB);
    wp_strided_cache_free(&cache);
}

static void opaque_elements_can_be_cut_through(void **state) {
    (void)state;
    const int64_t shape[] = {5, 4};
    const int64_t strides[] = {1, 5};
    wp_strided array =
        array_of((wp_element){.dtype = WP_OPAQUE, .size_bytes = 7}, 2, shape, strides);
    wp_strided_cache cache = {0};
    expect_range(&array, &cache, 3, 100);
    wp_strided_cache_free(&cache);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_strides_give_the_elements_in_c_order),
        cmocka_unit_test(an_array_larger_than_the_cache_is_read_in_pieces_or_at_once),
        cmocka_unit_test(opaque_elements_can_be_cut_through),
    };
    return cmocka_run_group_tests(tests, fill_storage, free_storage);
}
