/* One rank's share of an upload: choosing its files, and sending them. */
#ifndef WP_RUN_SHARE_H
#define WP_RUN_SHARE_H

#include "checkpoint/inventory.h"
#include "run/board.h"

typedef struct wp_share {
    const char *folder; /* the checkpoint's */
    const wp_manifest *manifest;
    int rank;
    int world_size;
    /* For WP_TASK_THE_REST, one of these for each rank. It sends the files of those that have
     * failed, or of those whose keeper it is not. */
    const bool *failed;
    const int *keepers;
} wp_share;

/* Adds what it has sent to `sent`. */
wp_status wp_share_send(const wp_share *share, wp_task task, wp_inventory *to, wp_sent *sent,
                        wp_error *error);

#endif
