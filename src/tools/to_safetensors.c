/* Writes one safetensors file, or shards with the index that transformers reads. */
#include "base/checked.h"
#include "base/error.h"
#include "format/json.h"
#include "format/safetensors.h"
#include "source/common/foreign.h"
#include "tools/shard_folder.h"
#include "tools/writers.h"

#include <stdlib.h>
#include <string.h>
#include <zlib.h>

enum { HEADER_ALIGNMENT = 64 };

wp_status wp_write_tensor(wp_conversion *job, const wp_move *move, const wp_file *file,
                          uint64_t offset, uint32_t *crc, wp_error *error) {
    wp_piece_reader *pieces = &job->pieces;
    wp_tensor result = wp_move_result(move);
    uint64_t size = 0;
    for (uint64_t done = 0; done < wp_tensor_bytes(&result); done += size) {
        WP_TRY(
            wp_piece_reader_next(pieces, move, done, pieces->piece, WP_PIECE_BYTES, &size, error));
        WP_TRY(wp_file_write(file, offset + done, pieces->piece, size, error));
        if (crc) {
            *crc = (uint32_t)crc32_z(*crc, (const Bytef *)pieces->piece, size);
        }
        pieces->progress.done_bytes += size;
        WP_TRY(wp_progress_poll(&pieces->progress, error));
    }
    return WP_OK;
}

static uint64_t result_bytes(const wp_move *move) {
    wp_tensor result = wp_move_result(move);
    return wp_tensor_bytes(&result);
}

/* The data has no gaps, so only this order keeps every tensor aligned for those who map the file.
 */
static int compare_widest_first(const void *left, const void *right) {
    const wp_move *a = *(const wp_move *const *)left;
    const wp_move *b = *(const wp_move *const *)right;
    size_t a_bytes = wp_dtype_bytes(a->pair.dtype);
    size_t b_bytes = wp_dtype_bytes(b->pair.dtype);
    return a_bytes != b_bytes ? WP_ORDER(b_bytes, a_bytes) : WP_ORDER(a, b);
}

static wp_status write_part(wp_conversion *job, const wp_move **moves, size_t count,
                            const wp_file *file, wp_error *error) {
    wp_buffer header = {0};
    wp_status status;
    qsort((void *)moves, count, sizeof *moves, compare_widest_first);
    /* transformers refuses a file whose metadata names no format. */
    wp_safetensors_begin(&header, "{\"format\":\"pt\"}");
    uint64_t offset = 0;
    for (size_t i = 0; i < count; i++) {
        wp_tensor result = wp_move_result(moves[i]);
        wp_safetensors_add(&header, moves[i]->pair.target_name, &result, offset);
        offset += wp_tensor_bytes(&result);
    }
    WP_CHECK(wp_safetensors_end(&header, HEADER_ALIGNMENT, error));
    WP_CHECK(wp_file_reserve(file, header.size + offset, error));
    WP_CHECK(wp_file_write(file, 0, header.data, header.size, error));
    offset = header.size;
    for (size_t i = 0; i < count; i++) {
        WP_CHECK(wp_write_tensor(job, moves[i], file, offset, NULL, error));
        offset += result_bytes(moves[i]);
    }
done:
    wp_buffer_free(&header);
    return status;
}

wp_status wp_fill_safetensors(wp_conversion *job, const wp_file *file, wp_error *error) {
    return write_part(job, job->tensors, job->count, file, error);
}

static wp_shard_tensor describe(const void *context, size_t index) {
    const wp_move *move = ((const wp_conversion *)context)->tensors[index];
    return (wp_shard_tensor){move->pair.target_name, result_bytes(move)};
}

static wp_status write_shard(void *context, const char *folder, const char *name, size_t first,
                             size_t count, wp_error *error) {
    wp_conversion *job = context;
    wp_path path;
    wp_file file = {0};
    WP_TRY(wp_path_join(&path, folder, name, error));
    WP_TRY(wp_file_create(&file, path.text, error));
    wp_status status = write_part(job, job->tensors + first, count, &file, error);
    status = status == WP_OK ? wp_file_finish(&file, error) : status;
    wp_file_close(&file);
    return status;
}

wp_status wp_fill_shards(wp_conversion *job, const char *folder, wp_error *error) {
    const wp_sharding sharding = {
        job,      job->count, job->options.shard_bytes, job->pieces.progress.total_bytes,
        describe, write_shard};
    return wp_sharding_write(&sharding, folder, error);
}

const char *wp_safetensors_name_problem(const char *name) {
    if (strlen(name) > WP_FOREIGN_MAX_NAME_BYTES) {
        return "the name is too long";
    }
    return strcmp(name, "__metadata__") == 0 ? "that name is reserved" : NULL;
}
