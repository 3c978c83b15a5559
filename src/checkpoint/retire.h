/* Carrying out retention. */
#ifndef WP_CHECKPOINT_RETIRE_H
#define WP_CHECKPOINT_RETIRE_H

#include "checkpoint/catalog.h"

/* Copies a caller's rules, names included, and checks them. */
wp_status wp_keep_copy(const wp_keep *given, wp_arena *arena, wp_keep *out, wp_error *error);

/* Deletes a checkpoint that the rules let go, unless it was pinned since it was listed: then it
 * sets its `keep`. `leftover` is as for wp_commit_delete. */
wp_status wp_retire(const wp_store_folder *folder, wp_summary *summary, wp_path *leftover,
                    wp_error *error);

#endif
