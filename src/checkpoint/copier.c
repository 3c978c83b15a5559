#include "checkpoint/copier.h"

#include "base/error.h"
#include "format/tensor.h"

#include <stdlib.h>

/* Small enough that the threads finish together. */
#define COPY_BYTES (2 * WP_MIB)

struct wp_copy {
    const wp_tensor *tensor;
    uint64_t offset;
    uint64_t size;
    char *target;
};

size_t wp_file_piece_at(const wp_data_file *file, uint64_t offset) {
    size_t low = 0;
    size_t high = file->piece_count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (file->pieces[middle].offset + file->pieces[middle].size_bytes <= offset) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low;
}

void wp_file_gather(const wp_data_file *file, uint64_t begin, uint64_t end, char *target) {
    for (const wp_piece *piece = file->pieces + wp_file_piece_at(file, begin); begin < end;
         piece++) {
        uint64_t size = wp_min(end, piece->offset + piece->size_bytes) - begin;
        wp_tensor_gather(&piece->tensor, begin - piece->offset, size, target);
        target += size;
        begin += size;
    }
}

/* A box counts from the start of what the token stands for: a rank's shard, or all of a cut tensor.
 */
static wp_status add_transfers(wp_copier *copier, struct wp_copy copy, bool is_cut,
                               wp_error *error) {
    size_t item_bytes = wp_dtype_bytes(copy.tensor->dtype);
    wp_tensor local = *copy.tensor;
    wp_box whole;
    local.placement = is_cut ? WP_SHARDED : WP_AUTO;
    wp_box_of(&local, &whole);
    for (uint64_t done = 0; done < copy.size;) {
        wp_box part;
        uint64_t taken = wp_box_part(&whole, (copy.offset + done) / item_bytes,
                                     (copy.size - done) / item_bytes, &part);
        size_t dims_bytes = (size_t)part.ndim * sizeof(int64_t);
        wp_transfer item = {local.data,
                            part.ndim,
                            wp_arena_copy(&copier->arena, part.start, dims_bytes),
                            wp_arena_copy(&copier->arena, part.shape, dims_bytes),
                            copy.target + done,
                            taken * item_bytes};
        WP_TRY(item.start && item.shape ? WP_OK : WP_OUT_OF_MEMORY(error));
        WP_TRY(WP_RESERVE(copier->transfers, copier->transfer_capacity, copier->transfer_count + 1,
                          error));
        copier->transfers[copier->transfer_count++] = item;
        done += item.size_bytes;
    }
    return WP_OK;
}

static wp_status add_copies(wp_copier *copier, struct wp_copy copy, wp_error *error) {
    for (uint64_t done = 0; done < copy.size; done += COPY_BYTES) {
        WP_TRY(WP_RESERVE(copier->copies, copier->copy_capacity, copier->copy_count + 1, error));
        copier->copies[copier->copy_count++] =
            (struct wp_copy){copy.tensor, copy.offset + done, wp_min(COPY_BYTES, copy.size - done),
                             copy.target + done};
    }
    copier->copy_bytes += copy.size;
    return WP_OK;
}

wp_pick wp_pick_of(const wp_tensor *tensor) {
    if (wp_is_deferred(tensor)) {
        return WP_PICK_DEFERRED;
    }
    return tensor->flags & WP_DEFERRED ? WP_PICK_DEFERRED_ON_DEVICE : WP_PICK_IMMEDIATE;
}

wp_status wp_copier_add(wp_copier *copier, const wp_data_file *file, uint64_t begin, uint64_t end,
                        wp_pick pick, char *target, wp_error *error) {
    for (const wp_piece *piece = file->pieces + wp_file_piece_at(file, begin); begin < end;
         piece++) {
        const wp_tensor *tensor = &piece->tensor;
        struct wp_copy copy = {tensor, begin - piece->offset,
                               wp_min(end, piece->offset + piece->size_bytes) - begin, target};
        if ((unsigned)pick & (unsigned)wp_pick_of(tensor)) {
            WP_TRY(tensor->flags & WP_INDIRECT ? add_transfers(copier, copy, piece->is_cut, error)
                                               : add_copies(copier, copy, error));
        }
        target += copy.size;
        begin += copy.size;
    }
    return WP_OK;
}

static wp_status copy_one(void *context, size_t index, void *scratch, wp_error *error) {
    const struct wp_copy *copy = (const struct wp_copy *)context + index;
    (void)scratch;
    (void)error;
    wp_tensor_gather(copy->tensor, copy->offset, copy->size, copy->target);
    return WP_OK;
}

static wp_status run_transfers(const wp_copier *copier, const wp_io *io, wp_error *error) {
    if (copier->windows) {
        return wp_windows_start(copier->windows, copier->transfers, copier->transfer_count, error);
    }
    wp_transfer_fn transfer = copier->only_start ? io->start_transfer : io->transfer;
    return transfer(io->context, copier->transfers, copier->transfer_count, error);
}

wp_status wp_copier_run(wp_copier *copier, wp_status status, wp_progress *progress,
                        wp_error *error) {
    const wp_io *io = progress->io;
    /* A copy is too short to be worth interrupting. */
    wp_progress unwatched = {0};
    int threads = (int)wp_min(wp_threads_for_memory(io), copier->copy_bytes / COPY_BYTES + 1);
    wp_work work = {copy_one, copier->copies, copier->copy_count, threads, 0, &unwatched};
    if (status == WP_OK && copier->transfer_count) {
        status = run_transfers(copier, io, error);
    }
    if (status == WP_OK) {
        status = wp_parallel(&work, error);
    }
    progress->processor_ns += unwatched.processor_ns;
    free(copier->copies);
    free(copier->transfers);
    wp_arena_free(&copier->arena);
    *copier = (wp_copier){0};
    return status;
}
