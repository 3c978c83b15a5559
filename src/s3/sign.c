#include "s3/sign.h"

#include "base/checked.h"
#include "base/error.h"
#include "s3/sha256.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define ALGORITHM "AWS4-HMAC-SHA256"

static int compare_names(const void *a, const void *b) {
    return strcmp(((const wp_field *)a)->name, ((const wp_field *)b)->name);
}

/* Drops the fields with no value, and returns how many are left. */
static size_t sort_fields(wp_field *fields, size_t count) {
    size_t kept = 0;
    for (size_t i = 0; i < count; i++) {
        if (fields[i].value) {
            fields[kept++] = fields[i];
        }
    }
    qsort(fields, kept, sizeof *fields, compare_names);
    return kept;
}

static void add_path(wp_buffer *out, const wp_unsigned_request *request) {
    wp_buffer_text(out, request->endpoint->path);
    if (request->key || !*request->endpoint->path) {
        wp_buffer_text(out, "/");
        wp_url_encode(out, request->key ? request->key : "", true);
    }
}

static void add_query(wp_buffer *out, const wp_unsigned_request *request, const char *lead) {
    wp_field fields[WP_MAX_FIELDS];
    memcpy(fields, request->query, sizeof fields);
    size_t count = sort_fields(fields, WP_MAX_FIELDS);
    for (size_t i = 0; i < count; i++) {
        wp_buffer_printf(out, "%s%s=", i ? "&" : lead, fields[i].name);
        wp_url_encode(out, fields[i].value, false);
    }
}

static void add_headers(wp_buffer *lines, wp_buffer *names, const wp_unsigned_request *request,
                        const char *session_token, const char *stamp) {
    wp_field fields[WP_MAX_FIELDS + 4] = {
        [WP_MAX_FIELDS] = {"host", request->endpoint->host},
        {"x-amz-content-sha256", request->payload_hash},
        {"x-amz-date", stamp},
        {"x-amz-security-token", *session_token ? session_token : NULL},
    };
    memcpy(fields, request->headers, WP_MAX_FIELDS * sizeof *fields);
    size_t count = sort_fields(fields, WP_COUNT(fields));
    for (size_t i = 0; i < count; i++) {
        wp_buffer_printf(lines, "%s:%s\n", fields[i].name, fields[i].value);
        wp_buffer_printf(names, "%s%s", i ? ";" : "", fields[i].name);
    }
}

static wp_sha256_text signature_of(const char *text, const wp_credentials *credentials,
                                   const char *day, const char *region) {
    char secret[sizeof "AWS4" + sizeof credentials->secret_key];
    (void)snprintf(secret, sizeof secret, "AWS4%s", credentials->secret_key);
    uint8_t key[WP_SHA256_BYTES];
    wp_sha256_hmac(secret, strlen(secret), day, key);
    const char *const chain[] = {region, "s3", "aws4_request", text};
    for (size_t i = 0; i < WP_COUNT(chain); i++) {
        wp_sha256_hmac(key, sizeof key, chain[i], key);
    }
    return wp_sha256_hex(key);
}

wp_status wp_sign(const wp_unsigned_request *request, const wp_credentials *credentials,
                  wp_buffer *url, wp_buffer *headers, wp_error *error) {
    struct tm parts;
    char stamp[32];
    char day[16];
    char scope[128];
    gmtime_r(&request->time, &parts);
    (void)strftime(stamp, sizeof stamp, "%Y%m%dT%H%M%SZ", &parts);
    (void)strftime(day, sizeof day, "%Y%m%d", &parts);
    (void)snprintf(scope, sizeof scope, "%s/%s/s3/aws4_request", day, request->region);

    wp_buffer_printf(url, "%s://%s", request->endpoint->secure ? "https" : "http",
                     request->endpoint->host);
    add_path(url, request);
    add_query(url, request, "?");

    wp_buffer names = {0};
    wp_buffer canonical = {0};
    add_headers(headers, &names, request, credentials->session_token, stamp);
    wp_buffer_printf(&canonical, "%s\n", request->method);
    add_path(&canonical, request);
    wp_buffer_text(&canonical, "\n");
    add_query(&canonical, request, "");
    wp_buffer_printf(&canonical, "\n%s\n%s\n%s", wp_buffer_string(headers),
                     wp_buffer_string(&names), request->payload_hash);

    char text[320];
    (void)snprintf(text, sizeof text, ALGORITHM "\n%s\n%s\n%s", stamp, scope,
                   wp_sha256_of(canonical.data, canonical.size).text);
    wp_buffer_printf(
        headers, "authorization:" ALGORITHM " Credential=%s/%s, SignedHeaders=%s, Signature=%s\n",
        credentials->access_key, scope, wp_buffer_string(&names),
        signature_of(text, credentials, day, request->region).text);
    bool failed = names.failed || canonical.failed || url->failed || headers->failed;
    wp_buffer_free(&names);
    wp_buffer_free(&canonical);
    return failed ? WP_OUT_OF_MEMORY(error) : WP_OK;
}
