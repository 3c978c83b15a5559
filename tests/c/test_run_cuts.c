/* A tensor that is cut into slices while it lies on a device, or is copied after the call. */
#include "base/kernels.h"
#include "support/job.h"

#include <stdlib.h>
#include <string.h>

enum { ROWS = 16801, COLUMNS = 1001, ROW_BYTES = COLUMNS * sizeof(uint32_t) };

static uint32_t (*matrix)[COLUMNS];
static char token;

static wp_status transfer(void *context, const wp_transfer *items, size_t count, wp_error *error) {
    (void)context;
    for (const wp_transfer *box = items; box < items + count; box++) {
        if (box->token != &token) {
            return wp_error_set(error, WP_INVALID, "That is no token.");
        }
        memcpy(box->host, &matrix[box->start[0]][box->start[1]], box->size_bytes);
    }
    return WP_OK;
}

static int fingerprints;

static wp_status fingerprint(void *context, void *tensor, uint8_t digest[16], bool *known,
                             wp_error *error) {
    (void)context, (void)tensor, (void)error;
    memcpy(digest, wp_hash_bytes(matrix, (size_t)ROWS * ROW_BYTES).bytes, 16);
    *known = true;
    fingerprints++;
    return WP_OK;
}

static void only_a_slice_is_written_with(uint32_t flags) {
    const int64_t shape[] = {ROWS, COLUMNS};
    uint32_t *saved = malloc((size_t)ROWS * ROW_BYTES);
    matrix = calloc(ROWS, ROW_BYTES);
    wp_tensor tensor = {WP_UINT32, 2, shape, flags & WP_INDIRECT ? (void *)&token : matrix,
                        .flags = flags};
    wp_io io = {sizeof io, .transfer = transfer, .fingerprint = fingerprint};
    wp_keep keep = {sizeof keep, .last = 1};
    wp_run_options options = {sizeof options, .every_steps = 1, .keep = &keep, .io = &io};
    wp_run *run = NULL;
    wp_reader *reader = NULL;
    for (uint32_t row = 0; row < ROWS; row++) {
        matrix[row][1] = row;
    }
    assert_ok(wp_run_open("run", &options, &run, &test_error));
    assert_ok(wp_run_add_tensor(run, "matrix", &tensor, &test_error));
    assert_ok(wp_run_resume(run, &test_error));
    for (size_t step = 1; step <= 4; step++) {
        matrix[step * 3000][0]++;
        assert_ok(wp_run_advance(run, &test_error));
        assert_ok(wp_run_fence(run, &test_error));
    }
    assert_ok(wp_run_close(run, &test_error));

    assert_ok(wp_reader_open("run", NULL, &reader, &test_error));
    assert_in_range(wp_reader_checkpoint(reader)->new_bytes, 1, ROWS * ROW_BYTES / 4);
    assert_ok(wp_reader_read_bytes(reader, 0, 0, saved, (size_t)ROWS * ROW_BYTES, &test_error));
    assert_true(memcmp(saved, matrix, (size_t)ROWS * ROW_BYTES) == 0);
    wp_reader_close(reader);
    free(saved);
    free(matrix);
}

static void a_tensor_on_a_device_is_cut(void **state) {
    (void)state;
    only_a_slice_is_written_with(WP_INDIRECT);
}

static void a_cut_tensor_gets_one_fingerprint_for_each_save(void **state) {
    (void)state;
    only_a_slice_is_written_with(WP_INDIRECT | WP_FROZEN);
    assert_in_range(fingerprints, 4, 5); /* the close may look for a change */
}

static void a_deferred_tensor_is_cut(void **state) {
    (void)state;
    only_a_slice_is_written_with(WP_DEFERRED);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        test_in_scratch(a_tensor_on_a_device_is_cut),
        test_in_scratch(a_cut_tensor_gets_one_fingerprint_for_each_save),
        test_in_scratch(a_deferred_tensor_is_cut),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
