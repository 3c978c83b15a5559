/* Making a folder of several files appear, durably and over nothing. */
#ifndef WP_TOOLS_PUBLISH_H
#define WP_TOOLS_PUBLISH_H

#include "waypost.h"

/* Writes and syncs files in `folder`, and in folders one level below. */
typedef wp_status wp_fill_folder(void *context, const char *folder, wp_error *error);

/* `path` is missing or an empty folder; else this gives WP_EXISTS. What a killed writer left is
 * cleared by the next. */
wp_status wp_folder_publish(const char *path, wp_fill_folder *fill, void *context, wp_error *error);

#endif
