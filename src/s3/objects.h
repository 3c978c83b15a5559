/* Listings, downloads and uploads. Every name is relative to the mirror's prefix. */
#ifndef WP_S3_OBJECTS_H
#define WP_S3_OBJECTS_H

#include "base/checked.h"
#include "s3/client.h"

typedef struct wp_object {
    const char *name;
    const char *tag;      /* its ETag, or an unfinished upload's ID */
    const char *modified; /* in ISO 8601, so that later times sort later */
    uint64_t size_bytes;
} wp_object;

typedef struct wp_range_text {
    char text[64];
} wp_range_text;

/* "bytes=0-9" */
wp_range_text wp_range_format(uint64_t offset, uint64_t size);

/* Starts as {0}. */
typedef struct wp_objects {
    wp_object *items;
    size_t count;
    size_t capacity;
    wp_arena arena;
} wp_objects;

/* Where the next page of a listing starts. Both are NULL after the last. */
typedef struct wp_page_marks {
    const char *first;
    const char *second;
} wp_page_marks;

/* Adds one page of a listing of objects, or of uploads, leaving out keys outside `prefix`. The
 * marks last as long as `objects`. */
wp_status wp_objects_add_page(const wp_xml *page, bool uploads, const char *prefix,
                              wp_objects *objects, wp_page_marks *next, wp_error *error);
void wp_objects_free(wp_objects *objects);

/* In objects that are sorted by name. NULL if there is none. */
const wp_object *wp_objects_find(const wp_object *objects, size_t count, const char *name);

/* Both read every page, and sort by name. An object's name must begin with `start`. */
wp_status wp_s3_list(wp_s3 *s3, const char *start, wp_progress *progress, wp_objects *objects,
                     wp_error *error);
wp_status wp_s3_list_uploads(wp_s3 *s3, wp_progress *progress, wp_objects *uploads,
                             wp_error *error);

/* Replaces the content of `out`. */
wp_status wp_s3_get(wp_s3 *s3, const char *name, wp_progress *progress, wp_buffer *out,
                    wp_error *error);
/* Reads a range of an object, which must still have the ETag that was listed. */
wp_status wp_s3_read(wp_s3 *s3, const wp_object *object, uint64_t offset, void *data, size_t size,
                     wp_progress *progress, wp_error *error);
/* WP_EXISTS if there is such an object. */
wp_status wp_s3_check_absent(wp_s3 *s3, const char *name, wp_progress *progress, wp_error *error);
/* Sends a request that makes an object, or gives WP_EXISTS if any but `replaced` is there. Where
 * the server cannot see to that, it looks first. `replaced` may be NULL. */
wp_status wp_s3_create(wp_s3 *s3, const wp_s3_request *request, const wp_object *replaced,
                       wp_progress *progress, wp_s3_reply *reply, wp_error *error);
/* With `only_new`, WP_EXISTS if an object with other content is there. */
wp_status wp_s3_put(wp_s3 *s3, const char *name, const wp_buffer *content, bool only_new,
                    wp_progress *progress, wp_error *error);
/* Deletes an object, or with an ID its unfinished upload. What is already gone is no error. */
wp_status wp_s3_delete(wp_s3 *s3, const char *name, const char *upload_id, wp_progress *progress,
                       wp_error *error);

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

/* Files of the folder `from`, for the folder `to` below the prefix. */
typedef struct wp_upload_set {
    const char *from;
    const char *to;
    const char *commit_name; /* once `to` has a file of this name, nothing there is replaced */
    const wp_upload *files;
    size_t count;
} wp_upload_set;

/* WP_EXISTS if another writer gets in the way. `sent_bytes` leaves out what the server copied or
 * had already. After a failure it aborts what it began, if the server can be reached. */
wp_status wp_s3_upload(wp_s3 *s3, const wp_upload_set *set, wp_progress *progress,
                       uint64_t *sent_bytes, wp_error *error);

#endif
