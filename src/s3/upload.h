/* Uploads a set of files, in parts, over several connections at once. */
#ifndef WP_S3_UPLOAD_H
#define WP_S3_UPLOAD_H

#include "base/checked.h"
#include "s3/objects.h"

/* S3's limits. Only the last part of an upload may be under the minimum. */
#define WP_S3_MAX_PARTS 10000
#define WP_S3_MIN_PART_BYTES (5 * WP_MIB)
#define WP_S3_MAX_PART_BYTES (5 * WP_GIB)

typedef struct wp_upload {
    const char *name;
    uint64_t size_bytes;
    const wp_object *equal; /* NULL, or one that the server can copy while it has that ETag */
} wp_upload;

/* The size of all parts but the last, or 0 for a file that S3 cannot hold. */
uint64_t wp_upload_part_bytes(uint64_t size_bytes);

/* Uploads files of the folder `from` to the folder `to` below the prefix. `sent_bytes` leaves out
 * what the server copied. After a failure it aborts what it began, if the server can be reached. */
wp_status wp_s3_upload(wp_s3 *s3, const char *from, const char *to, const wp_upload *files,
                       size_t count, wp_progress *progress, uint64_t *sent_bytes, wp_error *error);

#endif
