/* Uploads a set of files, in parts, over several connections at once. */
#include "s3/objects.h"

#include "base/error.h"
#include "s3/leftovers.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define USUAL_PART_BYTES (16 * WP_MIB)
#define ABORT_TIMEOUT_NS (3 * WP_SECOND_NS)

/* A file is begun by the first thread to take one of its parts, and ended by the last to finish
 * one. So however many files there are, few are open at a time. */
typedef struct file_upload {
    const wp_upload *given;
    const char *key;           /* below the prefix */
    const wp_object *replaced; /* NULL, or a leftover that could not be deleted */
    uint64_t part_bytes;
    size_t first_part;
    size_t part_count;
    atomic_size_t parts_left;
    atomic_bool copy_refused;

    pthread_mutex_t lock; /* held while it is begun */
    bool begun;
    wp_file file;
    wp_buffer upload_id; /* empty unless a multipart upload is open */
    wp_buffer etag;      /* of the finished object; empty if unknown */
    bool in_doubt; /* the server had an object already, which may be from an earlier attempt */
} file_upload;

typedef struct part {
    file_upload *owner;
    wp_buffer etag;
} part;

typedef struct uploading {
    wp_s3 *s3;
    const wp_upload_set *set;
    wp_progress *progress;
    wp_arena arena;
    file_upload *files;
    size_t file_count;
    part *parts;
    size_t part_count;
    size_t part_capacity;
    atomic_uint_fast64_t sent_bytes;
    wp_objects earlier; /* the target folder, before and after */
    wp_objects arrived;
} uploading;

uint64_t wp_upload_part_bytes(uint64_t size_bytes) {
    if (size_bytes > WP_S3_MAX_PARTS * WP_S3_MAX_PART_BYTES) {
        return 0;
    }
    uint64_t least = wp_round_up(size_bytes, WP_S3_MAX_PARTS) / WP_S3_MAX_PARTS;
    return wp_max(USUAL_PART_BYTES, wp_round_up(least, WP_MIB));
}

/* Sends a request, and takes one value from its reply: `field` of the XML, or else the ETag. */
static wp_status ask(const uploading *job, const wp_s3_request *request, const char *field,
                     wp_buffer *value, wp_error *error) {
    wp_s3_reply reply = {0};
    wp_status status = wp_s3_send(job->s3, request, job->progress, &reply, error);
    if (status == WP_OK) {
        wp_buffer_text(value, request->root ? wp_xml_text(reply.root, field) : reply.http.etag);
        status = wp_buffer_check(value, error);
    }
    if (status == WP_OK && !value->size) {
        status = WP_FAIL(error, WP_STORAGE, "Could not upload %s/%s. The server sent no %s.",
                         wp_s3_location(job->s3)->url, request->name, field);
    }
    wp_s3_reply_free(&reply);
    return status;
}

/* Sends the request that makes the object. If an attempt succeeded and its reply was lost, the next
 * finds the object there or the upload gone. check_arrival tells that from another writer. */
static wp_status create(const uploading *job, file_upload *upload, const wp_s3_request *request,
                        wp_error *error) {
    wp_s3_reply reply = {0};
    WP_TRY(upload->replaced
               ? wp_leftovers_check_uncommitted(job->s3, job->set, job->progress, error)
               : WP_OK);
    wp_status status =
        wp_s3_create(job->s3, request, upload->replaced, job->progress, &reply, error);
    upload->in_doubt = status == WP_EXISTS || status == WP_NOT_FOUND;
    if (status == WP_OK) {
        wp_buffer_text(&upload->etag,
                       request->root ? wp_xml_text(reply.root, "ETag") : reply.http.etag);
        status = wp_buffer_check(&upload->etag, error);
    }
    wp_s3_reply_free(&reply);
    return status;
}

static wp_status begin_file(const uploading *job, file_upload *upload, wp_error *error) {
    const wp_s3_request request = {.action = "upload",
                                   .method = "POST",
                                   .name = upload->key,
                                   .query = {{"uploads", ""}},
                                   .root = "InitiateMultipartUploadResult"};
    wp_path path;
    wp_file_close(&upload->file);
    WP_TRY(wp_path_join(&path, job->set->from, upload->given->name, error));
    WP_TRY(wp_file_open(&upload->file, path.text, error));
    /* Stores differ in whether and how a whole copy takes a condition, but agree on parts. */
    bool copies_part = upload->given->equal && !wp_s3_lacks_conditions(job->s3);
    wp_status status = upload->part_count > 1 || copies_part
                           ? ask(job, &request, "UploadId", &upload->upload_id, error)
                           : WP_OK;
    upload->copy_refused = status == WP_STORAGE && upload->part_count == 1;
    upload->begun = status == WP_OK || upload->copy_refused;
    return upload->begun ? WP_OK : status;
}

/* Sends a part, or a whole file if no multipart upload is open. */
static wp_status deliver(const uploading *job, part *piece, const wp_s3_request *request,
                         wp_error *error) {
    return piece->owner->upload_id.size ? ask(job, request, "ETag", &piece->etag, error)
                                        : create(job, piece->owner, request, error);
}

static wp_status copy_part(const uploading *job, part *piece, wp_s3_request request,
                           wp_error *error) {
    const wp_location *location = wp_s3_location(job->s3);
    const wp_object *equal = piece->owner->given->equal;
    bool multipart = piece->owner->part_count > 1;
    const wp_range_text range = wp_range_format(request.body.offset, request.body.size);
    wp_buffer from = {0};
    wp_buffer_printf(&from, "/%s/", location->bucket);
    wp_url_encode(&from, location->prefix, true);
    wp_url_encode(&from, equal->name, true);
    request.headers[0] = (wp_field){"x-amz-copy-source", from.data};
    request.headers[1] = (wp_field){"x-amz-copy-source-if-match", *equal->tag ? equal->tag : NULL};
    request.headers[2] = (wp_field){"x-amz-copy-source-range", multipart ? range.text : NULL};
    request.body = (wp_span){0};
    request.root = piece->owner->upload_id.size ? "CopyPartResult" : "CopyObjectResult";
    wp_status status = wp_buffer_check(&from, error);
    status = status == WP_OK ? deliver(job, piece, &request, error) : status;
    wp_buffer_free(&from);
    return status;
}

static wp_status send_part(uploading *job, part *piece, size_t index, wp_error *error) {
    file_upload *upload = piece->owner;
    uint64_t offset = index * upload->part_bytes;
    uint64_t size = wp_min(upload->part_bytes, upload->given->size_bytes - offset);
    char number[24];
    (void)snprintf(number, sizeof number, "%zu", index + 1);
    const wp_s3_request request = {
        .action = "upload",
        .method = "PUT",
        .name = upload->key,
        .query = {{"partNumber", upload->upload_id.size ? number : NULL},
                  {"uploadId", upload->upload_id.size ? upload->upload_id.data : NULL}},
        .body = {.file = &upload->file, offset, size}};
    wp_status status = upload->given->equal && !upload->copy_refused
                           ? copy_part(job, piece, request, error)
                           : WP_UNSUPPORTED;
    /* The equal one may be gone or archived, or the server unable to copy. The bytes are here. */
    if (status != WP_OK && status != WP_CANCELLED) {
        upload->copy_refused = true;
        job->sent_bytes += size;
        status = deliver(job, piece, &request, error);
    }
    status = upload->in_doubt ? WP_OK : status;
    job->progress->done_bytes += status == WP_OK ? size : 0;
    return status;
}

static wp_status end_file(const uploading *job, file_upload *upload, wp_error *error) {
    wp_file_close(&upload->file);
    if (!upload->upload_id.size) {
        return WP_OK;
    }
    wp_buffer body = {0};
    wp_buffer_text(&body,
                   "<CompleteMultipartUpload xmlns=\"http://s3.amazonaws.com/doc/2006-03-01/\">");
    for (size_t i = 0; i < upload->part_count; i++) {
        wp_buffer_printf(&body, "<Part><PartNumber>%zu</PartNumber><ETag>", i + 1);
        wp_xml_escape(&body, wp_buffer_string(&job->parts[upload->first_part + i].etag));
        wp_buffer_text(&body, "</ETag></Part>");
    }
    wp_buffer_text(&body, "</CompleteMultipartUpload>");
    const wp_s3_request request = {.action = "finish the upload of",
                                   .method = "POST",
                                   .name = upload->key,
                                   .query = {{"uploadId", upload->upload_id.data}},
                                   .headers = {{"content-type", "application/xml"}},
                                   .body = {.data = body.data, .size = body.size},
                                   .root = "CompleteMultipartUploadResult"};
    wp_status status = wp_buffer_check(&body, error);
    status = status == WP_OK ? create(job, upload, &request, error) : status;
    if (status == WP_OK) {
        wp_buffer_truncate(&upload->upload_id, 0);
    }
    wp_buffer_free(&body);
    return upload->in_doubt ? WP_OK : status;
}

static wp_status upload_part(void *context, size_t index, void *scratch, wp_error *error) {
    (void)scratch;
    uploading *job = context;
    file_upload *upload = job->parts[index].owner;
    pthread_mutex_lock(&upload->lock);
    wp_status status = upload->begun ? WP_OK : begin_file(job, upload, error);
    pthread_mutex_unlock(&upload->lock);
    WP_TRY(status);
    WP_TRY(send_part(job, &job->parts[index], index - upload->first_part, error));
    return --upload->parts_left ? WP_OK : end_file(job, upload, error);
}

static wp_status add_file(uploading *job, const wp_upload *file, const wp_leftover *leftover,
                          wp_error *error) {
    uint64_t part_bytes = wp_upload_part_bytes(file->size_bytes);
    wp_path key;
    if (!part_bytes) {
        return WP_FAIL(error, WP_UNSUPPORTED, "%s/%s is larger than an S3 object can be.",
                       job->set->from, file->name);
    }
    size_t count =
        leftover->is_equal ? 0 : wp_max(1, wp_round_up(file->size_bytes, part_bytes) / part_bytes);
    WP_TRY(wp_path_join(&key, job->set->to, file->name, error));
    WP_TRY(WP_RESERVE(job->parts, job->part_capacity, job->part_count + count, error));
    file_upload *upload = &job->files[job->file_count++];
    *upload = (file_upload){file,
                            wp_arena_text(&job->arena, key.text),
                            leftover->object,
                            part_bytes,
                            job->part_count,
                            count,
                            count,
                            .lock = PTHREAD_MUTEX_INITIALIZER};
    while (count-- > 0) {
        job->parts[job->part_count++] = (part){.owner = upload};
    }
    if (leftover->is_equal) {
        wp_buffer_text(&upload->etag, leftover->object->tag);
        job->progress->done_bytes += file->size_bytes;
    }
    return upload->key && !upload->etag.failed ? WP_OK : WP_OUT_OF_MEMORY(error);
}

/* Some servers quote an ETag in one reply and not in another. An unknown one may be any. */
static bool may_be_same_tag(const char *a, const char *b) {
    a += *a == '"';
    b += *b == '"';
    size_t size = strcspn(a, "\"");
    return !*a || !*b || (size == strcspn(b, "\"") && memcmp(a, b, size) == 0);
}

static wp_status check_file(void *context, size_t index, void *scratch, wp_error *error) {
    (void)scratch;
    const uploading *job = context;
    const file_upload *upload = &job->files[index];
    const wp_object *object = wp_objects_find(job->arrived.items, job->arrived.count, upload->key);
    if (!object) {
        return WP_FAIL(error, WP_STORAGE,
                       "%s was not uploaded: its %s vanished from %s meanwhile. Another process "
                       "may be uploading there.",
                       job->set->from, upload->given->name, wp_s3_location(job->s3)->url);
    }
    return !upload->in_doubt && may_be_same_tag(object->tag, wp_buffer_string(&upload->etag))
               ? WP_OK
               : wp_leftover_check(job->s3, job->set, upload->given->name, object, job->progress,
                                   error);
}

/* Another writer may have taken this one's files for a killed one's. */
static wp_status check_arrival(uploading *job, wp_error *error) {
    wp_path start;
    WP_TRY(wp_path_format(&start, error, "%s/", job->set->to));
    WP_TRY(wp_s3_list(job->s3, start.text, job->progress, &job->arrived, error));
    return wp_parallel_waiting(
        &(wp_work){check_file, job, job->file_count, wp_s3_connections(job->s3), 0, job->progress},
        error);
}

static bool is_before(void *deadline_ns, uint64_t done_bytes, uint64_t total_bytes) {
    (void)done_bytes;
    (void)total_bytes;
    return wp_clock_steady_ns() < *(const int64_t *)deadline_ns;
}

static void end_uploading(uploading *job) {
    /* The caller's own progress may have asked to stop already. */
    int64_t deadline_ns = wp_clock_steady_ns() + ABORT_TIMEOUT_NS;
    wp_progress brief = {.io = &(wp_io){.context = &deadline_ns, .progress = is_before}};
    for (size_t i = 0; i < job->file_count; i++) {
        file_upload *upload = &job->files[i];
        if (upload->upload_id.size) {
            (void)wp_s3_delete(job->s3, upload->key, upload->upload_id.data, &brief, NULL);
        }
        wp_buffer_free(&upload->upload_id);
        wp_buffer_free(&upload->etag);
        wp_file_close(&upload->file);
    }
    for (size_t i = 0; i < job->part_count; i++) {
        wp_buffer_free(&job->parts[i].etag);
    }
    free(job->parts);
    wp_objects_free(&job->earlier);
    wp_objects_free(&job->arrived);
    wp_arena_free(&job->arena);
}

wp_status wp_s3_upload(wp_s3 *s3, const wp_upload_set *set, wp_progress *progress,
                       uint64_t *sent_bytes, wp_error *error) {
    wp_status status = WP_OK;
    uploading job = {s3, set, .progress = progress};
    job.files = wp_arena_allocate(&job.arena, set->count + 1, sizeof *job.files);
    wp_leftover *leftovers = wp_arena_allocate(&job.arena, set->count + 1, sizeof *leftovers);
    WP_CHECK(job.files && leftovers ? WP_OK : WP_OUT_OF_MEMORY(error));
    WP_CHECK(wp_leftovers_clear(s3, set, progress, &job.earlier, leftovers, error));
    for (size_t i = 0; i < set->count; i++) {
        WP_CHECK(add_file(&job, &set->files[i], &leftovers[i], error));
    }
    WP_CHECK(wp_parallel_waiting(
        &(wp_work){upload_part, &job, job.part_count, wp_s3_connections(s3), 0, progress}, error));
    status = check_arrival(&job, error);
done:
    *sent_bytes = job.sent_bytes;
    end_uploading(&job);
    return status;
}
