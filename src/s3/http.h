/* One HTTP exchange over libcurl, with no retries. */
#ifndef WP_S3_HTTP_H
#define WP_S3_HTTP_H

#include "os/file.h"
#include "os/parallel.h"

#define WP_HTTP_SILENCE_NS (10 * WP_SECOND_NS)

/* Keeps its connection open between requests. For one thread at a time. */
typedef struct wp_http wp_http;

/* Bytes in memory or, if `file` is set, in a file. */
typedef struct wp_span {
    const char *data;
    const wp_file *file;
    uint64_t offset;
    uint64_t size;
} wp_span;

typedef struct wp_http_request {
    const char *method;
    const char *url;
    const char *headers; /* each ends with "\n" */
    wp_span body;
    char *target; /* for a successful reply to fill, or NULL */
    size_t target_bytes;
    /* Called again and again once no byte has moved for WP_HTTP_SILENCE_NS. May be NULL. */
    void (*on_silence)(void *context);
    void *context;
} wp_http_request;

/* Starts as {0}. Free `body`. */
typedef struct wp_http_reply {
    long status; /* 0 if none arrived */
    wp_buffer body;
    char etag[160];
    char region[64];
    bool transient; /* after a failure: whether another attempt may succeed */
} wp_http_reply;

/* `ca_bundle` is NULL for the system's. A request fails once no byte has moved for `timeout_ns`. */
wp_status wp_http_open(const char *ca_bundle, int64_t timeout_ns, wp_http **out, wp_error *error);
void wp_http_close(wp_http *http);

/* WP_OK means that a whole reply arrived, whatever its status. Redirects are not followed. */
wp_status wp_http_send(wp_http *http, const wp_http_request *request, wp_progress *progress,
                       wp_http_reply *reply, wp_error *error);

/* Changes whenever a request of this process moves a byte. */
uint64_t wp_http_activity(void);

/* The file of trusted certificates. A libcurl that was bundled in a wheel names the file of the
 * distribution that built it, so if `built_in` is missing, this looks where the others keep it. */
const char *wp_http_system_bundle(const char *built_in);

#endif
