/* When a run saves, what the hooks see, and how a failed save is told. */
#include "support/job.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static void step_every(int64_t step_ns, int steps) {
    for (int i = 0; i < steps; i++) {
        job.now_ns += step_ns;
        assert_ok(job_step());
        assert_ok(wp_run_wait(job.run, &test_error));
    }
}

static void saves_by_step_keep_their_rhythm_across_a_restart(void **state) {
    (void)state;
    job.options.every_steps = 4;
    job_train_to(10);
    job_train_to(16);
    assert_string_equal(job_steps(), "4 8 10 12 16");
}

static void with_no_rule_it_saves_every_ten_minutes(void **state) {
    (void)state;
    job.options.every_steps = 0;
    assert_ok(job_open());
    step_every(60 * JOB_SECOND_NS, 25);
    assert_ok(job_abandon());
    assert_string_equal(job_steps(), "10 20");
}

static void saves_by_time_step_and_request_combine(void **state) {
    (void)state;
    job.options.every_steps = 10;
    job.options.every_ns = 4 * JOB_SECOND_NS;
    assert_ok(job_open());
    step_every(JOB_SECOND_NS, 10);
    wp_run_request_save(job.run);
    step_every(JOB_SECOND_NS, 3);
    assert_ok(job_abandon());
    assert_string_equal(job_steps(), "4 8 10 11");
}

static int64_t paused_ns;

static wp_status take_two_seconds(void *context, wp_run *run, wp_error *error) {
    (void)context, (void)run, (void)error;
    job.now_ns += 2 * JOB_SECOND_NS;
    paused_ns += 2 * JOB_SECOND_NS;
    return WP_OK;
}

static void an_overhead_budget_is_used_but_not_exceeded(void **state) {
    (void)state;
    job.options.every_steps = 0;
    job.options.max_overhead = 0.05;
    job.options.before_save = take_two_seconds;
    assert_ok(job_open());
    step_every(JOB_SECOND_NS, 2000);
    assert_ok(job_abandon());
    assert_in_range(paused_ns / JOB_SECOND_NS, 90, 102);
}

static void closing_saves_only_what_is_new(void **state) {
    (void)state;
    job.options.every_steps = 2;
    job_train_to(2);
    job_train_to(2);
    assert_int_equal(count_matches("run/000001-step-2"), 1);

    assert_ok(job_open());
    step_every(0, 2);
    job_set(99);
    assert_ok(job_close());
    assert_string_equal(job_steps(), "2 4");
    assert_ok(job_open());
    assert_true(job_holds(99));
    assert_ok(job_step());
    assert_ok(job_abandon());
    assert_string_equal(job_steps(), "2 4");
}

static void a_second_save_of_a_step_takes_over_its_metrics_and_pin(void **state) {
    (void)state;
    assert_ok(job_open());
    assert_ok(wp_run_metric(job.run, "loss", 2, &test_error));
    step_every(0, 1);
    assert_ok(wp_checkpoint_pin("run", true, &test_error));
    assert_ok(wp_run_metric(job.run, "val_loss", 3, &test_error));
    assert_ok(wp_run_save(job.run, &test_error));
    assert_ok(job_close());

    assert_string_equal(job_steps(), "1");
    assert_ok(job_open());
    assert_int_equal(wp_run_restored(job.run)->commit, 2);
    assert_int_equal(wp_run_restored(job.run)->metric_count, 2);
    assert_true(wp_run_restored(job.run)->pinned);
}

static void a_checkpoint_holds_the_values_at_the_call(void **state) {
    (void)state;
    job.has_frozen = true;
    assert_ok(job_open());
    disk_hold(DISK_MKDIR);
    assert_ok(job_step());
    memset(&job.state, 0xEE, sizeof job.state);
    memset(job.frozen, 0xEE, sizeof job.frozen);
    disk_wait_until_held();
    assert_string_equal(job_steps(), "");
    disk_release();
    assert_ok(job_abandon());
    assert_int_equal(job_resumed_step(), 1);
}

static void a_state_with_no_tensor_is_refused_at_once(void **state) {
    (void)state;
    int64_t counter = 0;
    assert_ok(wp_run_open("run", NULL, &job.run, &test_error));
    assert_ok(wp_run_add_integer(job.run, "counter", &counter, &test_error));
    assert_fails(wp_run_add_array(job.run, "model/w", WP_FLOAT32, NULL, 3, &test_error), WP_INVALID,
                 "model/w");
    assert_fails(wp_run_add_array(job.run, "model/b", 0, &counter, 1, &test_error), WP_INVALID,
                 "model/b");
    assert_fails(wp_run_resume(job.run, &test_error), WP_INVALID, "tensor");
    assert_ok(job_abandon());
    assert_string_equal(job_steps(), "");
}

static void a_failed_save_prunes_nothing_and_the_run_goes_on(void **state) {
    (void)state;
    static const int causes[] = {ENOSPC, EACCES, EIO};
    job.keep.last = 1;
    job.options.blocking = true;
    job_train_to(1);
    assert_ok(job_open());
    for (size_t i = 0; i < sizeof causes / sizeof *causes; i++) {
        disk_fail(DISK_WRITE, "data-", causes[i]);
        assert_fails(job_step(), WP_STORAGE, JOB_DATA);
        assert_contains(test_error.message, strerror(causes[i]));
        assert_string_equal(job_steps(), "1");
        assert_int_equal(job_litter(), 0);
    }
    disk_reset();
    assert_ok(job_step());
    assert_ok(job_close());
    assert_string_equal(job_steps(), "5");
}

static wp_status wait_for_save(void) {
    return wp_run_wait(job.run, &test_error);
}

static void a_background_failure_is_told_by_whichever_call_comes_next(void **state) {
    (void)state;
    wp_status (*const calls[])(void) = {wait_for_save, job_step, job_close, job_abandon};
    for (size_t i = 0; i < sizeof calls / sizeof *calls; i++) {
        assert_ok(job_open());
        disk_fail(DISK_SYNC, "data-", EIO);
        assert_ok(job_step());
        assert_fails(calls[i](), WP_STORAGE, JOB_DATA);
        (void)job_abandon();
        disk_reset();
        assert_string_equal(job_steps(), "");
    }
}

static void closing_makes_up_for_a_save_that_failed(void **state) {
    (void)state;
    assert_ok(job_open());
    disk_fail(DISK_WRITE, "data-", ENOSPC);
    assert_ok(job_step());
    assert_fails(wait_for_save(), WP_STORAGE, JOB_DATA);
    assert_ok(wait_for_save());
    disk_reset();
    assert_ok(job_close());
    assert_int_equal(job_resumed_step(), 1);
}

static char uploads[256];

/* It notes the step, whether that is whole, and how many checkpoints the run then holds. */
static wp_status upload(void *context, const wp_checkpoint *checkpoint, wp_error *error) {
    (void)context;
    wp_reader *reader = NULL;
    wp_status status = wp_reader_open(checkpoint->path, NULL, &reader, error);
    if (status == WP_OK) {
        status = wp_reader_verify(reader, NULL, error);
    }
    wp_reader_close(reader);
    size_t used = strlen(uploads);
    (void)snprintf(uploads + used, sizeof uploads - used, "%d of %zu, ", (int)checkpoint->step,
                   count_matches("run/*/manifest.json"));
    return status;
}

static void the_commit_hook_runs_once_after_the_commit_and_before_pruning(void **state) {
    (void)state;
    job.keep.last = 1;
    job.options.on_commit = upload;
    job_train_to(3);
    assert_string_equal(uploads, "1 of 1, 2 of 2, 3 of 2, ");

    assert_ok(job_open());
    disk_fail(DISK_RENAME, "", EIO);
    assert_ok(job_step());
    assert_fails(job_abandon(), WP_STORAGE, "");
    assert_string_equal(uploads, "1 of 1, 2 of 2, 3 of 2, ");
}

static wp_status refuse_upload(void *context, const wp_checkpoint *checkpoint, wp_error *error) {
    (void)context, (void)checkpoint;
    return wp_error_set(error, WP_STORAGE, "The upload was refused.");
}

static void a_failed_commit_hook_is_told_and_the_checkpoint_stands(void **state) {
    (void)state;
    job.options.on_commit = refuse_upload;
    assert_ok(job_open());
    assert_ok(job_step());
    assert_fails(job_abandon(), WP_STORAGE, "The upload was refused.");
    assert_int_equal(job_resumed_step(), 1);
}

static wp_status evaluate(void *context, wp_run *run, wp_error *error) {
    (void)context;
    if (wp_run_step(run) == 4) {
        return wp_error_set(error, WP_CANCELLED, "The evaluation broke.");
    }
    job_set(100 + wp_run_step(run));
    return wp_run_metric(run, "score", 0.5, error);
}

static void the_hook_before_a_save_can_add_to_it_or_stop_it(void **state) {
    (void)state;
    job.options.every_steps = 2;
    job.options.before_save = evaluate;
    assert_ok(job_open());
    step_every(0, 3);
    assert_fails(job_step(), WP_CANCELLED, "The evaluation broke.");
    assert_ok(job_abandon());

    assert_ok(job_open());
    assert_true(job_holds(102));
    assert_string_equal(wp_run_restored(job.run)->metrics[0].name, "score");
}

static void a_save_that_cannot_fit_is_foretold_and_claims_no_space(void **state) {
    (void)state;
    job.has_frozen = true;
    job.options.never_link = true;
    job_train_to(1);
    assert_int_equal(job.warnings, 0);
    disk_pretend_free_bytes(JOB_FROZEN_BYTES / 2);
    assert_ok(job_open());
    assert_int_equal(job.warnings, 1);
    assert_contains(job.log, "free");
    disk_fail(DISK_ALLOCATE, "", EIO);
    assert_fails(job_step_and_wait(), WP_STORAGE, "is free");
}

static void what_exceeds_the_staging_limit_is_written_before_the_call_returns(void **state) {
    (void)state;
    static const uint64_t limits[] = {1, 4096, JOB_FROZEN_BYTES / 2, 4 * JOB_FROZEN_BYTES};
    job.has_frozen = true;
    job.options.never_link = true;
    for (int i = 0; i < 4; i++) {
        job.options.staging_limit_bytes = limits[i];
        assert_ok(job_open());
        assert_ok(job_step());
        memset(&job.state, 0xEE, sizeof job.state);
        memset(job.frozen, 0xEE, sizeof job.frozen);
        assert_ok(job_abandon());
        assert_int_equal(job_resumed_step(), i + 1);
    }
}

static void a_change_of_working_directory_does_not_move_the_run(void **state) {
    (void)state;
    assert_ok(job_open());
    assert_true(mkdir("elsewhere", 0777) == 0 && chdir("elsewhere") == 0);
    assert_ok(job_step());
    assert_ok(job_close());
    assert_int_equal(chdir(".."), 0);
    assert_string_equal(job_steps(), "1");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        job_test(saves_by_step_keep_their_rhythm_across_a_restart),
        job_test(with_no_rule_it_saves_every_ten_minutes),
        job_test(saves_by_time_step_and_request_combine),
        job_test(an_overhead_budget_is_used_but_not_exceeded),
        job_test(closing_saves_only_what_is_new),
        job_test(a_second_save_of_a_step_takes_over_its_metrics_and_pin),
        job_test(a_checkpoint_holds_the_values_at_the_call),
        job_test(a_state_with_no_tensor_is_refused_at_once),
        job_test(a_failed_save_prunes_nothing_and_the_run_goes_on),
        job_test(a_background_failure_is_told_by_whichever_call_comes_next),
        job_test(closing_makes_up_for_a_save_that_failed),
        job_test(the_commit_hook_runs_once_after_the_commit_and_before_pruning),
        job_test(a_failed_commit_hook_is_told_and_the_checkpoint_stands),
        job_test(the_hook_before_a_save_can_add_to_it_or_stop_it),
        job_test(a_save_that_cannot_fit_is_foretold_and_claims_no_space),
        job_test_on_disk(what_exceeds_the_staging_limit_is_written_before_the_call_returns),
        job_test(a_change_of_working_directory_does_not_move_the_run),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
