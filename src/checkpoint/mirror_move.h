/* Moving one checkpoint to or from a bucket, verified. The invariants are in run/mirror.h. */
#ifndef WP_CHECKPOINT_MIRROR_MOVE_H
#define WP_CHECKPOINT_MIRROR_MOVE_H

#include "checkpoint/remote.h"

typedef struct wp_moved {
    uint64_t size_bytes;
    uint64_t moved_bytes;
    bool was_present;
} wp_moved;

/* A local checkpoint's manifest. Starts as {0}. */
typedef struct wp_parcel {
    wp_path folder;
    wp_buffer text;
    wp_manifest manifest;
} wp_parcel;

/* Free `parcel` whatever the result. */
wp_status wp_parcel_load(wp_parcel *parcel, const char *directory, const char *name,
                         wp_error *error);
/* Reads all the data in the parcel's folder, which need not be committed. */
wp_status wp_parcel_verify(const wp_parcel *parcel, const wp_io *io, wp_error *error);
void wp_parcel_free(wp_parcel *parcel);

/* Uploads a checkpoint unless the bucket has it, and then refreshes `remote`, which must be up to
 * date. WP_CORRUPT means that the local copy is damaged, and WP_EXISTS that the bucket has another
 * checkpoint of that number. */
wp_status wp_mirror_upload(wp_remote *remote, const wp_parcel *parcel, const wp_io *io,
                           wp_moved *moved, wp_error *error);

/* Downloads and commits a described folder. Files that equal one of `verified`, which may be NULL,
 * are linked to it. A local folder of the same name is set aside. WP_CORRUPT means that the
 * bucket's copy is damaged, which its facts then record. */
wp_status wp_mirror_download(const wp_remote *remote, wp_remote_folder *folder,
                             const char *directory, const wp_parcel *verified, const wp_io *io,
                             wp_moved *moved, wp_error *error);

#endif
