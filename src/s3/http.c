#include "s3/http.h"

#include "base/checked.h"
#include "base/error.h"

#include <curl/curl.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define CHUNK_BYTES (512L * 1024)
#define CONNECT_TIMEOUT_MS 10000L
/* The largest replies that are kept in memory are manifests. */
#define MAX_REPLY_BYTES (2 * WP_GIB)

struct wp_http {
    CURLM *multi;
    CURL *easy;
    const char *ca_bundle;
    int64_t timeout_ns;
    char failure[CURL_ERROR_SIZE];
};

typedef struct exchange {
    wp_http *http;
    const wp_http_request *request;
    wp_http_reply *reply;
    uint64_t sent;
    uint64_t stored;
    int64_t moved_ns;
    wp_status status; /* of the callbacks */
    wp_error *error;
} exchange;

static atomic_uint_fast64_t activity;

uint64_t wp_http_activity(void) {
    return activity;
}

static void note_movement(exchange *call) {
    call->moved_ns = wp_clock_steady_ns();
    activity++;
}

const char *wp_http_system_bundle(const char *built_in) {
    static const char *const usual[] = {
        "/etc/ssl/certs/ca-certificates.crt", /* Debian, Ubuntu, Arch, Alpine */
        "/etc/pki/tls/certs/ca-bundle.crt",   /* Red Hat, Amazon Linux */
        "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
        "/etc/ssl/ca-bundle.pem", /* SUSE */
        "/etc/ssl/cert.pem",
    };
    if (built_in && wp_path_is_file(built_in)) {
        return built_in;
    }
    for (size_t i = 0; i < WP_COUNT(usual); i++) {
        if (wp_path_is_file(usual[i])) {
            return usual[i];
        }
    }
    return built_in;
}

static void start_curl(void) {
    (void)curl_global_init(CURL_GLOBAL_DEFAULT);
}

wp_status wp_http_open(const char *ca_bundle, int64_t timeout_ns, wp_http **out, wp_error *error) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start_curl);
    wp_http *http = calloc(1, sizeof *http);
    if (!http) {
        return WP_OUT_OF_MEMORY(error);
    }
    http->multi = curl_multi_init();
    http->easy = curl_easy_init();
    if (!http->multi || !http->easy) {
        wp_http_close(http);
        return WP_OUT_OF_MEMORY(error);
    }
    const char *built_in = curl_version_info(CURLVERSION_NOW)->cainfo;
    http->ca_bundle = ca_bundle ? ca_bundle : wp_http_system_bundle(built_in);
    http->timeout_ns = timeout_ns;
    *out = http;
    return WP_OK;
}

void wp_http_close(wp_http *http) {
    if (http) {
        curl_easy_cleanup(http->easy);
        if (http->multi) {
            curl_multi_cleanup(http->multi);
        }
        free(http);
    }
}

static size_t on_read(char *data, size_t unit, size_t count, void *context) {
    exchange *call = context;
    const wp_span *body = &call->request->body;
    size_t size = wp_min(unit * count, body->size - call->sent);
    if (body->file) {
        call->status = wp_file_read(body->file, body->offset + call->sent, data, size, call->error);
    } else if (size) {
        memcpy(data, body->data + call->sent, size);
    }
    call->sent += size;
    note_movement(call);
    return call->status == WP_OK ? size : CURL_READFUNC_ABORT;
}

/* libcurl starts over by itself when a kept connection turns out to be closed. */
static int on_seek(void *context, curl_off_t offset, int origin) {
    exchange *call = context;
    if (origin != SEEK_SET || (uint64_t)offset > call->request->body.size) {
        return CURL_SEEKFUNC_CANTSEEK;
    }
    call->sent = (uint64_t)offset;
    return CURL_SEEKFUNC_OK;
}

static wp_status store(exchange *call, const char *data, size_t size) {
    const wp_http_request *request = call->request;
    long status = 0;
    (void)curl_easy_getinfo(call->http->easy, CURLINFO_RESPONSE_CODE, &status);
    if (!request->target || status / 100 != 2) {
        if (call->reply->body.size + size > MAX_REPLY_BYTES) {
            return WP_FAIL(call->error, WP_STORAGE, "The server's reply is over 2 GiB.");
        }
        wp_buffer_add(&call->reply->body, data, size);
        return wp_buffer_check(&call->reply->body, call->error);
    }
    if (!wp_within(call->stored, size, request->target_bytes)) {
        return WP_FAIL(call->error, WP_STORAGE, "The server ignored the range that was asked for.");
    }
    memcpy(request->target + call->stored, data, size);
    call->stored += size;
    return WP_OK;
}

static size_t on_write(char *data, size_t unit, size_t count, void *context) {
    exchange *call = context;
    note_movement(call);
    call->status = store(call, data, unit * count);
    return call->status == WP_OK ? unit * count : 0;
}

static void take_header(const char *line, size_t size, const char *name, char *value,
                        size_t capacity) {
    size_t start = strlen(name);
    if (size < start || strncasecmp(line, name, start) != 0) {
        return;
    }
    while (start < size && line[start] == ' ') {
        start++;
    }
    while (size > start && (unsigned char)line[size - 1] <= ' ') {
        size--;
    }
    (void)snprintf(value, capacity, "%.*s", (int)(size - start), line + start);
}

static size_t on_header(char *line, size_t unit, size_t count, void *context) {
    exchange *call = context;
    wp_http_reply *reply = call->reply;
    note_movement(call);
    take_header(line, unit * count, "etag:", reply->etag, sizeof reply->etag);
    take_header(line, unit * count, "x-amz-bucket-region:", reply->region, sizeof reply->region);
    return unit * count;
}

static int on_socket(void *context, curl_socket_t fd, curlsocktype purpose) {
    (void)context;
    (void)purpose;
    (void)fcntl(fd, F_SETFD, FD_CLOEXEC);
    /* Megabytes that drain from the kernel's buffer over a slow link would look like a stall. */
    int unsent_bytes = CHUNK_BYTES;
    (void)setsockopt(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, &unsent_bytes, sizeof unsent_bytes);
    return CURL_SOCKOPT_OK;
}

static bool add_header(struct curl_slist **list, const char *line, size_t size) {
    char *copy = strndup(line, size);
    struct curl_slist *longer = copy ? curl_slist_append(*list, copy) : NULL;
    free(copy);
    if (longer) {
        *list = longer;
    }
    return longer != NULL;
}

static bool build_headers(const wp_http_request *request, struct curl_slist **list) {
    for (const char *line = request->headers; *line; line += strcspn(line, "\n") + 1) {
        if (!add_header(list, line, strcspn(line, "\n"))) {
            return false;
        }
    }
    /* A refusal should arrive before a large body is sent; a small one is not worth the wait. */
    const char *expect = request->body.size >= WP_MIB ? "Expect: 100-continue" : "Expect:";
    return add_header(list, expect, strlen(expect));
}

static bool configure(exchange *call, struct curl_slist *headers) {
    CURL *easy = call->http->easy;
    const wp_http_request *request = call->request;
    curl_easy_reset(easy);
    curl_easy_setopt(easy, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(easy, CURLOPT_HTTP_VERSION, (long)CURL_HTTP_VERSION_1_1);
    curl_easy_setopt(easy, CURLOPT_SSL_VERIFYPEER, 1L);
    curl_easy_setopt(easy, CURLOPT_SSL_VERIFYHOST, 2L);
    curl_easy_setopt(easy, CURLOPT_PATH_AS_IS, 1L);
    curl_easy_setopt(easy, CURLOPT_CONNECTTIMEOUT_MS, CONNECT_TIMEOUT_MS);
    curl_easy_setopt(easy, CURLOPT_TCP_KEEPALIVE, 1L);
    curl_easy_setopt(easy, CURLOPT_BUFFERSIZE, CHUNK_BYTES);
    curl_easy_setopt(easy, CURLOPT_UPLOAD_BUFFERSIZE, CHUNK_BYTES);
    curl_easy_setopt(easy, CURLOPT_ERRORBUFFER, call->http->failure);
    curl_easy_setopt(easy, CURLOPT_HTTPHEADER, headers);
    curl_easy_setopt(easy, CURLOPT_SOCKOPTFUNCTION, on_socket);
    curl_easy_setopt(easy, CURLOPT_HEADERFUNCTION, on_header);
    curl_easy_setopt(easy, CURLOPT_HEADERDATA, call);
    curl_easy_setopt(easy, CURLOPT_WRITEFUNCTION, on_write);
    curl_easy_setopt(easy, CURLOPT_WRITEDATA, call);
    if (strcmp(request->method, "PUT") == 0 || strcmp(request->method, "POST") == 0) {
        curl_easy_setopt(easy, CURLOPT_UPLOAD, 1L);
        curl_easy_setopt(easy, CURLOPT_INFILESIZE_LARGE, (curl_off_t)request->body.size);
        curl_easy_setopt(easy, CURLOPT_READFUNCTION, on_read);
        curl_easy_setopt(easy, CURLOPT_READDATA, call);
        curl_easy_setopt(easy, CURLOPT_SEEKFUNCTION, on_seek);
        curl_easy_setopt(easy, CURLOPT_SEEKDATA, call);
    }
    /* Only these copy a string, and so can fail. */
    return curl_easy_setopt(easy, CURLOPT_URL, request->url) == CURLE_OK &&
           curl_easy_setopt(easy, CURLOPT_CUSTOMREQUEST, request->method) == CURLE_OK &&
           curl_easy_setopt(easy, CURLOPT_USERAGENT, "waypost/" WP_VERSION) == CURLE_OK &&
           (!call->http->ca_bundle ||
            curl_easy_setopt(easy, CURLOPT_CAINFO, call->http->ca_bundle) == CURLE_OK);
}

static wp_status explain(exchange *call, CURLcode code) {
    if (call->status != WP_OK) {
        return call->status;
    }
    const wp_http_request *request = call->request;
    if (code == CURLE_OK && request->target && call->reply->status / 100 == 2 &&
        call->stored != request->target_bytes) {
        call->reply->transient = true;
        return WP_FAIL(call->error, WP_STORAGE, "The server's reply ended early.");
    }
    if (code == CURLE_OK) {
        return WP_OK;
    }
    /* libcurl quotes a proxy's URL that it cannot use, password and all. It has then looked up no
     * host, which tells that from a connection that failed. */
    curl_off_t lookup_us = 0;
    (void)curl_easy_getinfo(call->http->easy, CURLINFO_NAMELOOKUP_TIME_T, &lookup_us);
    if (code == CURLE_COULDNT_RESOLVE_PROXY || code == CURLE_NOT_BUILT_IN ||
        (code == CURLE_COULDNT_CONNECT && !lookup_us)) {
        call->reply->transient = code == CURLE_COULDNT_RESOLVE_PROXY;
        return WP_FAIL(call->error, WP_STORAGE,
                       "The URL in https_proxy, http_proxy or all_proxy cannot be used, or its "
                       "host is unknown.");
    }
    const char *cause = *call->http->failure ? call->http->failure : curl_easy_strerror(code);
    if (code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CACERT_BADFILE) {
        return WP_FAIL(call->error, WP_STORAGE,
                       "The server's certificate is not trusted (%s). For a private authority, "
                       "set AWS_CA_BUNDLE to its certificate.",
                       cause);
    }
    call->reply->transient = code != CURLE_URL_MALFORMAT && code != CURLE_UNSUPPORTED_PROTOCOL;
    return WP_FAIL(call->error, WP_STORAGE, "%s.", cause);
}

/* curl_easy_perform would poll only once a second. */
static wp_status drive(exchange *call, wp_progress *progress) {
    wp_http *http = call->http;
    for (int running = 1;;) {
        WP_TRY(wp_progress_poll(progress, call->error));
        int64_t checked_ns = wp_clock_steady_ns();
        CURLMcode code = curl_multi_perform(http->multi, &running);
        if (code == CURLM_OK && !running) {
            break;
        }
        if (code == CURLM_OK) {
            code = curl_multi_wait(http->multi, NULL, 0, WP_POLL_INTERVAL_NS / 1000000, NULL);
        }
        if (code != CURLM_OK) {
            return WP_FAIL(call->error, WP_STORAGE, "%s.", curl_multi_strerror(code));
        }
        if (checked_ns - call->moved_ns > WP_HTTP_SILENCE_NS && call->request->on_silence) {
            call->request->on_silence(call->request->context);
        }
        if (checked_ns - call->moved_ns > http->timeout_ns) {
            char text[32];
            call->reply->transient = true;
            return WP_FAIL(call->error, WP_STORAGE, "The server did not answer for %s.",
                           wp_duration_format(http->timeout_ns, text));
        }
    }
    int left = 0;
    const CURLMsg *message = curl_multi_info_read(http->multi, &left);
    (void)curl_easy_getinfo(http->easy, CURLINFO_RESPONSE_CODE, &call->reply->status);
    return explain(call, message ? message->data.result : CURLE_GOT_NOTHING);
}

wp_status wp_http_send(wp_http *http, const wp_http_request *request, wp_progress *progress,
                       wp_http_reply *reply, wp_error *error) {
    wp_buffer_free(&reply->body);
    *reply = (wp_http_reply){0};
    *http->failure = '\0';
    exchange call = {http, request, reply, .moved_ns = wp_clock_steady_ns(), .error = error};
    struct curl_slist *headers = NULL;
    wp_status status = WP_OK;
    if (build_headers(request, &headers) && configure(&call, headers) &&
        curl_multi_add_handle(http->multi, http->easy) == CURLM_OK) {
        status = drive(&call, progress);
        curl_multi_remove_handle(http->multi, http->easy);
    } else {
        status = WP_OUT_OF_MEMORY(error);
    }
    /* The handle must not keep pointers to this stack. */
    curl_easy_reset(http->easy);
    curl_slist_free_all(headers);
    return status;
}
