/* The thread that keeps a mirror up to date with a run. */
#ifndef WP_RUN_UPLOADER_H
#define WP_RUN_UPLOADER_H

#include "checkpoint/inventory.h"
#include "run/board.h"

typedef struct wp_uploader wp_uploader;

/* Borrows all that the arguments point to, and of `remote` only its store and its callback. A
 * commit past `known_commit` that it finds in the mirror and did not send is another writer's. */
wp_status wp_uploader_start(const wp_inventory *remote, const char *directory, const wp_keep *keep,
                            uint64_t known_commit, wp_uploader **out, wp_error *error);

/* Counts a checkpoint as this run's own, though it is not submitted. */
void wp_uploader_claim(wp_uploader *uploader, const char *name);

/* Returns the checkpoint that was waiting and is now skipped, or an empty name. */
wp_name wp_uploader_submit(wp_uploader *uploader, const char *name);

/* Whether a described item of the mirror was ever submitted or uploaded here, or is in `local`. */
wp_status wp_uploader_sent(wp_uploader *uploader, const wp_inventory *local,
                           const wp_inventory_item *item, bool *sent, wp_error *error);

/* As their namesakes in run/mirror.h. */
void wp_uploader_lead(wp_uploader *uploader, const wp_board *board);
void wp_uploader_expect_failure(wp_uploader *uploader);
int64_t wp_uploader_longest_ns(const wp_uploader *uploader);
bool wp_uploader_holds(wp_uploader *uploader, const char *name);
wp_status wp_uploader_wait(wp_uploader *uploader, const wp_io *io, wp_error *error);
void wp_uploader_close(wp_uploader *uploader);

#endif
