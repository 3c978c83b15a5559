/* A run's folder has one writer and one run, and whatever else lies in it blocks nothing. */
#include "support/job.h"

#include <errno.h>

static void open_at_step_two(void) {
    job.keep.last = 2;
    job_train_to(2);
    assert_ok(job_open());
}

static void a_deleted_lock_file_is_taken_again(void **state) {
    (void)state;
    open_at_step_two();
    run_shell("rm run/.waypost.lock");
    assert_ok(job_step_and_wait());
    wp_run *second = NULL;
    assert_fails(wp_run_open("run", NULL, &second, &test_error), WP_LOCKED, "held by");
}

static void a_writer_stops_once_its_folder_is_gone_or_anothers(void **state) {
    (void)state;
    static const char *const moves[] = {"rm -r run", "mv run old && mkdir run",
                                        "rm run/.waypost.lock"};
    for (size_t i = 0; i < sizeof moves / sizeof *moves; i++) {
        run_shell("rm -rf run old");
        open_at_step_two();
        wp_run *first = job.run;
        run_shell(moves[i]);
        if (i < 2) {
            assert_fails(job_step_and_wait(), WP_LOCKED, "moved or deleted");
        }
        assert_ok(job_open());
        assert_fails(wp_run_save(first, &test_error) == WP_OK ? wp_run_wait(first, &test_error)
                                                              : test_error.status,
                     WP_LOCKED, "taken over");
        assert_ok(job_step());
        assert_ok(job_close());
        assert_fails(wp_run_save(first, &test_error) == WP_OK ? wp_run_wait(first, &test_error)
                                                              : test_error.status,
                     WP_LOCKED, "Another writer");
        assert_ok(wp_run_abandon(first, &test_error));
        assert_string_equal(job_steps(), i < 2 ? "1" : "2 3");
        assert_int_equal(job_litter(), 0);
    }
}

static int no_locks(disk_call *call) {
    return call->kind == DISK_LOCK ? ENOLCK : 0;
}

static void without_locks_a_visitor_that_saved_nothing_does_not_end_the_job(void **state) {
    (void)state;
    disk_set_rule(no_locks);
    open_at_step_two();
    wp_run *first = job.run;
    assert_int_equal(job_resumed_step(), 2);
    job.run = first;
    assert_ok(job_step_and_wait());
    assert_string_equal(job_steps(), "2 3");
}

static void another_runs_checkpoint_is_refused_at_opening_and_never_counted(void **state) {
    (void)state;
    wp_listing *listing = NULL;
    job.folder = "other";
    job_train_to(9);
    job.folder = "run";
    open_at_step_two();
    run_shell("cp -r other/000009-step-9 run");
    assert_ok(job_step_and_wait());
    assert_fails(wp_run_restore(job.run, NULL, &test_error), WP_EXISTS, "two runs");
    assert_ok(job_close());
    assert_string_equal(job_steps(), "2 9 3");
    assert_fails(job_open(), WP_EXISTS, "000009-step-9");
    assert_fails(wp_prune("run", &job.keep, false, NULL, &listing, &test_error), WP_EXISTS,
                 "two runs");
    run_shell("rm -r run/000009-step-9");
    assert_int_equal(job_resumed_step(), 3);
}

static void the_users_files_survive_under_any_name(void **state) {
    (void)state;
    open_at_step_two();
    run_shell("cd run && mkdir 000001-step-1.files && touch .DS_Store data-00001.safetensors && cd "
              "000001-step-1 && touch data-00007.safetensors data-2024-01.safetensors "
              "part-1.unfinished .DS_Store");
    assert_ok(job_close());
    job_train_to(4);
    assert_string_equal(job_steps(), "3 4");
    assert_int_equal(job.warnings, 0);
    assert_int_equal(count_matches("run/000001-step-1.files-2/*") +
                         count_matches("run/000001-step-1.files-2/.DS_Store"),
                     4);
    assert_true(path_exists("run/data-00001.safetensors"));
}

static void a_folder_that_cannot_be_deleted_blocks_nothing_else(void **state) {
    (void)state;
    static const disk_kind refused[] = {DISK_UNLINK, DISK_RENAME};
    for (size_t i = 0; i < 2; i++) {
        remove_tree("run");
        disk_reset();
        job.keep.last = 2;
        job_train_to(2);
        disk_fail(refused[i], "000001-step-1", EACCES);
        job_train_to(5);
        assert_int_equal(job.warnings, 1);
        job_train_to(7);
        assert_string_equal(job_steps(), i ? "1 6 7" : "6 7");
    }
}

static void a_rollback_in_the_options_happens_once(void **state) {
    (void)state;
    job.keep.last = 3;
    job_train_to(5);
    job.options.resume = WP_RESUME_STEP;
    job.options.resume_step = 3;
    assert_int_equal(job_resumed_step(), 3);
    job_train_to(9);
    assert_int_equal(job_resumed_step(), 9);
    job.options.resume_step = 8;
    assert_int_equal(job_resumed_step(), 8);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        job_test(a_deleted_lock_file_is_taken_again),
        job_test(a_writer_stops_once_its_folder_is_gone_or_anothers),
        job_test(without_locks_a_visitor_that_saved_nothing_does_not_end_the_job),
        job_test(another_runs_checkpoint_is_refused_at_opening_and_never_counted),
        job_test(the_users_files_survive_under_any_name),
        job_test(a_folder_that_cannot_be_deleted_blocks_nothing_else),
        job_test(a_rollback_in_the_options_happens_once),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
