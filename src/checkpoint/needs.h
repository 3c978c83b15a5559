/* The chunks that a read needs, and what becomes of their bytes, wherever those come from. */
#ifndef WP_CHECKPOINT_NEEDS_H
#define WP_CHECKPOINT_NEEDS_H

#include "checkpoint/read_request.h"
#include "format/manifest.h"
#include "os/parallel.h"

/* One chunk, and one target that needs it. */
typedef struct wp_need {
    size_t file;
    uint64_t at; /* in the file */
    const wp_piece *piece;
    const wp_read_request *request; /* NULL to check it only */
    char *copy;                     /* NULL, or where to keep the whole chunk */
} wp_need;

/* Starts with its first three fields set. `items` is the owner's to free. */
typedef struct wp_needs {
    const char *label; /* for messages about damage */
    const wp_data_file *files;
    uint64_t chunk_bytes;
    wp_need *items;
    size_t count;
    size_t capacity;
} wp_needs;

wp_status wp_needs_add(wp_needs *needs, wp_need need, wp_error *error);
/* The token of each entry's tensor is its wp_stored. */
wp_status wp_needs_add_requests(wp_needs *needs, const wp_read_request *requests, size_t count,
                                wp_error *error);
/* All the chunks of a file, to be checked only. */
wp_status wp_needs_add_file(wp_needs *needs, size_t file, wp_error *error);
/* By file, and then by place. */
void wp_needs_sort(wp_needs *needs);

static inline uint64_t wp_need_end(const wp_needs *needs, const wp_need *need) {
    return wp_min(need->at + needs->chunk_bytes, need->piece->offset + need->piece->size_bytes);
}

/* Copies a chunk that was checked to where it is needed. */
void wp_need_fill(const wp_needs *needs, const wp_need *need, const char *chunk);

/* Sorted needs that one read of a file serves. */
typedef struct wp_need_span {
    size_t first;
    size_t count;
} wp_need_span;

/* Checks each chunk before any of it is copied out, and adds it to `progress`. `bytes` begin with
 * the span's first chunk. */
wp_status wp_needs_deliver(const wp_needs *needs, wp_need_span span, const char *bytes,
                           wp_progress *progress, wp_error *error);

/* WP_CORRUPT unless `header` is that of the file. */
wp_status wp_header_check(const char *label, const wp_data_file *file, const void *header,
                          wp_error *error);

#endif
