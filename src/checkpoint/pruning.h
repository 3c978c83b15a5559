/* Carrying out retention in a run that has no live writer. */
#ifndef WP_CHECKPOINT_PRUNING_H
#define WP_CHECKPOINT_PRUNING_H

#include "checkpoint/catalog.h"

/* Deletes and trims as retention has decided. The caller holds the run's lock. */
wp_status wp_prune_decided(wp_catalog *catalog, const char *directory, const wp_keep *keep,
                           const wp_io *io, wp_error *error);

/* For a follower: applies the rules of a writer that had followers and has closed. While the run
 * has a writer, or has lost one that will be back, it does nothing and `settled` is false. */
wp_status wp_prune_for_writer(const char *directory, bool is_leaving, const wp_io *io,
                              bool *settled, wp_error *error);

#endif
