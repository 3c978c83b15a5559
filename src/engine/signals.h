/* SIGTERM and SIGUSR1, for as long as some run has asked for them. */
#ifndef WP_ENGINE_SIGNALS_H
#define WP_ENGINE_SIGNALS_H

void wp_signals_acquire(void);
void wp_signals_release(void);

/* Records a signal that another rank received. */
void wp_signals_adopt(int number);

/* Runs the handler that was there before, once. That waits until the state is saved, because such
 * a handler often exits. */
void wp_signals_pass_on(void);

#endif
