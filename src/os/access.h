/* Who may use a file or folder: its mode, owner, group and access control list. What replaces one
 * must not be open to more people than it was. Both calls do nothing if `old` is not there. */
#ifndef WP_OS_ACCESS_H
#define WP_OS_ACCESS_H

#include "os/path.h"

/* Keeps others out of a new folder while it is filled. */
wp_status wp_access_hide(const char *old, const char *folder, wp_error *error);

/* In a folder, a file with a new name gets only the rights that all the old files gave. */
wp_status wp_access_inherit(const char *old, const char *replacement, wp_error *error);

#endif
