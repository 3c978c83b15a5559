/* Tells a reader whether a path still names the file or folder that it began with. A folder that is
 * replaced between two looks gives parts of two versions, which would pass for damage or, worse,
 * for one model. */
#ifndef WP_OS_ANCHOR_H
#define WP_OS_ANCHOR_H

#include "os/path.h"

/* Starts as {0}, which never moves. */
typedef struct wp_anchor {
    bool held;
    int fd; /* keeps the inode's number from going to a later version */
    uint64_t inode;
} wp_anchor;

/* A missing path is no error, and holds nothing. */
wp_status wp_anchor_hold(wp_anchor *anchor, const char *path, wp_error *error);
/* Whether the path was replaced or deleted since. */
bool wp_anchor_moved(const wp_anchor *anchor, const char *path);
void wp_anchor_release(wp_anchor *anchor);

/* Calls `attempt` until `path` was not replaced during the call. Each call starts by freeing what
 * the one before made, and the caller frees the last result if this fails. */
wp_status wp_anchor_read(const char *path, wp_status (*attempt)(void *context, wp_error *error),
                         void *context, wp_error *error);

/* WP_NOT_FOUND, for what is no longer the version that was opened. */
wp_status wp_anchor_lost(const char *path, wp_error *error);

#endif
