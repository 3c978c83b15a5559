/* A mirror in a folder, when the power is cut, a call fails, bytes rot or the server hangs. */
#include "support/job.h"
#include "support/power.h"

#include <errno.h>
#include <stdatomic.h>
#include <string.h>
#include <unistd.h>

static wp_status push(void) {
    return wp_mirror_push("run", "far/mirror", NULL, &test_error);
}

/* The newest step, or 0, or -1 for damage. A pull would take a thread for each request. */
static int64_t newest_in(const char *mirror) {
    wp_listing *listing = NULL;
    wp_status status = wp_listing_open(mirror, NULL, &listing, &test_error);
    int64_t step = status == WP_OK || status == WP_NOT_FOUND ? 0 : -1;
    for (size_t i = 0; listing && step >= 0 && i < wp_listing_count(listing); i++) {
        const wp_checkpoint *one = wp_listing_get(listing, i);
        if (count_matches(text_of("%s/*", one->path))) { /* a folder is made before its mark */
            step = job_verify(one->path) == WP_OK ? one->step : -1;
        }
    }
    wp_listing_free(listing);
    return step;
}

static bool has_what_was_acknowledged(int64_t step) {
    return newest_in("cut/mirror") >= step;
}

static void a_power_cut_loses_no_upload_and_damages_none(void **state) {
    (void)state;
    job.folder = "far/run";
    job.keep.last = 1;
    job.options.mirror = "far/mirror";
    job.options.no_journal = true;
    power_record("far");
    for (int64_t step = 1; step <= 2; step++) {
        job_train_to(step);
        power_acknowledge(step);
    }
    power_stop();
    power_result result = power_cut_everywhere("cut", has_what_was_acknowledged, POWER_ALL_SYNCS);
    assert_true(result.survived && result.cuts > 20);
}

static atomic_long calls_left;

static int fail_one_call(disk_call *call) {
    return call->path && strstr(call->path, "far") && calls_left-- == 0 ? EIO : 0;
}

static void any_one_call_may_fail_and_the_next_push_completes_the_work(void **state) {
    (void)state;
    job_train_to(1);
    long calls = 0;
    do {
        remove_tree("far");
        calls_left = calls++;
        disk_set_rule(fail_one_call);
        wp_status status = push();
        disk_reset();
        assert_in_range(newest_in("far/mirror"), status == WP_OK, 1);
        assert_ok(push());
        assert_int_equal(newest_in("far/mirror"), 1);
    } while (calls_left < 0);
    assert_true(calls > 30);
}

static void rot_in_the_mirror_reaches_no_new_checkpoint(void **state) {
    (void)state;
    job.has_frozen = true;
    job_train_to(1);
    assert_ok(push());
    flip_bits(job_data_file("far/mirror/000001-step-1", true), -1, 1);
    run_shell("touch far/mirror/000001-step-1/manifest.json");
    job_train_to(2);
    assert_ok(push());
    assert_ok(job_verify("far/mirror/000002-step-2"));
}

static int fill_up(disk_call *call) {
    return call->kind == DISK_WRITE && strstr(call->path, "/far/") ? ENOSPC : 0;
}

static void a_full_disk_is_named_in_the_same_words_each_time(void **state) {
    (void)state;
    job_train_to(1);
    disk_set_rule(fill_up);
    assert_fails(push(), WP_STORAGE, "far/mirror: No space left");
}

static atomic_bool hung;
static atomic_bool answers;

static int hang(disk_call *call) {
    while (call->kind == DISK_WRITE && strstr(call->path, "/far/") && !answers) {
        hung = true;
        usleep(1000);
    }
    return 0;
}

static bool until_it_hangs(void *context, uint64_t done_bytes, uint64_t total_bytes) {
    (void)context;
    (void)done_bytes;
    (void)total_bytes;
    return !hung;
}

static void a_server_that_hangs_can_be_left(void **state) {
    (void)state;
    const wp_io io = {sizeof io, .progress = until_it_hangs};
    const wp_mirror_options options = {sizeof options, .io = &io};
    job_train_to(1);
    disk_set_rule(hang);
    assert_int_equal(wp_mirror_push("run", "far/mirror", &options, &test_error), WP_CANCELLED);
    assert_int_equal(count_matches("far/mirror/*/.waypost.copy-*"), 1);
    answers = true;
    while (count_matches("far/mirror/*/.waypost.copy-*")) {
        usleep(1000);
    }
    assert_int_equal(count_matches("far/mirror/*/data*"), 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        job_test(a_power_cut_loses_no_upload_and_damages_none),
        job_test(any_one_call_may_fail_and_the_next_push_completes_the_work),
        job_test(rot_in_the_mirror_reaches_no_new_checkpoint),
        job_test(a_full_disk_is_named_in_the_same_words_each_time),
        job_test(a_server_that_hangs_can_be_left),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
