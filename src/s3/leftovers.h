/* What other writers, live or killed, have put where an upload is to go.
 *
 * Invariants:
 *  1. An object with the bytes that are to be sent is left as it is.
 *  2. Another is removed only if it was there before the upload began, and only while the folder
 *     has no commit. Its writer, if alive, misses it before or right after its own commit. */
#ifndef WP_S3_LEFTOVERS_H
#define WP_S3_LEFTOVERS_H

#include "s3/objects.h"

/* Starts as {0}. */
typedef struct wp_leftover {
    bool is_equal;
    const wp_object *object; /* NULL if the place is free; else equal, or not to be deleted */
} wp_leftover;

/* Lists the target folder into `listing`, and makes way for the files, each of which gets an item
 * of `out`. WP_EXISTS if they differ from what is committed there. */
wp_status wp_leftovers_clear(wp_s3 *s3, const wp_upload_set *set, wp_progress *progress,
                             wp_objects *listing, wp_leftover *out, wp_error *error);

/* WP_EXISTS unless the object has the bytes of the file `name` of the set. */
wp_status wp_leftover_check(wp_s3 *s3, const wp_upload_set *set, const char *name,
                            const wp_object *object, wp_progress *progress, wp_error *error);

/* WP_EXISTS if the target folder has a commit. */
wp_status wp_leftovers_check_uncommitted(wp_s3 *s3, const wp_upload_set *set, wp_progress *progress,
                                         wp_error *error);

#endif
