#include "s3/objects.h"

#include "base/error.h"
#include "s3/xml.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#define OBJECTS_ROOT "ListBucketResult"
#define UPLOADS_ROOT "ListMultipartUploadsResult"

static wp_status malformed(wp_error *error) {
    return WP_FAIL(error, WP_STORAGE, "The server sent a malformed listing.");
}

static bool child_is(wp_xml parent, const char *name, const char *expected, wp_buffer *scratch) {
    return wp_xml_text(parent, name, scratch) && strcmp(wp_buffer_string(scratch), expected) == 0;
}

static bool read_key(wp_xml parent, const char *name, bool encoded, wp_buffer *key) {
    if (!wp_xml_text(parent, name, key) || !key->size || (encoded && !wp_url_decode(key->data))) {
        return false;
    }
    wp_buffer_truncate(key, strlen(key->data));
    return true;
}

static bool read_size(wp_xml item, wp_buffer *scratch, uint64_t *size_bytes) {
    if (!wp_xml_text(item, "Size", scratch) || !scratch->size) {
        return false;
    }
    char *end = NULL;
    errno = 0;
    long long size = strtoll(scratch->data, &end, 10);
    *size_bytes = (uint64_t)size;
    return !*end && !errno && size >= 0;
}

static wp_status add_item(wp_xml item, bool uploads, bool encoded, const char *prefix,
                          wp_objects *objects, wp_buffer *text, wp_error *error) {
    if (!read_key(item, "Key", encoded, text)) {
        return malformed(error);
    }
    if (strncmp(text->data, prefix, strlen(prefix)) != 0) {
        return WP_OK;
    }
    wp_object object = {.name = wp_arena_text(&objects->arena, text->data + strlen(prefix))};
    if (!uploads && !read_size(item, text, &object.size_bytes)) {
        return malformed(error);
    }
    /* An ETag goes back to the server in a header. */
    (void)wp_xml_text(item, uploads ? "UploadId" : "ETag", text);
    if (strpbrk(wp_buffer_string(text), "\r\n") || (uploads && !text->size)) {
        return malformed(error);
    }
    object.tag = wp_arena_text(&objects->arena, wp_buffer_string(text));
    (void)wp_xml_text(item, uploads ? "Initiated" : "LastModified", text);
    object.modified = wp_arena_text(&objects->arena, wp_buffer_string(text));
    if (!object.name || !object.tag || !object.modified) {
        return WP_OUT_OF_MEMORY(error);
    }
    WP_TRY(WP_RESERVE(objects->items, objects->capacity, objects->count + 1, error));
    objects->items[objects->count++] = object;
    return WP_OK;
}

static bool read_marks(wp_xml root, bool uploads, bool encoded, wp_page_marks *next) {
    if (uploads) {
        (void)wp_xml_text(root, "NextUploadIdMarker", &next->second);
        return read_key(root, "NextKeyMarker", encoded, &next->first);
    }
    return read_key(root, "NextContinuationToken", false, &next->first);
}

wp_status wp_objects_parse(const wp_buffer *page, bool uploads, const char *prefix,
                           wp_objects *objects, wp_page_marks *next, wp_error *error) {
    wp_xml root;
    if (!wp_xml_child(wp_xml_document(page), uploads ? UPLOADS_ROOT : OBJECTS_ROOT, &root)) {
        return malformed(error);
    }
    wp_status status = WP_OK;
    wp_buffer text = {0};
    bool encoded = child_is(root, "EncodingType", "url", &text);
    wp_xml item;
    for (wp_xml rest = root; wp_xml_next(&rest, uploads ? "Upload" : "Contents", &item);) {
        WP_CHECK(add_item(item, uploads, encoded, prefix, objects, &text, error));
    }
    wp_buffer_truncate(&next->first, 0);
    wp_buffer_truncate(&next->second, 0);
    if (child_is(root, "IsTruncated", "true", &text) && !read_marks(root, uploads, encoded, next)) {
        WP_CHECK(malformed(error));
    }
done:
    if (text.failed || next->first.failed || next->second.failed) {
        status = WP_OUT_OF_MEMORY(error);
    }
    wp_buffer_free(&text);
    return status;
}

void wp_objects_free(wp_objects *objects) {
    free(objects->items);
    wp_arena_free(&objects->arena);
    *objects = (wp_objects){0};
}

static const char *mark_or_null(const wp_buffer *mark) {
    return mark->size ? mark->data : NULL;
}

static wp_s3_request page_request(bool uploads, const char *start, const wp_page_marks *marks) {
    return (wp_s3_request){
        .action = uploads ? "list the unfinished uploads of" : "list",
        .method = "GET",
        .query = {{"prefix", start},
                  {"encoding-type", "url"},
                  uploads ? (wp_field){"uploads", ""} : (wp_field){"list-type", "2"},
                  {uploads ? "key-marker" : "continuation-token", mark_or_null(&marks->first)},
                  {"upload-id-marker", mark_or_null(&marks->second)}},
        .root = uploads ? UPLOADS_ROOT : OBJECTS_ROOT,
    };
}

static bool same_text(const wp_buffer *a, const wp_buffer *b) {
    return a->size == b->size && memcmp(wp_buffer_string(a), wp_buffer_string(b), a->size) == 0;
}

static int compare_names(const void *a, const void *b) {
    return strcmp(((const wp_object *)a)->name, ((const wp_object *)b)->name);
}

static wp_status list(wp_s3 *s3, bool uploads, const char *key_start, const wp_watch *watch,
                      wp_objects *objects, wp_error *error) {
    const wp_location *location = wp_s3_location(s3);
    wp_status status = WP_OK;
    wp_http_reply reply = {0};
    wp_page_marks marks[2] = {0};
    for (size_t page = 0; page == 0 || marks[page % 2].first.size; page++) {
        const wp_page_marks *this = &marks[page % 2];
        wp_page_marks *next = &marks[(page + 1) % 2];
        wp_s3_request request = page_request(uploads, key_start, this);
        WP_CHECK(wp_s3_send(s3, &request, watch, &reply, error));
        status = wp_objects_parse(&reply.body, uploads, location->prefix, objects, next, error);
        if (status == WP_OK && page && same_text(&this->first, &next->first) &&
            same_text(&this->second, &next->second)) {
            status = WP_FAIL(error, WP_STORAGE, "The server sends the same page again and again.");
        }
        if (status != WP_OK) {
            wp_error_prepend(error, "Could not list %s. ", location->url);
            goto done;
        }
    }
    if (objects->count) {
        qsort(objects->items, objects->count, sizeof *objects->items, compare_names);
    }
done:
    for (size_t i = 0; i < 2; i++) {
        wp_buffer_free(&marks[i].first);
        wp_buffer_free(&marks[i].second);
    }
    wp_buffer_free(&reply.body);
    return status;
}

wp_status wp_s3_list(wp_s3 *s3, const char *start, const wp_watch *watch, wp_objects *objects,
                     wp_error *error) {
    wp_path key_start;
    WP_TRY(wp_path_format(&key_start, error, "%s%s", wp_s3_location(s3)->prefix, start));
    return list(s3, false, key_start.text, watch, objects, error);
}

wp_status wp_s3_list_uploads(wp_s3 *s3, const wp_watch *watch, wp_objects *uploads,
                             wp_error *error) {
    const char *prefix = wp_s3_location(s3)->prefix;
    WP_TRY(list(s3, true, prefix, watch, uploads, error));
    /* MinIO finds uploads only by their whole key, or with no prefix at all. */
    if (!uploads->count && *prefix && !wp_s3_is_aws(s3)) {
        (void)list(s3, true, "", watch, uploads, NULL);
    }
    return WP_OK;
}

wp_status wp_s3_get(wp_s3 *s3, const char *name, const wp_watch *watch, wp_buffer *out,
                    wp_error *error) {
    wp_http_reply reply = {0};
    const wp_s3_request request = {.action = "download", .method = "GET", .name = name};
    wp_status status = wp_s3_send(s3, &request, watch, &reply, error);
    wp_buffer_free(out);
    *out = reply.body;
    return status;
}

static wp_status put(wp_s3 *s3, const char *name, const wp_buffer *content, bool only_new,
                     const wp_watch *watch, wp_http_reply *reply, wp_error *error) {
    const wp_s3_request request = {.action = "upload",
                                   .method = "PUT",
                                   .name = name,
                                   .headers = {{"if-none-match", only_new ? "*" : NULL}},
                                   .body = {.data = content->data, .size = content->size}};
    wp_status status = wp_s3_send(s3, &request, watch, reply, error);
    wp_buffer_free(&reply->body);
    return status;
}

wp_status wp_s3_put(wp_s3 *s3, const char *name, const wp_buffer *content, const wp_watch *watch,
                    wp_error *error) {
    return put(s3, name, content, false, watch, &(wp_http_reply){0}, error);
}

wp_status wp_s3_put_new(wp_s3 *s3, const char *name, const wp_buffer *content,
                        const wp_watch *watch, wp_error *error) {
    wp_http_reply reply = {0};
    wp_status status = put(s3, name, content, true, watch, &reply, error);
    if (reply.status == 501) {
        return wp_s3_put(s3, name, content, watch, error);
    }
    if (status != WP_EXISTS) {
        return status;
    }
    /* It may be this very object, from an attempt whose reply was lost. */
    wp_buffer there = {0};
    status = wp_s3_get(s3, name, watch, &there, error);
    if (status == WP_OK && !same_text(&there, content)) {
        status = WP_FAIL(error, WP_EXISTS, "Another writer has just stored %s/%s.",
                         wp_s3_location(s3)->url, name);
    }
    wp_buffer_free(&there);
    return status;
}

wp_status wp_s3_abort(wp_s3 *s3, const char *name, const char *upload_id, const wp_watch *watch,
                      wp_error *error) {
    const wp_s3_request request = {.action = upload_id ? "abort the upload of" : "delete",
                                   .method = "DELETE",
                                   .name = name,
                                   .query = {{"uploadId", upload_id}}};
    wp_http_reply reply = {0};
    wp_status status = wp_s3_send(s3, &request, watch, &reply, error);
    wp_buffer_free(&reply.body);
    return status == WP_NOT_FOUND ? WP_OK : status;
}

wp_status wp_s3_delete(wp_s3 *s3, const char *name, const wp_watch *watch, wp_error *error) {
    return wp_s3_abort(s3, name, NULL, watch, error);
}
