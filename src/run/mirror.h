/* A run's copy in another store. Only rank 0 opens one.
 *
 * Invariants, beside those of checkpoint/copy.h:
 *  1. Nothing is deleted from the mirror until a newer commit is whole there.
 *  2. A mirror that holds another run is neither read from nor written to. */
#ifndef WP_RUN_MIRROR_H
#define WP_RUN_MIRROR_H

#include "checkpoint/copy.h"
#include "run/board.h"

typedef struct wp_mirror wp_mirror;

/* Lists the bucket. One that cannot be reached is an error if `directory` holds no checkpoint, and
 * a warning otherwise. One that holds another run gives WP_EXISTS. `keep` may be NULL, and must
 * outlive the mirror. It polls io->progress. */
wp_status wp_mirror_open(const char *url, const char *directory, const wp_keep *keep,
                         const wp_io *io, wp_say_fn say, void *context, wp_mirror **out,
                         wp_error *error);

/* Has the other ranks upload their own files. A board with no place is put in the mirror. Call it
 * before the first submission. */
void wp_mirror_lead(wp_mirror *mirror, wp_board board);
/* The job is going down, so an upload waits less long for a rank that has fallen silent. */
void wp_mirror_expect_failure(wp_mirror *mirror);

/* Which commits wp_mirror_offer takes. With neither interval, all. */
typedef struct wp_thinning {
    int64_t every_commits;
    int64_t every_ns;
    bool takes_next;      /* whatever the intervals say */
    uint64_t last_commit; /* these two are of the last that was taken, or of the opening */
    int64_t last_ns;
} wp_thinning;

void wp_mirror_thin(wp_mirror *mirror, wp_thinning thinning);

/* Its store and path, for any thread. */
const wp_store_folder *wp_mirror_place(const wp_mirror *mirror);

/* The highest commit number that was there at opening, whole or not. Number new commits past it. */
uint64_t wp_mirror_last_commit(const wp_mirror *mirror);

/* Whether it held a whole checkpoint at opening. */
bool wp_mirror_has_checkpoints(const wp_mirror *mirror);

/* What it holds, or NULL if that can be nothing of this run's past `after_commit`. It polls `io`,
 * and so do fetches until the next call. */
wp_status wp_mirror_list(wp_mirror *mirror, uint64_t after_commit, const wp_io *io,
                         wp_inventory **out, wp_error *error);

/* Downloads a listed item into the run's folder, whose lock the caller holds, unless it is gone or
 * another writer's. WP_CORRUPT if it is damaged. A local checkpoint of the same name is taken to be
 * damaged, and is set aside, not deleted; if the folder `is_part`, as a node's is, only if it is a
 * different one. `carrier` may be NULL. */
wp_status wp_mirror_fetch(wp_mirror *mirror, wp_inventory_item *item, const wp_carrier *carrier,
                          bool is_part, bool *fetched, wp_error *error);

/* As wp_journal_download. Call it before the first submission. A failure becomes a warning. */
void wp_mirror_fetch_journal(wp_mirror *mirror, uint64_t commit, const wp_io *io);

/* The longest that an upload has taken, the one in progress included. */
int64_t wp_mirror_longest_upload_ns(const wp_mirror *mirror);

/* Queues a committed checkpoint in place of any that still waits. Never waits for the network. */
void wp_mirror_submit(wp_mirror *mirror, const char *folder_name);

/* Submits a new commit that was made at that time, unless the mirror is thinned. Then the newest
 * waits for wp_mirror_wait, and pinned and best ones for the next upload. */
void wp_mirror_offer(wp_mirror *mirror, const char *folder_name, int64_t time_ns);

/* Whether a checkpoint is queued or uploading, and so must not be pruned. */
bool wp_mirror_holds(wp_mirror *mirror, const char *folder_name);

/* Waits until the last checkpoint offered or submitted is whole in the bucket, and returns its
 * error if that fails. It polls io->progress, and may be called again after WP_CANCELLED. */
wp_status wp_mirror_wait(wp_mirror *mirror, const wp_io *io, wp_error *error);

/* Gives up the upload in progress, if any. */
void wp_mirror_close(wp_mirror *mirror);

#endif
