/* Rank 0's side of an upload in which every rank sends its own files. It belongs to the uploader's
 * thread.
 *
 * Invariants:
 *  1. The checkpoint's place is made ready before any rank is told to send.
 *  2. The manifest follows only once every file was sent, and a listing shows it.
 *  3. In a shared folder, no other rank is needed: rank 0 sends what they do not. */
#ifndef WP_RUN_JOINT_UPLOAD_H
#define WP_RUN_JOINT_UPLOAD_H

#include "checkpoint/copy.h"
#include "run/board.h"

/* Starts with its first two fields set. */
typedef struct wp_joint_upload {
    wp_board board;
    const atomic_bool *closing;
    atomic_bool
        is_failing; /* any thread may set it: the job is going down, and a rank may be dead */
    wp_upload_order order;
    int64_t next_post_ns;
    bool has_warned;
    bool is_alone; /* in a shared folder: the others have turned out to see another mirror */
} wp_joint_upload;

/* A wp_carrier's function, with the above as its context. */
wp_status wp_joint_upload_carry(void *context, const wp_cargo *cargo, wp_error *error);

/* Tells the others how the upload is doing. Unless `at_once`, it does so now and then. */
void wp_joint_upload_tell(wp_joint_upload *joint, uint64_t activity, bool at_once);
/* Tells them that no more will come. */
void wp_joint_upload_end(wp_joint_upload *joint);

#endif
