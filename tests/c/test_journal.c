/* The journal, the history that it gives, and the proof of a resume. */
#include "format/journal.h"
#include "support/job.h"

#include <errno.h>
#include <math.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define JOURNAL "run/" WP_JOURNAL_NAME

static double loss_at(int64_t step) {
    return 1 / sqrt((double)step + 1);
}

static void step_with(double loss) {
    assert_ok(wp_run_metric(job.run, "loss", loss, &test_error));
    assert_ok(job_step());
}

static void train_to(int64_t last) {
    while (wp_run_step(job.run) < last) {
        step_with(loss_at(wp_run_step(job.run) + 1));
    }
}

/* Leaves a checkpoint of step 10, and six steps after it in the journal. */
static void die_at_16(void) {
    job.options.every_steps = 10;
    assert_ok(job_open());
    train_to(16);
    assert_ok(job_abandon());
}

static wp_history *history_of_run(void) {
    wp_history *history = NULL;
    assert_ok(wp_history_open("run", &history, &test_error));
    return history;
}

static void expect_steps_up_to(int64_t last) {
    wp_history *history = history_of_run();
    assert_int_equal(wp_history_count(history), last);
    for (int64_t step = 1; step <= last; step++) {
        const wp_history_step *one = wp_history_get(history, (size_t)step - 1);
        assert_int_equal(one->step, step);
        assert_int_equal(one->metric_count, 1);
        assert_true(one->metrics[0].value == loss_at(step));
    }
    wp_history_free(history);
}

static wp_proof proof_now(void) {
    wp_proof proof;
    assert_true(wp_run_proof(job.run, &proof));
    return proof;
}

static void repeated_steps_prove_a_resume_and_count_once(void **state) {
    (void)state;
    die_at_16();
    assert_ok(job_open());
    assert_int_equal(proof_now().verdict, WP_UNPROVEN);
    train_to(25);
    assert_int_equal(proof_now().verdict, WP_EXACT);
    assert_int_equal(proof_now().steps, 6);
    assert_ok(job_close());
    expect_steps_up_to(25);
}

static void noise_may_grow_but_not_jump(void **state) {
    static const struct {
        double errors[6];
        wp_verdict verdict;
        int64_t step;
    } cases[] = {{{0, 1e-7, 3e-7, 1e-6, 2e-5, 5e-5}, WP_CLOSE, 0},
                 {{0, 1e-7, 1e-7, 0.02, 0, 0}, WP_DIVERGED, 14},
                 {{0, 1e-3, 0, 0, 0, 0}, WP_DIVERGED, 12},
                 {{NAN, 0, 0, 0, 0, 0}, WP_DIVERGED, 11}};
    (void)state;
    die_at_16();
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        assert_ok(job_open());
        for (int k = 0; k < 6; k++) {
            step_with(loss_at(11 + k) * (1 + cases[i].errors[k]));
        }
        assert_int_equal(proof_now().verdict, cases[i].verdict);
        assert_int_equal(proof_now().step, cases[i].step);
        assert_int_equal(strstr(job.log, "has diverged") != NULL, cases[i].step != 0);
        assert_ok(job_abandon());
    }
}

static void a_registered_rate_that_differs_is_named(void **state) {
    (void)state;
    die_at_16();
    assert_ok(job_open());
    job_set(11);
    job.state.rate *= 2;
    assert_ok(wp_run_advance(job.run, &test_error));
    assert_int_equal(proof_now().verdict, WP_DIVERGED);
    assert_contains(proof_now().cause, "scheduler");
}

static void a_change_on_purpose_proves_nothing(void **state) {
    (void)state;
    die_at_16();
    assert_ok(job_open());
    wp_run_note_change(job.run, "A new rate.");
    train_to(16);
    assert_int_equal(proof_now().verdict, WP_UNPROVEN);
    assert_string_equal(proof_now().cause, "A new rate.");
}

static void a_journal_cut_anywhere_harms_no_resume(void **state) {
    (void)state;
    die_at_16();
    run_shell("cp -r run whole");
    for (off_t size = path_facts(JOURNAL).st_size; size >= 0; size -= size < 40 ? 5 : 37) {
        run_shell("rm -r run && cp -r whole run");
        assert_int_equal(truncate(JOURNAL, size), 0);
        assert_ok(job_open());
        train_to(18);
        assert_int_not_equal(proof_now().verdict, WP_DIVERGED);
        assert_int_equal(job.warnings, 0);
        assert_ok(job_close());
        wp_history *history = history_of_run();
        const wp_history_step *last = wp_history_get(history, wp_history_count(history) - 1);
        assert_true(last->step == 18 && last->metrics[0].value == loss_at(18));
        wp_history_free(history);
    }
}

static void a_flipped_bit_gives_no_wrong_number(void **state) {
    (void)state;
    die_at_16();
    for (off_t at = 0; at < path_facts(JOURNAL).st_size; at++) {
        flip_bits(JOURNAL, at, 4);
        wp_history *history = history_of_run();
        assert_true(wp_history_unreadable_bytes(history) > 0);
        assert_in_range(wp_history_count(history), 15, 16);
        for (size_t i = 0; i < wp_history_count(history); i++) {
            const wp_history_step *one = wp_history_get(history, i);
            assert_true(!one->metric_count || one->metrics[0].value == loss_at(one->step));
        }
        wp_history_free(history);
        flip_bits(JOURNAL, at, 4);
    }
}

static void a_journal_that_cannot_be_written_costs_one_warning_and_catches_up(void **state) {
    (void)state;
    job.options.every_steps = 10;
    assert_ok(job_open());
    disk_fail(DISK_WRITE, WP_JOURNAL_NAME, ENOSPC);
    train_to(30);
    assert_ok(wp_run_wait(job.run, &test_error));
    disk_reset();
    assert_ok(job_close());
    assert_int_equal(job.warnings, 1);
    assert_string_equal(job_steps(), "10 20 30");
    expect_steps_up_to(30);
}

static atomic_size_t read_bytes;

static int count_reads(disk_call *call) {
    read_bytes += call->kind == DISK_READ && strstr(call->path, WP_JOURNAL_NAME) ? call->size : 0;
    return 0;
}

static void a_long_journal_is_small_and_opens_by_its_tail(void **state) {
    enum { STEPS = 60000 };
    (void)state;
    job.options.every_steps = STEPS;
    assert_ok(job_open());
    train_to(STEPS + 5);
    assert_ok(job_abandon());
    assert_in_range(path_facts(JOURNAL).st_size, 20 * WP_PAGE_BYTES, 100 * STEPS);
    expect_steps_up_to(STEPS + 5);
    disk_set_rule(count_reads);
    assert_ok(job_open());
    assert_in_range(read_bytes, 1, 4 * WP_PAGE_BYTES);
    train_to(STEPS + 5);
    assert_int_equal(proof_now().steps, 5);
}

static void the_id_outlives_a_kill_before_the_first_save_but_not_the_checkpoints(void **state) {
    char id[40];
    (void)state;
    assert_ok(job_open());
    (void)snprintf(id, sizeof id, "%s", wp_run_id(job.run));
    assert_int_equal(strlen(id), 32);
    assert_ok(job_abandon());
    job_train_to(2);
    assert_ok(job_open());
    assert_string_equal(wp_run_id(job.run), id);
    assert_ok(job_close());
    run_shell("rm -r run/0*");
    assert_ok(job_open());
    assert_string_not_equal(wp_run_id(job.run), id);
    assert_ok(job_close());
    expect_steps_up_to(0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        job_test(repeated_steps_prove_a_resume_and_count_once),
        job_test(noise_may_grow_but_not_jump),
        job_test(a_registered_rate_that_differs_is_named),
        job_test(a_change_on_purpose_proves_nothing),
        job_test(a_journal_cut_anywhere_harms_no_resume),
        job_test(a_flipped_bit_gives_no_wrong_number),
        job_test(a_journal_that_cannot_be_written_costs_one_warning_and_catches_up),
        job_test(a_long_journal_is_small_and_opens_by_its_tail),
        job_test(the_id_outlives_a_kill_before_the_first_save_but_not_the_checkpoints),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
