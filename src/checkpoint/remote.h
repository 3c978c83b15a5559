/* Finding the checkpoint that a URL means, and telling what became of one that is being read. */
#ifndef WP_CHECKPOINT_REMOTE_H
#define WP_CHECKPOINT_REMOTE_H

#include "checkpoint/inventory.h"

#include <sys/types.h>

/* A run or one checkpoint at a URL, as it was listed. It stays where it is. */
typedef struct wp_remote {
    wp_inventory inventory; /* of a run; empty, but with the store, for one checkpoint */
    wp_path url;
    wp_run_entries listed;      /* these two are of the one checkpoint that the URL names; */
    wp_store_folder checkpoint; /* for a run, this has no store */
    wp_path store_url;
    pid_t process; /* that opened the store */
} wp_remote;

/* Opens the store and lists it. Where there is nothing, that is an empty run. Closing NULL is safe.
 */
wp_status wp_remote_open(const char *url, const wp_io *io, wp_remote **out, wp_error *error);
void wp_remote_close(wp_remote *remote);

/* In a forked child, gives a folder of `remote` a store of its own, as the parent's connections are
 * not the child's to use or to close. `remote` may be NULL. */
wp_status wp_remote_follow_fork(wp_remote *remote, wp_store_folder *folder, wp_error *error);

/* Says what else it is. */
wp_status wp_remote_require_run(const wp_remote *remote, wp_error *error);

/* The checkpoint that the URL names, or else the newest, or the latest commit of `step` unless that
 * is NULL. It lasts as long as `remote`. */
wp_status wp_remote_find(const wp_remote *remote, const int64_t *step, const wp_store_folder **out,
                         wp_error *error);

/* Passes on the status of a read from `folder`, unless a new listing shows that the checkpoint with
 * that seal was deleted or replaced meanwhile. */
wp_status wp_remote_judge(const wp_store_folder *folder, wp_hash seal, wp_status status,
                          const wp_io *io, wp_error *error);

#endif
