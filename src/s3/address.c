#include "s3/address.h"

#include "base/error.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define LOWER_AND_DIGITS "abcdefghijklmnopqrstuvwxyz0123456789"
#define LETTERS_AND_DIGITS "ABCDEFGHIJKLMNOPQRSTUVWXYZ" LOWER_AND_DIGITS

/* What is left of a key for a checkpoint's folder and a file in it. */
#define NAME_ROOM_BYTES 128
#define MAX_ENDPOINT_BYTES 300

static bool consists_of(const char *text, size_t size, const char *allowed) {
    return strspn(text, allowed) >= size;
}

static const char *after_scheme(const char *url, const char *scheme) {
    return strncasecmp(url, scheme, strlen(scheme)) == 0 ? url + strlen(scheme) : NULL;
}

/* Servers and proxies disagree on what "a//b" and "a/../b" name. */
static bool has_ambiguous_part(const char *prefix, size_t size) {
    for (size_t at = 0; at < size;) {
        size_t part = strcspn(prefix + at, "/");
        if (part <= 2 && consists_of(prefix + at, part, ".")) {
            return true;
        }
        at += part + 1;
    }
    return false;
}

/* Text before an "@" may be a password, and text after a "?" a signature. */
static const char *quotable(const char *url) {
    return strpbrk(url, "@?") ? "The URL" : url;
}

wp_status wp_location_parse(const char *url, wp_location *location, wp_error *error) {
    const char *bucket = url ? after_scheme(url, "s3://") : NULL;
    if (!bucket) {
        return WP_FAIL(error, WP_INVALID,
                       "%s is not of the form s3://bucket/prefix. For a store other than AWS, use "
                       "that form too, and set AWS_ENDPOINT_URL.",
                       url && *url ? quotable(url) : "An empty URL");
    }
    size_t bucket_bytes = strcspn(bucket, "/");
    if (bucket_bytes == 0 || bucket_bytes >= sizeof location->bucket || bucket[0] == '.' ||
        !consists_of(bucket, bucket_bytes, LETTERS_AND_DIGITS "._-")) {
        return WP_FAIL(error, WP_INVALID,
                       "%s does not start with a bucket's name. Credentials and the server's "
                       "address go in the AWS_* variables or a profile, not in the URL.",
                       quotable(url));
    }
    const char *prefix = bucket + bucket_bytes + (bucket[bucket_bytes] == '/');
    size_t prefix_bytes = strlen(prefix);
    while (prefix_bytes && prefix[prefix_bytes - 1] == '/') {
        prefix_bytes--;
    }
    if (prefix_bytes > WP_S3_MAX_KEY_BYTES - NAME_ROOM_BYTES) {
        return WP_FAIL(error, WP_INVALID, "The prefix of %s is longer than %d bytes.", url,
                       WP_S3_MAX_KEY_BYTES - NAME_ROOM_BYTES);
    }
    if (has_ambiguous_part(prefix, prefix_bytes)) {
        return WP_FAIL(error, WP_INVALID, "The prefix of %s has an empty, \".\" or \"..\" part.",
                       url);
    }
    const char *slash = prefix_bytes ? "/" : "";
    (void)snprintf(location->bucket, sizeof location->bucket, "%.*s", (int)bucket_bytes, bucket);
    (void)snprintf(location->prefix, sizeof location->prefix, "%.*s%s", (int)prefix_bytes, prefix,
                   slash);
    (void)snprintf(location->url, sizeof location->url, "s3://%s%s%.*s", location->bucket, slash,
                   (int)prefix_bytes, prefix);
    return WP_OK;
}

bool wp_region_is_valid(const char *region) {
    size_t size = strlen(region);
    return size > 0 && size < 64 && consists_of(region, size, LETTERS_AND_DIGITS "-_");
}

/* A dot would put the host outside of what AWS's wildcard certificate covers. */
static bool fits_host_name(const char *bucket) {
    size_t size = strlen(bucket);
    return size >= 3 && size <= 63 && consists_of(bucket, size, LOWER_AND_DIGITS "-") &&
           bucket[0] != '-' && bucket[size - 1] != '-';
}

static bool ends_with(const char *text, size_t size, const char *end) {
    return size >= strlen(end) && memcmp(text + size - strlen(end), end, strlen(end)) == 0;
}

wp_status wp_endpoint_resolve(const char *custom, const char *service, const char *region,
                              const char *bucket, wp_addressing addressing, wp_endpoint *endpoint,
                              wp_error *error) {
    if (!wp_region_is_valid(region)) {
        return WP_FAIL(error, WP_INVALID, "\"%s\" is not a region, such as us-east-1.", region);
    }
    char aws[128];
    (void)snprintf(aws, sizeof aws, "https://%s.%s.amazonaws.com%s", service, region,
                   strncmp(region, "cn-", 3) == 0 ? ".cn" : "");
    const char *url = custom ? custom : aws;
    const char *secure_host = after_scheme(url, "https://");
    const char *host = secure_host ? secure_host : after_scheme(url, "http://");
    size_t host_bytes = host ? strcspn(host, "/") : 0;
    if (!host_bytes || strlen(url) > MAX_ENDPOINT_BYTES ||
        !consists_of(host, strlen(host), LETTERS_AND_DIGITS "-._~:[]/")) {
        return WP_FAIL(error, WP_INVALID,
                       "%s is not an S3 endpoint of the form https://host or http://host:port. "
                       "Check AWS_ENDPOINT_URL and the profile's endpoint_url.",
                       quotable(url));
    }
    const char *path = host + host_bytes;
    size_t path_bytes = strlen(path);
    while (path_bytes && path[path_bytes - 1] == '/') {
        path_bytes--;
    }
    const char *default_port = secure_host ? ":443" : ":80";
    if (ends_with(host, host_bytes, default_port)) {
        host_bytes -= strlen(default_port);
    }
    bool in_host = addressing == WP_ADDRESSING_VIRTUAL ||
                   (addressing == WP_ADDRESSING_AUTO && !custom && fits_host_name(bucket));
    endpoint->secure = secure_host != NULL;
    (void)snprintf(endpoint->host, sizeof endpoint->host, "%s%s%.*s", in_host ? bucket : "",
                   in_host ? "." : "", (int)host_bytes, host);
    (void)snprintf(endpoint->path, sizeof endpoint->path, "%.*s%s%s", (int)path_bytes, path,
                   in_host ? "" : "/", in_host ? "" : bucket);
    return WP_OK;
}

void wp_url_encode(wp_buffer *out, const char *text, bool keep_slashes) {
    for (; *text; text++) {
        if (strchr(LETTERS_AND_DIGITS "-._~", *text) || (keep_slashes && *text == '/')) {
            wp_buffer_add(out, text, 1);
        } else {
            wp_buffer_printf(out, "%%%02X", (unsigned char)*text);
        }
    }
}

bool wp_url_decode(char *text) {
    char *out = text;
    for (const char *at = text; *at; at++) {
        if (*at != '%') {
            *out++ = (char)(*at == '+' ? ' ' : *at);
            continue;
        }
        if (!at[1]) {
            return false;
        }
        const char digits[] = {at[1], at[2], '\0'};
        long byte = consists_of(digits, 2, "0123456789abcdefABCDEF") ? strtol(digits, NULL, 16) : 0;
        if (byte == 0) {
            return false;
        }
        *out++ = (char)byte;
        at += 2;
    }
    *out = '\0';
    return true;
}
