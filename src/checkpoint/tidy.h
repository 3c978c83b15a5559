/* Upkeep of a bucket between uploads: notes, retention, and what killed writers left. */
#ifndef WP_CHECKPOINT_TIDY_H
#define WP_CHECKPOINT_TIDY_H

#include "checkpoint/remote.h"

/* Stores a folder's notes with `change` merged in, unless that changes nothing. */
wp_status wp_tidy_note(const wp_remote *remote, wp_remote_folder *folder, const wp_notes *change,
                       const wp_watch *watch, wp_error *error);

/* Carries pins and later metrics from `directory` to the same checkpoints in the bucket. */
wp_status wp_tidy_notes(wp_remote *remote, const char *directory, const wp_watch *watch,
                        wp_error *error);

/* Deletes a folder's objects, the manifest first. */
wp_status wp_tidy_delete(const wp_remote *remote, wp_remote_folder *folder, wp_watch *watch,
                         wp_error *error);

/* Deletes the checkpoints older than `whole` that `keep` lets go. */
wp_status wp_tidy_retire(wp_remote *remote, const wp_keep *keep, const wp_remote_folder *whole,
                         wp_watch *watch, wp_error *error);

/* Removes folders with no manifest, and aborts unfinished uploads, up to the commit `whole`.
 * Anything later may be a live writer's. */
wp_status wp_tidy_sweep(wp_remote *remote, uint64_t whole, wp_watch *watch, wp_error *error);

#endif
