/* Where a command may write: anywhere but in a checkpoint, whose files never change. */
#ifndef WP_CHECKPOINT_DESTINATION_H
#define WP_CHECKPOINT_DESTINATION_H

#include "os/path.h"

/* For a file or folder that is to be created or replaced. WP_EXISTS if it lies within a checkpoint,
 * by whatever links, or if it has the name of a checkpoint in a run. `path` has no trailing slash.
 */
wp_status wp_destination_check(const char *path, wp_error *error);

/* For a folder that is to get files, and so must not be a checkpoint itself either. */
wp_status wp_destination_check_folder(const char *path, wp_error *error);

#endif
