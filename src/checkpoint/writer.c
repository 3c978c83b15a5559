#include "checkpoint/writer.h"

#include "base/error.h"
#include "format/tensor.h"
#include "os/file.h"

#include <stdlib.h>

#define UNIT_BYTES (4 * WP_MIB)
#define UNIT_ROOM_BYTES (UNIT_BYTES + 2 * WP_BLOCK_BYTES)
enum { WINDOW_UNITS = 8, FILES_AT_ONCE = 32 };

/* A run of whole chunks. Chunks follow tensors and not disk blocks, so a unit writes from the block
 * boundary before its beginning to the one before its end, and the last unit also writes the tail.
 */
typedef struct unit {
    wp_packed_file *packed;
    const wp_file *file;
    uint64_t begin;
    uint64_t end;
    char *blocks; /* its bytes from the boundary before `begin`, if they lie ready */
    atomic_bool hashed;
} unit;

typedef struct pass {
    const wp_previous_files *previous_files; /* set to compare, and NULL to write */
    bool surveying; /* with `previous_files`: to hash all, and compare nothing */
    wp_progress *progress;
    unit *units;
    size_t count;
    size_t capacity;
    size_t running; /* the count when the threads started */
    bool needs_scratch;
    wp_windows windows;
} pass;

static uint64_t block_before(uint64_t offset) {
    return wp_round_down(offset, WP_BLOCK_BYTES);
}

/* The end of the chunk that begins at `at`. Moves `piece` on to the one that holds it. */
static uint64_t chunk_end(const wp_piece **piece, uint64_t at) {
    while ((*piece)->offset + (*piece)->size_bytes <= at) {
        ++*piece;
    }
    return wp_min(at + WP_CHUNK_BYTES, (*piece)->offset + (*piece)->size_bytes);
}

static void await_blocks(const unit *item) {
    if (item->packed->staged) {
        wp_gate_wait(item->packed->filling,
                     (uintptr_t)item->blocks + (item->end - block_before(item->begin)));
    }
}

static void hash_chunk(const wp_piece *piece, uint64_t at, uint64_t end, const char *bytes) {
    unsigned holds = WP_FINITE;
    piece->hashes[(at - piece->offset) / WP_CHUNK_BYTES] =
        wp_hash_values(piece->tensor.dtype, bytes, end - at, &holds);
    __atomic_fetch_or((unsigned *)&piece->holds, holds, __ATOMIC_RELAXED);
}

static wp_status compare_unit(void *context, size_t index, void *scratch, wp_error *error) {
    const pass *job = context;
    const unit *item = &job->units[index];
    const wp_data_file *data = item->packed->data;
    const wp_piece *piece = data->pieces + wp_file_piece_at(data, item->begin);
    (void)error;
    await_blocks(item);
    for (uint64_t at = item->begin, end; at < item->end && !item->packed->differs; at = end) {
        end = chunk_end(&piece, at);
        const char *bytes = scratch;
        if (item->blocks) {
            bytes = item->blocks + (at - block_before(item->begin));
        } else if (wp_tensor_is_contiguous(&piece->tensor)) {
            bytes = (const char *)piece->tensor.data + (at - piece->offset);
        } else {
            wp_tensor_gather(&piece->tensor, at - piece->offset, end - at, scratch);
        }
        if (job->surveying) {
            hash_chunk(piece, at, end, bytes);
            continue;
        }
        const wp_past_piece *past = wp_previous_piece(job->previous_files, piece);
        size_t chunk = (at - piece->offset) / WP_CHUNK_BYTES;
        piece->hashes[chunk] = wp_hash_bytes(bytes, end - at);
        if (!past || !wp_hash_equal(piece->hashes[chunk], past->hashes[chunk])) {
            item->packed->differs = true;
        }
    }
    return WP_OK;
}

static void hash_unit(unit *item, const char *blocks) {
    const wp_data_file *data = item->packed->data;
    const wp_piece *piece = data->pieces + wp_file_piece_at(data, item->begin);
    if (atomic_exchange(&item->hashed, true)) {
        return;
    }
    for (uint64_t at = item->begin, end; at < item->end; at = end) {
        end = chunk_end(&piece, at);
        hash_chunk(piece, at, end, blocks + (at - block_before(item->begin)));
    }
}

/* The disk starts on the staging area while training still waits for the rest to be copied. Hashing
 * would slow that copy, so it is left to a second round of tasks. Otherwise it follows the write,
 * which then does not wait for it. */
static wp_status write_unit(void *context, size_t index, void *scratch, wp_error *error) {
    const pass *job = context;
    unit *item = &job->units[index % job->running];
    const wp_packed_file *packed = item->packed;
    uint64_t first = block_before(item->begin);
    uint64_t last = block_before(item->end);
    char *blocks = item->blocks ? item->blocks : scratch;
    await_blocks(item);
    if (index >= job->running) {
        if (packed->staged) {
            hash_unit(item, blocks);
        }
        return WP_OK;
    }
    if (!item->blocks) {
        wp_file_gather(packed->data, first, item->end, blocks);
    }
    if (item->end == packed->data->size_bytes) {
        last = wp_round_up(item->end, WP_BLOCK_BYTES);
        memset(blocks + (item->end - first), 0, last - item->end);
    }
    WP_TRY(wp_file_write(item->file, first, blocks, last - first, error));
    if (!packed->staged || packed->filling->level == WP_GATE_OPEN) {
        hash_unit(item, blocks);
    }
    job->progress->done_bytes += item->end - item->begin;
    return WP_OK;
}

static wp_status run_units(pass *job, wp_error *error) {
    const wp_io *io = job->progress->io;
    int threads = (int)wp_min(wp_threads_for_disk(io), job->count);
    wp_work work = {write_unit, job, 2 * job->count, threads, 0, job->progress};
    work.scratch_bytes = job->needs_scratch ? UNIT_ROOM_BYTES : 0;
    if (job->previous_files) {
        work = (wp_work){compare_unit,
                         job,
                         job->count,
                         wp_threads_for_memory(io),
                         job->needs_scratch ? WP_CHUNK_BYTES : 0,
                         job->progress};
    }
    job->running = job->count;
    job->count = 0;
    job->needs_scratch = false;
    return wp_parallel(&work, error);
}

/* The end of so many units from `at`, or of the file. */
static uint64_t units_end(const wp_data_file *data, uint64_t at, size_t units) {
    const wp_piece *piece = data->pieces + wp_file_piece_at(data, at);
    for (size_t i = 0; i < units; i++) {
        uint64_t begin = at;
        while (at < data->size_bytes && chunk_end(&piece, at) - begin <= UNIT_BYTES) {
            at = chunk_end(&piece, at);
        }
    }
    return at;
}

/* Adds the unit that begins at `*at`, and moves that past it. */
static wp_status add_unit(pass *job, wp_packed_file *packed, const wp_file *file, uint64_t *at,
                          wp_error *error) {
    const wp_data_file *data = packed->data;
    unit item = {packed, file, *at, units_end(data, *at, 1), NULL, false};
    if (packed->staged) {
        item.blocks = packed->staged + (block_before(*at) - data->header_bytes);
    }
    job->needs_scratch = job->needs_scratch || (!packed->staged && !packed->indirect);
    WP_TRY(WP_RESERVE(job->units, job->capacity, job->count + 1, error));
    job->units[job->count++] = item;
    *at = item.end;
    return WP_OK;
}

static wp_status start_fetch(pass *job, const wp_data_file *data, uint64_t begin, uint64_t end,
                             char *window, wp_error *error) {
    wp_copier copier = {.windows = &job->windows};
    wp_status status = wp_copier_add(&copier, data, begin, end, WP_PICK_ALL,
                                     window + (begin - block_before(begin)), error);
    return wp_copier_run(&copier, status, job->progress, error);
}

/* Only the calling thread may fetch WP_INDIRECT tensors, so it fills a window for the others. Each
 * byte is fetched once and in order, which is all that a compressed source can do cheaply. */
static wp_status run_windows(pass *job, wp_packed_file *packed, const wp_file *file,
                             wp_error *error) {
    const wp_data_file *data = packed->data;
    wp_windows *windows = &job->windows;
    WP_TRY(wp_windows_open(windows, job->progress->io, WINDOW_UNITS * UNIT_ROOM_BYTES, error));
    uint64_t at = data->header_bytes;
    /* A comparison mostly ends in its first unit. */
    bool is_trial = job->previous_files != NULL;
    bool started = false;
    for (; at < data->size_bytes && !(job->previous_files && packed->differs); is_trial = false) {
        uint64_t base = block_before(at);
        uint64_t end = units_end(data, at, is_trial ? 1 : WINDOW_UNITS);
        WP_TRY(started ? WP_OK : start_fetch(job, data, at, end, windows->current, error));
        WP_TRY(wp_windows_finish(windows, error));
        started = windows->other != windows->current && !is_trial;
        WP_TRY(started ? start_fetch(job, data, end, units_end(data, end, WINDOW_UNITS),
                                     windows->other, error)
                       : WP_OK);
        while (at < end) {
            char *blocks = windows->current + (block_before(at) - base);
            WP_TRY(add_unit(job, packed, file, &at, error));
            job->units[job->count - 1].blocks = blocks;
        }
        WP_TRY(run_units(job, error));
        memmove(windows->other, windows->current + (block_before(at) - base),
                at - block_before(at));
        wp_windows_swap(windows);
    }
    return wp_windows_finish(windows, error);
}

/* `files` is NULL to compare. */
static wp_status run_files(pass *job, wp_packed_file *const *packed_files, const wp_file *files,
                           size_t count, wp_error *error) {
    for (size_t i = 0; i < count; i++) {
        const wp_data_file *data = packed_files[i]->data;
        const wp_file *file = files ? &files[i] : NULL;
        if (packed_files[i]->indirect && !packed_files[i]->staged) {
            WP_TRY(run_units(job, error));
            WP_TRY(run_windows(job, packed_files[i], file, error));
            continue;
        }
        for (uint64_t at = data->header_bytes; at < data->size_bytes;) {
            WP_TRY(add_unit(job, packed_files[i], file, &at, error));
        }
    }
    return run_units(job, error);
}

bool wp_writer_sees_change(const wp_packed_file *packed, const wp_previous_files *previous_files) {
    const wp_data_file *data = packed->data;
    size_t first = wp_file_piece_at(data, data->header_bytes);
    if (first == data->piece_count) {
        return false;
    }
    const wp_piece *piece = &data->pieces[first];
    if (piece->tensor.flags & WP_INDIRECT || !wp_tensor_is_contiguous(&piece->tensor)) {
        return false;
    }
    const wp_past_piece *past = wp_previous_piece(previous_files, piece);
    wp_hash hash = wp_hash_bytes(piece->tensor.data, wp_min(piece->size_bytes, WP_CHUNK_BYTES));
    return !past || !wp_hash_equal(hash, past->hashes[0]);
}

wp_status wp_writer_compare(wp_packed_file *const *packed_files, size_t count,
                            const wp_previous_files *previous_files, wp_progress *progress,
                            wp_error *error) {
    static const wp_previous_files none;
    pass job = {.previous_files = previous_files ? previous_files : &none,
                .surveying = !previous_files,
                .progress = progress};
    wp_status status = run_files(&job, packed_files, NULL, count, error);
    for (size_t i = 0; i < count; i++) {
        packed_files[i]->compared = status == WP_OK;
    }
    free(job.units);
    wp_windows_free(&job.windows);
    return status;
}

static wp_status begin_file(const wp_packed_file *packed, const char *folder, wp_file *file,
                            wp_error *error) {
    wp_path path;
    WP_TRY(wp_path_join(&path, folder, packed->data->name, error));
    WP_TRY(wp_file_create(file, path.text, error));
    /* With the space in place, direct writes do not extend the file and so run side by side. */
    WP_TRY(wp_file_reserve(file, wp_round_up(packed->data->size_bytes, WP_BLOCK_BYTES), error));
    WP_TRY(wp_file_write(file, 0, packed->header.data, packed->header.size, error));
    wp_file_prefer_direct(file, true);
    return WP_OK;
}

/* Closing frees memory, for which the C library would map a heap for each thread. */
static wp_status sync_file(void *files, size_t index, void *scratch, wp_error *error) {
    (void)scratch;
    return wp_file_sync((wp_file *)files + index, error);
}

static wp_status write_some(pass *job, wp_packed_file *const *packed_files, size_t count,
                            const char *folder, wp_error *error) {
    wp_status status = WP_OK;
    wp_file files[FILES_AT_ONCE] = {0};
    for (size_t i = 0; i < count; i++) {
        WP_CHECK(begin_file(packed_files[i], folder, &files[i], error));
    }
    WP_CHECK(run_files(job, packed_files, files, count, error));
    for (size_t i = 0; i < count; i++) {
        WP_CHECK(wp_file_truncate(&files[i], packed_files[i]->data->size_bytes, error));
    }
    /* Syncs that arrive together share one journal commit and one flush. */
    wp_work syncs = {sync_file, files, count, wp_threads_for_disk(job->progress->io), 0, NULL};
    WP_CHECK(wp_parallel(&syncs, error));
    for (size_t i = 0; i < count; i++) {
        WP_CHECK(wp_file_close_written(&files[i], error));
        packed_files[i]->done = true;
    }
done:
    for (size_t i = 0; i < count; i++) {
        wp_file_close(&files[i]);
    }
    return status;
}

wp_status wp_writer_write(wp_packed_file *const *packed_files, size_t count, const char *folder,
                          wp_progress *progress, wp_error *error) {
    wp_status status = WP_OK;
    pass job = {.progress = progress};
    for (size_t i = 0; i < count; i++) {
        progress->total_bytes += wp_packed_bytes(packed_files[i]);
    }
    for (size_t i = 0; status == WP_OK && i < count; i += FILES_AT_ONCE) {
        status =
            write_some(&job, packed_files + i, wp_min(count - i, FILES_AT_ONCE), folder, error);
    }
    free(job.units);
    wp_windows_free(&job.windows);
    return status;
}
