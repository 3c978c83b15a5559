#include "policy/schedule.h"

#include "base/checked.h"
#include "base/error.h"

#include <inttypes.h>
#include <stdio.h>

#define DEFAULT_EVERY_NS (600 * WP_SECOND_NS)

wp_status wp_schedule_init(wp_schedule *schedule, int64_t every_steps, int64_t every_ns,
                           double max_overhead, wp_error *error) {
    if (every_steps < 0) {
        return WP_FAIL(error, WP_INVALID, "every_steps is %" PRId64 ", but must be positive.",
                       every_steps);
    }
    if (every_ns < 0) {
        char text[32];
        return WP_FAIL(error, WP_INVALID, "The time between saves is %s, but must be positive.",
                       wp_duration_format(every_ns, text));
    }
    if (!(max_overhead >= 0 && max_overhead < 1)) {
        return WP_FAIL(error, WP_INVALID,
                       "max_overhead is %g, but must lie between 0 and 1. For 1%%, give 0.01.",
                       max_overhead);
    }
    *schedule = (wp_schedule){
        .every_steps = every_steps, .every_ns = every_ns, .max_overhead = max_overhead};
    if (every_steps == 0 && !wp_schedule_uses_time(schedule)) {
        schedule->every_ns = DEFAULT_EVERY_NS;
    }
    return WP_OK;
}

bool wp_schedule_uses_time(const wp_schedule *schedule) {
    return schedule->every_ns > 0 || schedule->max_overhead > 0;
}

wp_due wp_schedule_due(const wp_schedule *schedule, int64_t step, int64_t now_ns, bool busy) {
    /* Multiples, not a count since the last save, so that a resume does not shift them. */
    if (schedule->every_steps > 0 && step > 0 && step % schedule->every_steps == 0) {
        return WP_DUE_STEPS;
    }
    if (busy || now_ns <= schedule->since_ns) {
        return WP_NOT_DUE;
    }
    uint64_t elapsed_ns = (uint64_t)now_ns - (uint64_t)schedule->since_ns;
    if (schedule->every_ns > 0 && elapsed_ns >= (uint64_t)schedule->every_ns) {
        return WP_DUE_TIME;
    }
    /* The cost is unknown until a save has been made, so the first one is due at once. */
    if (schedule->max_overhead > 0 &&
        (double)elapsed_ns * schedule->max_overhead >= (double)schedule->cost_ns) {
        return WP_DUE_BUDGET;
    }
    return WP_NOT_DUE;
}

void wp_schedule_restart(wp_schedule *schedule, int64_t now_ns) {
    schedule->since_ns = now_ns;
}

void wp_schedule_charge(wp_schedule *schedule, int64_t cost_ns) {
    schedule->cost_ns = cost_ns > 0 ? cost_ns : 0;
}

double wp_schedule_period_ns(const wp_schedule *schedule, double step_ns) {
    const double periods[] = {
        (double)schedule->every_steps * step_ns, (double)schedule->every_ns,
        schedule->max_overhead > 0 ? (double)schedule->cost_ns / schedule->max_overhead : 0};
    double shortest = 0;
    for (size_t i = 0; i < WP_COUNT(periods); i++) {
        shortest =
            periods[i] > 0 && (shortest == 0 || periods[i] < shortest) ? periods[i] : shortest;
    }
    return shortest > step_ns ? shortest : step_ns;
}

bool wp_schedule_is_near(const wp_schedule *schedule, int64_t step, double elapsed_ns,
                         double step_ns, double lead_ns) {
    wp_schedule by_time = *schedule;
    int64_t every = schedule->every_steps;
    by_time.every_steps = 0;
    return (every > 0 && (double)(every - 1 - step % every) * step_ns <= lead_ns) ||
           (wp_schedule_uses_time(schedule) &&
            wp_schedule_period_ns(&by_time, step_ns) - elapsed_ns - step_ns <= lead_ns);
}

const char *wp_schedule_reason(const wp_schedule *schedule, wp_due due, char text[64]) {
    char duration[32];
    if (due == WP_DUE_STEPS && schedule->every_steps == 1) {
        (void)snprintf(text, 64, "every step");
    } else if (due == WP_DUE_STEPS) {
        (void)snprintf(text, 64, "every %" PRId64 " steps", schedule->every_steps);
    } else if (due == WP_DUE_TIME) {
        (void)snprintf(text, 64, "every %s", wp_duration_format(schedule->every_ns, duration));
    } else if (due == WP_DUE_BUDGET) {
        (void)snprintf(text, 64, "within %.3g%% overhead", schedule->max_overhead * 100);
    } else if (due == WP_DUE_TRIAL) {
        (void)snprintf(text, 64, "to measure a save before the time limit");
    } else {
        (void)snprintf(text, 64, "%s", due == WP_DUE_BEST ? "a new best" : "on request");
    }
    return text;
}
