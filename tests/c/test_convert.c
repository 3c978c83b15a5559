/* Carrying matches out: into memory, and into files on a disk that fails. */
#include "base/checked.h"
#include "os/path.h"
#include "os/sys.h"
#include "support/models.h"
#include "support/test.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

static void put(wp_node *dict, const char *name, wp_tensor tensor) {
    wp_node *node;
    assert_ok(wp_node_new_tensor(&tensor, &node, &test_error));
    assert_ok(wp_node_put(dict, name, node, &test_error));
}

static wp_tensor matrix(wp_dtype dtype, void *data, const int64_t *shape) {
    return (wp_tensor){.dtype = dtype, .ndim = 2, .shape = shape, .data = data};
}

static wp_reader *wrap(wp_node *tree) {
    wp_reader *reader;
    assert_ok(wp_reader_wrap(tree, "memory", &reader, &test_error));
    return reader;
}

static wp_reader *wrap_one(const char *name, wp_tensor tensor) {
    wp_node *tree = wp_node_new(WP_DICT);
    put(tree, name, tensor);
    return wrap(tree);
}

/* Closes both readers. */
static wp_status load(wp_reader *source, wp_reader *target, const char *rule_file,
                      const wp_io *io) {
    wp_rules *rules = rules_of(rule_file);
    wp_match *match;
    assert_ok(wp_match_new(source, target, rules, &match, &test_error));
    assert_ok(wp_match_check(match, true, WP_SYNTAX_FILE, &test_error));
    wp_status status = wp_match_load(match, io, &test_error);
    wp_match_free(match);
    wp_rules_free(rules);
    wp_reader_close(source);
    wp_reader_close(target);
    return status;
}

static int32_t six[6] = {1, 2, 3, 4, 5, 6};

static wp_reader *two_by_three(void) {
    return wrap_one("w", matrix(WP_INT32, six, (int64_t[]){2, 3}));
}

static void a_transposed_cast_fills_a_strided_target(void **state) {
    (void)state;
    int16_t got[12] = {0};
    wp_tensor target = matrix(WP_INT16, got, (int64_t[]){3, 2});
    target.strides_bytes = (int64_t[]){8, 4};
    assert_ok(load(two_by_three(), wrap_one("w", target), "w transpose cast", NULL));
    assert_memory_equal(got, ((int16_t[]){1, 0, 4, 0, 2, 0, 5, 0, 3, 0, 6, 0}), sizeof got);
}

/* The token is the address of a matrix with two columns. */
static wp_status copy_to_device(void *context, const wp_transfer *items, size_t count,
                                wp_error *error) {
    (void)error;
    for (const wp_transfer *item = items; item < items + count; item++) {
        assert_true(item->start[1] == 0 && item->shape[1] == 2);
        memcpy((int32_t *)item->token + 2 * item->start[0], item->host, item->size_bytes);
        ++*(int *)context;
    }
    return WP_OK;
}

static void a_shard_gets_its_slice_of_the_transposed_tensor(void **state) {
    (void)state;
    for (int on_device = 0; on_device < 2; on_device++) {
        int32_t got[4] = {0};
        int transfers = 0;
        wp_tensor target = matrix(WP_INT32, got, (int64_t[]){2, 2});
        target.flags = on_device ? WP_INDIRECT : 0;
        target.placement = WP_SHARDED;
        target.full_shape = (int64_t[]){3, 2};
        target.start = (int64_t[]){1, 0};
        wp_io io = {.struct_size = sizeof io, .context = &transfers, .transfer = copy_to_device};
        assert_ok(load(two_by_three(), wrap_one("w", target), "w transpose", &io));
        assert_memory_equal(got, ((int32_t[]){2, 5, 3, 6}), sizeof got);
        assert_int_equal(transfers, on_device);
    }
}

static void a_tensor_larger_than_the_buffer_is_cast_in_pieces(void **state) {
    (void)state;
    enum { ROWS = 2100, COLUMNS = 2003 };
    int32_t *given = malloc(sizeof *given * ROWS * COLUMNS);
    int64_t *got = calloc((size_t)ROWS * COLUMNS, sizeof *got);
    for (int i = 0; i < ROWS * COLUMNS; i++) {
        given[i] = i;
    }
    assert_ok(load(wrap_one("w", matrix(WP_INT32, given, (int64_t[]){ROWS, COLUMNS})),
                   wrap_one("w", matrix(WP_INT64, got, (int64_t[]){COLUMNS, ROWS})),
                   "w transpose cast", NULL));
    size_t wrong = 0;
    for (int i = 0; i < ROWS * COLUMNS; i++) {
        wrong += got[i] != i % ROWS * COLUMNS + i / ROWS;
    }
    assert_int_equal(wrong, 0);
    free(given);
    free(got);
}

static wp_reader *pair_of(void *first, void *second) {
    wp_node *tree = wp_node_new(WP_DICT);
    put(tree, "w", matrix(WP_INT32, first, (int64_t[]){2, 3}));
    put(tree, "head", matrix(WP_INT32, second, (int64_t[]){2, 3}));
    return wrap(tree);
}

static void a_tied_target_needs_one_source_or_equal_ones(void **state) {
    (void)state;
    int32_t other[6] = {1, 2, 3, 4, 5, 7};
    int32_t got[6] = {0};
    assert_fails(load(pair_of(six, other), pair_of(got, got), "", NULL), WP_MISMATCH,
                 "w and head differ");
    assert_int_equal(got[0], 0);
    assert_ok(load(pair_of(six, other), pair_of(got, got), "skip w", NULL));
    assert_memory_equal(got, other, sizeof got);
    other[5] = 6;
    assert_ok(load(pair_of(six, other), pair_of(got, got), "", NULL));
    assert_memory_equal(got, six, sizeof got);
}

/* Converts to a checkpoint, and compares its tree as people read it. Closes the source. */
static void check_tree(wp_reader *source, const char *rule_file, const char *expected) {
    wp_rules *rules = rules_of(rule_file);
    wp_convert_options options = {.struct_size = sizeof options, .rules = rules, .overwrite = true};
    wp_reader *result;
    char text[512];
    assert_ok(wp_convert(source, "out", &options, &test_error));
    assert_ok(wp_reader_open("out", NULL, &result, &test_error));
    wp_node_format(wp_reader_tree(result), text, sizeof text);
    assert_string_equal(text, expected);
    wp_reader_close(result);
    wp_rules_free(rules);
    wp_reader_close(source);
}

static wp_reader *nested(void) {
    wp_tensor scalar = {.dtype = WP_INT8, .data = six};
    wp_node *tree = wp_node_new(WP_DICT);
    wp_node *moments = wp_node_new(WP_DICT);
    wp_node *state = wp_node_new(WP_DICT);
    wp_node *pair = wp_node_new(WP_TUPLE);
    put(moments, "m", scalar);
    assert_ok(wp_node_insert(state, wp_node_new_integer(0), moments, &test_error));
    assert_ok(wp_node_append(pair, wp_node_new_integer(1), &test_error));
    assert_ok(wp_node_append(pair, wp_node_new_integer(2), &test_error));
    put(tree, "w", scalar);
    assert_ok(wp_node_put(tree, "s", state, &test_error));
    assert_ok(wp_node_put(tree, "t", pair, &test_error));
    return wrap(tree);
}

static void a_converted_checkpoint_keeps_its_structure(void **state) {
    (void)state;
    check_tree(nested(), "", "{\"w\": int8[], \"s\": {0: {\"m\": int8[]}}, \"t\": (1, 2)}");
    check_tree(nested(), "skip s/* t/0", "{\"w\": int8[], \"t\": (None, 2)}");
    check_tree(nested(), "subtree s", "{0: {\"m\": int8[]}}");
    check_tree(nested(), "skip t/*\nw -> a/b\ns/0/* -> s/fc/*",
               "{\"a/b\": int8[], \"s\": {\"fc\": {\"m\": int8[]}}}");
    check_tree(nested(), "skip t/0\nt/1 -> s/0/n",
               "{\"w\": int8[], \"s\": {0: {\"m\": int8[], \"n\": 2}}}");
}

static int calls_left;

static bool strikes(void) {
    errno = EIO;
    return calls_left-- == 0;
}

static ssize_t failing_pwrite(int fd, const void *data, size_t size, off_t offset) {
    return strikes() ? -1 : wp_sys_posix.pwrite(fd, data, size, offset);
}

static int failing_fsync(int fd) {
    return strikes() ? -1 : wp_sys_posix.fsync(fd);
}

static int failing_rename(const char *from, const char *to, unsigned flags) {
    return strikes() ? -1 : wp_sys_posix.rename(from, to, flags);
}

/* The first element of both tensors, which must agree, or 0 if there is no model. */
static int32_t stored_value(const char *path) {
    wp_reader *reader;
    int32_t values[2];
    if (wp_reader_open(path, NULL, &reader, NULL) != WP_OK) {
        return 0;
    }
    assert_ok(wp_reader_read_bytes(reader, 0, 0, &values[0], sizeof *values, &test_error));
    assert_ok(wp_reader_read_bytes(reader, 1, 0, &values[1], sizeof *values, &test_error));
    assert_int_equal(values[0], values[1]);
    wp_reader_close(reader);
    return values[0];
}

static size_t count_names(const char *folder) {
    wp_folder_names list = {0};
    assert_ok(wp_folder_list(folder, &list, &test_error));
    size_t count = list.count;
    wp_folder_names_free(&list);
    return count;
}

static wp_status write_value(const char *path, int32_t value, uint64_t shard_bytes,
                             int failing_call) {
    int32_t data[6] = {value};
    wp_reader *source = pair_of(data, data);
    wp_convert_options options = {
        .struct_size = sizeof options, .shard_bytes = shard_bytes, .overwrite = true};
    wp_sys_calls failing = wp_sys_posix;
    failing.pwrite = failing_pwrite;
    failing.fsync = failing_fsync;
    failing.rename = failing_rename;
    calls_left = failing_call;
    wp_sys = &failing;
    wp_status status = wp_convert(source, path, &options, &test_error);
    wp_sys = &wp_sys_posix;
    wp_reader_close(source);
    assert_int_equal(status, failing_call >= 0 && calls_left < 0 ? WP_STORAGE : WP_OK);
    return status;
}

static void a_failed_write_leaves_the_old_or_the_new(void **state) {
    (void)state;
    static const char *const paths[] = {"out.safetensors", "out.npz", "shards"};
    for (size_t i = 0; i < WP_COUNT(paths); i++) {
        uint64_t shard_bytes = i == 2;
        wp_status status = WP_STORAGE;
        for (int call = 0; status != WP_OK; call++) {
            write_value(paths[i], 1, shard_bytes, -1);
            assert_int_equal(count_names("."), i + 1);
            status = write_value(paths[i], 2, shard_bytes, call);
            assert_in_range(stored_value(paths[i]), status == WP_OK ? 2 : 1, 2);
            /* After a swap that may not be durable, the old folder stays until the next write. */
            bool stays = shard_bytes && status != WP_OK && stored_value(paths[i]) == 2;
            assert_int_equal(count_names("."), i + 1 + stays);
        }
    }
}

static void shards_join_a_folder_whole_or_not_at_all(void **state) {
    (void)state;
    wp_status status = WP_STORAGE;
    for (int call = 0; status != WP_OK; call++) {
        assert_ok(wp_folder_create("model", &test_error));
        status = write_value("model", 2, 1, call);
        assert_int_equal(count_names("model"), status == WP_OK || stored_value("model") ? 3 : 0);
        remove_tree("model");
    }
}

static bool refuse(void *context, uint64_t done_bytes, uint64_t total_bytes) {
    (void)context;
    assert_true(done_bytes <= total_bytes);
    return false;
}

static void a_cancelled_conversion_leaves_nothing(void **state) {
    (void)state;
    wp_reader *source = two_by_three();
    wp_io io = {.struct_size = sizeof io, .progress = refuse};
    wp_convert_options options = {.struct_size = sizeof options, .io = &io};
    assert_fails(wp_convert(source, "out.npz", &options, &test_error), WP_CANCELLED, "Interrupted");
    assert_int_equal(count_names("."), 0);
    wp_reader_close(source);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_transposed_cast_fills_a_strided_target),
        cmocka_unit_test(a_shard_gets_its_slice_of_the_transposed_tensor),
        cmocka_unit_test(a_tensor_larger_than_the_buffer_is_cast_in_pieces),
        cmocka_unit_test(a_tied_target_needs_one_source_or_equal_ones),
        test_in_scratch(a_converted_checkpoint_keeps_its_structure),
        test_in_scratch(a_failed_write_leaves_the_old_or_the_new),
        test_in_scratch(shards_join_a_folder_whole_or_not_at_all),
        test_in_scratch(a_cancelled_conversion_leaves_nothing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
