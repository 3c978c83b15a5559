#include "policy/decision.h"

static wp_due find_reason(const wp_schedule *schedule, const wp_step_facts *facts) {
    /* Only the step rule may wait for a save that is being written. */
    bool timed = facts->has_time && facts->last_save != WP_SAVE_WRITING;
    wp_due due = wp_schedule_due(schedule, facts->step, facts->now_ns, !timed);
    /* Until a save is collected, the budget does not know what it cost. */
    if (due != WP_NOT_DUE && (due != WP_DUE_BUDGET || facts->last_save == WP_SAVE_COLLECTED)) {
        return due;
    }
    if (facts->voted.action == WP_SAVE) {
        return facts->voted.due ? facts->voted.due : WP_DUE_REQUEST;
    }
    if (facts->deadline && facts->last_save == WP_SAVE_COLLECTED &&
        wp_deadline_needs_trial(facts->deadline, facts->now_ns)) {
        return WP_DUE_TRIAL;
    }
    return facts->new_best ? WP_DUE_BEST : facts->requested ? WP_DUE_REQUEST : WP_NOT_DUE;
}

wp_decision wp_decide(const wp_schedule *schedule, const wp_step_facts *facts) {
    int stop = facts->stop ? facts->stop : facts->voted.stop;
    if (!stop && facts->deadline && wp_deadline_is_near(facts->deadline, facts->now_ns)) {
        stop = WP_STOP_AT_LIMIT;
    }
    if (stop) {
        return (wp_decision){WP_STOP, .stop = stop};
    }
    wp_due due = find_reason(schedule, facts);
    if (due != WP_NOT_DUE) {
        return (wp_decision){WP_SAVE, due, 0};
    }
    bool finished = facts->last_save == WP_SAVE_FINISHED || facts->voted.action == WP_COLLECT;
    return (wp_decision){.action = finished ? WP_COLLECT : WP_GO_ON};
}
