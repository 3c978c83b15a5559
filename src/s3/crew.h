/* Runs tasks that wait for the network. Unlike with wp_parallel, the calling thread takes none, so
 * it hears of an interruption at once and can cancel a task that is stuck. */
#ifndef WP_S3_CREW_H
#define WP_S3_CREW_H

#include "s3/watch.h"

/* A task passes `watch` to whatever waits, and sets `moved_bytes` if it counts as progress. */
typedef wp_status (*wp_crew_task)(void *context, size_t index, const wp_watch *watch,
                                  uint64_t *moved_bytes, wp_error *error);

/* Starts tasks 0 to count - 1 in order, while the calling thread polls `watch` and adds to its
 * done_bytes. The first failure cancels the other tasks, and is the result. */
wp_status wp_crew_run(int threads, size_t count, wp_crew_task task, void *context, wp_watch *watch,
                      wp_error *error);

/* For wp_crew_wait, which must not depend on the time of day. */
void wp_crew_condition_init(pthread_cond_t *condition);
void wp_crew_wait(pthread_cond_t *condition, pthread_mutex_t *lock, int64_t duration_ns);

#endif
