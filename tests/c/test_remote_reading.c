/* Reading from a store that is not local: what it costs, and what a failed request leaves. The
 * store is a folder behind a file system that counts, and that fails on demand. */
#include "base/error.h"
#include "checkpoint/read_ahead.h"
#include "store/bucket.h"
#include "support/test.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define SCHEME "counted://"
#define URL SCHEME "./000001-step-0"

enum { SMALL_COUNT = 200, SMALL_BYTES = 5000 };

static atomic_long requests;
static atomic_uint_fast64_t fetched_bytes;
static atomic_uint_fast64_t failing_byte; /* of the data file; 0 is in no range that is read */

static uint8_t *content; /* of all tensors, one after the other */
static uint64_t tensor_bytes;
static size_t tensor_count;
static wp_reader *reader;

static wp_status open_counted(void *context, const char *url, void **place, wp_error *error) {
    return wp_mounted_file_system.open(context, url + strlen(SCHEME), place, error);
}

static wp_status serve_counted(void *place, const wp_file_request *request, wp_file_reply *reply,
                               wp_error *error) {
    if (request->action == WP_FILE_READ && strstr(request->name, ".safetensors")) {
        requests++;
        if (failing_byte >= request->offset &&
            failing_byte < request->offset + request->size_bytes) {
            return WP_FAIL(error, WP_STORAGE, "The line is down.");
        }
        fetched_bytes += request->size_bytes;
    }
    return wp_mounted_file_system.serve(place, request, reply, error);
}

static void save_and_open(size_t count, uint64_t each_bytes) {
    static const wp_file_system counted = {sizeof counted, NULL, open_counted, serve_counted, free};
    tensor_count = count;
    tensor_bytes = each_bytes;
    content = malloc(count * each_bytes);
    for (uint64_t i = 0; i < count * each_bytes / sizeof i; i++) {
        ((uint64_t *)content)[i] = i;
    }
    wp_node *tree = wp_node_new(WP_DICT);
    for (size_t i = 0; i < count; i++) {
        char name[24];
        (void)snprintf(name, sizeof name, "%zu", i);
        wp_tensor tensor = {WP_UINT8, 1, (int64_t[]){(int64_t)each_bytes},
                            .data = content + i * each_bytes};
        wp_node *node = NULL;
        assert_ok(wp_node_new_tensor(&tensor, &node, &test_error));
        assert_ok(wp_node_put(tree, name, node, &test_error));
    }
    assert_ok(wp_save(URL + strlen(SCHEME), tree, NULL, &test_error));
    wp_node_free(tree);
    assert_ok(wp_file_system_register(&counted, &test_error));
    assert_ok(wp_reader_open(URL, NULL, &reader, &test_error));
    requests = 0;
    fetched_bytes = failing_byte = 0;
}

static int leave(void **state) {
    wp_reader_close(reader);
    free(content);
    return scratch_leave(state);
}

/* Every `stride`th tensor. */
static void expect(size_t stride) {
    size_t entries[SMALL_COUNT];
    for (size_t i = 0; i * stride < tensor_count; i++) {
        entries[i] = i * stride;
    }
    assert_ok(wp_reader_expect(reader, entries, (tensor_count + stride - 1) / stride, &test_error));
}

static wp_status read_range(size_t entry, uint64_t offset, uint64_t size) {
    char *bytes = malloc(size);
    wp_status status = wp_reader_read_bytes(reader, entry, offset, bytes, size, &test_error);
    assert_true(status != WP_OK ||
                memcmp(bytes, content + entry * tensor_bytes + offset, size) == 0);
    free(bytes);
    return status;
}

static void expected_tensors_share_one_request(void **state) {
    (void)state;
    save_and_open(SMALL_COUNT, SMALL_BYTES);
    expect(1);
    for (size_t i = 0; i < SMALL_COUNT; i++) {
        assert_ok(read_range(i, 0, SMALL_BYTES));
    }
    assert_int_equal(requests, 1);
    assert_int_equal(fetched_bytes, SMALL_COUNT * SMALL_BYTES);
    assert_fails(wp_reader_expect(reader, &(size_t){SMALL_COUNT}, 1, &test_error), WP_INVALID,
                 "has no entry");
}

static void gaps_add_at_most_a_fiftieth(void **state) {
    (void)state;
    save_and_open(SMALL_COUNT, SMALL_BYTES);
    expect(2);
    for (size_t i = 0; i < SMALL_COUNT; i += 2) {
        assert_ok(read_range(i, 0, SMALL_BYTES));
    }
    assert_in_range(fetched_bytes, SMALL_COUNT * SMALL_BYTES / 2,
                    SMALL_COUNT * SMALL_BYTES * 51 / 100);
    assert_true(requests < SMALL_COUNT / 2);
}

static void another_order_than_was_said_costs_no_bytes(void **state) {
    (void)state;
    save_and_open(SMALL_COUNT, SMALL_BYTES);
    expect(1);
    for (size_t i = 0; i < SMALL_COUNT; i++) {
        assert_ok(read_range((i * 77 + 150) % SMALL_COUNT, 0, SMALL_BYTES));
    }
    assert_int_equal(fetched_bytes, SMALL_COUNT * SMALL_BYTES);
    assert_ok(read_range(0, 0, SMALL_BYTES));
}

static void fetching_ahead_is_bounded_and_takes_a_split_chunk_once(void **state) {
    (void)state;
    const uint64_t step = 3 * WP_MIB + 1000;
    save_and_open(1, 24 * step);
    expect(1);
    for (uint64_t at = 0; at < tensor_bytes; at += step) {
        assert_ok(read_range(0, at, step));
        assert_true(fetched_bytes <= at + WP_READ_AHEAD_BYTES + WP_CHUNK_BYTES);
    }
    assert_int_equal(fetched_bytes, tensor_bytes);
}

static void a_failed_request_leaves_nothing_unchecked_for_later_reads(void **state) {
    (void)state;
    save_and_open(1, 4 * WP_MIB);
    for (uint64_t failing = 1; failing <= 4; failing++) {
        expect(1);
        failing_byte = failing * WP_MIB;
        assert_fails(read_range(0, 0, WP_MIB), WP_STORAGE, "The line is down");
        failing_byte = 0;
        assert_ok(read_range(0, 0, tensor_bytes));
    }
}

#define remote_test(test) cmocka_unit_test_setup_teardown(test, scratch_enter_memory, leave)

int main(void) {
    const struct CMUnitTest tests[] = {
        remote_test(expected_tensors_share_one_request),
        remote_test(gaps_add_at_most_a_fiftieth),
        remote_test(another_order_than_was_said_costs_no_bytes),
        remote_test(fetching_ahead_is_bounded_and_takes_a_split_chunk_once),
        remote_test(a_failed_request_leaves_nothing_unchecked_for_later_reads),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
