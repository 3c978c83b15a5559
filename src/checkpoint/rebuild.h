/* Making a new copy of a data file out of whatever holds its bytes, and putting it in the place of
 * a committed one. Each chunk is checked against its hash, so a checkpoint's content never changes.
 */
#ifndef WP_CHECKPOINT_REBUILD_H
#define WP_CHECKPOINT_REBUILD_H

#include "checkpoint/catalog.h"
#include "format/tree.h"
#include "os/parallel.h"

typedef struct wp_rebuild_sources {
    const wp_path *files; /* which may be damaged or missing */
    size_t file_count;
    const wp_leaves *live; /* or NULL */
    size_t damaged;        /* the one among the files that is being replaced */
} wp_rebuild_sources;

/* The name under which a rank builds its copies. */
wp_status wp_rebuild_path(wp_path *out, const char *directory, int rank, wp_error *error);

/* Writes and syncs `target`. WP_CORRUPT if no source has some chunk. A failure leaves no file. With
 * no target, it writes over the wrong chunks of the damaged file instead. */
wp_status wp_rebuild(const wp_data_file *data, const wp_rebuild_sources *sources,
                     const char *target, wp_progress *progress, wp_error *error);

/* Atomically gives `copy` the name `path`, and the access rights of the file that has it. */
wp_status wp_rebuild_install(const char *copy, const char *path, wp_error *error);

/* Linked checkpoints share a file's fate. So where several that stay have the same bytes, and the
 * program cannot supply those, one of them gets a copy of its own: the spare. It passes from
 * checkpoint to checkpoint as they are deleted, and so is written only once. */

/* Call it between the decision and the deletions. It goes on past a failure, and returns the first.
 */
wp_status wp_keep_spares(const wp_catalog *catalog, const char *directory, wp_progress *progress,
                         wp_error *error);

/* Turns spares back into links, if that frees so much. For a save that would otherwise fail. */
bool wp_drop_spares(const wp_catalog *catalog, const char *directory, uint64_t lacking_bytes);

#endif
