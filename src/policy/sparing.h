/* Which checkpoints a follower takes, and which retention leaves alone for it meanwhile. */
#ifndef WP_POLICY_SPARING_H
#define WP_POLICY_SPARING_H

#include "waypost.h"

typedef struct wp_claim {
    uint64_t held; /* the commit that it has, or 0 */
    uint64_t seen; /* it wants only later ones */
    uint64_t backlog;
} wp_claim;

/* An allowance limits what is spared for each follower: so many unseen ones, or not even the one
 * that it has. */
#define WP_SPARE_ALL INT64_MAX
#define WP_SPARE_NONE INT64_C(-1)

/* Checkpoints are ordered by commit, with `abandoned` set. */
bool wp_is_worth_following(wp_checkpoint *const *checkpoints, size_t count, size_t index);

/* Gives WP_KEEP_FOLLOWED to those that would be deleted or trimmed. Of the unseen ones the newest
 * stay, so a follower that is too slow does not fall ever further behind. */
void wp_spare_for(const wp_claim *claim, int64_t allowance, wp_checkpoint *const *checkpoints,
                  size_t count);

#endif
