/* Requests to a live job, as files in its run's folder, so that they cross a network file system.
 *
 * A request is named `.waypost.ask-TOKEN-ID.STAGE`. TOKEN is that of the lock's holder, so no later
 * job takes it up. The asker creates it as `save` or `stop`. The job renames it to `heard`, and
 * once it has written the outcome into it, to `answer`. The asker removes it.
 *
 * Both sides list the folder, since a client may cache that a name is missing, but not a listing.
 */
#ifndef WP_STORE_REQUESTS_H
#define WP_STORE_REQUESTS_H

#include "os/path.h"

#define WP_REQUEUE_MARK_NAME ".waypost.requeue"

typedef enum wp_request_stage {
    WP_REQUEST_SAVE,
    WP_REQUEST_STOP,
    WP_REQUEST_HEARD,
    WP_REQUEST_ANSWER,
    WP_REQUEST_GONE
} wp_request_stage;

typedef struct wp_request {
    uint64_t token;
    uint64_t id;
} wp_request;

/* Gives WP_REQUEST_GONE for any other name. */
wp_request_stage wp_request_parse(const char *name, wp_request *out);

wp_status wp_request_create(const char *directory, wp_request request, wp_request_stage stage,
                            wp_error *error);
wp_status wp_request_find(const char *directory, wp_request request, wp_request_stage *out,
                          wp_error *error);
wp_status wp_request_move(const char *directory, wp_request request, wp_request_stage from,
                          wp_request_stage to, wp_error *error);
/* At whatever stage. */
void wp_request_remove(const char *directory, wp_request request);

/* The message of an outcome that is WP_OK is the name of a checkpoint, or empty. */
wp_status wp_request_answer(const char *directory, wp_request request, const wp_error *outcome,
                            wp_error *error);
wp_status wp_request_read_answer(const char *directory, wp_request request, wp_error *outcome,
                                 wp_error *error);

/* The mark says that the last job left at its time limit. A launcher such as torchrun hides the
 * exit status that says so too. */
void wp_requeue_mark(const char *directory, bool wanted);

#endif
