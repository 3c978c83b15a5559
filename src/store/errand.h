/* A request to a wp_file_system, served on a thread of its own. Such a call can hang for good, as
 * on an NFS server that is gone, and the job must still be able to end. */
#ifndef WP_STORE_ERRAND_H
#define WP_STORE_ERRAND_H

#include "s3/objects.h"
#include "store/store.h"

/* An open place in a file system. It is closed once no errand uses it either. */
typedef struct wp_file_place wp_file_place;

wp_status wp_file_place_open(const wp_file_system *system, const char *url, wp_say_fn say,
                             void *context, wp_file_place **out, wp_error *error);
const char *wp_file_place_url(const wp_file_place *place);
void wp_file_place_release(wp_file_place *place);

/* Starts as {0}. */
typedef struct wp_errand_result {
    wp_objects files; /* in no order */
    wp_buffer bytes;
    uint64_t done_bytes; /* of an upload, and added to the progress already */
    uint64_t sent_bytes;
} wp_errand_result;

/* `result` may be NULL. It is set only on success. */
wp_status wp_errand_run(wp_file_place *place, const wp_file_request *request, wp_progress *progress,
                        wp_errand_result *result, wp_error *error);

#endif
