#include "base/checked.h"
#include "support/test.h"

#include <math.h>
#include <stdlib.h>

/* Pearson's test at five standard deviations, on both sides: counts that are too even would mean a
 * pattern too. */
static void assert_even(const uint32_t *counts, size_t cells) {
    double total = 0;
    for (size_t i = 0; i < cells; i++) {
        total += counts[i];
    }
    double expected = total / (double)cells;
    double statistic = 0;
    for (size_t i = 0; i < cells; i++) {
        statistic += (counts[i] - expected) * (counts[i] - expected) / expected;
    }
    double freedom = (double)cells - 1;
    if (!(fabs(statistic - freedom) < 5 * sqrt(2 * freedom))) {
        fail_msg("chi-square is %.1f with %.0f degrees of freedom", statistic, freedom);
    }
}

static void every_sample_comes_once_in_an_epoch(void **state) {
    (void)state;
    for (uint64_t count = 1; count < 70000; count += count < 300 ? 1 : count) {
        bool *seen = calloc(count, sizeof *seen);
        assert_non_null(seen);
        for (uint64_t position = 0; position < count; position++) {
            uint64_t index = wp_order_index(count, 3, count, position);
            assert_true(index < count && !seen[index]);
            seen[index] = true;
        }
        free(seen);
    }
    assert_int_equal(wp_order_index(0, 0, 0, 0), 0);
    assert_int_equal(wp_order_index(0, 0, 100, 1005), wp_order_index(0, 0, 100, 5));
}

/* Numbers the permutations of `count` samples from 0 to count! - 1. */
static size_t permutation_number(uint64_t seed, uint64_t epoch, size_t count) {
    uint64_t indices[8];
    size_t number = 0;
    for (size_t i = 0; i < count; i++) {
        indices[i] = wp_order_index(seed, epoch, count, i);
        size_t smaller = 0;
        for (size_t j = 0; j < i; j++) {
            smaller += indices[j] < indices[i];
        }
        number = number * (i + 1) + smaller;
    }
    return number;
}

static void all_orders_of_a_tiny_set_are_equally_likely(void **state) {
    (void)state;
    size_t orders = 1;
    for (size_t count = 2; count <= 6; count++) {
        orders *= count;
        uint32_t by_epoch[720] = {0};
        uint32_t by_seed[720] = {0};
        for (uint64_t i = 0; i < 60000; i++) {
            by_epoch[permutation_number(0, i, count)]++;
            by_seed[permutation_number(i, 0, count)]++;
        }
        assert_even(by_epoch, orders);
        assert_even(by_seed, orders);
    }
}

static void two_positions_of_a_small_set_are_independent(void **state) {
    (void)state;
    static const uint64_t cases[][2] = {{64, 1}, {65, 1}, {65, 8}, {128, 64}};
    for (size_t i = 0; i < WP_COUNT(cases); i++) {
        uint64_t count = cases[i][0];
        uint32_t *pairs = calloc(count * (count - 1), sizeof *pairs);
        assert_non_null(pairs);
        for (uint64_t epoch = 0; epoch < 200000; epoch++) {
            uint64_t first = wp_order_index(1, epoch, count, 0);
            uint64_t second = wp_order_index(1, epoch, count, cases[i][1]);
            pairs[first * (count - 1) + second - (second > first)]++;
        }
        assert_even(pairs, count * (count - 1));
        free(pairs);
    }
}

static void a_huge_set_is_mixed_within_and_across_epochs(void **state) {
    (void)state;
    const uint64_t count = 5000000000;
    const uint64_t part = count / 32;
    uint32_t neighbours[1024] = {0};
    uint32_t low_bits[1024] = {0};
    uint32_t epochs[1024] = {0};
    uint32_t places[1024] = {0};
    for (uint64_t i = 0; i < 100000; i++) {
        uint64_t one = wp_order_index(0, 0, count, 2 * i);
        uint64_t next = wp_order_index(0, 0, count, 2 * i + 1);
        neighbours[one / part * 32 + next / part]++;
        low_bits[one % 32 * 32 + next % 32]++;
        epochs[one / part * 32 + wp_order_index(0, 1, count, 2 * i) / part]++;
        uint64_t far = i * (count / 100000);
        places[far / part * 32 + wp_order_index(0, 0, count, far) / part]++;
    }
    assert_even(neighbours, 1024);
    assert_even(low_bits, 1024);
    assert_even(epochs, 1024);
    assert_even(places, 1024);
}

static void neighbouring_arguments_give_unrelated_seeds(void **state) {
    (void)state;
    uint32_t pairs[4][256] = {{0}};
    for (uint64_t i = 0; i < 40000; i++) {
        uint64_t first = wp_order_seed(0, 0, 2 * i, 0) % 16 * 16;
        pairs[0][first + wp_order_seed(1, 0, 2 * i, 0) % 16]++;
        pairs[1][first + wp_order_seed(0, 1, 2 * i, 0) % 16]++;
        pairs[2][first + wp_order_seed(0, 0, 2 * i + 1, 0) % 16]++;
        pairs[3][first + wp_order_seed(0, 0, 2 * i, 1) % 16]++;
    }
    for (size_t i = 0; i < 4; i++) {
        assert_even(pairs[i], 256);
    }
    assert_int_not_equal(wp_order_seed(1, 0, 0, 0), wp_order_seed(0, 1, 0, 0));
}

/* A change here breaks the exact resume of every existing run. The values come from a separate
 * implementation that shuffles a real table. */
static void the_order_never_changes(void **state) {
    (void)state;
    static const struct {
        uint64_t seed, epoch, count, first, second, last;
    } cases[] = {
        {0, 0, 10, 5, 6, 1},
        {7, 3, 64, 2, 36, 31},
        {7, 3, 65, 25, 39, 15},
        {42, 1, 1797, 608, 1599, 203},
        {1, 2, 5000000000, 2486772739, 3477347723, 4922881303},
        {UINT64_MAX, UINT64_MAX, UINT64_MAX, 2183909971549157775U, 18082117076051613733U,
         7960676845321713679U},
    };
    for (size_t i = 0; i < WP_COUNT(cases); i++) {
        uint64_t seed = cases[i].seed;
        uint64_t epoch = cases[i].epoch;
        uint64_t count = cases[i].count;
        assert_int_equal(wp_order_index(seed, epoch, count, 0), cases[i].first);
        assert_int_equal(wp_order_index(seed, epoch, count, 1), cases[i].second);
        assert_int_equal(wp_order_index(seed, epoch, count, count - 1), cases[i].last);
    }
    assert_int_equal(wp_order_seed(0, 0, 0, 0), 0x7d3ed32edbff2631);
    assert_int_equal(wp_order_seed(42, 3, 1000000, 2), 0x9c4aae2a6caebd8d);
}

static void assert_ranks_share_an_epoch(wp_order order) {
    uint64_t ranks = (uint64_t)order.world_size;
    wp_cursor cursor = {.epoch = 2};
    uint64_t expected = 0;
    for (uint64_t left = wp_order_batches(&order, 0); left > 0; left--) {
        assert_int_equal(wp_order_batches(&order, cursor.position), left);
        uint64_t indices[12][12];
        uint64_t positions[12][12];
        wp_cursor cursors[12] = {{0}};
        size_t sizes[12] = {0};
        for (order.rank = 0; order.rank < order.world_size; order.rank++) {
            int rank = order.rank;
            cursors[rank] = cursor;
            sizes[rank] = wp_order_next(&order, &cursors[rank], indices[rank], positions[rank]);
            assert_int_equal(sizes[rank], sizes[0]);
            assert_memory_equal(&cursors[rank], &cursors[0], sizeof cursor);
        }
        order.rank = 0;
        cursor = cursors[0];
        for (uint64_t i = 0; i < sizes[0] * ranks; i++, expected++) {
            assert_int_equal(positions[i % ranks][i / ranks], expected);
            assert_int_equal(indices[i % ranks][i / ranks],
                             wp_order_index(order.seed, 2, order.count, expected));
        }
    }
    assert_int_equal(expected, order.drop_last ? wp_round_down(order.count, 12)
                                               : wp_round_up(order.count, ranks));
    assert_int_equal(wp_order_next(&order, &cursor, NULL, NULL), 0);
    assert_int_equal(cursor.epoch, 3);
    assert_int_equal(cursor.position, 0);
}

static void any_number_of_ranks_sees_one_global_sequence(void **state) {
    (void)state;
    static const int worlds[] = {1, 2, 3, 4, 12};
    for (uint64_t count = 0; count < 40; count++) {
        for (size_t i = 0; i < 2 * WP_COUNT(worlds); i++) {
            assert_ranks_share_an_epoch((wp_order){.struct_size = sizeof(wp_order),
                                                   .seed = 5,
                                                   .count = count,
                                                   .batch_size = 12 / (uint64_t)worlds[i / 2],
                                                   .world_size = worlds[i / 2],
                                                   .shuffle = true,
                                                   .drop_last = i % 2});
        }
    }
}

static void without_a_shuffle_samples_come_in_turn(void **state) {
    (void)state;
    wp_order order = {.struct_size = sizeof order, .count = 10, .batch_size = 4};
    wp_cursor cursor = {.position = 7};
    uint64_t indices[4];
    assert_int_equal(wp_order_next(&order, &cursor, indices, NULL), 3);
    assert_memory_equal(indices, ((uint64_t[]){7, 8, 9}), 3 * sizeof *indices);

    order.rank = 1;
    assert_int_equal(wp_order_batches(&order, 0), 0);
    order = (wp_order){.struct_size = sizeof order, .count = 10};
    assert_int_equal(wp_order_batches(&order, 0), 0);
}

static void the_generator_matches_the_published_algorithms(void **state) {
    (void)state;
    wp_random random = {{1, 2, 3, 4}};
    static const uint64_t expected[] = {11520, 0, 1509978240, 1215971899390074240};
    for (size_t i = 0; i < WP_COUNT(expected); i++) {
        assert_int_equal(wp_random_next(&random), expected[i]);
    }
    wp_random_seed(&random, 0);
    assert_int_equal(random.state[0], 0xe220a8397b1dcdaf);
    wp_random unseeded = {{0}};
    assert_int_equal(wp_random_next(&unseeded), wp_random_next(&random));
}

static void draws_are_unbiased(void **state) {
    (void)state;
    wp_random random;
    wp_random_seed(&random, 9);
    /* With this bound, a remainder favours the low third and scaling favours multiples of 3. */
    const uint64_t third = UINT64_C(1) << 62U;
    uint32_t integers[9] = {0};
    uint32_t reals[100] = {0};
    for (int i = 0; i < 50000; i++) {
        uint64_t draw = wp_random_below(&random, 3 * third);
        integers[draw / third * 3 + draw % 3]++;
        reals[(size_t)(wp_random_uniform(&random) * 100)]++;
    }
    assert_even(integers, 9);
    assert_even(reals, 100);
    assert_int_equal(wp_random_below(&random, 0), 0);
}

static void a_stream_gives_each_sample_once_from_one_window_after_another(void **state) {
    (void)state;
    for (uint64_t shape = 0; shape < 3000; shape++) {
        const wp_stream stream = {.struct_size = sizeof stream,
                                  .seed = shape,
                                  .count = 1 + shape % 149,
                                  .virtual_shards = shape % 7,
                                  .window_samples = shape % 11,
                                  .turn_samples = shape % 5};
        bool seen[149] = {0};
        wp_stream_place last[7] = {0};
        for (uint64_t position = 0; position < stream.count; position++) {
            wp_stream_place place = wp_stream_locate(&stream, 1, position);
            uint64_t sample = place.window_start + place.index;
            assert_true(place.index < place.window_samples && sample < stream.count);
            assert_false(seen[sample]);
            seen[sample] = true;
            wp_stream_place *before = &last[place.virtual_shard];
            if (before->window_samples && before->window_start != place.window_start) {
                assert_int_equal(place.window_start, before->window_start + before->window_samples);
            }
            *before = place;
        }
    }
}

static void a_streams_order_never_changes(void **state) {
    (void)state;
    wp_stream stream = {sizeof stream, 7, 5000000000, 64, 1000, 32};
    wp_stream_place place = wp_stream_locate(&stream, 2, 4000000100);
    assert_int_equal(place.virtual_shard, 3);
    assert_int_equal(place.window_start, 296875072);
    assert_int_equal(place.index, 886);
    stream.count = 0;
    assert_int_equal(wp_stream_locate(&stream, 0, 0).window_samples, 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_sample_comes_once_in_an_epoch),
        cmocka_unit_test(all_orders_of_a_tiny_set_are_equally_likely),
        cmocka_unit_test(two_positions_of_a_small_set_are_independent),
        cmocka_unit_test(a_huge_set_is_mixed_within_and_across_epochs),
        cmocka_unit_test(neighbouring_arguments_give_unrelated_seeds),
        cmocka_unit_test(the_order_never_changes),
        cmocka_unit_test(any_number_of_ranks_sees_one_global_sequence),
        cmocka_unit_test(without_a_shuffle_samples_come_in_turn),
        cmocka_unit_test(the_generator_matches_the_published_algorithms),
        cmocka_unit_test(draws_are_unbiased),
        cmocka_unit_test(a_stream_gives_each_sample_once_from_one_window_after_another),
        cmocka_unit_test(a_streams_order_never_changes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
