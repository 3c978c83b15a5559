#include "checkpoint/chunks.h"

#include "base/checked.h"
#include "base/error.h"
#include "checkpoint/catalog.h"
#include "format/stored.h"
#include "format/tree.h"

#include <inttypes.h>
#include <stdlib.h>

/* A disk is fastest with large requests. Cached bytes should stay in the core's cache from the
 * read, through the hash, to the copy. */
#define DIRECT_SPAN_BYTES (4 * WP_MIB)
#define CACHED_SPAN_BYTES (256 * WP_KIB)
#define DIRECT_FROM_BYTES (2 * WP_MIB)
#define GAP_BYTES (64 * WP_KIB)

/* One chunk, and one target that needs it. */
typedef struct need {
    size_t file;
    uint64_t at; /* in the file */
    const wp_piece *piece;
    const wp_read_request *request; /* NULL to check it only */
} need;

/* Needs that one system call serves. */
typedef struct span {
    size_t first;
    size_t count;
} span;

typedef struct reading {
    const char *folder;
    const char *label; /* for messages about damage */
    const wp_data_file *data;
    wp_file *files;
    uint64_t chunk_bytes;
    wp_progress *progress;
    need *needs;
    size_t need_count;
    size_t need_capacity;
    span *spans;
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
    if (status == WP_OK &&
        !wp_hash_equal(wp_hash_bytes(header, data->header_bytes), data->header_hash)) {
        status = WP_FAIL(error, WP_CORRUPT, "%s: the header of %s is damaged.", folder, data->name);
    }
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

static uint64_t need_end(const reading *job, const need *item) {
    return wp_min(item->at + job->chunk_bytes, item->piece->offset + item->piece->size_bytes);
}

static wp_status read_span(void *context, size_t index, void *scratch, wp_error *error) {
    const reading *job = context;
    const need *needs = job->needs + job->spans[index].first;
    size_t count = job->spans[index].count;
    uint64_t begin = wp_round_down(needs->at, WP_BLOCK_BYTES);
    uint64_t size = need_end(job, &needs[count - 1]) - begin;
    WP_TRY(wp_file_read_blocks(&job->files[needs->file], begin, scratch, size,
                               wp_round_up(size, WP_BLOCK_BYTES), error));
    for (size_t i = 0; i < count; i++) {
        const wp_piece *piece = needs[i].piece;
        const char *bytes = (const char *)scratch + (needs[i].at - begin);
        uint64_t offset = needs[i].at - piece->offset;
        uint64_t end = need_end(job, &needs[i]);
        bool checked = i > 0 && needs[i - 1].at == needs[i].at;
        if (!checked && !wp_hash_equal(wp_hash_bytes(bytes, end - needs[i].at),
                                       piece->hashes[offset / job->chunk_bytes])) {
            return WP_FAIL(error, WP_CORRUPT,
                           "%s: %s is damaged (%s, bytes %" PRIu64 "-%" PRIu64 ").", job->label,
                           piece->name, job->data[needs->file].name, needs[i].at, end - 1);
        }
        if (needs[i].request) {
            wp_read_request_fill(needs[i].request, &piece->tensor, offset, bytes,
                                 end - needs[i].at);
        }
        job->progress->done_bytes += end - needs[i].at;
    }
    return WP_OK;
}

/* Groups the needs of one file, and chooses between the page cache and direct I/O for it. */
static wp_status add_spans(reading *job, size_t first, size_t end, wp_error *error) {
    const need *needs = job->needs;
    const wp_file *file = &job->files[needs[first].file];
    uint64_t extent = need_end(job, &needs[end - 1]) - needs[first].at;
    bool direct = extent >= DIRECT_FROM_BYTES && !wp_file_is_cached(file, needs[first].at, extent);
    uint64_t limit = direct ? DIRECT_SPAN_BYTES : CACHED_SPAN_BYTES;
    wp_file_prefer_direct(file, direct);
    job->any_direct = job->any_direct || direct;
    for (size_t next = first; first < end; first = next) {
        for (next++; next < end && needs[next].at <= need_end(job, &needs[next - 1]) + GAP_BYTES;
             next++) {
            if (needs[next].at != needs[next - 1].at &&
                need_end(job, &needs[next]) - needs[first].at > limit) {
                break;
            }
        }
        WP_TRY(WP_RESERVE(job->spans, job->span_capacity, job->span_count + 1, error));
        job->spans[job->span_count++] = (span){first, next - first};
        job->widest_bytes =
            wp_max(job->widest_bytes, need_end(job, &needs[next - 1]) - needs[first].at);
    }
    return WP_OK;
}

/* Serves the needs from `*next` on, for as many files as may be open at once. */
static wp_status read_some_files(reading *job, size_t *next, wp_error *error) {
    wp_status status = WP_OK;
    size_t opened[WP_OPEN_FILES];
    size_t opened_count = 0;
    job->span_count = 0;
    while (*next < job->need_count && opened_count < WP_OPEN_FILES) {
        size_t first = *next;
        size_t file = job->needs[first].file;
        while (*next < job->need_count && job->needs[*next].file == file) {
            ++*next;
        }
        if (!job->files[file].path) {
            WP_CHECK(open_data_file(job->folder, job->label, &job->data[file], &job->files[file],
                                    error));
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

static int compare_needs(const void *left, const void *right) {
    const need *a = left;
    const need *b = right;
    return a->file != b->file ? WP_ORDER(a->file, b->file) : WP_ORDER(a->at, b->at);
}

/* Runs the job if `status` is good, and frees it either way. */
static wp_status run(reading *job, wp_status status, wp_error *error) {
    if (status == WP_OK && job->need_count) {
        qsort(job->needs, job->need_count, sizeof *job->needs, compare_needs);
    }
    for (size_t next = 0; status == WP_OK && next < job->need_count;) {
        status = read_some_files(job, &next, error);
    }
    for (size_t i = 0; status == WP_CORRUPT && i < job->need_count; i++) {
        if (job->data[job->needs[i].file].size_bytes >= WP_LINK_FROM_BYTES) {
            wp_damage_mark(job->folder);
            break;
        }
    }
    free(job->needs);
    free(job->spans);
    return status;
}

static wp_status add_needs(reading *job, size_t file, const wp_piece *piece,
                           const wp_read_request *request, wp_error *error) {
    uint64_t begin = 0;
    uint64_t end = piece->size_bytes;
    if (request && !wp_read_request_range(request, &piece->tensor, &begin, &end)) {
        return WP_OK;
    }
    for (uint64_t at = wp_round_down(begin, job->chunk_bytes); at < end; at += job->chunk_bytes) {
        WP_TRY(WP_RESERVE(job->needs, job->need_capacity, job->need_count + 1, error));
        job->needs[job->need_count++] = (need){file, piece->offset + at, piece, request};
    }
    return WP_OK;
}

wp_status wp_chunks_read(const char *folder, const wp_manifest *manifest, wp_file *files,
                         const wp_read_request *requests, size_t count, wp_progress *progress,
                         wp_error *error) {
    wp_status status = WP_OK;
    reading job = {folder,
                   folder,
                   manifest->files,
                   files,
                   manifest->summary.chunk_bytes,
                   .progress = progress};
    for (size_t i = 0; i < count; i++) {
        const wp_stored *stored = requests[i].entry->node->tensor->data;
        for (const wp_shard *shard = stored->shards; shard && status == WP_OK;
             shard = shard->next) {
            status = add_needs(&job, shard->file, shard->piece, &requests[i], error);
        }
    }
    return run(&job, status, error);
}

/* Opening checks the header, also of a file that holds only empty tensors and so has no need. */
static wp_status add_file(reading *job, size_t index, wp_error *error) {
    const wp_data_file *data = &job->data[index];
    if (!job->files[index].path && data->size_bytes == data->header_bytes) {
        WP_TRY(open_data_file(job->folder, job->label, data, &job->files[index], error));
        wp_file_close(&job->files[index]);
    }
    for (size_t i = 0; i < data->piece_count; i++) {
        WP_TRY(add_needs(job, index, &data->pieces[i], NULL, error));
    }
    return WP_OK;
}

wp_status wp_chunks_verify(const char *folder, const char *label, const wp_manifest *manifest,
                           wp_file *files, size_t first, size_t stride, const wp_io *io,
                           wp_error *error) {
    wp_file *closed = files ? NULL : calloc(manifest->file_count + 1, sizeof *closed);
    reading job = {folder,
                   label,
                   manifest->files,
                   files ? files : closed,
                   manifest->summary.chunk_bytes,
                   .progress = &(wp_progress){.io = io}};
    wp_status status = job.files ? WP_OK : WP_OUT_OF_MEMORY(error);
    for (size_t i = first; status == WP_OK && i < manifest->file_count; i += stride) {
        job.progress->total_bytes += job.data[i].size_bytes - job.data[i].header_bytes;
        status = add_file(&job, i, error);
    }
    status = run(&job, status, error);
    free(closed);
    return status;
}

wp_status wp_data_file_verify(const char *folder, const wp_data_file *data, wp_progress *progress,
                              wp_error *error) {
    wp_file file = {0};
    reading job = {folder, folder, data, &file, WP_CHUNK_BYTES, .progress = progress};
    return run(&job, add_file(&job, 0, error), error);
}
