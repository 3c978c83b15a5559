#include "policy/deadline.h"

#include "base/checked.h"

#define STEP_MARGIN 1.5
/* The last save may have to wait for one that is under way. */
#define SAVE_MARGIN 2.5
/* For the process to end. */
#define EXIT_NS (15 * WP_SECOND_NS)
#define EXIT_SHARE 0.1

void wp_deadline_end_step(wp_deadline *deadline, int64_t now_ns) {
    int64_t step_ns = now_ns > deadline->step_began_ns ? now_ns - deadline->step_began_ns : 0;
    if (deadline->steps_seen++ < 2 || step_ns > deadline->step_ns) {
        deadline->step_ns = step_ns;
    }
    deadline->step_began_ns = now_ns;
}

void wp_deadline_begin_step(wp_deadline *deadline, int64_t now_ns) {
    deadline->step_began_ns = now_ns;
}

void wp_deadline_leave_out(wp_deadline *deadline, int64_t pause_ns) {
    deadline->step_began_ns += pause_ns;
}

void wp_deadline_note_save(wp_deadline *deadline, int64_t duration_ns) {
    deadline->has_saved = true;
    deadline->save_ns = duration_ns > deadline->save_ns ? duration_ns : deadline->save_ns;
}

static double span_ns(int64_t from_ns, int64_t to_ns) {
    return (double)to_ns - (double)from_ns;
}

bool wp_deadline_is_near(const wp_deadline *deadline, int64_t now_ns) {
    if (!deadline->is_set) {
        return false;
    }
    double exit_ns = EXIT_SHARE * (double)deadline->allowed_ns;
    double needed_ns = STEP_MARGIN * deadline->steps_ahead * (double)deadline->step_ns +
                       SAVE_MARGIN * ((double)deadline->save_ns + (double)deadline->upload_ns) +
                       (exit_ns < (double)EXIT_NS ? exit_ns : (double)EXIT_NS);
    return span_ns(deadline->began_ns, now_ns) + needed_ns >= (double)deadline->allowed_ns;
}

bool wp_deadline_needs_trial(const wp_deadline *deadline, int64_t now_ns) {
    return deadline->is_set && !deadline->has_saved &&
           span_ns(deadline->began_ns, now_ns) >= (double)deadline->allowed_ns / 2;
}
