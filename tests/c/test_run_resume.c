/* Which checkpoint a run starts from, and what it does about damage. */
#include "support/job.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static void an_empty_run_starts_at_step_zero(void **state) {
    (void)state;
    job.folder = "a/new/run";
    assert_ok(job_open());
    assert_int_equal(wp_run_step(job.run), 0);
    assert_null(wp_run_restored(job.run));
    assert_true(job_holds(0));
    assert_ok(job_close());
    assert_string_equal(job_steps(), "");
}

static void a_resume_gives_back_tensors_values_and_metrics(void **state) {
    (void)state;
    for (int blocking = 0; blocking < 2; blocking++) {
        job.options.blocking = blocking;
        assert_ok(job_open());
        assert_ok(wp_run_metric(job.run, "val/loss", 0.1, &test_error));
        assert_ok(job_step());
        assert_ok(job_close());

        assert_ok(job_open());
        const wp_checkpoint *restored = wp_run_restored(job.run);
        assert_true(job_holds(blocking + 1));
        assert_int_equal(restored->step, blocking + 1);
        assert_int_equal(restored->parent_commit, blocking);
        assert_int_equal(restored->time_ns, job.now_ns);
        assert_int_equal(restored->metric_count, 1);
        assert_string_equal(restored->metrics[0].name, "val/loss");
        assert_true(restored->metrics[0].value == 0.1);
        assert_ok(job_close());
    }
    assert_int_equal(job_litter(), 0);
}

static void a_copied_or_moved_run_resumes(void **state) {
    (void)state;
    job.has_frozen = true;
    job_train_to(3);
    run_shell("cp -r run copy && mkdir single && mv run/*-step-2 single && rm -r run");
    job.folder = "copy";
    assert_int_equal(job_resumed_step(), 3);
    job.folder = "single";
    assert_int_equal(job_resumed_step(), 2);
}

static void a_step_can_be_asked_for(void **state) {
    (void)state;
    job_train_to(3);
    job.options.resume = WP_RESUME_STEP;
    job.options.resume_step = 2;
    assert_int_equal(job_resumed_step(), 2);
    job.options.resume_step = 77;
    assert_fails(job_open(), WP_NOT_FOUND, "77");
    assert_string_equal(job_steps(), "1 2 3");
}

static void a_fresh_start_is_refused_over_checkpoints(void **state) {
    (void)state;
    job.options.resume = WP_RESUME_NEVER;
    job_train_to(1);
    assert_fails(job_open(), WP_EXISTS, "run");
    assert_string_equal(job_steps(), "1");
}

static void resume_names_damage_and_takes_the_checkpoint_before(void **state) {
    (void)state;
    static const char *const harms[][2] = {
        {": > manifest.json", "manifest.json"},
        {"truncate -s -20 manifest.json", "manifest.json"},
        {"sed -i s/bfloat16/bfloat17/ manifest.json", "manifest.json"},
        {"rm manifest.json", "manifest.json"},
        {"rm *", "manifest.json"},
        {"rm " JOB_DATA, JOB_DATA},
        {": > " JOB_DATA, JOB_DATA},
        {"truncate -s -1 " JOB_DATA, JOB_DATA},
        {"echo >> " JOB_DATA, JOB_DATA},
        {"cp ../*-step-1/" JOB_DATA " .", JOB_DATA},
        {"printf x | dd of=" JOB_DATA " bs=1 seek=4000 conv=notrunc status=none", JOB_DATA},
    };
    for (size_t i = 0; i < sizeof harms / sizeof *harms; i++) {
        remove_tree("run");
        job.options.resume = WP_RESUME_NEWEST;
        job_train_to(3);
        run_shell(text_of("cd run/000003-step-3 && %s", harms[i][0]));

        assert_int_equal(job_resumed_step(), 2);
        assert_true(job.damage_reports > 0);
        assert_contains(job.log, "000003-step-3");
        assert_contains(job.log, harms[i][1]);

        job.options.resume = WP_RESUME_STEP;
        job.options.resume_step = 3;
        assert_fails(job_open(), WP_CORRUPT, harms[i][1]);
        assert_true(path_exists("run/000003-step-3"));
    }
}

static void a_flipped_bit_is_traced_to_its_tensor(void **state) {
    (void)state;
    job_train_to(3);
    flip_bits(job_file(3, JOB_DATA), 4096, 1);
    flip_bits(job_file(2, JOB_DATA), -1, 128);
    assert_int_equal(job_resumed_step(), 1);
    assert_contains(job.log, "model/w");
    assert_contains(job.log, "adam/m");

    job_train_to(4);
    assert_string_equal(job_steps(), "1 2 3 2 3 4");
    assert_int_equal(job_resumed_step(), 4);
    assert_int_equal(job.damage_reports, 0);
}

static void a_run_with_no_usable_checkpoint_never_starts_afresh(void **state) {
    (void)state;
    job_train_to(2);
    flip_bits(job_file(1, JOB_DATA), -1, 1);
    flip_bits(job_file(2, "manifest.json"), 200, 1);
    for (int attempt = 0; attempt < 2; attempt++) {
        assert_fails(job_open(), WP_CORRUPT, "run");
    }
    assert_int_equal(count_matches("run/*/manifest.json"), 2);
}

static void a_failed_read_is_an_error_and_no_reason_to_fall_back(void **state) {
    (void)state;
    static const struct {
        disk_kind kind;
        int number;
        const char *part;
    } faults[] = {
        {DISK_READ, EIO, "step-2/data"},
        {DISK_READ, EIO, "step-2/manifest"},
        {DISK_OPEN, EACCES, "step-2/data"},
        {DISK_OPEN, EACCES, "step-2/manifest"},
    };
    job_train_to(2);
    for (size_t i = 0; i < sizeof faults / sizeof *faults; i++) {
        disk_fail(faults[i].kind, faults[i].part, faults[i].number);
        assert_fails(job_open(), WP_STORAGE, faults[i].part);
        assert_int_equal(test_error.system_error, faults[i].number);
        assert_int_equal(job.damage_reports, 0);
    }
    disk_reset();
    assert_int_equal(job_resumed_step(), 2);
}

static void state_that_does_not_fit_is_refused_before_any_of_it_changes(void **state) {
    (void)state;
    job_train_to(2);
    job.has_frozen = true;
    assert_fails(job_open(), WP_MISMATCH, "model/frozen");
    job.has_frozen = false;
    assert_true(job_holds(0));

    remove_tree("run");
    job.has_frozen = true;
    job_train_to(2);
    job.has_frozen = false;
    assert_fails(job_open(), WP_MISMATCH, "model/frozen");
    assert_true(job_holds(0));
}

static wp_status resume_one_array(wp_dtype dtype, size_t count) {
    static double values[8];
    wp_run *run = NULL;
    assert_ok(wp_run_open("run", NULL, &run, &test_error));
    assert_ok(wp_run_add_array(run, "values", dtype, values, count, &test_error));
    wp_status status = wp_run_resume(run, &test_error);
    if (status == WP_OK) {
        assert_ok(wp_run_save(run, &test_error));
    }
    assert_int_equal(wp_run_close(run, NULL), WP_OK);
    return status;
}

static void another_shape_or_dtype_is_refused(void **state) {
    (void)state;
    assert_ok(resume_one_array(WP_FLOAT32, 4));
    assert_fails(resume_one_array(WP_FLOAT32, 5), WP_MISMATCH, "values");
    assert_fails(resume_one_array(WP_INT32, 4), WP_MISMATCH, "int32");
    assert_ok(resume_one_array(WP_FLOAT32, 4));
}

static void a_rollback_verifies_before_it_overwrites_live_state(void **state) {
    (void)state;
    job_train_to(3);
    assert_ok(job_open());
    flip_bits(job_file(2, JOB_DATA), -1, 1);
    job_set(50);
    assert_fails(wp_run_restore(job.run, &(int64_t){2}, &test_error), WP_CORRUPT, JOB_DATA);
    assert_fails(wp_run_restore(job.run, &(int64_t){9}, &test_error), WP_NOT_FOUND, "9");
    assert_true(job_holds(50));
    assert_int_equal(wp_run_step(job.run), 3);

    assert_ok(wp_run_restore(job.run, &(int64_t){1}, &test_error));
    assert_true(job_holds(1));
    assert_int_equal(wp_run_step(job.run), 1);
    assert_ok(job_close());
}

static void a_rollback_to_the_newest_includes_the_save_in_flight(void **state) {
    (void)state;
    assert_ok(job_open());
    assert_ok(job_step());
    job_set(50);
    assert_ok(wp_run_restore(job.run, NULL, &test_error));
    assert_true(job_holds(1));
    assert_ok(job_close());
}

static void calls_out_of_order_are_refused(void **state) {
    (void)state;
    float value = 0;
    assert_ok(wp_run_open("run", NULL, &job.run, &test_error));
    assert_ok(wp_run_add_array(job.run, "a", WP_FLOAT32, &value, 1, &test_error));
    assert_fails(wp_run_add_array(job.run, "a", WP_FLOAT32, &value, 1, &test_error), WP_INVALID,
                 "a");
    assert_fails(wp_run_advance(job.run, &test_error), WP_INVALID, "wp_run_resume");
    assert_ok(wp_run_resume(job.run, &test_error));
    assert_fails(wp_run_resume(job.run, &test_error), WP_INVALID, "wp_run_resume");
    assert_fails(wp_run_add_array(job.run, "b", WP_FLOAT32, &value, 1, &test_error), WP_INVALID,
                 "wp_run_resume");
    assert_ok(job_close());
}

int main(void) {
    const struct CMUnitTest tests[] = {
        job_test_on_disk(an_empty_run_starts_at_step_zero),
        job_test_on_disk(a_resume_gives_back_tensors_values_and_metrics),
        job_test_on_disk(a_copied_or_moved_run_resumes),
        job_test(a_step_can_be_asked_for),
        job_test(a_fresh_start_is_refused_over_checkpoints),
        job_test(resume_names_damage_and_takes_the_checkpoint_before),
        job_test(a_flipped_bit_is_traced_to_its_tensor),
        job_test(a_run_with_no_usable_checkpoint_never_starts_afresh),
        job_test(a_failed_read_is_an_error_and_no_reason_to_fall_back),
        job_test(state_that_does_not_fit_is_refused_before_any_of_it_changes),
        job_test(another_shape_or_dtype_is_refused),
        job_test(a_rollback_verifies_before_it_overwrites_live_state),
        job_test(a_rollback_to_the_newest_includes_the_save_in_flight),
        job_test(calls_out_of_order_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
