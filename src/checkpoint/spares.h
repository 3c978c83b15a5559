/* Linked checkpoints share a file's fate. So where several that stay have the same bytes, and the
 * program cannot supply those, one of them gets a copy of its own: the spare. It passes from
 * checkpoint to checkpoint as they are deleted, and so is written only once. */
#ifndef WP_CHECKPOINT_SPARES_H
#define WP_CHECKPOINT_SPARES_H

#include "checkpoint/catalog.h"
#include "os/parallel.h"

/* Call it between the decision and the deletions. It goes on past a failure, and returns the first.
 */
wp_status wp_keep_spares(const wp_catalog *catalog, const char *directory, wp_progress *progress,
                         wp_error *error);

/* Turns spares back into links, if that frees so much. For a save that would otherwise fail. */
bool wp_drop_spares(const wp_catalog *catalog, const char *directory, uint64_t lacking_bytes);

#endif
