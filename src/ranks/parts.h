/* Putting a manifest together from the ranks' parts. Ranks report through files in the unfinished
 * folder, so the writers' threads never touch the training's collectives. */
#ifndef WP_RANKS_PARTS_H
#define WP_RANKS_PARTS_H

#include "checkpoint/packing.h"
#include "os/parallel.h"
#include "policy/poison.h"

/* Writes this rank's report into an empty buffer. `tree` is from wp_tree_write. */
wp_status wp_part_write(const wp_packing *packing, const char *tree, wp_buffer *text,
                        wp_error *error);
/* Leaves it in the folder, which says that this rank's files are durable. */
wp_status wp_part_post(const char *folder, int rank, const wp_packing *packing, const char *tree,
                       wp_error *error);

/* Reports a failure instead, as far as the disk allows, so that rank 0 need not time out. */
void wp_part_post_failure(const char *folder, int rank, const char *message);

/* How long rank 0 waits in silence for the others' reports. */
typedef struct wp_timeouts {
    int64_t usual_ns;
    int64_t failing_ns; /* once `*failing` is set: the job is going down, and a rank may be dead */
    const atomic_bool *failing;
} wp_timeouts;

/* Waits until every other rank has reported. The time counts from the last report, and a time-out
 * names the silent ranks. Once all have reported, a failure gives WP_CORRUPT, which yields to the
 * failed rank's own status when the ranks compare theirs. */
wp_status wp_parts_await(const char *folder, int world_size, const wp_timeouts *timeouts,
                         wp_progress *progress, wp_error *error);

/* Rank 0's side: joins its own packing with the others' reports, which it removes, and checks that
 * the shards make whole tensors. `poisons` gets the list that follows the parent's; both are NULL
 * outside a run. */
wp_status wp_parts_join(const char *folder, int world_size, const wp_packing *packing,
                        const char *tree, wp_summary *summary, const wp_poisons *parent,
                        wp_poisons *poisons, wp_buffer *manifest, wp_error *error);

/* The same from the reports of all ranks, which came over the group. `tree` is rank 0's. Equal
 * arguments give the same bytes on every rank. */
wp_status wp_reports_join(const char *const *reports, int world_size, const char *tree,
                          wp_summary *summary, const wp_poisons *parent, wp_poisons *poisons,
                          wp_buffer *manifest, wp_error *error);

#endif
