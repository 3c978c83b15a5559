#include "os/anchor.h"

#include "base/error.h"
#include "os/sys.h"

#include <errno.h>

wp_status wp_anchor_hold(wp_anchor *anchor, const char *path, wp_error *error) {
    wp_path_facts facts;
    *anchor = (wp_anchor){.fd = WP_RETRY(wp_sys->open(path, O_PATH | O_CLOEXEC, 0))};
    if (anchor->fd < 0) {
        return errno == ENOENT || errno == ENOTDIR ? WP_OK
                                                   : WP_FAIL_SYSTEM(error, errno, "open", path);
    }
    anchor->held = true;
    /* By name, as later: on some file systems a descriptor gives another number. */
    wp_status status = wp_path_inspect(path, &facts, error);
    anchor->inode = facts.inode;
    if (status != WP_OK) {
        wp_anchor_release(anchor);
    }
    return status;
}

bool wp_anchor_moved(const wp_anchor *anchor, const char *path) {
    wp_path_facts facts;
    return anchor->held && wp_path_inspect(path, &facts, NULL) == WP_OK &&
           (facts.kind == WP_PATH_MISSING || facts.inode != anchor->inode);
}

void wp_anchor_release(wp_anchor *anchor) {
    if (anchor->held) {
        wp_sys->close(anchor->fd);
    }
    *anchor = (wp_anchor){0};
}

wp_status wp_anchor_read(const char *path, wp_status (*attempt)(void *context, wp_error *error),
                         void *context, wp_error *error) {
    enum { TRIES = 100 };
    for (int i = 0; i < TRIES; i++) {
        wp_anchor anchor;
        WP_TRY(wp_anchor_hold(&anchor, path, error));
        wp_status status = attempt(context, error);
        bool moved = wp_anchor_moved(&anchor, path);
        wp_anchor_release(&anchor);
        if (!moved) {
            return status;
        }
    }
    return wp_anchor_lost(path, error);
}

wp_status wp_anchor_lost(const char *path, wp_error *error) {
    return WP_FAIL(error, WP_NOT_FOUND,
                   "%s was replaced or deleted while it was being read. Open it again.", path);
}
