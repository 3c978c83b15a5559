/* How followers and retention keep out of each other's way, through files in the run's folder.
 *
 * Invariants:
 *  1. A follower's lease says what it claims. It counts while it is locked or, where that cannot be
 *     seen, while it is renewed. A dead follower's is removed by the next who prunes.
 *  2. Retention puts up a mark, then reads the leases, then deletes. A follower writes its lease,
 *     then waits for any mark to go, then looks at the checkpoint. So one of them sees the other,
 *     with no lock. */
#ifndef WP_CHECKPOINT_FOLLOWERS_H
#define WP_CHECKPOINT_FOLLOWERS_H

#include "checkpoint/catalog.h"
#include "policy/sparing.h"

#define WP_LEASE_PREFIX ".waypost.follower-"
#define WP_LEASE_NS (60 * WP_SECOND_NS)
#define WP_DEFAULT_BACKLOG 8

/* Always of the same size, so that renewing it needs no room on the disk. */
typedef struct wp_lease_text {
    char text[256];
} wp_lease_text;

wp_lease_text wp_lease_format(const wp_claim *claim, bool is_locked);

/* The claims of those who live. Starts as {0}. */
typedef struct wp_followers {
    wp_claim *claims;
    size_t count;
    size_t capacity;
} wp_followers;

/* Changes nothing on disk. Free `out` whatever the result. */
wp_status wp_followers_find(const char *directory, wp_followers *out, wp_error *error);
void wp_followers_spare(const wp_followers *followers, int64_t allowance, wp_catalog *catalog);
void wp_followers_free(wp_followers *followers);

/* Deleting and trimming go between these two, whatever the first returns. It spares checkpoints of
 * a catalog that retention has decided on. The caller holds the run's lock. */
wp_status wp_pruning_begin(const char *directory, wp_catalog *catalog, int64_t allowance,
                           wp_error *error);
void wp_pruning_end(const char *directory);

/* The debt says that a writer had followers, who are to apply its rules once it has closed. */
void wp_debt_set(const char *directory, bool is_owed);
bool wp_debt_is_owed(const char *directory);

#endif
