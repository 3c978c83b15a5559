#include "policy/sparing.h"

#include "base/checked.h"
#include "policy/retention.h"

bool wp_is_worth_following(wp_checkpoint *const *checkpoints, size_t count, size_t index) {
    const wp_checkpoint *one = checkpoints[index];
    const wp_checkpoint *next = index + 1 < count ? checkpoints[index + 1] : NULL;
    bool is_replaced = next && !next->damage && !next->abandoned && !next->poisoned &&
                       next->parent_commit == one->commit && next->step == one->step;
    return !one->damage && !one->abandoned && !one->archived && !is_replaced;
}

void wp_spare_for(const wp_claim *claim, int64_t allowance, wp_checkpoint *const *checkpoints,
                  size_t count) {
    uint64_t left = wp_min(claim->backlog, (uint64_t)allowance);
    for (size_t i = count; allowance != WP_SPARE_NONE && i-- > 0;) {
        wp_checkpoint *one = checkpoints[i];
        if (one->keep && !(one->keep & WP_KEEP_FOLLOWED) && !wp_is_due_for_trimming(one)) {
            continue;
        }
        bool waits =
            left && one->commit > claim->seen && wp_is_worth_following(checkpoints, count, i);
        left -= waits;
        if (waits || one->commit == claim->held) {
            one->reason = one->keep ? one->reason : "spared for a follower";
            one->keep |= WP_KEEP_FOLLOWED;
        }
    }
}
