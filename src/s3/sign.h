/* AWS Signature Version 4. No I/O and no clock.
 *
 * libcurl can sign too, but what it signs depends on its version: 7.88, in Debian 12, leaves the
 * query unsorted and puts x-amz-copy-source-range before x-amz-copy-source. */
#ifndef WP_S3_SIGN_H
#define WP_S3_SIGN_H

#include "s3/http.h"
#include "s3/settings.h"

#define WP_MAX_FIELDS 6

/* A query parameter, or a header with its name in lower case. One with no value is left out. */
typedef struct wp_field {
    const char *name;
    const char *value;
} wp_field;

typedef struct wp_unsigned_request {
    const char *method;
    const wp_endpoint *endpoint;
    const char *key;         /* NULL for the bucket itself */
    const wp_field *query;   /* WP_MAX_FIELDS of them, in any order */
    const wp_field *headers; /* likewise */
    const char *payload_hash;
    const char *region;
    time_t time;
    const char *checksum; /* the Content-MD5, or NULL */
} wp_unsigned_request;

/* Appends the URL, and every header to send as "name:value\n". */
wp_status wp_sign(const wp_unsigned_request *request, const wp_credentials *credentials,
                  wp_buffer *url, wp_buffer *headers, wp_error *error);

typedef struct wp_sha256_text {
    char text[65];
} wp_sha256_text;

wp_status wp_sha256_of(const wp_span *bytes, wp_progress *progress, wp_sha256_text *out,
                       wp_error *error);

/* In base 64. */
typedef struct wp_md5_text {
    char text[25];
} wp_md5_text;

/* WP_UNSUPPORTED where OpenSSL forbids MD5, as in FIPS mode. */
wp_status wp_md5_of(const wp_span *bytes, wp_progress *progress, wp_md5_text *out, wp_error *error);

#endif
