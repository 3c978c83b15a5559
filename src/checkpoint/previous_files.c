#include "checkpoint/previous_files.h"

#include "base/error.h"
#include "checkpoint/cutting.h"
#include "format/tensor.h"

static const wp_past_piece *namesake(const wp_previous_files *previous_files, const char *name) {
    size_t at = wp_table_get(&previous_files->pieces_by_name, name, strlen(name));
    return at == WP_ABSENT ? NULL : &previous_files->pieces[at];
}

const wp_past_piece *wp_previous_tensor(const wp_previous_files *previous_files, const char *name,
                                        uint64_t size_bytes) {
    const wp_past_piece *past = namesake(previous_files, name);
    return past && past->whole_bytes == size_bytes ? past : NULL;
}

const wp_past_piece *wp_previous_piece(const wp_previous_files *previous_files,
                                       const wp_piece *piece) {
    const wp_past_piece *past = namesake(previous_files, piece->name);
    while (past && past->first_byte != piece->first_byte) {
        past = past->next_slice;
    }
    return past && past->size_bytes == piece->size_bytes && past->is_cut == piece->is_cut ? past
                                                                                          : NULL;
}

bool wp_previous_worst(const wp_previous_files *previous_files, const char *name, unsigned *holds) {
    const wp_past_piece *first = namesake(previous_files, name);
    *holds = WP_FINITE;
    for (const wp_past_piece *past = first; past; past = past->next_slice) {
        *holds |= past->holds;
    }
    return first;
}

static size_t hash_bytes(const wp_piece *piece) {
    return wp_chunk_count(piece->size_bytes, WP_CHUNK_BYTES) * sizeof(wp_hash);
}

static uint64_t whole_bytes(const wp_piece *piece) {
    wp_tensor whole = piece->tensor;
    whole.shape = piece->is_cut ? whole.full_shape : whole.shape;
    return wp_tensor_bytes(&whole);
}

/* A slice's hashes within a tensor that was whole, if its chunks line up with that one's. */
static const wp_hash *hashes_in_whole(const wp_previous_files *previous_files,
                                      const wp_piece *slice) {
    const wp_past_piece *past = wp_previous_tensor(previous_files, slice->name, whole_bytes(slice));
    return past && !past->is_cut && slice->first_byte % WP_CHUNK_BYTES == 0
               ? past->hashes + slice->first_byte / WP_CHUNK_BYTES
               : NULL;
}

bool wp_previous_files_hold(const wp_previous_files *previous_files, const wp_piece *piece) {
    const wp_past_piece *past = wp_previous_piece(previous_files, piece);
    const wp_hash *hashes = past            ? past->hashes
                            : piece->is_cut ? hashes_in_whole(previous_files, piece)
                                            : NULL;
    return hashes && memcmp(hashes, piece->hashes, hash_bytes(piece)) == 0;
}

wp_past_file *wp_previous_file(const wp_previous_files *previous_files, wp_hash header_hash) {
    size_t at = wp_table_get(&previous_files->files_by_header, &header_hash, sizeof header_hash);
    return at == WP_ABSENT ? NULL : &previous_files->files[at];
}

static wp_status record_piece(const wp_piece *piece, const wp_previous_files *before,
                              wp_previous_files *out, wp_error *error) {
    wp_past_piece *past = &out->pieces[out->piece_count];
    const wp_past_piece *earlier = wp_previous_piece(before, piece);
    size_t first = WP_ABSENT;
    *past = (wp_past_piece){.name = wp_arena_text(&out->arena, piece->name),
                            .size_bytes = piece->size_bytes,
                            .hashes = wp_arena_copy(&out->arena, piece->hashes, hash_bytes(piece)),
                            .holds = piece->holds,
                            .is_cut = piece->is_cut,
                            .first_byte = piece->first_byte,
                            .whole_bytes = whole_bytes(piece)};
    if (!past->name || !past->hashes) {
        return WP_OUT_OF_MEMORY(error);
    }
    if (earlier && wp_previous_files_hold(before, piece)) {
        past->trend = WP_TREND_SAME;
        past->changes_in_part = earlier->changes_in_part;
    } else if (earlier) {
        past->trend = WP_TREND_CHANGED;
        past->changes_in_part = wp_cut_pays(piece->size_bytes, earlier->hashes, piece->hashes);
    }
    WP_TRY(wp_table_add(&out->pieces_by_name, past->name, strlen(past->name), out->piece_count++,
                        &first, error));
    if (first != WP_ABSENT) {
        past->next_slice = out->pieces[first].next_slice;
        out->pieces[first].next_slice = past;
    }
    return WP_OK;
}

static wp_status record_file(const wp_data_file *file, const wp_previous_files *before,
                             const char *now, wp_previous_files *out, wp_error *error) {
    const wp_past_file *previous =
        file->linked ? wp_previous_file(before, file->header_hash) : NULL;
    wp_past_file *past = &out->files[out->file_count];
    *past = (wp_past_file){.name = wp_arena_text(&out->arena, file->name),
                           .header_hash = file->header_hash,
                           .size_bytes = file->size_bytes,
                           .pieces = out->pieces + out->piece_count,
                           .piece_count = file->piece_count,
                           .supplied = file->supplied};
    WP_TRY(past->name ? WP_OK : WP_OUT_OF_MEMORY(error));
    if (previous) {
        past->stamp = previous->stamp;
        past->rotted = previous->rotted;
        past->unchecked_links = previous->unchecked_links + 1;
    } else if (now && file->size_bytes >= WP_LINK_FROM_BYTES) {
        WP_TRY(wp_path_inspect_in(now, file->name, &past->stamp, error));
    }
    for (size_t i = 0; i < file->piece_count; i++) {
        WP_TRY(record_piece(&file->pieces[i], before, out, error));
    }
    return wp_table_add(&out->files_by_header, &past->header_hash, sizeof(wp_hash),
                        out->file_count++, NULL, error);
}

wp_status wp_previous_files_record(const wp_data_file *files, size_t count,
                                   const wp_previous_files *before, const char *now,
                                   const char *folder, wp_previous_files *out, wp_error *error) {
    size_t pieces = 0;
    for (size_t i = 0; i < count; i++) {
        pieces += files[i].piece_count;
    }
    *out = (wp_previous_files){0};
    WP_TRY(wp_arena_keep(&out->arena, folder, &out->folder, error));
    WP_TRY(WP_ALLOCATE(&out->arena, out->files, count, error));
    WP_TRY(WP_ALLOCATE(&out->arena, out->pieces, pieces, error));
    for (size_t i = 0; i < count; i++) {
        WP_TRY(record_file(&files[i], before, now, out, error));
    }
    return WP_OK;
}

void wp_previous_files_free(wp_previous_files *previous_files) {
    wp_table_free(&previous_files->pieces_by_name);
    wp_table_free(&previous_files->files_by_header);
    wp_arena_free(&previous_files->arena);
    *previous_files = (wp_previous_files){0};
}

bool wp_past_file_is_untouched(const wp_past_file *file, const char *path) {
    wp_path_facts now;
    return wp_path_inspect(path, &now, NULL) == WP_OK && now.kind == WP_PATH_FILE &&
           now.size_bytes == file->size_bytes && now.inode == file->stamp.inode &&
           now.modified_ns == file->stamp.modified_ns && !wp_path_is_symlink(path);
}

uint64_t wp_tensor_sample(const wp_tensor *tensor) {
    enum { SAMPLES = 16, SAMPLE_BYTES = 256 };
    char bytes[SAMPLES * SAMPLE_BYTES];
    uint64_t size = wp_tensor_bytes(tensor);
    if (size <= sizeof bytes) {
        wp_tensor_gather(tensor, 0, size, bytes);
    }
    for (size_t i = 0; size > sizeof bytes && i < SAMPLES; i++) {
        uint64_t offset = (size - SAMPLE_BYTES) / (SAMPLES - 1) * i;
        wp_tensor_gather(tensor, wp_round_down(offset, wp_dtype_bytes(tensor->dtype)), SAMPLE_BYTES,
                         bytes + i * SAMPLE_BYTES);
    }
    return wp_hash_word(wp_hash_bytes(bytes, wp_min(size, sizeof bytes))) >>
           1U; /* never WP_ABSENT */
}

wp_status wp_samples_take(const wp_leaves *leaves, wp_samples *out, wp_error *error) {
    for (size_t i = 0; i < leaves->count; i++) {
        const wp_tensor *tensor = leaves->items[i].node->tensor;
        if (!(tensor->flags & WP_INDIRECT)) {
            const char *name = leaves->items[i].name;
            WP_TRY(
                wp_table_add_copy(out, name, strlen(name), wp_tensor_sample(tensor), NULL, error));
        }
    }
    return WP_OK;
}

bool wp_samples_match(const wp_samples *samples, const char *name, const wp_tensor *tensor) {
    size_t sample = wp_table_get(samples, name, strlen(name));
    return sample != WP_ABSENT && !(tensor->flags & WP_INDIRECT) &&
           sample == wp_tensor_sample(tensor);
}
