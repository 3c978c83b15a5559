/* State that is not plain memory at rest: tensors on a device, and tensors copied after the call.
 */
#include "support/job.h"

#include <pthread.h>
#include <string.h>

enum { ROWS = 1500, COLUMNS = 2001 };

static const int64_t shape[] = {ROWS, COLUMNS};
static uint32_t matrix[ROWS][COLUMNS];

/* Its address is the token. It is one byte long, so a library that reads through it is caught. */
static char token;

static struct calls {
    uint32_t flags;
    pthread_t caller;
    bool restoring;
    bool off_thread;
    bool broken;
    uint64_t moved_bytes;
    int captures_held;
    int pins;
    int unpins;
} seen;

static void fill(uint32_t seed) {
    for (uint32_t i = 0; i < ROWS * COLUMNS; i++) {
        matrix[i / COLUMNS][i % COLUMNS] = seed + i;
    }
}

static bool holds(uint32_t seed) {
    for (uint32_t i = 0; i < ROWS * COLUMNS; i++) {
        if (matrix[i / COLUMNS][i % COLUMNS] != seed + i) {
            return false;
        }
    }
    return true;
}

static wp_status transfer(void *context, const wp_transfer *items, size_t count, wp_error *error) {
    (void)context;
    seen.off_thread |= !pthread_equal(pthread_self(), seen.caller);
    for (const wp_transfer *box = items; box < items + count; box++) {
        size_t row_bytes = (size_t)box->shape[1] * sizeof **matrix;
        if (seen.broken || box->token != &token || box->size_bytes != box->shape[0] * row_bytes) {
            return wp_error_set(error, WP_STORAGE, "The device fell off the bus.");
        }
        for (int64_t row = 0; row < box->shape[0]; row++) {
            void *device = &matrix[box->start[0] + row][box->start[1]];
            void *host = (char *)box->host + row * row_bytes;
            memcpy(seen.restoring ? device : host, seen.restoring ? host : device, row_bytes);
        }
        seen.moved_bytes += box->size_bytes;
    }
    return WP_OK;
}

static wp_tensor view(void) {
    void *data = seen.flags & WP_INDIRECT ? (void *)&token : matrix;
    return (wp_tensor){WP_UINT32, 2, shape, data, .flags = seen.flags};
}

/* The matrix has two names, as tied weights do. */
static wp_status capture(void *context, wp_node **tree, wp_error *error) {
    (void)context;
    wp_tensor tensor = view();
    seen.captures_held++;
    *tree = wp_node_new(WP_LIST);
    for (int i = 0; i < 2; i++) {
        wp_node *leaf = NULL;
        assert_int_equal(wp_node_new_tensor(&tensor, &leaf, error), WP_OK);
        assert_int_equal(wp_node_append(*tree, leaf, error), WP_OK);
    }
    return WP_OK;
}

static wp_status restore(void *context, wp_reader *reader, wp_error *error) {
    (void)context;
    seen.restoring = true;
    wp_status status =
        wp_reader_read(reader, &(wp_read){.entry = 1, .target = view()}, 1, &job.io, error);
    seen.restoring = false;
    return status;
}

static wp_status release(void *context, wp_error *error) {
    (void)context;
    seen.captures_held--;
    return seen.broken ? wp_error_set(error, WP_INVALID, "The weights changed too soon.") : WP_OK;
}

static void pin(void *context, void *area, size_t size_bytes, bool pinned) {
    (void)context;
    assert_true(area && size_bytes >= sizeof matrix);
    *(pinned ? &seen.pins : &seen.unpins) += 1;
}

static void open_run(uint32_t flags) {
    static const wp_state callbacks = {sizeof callbacks, NULL, capture, restore,
                                       release,          pin,  NULL};
    seen = (struct calls){.flags = flags, .caller = pthread_self()};
    job.options.state = &callbacks;
    job.io.transfer = transfer;
    fill(0);
    assert_ok(wp_run_open("run", &job.options, &job.run, &test_error));
    assert_ok(wp_run_resume(job.run, &test_error));
}

static void save(uint32_t seed) {
    fill(seed);
    assert_ok(wp_run_advance(job.run, &test_error));
}

static void assert_resumes(uint32_t flags, uint32_t seed) {
    open_run(flags);
    assert_true(holds(seed));
    assert_false(seen.off_thread);
    assert_ok(job_abandon());
}

static void device_tensors_move_once_and_only_on_the_callers_thread(void **state) {
    (void)state;
    for (uint32_t way = 1; way <= 3; way++) {
        remove_tree("run");
        job.options.blocking = way == 2;
        job.options.staging_limit_bytes = way == 3 ? sizeof matrix / 3 : 0;
        open_run(WP_INDIRECT);
        seen.moved_bytes = 0;
        save(way);
        fill(99);
        assert_ok(job_abandon());
        assert_false(seen.off_thread);
        assert_int_equal(seen.moved_bytes, sizeof matrix);
        assert_resumes(way == 2 ? 0 : WP_INDIRECT, way);
    }
}

static void the_staging_area_is_pinned_once_for_all_saves(void **state) {
    (void)state;
    open_run(WP_INDIRECT);
    save(1);
    save(2);
    assert_true(seen.pins == 1 && seen.unpins == 0);
    assert_ok(job_abandon());
    assert_true(seen.pins == 1 && seen.unpins == 1);
}

static void a_failed_transfer_fails_only_its_own_save(void **state) {
    (void)state;
    for (int blocking = 0; blocking < 2; blocking++) {
        remove_tree("run");
        job.options.blocking = blocking;
        open_run(WP_INDIRECT);
        seen.broken = true;
        assert_fails(wp_run_advance(job.run, &test_error), WP_STORAGE, "fell off the bus");
        seen.broken = false;
        save(2);
        assert_ok(job_abandon());
        assert_string_equal(job_steps(), "2");
        assert_int_equal(job_litter(), 0);
    }
}

static void deferred_tensors_may_change_once_the_fence_is_passed(void **state) {
    (void)state;
    open_run(WP_DEFERRED);
    assert_ok(wp_run_fence(job.run, &test_error));
    save(1);
    assert_int_equal(seen.captures_held, 1);
    assert_string_equal(job_steps(), "");
    assert_ok(wp_run_fence(job.run, &test_error));
    assert_ok(wp_run_fence(job.run, &test_error));
    assert_int_equal(seen.captures_held, 0);
    fill(99);
    assert_ok(job_abandon());
    assert_resumes(0, 1);
}

static void waiting_passes_the_fence_too(void **state) {
    (void)state;
    open_run(WP_DEFERRED);
    save(1);
    assert_ok(wp_run_wait(job.run, &test_error));
    assert_int_equal(seen.captures_held, 0);
    assert_string_equal(job_steps(), "1");
}

static void tensors_that_changed_before_the_fence_are_never_committed(void **state) {
    (void)state;
    open_run(WP_DEFERRED);
    save(1);
    seen.broken = true;
    assert_ok(wp_run_fence(job.run, &test_error));
    seen.broken = false;
    assert_fails(wp_run_wait(job.run, &test_error), WP_INVALID, "changed too soon");
    save(2);
    assert_ok(job_abandon());
    assert_string_equal(job_steps(), "2");
    assert_int_equal(job_litter(), 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        job_test(device_tensors_move_once_and_only_on_the_callers_thread),
        job_test(the_staging_area_is_pinned_once_for_all_saves),
        job_test(a_failed_transfer_fails_only_its_own_save),
        job_test(deferred_tensors_may_change_once_the_fence_is_passed),
        job_test(waiting_passes_the_fence_too),
        job_test(tensors_that_changed_before_the_fence_are_never_committed),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
