/* The signals that ask a job to save and stop, for as long as some run has asked for them. */
#ifndef WP_OS_SIGNALS_H
#define WP_OS_SIGNALS_H

#include "waypost.h"

/* One run's use of them. Starts as {0}. */
typedef struct wp_signals {
    uint64_t numbers; /* bit n - 1 for signal n */
    bool acquired;
    bool answered; /* the run has saved on a signal */
} wp_signals;

wp_status wp_signals_choose(const wp_run_options *options, wp_signals *out, wp_error *error);
void wp_signals_acquire(wp_signals *signals);
void wp_signals_release(wp_signals *signals);

/* The run has saved on this signal, which only another rank may have received. */
void wp_signals_answer(wp_signals *signals, int number);

/* Runs the handler that was there before, once. That waits until every open run has saved, because
 * such a handler often exits. */
void wp_signals_pass_on(void);

/* How many have arrived in this process. */
unsigned wp_signals_count(void);
/* The signal that came or the cause that was answered, as in wp_decision, or 0. */
int wp_signals_stop_cause(void);

#endif
