/* When to leave, so as to be gone by a given time. The caller supplies the times, from a clock that
 * does not jump. */
#ifndef WP_POLICY_DEADLINE_H
#define WP_POLICY_DEADLINE_H

#include "waypost.h"

/* Starts as {0}, which is no deadline. Each duration is the longest so far. */
typedef struct wp_deadline {
    bool is_set;
    int64_t began_ns;
    int64_t allowed_ns;
    int steps_ahead; /* that pass before the next chance to stop takes effect */
    int64_t step_began_ns;
    int64_t steps_seen;
    int64_t step_ns;
    bool has_saved;
    int64_t save_ns;
    int64_t upload_ns;
} wp_deadline;

/* A step has ended, and the next begins. The first may compile, so it counts only until the second.
 */
void wp_deadline_end_step(wp_deadline *deadline, int64_t now_ns);
/* The time since the last step went on something else, such as a restore. */
void wp_deadline_begin_step(wp_deadline *deadline, int64_t now_ns);
/* A save's pause is no part of the step, but an evaluation before it is. */
void wp_deadline_leave_out(wp_deadline *deadline, int64_t pause_ns);
void wp_deadline_note_save(wp_deadline *deadline, int64_t duration_ns);

/* Whether going on would leave too little time. */
bool wp_deadline_is_near(const wp_deadline *deadline, int64_t now_ns);
/* Whether half the time has passed with no save to measure. */
bool wp_deadline_needs_trial(const wp_deadline *deadline, int64_t now_ns);

#endif
