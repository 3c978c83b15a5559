#include "checkpoint/cutting.h"

#include "base/error.h"
#include "os/parallel.h"

/* Each slice is a file, so they are few. */
static uint64_t slice_bytes(uint64_t size_bytes) {
    enum { SLICES = 32 };
    uint64_t share = wp_round_up(size_bytes / SLICES, WP_CHUNK_BYTES);
    return wp_min(wp_max(share, 8 * WP_MIB), 256 * WP_MIB);
}

static size_t slice_count(uint64_t size_bytes) {
    return wp_chunk_count(size_bytes, slice_bytes(size_bytes));
}

uint64_t wp_cut_slice(const wp_tensor *whole, uint64_t first_byte, wp_box *slice) {
    uint64_t size = wp_tensor_bytes(whole);
    size_t item_bytes = wp_dtype_bytes(whole->dtype);
    uint64_t most = wp_min(slice_bytes(size), size - first_byte);
    wp_box box;
    wp_box_of(whole, &box);
    /* One that ends with a chunk has the same hashes as that stretch of the whole. */
    for (uint64_t even = most; first_byte + most < size && even > most / 2;
         even -= WP_CHUNK_BYTES) {
        if (item_bytes * wp_box_part(&box, first_byte / item_bytes, even / item_bytes, slice) ==
            even) {
            return even;
        }
    }
    return item_bytes * wp_box_part(&box, first_byte / item_bytes, most / item_bytes, slice);
}

static bool is_too_many(size_t changed, uint64_t size_bytes) {
    return changed > slice_count(size_bytes) / 2;
}

bool wp_cut_pays(uint64_t size_bytes, const wp_hash *before, const wp_hash *now) {
    size_t chunks = wp_chunk_count(size_bytes, WP_CHUNK_BYTES);
    size_t stride = slice_bytes(size_bytes) / WP_CHUNK_BYTES;
    size_t changed = 0;
    for (size_t at = 0; at < chunks; at += stride) {
        changed += memcmp(before + at, now + at, wp_min(stride, chunks - at) * sizeof *now) != 0;
    }
    return changed && !is_too_many(changed, size_bytes);
}

typedef struct probe {
    const wp_tensor *tensor;
    uint64_t size_bytes;
    const wp_hash *before;
    atomic_size_t changed;
} probe;

static wp_status probe_slice(void *context, size_t index, void *scratch, wp_error *error) {
    probe *job = context;
    uint64_t stride = slice_bytes(job->size_bytes);
    uint64_t end = wp_min((index + 1) * stride, job->size_bytes);
    (void)error;
    for (uint64_t at = index * stride; at < end && !is_too_many(job->changed, job->size_bytes);
         at += WP_CHUNK_BYTES) {
        uint64_t size = wp_min(WP_CHUNK_BYTES, end - at);
        const void *bytes = scratch;
        if (wp_tensor_is_contiguous(job->tensor)) {
            bytes = (const char *)job->tensor->data + at;
        } else {
            wp_tensor_gather(job->tensor, at, size, scratch);
        }
        if (!wp_hash_equal(wp_hash_bytes(bytes, size), job->before[at / WP_CHUNK_BYTES])) {
            job->changed++;
            break;
        }
    }
    return WP_OK;
}

wp_status wp_cut_pays_for_live(const wp_tensor *tensor, const wp_hash *before, const wp_io *io,
                               bool *pays, wp_error *error) {
    probe job = {tensor, wp_tensor_bytes(tensor), before, 0};
    wp_work work = {probe_slice,
                    &job,
                    slice_count(job.size_bytes),
                    wp_threads_for_memory(io),
                    wp_tensor_is_contiguous(tensor) ? 0 : WP_CHUNK_BYTES,
                    NULL};
    WP_TRY(wp_parallel(&work, error));
    *pays = job.changed && !is_too_many(job.changed, job.size_bytes);
    return WP_OK;
}
