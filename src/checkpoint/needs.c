#include "checkpoint/needs.h"

#include "base/error.h"
#include "format/stored.h"
#include "format/tree.h"

#include <inttypes.h>
#include <stdlib.h>

wp_status wp_needs_add(wp_needs *needs, wp_need need, wp_error *error) {
    WP_TRY(WP_RESERVE(needs->items, needs->capacity, needs->count + 1, error));
    needs->items[needs->count++] = need;
    return WP_OK;
}

static wp_status add_piece(wp_needs *needs, size_t file, const wp_piece *piece,
                           const wp_read_request *request, wp_error *error) {
    uint64_t begin = 0;
    uint64_t end = piece->size_bytes;
    if (request && !wp_read_request_range(request, &piece->tensor, &begin, &end)) {
        return WP_OK;
    }
    uint64_t step = needs->chunk_bytes;
    for (uint64_t at = wp_round_down(begin, step); at < end; at += step) {
        WP_TRY(
            wp_needs_add(needs, (wp_need){file, piece->offset + at, piece, request, NULL}, error));
    }
    return WP_OK;
}

wp_status wp_needs_add_requests(wp_needs *needs, const wp_read_request *requests, size_t count,
                                wp_error *error) {
    for (size_t i = 0; i < count; i++) {
        const wp_stored *stored = requests[i].entry->node->tensor->data;
        for (const wp_shard *shard = stored->shards; shard; shard = shard->next) {
            WP_TRY(add_piece(needs, shard->file, shard->piece, &requests[i], error));
        }
    }
    return WP_OK;
}

wp_status wp_needs_add_file(wp_needs *needs, size_t file, wp_error *error) {
    const wp_data_file *data = &needs->files[file];
    for (size_t i = 0; i < data->piece_count; i++) {
        WP_TRY(add_piece(needs, file, &data->pieces[i], NULL, error));
    }
    return WP_OK;
}

static int compare_needs(const void *left, const void *right) {
    const wp_need *a = left;
    const wp_need *b = right;
    return a->file != b->file ? WP_ORDER(a->file, b->file) : WP_ORDER(a->at, b->at);
}

void wp_needs_sort(wp_needs *needs) {
    if (needs->count) {
        qsort(needs->items, needs->count, sizeof *needs->items, compare_needs);
    }
}

void wp_need_fill(const wp_needs *needs, const wp_need *need, const char *chunk) {
    uint64_t size = wp_need_end(needs, need) - need->at;
    if (need->request) {
        wp_read_request_fill(need->request, &need->piece->tensor, need->at - need->piece->offset,
                             chunk, size);
    }
    if (need->copy) {
        memcpy(need->copy, chunk, size);
    }
}

wp_status wp_needs_deliver(const wp_needs *needs, wp_need_span span, const char *bytes,
                           wp_progress *progress, wp_error *error) {
    const wp_need *first = needs->items + span.first;
    for (const wp_need *need = first; need < first + span.count; need++) {
        const wp_piece *piece = need->piece;
        const char *chunk = bytes + (need->at - first->at);
        uint64_t end = wp_need_end(needs, need);
        bool checked = need > first && need[-1].at == need->at;
        if (!checked &&
            !wp_hash_equal(wp_hash_bytes(chunk, end - need->at),
                           piece->hashes[(need->at - piece->offset) / needs->chunk_bytes])) {
            return WP_FAIL(error, WP_CORRUPT,
                           "%s: %s is damaged (%s, bytes %" PRIu64 "-%" PRIu64 ").", needs->label,
                           piece->name, needs->files[need->file].name, need->at, end - 1);
        }
        wp_need_fill(needs, need, chunk);
        progress->done_bytes += need->copy ? 0 : end - need->at;
    }
    return WP_OK;
}

wp_status wp_header_check(const char *label, const wp_data_file *file, const void *header,
                          wp_error *error) {
    return wp_hash_equal(wp_hash_bytes(header, file->header_bytes), file->header_hash)
               ? WP_OK
               : WP_FAIL(error, WP_CORRUPT, "%s: the header of %s is damaged.", label, file->name);
}
