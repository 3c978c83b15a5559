#include "base/checked.h"
#include "policy/retention.h"
#include "support/test.h"

#include <inttypes.h>
#include <math.h>

#define MINUTE (60 * WP_SECOND_NS)
#define HOUR (60 * MINUTE)

enum { MOST = 10000 };

/* A run's folder, without the disk. */
static struct {
    wp_checkpoint saved[MOST];
    wp_metric metrics[MOST];
    size_t saved_count;
    wp_checkpoint *present[MOST];
    size_t count;
    wp_arena arena;
} run;

static const wp_best LOWEST_LOSS = {.metric = "loss"};

static int clear(void **state) {
    (void)state;
    wp_arena_free(&run.arena);
    run.saved_count = run.count = 0;
    return 0;
}

static wp_checkpoint *save(int64_t step, int64_t time_ns) {
    size_t at = run.saved_count++;
    run.saved[at] =
        (wp_checkpoint){.commit = at + 1, .parent_commit = at, .step = step, .time_ns = time_ns};
    run.present[run.count++] = &run.saved[at];
    return &run.saved[at];
}

static wp_checkpoint *score(wp_checkpoint *checkpoint, double loss) {
    run.metrics[checkpoint->commit - 1] = (wp_metric){"loss", loss};
    checkpoint->metrics = &run.metrics[checkpoint->commit - 1];
    checkpoint->metric_count = 1;
    return checkpoint;
}

/* Deletes what the rules let go, and returns the steps that are left. */
static const char *prune(wp_keep keep) {
    assert_ok(wp_retention_decide(&keep, run.present, run.count, &run.arena, &test_error));
    wp_buffer steps = {0};
    size_t left = 0;
    for (size_t i = 0; i < run.count; i++) {
        if (run.present[i]->keep) {
            wp_buffer_printf(&steps, "%s%" PRId64, left ? " " : "", run.present[i]->step);
            run.present[left++] = run.present[i];
        }
    }
    run.count = left;
    const char *text = wp_arena_text(&run.arena, wp_buffer_string(&steps));
    wp_buffer_free(&steps);
    return text;
}

static void the_last_few_stay_and_with_no_rule_all_do(void **state) {
    (void)state;
    for (int step = 1; step <= 10; step++) {
        save(step, 0);
    }
    assert_string_equal(prune((wp_keep){0}), "1 2 3 4 5 6 7 8 9 10");
    assert_string_equal(run.saved[0].reason, "no rule");
    assert_string_equal(prune((wp_keep){.last = 10}), "1 2 3 4 5 6 7 8 9 10");
    assert_string_equal(prune((wp_keep){.last = 5}), "6 7 8 9 10");
    assert_string_equal(run.saved[0].reason, "not kept by: last 5");
    assert_string_equal(run.saved[9].reason, "newest, last 5");
}

static void hourly_survivors_come_on_top_of_the_last_few(void **state) {
    (void)state;
    for (int step = 1; step <= 12; step++) {
        save(step, step * MINUTE * 30);
    }
    assert_string_equal(prune((wp_keep){.last = 2, .every_ns = 2 * HOUR}), "1 5 9 11 12");
    assert_string_equal(run.saved[4].reason, "every 2h");
    assert_string_equal(run.saved[5].reason, "not kept by: last 2, every 2h");
}

static void a_clock_that_jumps_back_costs_no_checkpoint(void **state) {
    (void)state;
    static const int hours[] = {100, 101, 102, 103, 101, 102, 0, 1, 2, 3};
    wp_keep keep = {.last = 1, .every_ns = 2 * HOUR};
    for (int i = 0; i < 6; i++) {
        save(i + 1, hours[i] * HOUR);
    }
    assert_string_equal(prune(keep), "1 3 6");
    for (int i = 6; i < 10; i++) {
        save(i + 1, hours[i] * HOUR);
    }
    assert_string_equal(prune(keep), "1 3 7 9 10");
    assert_string_equal(prune((wp_keep){.last = 2}), "9 10");
}

static void every_n_steps_takes_the_first_save_from_each_multiple_on(void **state) {
    (void)state;
    for (int step = 300; step <= 3300; step += 300) {
        save(step, 0);
    }
    assert_string_equal(prune((wp_keep){.every_steps = 1000}), "1200 2100 3000 3300");
    assert_string_equal(run.saved[3].reason, "every 1000 steps");
}

static void a_save_after_a_rollback_is_the_newest(void **state) {
    (void)state;
    save(500, 0);
    save(600, 0);
    save(700, 0);
    save(550, 0)->parent_commit = 1;
    assert_string_equal(prune((wp_keep){.last = 2}), "500 700 550");
    assert_string_equal(prune((wp_keep){.last = 1}), "550");
}

static void the_best_stay_while_the_metric_gets_worse(void **state) {
    (void)state;
    for (int step = 1; step <= 6; step++) {
        score(save(step, 0), step);
    }
    const wp_best best[] = {{"loss", 2, false}, {"loss", 3, true}};
    assert_string_equal(prune((wp_keep){.best = best, .best_count = 2}), "1 2 4 5 6");
    assert_string_equal(prune((wp_keep){.last = 1, .best = best, .best_count = 1}), "1 2 6");
    assert_string_equal(run.saved[0].reason, "best 2 by loss");
}

static void only_finite_scores_can_be_best(void **state) {
    (void)state;
    score(save(1, 0), NAN);
    assert_int_equal(wp_retention_best(&LOWEST_LOSS, run.present, run.count), run.count);
    score(save(2, 0), 0.5);
    save(3, 0);
    score(save(4, 0), 0.4);
    score(save(5, 0), -INFINITY);
    score(save(6, 0), 0.4);
    assert_int_equal(wp_retention_best(&LOWEST_LOSS, run.present, run.count), 3);
    assert_string_equal(prune((wp_keep){.best = &LOWEST_LOSS, .best_count = 1}), "4 6");
}

static void the_last_finite_checkpoint_outlives_a_divergence(void **state) {
    (void)state;
    for (int step = 1; step <= 8; step++) {
        prune((wp_keep){.last = 2});
        score(save(step, 0), step <= 3 ? 1 : NAN);
    }
    assert_string_equal(prune((wp_keep){.last = 2}), "3 7 8");
    assert_string_equal(run.saved[2].reason, "last with finite metrics");
    score(save(9, 0), 1);
    assert_string_equal(prune((wp_keep){.last = 2}), "8 9");
}

static void pinned_and_damaged_ones_stay_and_fill_no_place(void **state) {
    (void)state;
    score(save(1, 0), 0.1)->pinned = true;
    score(save(2, 0), 0.2)->damage = "truncated";
    score(save(3, 0), 0.3);
    score(save(4, 0), 0.4);
    score(save(5, 0), 0.5);
    score(save(6, 0), 0.6)->pinned = true;
    save(7, 0)->damage = "truncated";
    assert_string_equal(prune((wp_keep){.last = 1, .best = &LOWEST_LOSS, .best_count = 1}),
                        "1 2 3 5 6 7");
    assert_string_equal(run.saved[5].reason, "newest, last 1, pinned");
    assert_int_equal(run.saved[6].keep, WP_KEEP_DAMAGED);
}

static void a_save_at_the_same_step_replaces_its_parent(void **state) {
    (void)state;
    score(save(1, 0), 1)->pinned = true;
    score(save(1, 0), 1)->pinned = true;
    score(save(1, 0), 1)->pinned = true;
    assert_int_equal(wp_retention_best(&LOWEST_LOSS, run.present, run.count), 2);
    assert_string_equal(prune((wp_keep){0}), "1");
    assert_int_equal(run.present[0]->commit, 3);
    assert_string_equal(run.saved[0].reason, "replaced by commit 2 of the same step");
}

static void a_replacement_loses_no_pin_and_involves_no_damage(void **state) {
    (void)state;
    save(1, 0)->pinned = true;
    save(1, 0);
    save(2, 0);
    save(2, 0)->damage = "truncated";
    save(2, 0);
    save(2, 0)->parent_commit = 2;
    assert_string_equal(prune((wp_keep){0}), "1 1 2 2 2 2");
}

static void a_replacement_keeps_its_parents_periodic_place(void **state) {
    const wp_keep rules[] = {{.every_ns = HOUR}, {.every_steps = 100}};
    for (size_t i = 0; i < WP_COUNT(rules); i++) {
        clear(state);
        save(100, 0);
        save(200, HOUR);
        save(300, 2 * HOUR);
        save(200, 2 * HOUR + MINUTE)->parent_commit = 2;
        assert_string_equal(prune(rules[i]), "100 300 200");
        save(210, 2 * HOUR + 2 * MINUTE);
        assert_string_equal(prune(rules[i]), "100 300 200 210");
    }
}

/* Training with uneven saves, repeated steps, rollbacks, NaNs, pins, damage and clock jumps. */
static const char *simulate(uint64_t seed, int saves, bool prune_each_time) {
    wp_random random;
    wp_random_seed(&random, seed);
    const wp_best best = {"loss", wp_random_below(&random, 4), seed % 2};
    wp_keep keep = {.best = &best};
    keep.last = wp_random_below(&random, 4);
    keep.every_ns = (int64_t)wp_random_below(&random, 3) * HOUR;
    keep.every_steps = (int64_t)wp_random_below(&random, 3) * 100;
    keep.best_count = wp_random_below(&random, 2);
    clear(NULL);
    wp_checkpoint *last = save(1000, 0);
    for (int i = 1; i < saves; i++) {
        uint64_t event = wp_random_below(&random, 20);
        int64_t steps = 1 + (int64_t)wp_random_below(&random, 60);
        int64_t time_ns = last->time_ns + (event == 0 ? -5 * HOUR : steps * MINUTE);
        if (event == 1 && !last->damage) {
            const wp_checkpoint *parent = last;
            last = save(parent->step, parent->time_ns);
            last->metrics = parent->metrics;
            last->metric_count = parent->metric_count;
            last->pinned = parent->pinned;
        } else {
            last = save(last->step + (event == 2 ? -3 * steps : steps), time_ns);
            score(last, event > 14 ? NAN : (double)wp_random_below(&random, 10));
            last->metric_count = event != 3;
            last->pinned = event == 4;
            last->damage = event == 5 ? "truncated" : NULL;
        }
        if (prune_each_time) {
            prune(keep);
        }
    }
    return prune(keep);
}

static void pruning_after_every_save_leaves_what_pruning_once_does(void **state) {
    (void)state;
    for (uint64_t seed = 0; seed < 500; seed++) {
        wp_buffer once = {0};
        int saves = 2 + (int)(seed % 60);
        wp_buffer_text(&once, simulate(seed, saves, false));
        assert_string_equal(simulate(seed, saves, true), wp_buffer_string(&once));
        wp_buffer_free(&once);
    }
}

static void a_run_of_ten_thousand_checkpoints_is_decided(void **state) {
    (void)state;
    for (int step = 1; step <= MOST; step++) {
        score(save(step, step * MINUTE), fabs(step - 77.0));
    }
    wp_keep keep = {.last = 2,
                    .every_ns = 100 * HOUR,
                    .every_steps = 4000,
                    .best = &LOWEST_LOSS,
                    .best_count = 1};
    assert_string_equal(prune(keep), "1 77 4000 6001 8000 9999 10000");
}

static void rules_that_make_no_sense_are_refused(void **state) {
    (void)state;
    const wp_best nameless = {.metric = ""};
    const wp_keep rules[] = {{.last = SIZE_MAX},
                             {.every_ns = -HOUR},
                             {.every_steps = -5},
                             {.best_count = 1},
                             {.best = &nameless, .best_count = 1}};
    const char *const causes[] = {"negative", "every -1h", "every -5 steps", "name", "name"};
    for (size_t i = 0; i < WP_COUNT(rules); i++) {
        assert_fails(wp_retention_check(&rules[i], &test_error), WP_INVALID, causes[i]);
    }
}

#define in_new_run(test) cmocka_unit_test_teardown(test, clear)

int main(void) {
    const struct CMUnitTest tests[] = {
        in_new_run(the_last_few_stay_and_with_no_rule_all_do),
        in_new_run(hourly_survivors_come_on_top_of_the_last_few),
        in_new_run(a_clock_that_jumps_back_costs_no_checkpoint),
        in_new_run(every_n_steps_takes_the_first_save_from_each_multiple_on),
        in_new_run(a_save_after_a_rollback_is_the_newest),
        in_new_run(the_best_stay_while_the_metric_gets_worse),
        in_new_run(only_finite_scores_can_be_best),
        in_new_run(the_last_finite_checkpoint_outlives_a_divergence),
        in_new_run(pinned_and_damaged_ones_stay_and_fill_no_place),
        in_new_run(a_save_at_the_same_step_replaces_its_parent),
        in_new_run(a_replacement_loses_no_pin_and_involves_no_damage),
        in_new_run(a_replacement_keeps_its_parents_periodic_place),
        in_new_run(pruning_after_every_save_leaves_what_pruning_once_does),
        in_new_run(a_run_of_ten_thousand_checkpoints_is_decided),
        in_new_run(rules_that_make_no_sense_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
