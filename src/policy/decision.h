/* Whether to go on, save or stop after a step. */
#ifndef WP_POLICY_DECISION_H
#define WP_POLICY_DECISION_H

#include "policy/deadline.h"
#include "policy/schedule.h"

/* Each includes those before it. */
typedef enum wp_action {
    WP_GO_ON,
    WP_COLLECT, /* take over the result of the last save */
    WP_SAVE,
    WP_STOP
} wp_action;

/* Causes of a stop, beside the signals. */
enum { WP_STOP_AT_LIMIT = 128, WP_STOP_ON_REQUEST };

typedef struct wp_decision {
    wp_action action;
    wp_due due; /* why to save */
    int stop;   /* why to stop: a signal, or one of the causes above */
} wp_decision;

typedef enum wp_last_save { WP_SAVE_COLLECTED, WP_SAVE_WRITING, WP_SAVE_FINISHED } wp_last_save;

/* What is left at zero is not known, and asks for nothing. */
typedef struct wp_step_facts {
    int64_t step;
    bool has_time;
    int64_t now_ns;
    wp_last_save last_save;
    int stop;                    /* as in wp_decision */
    const wp_deadline *deadline; /* it needs the time */
    bool requested;
    bool new_best;
    wp_decision voted; /* by the ranks, a step ago */
} wp_step_facts;

wp_decision wp_decide(const wp_schedule *schedule, const wp_step_facts *facts);

/* A decision as one number, of which the highest wins. The reason for a save does not travel. */
static inline int32_t wp_decision_vote(wp_decision decision) {
    return (int32_t)decision.action + decision.stop;
}

static inline wp_decision wp_decision_of_vote(int32_t vote, wp_due own_reason) {
    return vote > WP_STOP ? (wp_decision){WP_STOP, .stop = vote - WP_STOP}
                          : (wp_decision){(wp_action)vote, own_reason, 0};
}

#endif
