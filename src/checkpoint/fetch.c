#include "checkpoint/fetch.h"

#include "base/error.h"
#include "checkpoint/catalog.h"

#include <stdlib.h>

/* A request is large enough to hide its latency, and small enough to leave work for every
 * connection. Each connection holds one in memory. */
#define LEAST_SPAN_BYTES WP_MIB
#define MOST_SPAN_BYTES (8 * WP_MIB)
/* A gap is fetched along if that is faster than another request, until the gaps add a fiftieth. */
#define GAP_BYTES (256 * WP_KIB)
enum { NEEDED_PER_GAP_BYTE = 50 };

typedef struct fetching {
    wp_store_folder folder;
    const wp_needs *needs;
    wp_need_span *spans;
    size_t span_count;
    size_t span_capacity;
    uint64_t widest_bytes;
} fetching;

wp_status wp_fetch_check_size(const wp_store_folder *folder, const wp_data_file *file,
                              wp_error *error) {
    wp_path_facts facts;
    WP_TRY(folder->store->inspect(folder, file->name, &facts, error));
    return facts.kind == WP_PATH_FILE
               ? wp_checkpoint_check_size(folder->path, file->name, facts.size_bytes,
                                          file->size_bytes, error)
               : wp_checkpoint_lacks(folder, file->name, error);
}

static uint64_t span_bytes(const wp_needs *needs, wp_need_span span) {
    const wp_need *first = needs->items + span.first;
    return wp_need_end(needs, first + span.count - 1) - first->at;
}

static uint64_t needed_bytes(const wp_needs *needs) {
    uint64_t total = 0;
    for (size_t i = 0; i < needs->count; i++) {
        const wp_need *need = &needs->items[i];
        bool repeated = i > 0 && need[-1].file == need->file && need[-1].at == need->at;
        total += repeated ? 0 : wp_need_end(needs, need) - need->at;
    }
    return total;
}

/* Whether a span takes the need after it too. Any gap before that comes out of `spare_bytes`. */
static bool extends(const wp_needs *needs, wp_need_span span, uint64_t limit_bytes,
                    uint64_t *spare_bytes) {
    const wp_need *first = needs->items + span.first;
    const wp_need *next = first + span.count;
    if (span.first + span.count == needs->count || next->file != first->file) {
        return false;
    }
    if (next->at == next[-1].at) {
        return true;
    }
    uint64_t gap = next->at - wp_need_end(needs, next - 1);
    if (gap > wp_min(GAP_BYTES, *spare_bytes) ||
        wp_need_end(needs, next) - first->at > limit_bytes) {
        return false;
    }
    *spare_bytes -= gap;
    return true;
}

static wp_status gather(fetching *job, wp_error *error) {
    const wp_needs *needs = job->needs;
    uint64_t total = needed_bytes(needs);
    uint64_t share = wp_round_up(total / (uint64_t)job->folder.store->connections, WP_MIB);
    uint64_t limit = wp_min(wp_max(share, LEAST_SPAN_BYTES), MOST_SPAN_BYTES);
    uint64_t spare = total / NEEDED_PER_GAP_BYTE;
    for (wp_need_span span = {0}; span.first < needs->count; span.first += span.count) {
        const wp_need *first = needs->items + span.first;
        if (span.first == 0 || first[-1].file != first->file) {
            WP_TRY(wp_fetch_check_size(&job->folder, &needs->files[first->file], error));
        }
        span.count = 1;
        while (extends(needs, span, limit, &spare)) {
            span.count++;
        }
        WP_TRY(WP_RESERVE(job->spans, job->span_capacity, job->span_count + 1, error));
        job->spans[job->span_count++] = span;
        job->widest_bytes = wp_max(job->widest_bytes, span_bytes(needs, span));
    }
    return WP_OK;
}

static wp_status fetch_span(void *context, size_t index, void *scratch, wp_error *error) {
    const fetching *job = context;
    wp_need_span span = job->spans[index];
    const wp_need *first = job->needs->items + span.first;
    WP_TRY(job->folder.store->read(&job->folder, job->needs->files[first->file].name, first->at,
                                   scratch, span_bytes(job->needs, span), error));
    return wp_needs_deliver(job->needs, span, scratch, job->folder.progress, error);
}

wp_status wp_fetch(const wp_store_folder *folder, wp_needs *needs, wp_progress *progress,
                   wp_error *error) {
    fetching job = {*folder, .needs = needs};
    job.folder.progress = progress;
    wp_needs_sort(needs);
    wp_status status = gather(&job, error);
    if (status == WP_OK) {
        status =
            wp_parallel_waiting(&(wp_work){fetch_span, &job, job.span_count,
                                           folder->store->connections, job.widest_bytes, progress},
                                error);
    }
    free(job.spans);
    return status;
}

typedef struct headers {
    wp_store_folder folder;
    const wp_data_file *files;
    size_t first;
    size_t stride;
} headers;

static wp_status check_header(void *context, size_t index, void *scratch, wp_error *error) {
    const headers *job = context;
    const wp_data_file *file = &job->files[job->first + index * job->stride];
    WP_TRY(
        job->folder.store->read(&job->folder, file->name, 0, scratch, file->header_bytes, error));
    return wp_header_check(job->folder.path, file, scratch, error);
}

wp_status wp_fetch_verify(const wp_store_folder *folder, const wp_manifest *manifest, size_t first,
                          size_t stride, const wp_io *io, wp_error *error) {
    wp_status status = WP_OK;
    wp_progress progress = {.io = io};
    wp_needs needs = {folder->path, manifest->files, .chunk_bytes = manifest->summary.chunk_bytes};
    headers job = {*folder, manifest->files, first, stride};
    wp_work work = {check_header, &job, 0, folder->store->connections, 1, &progress};
    job.folder.progress = &progress;
    for (size_t i = first; i < manifest->file_count; i += stride, work.count++) {
        const wp_data_file *file = &manifest->files[i];
        progress.total_bytes += file->size_bytes - file->header_bytes;
        work.scratch_bytes = wp_max(work.scratch_bytes, file->header_bytes);
        WP_CHECK(wp_fetch_check_size(&job.folder, file, error));
        WP_CHECK(wp_needs_add_file(&needs, i, error));
    }
    WP_CHECK(wp_parallel_waiting(&work, error));
    status = wp_fetch(folder, &needs, &progress, error);
done:
    free(needs.items);
    return status;
}
