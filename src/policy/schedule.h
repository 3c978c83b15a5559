/* When to save. The caller supplies the time, from a clock that does not jump. */
#ifndef WP_POLICY_SCHEDULE_H
#define WP_POLICY_SCHEDULE_H

#include "waypost.h"

typedef enum wp_due {
    WP_NOT_DUE,
    WP_DUE_STEPS,
    WP_DUE_TIME,
    WP_DUE_BUDGET,
    WP_DUE_BEST,
    WP_DUE_TRIAL, /* see wp_deadline_needs_trial */
    WP_DUE_REQUEST
} wp_due;

typedef struct wp_schedule {
    int64_t every_steps;
    int64_t every_ns;
    double max_overhead;
    int64_t since_ns; /* when training began, or went on after the last save */
    int64_t cost_ns;  /* what the last save took from training; 0 before the first */
} wp_schedule;

/* Checks the options. With none set, the schedule is every ten minutes. */
wp_status wp_schedule_init(wp_schedule *schedule, int64_t every_steps, int64_t every_ns,
                           double max_overhead, wp_error *error);

/* Whether a rule looks at the time. If none does, `now_ns` below is ignored. */
bool wp_schedule_uses_time(const wp_schedule *schedule);

/* Whether to save now that `step` steps are done. Only the step rule interrupts a `busy` writer,
 * since waiting for it would stall training: the others come due when it is free. */
wp_due wp_schedule_due(const wp_schedule *schedule, int64_t step, int64_t now_ns, bool busy);

/* Training goes on at `now_ns`, after a resume or a save. */
void wp_schedule_restart(wp_schedule *schedule, int64_t now_ns);

/* The last save took this much from training: its pause, and the processor time of its writers. */
void wp_schedule_charge(wp_schedule *schedule, int64_t cost_ns);

/* About how far apart the saves will be, if a step takes that long. */
double wp_schedule_period_ns(const wp_schedule *schedule, double step_ns);

/* Whether a save will come due within `lead_ns` of the next step's end, `elapsed_ns` after the last
 * one, if a step takes that long. */
bool wp_schedule_is_near(const wp_schedule *schedule, int64_t step, double elapsed_ns,
                         double step_ns, double lead_ns);

/* For messages: "every 100 steps". */
const char *wp_schedule_reason(const wp_schedule *schedule, wp_due due, char text[64]);

#endif
