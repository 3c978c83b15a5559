#include "base/checked.h"
#include "policy/decision.h"
#include "support/test.h"

#include <math.h>

#define SECOND WP_SECOND_NS

static wp_schedule start(int64_t every_steps, int64_t every_ns, double max_overhead) {
    wp_schedule schedule;
    assert_ok(wp_schedule_init(&schedule, every_steps, every_ns, max_overhead, &test_error));
    wp_schedule_restart(&schedule, 1000 * SECOND);
    return schedule;
}

static void the_default_is_every_ten_minutes(void **state) {
    (void)state;
    char text[64];
    wp_schedule schedule = start(0, 0, 0);
    assert_int_equal(wp_schedule_due(&schedule, 5, 1599 * SECOND, false), WP_NOT_DUE);
    assert_int_equal(wp_schedule_due(&schedule, 6, 1600 * SECOND, false), WP_DUE_TIME);
    assert_string_equal(wp_schedule_reason(&schedule, WP_DUE_TIME, text), "every 10m");
}

static void the_step_rule_alone_ignores_the_time(void **state) {
    (void)state;
    char text[64];
    wp_schedule schedule = start(100, 0, 0);
    assert_false(wp_schedule_uses_time(&schedule));
    assert_int_equal(wp_schedule_due(&schedule, 199, INT64_MAX, false), WP_NOT_DUE);
    assert_int_equal(wp_schedule_due(&schedule, 200, 0, false), WP_DUE_STEPS);
    assert_string_equal(wp_schedule_reason(&schedule, WP_DUE_STEPS, text), "every 100 steps");
}

static void only_the_step_rule_interrupts_a_busy_writer(void **state) {
    (void)state;
    wp_schedule schedule = start(100, 60 * SECOND, 0.01);
    assert_int_equal(wp_schedule_due(&schedule, 100, 2000 * SECOND, true), WP_DUE_STEPS);
    assert_int_equal(wp_schedule_due(&schedule, 101, 2000 * SECOND, true), WP_NOT_DUE);
    assert_int_equal(wp_schedule_due(&schedule, 102, 2000 * SECOND, false), WP_DUE_TIME);
    wp_schedule_restart(&schedule, 2000 * SECOND);
    wp_schedule_charge(&schedule, SECOND);
    assert_int_equal(wp_schedule_due(&schedule, 103, 2059 * SECOND, false), WP_NOT_DUE);
}

static void the_budget_is_spent_but_not_passed(void **state) {
    (void)state;
    wp_schedule schedule = start(0, 0, 0.01);
    int64_t now_ns = schedule.since_ns;
    int64_t spent_ns = 0;
    for (int64_t step = 1; step <= 100000; step++) {
        now_ns += SECOND;
        if (wp_schedule_due(&schedule, step, now_ns, false)) {
            int64_t cost_ns = step < 50000 ? SECOND / 2 : 3 * SECOND;
            now_ns += cost_ns;
            spent_ns += cost_ns;
            wp_schedule_restart(&schedule, now_ns);
            wp_schedule_charge(&schedule, cost_ns);
        }
    }
    /* The latest save is not yet paid for. */
    assert_in_range(spent_ns, 990 * SECOND, 1003 * SECOND);
    char text[64];
    assert_string_equal(wp_schedule_reason(&schedule, WP_DUE_BUDGET, text), "within 1% overhead");
}

static void options_that_make_no_sense_are_refused(void **state) {
    (void)state;
    wp_schedule schedule;
    assert_fails(wp_schedule_init(&schedule, -1, 0, 0, &test_error), WP_INVALID, "every_steps");
    assert_fails(wp_schedule_init(&schedule, 0, -SECOND, 0, &test_error), WP_INVALID, "-1s");
    assert_fails(wp_schedule_init(&schedule, 0, 0, 1, &test_error), WP_INVALID, "give 0.01");
    assert_fails(wp_schedule_init(&schedule, 0, 0, NAN, &test_error), WP_INVALID, "max_overhead");
}

static void the_most_urgent_fact_decides(void **state) {
    (void)state;
    static const struct {
        wp_step_facts facts;
        wp_action action;
        wp_due due;
    } cases[] = {
        {{.step = 3}, WP_GO_ON, WP_NOT_DUE},
        {{.step = 3, .last_save = WP_SAVE_FINISHED}, WP_COLLECT, WP_NOT_DUE},
        {{.step = 10, .last_save = WP_SAVE_WRITING}, WP_SAVE, WP_DUE_STEPS},
        {{3, true, .now_ns = 100}, WP_SAVE, WP_DUE_TIME},
        {{3, true, .now_ns = 100, .last_save = WP_SAVE_WRITING}, WP_GO_ON, WP_NOT_DUE},
        {{3, true, .now_ns = 50, .last_save = WP_SAVE_FINISHED}, WP_COLLECT, WP_NOT_DUE},
        {{3, true, .now_ns = 50}, WP_SAVE, WP_DUE_BUDGET},
        {{.step = 3, .new_best = true}, WP_SAVE, WP_DUE_BEST},
        {{.step = 3, .voted.action = WP_SAVE}, WP_SAVE, WP_DUE_REQUEST},
        {{.step = 10, .stop = 15}, WP_STOP, WP_NOT_DUE},
    };
    wp_schedule schedule;
    assert_ok(wp_schedule_init(&schedule, 10, 100, 0.5, &test_error));
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        wp_decision decision = wp_decide(&schedule, &cases[i].facts);
        decision = wp_decision_of_vote(wp_decision_vote(decision), decision.due);
        assert_int_equal(decision.action, cases[i].action);
        assert_int_equal(decision.due, cases[i].due);
        assert_int_equal(decision.stop, cases[i].facts.stop);
    }
}

static void a_save_is_near_by_whichever_rule_comes_first(void **state) {
    (void)state;
    const double second = (double)SECOND;
    wp_schedule schedule = start(100, 0, 0);
    assert_false(wp_schedule_is_near(&schedule, 188, 88 * second, second, 10 * second));
    assert_true(wp_schedule_is_near(&schedule, 189, 89 * second, second, 10 * second));
    assert_true(wp_schedule_is_near(&schedule, 199, 9900 * second, 100 * second, 10 * second));
    schedule = start(100, 60 * SECOND, 0);
    assert_false(wp_schedule_is_near(&schedule, 148, 48 * second, second, 10 * second));
    assert_true(wp_schedule_is_near(&schedule, 149, 49 * second, second, 10 * second));
    assert_true(wp_schedule_is_near(&schedule, 195, 20 * second, second, 10 * second));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_most_urgent_fact_decides),
        cmocka_unit_test(the_default_is_every_ten_minutes),
        cmocka_unit_test(the_step_rule_alone_ignores_the_time),
        cmocka_unit_test(only_the_step_rule_interrupts_a_busy_writer),
        cmocka_unit_test(the_budget_is_spent_but_not_passed),
        cmocka_unit_test(a_save_is_near_by_whichever_rule_comes_first),
        cmocka_unit_test(options_that_make_no_sense_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
