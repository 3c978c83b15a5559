/* The live line of a run: the checkpoint that training continues from, its parent, and so on. A
 * rollback abandons the commits between the checkpoint that it restores and the next save. Each
 * checkpoint lists those of its whole line, so the answer outlives the parents. */
#ifndef WP_POLICY_LINE_H
#define WP_POLICY_LINE_H

#include "base/buffer.h"

/* Starts as {0}. */
typedef struct wp_abandoned {
    wp_commit_range *items;
    size_t count;
    size_t capacity;
} wp_abandoned;

/* Adds what a checkpoint lists, and the commits between it and its parent. */
wp_status wp_abandoned_add(wp_abandoned *list, const wp_checkpoint *checkpoint, wp_error *error);
/* Adds all commits after `tip`, unless that is 0. */
wp_status wp_abandoned_add_after(wp_abandoned *list, uint64_t tip, wp_error *error);
bool wp_abandoned_has(const wp_abandoned *list, uint64_t commit);
void wp_abandoned_free(wp_abandoned *list);

/* Sets `abandoned` of a run's checkpoints, which are ordered by commit, for the line that ends in
 * the commit `tip`, or in the last of them if that is 0. */
wp_status wp_line_mark(wp_checkpoint *const *checkpoints, size_t count, uint64_t tip,
                       wp_error *error);

#endif
