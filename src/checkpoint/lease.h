/* A follower's side of followers.h: its lease, and the thread that renews it. */
#ifndef WP_CHECKPOINT_LEASE_H
#define WP_CHECKPOINT_LEASE_H

#include "checkpoint/followers.h"

typedef struct wp_lease wp_lease;

/* Writes nothing yet. */
wp_status wp_lease_open(const char *directory, wp_lease **out, wp_error *error);
/* After a failure, the thread goes on trying. */
wp_status wp_lease_claim(wp_lease *lease, wp_claim claim, wp_error *error);
/* Waits until a round of retention that may not have seen the last claim is over. */
wp_status wp_lease_await_pruning(wp_lease *lease, wp_progress *progress, wp_error *error);
/* Not for a forked child: the lease stays its parent's. */
void wp_lease_close(wp_lease *lease);

#endif
