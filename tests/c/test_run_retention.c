/* What a run keeps on disk under each rule. */
#include "support/job.h"

#include <math.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

/* Stands for a step that reports no metric. */
#define NO_LOSS (-1.0)

#define train_with_losses(...)                                                                     \
    train_with((const double[]){__VA_ARGS__}, sizeof(double[]){__VA_ARGS__} / sizeof(double))

static void train_with(const double *losses, size_t count) {
    assert_ok(job_open());
    for (size_t i = 0; i < count; i++) {
        if (losses[i] != NO_LOSS) {
            assert_ok(wp_run_metric(job.run, "loss", losses[i], &test_error));
        }
        assert_ok(job_step());
    }
    assert_ok(job_close());
}

static void keep_best_loss(size_t count) {
    static wp_best best = {.metric = "loss"};
    best.count = count;
    job.keep.best = &best;
    job.keep.best_count = 1;
}

static uint32_t keep_bits(size_t index) {
    wp_listing *listing = NULL;
    assert_ok(wp_listing_open("run", NULL, &listing, &test_error));
    uint32_t bits = wp_listing_get(listing, index)->keep;
    wp_listing_free(listing);
    return bits;
}

static void with_no_rule_or_a_wide_one_everything_stays(void **state) {
    (void)state;
    for (job.keep.last = 0; job.keep.last <= 10; job.keep.last += 10) {
        remove_tree("run");
        job_train_to(10);
        assert_string_equal(job_steps(), "1 2 3 4 5 6 7 8 9 10");
    }
}

static void each_deletion_is_logged_with_its_rule(void **state) {
    (void)state;
    job.keep.last = 5;
    job_train_to(10);
    assert_string_equal(job_steps(), "6 7 8 9 10");
    assert_int_equal(job_litter(), 0);

    int deletions = 0;
    char *rest = NULL;
    for (char *line = strtok_r(job.log, "\n", &rest); line; line = strtok_r(NULL, "\n", &rest)) {
        if (strstr(line, "Deleted")) {
            assert_contains(line, text_of("step-%d", ++deletions));
            assert_contains(line, "last 5");
        }
    }
    assert_int_equal(deletions, 5);
}

static const char *survivors_of_ten_hours(int restart_steps) {
    int64_t start_ns = job.now_ns;
    remove_tree("run");
    assert_ok(job_open());
    for (int step = 1; step <= 30; step++) {
        job.now_ns += JOB_HOUR_NS / 3;
        assert_ok(job_step());
        assert_ok(wp_run_wait(job.run, &test_error));
        if (step % restart_steps == 0) {
            assert_ok(job_close());
            assert_ok(job_open());
        }
    }
    assert_ok(job_close());
    job.now_ns = start_ns;
    return job_steps();
}

static void restarts_do_not_change_which_hourly_checkpoints_stay(void **state) {
    (void)state;
    job.keep.last = 2;
    job.keep.every_ns = 2 * JOB_HOUR_NS;
    assert_string_equal(survivors_of_ten_hours(1000), "1 7 13 19 25 29 30");
    assert_string_equal(survivors_of_ten_hours(5), "1 7 13 19 25 29 30");
}

static void file_times_and_a_clock_that_jumps_back_change_nothing(void **state) {
    (void)state;
    job.keep.last = 3;
    job_train_to(3);
    run_shell("find run -exec touch -d 2020-01-01 {} +");
    job_train_to(4);
    assert_string_equal(job_steps(), "2 3 4");

    run_shell("for i in 2 3 4; do find run/*-$i -exec touch -d 2020-01-0$((9 - i)) {} +; done");
    assert_int_equal(job_resumed_step(), 4);
    job.now_ns -= 1000 * JOB_HOUR_NS;
    job_train_to(5);
    assert_string_equal(job_steps(), "3 4 5");
    assert_int_equal(job_resumed_step(), 5);
}

static void a_save_after_a_rollback_is_the_newest(void **state) {
    (void)state;
    job.options.every_steps = 100;
    job.keep.last = 3;
    job_train_to(700);
    assert_ok(job_open());
    assert_ok(wp_run_restore(job.run, &(int64_t){500}, &test_error));
    while (wp_run_step(job.run) < 550) {
        assert_ok(job_step());
    }
    assert_ok(job_close());

    assert_ok(job_open());
    assert_true(job_holds(550));
    assert_int_equal(wp_run_restored(job.run)->parent_commit, 5);
    assert_ok(job_close());
    assert_string_equal(job_steps(), "500 600 700 550");
}

static void the_best_stay_while_the_metric_gets_worse(void **state) {
    (void)state;
    job.keep.last = 1;
    keep_best_loss(2);
    train_with_losses(1, 2, 3);
    train_with_losses(4, 5);
    assert_string_equal(job_steps(), "1 2 5");
    assert_int_equal(keep_bits(0), WP_KEEP_BEST);
    assert_true(keep_bits(2) & WP_KEEP_LAST);
}

static void a_missing_or_nan_score_is_never_the_best(void **state) {
    (void)state;
    wp_listing *listing = NULL;
    keep_best_loss(1);
    train_with_losses(NAN, 0.5, NO_LOSS, 0.4, NAN);
    assert_string_equal(job_steps(), "4 5");
    assert_ok(wp_listing_open("run", NULL, &listing, &test_error));
    assert_int_equal(wp_listing_best(listing, job.keep.best)->step, 4);
    assert_null(wp_listing_best(listing, &(wp_best){.metric = "accuracy"}));
    wp_listing_free(listing);
}

static void a_score_that_comes_later_counts(void **state) {
    (void)state;
    job.keep.last = 2;
    keep_best_loss(1);
    train_with_losses(5, NO_LOSS);
    assert_ok(wp_checkpoint_annotate(job_checkpoint(2), &(wp_metric){"loss", 1}, 1, &test_error));
    train_with_losses(4, 3, 2);
    assert_string_equal(job_steps(), "2 4 5");
}

static void a_metric_that_never_appears_gets_a_warning(void **state) {
    (void)state;
    job.keep.best = &(wp_best){.metric = "los"};
    job.keep.best_count = 1;
    train_with_losses(5, 4, 3, 2, 1);
    assert_int_equal(job.warnings, 1);
    assert_contains(job.log, "los");
    assert_string_equal(job_steps(), "5");
}

static void a_diverged_loss_does_not_push_out_the_last_finite_checkpoint(void **state) {
    (void)state;
    job.keep.last = 2;
    train_with_losses(3, 2, INFINITY, NAN);
    train_with_losses(NAN, NAN);
    assert_string_equal(job_steps(), "2 5 6");
    assert_int_equal(keep_bits(0), WP_KEEP_LAST_FINITE);
    train_with_losses(1);
    assert_string_equal(job_steps(), "6 7");
}

static void damaged_pinned_and_foreign_things_neither_count_nor_go(void **state) {
    (void)state;
    job_train_to(4);
    assert_ok(wp_checkpoint_pin(job_checkpoint(1), true, &test_error));
    flip_bits(job_file(2, "manifest.json"), 200, 1);
    flip_bits(job_file(4, JOB_DATA), -1, 1);
    run_shell("cd run && mkdir logs 000009-plots empty.tmp && echo x > logs/a && echo x > a.tmp");

    job.keep.last = 2;
    job_train_to(4);
    assert_string_equal(job_steps(), "1 2 3 4 4");
    job_train_to(6);
    job_train_to(7);
    assert_string_equal(job_steps(), "1 2 4 6 7");
    assert_int_equal(keep_bits(0), WP_KEEP_PINNED);
    assert_int_equal(keep_bits(2), WP_KEEP_DAMAGED);
    run_shell("cd run && ls -d logs/a 000009-plots empty.tmp a.tmp > /dev/null");

    assert_ok(wp_checkpoint_pin(job_checkpoint(1), false, &test_error));
    assert_ok(wp_checkpoint_pin(job_checkpoint(7), true, &test_error));
    job_train_to(8);
    assert_string_equal(job_steps(), "2 4 6 7 8");
}

static void a_users_file_inside_a_checkpoint_outlives_it(void **state) {
    (void)state;
    job.keep.last = 1;
    job_train_to(1);
    put_text_file(job_file(1, "samples.txt"), "mine");
    job_train_to(3);
    assert_int_equal(job_resumed_step(), 3);
    assert_string_equal(job_steps(), "3");
    run_shell("grep -rqx mine run");
}

static void pruning_by_hand_does_not_let_damage_push_out_a_good_checkpoint(void **state) {
    (void)state;
    job_train_to(4);
    flip_bits(job_file(4, JOB_DATA), -1, 1);
    job.keep.last = 1;
    for (int dry_run = 1; dry_run >= 0; dry_run--) {
        wp_listing *listing = NULL;
        assert_ok(wp_prune("run", &job.keep, dry_run, NULL, &listing, &test_error));
        assert_int_equal(wp_listing_count(listing), 4);
        assert_int_equal(wp_listing_get(listing, 1)->keep, 0);
        assert_true(wp_listing_get(listing, 2)->keep & WP_KEEP_LAST);
        assert_non_null(wp_listing_get(listing, 3)->damage);
        wp_listing_free(listing);
        assert_string_equal(job_steps(), dry_run ? "1 2 3 4" : "3 4");
    }
}

static atomic_long manifests_opened;

static int count_manifests(disk_call *call) {
    manifests_opened += call->kind == DISK_OPEN && strstr(call->path, "manifest.json");
    return 0;
}

static void step_to(int64_t step) {
    while (wp_run_step(job.run) < step) {
        assert_ok(job_step_and_wait());
    }
}

static long manifests_opened_up_to(int64_t step) {
    step_to(step - 100);
    manifests_opened = 0;
    disk_set_rule(count_manifests);
    step_to(step);
    disk_reset();
    return manifests_opened;
}

static void a_commit_reads_no_more_in_a_long_run(void **state) {
    (void)state;
    job.keep.every_steps = 1;
    assert_ok(job_open());
    long early = manifests_opened_up_to(200);
    assert_in_range(manifests_opened_up_to(700), 1, 3 * early / 2);
    assert_ok(job_close());
}

static void a_long_run_sees_what_others_did_between_its_rounds(void **state) {
    (void)state;
    job.keep.last = 200;
    assert_ok(job_open());
    for (int64_t step = 200; step < 210; step++) {
        step_to(step);
        assert_in_range(count_matches("run/*-step-*"), 200, 203);
    }
    assert_ok(wp_checkpoint_pin(job_checkpoint(10), true, &test_error));
    remove_tree(job_checkpoint(100));
    flip_bits(job_file(150, "manifest.json"), 200, 1);
    step_to(214);
    assert_ok(job_close());
    /* Two of the last 200 no longer count, so two older ones stay. */
    assert_true(strncmp(job_steps(), "10 13 14 15 ", 12) == 0);
    assert_int_equal(count_matches("run/*-step-*"), 202);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        job_test(with_no_rule_or_a_wide_one_everything_stays),
        job_test(each_deletion_is_logged_with_its_rule),
        job_test(restarts_do_not_change_which_hourly_checkpoints_stay),
        job_test(file_times_and_a_clock_that_jumps_back_change_nothing),
        job_test(a_save_after_a_rollback_is_the_newest),
        job_test(the_best_stay_while_the_metric_gets_worse),
        job_test(a_missing_or_nan_score_is_never_the_best),
        job_test(a_score_that_comes_later_counts),
        job_test(a_metric_that_never_appears_gets_a_warning),
        job_test(a_diverged_loss_does_not_push_out_the_last_finite_checkpoint),
        job_test(damaged_pinned_and_foreign_things_neither_count_nor_go),
        job_test(a_commit_reads_no_more_in_a_long_run),
        job_test(a_long_run_sees_what_others_did_between_its_rounds),
        job_test(a_users_file_inside_a_checkpoint_outlives_it),
        job_test(pruning_by_hand_does_not_let_damage_push_out_a_good_checkpoint),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
