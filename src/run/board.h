/* How the ranks' uploaders talk, as they may not use the group: by small files in the run's folder,
 * or in the mirror where the ranks share none. Rank 0 posts orders, and the others post reports. */
#ifndef WP_RUN_BOARD_H
#define WP_RUN_BOARD_H

#include "store/store.h"

typedef struct wp_board {
    wp_store_folder place;
    uint64_t token; /* the job's; what another job has posted is not seen */
    int rank;
    int world_size;
    const int *keepers; /* as in wp_ranks */
} wp_board;

typedef enum wp_task {
    WP_TASK_NONE,
    WP_TASK_OWN_FILES, /* each rank sends those that it wrote, if its folder has them */
    WP_TASK_THE_REST,  /* each keeper sends what its folder has of other nodes' ranks */
    WP_TASK_END        /* rank 0 has closed the mirror */
} wp_task;

typedef struct wp_upload_order {
    uint64_t number; /* changes with the task */
    uint64_t task;
    wp_name checkpoint;
    uint64_t settled_commit; /* the last whose upload has ended, well or not */
    uint64_t activity;       /* changes while an upload moves */
} wp_upload_order;

typedef struct wp_sent {
    uint64_t files;
    uint64_t moved_bytes; /* less what the mirror copied by itself */
} wp_sent;

typedef struct wp_upload_report {
    uint64_t order; /* its number */
    uint64_t beat;  /* changes while the rank lives */
    uint64_t activity;
    uint64_t has_ended;
    wp_sent sent;
    uint64_t status;
    char message[1024];
} wp_upload_report;

static inline bool wp_board_is_in_mirror(const wp_board *board) {
    return !board->place.store->is_local;
}

/* The pause between two looks at the board, after so long with no news. It grows with the number of
 * ranks, so that all of them together make a bounded number of requests. */
int64_t wp_board_pause_ns(const wp_board *board, int64_t quiet_ns);

/* Each polls `io`. What is missing, half written or another job's gives WP_NOT_FOUND. */
wp_status wp_board_post_order(const wp_board *board, const wp_upload_order *order, const wp_io *io,
                              wp_error *error);
wp_status wp_board_read_order(const wp_board *board, wp_upload_order *out, const wp_io *io);
wp_status wp_board_post_report(const wp_board *board, const wp_upload_report *report,
                               const wp_io *io);
wp_status wp_board_read_report(const wp_board *board, int rank, wp_upload_report *out,
                               const wp_io *io);

/* Takes this rank's file off a board in a folder. With rank 0's, the order reads as WP_TASK_END. */
void wp_board_leave(const wp_board *board);

#endif
