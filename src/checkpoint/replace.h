/* Replacing a checkpoint outside a run. The new one is written in `folder`, beside `final`. Files
 * of the user's in the old one move to the new one. */
#ifndef WP_CHECKPOINT_REPLACE_H
#define WP_CHECKPOINT_REPLACE_H

#include "os/path.h"

/* Clears what a killed save left. If it died between two renames, the old checkpoint comes back. */
wp_status wp_replace_recover(const char *folder, const char *final, wp_error *error);

/* Commits `folder`, whose data files are synced. If that fails, it is removed. */
wp_status wp_replace_commit(const char *folder, const char *final, const wp_buffer *manifest,
                            wp_error *error);

#endif
