/* What to keep. The answer depends only on the rules and on what the checkpoints record, never on a
 * clock or a file time, so it is the same after any number of restarts. */
#ifndef WP_POLICY_RETENTION_H
#define WP_POLICY_RETENTION_H

#include "base/buffer.h"

/* Refuses rules that make no sense, such as a negative interval or a metric with no name. */
wp_status wp_retention_check(const wp_keep *keep, wp_error *error);

bool wp_keep_has_rule(const wp_keep *keep);
/* Whether it has a rule whose checkpoints `only` applies to. */
bool wp_keep_can_trim(const wp_keep *keep);

/* A reason to keep it that was added after the decision keeps it whole. */
bool wp_is_due_for_trimming(const wp_checkpoint *checkpoint);

/* Sets `keep`, `reason` and `abandoned` of each checkpoint of a run. They are ordered by commit. A
 * damaged one may have only its commit and step. Reasons are allocated in `arena`. */
wp_status wp_retention_decide(const wp_keep *keep, wp_checkpoint *const *checkpoints, size_t count,
                              wp_arena *arena, wp_error *error);

/* The index of the best undamaged checkpoint with a finite score, or `count` if there is none. */
size_t wp_retention_best(const wp_best *best, wp_checkpoint *const *checkpoints, size_t count);

/* Whether a checkpoint with this score would be among the best. */
bool wp_retention_is_new_best(const wp_best *best, double score, wp_checkpoint *const *checkpoints,
                              size_t count);

#endif
