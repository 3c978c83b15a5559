#include "checkpoint/repack.h"

#include "checkpoint/packing.h"
#include "os/file.h"

#include <stdlib.h>

wp_status wp_repack_lay_out(wp_data_file *file, wp_arena *arena, wp_repacking *out,
                            wp_error *error) {
    wp_status status = WP_OK;
    wp_buffer header = {0};
    WP_TRY(WP_ALLOCATE(arena, out->source_offsets, file->piece_count, error));
    file->header_bytes = file->size_bytes = 0;
    for (size_t i = 0; i < file->piece_count; i++) {
        out->source_offsets[i] = file->pieces[i].offset;
        file->pieces[i].offset = file->size_bytes;
        file->size_bytes += file->pieces[i].size_bytes;
    }
    WP_CHECK(wp_data_file_header(file, &header, error));
    file->header_bytes = header.size;
    file->header_hash = wp_hash_bytes(header.data, header.size);
    file->size_bytes += header.size;
    for (size_t i = 0; i < file->piece_count; i++) {
        file->pieces[i].offset += header.size;
    }
    out->header = wp_arena_copy(arena, header.data, header.size);
    status = out->header ? WP_OK : WP_OUT_OF_MEMORY(error);
done:
    wp_buffer_free(&header);
    return status;
}

static wp_status copy_piece(const wp_file *from, uint64_t offset, const wp_file *to,
                            const wp_piece *piece, char *room, wp_progress *progress,
                            wp_error *error) {
    for (uint64_t at = 0; at < piece->size_bytes; at += WP_CHUNK_BYTES) {
        size_t size = wp_min(WP_CHUNK_BYTES, piece->size_bytes - at);
        WP_TRY(wp_progress_poll(progress, error));
        WP_TRY(wp_file_read(from, offset + at, room, size, error));
        if (!wp_hash_equal(wp_hash_bytes(room, size), piece->hashes[at / WP_CHUNK_BYTES])) {
            return WP_FAIL(error, WP_CORRUPT, "%s: %s is damaged.", from->path, piece->name);
        }
        WP_TRY(wp_file_write(to, piece->offset + at, room, size, error));
        progress->done_bytes += size;
    }
    return WP_OK;
}

wp_status wp_repack_write(const wp_data_file *file, const wp_repacking *repacking,
                          const char *source, const char *path, wp_progress *progress,
                          wp_error *error) {
    wp_status status = WP_OK;
    wp_file from = {0};
    wp_file to = {0};
    char *room = malloc(WP_CHUNK_BYTES);
    WP_CHECK(room ? WP_OK : WP_OUT_OF_MEMORY(error));
    WP_CHECK(wp_file_open(&from, source, error));
    WP_CHECK(wp_file_create(&to, path, error));
    WP_CHECK(wp_file_write(&to, 0, repacking->header, file->header_bytes, error));
    for (size_t i = 0; i < file->piece_count; i++) {
        WP_CHECK(copy_piece(&from, repacking->source_offsets[i], &to, &file->pieces[i], room,
                            progress, error));
    }
    status = wp_file_finish(&to, error);
done:
    wp_file_close(&from);
    wp_file_close(&to);
    free(room);
    return status;
}
