/* Turning callers' requests into wants, for any kind of reader. */
#include "base/error.h"
#include "checkpoint/catalog.h"
#include "source/reader.h"

#include <stdlib.h>

#define STEP_BYTES (8 * WP_MIB)
/* Host memory on the way to WP_INDIRECT targets. */
#define WINDOW_BYTES (32 * WP_MIB)

typedef struct request {
    wp_reader *reader;
    wp_io io;
    wp_progress progress;
    wp_arena arena;
    wp_want *wants;
    size_t want_count;
    size_t want_capacity;
    wp_transfer *transfers;
    size_t transfer_count;
    size_t transfer_capacity;
    char *window;
    uint64_t window_used;
    char *step; /* for sources that are read in order */
} request;

static void request_free(request *job) {
    wp_arena_free(&job->arena);
    free(job->wants);
    free(job->transfers);
    free(job->window);
    free(job->step);
}

static wp_status fetch(wp_reader *reader, const wp_entry *entry, uint64_t offset, char *target,
                       uint64_t size, wp_error *error) {
    const wp_tensor *tensor = entry->node->tensor;
    if (reader->source) {
        return reader->source->read(reader->source, tensor->data, offset, target, size, error);
    }
    if (tensor->flags & WP_INDIRECT || wp_tensor_bytes(tensor) != entry->size_bytes) {
        return WP_FAIL(error, WP_INVALID, "%s: %s is not whole in host memory.", reader->path,
                       entry->name);
    }
    wp_tensor_gather(tensor, offset, size, target);
    return WP_OK;
}

static wp_status read_in_order(request *job, const wp_want *want, wp_error *error) {
    const wp_tensor *tensor = want->entry->node->tensor;
    bool straight = !want->shape && want->target;
    uint64_t begin = 0;
    uint64_t end = 0;
    if (!wp_want_range(want, tensor, &begin, &end)) {
        return WP_OK;
    }
    if (!straight && !job->step && !(job->step = malloc(STEP_BYTES))) {
        return WP_OUT_OF_MEMORY(error);
    }
    for (uint64_t at = begin; at < end; at += STEP_BYTES) {
        uint64_t size = wp_min(STEP_BYTES, end - at);
        char *bytes = straight ? want->target + (at - begin) : job->step;
        WP_TRY(fetch(job->reader, want->entry, at, bytes, size, error));
        if (want->shape) {
            wp_want_fill(want, tensor, at, bytes, size);
        }
        job->progress.done_bytes += size;
        WP_TRY(wp_progress_poll(&job->progress, error));
    }
    return WP_OK;
}

static wp_status flush(request *job, wp_error *error) {
    if (job->reader->files) {
        WP_TRY(wp_chunks_read(job->reader, job->wants, job->want_count, &job->progress, error));
    }
    for (size_t i = 0; !job->reader->files && i < job->want_count; i++) {
        WP_TRY(read_in_order(job, &job->wants[i], error));
    }
    if (job->transfer_count) {
        WP_TRY(job->io.transfer(job->io.context, job->transfers, job->transfer_count, error));
    }
    job->want_count = job->transfer_count = 0;
    job->window_used = 0;
    wp_arena_free(&job->arena);
    return WP_OK;
}

static bool is_one_piece(const wp_reader *reader, const wp_entry *entry) {
    return !reader->files || !((const wp_stored *)entry->node->tensor->data)->shards->next;
}

/* A packed box that is one run of bytes in the tensor is read as such. */
static wp_status add_want(request *job, wp_want want, wp_error *error) {
    uint64_t begin = 0;
    uint64_t end = 0;
    if (want.shape && !want.strides && is_one_piece(job->reader, want.entry) &&
        wp_want_range(&want, want.entry->node->tensor, &begin, &end) &&
        end - begin == want.size_bytes) {
        want.shape = NULL;
        want.offset = begin;
    }
    WP_TRY(WP_RESERVE(job->wants, job->want_capacity, job->want_count + 1, error));
    job->wants[job->want_count++] = want;
    return WP_OK;
}

static const int64_t *keep_dims(request *job, int ndim, const int64_t *dims) {
    return wp_arena_copy(&job->arena, dims, (size_t)ndim * sizeof *dims);
}

static wp_status add_box(request *job, const wp_entry *entry, const wp_box *box, char *target,
                         wp_error *error) {
    wp_want want = {entry, target,
                    .size_bytes = wp_box_elements(box) * wp_dtype_bytes(entry->dtype)};
    if (entry->dtype == WP_OPAQUE) {
        want.offset = (uint64_t)box->start[0];
    } else if (!(want.start = keep_dims(job, box->ndim, box->start)) ||
               !(want.shape = keep_dims(job, box->ndim, box->shape))) {
        return WP_OUT_OF_MEMORY(error);
    }
    return add_want(job, want, error);
}

static const int64_t *start_of(const wp_read *read) {
    return read->start || read->target.placement != WP_SHARDED ? read->start : read->target.start;
}

static wp_status add_indirect(request *job, const wp_read *read, wp_error *error) {
    const wp_entry *entry = &job->reader->entries[read->entry];
    const int64_t *start = start_of(read);
    size_t item_bytes = wp_dtype_bytes(entry->dtype);
    wp_tensor local = read->target;
    wp_box whole;
    local.placement = WP_AUTO;
    wp_box_of(&local, &whole);
    if (!job->window && !(job->window = wp_io_memory_allocate(WINDOW_BYTES))) {
        return WP_OUT_OF_MEMORY(error);
    }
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
                            job->window + job->window_used,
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

static wp_status add_direct(request *job, const wp_read *read, wp_error *error) {
    const wp_tensor *target = &read->target;
    wp_want want = {&job->reader->entries[read->entry], target->data,
                    .size_bytes = wp_tensor_bytes(target)};
    if (want.size_bytes == 0) {
        return WP_OK;
    }
    if (target->dtype != WP_OPAQUE && target->ndim > 0) {
        want.start = start_of(read);
        want.shape = target->shape;
        want.strides = wp_tensor_is_contiguous(target) ? NULL : target->strides_bytes;
    } else if (!is_one_piece(job->reader, want.entry)) {
        want.shape = want.entry->shape;
    }
    return add_want(job, want, error);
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

static wp_status check_read(const request *job, const wp_read *read, wp_error *error) {
    const wp_entry *entry = wp_reader_entry(job->reader, read->entry);
    const wp_tensor *target = &read->target;
    char stored[128];
    char wanted[128];
    char start[128];
    if (!entry) {
        return WP_FAIL(error, WP_INVALID, "%s has no entry %zu.", job->reader->path, read->entry);
    }
    if (wp_tensor_check(target, error) != WP_OK) {
        wp_error_prepend(error, "The target for %s: ", entry->name);
        return WP_INVALID;
    }
    if (target->flags & WP_INDIRECT && !job->io.transfer) {
        return WP_FAIL(error, WP_INVALID, "The target for %s needs wp_io.transfer.", entry->name);
    }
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

/* Only a checkpoint's hashes can tell without a read. */
static bool known_to_differ(const wp_reader *reader, const wp_entry *a, const wp_entry *b) {
    if (!reader->files || !is_one_piece(reader, a) || !is_one_piece(reader, b)) {
        return false;
    }
    const wp_piece *x = ((const wp_stored *)a->node->tensor->data)->shards->piece;
    const wp_piece *y = ((const wp_stored *)b->node->tensor->data)->shards->piece;
    uint64_t chunks = wp_chunk_count(x->size_bytes, reader->manifest.summary.chunk_bytes);
    return x->size_bytes == y->size_bytes &&
           memcmp(x->hashes, y->hashes, chunks * sizeof(wp_hash)) != 0;
}

/* Tied targets are filled once, so that no two threads write the same bytes. */
static wp_status check_reads(request *job, const wp_read *reads, size_t count, bool *repeated,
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
        job->progress.total_bytes += repeated[i] ? 0 : size;
        const wp_entry *entries = job->reader->entries;
        if (repeated[i] &&
            known_to_differ(job->reader, &entries[reads[first].entry], &entries[reads[i].entry])) {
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

static wp_status fill_targets(request *job, const wp_read *reads, size_t count,
                              const bool *repeated, wp_error *error) {
    for (size_t i = 0; i < count; i++) {
        if (!repeated[i]) {
            bool indirect = reads[i].target.flags & WP_INDIRECT;
            WP_TRY((indirect ? add_indirect : add_direct)(job, &reads[i], error));
        }
    }
    return flush(job, error);
}

wp_status wp_reader_read(wp_reader *reader, const wp_read *reads, size_t count, const wp_io *io,
                         wp_error *error) {
    wp_status status = WP_OK;
    request job = {.reader = reader, .progress.io = &job.io};
    WP_TRY(wp_options_copy(&job.io, sizeof job.io, io, "wp_io", error));
    bool *repeated = calloc(count + 1, sizeof *repeated);
    WP_CHECK(repeated ? check_reads(&job, reads, count, repeated, error) : WP_OUT_OF_MEMORY(error));
    status = fill_targets(&job, reads, count, repeated, error);
    if (status != WP_OK) {
        reader->overwrote = true;
        wp_error_append(error, "%s", reader->falling_back ? "" : WP_OVERWRITTEN);
    }
done:
    free(repeated);
    request_free(&job);
    return status;
}

wp_status wp_reader_read_bytes(wp_reader *reader, size_t entry, uint64_t offset_bytes, void *target,
                               size_t size_bytes, wp_error *error) {
    wp_status status = WP_OK;
    request job = {.reader = reader};
    const wp_entry *found = wp_reader_entry(reader, entry);
    size_t item_bytes = found ? wp_dtype_bytes(found->dtype) : 1;
    if (!found || !wp_within(offset_bytes, size_bytes, found->size_bytes) ||
        offset_bytes % item_bytes || size_bytes % item_bytes || (size_bytes && !target)) {
        return WP_FAIL(error, WP_INVALID, "%s: that is not a range of whole elements of entry %zu.",
                       reader->path, entry);
    }
    if (is_one_piece(reader, found)) {
        WP_CHECK(add_want(&job, (wp_want){found, target, offset_bytes, .size_bytes = size_bytes},
                          error));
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
    request_free(&job);
    return status;
}

wp_status wp_reader_verify(wp_reader *reader, const wp_io *io, wp_error *error) {
    wp_status status = WP_OK;
    wp_notes notes;
    request job = {.reader = reader, .progress.io = &job.io};
    WP_TRY(wp_options_copy(&job.io, sizeof job.io, io, "wp_io", error));
    if (reader->files) {
        WP_CHECK(wp_chunks_verify(reader, 0, 1, &job.io, error));
        WP_CHECK(wp_notes_load(reader->path, &job.arena, &notes, error));
    }
    for (size_t i = 0; reader->source && i < reader->leaves.count; i++) {
        const wp_entry *entry = &reader->entries[i];
        if (entry->stored_as == i) {
            job.progress.total_bytes += entry->size_bytes;
            WP_CHECK(add_want(&job, (wp_want){entry, .size_bytes = entry->size_bytes}, error));
        }
    }
    WP_CHECK(flush(&job, error));
    if (reader->source && reader->source->verify_rest) {
        status = reader->source->verify_rest(reader->source, error);
    }
done:
    request_free(&job);
    return status;
}
