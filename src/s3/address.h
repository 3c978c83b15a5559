/* From "s3://bucket/prefix" to the host and path of a request. No I/O. */
#ifndef WP_S3_ADDRESS_H
#define WP_S3_ADDRESS_H

#include "base/buffer.h"

#define WP_S3_MAX_KEY_BYTES 1024

typedef struct wp_location {
    char bucket[256];
    char prefix[WP_S3_MAX_KEY_BYTES];    /* empty, or ends with a slash */
    char url[WP_S3_MAX_KEY_BYTES + 264]; /* for messages; no trailing slash */
} wp_location;

/* The prefix is taken literally, as the AWS command line does: "%20" is three characters. */
wp_status wp_location_parse(const char *url, wp_location *location, wp_error *error);

typedef enum wp_addressing {
    WP_ADDRESSING_AUTO, /* the bucket is in the host name at AWS, and in the path elsewhere */
    WP_ADDRESSING_PATH,
    WP_ADDRESSING_VIRTUAL
} wp_addressing;

/* Where a bucket answers. */
typedef struct wp_endpoint {
    bool secure;
    char host[640]; /* with its port, unless that is the default */
    char path[640]; /* what precedes "/key": empty, or such as "/bucket" */
} wp_endpoint;

/* `custom` is a URL such as "http://localhost:9000", or NULL for AWS's `service`, such as "s3". */
wp_status wp_endpoint_resolve(const char *custom, const char *service, const char *region,
                              const char *bucket, wp_addressing addressing, wp_endpoint *endpoint,
                              wp_error *error);

/* A region becomes part of a host name, so it may hold nothing that would end one. */
bool wp_region_is_valid(const char *region);

/* Percent-encodes as signatures require: all but letters, digits and "-._~". */
void wp_url_encode(wp_buffer *out, const char *text, bool keep_slashes);
/* Decodes a key from a listing in place, where "+" is a space. False for a bad escape or a NUL. */
bool wp_url_decode(char *text);

#endif
