#include "checkpoint/chunks.h"

#include "base/checked.h"
#include "base/error.h"
#include "checkpoint/catalog.h"
#include "checkpoint/needs.h"

#include <stdlib.h>

/* A disk is fastest with large requests. Cached bytes should stay in the core's cache from the
 * read, through the hash, to the copy. */
#define DIRECT_SPAN_BYTES (4 * WP_MIB)
#define CACHED_SPAN_BYTES (256 * WP_KIB)
#define DIRECT_FROM_BYTES (2 * WP_MIB)
#define GAP_BYTES (64 * WP_KIB)

typedef struct reading {
    const char *folder;
    wp_file *files;
    wp_progress *progress;
    wp_needs needs;
    wp_need_span *spans;
    size_t span_count;
    size_t span_capacity;
    uint64_t widest_bytes;
    bool any_direct;
} reading;

wp_status wp_data_file_check_header(const char *folder, const wp_data_file *data,
                                    const wp_file *file, wp_error *error) {
    WP_TRY(wp_checkpoint_check_size(folder, data->name, file->size_bytes, data->size_bytes, error));
    char *header = malloc(data->header_bytes + 1);
    if (!header) {
        return WP_OUT_OF_MEMORY(error);
    }
    wp_status status = wp_file_read(file, 0, header, data->header_bytes, error);
    status = status == WP_OK ? wp_header_check(folder, data, header, error) : status;
    free(header);
    return status;
}

static wp_status open_data_file(const char *folder, const char *label, const wp_data_file *data,
                                wp_file *file, wp_error *error) {
    wp_path path;
    WP_TRY(wp_path_join(&path, folder, data->name, error));
    wp_status status = wp_file_open(file, path.text, error);
    if (status == WP_NOT_FOUND || status == WP_UNSUPPORTED) {
        return wp_checkpoint_lacks(WP_LOCAL(folder), data->name, error);
    }
    WP_TRY(status);
    status = wp_data_file_check_header(label, data, file, error);
    if (status != WP_OK) {
        wp_file_close(file);
    }
    return status;
}

wp_status wp_data_file_open(const char *folder, const wp_data_file *data, wp_file *file,
                            wp_error *error) {
    return open_data_file(folder, folder, data, file, error);
}

static wp_status read_span(void *context, size_t index, void *scratch, wp_error *error) {
    const reading *job = context;
    wp_need_span span = job->spans[index];
    const wp_need *first = job->needs.items + span.first;
    uint64_t begin = wp_round_down(first->at, WP_BLOCK_BYTES);
    uint64_t size = wp_need_end(&job->needs, first + span.count - 1) - begin;
    WP_TRY(wp_file_read_blocks(&job->files[first->file], begin, scratch, size,
                               wp_round_up(size, WP_BLOCK_BYTES), error));
    return wp_needs_deliver(&job->needs, span, (const char *)scratch + (first->at - begin),
                            job->progress, error);
}

/* Groups the needs of one file, and chooses between the page cache and direct I/O for it. */
static wp_status add_spans(reading *job, size_t first, size_t end, wp_error *error) {
    const wp_need *needs = job->needs.items;
    const wp_file *file = &job->files[needs[first].file];
    uint64_t extent = wp_need_end(&job->needs, &needs[end - 1]) - needs[first].at;
    bool direct = extent >= DIRECT_FROM_BYTES && !wp_file_is_cached(file, needs[first].at, extent);
    uint64_t limit = direct ? DIRECT_SPAN_BYTES : CACHED_SPAN_BYTES;
    wp_file_prefer_direct(file, direct);
    job->any_direct = job->any_direct || direct;
    for (size_t next = first; first < end; first = next) {
        for (next++;
             next < end && needs[next].at <= wp_need_end(&job->needs, &needs[next - 1]) + GAP_BYTES;
             next++) {
            if (needs[next].at != needs[next - 1].at &&
                wp_need_end(&job->needs, &needs[next]) - needs[first].at > limit) {
                break;
            }
        }
        WP_TRY(WP_RESERVE(job->spans, job->span_capacity, job->span_count + 1, error));
        job->spans[job->span_count++] = (wp_need_span){first, next - first};
        job->widest_bytes =
            wp_max(job->widest_bytes, wp_need_end(&job->needs, &needs[next - 1]) - needs[first].at);
    }
    return WP_OK;
}

/* Serves the needs from `*next` on, for as many files as may be open at once. */
static wp_status read_some_files(reading *job, size_t *next, wp_error *error) {
    wp_status status = WP_OK;
    size_t opened[WP_OPEN_FILES];
    size_t opened_count = 0;
    job->span_count = 0;
    while (*next < job->needs.count && opened_count < WP_OPEN_FILES) {
        size_t first = *next;
        size_t file = job->needs.items[first].file;
        while (*next < job->needs.count && job->needs.items[*next].file == file) {
            ++*next;
        }
        if (!job->files[file].path) {
            WP_CHECK(open_data_file(job->folder, job->needs.label, &job->needs.files[file],
                                    &job->files[file], error));
            opened[opened_count++] = file;
        }
        WP_CHECK(add_spans(job, first, *next, error));
    }
    const wp_io *io = job->progress->io;
    wp_work work = {read_span,
                    job,
                    job->span_count,
                    job->any_direct ? wp_threads_for_disk(io) : wp_threads_for_memory(io),
                    job->widest_bytes + 2 * WP_BLOCK_BYTES,
                    job->progress};
    status = wp_parallel(&work, error);
done:
    while (opened_count > 0) {
        wp_file_close(&job->files[opened[--opened_count]]);
    }
    return status;
}

/* Runs the job if `status` is good, and frees it either way. */
static wp_status run(reading *job, wp_status status, wp_error *error) {
    wp_needs_sort(&job->needs);
    for (size_t next = 0; status == WP_OK && next < job->needs.count;) {
        status = read_some_files(job, &next, error);
    }
    for (size_t i = 0; status == WP_CORRUPT && i < job->needs.count; i++) {
        if (job->needs.files[job->needs.items[i].file].size_bytes >= WP_LINK_FROM_BYTES) {
            wp_damage_mark(job->folder);
            break;
        }
    }
    free(job->needs.items);
    free(job->spans);
    return status;
}

wp_status wp_chunks_read(const char *folder, const wp_manifest *manifest, wp_file *files,
                         const wp_read_request *requests, size_t count, wp_progress *progress,
                         wp_error *error) {
    reading job = {
        folder, files, progress,
        .needs = {folder, manifest->files, .chunk_bytes = manifest->summary.chunk_bytes}};
    return run(&job, wp_needs_add_requests(&job.needs, requests, count, error), error);
}

wp_status wp_chunks_serve(const char *folder, wp_file *files, wp_needs *needs,
                          wp_progress *progress, wp_error *error) {
    reading job = {folder, files, progress, .needs = *needs};
    needs->items = NULL;
    needs->count = needs->capacity = 0;
    return run(&job, WP_OK, error);
}

/* Opening checks the header, also of a file that holds only empty tensors and so has no need. */
static wp_status add_file(reading *job, size_t index, wp_error *error) {
    const wp_data_file *data = &job->needs.files[index];
    if (!job->files[index].path && data->size_bytes == data->header_bytes) {
        WP_TRY(open_data_file(job->folder, job->needs.label, data, &job->files[index], error));
        wp_file_close(&job->files[index]);
    }
    return wp_needs_add_file(&job->needs, index, error);
}

wp_status wp_chunks_verify(const char *folder, const char *label, const wp_manifest *manifest,
                           wp_file *files, size_t first, size_t stride, const wp_io *io,
                           wp_error *error) {
    wp_file *closed = files ? NULL : calloc(manifest->file_count + 1, sizeof *closed);
    reading job = {folder, files ? files : closed, &(wp_progress){.io = io},
                   .needs = {label, manifest->files, .chunk_bytes = manifest->summary.chunk_bytes}};
    wp_status status = job.files ? WP_OK : WP_OUT_OF_MEMORY(error);
    for (size_t i = first; status == WP_OK && i < manifest->file_count; i += stride) {
        job.progress->total_bytes +=
            manifest->files[i].size_bytes - manifest->files[i].header_bytes;
        status = add_file(&job, i, error);
    }
    status = run(&job, status, error);
    free(closed);
    return status;
}

wp_status wp_data_file_verify(const char *folder, const wp_data_file *data, wp_progress *progress,
                              wp_error *error) {
    wp_file file = {0};
    reading job = {folder, &file, progress, .needs = {folder, data, .chunk_bytes = WP_CHUNK_BYTES}};
    return run(&job, add_file(&job, 0, error), error);
}
