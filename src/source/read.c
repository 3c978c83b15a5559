/* Turning callers' reads into read requests, for any kind of reader. */
#include "base/error.h"
#include "checkpoint/windows.h"
#include "source/reader.h"

#include <stdlib.h>

/* Host memory on the way to WP_INDIRECT targets. */
#define WINDOW_BYTES (32 * WP_MIB)

typedef struct reading {
    wp_reader *reader;
    wp_progress *progress;
    wp_arena arena;
    wp_read_request *requests;
    size_t request_count;
    size_t request_capacity;
    wp_transfer *transfers;
    size_t transfer_count;
    size_t transfer_capacity;
    wp_windows windows;
    uint64_t window_used;
} reading;

static void reading_free(reading *job) {
    wp_arena_free(&job->arena);
    free(job->requests);
    free(job->transfers);
    wp_windows_free(&job->windows);
}

static wp_status flush(reading *job, wp_error *error) {
    wp_source *source = job->reader->source;
    WP_TRY(source->read(source, job->requests, job->request_count, job->progress, error));
    if (job->transfer_count) {
        WP_TRY(wp_windows_start(&job->windows, job->transfers, job->transfer_count, error));
        wp_windows_swap(&job->windows);
    }
    job->request_count = job->transfer_count = 0;
    job->window_used = 0;
    wp_arena_free(&job->arena);
    return WP_OK;
}

static bool is_one_piece(const wp_reader *reader, const wp_entry *entry) {
    return !wp_source_describe(reader->source, entry->node->tensor).in_pieces;
}

/* A packed box that is one run of bytes in the tensor is read as such. */
static wp_status add_request(reading *job, wp_read_request request, wp_error *error) {
    uint64_t begin = 0;
    uint64_t end = 0;
    if (request.shape && !request.strides && is_one_piece(job->reader, request.entry) &&
        wp_read_request_range(&request, request.entry->node->tensor, &begin, &end) &&
        end - begin == request.size_bytes) {
        request.shape = NULL;
        request.offset = begin;
    }
    WP_TRY(WP_RESERVE(job->requests, job->request_capacity, job->request_count + 1, error));
    job->requests[job->request_count++] = request;
    return WP_OK;
}

static const int64_t *keep_dims(reading *job, int ndim, const int64_t *dims) {
    return wp_arena_copy(&job->arena, dims, (size_t)ndim * sizeof *dims);
}

static wp_status add_box(reading *job, const wp_entry *entry, const wp_box *box, char *target,
                         wp_error *error) {
    wp_read_request request = {entry, target,
                               .size_bytes = wp_box_elements(box) * wp_dtype_bytes(entry->dtype)};
    if (entry->dtype == WP_OPAQUE) {
        request.offset = (uint64_t)box->start[0];
    } else if (!(request.start = keep_dims(job, box->ndim, box->start)) ||
               !(request.shape = keep_dims(job, box->ndim, box->shape))) {
        return WP_OUT_OF_MEMORY(error);
    }
    return add_request(job, request, error);
}

static const int64_t *start_of(const wp_read *read) {
    return read->start || read->target.placement != WP_SHARDED ? read->start : read->target.start;
}

static wp_status add_indirect(reading *job, const wp_read *read, wp_error *error) {
    const wp_entry *entry = &job->reader->entries[read->entry];
    const int64_t *start = start_of(read);
    size_t item_bytes = wp_dtype_bytes(entry->dtype);
    wp_tensor local = read->target;
    wp_box whole;
    local.placement = WP_AUTO;
    wp_box_of(&local, &whole);
    WP_TRY(wp_windows_open(&job->windows, job->progress->io, WINDOW_BYTES, error));
    for (uint64_t done = 0, count = wp_box_elements(&whole); done < count;) {
        wp_box part;
        if (job->window_used == WINDOW_BYTES) {
            WP_TRY(flush(job, error));
        }
        uint64_t room = (WINDOW_BYTES - job->window_used) / item_bytes;
        uint64_t taken = wp_box_part(&whole, done, wp_min(count - done, room), &part);
        wp_transfer item = {local.data,
                            part.ndim,
                            keep_dims(job, part.ndim, part.start),
                            keep_dims(job, part.ndim, part.shape),
                            job->windows.current + job->window_used,
                            taken * item_bytes};
        WP_TRY(item.start && item.shape ? WP_OK : WP_OUT_OF_MEMORY(error));
        WP_TRY(WP_RESERVE(job->transfers, job->transfer_capacity, job->transfer_count + 1, error));
        job->transfers[job->transfer_count++] = item;
        for (int d = 0; start && entry->dtype != WP_OPAQUE && d < part.ndim; d++) {
            part.start[d] += start[d];
        }
        WP_TRY(add_box(job, entry, &part, item.host, error));
        job->window_used += wp_round_up(item.size_bytes, 64);
        done += taken;
    }
    return WP_OK;
}

static wp_status add_direct(reading *job, const wp_read *read, wp_error *error) {
    const wp_tensor *target = &read->target;
    wp_read_request request = {&job->reader->entries[read->entry], target->data,
                               .size_bytes = wp_tensor_bytes(target)};
    if (request.size_bytes == 0) {
        return WP_OK;
    }
    if (target->dtype != WP_OPAQUE && target->ndim > 0) {
        request.start = start_of(read);
        request.shape = target->shape;
        request.strides = wp_tensor_is_contiguous(target) ? NULL : target->strides_bytes;
    } else if (!is_one_piece(job->reader, request.entry)) {
        request.shape = request.entry->shape;
    }
    return add_request(job, request, error);
}

static bool fits(const wp_entry *entry, const wp_read *read) {
    const wp_tensor *target = &read->target;
    const int64_t *start = start_of(read);
    if (strcmp(wp_tensor_type(target), entry->dtype_name) != 0 || target->ndim != entry->ndim ||
        (target->placement == WP_SHARDED &&
         !wp_shape_equal(entry->ndim, target->full_shape, entry->shape))) {
        return false;
    }
    if (!start || entry->dtype == WP_OPAQUE) {
        return wp_shape_equal(entry->ndim, target->shape, entry->shape) &&
               wp_tensor_bytes(target) == entry->size_bytes;
    }
    for (int d = 0; d < entry->ndim; d++) {
        if (!wp_within(start[d], target->shape[d], entry->shape[d])) {
            return false;
        }
    }
    return true;
}

wp_status wp_reader_check_target(const wp_reader *reader, size_t index, const wp_tensor *target,
                                 const wp_io *io, wp_error *error) {
    const wp_entry *entry = wp_reader_entry(reader, index);
    if (!entry) {
        return WP_FAIL(error, WP_INVALID, "%s has no entry %zu.", reader->path, index);
    }
    if (wp_tensor_check(target, error) != WP_OK) {
        wp_error_prepend(error, "The target for %s: ", entry->name);
        return WP_INVALID;
    }
    if (target->flags & WP_INDIRECT && !io->transfer) {
        return WP_FAIL(error, WP_INVALID, "The target for %s needs wp_io.transfer.", entry->name);
    }
    return WP_OK;
}

static wp_status check_read(const reading *job, const wp_read *read, wp_error *error) {
    const wp_entry *entry = wp_reader_entry(job->reader, read->entry);
    const wp_tensor *target = &read->target;
    char stored[128];
    char wanted[128];
    char start[128];
    WP_TRY(wp_reader_check_target(job->reader, read->entry, target, job->progress->io, error));
    if (!fits(entry, read)) {
        return WP_FAIL(error, WP_MISMATCH, "%s: %s is %s%s, but its target is %s%s%s%s.",
                       job->reader->path, entry->name, entry->dtype_name,
                       wp_shape_format(entry->ndim, entry->shape, stored), wp_tensor_type(target),
                       wp_shape_format(target->ndim,
                                       read->start ? target->shape : wp_tensor_whole_shape(target),
                                       wanted),
                       read->start ? " at " : "",
                       read->start ? wp_shape_format(target->ndim, read->start, start) : "");
    }
    return WP_OK;
}

static bool same_view(const wp_read *a, const wp_read *b) {
    const wp_tensor *x = &a->target;
    const wp_tensor *y = &b->target;
    if (x->dtype != y->dtype || x->ndim != y->ndim ||
        !wp_shape_equal(x->ndim, x->shape, y->shape) || (x->flags ^ y->flags) & WP_INDIRECT) {
        return false;
    }
    if (wp_tensor_is_contiguous(x) || wp_tensor_is_contiguous(y)) {
        return wp_tensor_is_contiguous(x) && wp_tensor_is_contiguous(y);
    }
    return wp_shape_equal(x->ndim, x->strides_bytes, y->strides_bytes);
}

static wp_status compare_bytes(wp_reader *reader, size_t a, size_t b, bool *differ,
                               wp_error *error) {
    enum { STRETCH_BYTES = 8 << 20 };
    wp_status status = WP_OK;
    uint64_t total = reader->entries[a].size_bytes;
    char *room = malloc(2 * (size_t)STRETCH_BYTES);
    WP_CHECK(room ? WP_OK : WP_OUT_OF_MEMORY(error));
    for (uint64_t at = 0; at < total && !*differ; at += STRETCH_BYTES) {
        size_t size = wp_min(STRETCH_BYTES, total - at);
        WP_CHECK(wp_reader_read_bytes(reader, a, at, room, size, error));
        WP_CHECK(wp_reader_read_bytes(reader, b, at, room + size, size, error));
        *differ = memcmp(room, room + size, size) != 0;
    }
done:
    free(room);
    return status;
}

/* By their hashes. A tensor that was cut has none for the whole, and is read. */
static wp_status find_difference(wp_reader *reader, size_t first, size_t second, bool *differ,
                                 wp_error *error) {
    const wp_entry *a = &reader->entries[first];
    const wp_entry *b = &reader->entries[second];
    wp_storage_facts x = wp_source_describe(reader->source, a->node->tensor);
    wp_storage_facts y = wp_source_describe(reader->source, b->node->tensor);
    if (a->size_bytes != b->size_bytes || a->stored_as == b->stored_as) {
        return WP_OK;
    }
    if ((x.in_pieces || y.in_pieces) && x.placement != WP_SHARDED && y.placement != WP_SHARDED) {
        return compare_bytes(reader, first, second, differ, error);
    }
    *differ = x.hash_count && y.hash_count &&
              memcmp(x.hashes, y.hashes, x.hash_count * sizeof(wp_hash)) != 0;
    return WP_OK;
}

/* Tied targets are filled once, so that no two threads write the same bytes. */
static wp_status check_reads(reading *job, const wp_read *reads, size_t count, bool *repeated,
                             wp_error *error) {
    wp_status status = WP_OK;
    wp_table targets = {0};
    for (size_t i = 0; i < count; i++) {
        size_t first = WP_ABSENT;
        WP_CHECK(check_read(job, &reads[i], error));
        uint64_t size = wp_tensor_bytes(&reads[i].target);
        if (size) {
            WP_CHECK(wp_table_add(&targets, (const void *)&reads[i].target.data, sizeof(void *), i,
                                  &first, error));
        }
        repeated[i] = first != WP_ABSENT && same_view(&reads[first], &reads[i]);
        job->progress->total_bytes += repeated[i] ? 0 : size;
        const wp_entry *entries = job->reader->entries;
        bool differ = false;
        WP_CHECK(repeated[i] ? find_difference(job->reader, reads[first].entry, reads[i].entry,
                                               &differ, error)
                             : WP_OK);
        if (differ) {
            WP_CHECK(WP_FAIL(error, WP_MISMATCH,
                             "%s: %s and %s differ, but their targets are tied to one tensor. "
                             "If one only starts out as the other, make it a copy.",
                             job->reader->path, entries[reads[first].entry].name,
                             entries[reads[i].entry].name));
        }
    }
done:
    wp_table_free(&targets);
    return status;
}

static wp_status fill_targets(reading *job, const wp_read *reads, size_t count,
                              const bool *repeated, wp_error *error) {
    for (size_t i = 0; i < count; i++) {
        if (!repeated[i]) {
            bool indirect = reads[i].target.flags & WP_INDIRECT;
            WP_TRY((indirect ? add_indirect : add_direct)(job, &reads[i], error));
        }
    }
    WP_TRY(flush(job, error));
    return wp_windows_finish(&job->windows, error);
}

void wp_reader_note_overwritten(const wp_reader *reader, wp_error *error) {
    if (reader->overwrote) {
        *reader->overwrote = true;
    } else {
        wp_error_append(error, WP_OVERWRITTEN);
    }
}

wp_status wp_reader_fill(wp_reader *reader, const wp_read *reads, size_t count,
                         wp_progress *progress, bool only_buffers, wp_error *error) {
    wp_status status = WP_OK;
    reading job = {reader, .progress = progress};
    bool *repeated = calloc(count + 1, sizeof *repeated);
    WP_CHECK(repeated ? check_reads(&job, reads, count, repeated, error) : WP_OUT_OF_MEMORY(error));
    status = fill_targets(&job, reads, count, repeated, error);
    if (status != WP_OK && !only_buffers) {
        wp_reader_note_overwritten(reader, error);
    }
done:
    free(repeated);
    reading_free(&job);
    return status;
}

wp_status wp_reader_read(wp_reader *reader, const wp_read *reads, size_t count, const wp_io *io,
                         wp_error *error) {
    wp_io known;
    WP_TRY(wp_options_copy(&known, sizeof known, io, "wp_io", error));
    return wp_reader_fill(reader, reads, count, &(wp_progress){.io = &known}, false, error);
}

wp_status wp_reader_read_bytes(wp_reader *reader, size_t entry, uint64_t offset_bytes, void *target,
                               size_t size_bytes, wp_error *error) {
    wp_status status = WP_OK;
    reading job = {reader, .progress = &(wp_progress){0}};
    const wp_entry *found = wp_reader_entry(reader, entry);
    size_t item_bytes = found ? wp_dtype_bytes(found->dtype) : 1;
    if (!found || !wp_within(offset_bytes, size_bytes, found->size_bytes) ||
        offset_bytes % item_bytes || size_bytes % item_bytes || (size_bytes && !target)) {
        return WP_FAIL(error, WP_INVALID, "%s: that is not a range of whole elements of entry %zu.",
                       reader->path, entry);
    }
    if (is_one_piece(reader, found)) {
        WP_CHECK(add_request(
            &job, (wp_read_request){found, target, offset_bytes, .size_bytes = size_bytes}, error));
    } else {
        wp_box whole;
        wp_box part;
        wp_box_of(found->node->tensor, &whole);
        for (uint64_t at = 0; at < size_bytes; at += wp_box_elements(&part) * item_bytes) {
            wp_box_part(&whole, (offset_bytes + at) / item_bytes, (size_bytes - at) / item_bytes,
                        &part);
            WP_CHECK(add_box(&job, found, &part, (char *)target + at, error));
        }
    }
    status = flush(&job, error);
done:
    reading_free(&job);
    return status;
}

wp_status wp_reader_expect_reads(wp_reader *reader, const wp_read *reads, size_t count,
                                 wp_error *error) {
    wp_status status = WP_OK;
    wp_source *source = reader->source;
    reading job = {.reader = reader};
    if (!source->expect) {
        return WP_OK;
    }
    for (size_t i = 0; i < count; i++) {
        WP_CHECK(add_direct(&job, &reads[i], error));
    }
    status = source->expect(source, job.requests, job.request_count, error);
done:
    reading_free(&job);
    return status;
}

wp_status wp_reader_expect(wp_reader *reader, const size_t *entries, size_t count,
                           wp_error *error) {
    wp_status status = WP_OK;
    wp_read *reads = calloc(count + 1, sizeof *reads);
    WP_TRY(reads ? WP_OK : WP_OUT_OF_MEMORY(error));
    for (size_t i = 0; i < count; i++) {
        const wp_entry *entry = wp_reader_entry(reader, entries[i]);
        WP_CHECK(
            entry ? WP_OK
                  : WP_FAIL(error, WP_INVALID, "%s has no entry %zu.", reader->path, entries[i]));
        reads[i] = (wp_read){entries[i], .target = *entry->node->tensor};
    }
    status = wp_reader_expect_reads(reader, reads, count, error);
done:
    free(reads);
    return status;
}

wp_status wp_reader_verify(wp_reader *reader, const wp_io *io, wp_error *error) {
    wp_source *source = reader->source;
    wp_io options;
    WP_TRY(wp_options_copy(&options, sizeof options, io, "wp_io", error));
    return source->verify
               ? source->verify(source, reader->entries, reader->leaves.count, &options, error)
               : WP_OK;
}
