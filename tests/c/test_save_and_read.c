/* One-shot saves and the reader: every dtype, odd shapes, strides, slices and refusals. */
#include "support/job.h"

#include <stdlib.h>
#include <string.h>

enum { DEPTH = 5, ROWS = 611, COLUMNS = 503, ELEMENTS = DEPTH * ROWS * COLUMNS };

static const int64_t cube_shape[] = {DEPTH, ROWS, COLUMNS};
static uint32_t cube[ELEMENTS];
static uint32_t result[ELEMENTS];
static wp_node *tree;
static wp_reader *reader;

static int enter(void **state) {
    for (uint32_t i = 0; i < ELEMENTS; i++) {
        cube[i] = i * 2654435761U;
    }
    tree = wp_node_new(WP_DICT);
    return job_enter(state);
}

static int leave(void **state) {
    wp_node_free(tree);
    wp_reader_close(reader);
    reader = NULL;
    return job_leave(state);
}

static void add(const char *name, wp_tensor tensor) {
    wp_node *leaf = NULL;
    assert_ok(wp_node_new_tensor(&tensor, &leaf, &test_error));
    assert_ok(wp_node_put(tree, name, leaf, &test_error));
}

static void save_and_open(void) {
    assert_ok(wp_save("saved", tree, NULL, &test_error));
    assert_ok(wp_reader_open("saved", NULL, &reader, &test_error));
    assert_ok(wp_reader_verify(reader, NULL, &test_error));
    assert_true(wp_node_equal(wp_reader_tree(reader), tree));
}

static void save_cube(void) {
    add("cube", (wp_tensor){WP_UINT32, 3, cube_shape, .data = cube});
    save_and_open();
}

static wp_status read_one(const char *name, const int64_t *start, wp_tensor target) {
    wp_read read = {.start = start, .target = target};
    assert_ok(wp_reader_find(reader, name, &read.entry, &test_error));
    return wp_reader_read(reader, &read, 1, &job.io, &test_error);
}

static void every_dtype_keeps_its_bits_in_every_kind_of_shape(void **state) {
    (void)state;
    static const struct {
        int ndim;
        int64_t shape[3];
        size_t count;
    } kinds[] = {{0, {0}, 1}, {1, {0}, 0}, {3, {4, 0, 2}, 0}, {1, {7}, 7}, {3, {3, 1, 5}, 15}};
    enum { KINDS = sizeof kinds / sizeof *kinds };
    for (int reading = 0; reading < 2; reading++) {
        for (int i = WP_BOOL * KINDS; i < WP_OPAQUE * KINDS; i++) {
            wp_tensor tensor = {i / KINDS, kinds[i % KINDS].ndim, kinds[i % KINDS].shape,
                                .data = (reading ? result : cube) + 64 * i};
            const char *name = text_of("%s %d", wp_dtype_name(tensor.dtype), i % KINDS);
            size_t size = kinds[i % KINDS].count * wp_dtype_bytes(tensor.dtype);
            if (reading) {
                assert_ok(read_one(name, NULL, tensor));
                assert_memory_equal(tensor.data, cube + 64 * i, size);
                assert_int_equal(((uint8_t *)tensor.data)[size], 0);
            } else {
                add(name, tensor);
            }
        }
        if (!reading) {
            save_and_open();
            memset(result, 0, sizeof result);
        }
    }
}

static void a_type_that_is_not_decoded_keeps_its_name_and_bytes(void **state) {
    (void)state;
    const int64_t shape[] = {2, 32};
    add("q", (wp_tensor){WP_OPAQUE, 2, shape, cube, .opaque_type = "q4_0", .opaque_bytes = 36});
    save_and_open();
    assert_string_equal(wp_reader_entry(reader, 0)->dtype_name, "q4_0");
    assert_int_equal(wp_reader_entry(reader, 0)->size_bytes, 36);
    assert_ok(wp_reader_read_bytes(reader, 0, 0, result, 36, &test_error));
    assert_memory_equal(result, cube, 36);
}

static void a_state_of_only_empty_tensors_is_saved(void **state) {
    (void)state;
    add("empty", (wp_tensor){WP_FLOAT32, 1, (int64_t[]){0}, .data = NULL});
    save_and_open();
    assert_int_equal(wp_reader_entry(reader, 0)->size_bytes, 0);
}

static void strided_memory_is_stored_in_c_order_and_restored_to_any_strides(void **state) {
    (void)state;
    const int64_t shape[] = {COLUMNS, DEPTH, ROWS};
    const int64_t strides[] = {4, 4L * ROWS * COLUMNS, 4L * COLUMNS};
    add("turned", (wp_tensor){WP_UINT32, 3, shape, cube, .strides_bytes = strides});
    add("reversed",
        (wp_tensor){WP_UINT32, 1, (int64_t[]){3}, cube + 4, .strides_bytes = (int64_t[]){-8}});
    add("repeated",
        (wp_tensor){WP_UINT32, 1, (int64_t[]){2}, cube + 1, .strides_bytes = (int64_t[]){0}});
    save_and_open();
    assert_memory_equal(wp_reader_entry(reader, 0)->order, ((uint8_t[]){1, 2, 0}), 3);

    assert_ok(wp_reader_read_bytes(reader, 0, 0, result, sizeof result, &test_error));
    for (int i = 0; i < ELEMENTS; i += 97) {
        assert_int_equal(result[i], cube[i % (DEPTH * ROWS) * COLUMNS + i / (DEPTH * ROWS)]);
    }
    assert_ok(read_one("turned", NULL,
                       (wp_tensor){WP_UINT32, 3, shape, result, .strides_bytes = strides}));
    assert_true(memcmp(result, cube, sizeof cube) == 0);

    assert_ok(wp_reader_read_bytes(reader, 1, 0, result, 12, &test_error));
    assert_ok(wp_reader_read_bytes(reader, 2, 0, result + 3, 8, &test_error));
    assert_memory_equal(result, ((uint32_t[]){cube[4], cube[2], cube[0], cube[1], cube[1]}), 20);
}

static void tied_tensors_are_stored_once(void **state) {
    (void)state;
    add("embedding", (wp_tensor){WP_UINT32, 3, cube_shape, .data = cube});
    add("head", (wp_tensor){WP_UINT32, 3, cube_shape, .data = cube});
    add("first row", (wp_tensor){WP_UINT32, 1, (int64_t[]){COLUMNS}, .data = cube});
    save_and_open();
    assert_int_equal(wp_reader_entry(reader, 1)->stored_as, 0);
    assert_int_equal(wp_reader_entry(reader, 2)->stored_as, 2);
    assert_in_range(wp_reader_checkpoint(reader)->size_bytes, sizeof cube, sizeof cube + 50000);
    assert_ok(read_one("head", NULL, (wp_tensor){WP_UINT32, 3, cube_shape, .data = result}));
    assert_true(memcmp(result, cube, sizeof cube) == 0);
}

static void any_slice_can_be_read(void **state) {
    (void)state;
    wp_random random;
    wp_random_seed(&random, 1);
    save_cube();
    for (int trial = 0; trial < 40; trial++) {
        int64_t start[3];
        int64_t shape[3];
        for (int d = 0; d < 3; d++) {
            bool whole = wp_random_below(&random, 3) == 0;
            start[d] = whole ? 0 : (int64_t)wp_random_below(&random, cube_shape[d]);
            int64_t rest = cube_shape[d] - start[d];
            shape[d] = whole ? rest : (int64_t)wp_random_below(&random, rest + 1);
        }
        job.io.threads = 1 + trial % 4;
        assert_ok(read_one("cube", start, (wp_tensor){WP_UINT32, 3, shape, .data = result}));
        for (int64_t row = 0; row < shape[0] * shape[1]; row++) {
            int64_t from = (start[0] + row / shape[1]) * ROWS + start[1] + row % shape[1];
            assert_true(memcmp(result + row * shape[2], cube + from * COLUMNS + start[2],
                               shape[2] * sizeof *cube) == 0);
        }
    }
}

static void a_partial_read_is_verified_and_needs_only_its_own_part(void **state) {
    (void)state;
    save_cube();
    flip_bits("saved/" JOB_DATA, -1, 1);
    assert_ok(wp_reader_read_bytes(reader, 0, 40, result, 8, &test_error));
    assert_memory_equal(result, cube + 10, 8);
    assert_fails(wp_reader_read_bytes(reader, 0, sizeof cube - 8, result, 4, &test_error),
                 WP_CORRUPT, "cube");
}

static void one_bad_request_stops_a_read_before_any_target_changes(void **state) {
    (void)state;
    const int64_t one[] = {1, 1, 1};
    const wp_tensor corner = {WP_UINT32, 3, one, .data = result};
    const wp_read bad[] = {
        {1, (int64_t[]){0, 0, 0}, corner},
        {0, NULL, corner},
        {0, (int64_t[]){0, ROWS, 0}, corner},
        {0, (int64_t[]){0, -1, 0}, corner},
        {0, (int64_t[]){0, 0, INT64_MAX}, corner},
        {0, (int64_t[]){0, 0, 0}, {WP_INT32, 3, one, .data = result}},
        {0, (int64_t[]){0, 0, 0}, {WP_UINT32, 2, one, .data = result}},
    };
    save_cube();
    for (size_t i = 0; i < sizeof bad / sizeof *bad; i++) {
        const wp_read reads[] = {{0, one, corner}, bad[i]};
        result[0] = 7;
        wp_status status = wp_reader_read(reader, reads, 2, NULL, &test_error);
        assert_true(status == WP_INVALID || status == WP_MISMATCH);
        assert_int_equal(result[0], 7);
    }
    assert_fails(wp_reader_read_bytes(reader, 0, sizeof cube, result, 4, &test_error), WP_INVALID,
                 "range");
    assert_fails(wp_reader_find(reader, "cub", &(size_t){0}, &test_error), WP_NOT_FOUND, "cube");
}

static void a_save_replaces_a_checkpoint_or_an_empty_folder_and_nothing_else(void **state) {
    (void)state;
    int64_t version = 0;
    run_shell("mkdir empty notes && echo mine > notes/a && echo mine > file");
    job_train_to(1);
    for (int64_t i = 1; i <= 2; i++) {
        assert_ok(job_save_to("empty/", i));
        assert_ok(job_save_to("new/folders/best", i));
        assert_ok(job_load_from("empty", &version));
        assert_int_equal(version, i);
    }
    assert_fails(job_save_to("notes", 1), WP_EXISTS, "notes");
    assert_fails(job_save_to("file", 1), WP_EXISTS, "file");
    assert_fails(job_save_to("run", 1), WP_EXISTS, "run");

    put_text_file("empty/a", "mine\n");
    (void)job_save_to("empty", 3);
    run_shell("grep -qx mine file && grep -qx mine notes/a && grep -qx mine empty/a");
    assert_int_equal(count_matches("*") + count_matches(".[!.]*"), 5);
}

static void a_tree_with_no_tensor_is_refused(void **state) {
    (void)state;
    assert_ok(wp_node_put(tree, "step", wp_node_new_integer(1), &test_error));
    assert_fails(wp_save("saved", tree, NULL, &test_error), WP_INVALID, "tensor");
    assert_false(path_exists("saved"));
}

static bool cancel(void *context, uint64_t done_bytes, uint64_t total_bytes) {
    (void)context;
    assert_true(done_bytes <= total_bytes && total_bytes >= sizeof cube);
    return false;
}

static void long_work_can_be_cancelled_and_leaves_nothing_behind(void **state) {
    (void)state;
    save_cube();
    job.io.progress = cancel;
    wp_save_options options = {.struct_size = sizeof options, .step = 5, .io = &job.io};
    assert_fails(wp_save("saved", tree, &options, &test_error), WP_CANCELLED, "");
    assert_fails(wp_reader_verify(reader, &job.io, &test_error), WP_CANCELLED, "");
    assert_int_equal(count_matches("*") + count_matches(".[!.]*"), 1);
    job.io.progress = NULL;
    assert_ok(job_verify("saved"));
}

#define tree_test(test) cmocka_unit_test_setup_teardown(test, enter, leave)

int main(void) {
    const struct CMUnitTest tests[] = {
        tree_test(every_dtype_keeps_its_bits_in_every_kind_of_shape),
        tree_test(a_type_that_is_not_decoded_keeps_its_name_and_bytes),
        tree_test(a_state_of_only_empty_tensors_is_saved),
        tree_test(strided_memory_is_stored_in_c_order_and_restored_to_any_strides),
        tree_test(tied_tensors_are_stored_once),
        tree_test(any_slice_can_be_read),
        tree_test(a_partial_read_is_verified_and_needs_only_its_own_part),
        tree_test(one_bad_request_stops_a_read_before_any_target_changes),
        tree_test(a_save_replaces_a_checkpoint_or_an_empty_folder_and_nothing_else),
        tree_test(a_tree_with_no_tensor_is_refused),
        tree_test(long_work_can_be_cancelled_and_leaves_nothing_behind),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
