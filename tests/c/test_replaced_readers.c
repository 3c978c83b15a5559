/* A path is replaced, or its checkpoint deleted, before each of a reader's calls in turn. */
#include "checkpoint/opened.h"
#include "support/job.h"

#include <stdatomic.h>

enum { SHARDS = 3 };

static long strike_at;
static _Atomic bool struck;
static void (*replace)(int64_t version);

static int replace_once(disk_call *call) {
    if (call->number == strike_at) {
        disk_set_rule(NULL);
        replace(2);
        struck = true;
    }
    return 0;
}

static void strike_everywhere(void (*write)(int64_t version), void (*read)(void)) {
    replace = write;
    struck = true;
    for (strike_at = 0; struck; strike_at++) {
        write(1);
        struck = false;
        disk_set_rule(replace_once);
        read();
        disk_reset();
    }
    assert_true(strike_at > 5);
}

static void save(int64_t version) {
    assert_ok(job_save_to("model", version));
}

static void export_shards(int64_t version) {
    wp_convert_options options = {sizeof options, .shard_bytes = 1, .overwrite = true};
    wp_node *tree = wp_node_new(WP_DICT);
    wp_reader *reader = NULL;
    int64_t values[SHARDS];
    for (size_t i = 0; i < SHARDS; i++) {
        wp_node *leaf = NULL;
        values[i] = version;
        assert_ok(
            wp_node_new_tensor(&(wp_tensor){WP_INT64, .data = &values[i]}, &leaf, &test_error));
        assert_ok(wp_node_put(tree, (char[]){(char)('a' + i), 0}, leaf, &test_error));
    }
    assert_ok(wp_reader_wrap(tree, "source", &reader, &test_error));
    assert_ok(wp_convert(reader, "model", &options, &test_error));
    wp_reader_close(reader);
}

static void load_shards(void) {
    wp_reader *reader = NULL;
    int64_t values[SHARDS];
    assert_ok(wp_reader_open("model", NULL, &reader, &test_error));
    for (size_t i = 0; i < SHARDS; i++) {
        assert_ok(wp_reader_read_bytes(reader, i, 0, &values[i], sizeof *values, &test_error));
        assert_int_equal(values[i], values[0]);
    }
    wp_reader_close(reader);
}

static void load(void) {
    int64_t version = 0;
    assert_ok(job_load_from("model", &version));
    assert_in_range(version, 1, 2);
}

static void a_checkpoint_that_is_saved_over_loads_whole(void **state) {
    (void)state;
    strike_everywhere(save, load);
}

static void shards_that_are_replaced_load_whole(void **state) {
    (void)state;
    strike_everywhere(export_shards, load_shards);
}

/* As when a checkpoint has more data files than the process has descriptors. */
static void a_file_that_is_opened_late_is_not_called_damaged(void **state) {
    (void)state;
    wp_opened_checkpoint *opened = NULL;
    save(1);
    assert_ok(wp_checkpoint_open("model", 0, &opened, &test_error));
    wp_file_close(&opened->files[0]);
    save(2);
    assert_int_equal(wp_checkpoint_verify(opened, NULL, &test_error), WP_NOT_FOUND);
    wp_checkpoint_close(opened);
}

static void save_another_size(int64_t version) {
    job.has_frozen = version == 2;
    save(version);
}

static void list(void) {
    wp_listing *listing = NULL;
    assert_ok(wp_listing_open("model", NULL, &listing, &test_error));
    assert_int_equal(wp_listing_count(listing), 1);
    assert_null(wp_listing_get(listing, 0)->damage);
    wp_listing_free(listing);
}

static void a_checkpoint_that_is_saved_over_is_not_listed_as_damaged(void **state) {
    (void)state;
    strike_everywhere(save_another_size, list);
}

static void train_on(int64_t version) {
    static int64_t step;
    (void)version;
    job_train_to(++step);
}

static void verify_run(void) {
    assert_ok(job_verify("run"));
}

static void a_run_is_readable_while_retention_deletes(void **state) {
    (void)state;
    job.keep.last = 1;
    job.options.blocking = true;
    strike_everywhere(train_on, verify_run);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        job_test(a_checkpoint_that_is_saved_over_loads_whole),
        job_test(shards_that_are_replaced_load_whole),
        job_test(a_checkpoint_that_is_saved_over_is_not_listed_as_damaged),
        job_test(a_file_that_is_opened_late_is_not_called_damaged),
        job_test(a_run_is_readable_while_retention_deletes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
