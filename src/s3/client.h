/* Signed requests to one bucket, tried again with back-off. Any number of threads may share it. */
#ifndef WP_S3_CLIENT_H
#define WP_S3_CLIENT_H

#include "s3/http.h"
#include "s3/sign.h"
#include "s3/xml.h"

typedef struct wp_s3 wp_s3;

typedef struct wp_s3_request {
    const char *action; /* for "Could not <action> s3://..." */
    const char *method;
    const char *name; /* below the prefix; NULL for the bucket itself */
    wp_field query[WP_MAX_FIELDS];
    wp_field headers[WP_MAX_FIELDS];
    wp_span body;
    char *target; /* as in wp_http_request */
    size_t target_bytes;
    /* The root element of a successful reply, if it is XML. S3 may send status 200 at once, and
     * only later an error or half a document. */
    const char *root;
} wp_s3_request;

/* Starts as {0}. */
typedef struct wp_s3_reply {
    wp_http_reply http;
    const wp_xml *root; /* the one that the request named */
    bool denied;
    bool archived;
    wp_arena arena;
} wp_s3_reply;

void wp_s3_reply_free(wp_s3_reply *reply);

/* Reads the settings. It sends nothing and needs no credentials yet. `say`, unless it is NULL, is
 * told on any thread when the server falls silent. */
wp_status wp_s3_open(const char *url, void (*say)(void *, wp_level, const char *), void *context,
                     wp_s3 **out, wp_error *error);
void wp_s3_close(wp_s3 *s3);

const wp_location *wp_s3_location(const wp_s3 *s3);
bool wp_s3_is_aws(const wp_s3 *s3);
int wp_s3_connections(const wp_s3 *s3);
/* Whether the server is known not to honour conditions on writes. */
bool wp_s3_lacks_conditions(const wp_s3 *s3);
void wp_s3_forgo_conditions(wp_s3 *s3);

/* A missing bucket, object or upload gives WP_NOT_FOUND, and a condition that does not hold
 * WP_EXISTS. wp_error_is_refusal and wp_error_is_archived tell other refusals. `reply` may be NULL.
 * Free it whatever the result. */
wp_status wp_s3_send(wp_s3 *s3, const wp_s3_request *request, wp_progress *progress,
                     wp_s3_reply *reply, wp_error *error);

#endif
