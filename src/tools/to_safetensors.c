/* Writes one safetensors file, or shards with the index that transformers reads. */
#include "base/checked.h"
#include "base/error.h"
#include "format/json.h"
#include "format/safetensors.h"
#include "source/common/foreign.h"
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

/* A tensor is never split, so one that is over the size gets a shard to itself. */
static size_t shard_end(const wp_conversion *job, size_t first) {
    uint64_t size = result_bytes(job->tensors[first]);
    size_t end = first + 1;
    while (end < job->count &&
           (size += result_bytes(job->tensors[end])) <= job->options.shard_bytes) {
        end++;
    }
    return end;
}

wp_status wp_fill_shards(wp_conversion *job, const char *folder, wp_error *error) {
    size_t shards = 0;
    for (size_t first = 0; first < job->count; first = shard_end(job, first)) {
        shards++;
    }
    wp_buffer index = {0};
    wp_file file = {0};
    wp_path path;
    wp_status status;
    wp_buffer_text(&index, "{\n  \"metadata\": {\n    \"total_size\": ");
    wp_buffer_integer(&index, (int64_t)job->pieces.progress.total_bytes);
    wp_buffer_text(&index, "\n  },\n  \"weight_map\": {");
    for (size_t first = 0, number = 1; first < job->count; number++) {
        size_t end = shard_end(job, first);
        WP_CHECK(wp_path_format(&path, error, "%s/model-%05zu-of-%05zu.safetensors", folder, number,
                                shards));
        for (size_t i = first; i < end; i++) {
            wp_buffer_text(&index, i ? ",\n    " : "\n    ");
            wp_json_write_string(&index, job->tensors[i]->pair.target_name);
            wp_buffer_printf(&index, ": \"%s\"", wp_path_name(path.text));
        }
        WP_CHECK(wp_file_create(&file, path.text, error));
        WP_CHECK(write_part(job, job->tensors + first, end - first, &file, error));
        WP_CHECK(wp_file_finish(&file, error));
        first = end;
    }
    wp_buffer_text(&index, "\n  }\n}\n");
    WP_CHECK(wp_buffer_check(&index, error));
    WP_CHECK(wp_path_join(&path, folder, WP_SHARD_INDEX, error));
    status = wp_file_store(path.text, index.data, index.size, error);
done:
    wp_file_close(&file);
    wp_buffer_free(&index);
    return status;
}

const char *wp_safetensors_name_problem(const char *name) {
    if (strlen(name) > WP_FOREIGN_MAX_NAME_BYTES) {
        return "the name is too long";
    }
    return strcmp(name, "__metadata__") == 0 ? "that name is reserved" : NULL;
}
