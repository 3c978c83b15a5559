#include "checkpoint/rebuild.h"

#include "base/error.h"
#include "checkpoint/copier.h"
#include "format/tensor.h"
#include "os/file.h"
#include "os/path.h"

#include <stdlib.h>

typedef struct rebuilding {
    const wp_data_file *data;
    const wp_rebuild_sources *sources;
    wp_file *files; /* closed where one cannot be opened */
    wp_file target;
    bool in_place;
    char *bytes;
    wp_progress *progress;
} rebuilding;

/* The index of the first file that has these bytes, or their count. */
static size_t read_from_files(const rebuilding *job, uint64_t at, uint64_t size, wp_hash hash) {
    size_t i = 0;
    while (i < job->sources->file_count &&
           !(job->files[i].path &&
             wp_file_read(&job->files[i], at, job->bytes, size, NULL) == WP_OK &&
             wp_hash_equal(wp_hash_bytes(job->bytes, size), hash))) {
        i++;
    }
    return i;
}

static wp_status lost(const rebuilding *job, const char *what, wp_error *error) {
    return WP_FAIL(error, WP_CORRUPT, "No whole copy of %s in %s is left.", what,
                   job->sources->files[0].text);
}

static wp_status read_from_live(const rebuilding *job, const wp_piece *piece, uint64_t at,
                                uint64_t size, wp_error *error) {
    const wp_leaves *live = job->sources->live;
    size_t leaf = live ? wp_table_get(&live->by_name, piece->name, strlen(piece->name)) : WP_ABSENT;
    if (leaf == WP_ABSENT) {
        return lost(job, piece->name, error);
    }
    const wp_tensor *tensor = live->items[leaf].node->tensor;
    wp_piece whole = {piece->name, *tensor, .size_bytes = wp_tensor_bytes(tensor)};
    uint64_t from = piece->first_byte + at;
    bool fits = piece->is_cut ? tensor->dtype == piece->tensor.dtype &&
                                    wp_within(from, size, whole.size_bytes)
                              : whole.size_bytes == piece->size_bytes;
    if (!fits) {
        return lost(job, piece->name, error);
    }
    wp_copier copier = {0};
    wp_status status = wp_copier_add(&copier, &(wp_data_file){.pieces = &whole, .piece_count = 1},
                                     from, from + size, WP_PICK_ALL, job->bytes, error);
    WP_TRY(wp_copier_run(&copier, status, job->progress, error));
    return wp_hash_equal(wp_hash_bytes(job->bytes, size), piece->hashes[at / WP_CHUNK_BYTES])
               ? WP_OK
               : lost(job, piece->name, error);
}

static wp_status write_header(const rebuilding *job, wp_error *error) {
    wp_buffer header = {0};
    wp_status status = wp_data_file_header(job->data, &header, error);
    if (status == WP_OK) {
        status = wp_hash_equal(wp_hash_bytes(header.data, header.size), job->data->header_hash)
                     ? wp_file_write(&job->target, 0, header.data, header.size, error)
                     : lost(job, "the header", error);
    }
    wp_buffer_free(&header);
    return status;
}

static wp_status write_piece(const rebuilding *job, const wp_piece *piece, wp_error *error) {
    for (uint64_t at = 0; at < piece->size_bytes; at += WP_CHUNK_BYTES) {
        uint64_t size = wp_min(WP_CHUNK_BYTES, piece->size_bytes - at);
        size_t source =
            read_from_files(job, piece->offset + at, size, piece->hashes[at / WP_CHUNK_BYTES]);
        WP_TRY(source == job->sources->file_count ? read_from_live(job, piece, at, size, error)
                                                  : WP_OK);
        if (!job->in_place || source != job->sources->damaged) {
            WP_TRY(wp_file_write(&job->target, piece->offset + at, job->bytes, size, error));
        }
        WP_TRY(wp_progress_poll(job->progress, error));
    }
    return WP_OK;
}

wp_status wp_rebuild_path(wp_path *out, const char *directory, int rank, wp_error *error) {
    return wp_path_format(out, error, "%s/" WP_COPY_PREFIX "%d", directory, rank);
}

wp_status wp_rebuild(const wp_data_file *data, const wp_rebuild_sources *sources,
                     const char *target, wp_progress *progress, wp_error *error) {
    wp_status status = WP_OK;
    rebuilding job = {data,
                      sources,
                      calloc(sources->file_count, sizeof(wp_file)),
                      .bytes = malloc(WP_CHUNK_BYTES),
                      .in_place = !target,
                      .progress = progress};
    WP_CHECK(job.files && job.bytes ? WP_OK : WP_OUT_OF_MEMORY(error));
    for (size_t i = 0; i < sources->file_count; i++) {
        status = wp_file_open(&job.files[i], sources->files[i].text, error);
        WP_CHECK(status == WP_NO_MEMORY ? status : WP_OK);
    }
    WP_CHECK(target ? wp_path_remove(target, error) : WP_OK);
    WP_CHECK(target
                 ? wp_file_create(&job.target, target, error)
                 : wp_file_open_shared(&job.target, sources->files[sources->damaged].text, error));
    WP_CHECK(write_header(&job, error));
    for (size_t i = 0; i < data->piece_count; i++) {
        WP_CHECK(write_piece(&job, &data->pieces[i], error));
    }
    WP_CHECK(wp_file_truncate(&job.target, data->size_bytes, error));
    status = wp_file_finish(&job.target, error);
done:
    wp_file_close(&job.target);
    if (status != WP_OK && target) {
        (void)wp_path_remove(target, NULL);
    }
    for (size_t i = 0; job.files && i < sources->file_count; i++) {
        wp_file_close(&job.files[i]);
    }
    free(job.files);
    free(job.bytes);
    return status;
}

wp_status wp_rebuild_install(const char *copy, const char *path, wp_error *error) {
    wp_status status = wp_access_inherit(path, copy, error);
    status = status == WP_OK ? wp_path_rename(copy, path, error) : status;
    if (status != WP_OK) {
        (void)wp_path_remove(copy, NULL);
    }
    return status;
}
