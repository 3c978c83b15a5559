#include "s3/transfer.h"

#include "base/error.h"
#include "s3/crew.h"

#include <inttypes.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define USUAL_PART_BYTES (16 * WP_MIB)
#define ABORT_PATIENCE_NS (3 * WP_SECOND_NS)

/* A file is begun by the first thread to take one of its parts, and ended by the last to finish
 * one. So however many files there are, few are open at a time. */
typedef struct cargo {
    const wp_shipment *shipment;
    uint64_t part_bytes;
    struct part *parts;
    size_t part_count;
    atomic_size_t parts_left;
    atomic_bool copy_refused;

    pthread_mutex_t lock; /* held while it is begun */
    bool begun;
    wp_file file;
    wp_buffer upload_id; /* empty unless a multipart upload is open */
} cargo;

typedef struct part {
    cargo *owner;
    wp_buffer etag;
} part;

typedef struct convoy {
    wp_s3 *s3;
    bool uploading;
    cargo *files;
    size_t file_count;
    part *parts;
    size_t part_count;
    atomic_uint_fast64_t sent_bytes;
} convoy;

typedef struct range_text {
    char text[64];
} range_text;

uint64_t wp_transfer_part_bytes(uint64_t size_bytes) {
    if (size_bytes > WP_S3_MAX_PARTS * WP_S3_MAX_PART_BYTES) {
        return 0;
    }
    uint64_t least = wp_round_up(size_bytes, WP_S3_MAX_PARTS) / WP_S3_MAX_PARTS;
    return wp_max(USUAL_PART_BYTES, wp_round_up(least, WP_MIB));
}

static size_t index_of(const part *piece) {
    return (size_t)(piece - piece->owner->parts);
}

static wp_span span_of(const part *piece) {
    const cargo *load = piece->owner;
    uint64_t offset = index_of(piece) * load->part_bytes;
    return (wp_span){.file = &load->file,
                     .offset = offset,
                     .size = wp_min(load->part_bytes, load->shipment->size_bytes - offset)};
}

static range_text range_of(wp_span span) {
    range_text range;
    (void)snprintf(range.text, sizeof range.text, "bytes=%" PRIu64 "-%" PRIu64, span.offset,
                   span.offset + span.size - 1);
    return range;
}

static const char *etag_of(const wp_object *object) {
    return *object->tag ? object->tag : NULL;
}

/* Sends a request, and takes one value from its reply: `field` of the XML, or else the ETag. */
static wp_status ask(wp_s3 *s3, const wp_s3_request *request, const char *field, wp_buffer *value,
                     const wp_watch *watch, wp_error *error) {
    wp_s3_reply reply = {0};
    wp_status status = wp_s3_send(s3, request, watch, &reply, error);
    if (status == WP_OK) {
        wp_buffer_text(value, request->root ? wp_xml_text(reply.root, field) : reply.http.etag);
        status = wp_buffer_check(value, error);
        if (status == WP_OK && !value->size) {
            status = WP_FAIL(error, WP_STORAGE, "Could not upload %s/%s. The server sent no %s.",
                             wp_s3_location(s3)->url, request->name, field);
        }
    }
    wp_s3_reply_free(&reply);
    return status;
}

static wp_status begin_upload(wp_s3 *s3, cargo *load, const wp_watch *watch, wp_error *error) {
    WP_TRY(wp_file_open(&load->file, load->shipment->path, error));
    if (load->part_count == 1) {
        return WP_OK;
    }
    const wp_s3_request request = {.action = "upload",
                                   .method = "POST",
                                   .name = load->shipment->name,
                                   .query = {{"uploads", ""}},
                                   .root = "InitiateMultipartUploadResult"};
    return ask(s3, &request, "UploadId", &load->upload_id, watch, error);
}

static wp_status copy_part(wp_s3 *s3, part *piece, wp_s3_request request, const wp_watch *watch,
                           wp_error *error) {
    const wp_location *location = wp_s3_location(s3);
    const wp_object *source = piece->owner->shipment->source;
    bool multipart = piece->owner->part_count > 1;
    range_text range = range_of(span_of(piece));
    wp_buffer from = {0};
    wp_buffer_printf(&from, "/%s/", location->bucket);
    wp_url_encode(&from, location->prefix, true);
    wp_url_encode(&from, source->name, true);
    request.headers[0] = (wp_field){"x-amz-copy-source", from.data};
    request.headers[1] = (wp_field){"x-amz-copy-source-if-match", etag_of(source)};
    request.headers[2] = (wp_field){"x-amz-copy-source-range", multipart ? range.text : NULL};
    request.root = multipart ? "CopyPartResult" : "CopyObjectResult";
    wp_status status = wp_buffer_check(&from, error);
    if (status == WP_OK) {
        status = ask(s3, &request, "ETag", &piece->etag, watch, error);
    }
    wp_buffer_free(&from);
    return status;
}

static wp_status upload_part(convoy *all, part *piece, const wp_watch *watch, wp_error *error) {
    wp_s3 *s3 = all->s3;
    cargo *load = piece->owner;
    char number[24];
    (void)snprintf(number, sizeof number, "%zu", index_of(piece) + 1);
    wp_s3_request request = {.action = "upload", .method = "PUT", .name = load->shipment->name};
    if (load->part_count > 1) {
        request.query[0] = (wp_field){"partNumber", number};
        request.query[1] = (wp_field){"uploadId", load->upload_id.data};
    }
    /* The source may be gone or archived, or the server unable to copy. The bytes are here. */
    if (load->shipment->source && !load->copy_refused) {
        wp_status status = copy_part(s3, piece, request, watch, error);
        if (status == WP_OK || status == WP_CANCELLED) {
            return status;
        }
        load->copy_refused = true;
    }
    request.body = span_of(piece);
    all->sent_bytes += request.body.size;
    return ask(s3, &request, "ETag", &piece->etag, watch, error);
}

static bool has_arrived(wp_s3 *s3, const wp_shipment *shipment, const wp_watch *watch) {
    wp_objects found = {0};
    bool arrived = wp_s3_list(s3, shipment->name, watch, &found, NULL) == WP_OK && found.count &&
                   strcmp(found.items[0].name, shipment->name) == 0 &&
                   found.items[0].size_bytes == shipment->size_bytes;
    wp_objects_free(&found);
    return arrived;
}

static wp_status end_upload(wp_s3 *s3, cargo *load, const wp_watch *watch, wp_error *error) {
    wp_file_close(&load->file);
    if (load->part_count == 1) {
        return WP_OK;
    }
    wp_buffer body = {0};
    wp_buffer_text(&body,
                   "<CompleteMultipartUpload xmlns=\"http://s3.amazonaws.com/doc/2006-03-01/\">");
    for (size_t i = 0; i < load->part_count; i++) {
        wp_buffer_printf(&body, "<Part><PartNumber>%zu</PartNumber><ETag>", i + 1);
        wp_xml_escape(&body, wp_buffer_string(&load->parts[i].etag));
        wp_buffer_text(&body, "</ETag></Part>");
    }
    wp_buffer_text(&body, "</CompleteMultipartUpload>");
    const wp_s3_request request = {.action = "finish the upload of",
                                   .method = "POST",
                                   .name = load->shipment->name,
                                   .query = {{"uploadId", load->upload_id.data}},
                                   .headers = {{"content-type", "application/xml"}},
                                   .body = {.data = body.data, .size = body.size},
                                   .root = "CompleteMultipartUploadResult"};
    wp_status status = wp_buffer_check(&body, error);
    if (status == WP_OK) {
        status = wp_s3_send(s3, &request, watch, NULL, error);
    }
    /* If an attempt succeeded and its reply was lost, the next finds no such upload. */
    if (status == WP_OK || (status == WP_NOT_FOUND && has_arrived(s3, load->shipment, watch))) {
        wp_buffer_truncate(&load->upload_id, 0);
        status = WP_OK;
    }
    wp_buffer_free(&body);
    return status;
}

static wp_status begin_download(cargo *load, wp_error *error) {
    WP_TRY(wp_file_create(&load->file, load->shipment->path, error));
    return load->shipment->size_bytes
               ? wp_file_reserve(&load->file, load->shipment->size_bytes, error)
               : WP_OK;
}

static wp_status download_part(wp_s3 *s3, const part *piece, const wp_watch *watch,
                               wp_error *error) {
    const wp_shipment *shipment = piece->owner->shipment;
    wp_span span = span_of(piece);
    range_text range = range_of(span);
    const wp_s3_request request = {
        .action = "download",
        .method = "GET",
        .name = shipment->name,
        .headers = {{"range", span.size ? range.text : NULL},
                    {"if-match", etag_of(shipment->source)}},
        .target = span,
    };
    return wp_s3_send(s3, &request, watch, NULL, error);
}

static wp_status move_part(void *context, size_t index, const wp_watch *watch,
                           uint64_t *moved_bytes, wp_error *error) {
    convoy *all = context;
    part *piece = &all->parts[index];
    cargo *load = piece->owner;
    wp_status status = WP_OK;
    pthread_mutex_lock(&load->lock);
    if (!load->begun) {
        wp_file_close(&load->file);
        status = all->uploading ? begin_upload(all->s3, load, watch, error)
                                : begin_download(load, error);
        load->begun = status == WP_OK;
    }
    pthread_mutex_unlock(&load->lock);
    WP_TRY(status);
    WP_TRY(all->uploading ? upload_part(all, piece, watch, error)
                          : download_part(all->s3, piece, watch, error));
    *moved_bytes = span_of(piece).size;
    if (--load->parts_left) {
        return WP_OK;
    }
    return all->uploading ? end_upload(all->s3, load, watch, error)
                          : wp_file_finish(&load->file, error);
}

static wp_status plan(convoy *all, const wp_shipment *files, size_t count, wp_arena *arena,
                      wp_error *error) {
    all->files = wp_arena_allocate(arena, count, sizeof *all->files);
    if (!all->files) {
        return WP_OUT_OF_MEMORY(error);
    }
    size_t total = 0;
    for (size_t i = 0; i < count; i++) {
        cargo *load = &all->files[i];
        load->shipment = &files[i];
        load->part_bytes = wp_transfer_part_bytes(files[i].size_bytes);
        if (!load->part_bytes) {
            return WP_FAIL(error, WP_UNSUPPORTED, "%s is larger than an S3 object can be.",
                           files[i].path);
        }
        load->part_count =
            wp_max(1, wp_round_up(files[i].size_bytes, load->part_bytes) / load->part_bytes);
        load->parts_left = load->part_count;
        total += load->part_count;
    }
    all->parts = wp_arena_allocate(arena, total, sizeof *all->parts);
    if (!all->parts) {
        return WP_OUT_OF_MEMORY(error);
    }
    for (; all->file_count < count; all->file_count++) {
        cargo *load = &all->files[all->file_count];
        pthread_mutex_init(&load->lock, NULL);
        load->parts = &all->parts[all->part_count];
        for (size_t i = 0; i < load->part_count; i++) {
            all->parts[all->part_count++].owner = load;
        }
    }
    return WP_OK;
}

static void disband(convoy *all) {
    /* The caller's watch may have asked to stop already. */
    const wp_watch brief = {.deadline_ns = wp_clock_steady_ns() + ABORT_PATIENCE_NS};
    for (size_t i = 0; i < all->file_count; i++) {
        cargo *load = &all->files[i];
        if (load->upload_id.size) {
            (void)wp_s3_abort(all->s3, load->shipment->name, load->upload_id.data, &brief, NULL);
        }
        wp_buffer_free(&load->upload_id);
        wp_file_close(&load->file);
        pthread_mutex_destroy(&load->lock);
    }
    for (size_t i = 0; i < all->part_count; i++) {
        wp_buffer_free(&all->parts[i].etag);
    }
}

static wp_status transfer(convoy *all, const wp_shipment *files, size_t count, wp_watch *watch,
                          wp_error *error) {
    wp_arena arena = {0};
    wp_status status = count ? plan(all, files, count, &arena, error) : WP_OK;
    if (status == WP_OK) {
        status =
            wp_crew_run(wp_s3_connections(all->s3), all->part_count, move_part, all, watch, error);
    }
    disband(all);
    wp_arena_free(&arena);
    return status;
}

wp_status wp_transfer_upload(wp_s3 *s3, const wp_shipment *files, size_t count, wp_watch *watch,
                             uint64_t *sent_bytes, wp_error *error) {
    convoy all = {.s3 = s3, .uploading = true};
    wp_status status = transfer(&all, files, count, watch, error);
    *sent_bytes = all.sent_bytes;
    return status;
}

wp_status wp_transfer_download(wp_s3 *s3, const wp_shipment *files, size_t count, wp_watch *watch,
                               wp_error *error) {
    return transfer(&(convoy){.s3 = s3}, files, count, watch, error);
}
