/* The thread that takes requests from a run's folder, so that no step waits for a file system. Only
 * rank 0 has one. Every function accepts NULL, and any thread may call those between the first and
 * the last. */
#ifndef WP_RUN_LISTENER_H
#define WP_RUN_LISTENER_H

#include "waypost.h"

typedef struct wp_listener wp_listener;

/* Borrows the texts. `token` is the lock's. With a `refusal`, that is the answer to every request.
 * NULL if it cannot start. */
wp_listener *wp_listener_start(const char *directory, uint64_t token, const char *refusal,
                               bool may_use_thread);
/* Call it after each step. It looks in the folder if there is no thread to do so. */
void wp_listener_poll(wp_listener *listener);

bool wp_listener_wants_save(const wp_listener *listener);
bool wp_listener_wants_stop(const wp_listener *listener);

/* The save that begins now serves the requests to save that were heard so far. */
void wp_listener_begin_save(wp_listener *listener);
/* Each passes on a failure, or else the path of the checkpoint, which may be NULL. */
void wp_listener_end_save(wp_listener *listener, const wp_error *failure, const char *checkpoint);
void wp_listener_answer_all(wp_listener *listener, const wp_error *failure, const char *checkpoint);

/* An asker who has no answer by now sees that the job has gone. */
void wp_listener_stop(wp_listener *listener);

#endif
