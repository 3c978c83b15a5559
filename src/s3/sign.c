#include "s3/sign.h"

#include "base/checked.h"
#include "base/error.h"
#include "base/table.h"

#include <openssl/hmac.h>
#include <openssl/sha.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define ALGORITHM "AWS4-HMAC-SHA256"

/* Drops the fields with no value, and returns how many are left. */
static size_t sort_fields(wp_field *fields, size_t count) {
    size_t kept = 0;
    for (size_t i = 0; i < count; i++) {
        if (fields[i].value) {
            fields[kept++] = fields[i];
        }
    }
    qsort(fields, kept, sizeof *fields, wp_compare_names);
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
    wp_field fields[WP_MAX_FIELDS + 5] = {
        [WP_MAX_FIELDS] = {"host", request->endpoint->host},
        {"x-amz-content-sha256", request->payload_hash},
        {"content-md5", request->checksum},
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

static wp_status digest_of(const EVP_MD *kind, const wp_span *bytes, wp_progress *progress,
                           uint8_t *digest, wp_error *error) {
    wp_status status = WP_OK;
    uint8_t chunk[32 * WP_KIB] = {0};
    EVP_MD_CTX *state = EVP_MD_CTX_new();
    WP_TRY(state ? WP_OK : WP_OUT_OF_MEMORY(error));
    if (!EVP_DigestInit(state, kind)) {
        WP_CHECK(WP_FAIL(error, WP_UNSUPPORTED, "OpenSSL cannot compute %s.", EVP_MD_name(kind)));
    }
    bool good = bytes->file || EVP_DigestUpdate(state, bytes->data, bytes->size);
    for (uint64_t at = 0; good && bytes->file && at < bytes->size; at += sizeof chunk) {
        size_t size = wp_min(sizeof chunk, bytes->size - at);
        WP_CHECK(wp_progress_poll(progress, error));
        WP_CHECK(wp_file_read(bytes->file, bytes->offset + at, chunk, size, error));
        good = EVP_DigestUpdate(state, chunk, size);
    }
    WP_CHECK(good && EVP_DigestFinal(state, digest, NULL) ? WP_OK : WP_OUT_OF_MEMORY(error));
done:
    EVP_MD_CTX_free(state);
    return status;
}

wp_status wp_sha256_of(const wp_span *bytes, wp_progress *progress, wp_sha256_text *out,
                       wp_error *error) {
    uint8_t digest[SHA256_DIGEST_LENGTH];
    WP_TRY(digest_of(EVP_sha256(), bytes, progress, digest, error));
    *out = (wp_sha256_text){""};
    wp_hex_write(out->text, digest, sizeof digest);
    return WP_OK;
}

wp_status wp_md5_of(const wp_span *bytes, wp_progress *progress, wp_md5_text *out,
                    wp_error *error) {
    uint8_t digest[16];
    WP_TRY(digest_of(EVP_md5(), bytes, progress, digest, error));
    EVP_EncodeBlock((uint8_t *)out->text, digest, sizeof digest);
    return WP_OK;
}

/* Each link of the chain is signed with the signature of the one before. */
static bool sign_text(const char *text, const wp_credentials *credentials, const char *day,
                      const char *region, wp_sha256_text *signature) {
    uint8_t key[sizeof "AWS4" + sizeof credentials->secret_key];
    uint8_t digest[SHA256_DIGEST_LENGTH];
    int size = snprintf((char *)key, sizeof key, "AWS4%s", credentials->secret_key);
    const char *const chain[] = {day, region, "s3", "aws4_request", text};
    for (size_t i = 0; i < WP_COUNT(chain); i++, size = sizeof digest) {
        if (!HMAC(EVP_sha256(), key, size, (const uint8_t *)chain[i], strlen(chain[i]), digest,
                  NULL)) {
            return false;
        }
        memcpy(key, digest, sizeof digest);
    }
    wp_hex_write(signature->text, digest, sizeof digest);
    return true;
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
    wp_sha256_text hash = {""};
    const wp_span whole = {canonical.data, .size = canonical.size};
    bool hashed = wp_sha256_of(&whole, NULL, &hash, NULL) == WP_OK;
    (void)snprintf(text, sizeof text, ALGORITHM "\n%s\n%s\n%s", stamp, scope, hash.text);
    hashed = hashed && sign_text(text, credentials, day, request->region, &hash);
    wp_buffer_printf(
        headers, "authorization:" ALGORITHM " Credential=%s/%s, SignedHeaders=%s, Signature=%s\n",
        credentials->access_key, scope, wp_buffer_string(&names), hash.text);
    bool failed = !hashed || names.failed || canonical.failed || url->failed || headers->failed;
    wp_buffer_free(&names);
    wp_buffer_free(&canonical);
    return failed ? WP_OUT_OF_MEMORY(error) : WP_OK;
}
