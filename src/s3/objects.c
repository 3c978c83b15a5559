#include "s3/objects.h"

#include "base/error.h"
#include "base/table.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static wp_status malformed(wp_error *error) {
    return WP_FAIL(error, WP_STORAGE, "The server sent a malformed listing.");
}

static wp_status copy_text(const wp_xml *parent, const char *name, wp_objects *objects,
                           const char **out, wp_error *error) {
    return wp_arena_keep(&objects->arena, wp_xml_text(parent, name), out, error);
}

static wp_status copy_key(const wp_xml *parent, const char *name, bool encoded, wp_objects *objects,
                          const char **out, wp_error *error) {
    WP_TRY(copy_text(parent, name, objects, out, error));
    return **out && (!encoded || wp_url_decode((char *)*out)) ? WP_OK : malformed(error);
}

static bool read_size(const char *text, uint64_t *size_bytes) {
    char *end = NULL;
    errno = 0;
    long long size = strtoll(text, &end, 10);
    *size_bytes = (uint64_t)size;
    return *text && !*end && !errno && size >= 0;
}

static wp_status add_item(const wp_xml *item, bool uploads, bool encoded, const char *prefix,
                          wp_objects *objects, wp_error *error) {
    wp_object object = {0};
    WP_TRY(copy_key(item, "Key", encoded, objects, &object.name, error));
    if (strncmp(object.name, prefix, strlen(prefix)) != 0) {
        return WP_OK;
    }
    object.name += strlen(prefix);
    WP_TRY(copy_text(item, uploads ? "UploadId" : "ETag", objects, &object.tag, error));
    WP_TRY(copy_text(item, "LastModified", objects, &object.modified, error));
    /* An ETag goes back to the server in a header. */
    if (strpbrk(object.tag, "\r\n") ||
        (uploads ? !*object.tag : !read_size(wp_xml_text(item, "Size"), &object.size_bytes))) {
        return malformed(error);
    }
    WP_TRY(WP_RESERVE(objects->items, objects->capacity, objects->count + 1, error));
    objects->items[objects->count++] = object;
    return WP_OK;
}

wp_status wp_objects_add_page(const wp_xml *page, bool uploads, const char *prefix,
                              wp_objects *objects, wp_page_marks *next, wp_error *error) {
    bool encoded = strcmp(wp_xml_text(page, "EncodingType"), "url") == 0;
    for (const wp_xml *item = wp_xml_child(page, uploads ? "Upload" : "Contents"); item;
         item = wp_xml_next(item)) {
        WP_TRY(add_item(item, uploads, encoded, prefix, objects, error));
    }
    *next = (wp_page_marks){0};
    if (strcmp(wp_xml_text(page, "IsTruncated"), "true") != 0) {
        return WP_OK;
    }
    WP_TRY(copy_text(page, "NextUploadIdMarker", objects, &next->second, error));
    return copy_key(page, uploads ? "NextKeyMarker" : "NextContinuationToken", uploads && encoded,
                    objects, &next->first, error);
}

void wp_objects_free(wp_objects *objects) {
    free(objects->items);
    wp_arena_free(&objects->arena);
    *objects = (wp_objects){0};
}

static wp_s3_request page_request(bool uploads, const char *start, const wp_page_marks *marks) {
    return (wp_s3_request){
        .action = uploads ? "list the unfinished uploads of" : "list",
        .method = "GET",
        .query = {{"prefix", start},
                  {"encoding-type", "url"},
                  uploads ? (wp_field){"uploads", ""} : (wp_field){"list-type", "2"},
                  {uploads ? "key-marker" : "continuation-token", marks->first},
                  {"upload-id-marker", marks->second && *marks->second ? marks->second : NULL}},
        .root = uploads ? "ListMultipartUploadsResult" : "ListBucketResult",
    };
}

const wp_object *wp_objects_find(const wp_object *objects, size_t count, const char *name) {
    return count ? bsearch(&(wp_object){.name = name}, objects, count, sizeof *objects,
                           wp_compare_names)
                 : NULL;
}

static wp_status list(wp_s3 *s3, bool uploads, const char *key_start, wp_progress *progress,
                      wp_objects *objects, wp_error *error) {
    const wp_location *location = wp_s3_location(s3);
    wp_status status = WP_OK;
    wp_s3_reply reply = {0};
    wp_page_marks next = {0};
    do {
        const wp_page_marks this = next;
        wp_s3_request request = page_request(uploads, key_start, &this);
        WP_CHECK(wp_s3_send(s3, &request, progress, &reply, error));
        status = wp_objects_add_page(reply.root, uploads, location->prefix, objects, &next, error);
        if (status == WP_OK && this.first && next.first && strcmp(this.first, next.first) == 0 &&
            strcmp(this.second, next.second) == 0) {
            status = WP_FAIL(error, WP_STORAGE, "The server sends the same page again and again.");
        }
    } while (status == WP_OK && next.first);
    if (status != WP_OK) {
        wp_error_prepend(error, "Could not list %s. ", location->url);
    } else if (objects->count) {
        qsort(objects->items, objects->count, sizeof *objects->items, wp_compare_names);
    }
done:
    wp_s3_reply_free(&reply);
    return status;
}

wp_status wp_s3_list(wp_s3 *s3, const char *start, wp_progress *progress, wp_objects *objects,
                     wp_error *error) {
    wp_path key_start;
    WP_TRY(wp_path_format(&key_start, error, "%s%s", wp_s3_location(s3)->prefix, start));
    return list(s3, false, key_start.text, progress, objects, error);
}

wp_status wp_s3_list_uploads(wp_s3 *s3, wp_progress *progress, wp_objects *uploads,
                             wp_error *error) {
    const char *prefix = wp_s3_location(s3)->prefix;
    WP_TRY(list(s3, true, prefix, progress, uploads, error));
    /* MinIO finds uploads only by their whole key, or with no prefix at all. */
    if (!uploads->count && *prefix && !wp_s3_is_aws(s3)) {
        (void)list(s3, true, "", progress, uploads, NULL);
    }
    return WP_OK;
}

wp_status wp_s3_get(wp_s3 *s3, const char *name, wp_progress *progress, wp_buffer *out,
                    wp_error *error) {
    wp_s3_reply reply = {0};
    const wp_s3_request request = {.action = "download", .method = "GET", .name = name};
    wp_status status = wp_s3_send(s3, &request, progress, &reply, error);
    wp_buffer_free(out);
    *out = reply.http.body;
    wp_arena_free(&reply.arena);
    return status;
}

wp_range_text wp_range_format(uint64_t offset, uint64_t size) {
    wp_range_text range;
    (void)snprintf(range.text, sizeof range.text, "bytes=%" PRIu64 "-%" PRIu64, offset,
                   offset + size - 1);
    return range;
}

wp_status wp_s3_read(wp_s3 *s3, const wp_object *object, uint64_t offset, void *data, size_t size,
                     wp_progress *progress, wp_error *error) {
    const wp_range_text range = wp_range_format(offset, size);
    const wp_s3_request request = {
        .action = "download",
        .method = "GET",
        .name = object->name,
        .headers = {{"range", range.text}, {"if-match", *object->tag ? object->tag : NULL}},
        .target = data,
        .target_bytes = size,
    };
    return size ? wp_s3_send(s3, &request, progress, NULL, error) : WP_OK;
}

wp_status wp_s3_check_absent(wp_s3 *s3, const char *name, wp_progress *progress, wp_error *error) {
    wp_objects there = {0};
    wp_status status = wp_s3_list(s3, name, progress, &there, error);
    if (status == WP_OK && wp_objects_find(there.items, there.count, name)) {
        status = WP_FAIL(error, WP_EXISTS, "Another writer has just stored %s/%s.",
                         wp_s3_location(s3)->url, name);
    }
    wp_objects_free(&there);
    return status;
}

wp_status wp_s3_create(wp_s3 *s3, const wp_s3_request *request, const wp_object *replaced,
                       wp_progress *progress, wp_s3_reply *reply, wp_error *error) {
    if (!wp_s3_lacks_conditions(s3)) {
        wp_s3_request guarded = *request;
        guarded.headers[WP_MAX_FIELDS - 1] =
            replaced ? (wp_field){"if-match", *replaced->tag ? replaced->tag : NULL}
                     : (wp_field){"if-none-match", "*"};
        wp_status status = wp_s3_send(s3, &guarded, progress, reply, error);
        if (reply->http.status != 501) {
            return status;
        }
        wp_s3_forgo_conditions(s3);
    }
    WP_TRY(replaced ? WP_OK : wp_s3_check_absent(s3, request->name, progress, error));
    return wp_s3_send(s3, request, progress, reply, error);
}

wp_status wp_s3_put(wp_s3 *s3, const char *name, const wp_buffer *content, bool only_new,
                    wp_progress *progress, wp_error *error) {
    wp_s3_reply reply = {0};
    const wp_s3_request request = {.action = "upload",
                                   .method = "PUT",
                                   .name = name,
                                   .body = {.data = content->data, .size = content->size}};
    wp_status status = only_new ? wp_s3_create(s3, &request, NULL, progress, &reply, error)
                                : wp_s3_send(s3, &request, progress, &reply, error);
    wp_s3_reply_free(&reply);
    if (status != WP_EXISTS) {
        return status;
    }
    /* It may be this very object, from an attempt whose reply was lost. */
    wp_buffer there = {0};
    status = wp_s3_get(s3, name, progress, &there, error);
    if (status == WP_OK && (there.size != content->size ||
                            memcmp(wp_buffer_string(&there), content->data, there.size) != 0)) {
        status = WP_FAIL(error, WP_EXISTS, "Another writer has just stored %s/%s.",
                         wp_s3_location(s3)->url, name);
    }
    wp_buffer_free(&there);
    return status;
}

wp_status wp_s3_delete(wp_s3 *s3, const char *name, const char *upload_id, wp_progress *progress,
                       wp_error *error) {
    const wp_s3_request request = {.action = upload_id ? "abort the upload of" : "delete",
                                   .method = "DELETE",
                                   .name = name,
                                   .query = {{"uploadId", upload_id}}};
    wp_status status = wp_s3_send(s3, &request, progress, NULL, error);
    return status == WP_NOT_FOUND ? WP_OK : status;
}
