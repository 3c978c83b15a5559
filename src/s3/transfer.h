/* Moves a set of files, in parts, over several connections at once. */
#ifndef WP_S3_TRANSFER_H
#define WP_S3_TRANSFER_H

#include "base/checked.h"
#include "s3/objects.h"

/* S3's limits. Only the last part of an upload may be under the minimum. */
#define WP_S3_MAX_PARTS 10000
#define WP_S3_MIN_PART_BYTES (5 * WP_MIB)
#define WP_S3_MAX_PART_BYTES (5 * WP_GIB)

typedef struct wp_shipment {
    const char *name; /* below the prefix */
    const char *path;
    uint64_t size_bytes;
    /* In a download, the object as it was listed. In an upload, NULL or an object with the same
     * content, which the server then copies. Either must still have that ETag. */
    const wp_object *source;
} wp_shipment;

/* The size of all parts but the last, or 0 for a file that S3 cannot hold. */
uint64_t wp_transfer_part_bytes(uint64_t size_bytes);

/* `sent_bytes` leaves out what the server copied. After a failure, it aborts the uploads that it
 * began, if the server can be reached. */
wp_status wp_transfer_upload(wp_s3 *s3, const wp_shipment *files, size_t count, wp_watch *watch,
                             uint64_t *sent_bytes, wp_error *error);

/* Creates and syncs the files. After a failure, the caller removes them. */
wp_status wp_transfer_download(wp_s3 *s3, const wp_shipment *files, size_t count, wp_watch *watch,
                               wp_error *error);

#endif
