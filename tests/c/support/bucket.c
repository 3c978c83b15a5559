#include "support/bucket.h"

#include "base/checked.h"
#include "base/error.h"
#include "s3/address.h"
#include "s3/http.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define ROOT "https://bucket.invalid/runs"

enum { MAX_OBJECTS = 64, PAGE_KEYS = 5, PART_BYTES = 16 << 20, ROOM_BYTES = 160 << 20 };

typedef struct object {
    char key[128]; /* empty for a free place */
    bool unfinished;
    long stamp; /* its ETag, its time and an upload's ID */
    char *data;
    size_t size;
} object;

/* Nothing is allocated, so that only the library's requests for memory are counted and failed. */
typedef struct contents {
    object objects[MAX_OBJECTS];
    size_t used_bytes;
    long stamps;
} contents;

typedef struct field {
    char text[256];
} field;

static char room[ROOM_BYTES];
static contents now, saved;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static bool in_memory;
static bucket_fate (*current_rule)(long number);
static long requests;

void bucket_reset(void) {
    static const char *const variables[][2] = {{"AWS_ENDPOINT_URL_S3", "https://bucket.invalid"},
                                               {"AWS_ACCESS_KEY_ID", "id"},
                                               {"AWS_SECRET_ACCESS_KEY", "secret"},
                                               {"AWS_CONFIG_FILE", "no-config"},
                                               {"AWS_SHARED_CREDENTIALS_FILE", "no-credentials"},
                                               {"AWS_MAX_ATTEMPTS", "1"}};
    for (size_t i = 0; i < sizeof variables / sizeof *variables; i++) {
        setenv(variables[i][0], variables[i][1], 1);
    }
    unsetenv("AWS_PROFILE");
    in_memory = true;
    now = (contents){0};
    bucket_set_rule(NULL);
}

void bucket_save(void) {
    saved = now;
}

void bucket_restore(void) {
    now = saved;
}

void bucket_set_rule(bucket_fate (*rule)(long number)) {
    pthread_mutex_lock(&lock);
    current_rule = rule;
    requests = 0;
    pthread_mutex_unlock(&lock);
}

static size_t count(const char *part, bool unfinished) {
    size_t found = 0;
    pthread_mutex_lock(&lock);
    for (const object *one = now.objects; one < now.objects + MAX_OBJECTS; one++) {
        found += *one->key && one->unfinished == unfinished && strstr(one->key, part);
    }
    pthread_mutex_unlock(&lock);
    return found;
}

size_t bucket_count(const char *part) {
    return count(part, false);
}

size_t bucket_count_uploads(const char *part) {
    return count(part, true);
}

static char *take_room(size_t size) {
    now.used_bytes += size;
    if (now.used_bytes > ROOM_BYTES) {
        abort();
    }
    return room + now.used_bytes - size;
}

void bucket_flip_last_bit(const char *part) {
    object *one = now.objects;
    while (!strstr(one->key, part)) {
        one++;
    }
    one->data[one->size - 1] ^= 1;
}

/* The decoded text between `start` and the next of `ends`, or "" if there is none. */
static field cut(const char *text, const char *start, const char *ends) {
    field out = {""};
    const char *at = strstr(text, start);
    if (at) {
        at += strlen(start);
        (void)snprintf(out.text, sizeof out.text, "%.*s", (int)strcspn(at, ends), at);
        (void)wp_url_decode(out.text);
    }
    return out;
}

static long number_in(field value) {
    return strtol(value.text, NULL, 10);
}

/* `upload` is 0 for a finished object. */
static object *find(const char *key, long upload) {
    for (object *one = now.objects; one < now.objects + MAX_OBJECTS; one++) {
        if (strcmp(one->key, key) == 0 && (one->unfinished ? one->stamp : 0) == upload) {
            return one;
        }
    }
    return NULL;
}

static object *add(const char *key, bool unfinished, size_t room_bytes) {
    object *one = unfinished ? NULL : find(key, 0);
    one = one ? one : find("", 0);
    *one = (object){.unfinished = unfinished, ++now.stamps, take_room(room_bytes)};
    (void)snprintf(one->key, sizeof one->key, "%s", key);
    return one;
}

/* The pages are short, and in no order. */
static long list(const char *url, wp_buffer *out) {
    bool uploads = strstr(url, "uploads=");
    const char *root = uploads ? "ListMultipartUploadsResult" : "ListBucketResult";
    const field prefix = cut(url, "prefix=", "&");
    long next = number_in(cut(url, "continuation-token=", "&"));
    wp_buffer_printf(out, "<%s>", root);
    for (int keys = 0; next < MAX_OBJECTS && (uploads || keys < PAGE_KEYS); next++) {
        const object *one = &now.objects[next];
        if (*one->key && one->unfinished == uploads && strstr(one->key, prefix.text) == one->key) {
            const char *item = uploads ? "Upload" : "Contents";
            wp_buffer_printf(out,
                             "<%s><Key>%s</Key><Size>%zu</Size><ETag>%ld</ETag><UploadId>%ld"
                             "</UploadId><LastModified>%09ld</LastModified></%s>",
                             item, one->key, one->size, one->stamp, one->stamp, one->stamp, item);
            keys++;
        }
    }
    wp_buffer_printf(out,
                     "<IsTruncated>%s</IsTruncated><NextContinuationToken>%ld"
                     "</NextContinuationToken></%s>",
                     next < MAX_OBJECTS ? "true" : "false", next, root);
    return 200;
}

/* Narrows an object to the range that was asked for, and gives a status. */
static long select_bytes(const object *one, const char *headers, wp_span *bytes) {
    const field condition = cut(headers, "if-match:", "\n");
    const field range = cut(headers, "range:bytes=", "\n");
    if (!one || (*condition.text && number_in(condition) != one->stamp)) {
        return one ? 412 : 404;
    }
    *bytes = (wp_span){one->data + number_in(range), .size = one->size};
    if (*range.text) {
        bytes->size = number_in(cut(range.text, "-", "")) + 1 - number_in(range);
    }
    return 200;
}

static long put(const wp_http_request *request, const char *key, object *upload, wp_span body,
                wp_http_reply *reply) {
    const field source = cut(request->headers, "x-amz-copy-source:/runs/", "\n");
    long status = *source.text ? select_bytes(find(source.text, 0), request->headers, &body) : 200;
    if (status != 200 || (strstr(request->headers, "if-none-match:") && find(key, 0))) {
        return status == 200 ? 412 : status;
    }
    object *one = upload ? upload : add(key, false, body.size);
    size_t at = upload ? (number_in(cut(request->url, "partNumber=", "&")) - 1) * PART_BYTES : 0;
    if (upload && !upload->size) {
        one->data = take_room(at || body.size == PART_BYTES ? (size_t)2 * PART_BYTES : body.size);
    }
    memcpy(one->data + at, body.data, body.size);
    one->size = wp_max(one->size, at + body.size); /* a part may be sent again */
    (void)snprintf(reply->etag, sizeof reply->etag, "%ld", one->stamp);
    const char *root = upload ? "CopyPartResult" : "CopyObjectResult";
    wp_buffer_printf(&reply->body, "<%s><ETag>1</ETag></%s>", root, root);
    return 200;
}

static long post(const char *key, object *upload, wp_buffer *out) {
    if (!upload) {
        wp_buffer_printf(out,
                         "<InitiateMultipartUploadResult><UploadId>%ld</UploadId>"
                         "</InitiateMultipartUploadResult>",
                         add(key, true, 0)->stamp);
        return 200;
    }
    object *whole = add(key, false, 0);
    whole->data = upload->data;
    whole->size = upload->size;
    *upload = (object){0};
    wp_buffer_text(out, "<CompleteMultipartUploadResult/>");
    return 200;
}

static long serve(const wp_http_request *request, wp_span body, wp_http_reply *reply) {
    const field key = cut(request->url, ROOT "/", "?");
    long upload = number_in(cut(request->url, "uploadId=", "&"));
    object *one = find(key.text, upload);
    if (!*key.text) {
        return list(request->url, &reply->body);
    }
    if (upload && !one) {
        return 404;
    }
    if (strcmp(request->method, "PUT") == 0) {
        return put(request, key.text, upload ? one : NULL, body, reply);
    }
    if (strcmp(request->method, "POST") == 0) {
        bool refused = strstr(request->headers, "if-none-match:") && find(key.text, 0);
        return refused ? 412 : post(key.text, upload ? one : NULL, &reply->body);
    }
    if (strcmp(request->method, "DELETE") == 0) {
        *(one ? one : find("", 0)) = (object){0};
        return 204;
    }
    long status = select_bytes(one, request->headers, &body);
    if (status == 200 && request->target) {
        memcpy(request->target, body.data, request->target_bytes);
    } else if (status == 200) {
        wp_buffer_add(&reply->body, body.data, body.size);
    }
    return status;
}

static wp_status answer(const wp_http_request *request, wp_http_reply *reply, wp_error *error) {
    static char sent[PART_BYTES];
    wp_span body = request->body;
    if (body.file) {
        WP_TRY(wp_file_read(body.file, body.offset, sent, body.size, error));
        body.data = sent;
    }
    bucket_fate fate = current_rule ? current_rule(requests++) : BUCKET_SERVES;
    long status = fate == BUCKET_REFUSES ? 403 : serve(request, body, reply);
    if (fate == BUCKET_LOSES_REPLY) {
        return WP_FAIL(error, WP_STORAGE, "The reply was lost.");
    }
    reply->status = status;
    return wp_buffer_check(&reply->body, error);
}

__typeof__(wp_http_send) real_send __asm__("__real_wp_http_send");
__typeof__(wp_http_send) wrap_send __asm__("__wrap_wp_http_send");

wp_status wrap_send(wp_http *http, const wp_http_request *request, wp_progress *progress,
                    wp_http_reply *reply, wp_error *error) {
    if (!in_memory) {
        return real_send(http, request, progress, reply, error);
    }
    WP_TRY(wp_progress_poll(progress, error));
    pthread_mutex_lock(&lock);
    wp_status status = answer(request, reply, error);
    pthread_mutex_unlock(&lock);
    return status;
}
