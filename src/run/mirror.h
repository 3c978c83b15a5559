/* A run's copy in object storage, as the engine sees it. Only rank 0 opens one. What needs
 * the engine's reader to verify data is defined in engine/mirror_*.c.
 *
 * Invariants:
 *  1. A checkpoint's manifest is uploaded last and deleted first, so its presence means "whole".
 *  2. A whole checkpoint in the bucket is never overwritten.
 *  3. Nothing is deleted from the bucket until a newer commit is whole there.
 *  4. A bucket that holds another run is neither read from nor written to.
 *  5. A download is verified before it is committed to the run folder. */
#ifndef WP_RUN_MIRROR_H
#define WP_RUN_MIRROR_H

#include "waypost.h"

struct wp_catalog;
struct wp_summary;

typedef struct wp_mirror wp_mirror;

/* May be called on any thread. */
typedef void (*wp_mirror_say)(void *context, wp_level level, const char *message);

/* Lists the bucket. One that cannot be reached is an error if `directory` holds no checkpoint, and
 * a warning otherwise. One that holds another run gives WP_EXISTS. `keep` may be NULL, and must
 * outlive the mirror. It polls io->progress. */
wp_status wp_mirror_open(const char *url, const char *directory, const wp_keep *keep,
                         const wp_io *io, wp_mirror_say say, void *context, wp_mirror **out,
                         wp_error *error);

/* Keeps a wp_upload_state in the run's folder until the mirror is closed, for the other ranks. Call
 * it before the first submission. */
void wp_mirror_publish_state(wp_mirror *mirror);

typedef struct wp_upload_state {
    uint64_t settled_commit; /* the last whose upload has ended, well or not */
    uint64_t activity;       /* changes while an upload moves */
} wp_upload_state;

/* The summary of the newest checkpoint there at opening, or NULL. Valid until a submission. */
const struct wp_summary *wp_mirror_newest(const wp_mirror *mirror);

/* The highest commit number that was there at opening, whole or not. Number new commits past it. */
uint64_t wp_mirror_last_commit(const wp_mirror *mirror);

/* Whether it held a whole checkpoint at opening. */
bool wp_mirror_has_checkpoints(const wp_mirror *mirror);

/* Downloads the newest whole checkpoint with after_commit < commit < before_commit, and of `step`
 * unless that is NULL, into the run folder, whose lock the caller holds. It falls back past damage
 * with a WP_DAMAGE message, and gives WP_CORRUPT if there were candidates and all were damaged. Of
 * a step, only the latest commit is a candidate. A
 * local checkpoint of the same name is taken to be damaged, and is set aside, not deleted. */
wp_status wp_mirror_fetch(wp_mirror *mirror, uint64_t after_commit, uint64_t before_commit,
                          const int64_t *step, const wp_io *io, bool *fetched, wp_error *error);

/* Queues a committed checkpoint in place of any that still waits. Never waits for the network. */
void wp_mirror_submit(wp_mirror *mirror, const char *folder_name);

/* Whether a checkpoint is queued or uploading, and so must not be pruned. */
bool wp_mirror_holds(wp_mirror *mirror, const char *folder_name);

/* Waits until the last checkpoint submitted is whole in the bucket, and returns its error if that
 * fails. It polls io->progress, and may be called again after WP_CANCELLED. */
wp_status wp_mirror_wait(wp_mirror *mirror, const wp_io *io, wp_error *error);

/* Gives up the upload in flight, if any. */
void wp_mirror_close(wp_mirror *mirror);

/* Lists the whole checkpoints at `url`, with URLs for paths. Free `out` whatever the result. */
wp_status wp_mirror_list(const char *url, struct wp_catalog *out, wp_error *error);

#endif
