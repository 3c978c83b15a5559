/* Listings and small objects. Every name is relative to the mirror's prefix. */
#ifndef WP_S3_OBJECTS_H
#define WP_S3_OBJECTS_H

#include "s3/client.h"

typedef struct wp_object {
    const char *name;
    const char *tag;      /* its ETag, or an unfinished upload's ID */
    const char *modified; /* in ISO 8601, so that later times sort later */
    uint64_t size_bytes;
} wp_object;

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

/* Both read every page, and sort by name. An object's name must begin with `start`. */
wp_status wp_s3_list(wp_s3 *s3, const char *start, const wp_watch *watch, wp_objects *objects,
                     wp_error *error);
wp_status wp_s3_list_uploads(wp_s3 *s3, const wp_watch *watch, wp_objects *uploads,
                             wp_error *error);

/* Replaces the content of `out`. */
wp_status wp_s3_get(wp_s3 *s3, const char *name, const wp_watch *watch, wp_buffer *out,
                    wp_error *error);
wp_status wp_s3_put(wp_s3 *s3, const char *name, const wp_buffer *content, const wp_watch *watch,
                    wp_error *error);
/* WP_EXISTS if an object with other content is there, on servers that can tell. */
wp_status wp_s3_put_new(wp_s3 *s3, const char *name, const wp_buffer *content,
                        const wp_watch *watch, wp_error *error);

/* What is already gone is no error. */
wp_status wp_s3_delete(wp_s3 *s3, const char *name, const wp_watch *watch, wp_error *error);
wp_status wp_s3_abort(wp_s3 *s3, const char *name, const char *upload_id, const wp_watch *watch,
                      wp_error *error);

#endif
