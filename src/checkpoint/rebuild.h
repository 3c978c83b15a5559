/* Making a new copy of a data file out of whatever holds its bytes, and putting it in the place of
 * a committed one. Each chunk is checked against its hash, so a checkpoint's content never changes.
 */
#ifndef WP_CHECKPOINT_REBUILD_H
#define WP_CHECKPOINT_REBUILD_H

#include "checkpoint/catalog.h"
#include "format/leaves.h"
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

#endif
