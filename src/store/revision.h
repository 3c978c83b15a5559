/* Giving a committed checkpoint in a folder another manifest, with other data files.
 *
 * Invariants:
 *  1. The rename of the manifest is the one moment of change. Every file that the new one lists is
 *     durable before it, and no file that the old one lists goes until it is durable.
 *  2. A list of all the data files involved is durable before any is made, and goes last. So what
 *     an interruption leaves can be told from the user's files. */
#ifndef WP_STORE_REVISION_H
#define WP_STORE_REVISION_H

#include "base/buffer.h"

/* `names` has a line for each data file that comes or goes. */
wp_status wp_revision_begin(const char *folder, const wp_buffer *names, wp_error *error);
/* Call it once the new data files are synced. Only the rename is then left to do. */
wp_status wp_revision_prepare(const char *folder, const wp_buffer *manifest, wp_error *error);
wp_status wp_revision_commit(const char *folder, wp_error *error);
/* Removes whichever files the manifest in force does not need, if a revision was begun. */
wp_status wp_revision_finish(const char *folder, wp_error *error);

#endif
