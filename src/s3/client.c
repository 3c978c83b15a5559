#include "s3/client.h"

#include "base/checked.h"
#include "base/error.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define FIRST_PAUSE_NS (WP_SECOND_NS / 5)
#define LONGEST_PAUSE_NS (20 * WP_SECOND_NS)
/* A server that has never answered is more likely mistyped or down than busy. */
#define FIRST_CONTACT_ATTEMPTS 3
#define RENEW_INTERVAL_SECONDS 10
#define RENEW_DENIED_SECONDS 60
#define MAX_IDLE 64

/* What signs a request. Each attempt works on a copy. */
typedef struct identity {
    wp_credentials credentials;
    time_t found;
    char region[64];
} identity;

struct wp_s3 {
    wp_location location;
    wp_s3_settings settings;
    atomic_bool answered;
    atomic_bool silence_told;
    atomic_bool lacks_conditions;
    void (*say)(void *context, wp_level level, const char *message);
    void *context;

    pthread_mutex_t lock; /* guards the rest */
    identity current;
    time_t renewed; /* 0 until credentials are found */
    wp_http *idle[MAX_IDLE];
    size_t idle_count;
};

wp_status wp_s3_open(const char *url, void (*say)(void *, wp_level, const char *), void *context,
                     wp_s3 **out, wp_error *error) {
    wp_s3 *s3 = calloc(1, sizeof *s3);
    if (!s3) {
        return WP_OUT_OF_MEMORY(error);
    }
    s3->say = say;
    s3->context = context;
    pthread_mutex_init(&s3->lock, NULL);
    wp_status status = WP_OK;
    wp_endpoint endpoint;
    const wp_s3_settings *settings = &s3->settings;
    WP_CHECK(wp_location_parse(url, &s3->location, error));
    WP_CHECK(wp_s3_settings_load(&s3->settings, error));
    WP_CHECK(wp_endpoint_resolve(settings->endpoint_url, settings->service, settings->region,
                                 s3->location.bucket, settings->addressing, &endpoint, error));
    (void)snprintf(s3->current.region, sizeof s3->current.region, "%s", settings->region);
    /* It takes If-None-Match on a write and ignores it. Its own header for that is refused beside
     * S3's signature. */
    s3->lacks_conditions = strstr(endpoint.host, "storage.googleapis.com") != NULL;
    *out = s3;
    s3 = NULL;
done:
    wp_s3_close(s3);
    return status;
}

void wp_s3_close(wp_s3 *s3) {
    if (s3) {
        for (size_t i = 0; i < s3->idle_count; i++) {
            wp_http_close(s3->idle[i]);
        }
        wp_s3_settings_free(&s3->settings);
        pthread_mutex_destroy(&s3->lock);
        explicit_bzero(&s3->current, sizeof s3->current);
        free(s3);
    }
}

const wp_location *wp_s3_location(const wp_s3 *s3) {
    return &s3->location;
}

bool wp_s3_is_aws(const wp_s3 *s3) {
    return !s3->settings.endpoint_url;
}

bool wp_s3_lacks_conditions(const wp_s3 *s3) {
    return s3->lacks_conditions;
}

void wp_s3_forgo_conditions(wp_s3 *s3) {
    s3->lacks_conditions = true;
}

int wp_s3_connections(const wp_s3 *s3) {
    return (int)wp_min((uint64_t)s3->settings.connections, MAX_IDLE);
}

static void tell_silence(void *context) {
    wp_s3 *s3 = context;
    if (s3->say && !atomic_exchange(&s3->silence_told, true)) {
        char duration[32];
        wp_error text;
        wp_error_set(&text, WP_STORAGE, "The mirror %s has not answered for %s. Still waiting.",
                     s3->location.url, wp_duration_format(WP_HTTP_SILENCE_NS, duration));
        s3->say(s3->context, WP_WARNING, text.message);
    }
}

static wp_status borrow_connection(wp_s3 *s3, wp_http **http, wp_error *error) {
    pthread_mutex_lock(&s3->lock);
    *http = s3->idle_count ? s3->idle[--s3->idle_count] : NULL;
    pthread_mutex_unlock(&s3->lock);
    return *http ? WP_OK
                 : wp_http_open(s3->settings.ca_bundle, s3->settings.timeout_ns, http, error);
}

static void return_connection(wp_s3 *s3, wp_http *http) {
    pthread_mutex_lock(&s3->lock);
    if (http && s3->idle_count < MAX_IDLE) {
        s3->idle[s3->idle_count++] = http;
        http = NULL;
    }
    pthread_mutex_unlock(&s3->lock);
    wp_http_close(http);
}

static bool same_keys(const wp_credentials *a, const wp_credentials *b) {
    return strcmp(a->access_key, b->access_key) == 0 && strcmp(a->secret_key, b->secret_key) == 0 &&
           strcmp(a->session_token, b->session_token) == 0;
}

/* Looks for credentials if there are none, if they expire soon or if they are the `refused` ones.
 * The lock is held meanwhile, so that one credential_process serves all threads. */
static wp_status get_identity(wp_s3 *s3, const wp_credentials *refused, wp_progress *progress,
                              identity *out, wp_error *error) {
    pthread_mutex_lock(&s3->lock);
    wp_credentials *held = &s3->current.credentials;
    time_t now = time(NULL);
    bool unusable = !s3->renewed || (held->expires && now >= held->expires) ||
                    (refused && same_keys(refused, held));
    bool ageing = held->expires && now >= held->expires - WP_RENEW_EARLY_SECONDS &&
                  now >= s3->renewed + RENEW_INTERVAL_SECONDS;
    wp_status status = WP_OK;
    if (unusable || ageing) {
        status =
            wp_credentials_find(&s3->settings, refused != NULL, progress, &out->credentials, error);
        if (status == WP_OK) {
            *held = out->credentials;
            s3->current.found = now;
        }
        if (status == WP_OK || !unusable) {
            s3->renewed = now;
            status = WP_OK;
        }
    }
    *out = s3->current;
    pthread_mutex_unlock(&s3->lock);
    return status;
}

static wp_status send_signed(wp_s3 *s3, const wp_s3_request *request, const identity *signer,
                             wp_progress *progress, wp_http_reply *reply, wp_error *error) {
    wp_endpoint endpoint;
    wp_sha256_text hash = {"UNSIGNED-PAYLOAD"};
    char key[WP_S3_MAX_KEY_BYTES + 1];
    if (request->name && (size_t)snprintf(key, sizeof key, "%s%s", s3->location.prefix,
                                          request->name) >= sizeof key) {
        return WP_FAIL(error, WP_INVALID, "Its key is over %d bytes.", WP_S3_MAX_KEY_BYTES);
    }
    WP_TRY(wp_endpoint_resolve(s3->settings.endpoint_url, s3->settings.service, signer->region,
                               s3->location.bucket, s3->settings.addressing, &endpoint, error));
    /* Object Lock demands a checksum, and MD5 is the one that every store knows. */
    wp_md5_text checksum = {""};
    wp_status summed = strcmp(request->method, "PUT") == 0 && !request->root
                           ? wp_md5_of(&request->body, progress, &checksum, error)
                           : WP_OK;
    WP_TRY(summed == WP_UNSUPPORTED ? WP_OK : summed);
    /* The checksum is signed, so a file is read for a second hash only if nothing protects it. */
    if (!request->body.file || (!*checksum.text && !endpoint.secure)) {
        WP_TRY(wp_sha256_of(&request->body, progress, &hash, error));
    }
    const wp_unsigned_request plain = {.method = request->method,
                                       .endpoint = &endpoint,
                                       .key = request->name ? key : NULL,
                                       .query = request->query,
                                       .headers = request->headers,
                                       .payload_hash = hash.text,
                                       .region = signer->region,
                                       .time = time(NULL),
                                       .checksum = *checksum.text ? checksum.text : NULL};
    wp_status status = WP_OK;
    wp_buffer url = {0};
    wp_buffer headers = {0};
    wp_http *http = NULL;
    WP_CHECK(wp_sign(&plain, &signer->credentials, &url, &headers, error));
    WP_CHECK(borrow_connection(s3, &http, error));
    WP_CHECK(
        wp_http_send(http,
                     &(wp_http_request){request->method, url.data, headers.data, request->body,
                                        request->target, request->target_bytes, tell_silence, s3},
                     progress, reply, error));
done:
    return_connection(s3, http);
    wp_buffer_free(&url);
    wp_buffer_free(&headers);
    return status;
}

static bool is_transient(long status, const char *code) {
    static const char *const codes[] = {"RequestTimeout",
                                        "IncompleteBody",
                                        "BadDigest",
                                        "OperationAborted",
                                        "ConditionalRequestConflict",
                                        "XAmzContentSHA256Mismatch",
                                        "InternalError",
                                        "ServiceUnavailable",
                                        "SlowDown"};
    for (size_t i = 0; i < WP_COUNT(codes); i++) {
        if (strcmp(code, codes[i]) == 0) {
            return true;
        }
    }
    return status == 408 || status == 429 || status == 500 || (status >= 502 && status <= 504) ||
           (status == 200 && !*code);
}

/* A server's words go into logs, and some servers quote the request back. */
static void add_fit_for_logs(wp_error *error, const char *text, const wp_credentials *credentials) {
    const char *const secrets[] = {credentials->secret_key, credentials->session_token};
    size_t size = strlen(text);
    for (size_t i = 0; i < WP_COUNT(secrets); i++) {
        const char *found = *secrets[i] ? strstr(text, secrets[i]) : NULL;
        size = found ? wp_min(size, (size_t)(found - text)) : size;
    }
    for (size_t i = 0; i < wp_min(size, 400); i++) {
        wp_error_append(error, "%c",
                        (unsigned char)text[i] < ' ' || text[i] == 0x7f ? ' ' : text[i]);
    }
    wp_error_append(error, "%s", text[size] ? "(hidden)" : "");
}

static wp_status judge(const wp_s3_request *request, const wp_credentials *credentials,
                       wp_s3_reply *answer, wp_error *error) {
    wp_http_reply *reply = &answer->http;
    const wp_xml *document = NULL;
    if (reply->status / 100 == 2 && !request->root) {
        return WP_OK;
    }
    WP_TRY(wp_xml_parse(&reply->body, &answer->arena, &document, error));
    if (reply->status / 100 == 2 && (answer->root = wp_xml_child(document, request->root))) {
        return WP_OK;
    }
    const wp_xml *root = wp_xml_child(document, "Error");
    const char *code = wp_xml_text(root, "Code");
    answer->denied = strcmp(code, "AccessDenied") == 0;
    if (!*reply->region) {
        (void)snprintf(reply->region, sizeof reply->region, "%s", wp_xml_text(root, "Region"));
    }
    reply->transient = is_transient(reply->status, code);
    wp_status status = reply->status == 404   ? WP_NOT_FOUND
                       : reply->status == 412 ? WP_EXISTS
                                              : WP_STORAGE;
    if (!*code) {
        return WP_FAIL(error, status, "The server's reply (HTTP %ld) is incomplete or not from S3.",
                       reply->status);
    }
    wp_error_set(error, status, "The server said ");
    add_fit_for_logs(error, code, credentials);
    wp_error_append(error, " (HTTP %ld): ", reply->status);
    add_fit_for_logs(error, wp_xml_text(root, "Message"), credentials);
    answer->archived = strcmp(code, "InvalidObjectState") == 0;
    if (answer->archived) {
        wp_error_append(error, " It is archived: restore it in the bucket, and try again.");
    }
    if (error && status == WP_STORAGE && reply->status / 100 == 4 && !reply->transient) {
        error->system_error = answer->archived ? ENOMEDIUM : EPERM;
    }
    return status;
}

/* Whether a refused request is worth sending again with another region or newer credentials. */
static bool correct_identity(wp_s3 *s3, const identity *used, const wp_s3_reply *answer,
                             wp_progress *progress) {
    const wp_http_reply *reply = &answer->http;
    if (wp_region_is_valid(reply->region) && strcmp(reply->region, used->region) != 0) {
        pthread_mutex_lock(&s3->lock);
        memcpy(s3->current.region, reply->region, sizeof s3->current.region);
        pthread_mutex_unlock(&s3->lock);
        return true;
    }
    /* A role gives new keys each time that it is asked, but no new rights. */
    if (answer->denied && used->credentials.expires &&
        time(NULL) < used->found + RENEW_DENIED_SECONDS) {
        return false;
    }
    /* AWS refuses an expired token with 400, and other stores with 403. */
    identity renewed;
    return (reply->status == 400 || reply->status == 403) &&
           get_identity(s3, &used->credentials, progress, &renewed, NULL) == WP_OK &&
           !same_keys(&renewed.credentials, &used->credentials);
}

/* Doubles each time. The jitter keeps clients that failed together from returning together. */
static int64_t pause_ns(int failures) {
    uint64_t most =
        wp_min((uint64_t)FIRST_PAUSE_NS << wp_min((uint64_t)failures - 1, 16), LONGEST_PAUSE_NS);
    wp_random random;
    wp_random_seed(&random, (uint64_t)wp_clock_steady_ns());
    return (int64_t)(most - wp_random_below(&random, most / 2));
}

void wp_s3_reply_free(wp_s3_reply *reply) {
    wp_buffer_free(&reply->http.body);
    wp_arena_free(&reply->arena);
    *reply = (wp_s3_reply){0};
}

static wp_status keep_trying(wp_s3 *s3, const wp_s3_request *request, wp_progress *progress,
                             wp_s3_reply *answer, wp_error *error) {
    wp_http_reply *reply = &answer->http;
    int corrections_left = 2;
    for (int failures = 0;;) {
        identity signer;
        wp_s3_reply_free(answer);
        WP_TRY(get_identity(s3, NULL, progress, &signer, error));
        wp_status status = send_signed(s3, request, &signer, progress, reply, error);
        if (status == WP_OK) {
            s3->answered = true;
            s3->silence_told = false;
            status = judge(request, &signer.credentials, answer, error);
            if (status == WP_STORAGE && !reply->transient && !answer->archived &&
                corrections_left-- > 0 && correct_identity(s3, &signer, answer, progress)) {
                continue;
            }
        }
        if (status == WP_OK || !reply->transient) {
            return status;
        }
        failures++;
        if (failures >= s3->settings.attempts ||
            (!s3->answered && failures >= FIRST_CONTACT_ATTEMPTS)) {
            if (failures > 1) {
                wp_error_append(error, " (Tried %d times.)", failures);
            }
            return status;
        }
        WP_TRY(wp_progress_sleep(progress, pause_ns(failures), error));
    }
}

wp_status wp_s3_send(wp_s3 *s3, const wp_s3_request *request, wp_progress *progress,
                     wp_s3_reply *reply, wp_error *error) {
    wp_s3_reply unread = {0};
    wp_status status = keep_trying(s3, request, progress, reply ? reply : &unread, error);
    wp_s3_reply_free(&unread);
    if (status != WP_OK && status != WP_CANCELLED) {
        wp_error_prepend(error, "Could not %s %s%s%s. ", request->action, s3->location.url,
                         request->name ? "/" : "", request->name ? request->name : "");
    }
    return status;
}
