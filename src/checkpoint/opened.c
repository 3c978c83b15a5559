#include "checkpoint/opened.h"

#include "base/error.h"
#include "checkpoint/catalog.h"

#include <stdlib.h>

static wp_status load(wp_opened_checkpoint *checkpoint, const char *folder, int rank,
                      wp_error *error) {
    wp_manifest *manifest = &checkpoint->manifest;
    wp_path label;
    WP_TRY(wp_arena_keep(&checkpoint->arena, folder, &checkpoint->path, error));
    WP_TRY(wp_anchor_hold(&checkpoint->anchor, folder, error));
    WP_TRY(wp_path_join(&label, folder, WP_MANIFEST_NAME, error));
    WP_TRY(wp_manifest_open(folder, rank, manifest, error));
    WP_TRY(WP_ALLOCATE(&checkpoint->arena, checkpoint->files, manifest->file_count, error));
    for (size_t i = 0; manifest->file_count <= WP_OPEN_FILES && i < manifest->file_count; i++) {
        WP_TRY(wp_data_file_open(folder, &manifest->files[i], &checkpoint->files[i], error));
    }
    WP_TRY(wp_checkpoint_complete(&manifest->summary.about, folder, &checkpoint->arena, error));
    WP_TRY(wp_stored_index_build(manifest, rank, label.text, &checkpoint->stored, error));
    WP_TRY(wp_stored_tree(manifest, &checkpoint->stored, label.text, &checkpoint->tree, error));
    json_decref(manifest->tree);
    manifest->tree = NULL;
    return WP_OK;
}

wp_status wp_checkpoint_open(const char *folder, int rank, wp_opened_checkpoint **out,
                             wp_error *error) {
    *out = calloc(1, sizeof **out);
    wp_status status = *out ? load(*out, folder, rank, error) : WP_OUT_OF_MEMORY(error);
    if (status != WP_OK) {
        wp_checkpoint_close(*out);
        *out = NULL;
    }
    return status;
}

void wp_checkpoint_close(wp_opened_checkpoint *checkpoint) {
    if (!checkpoint) {
        return;
    }
    for (size_t i = 0; checkpoint->files && i < checkpoint->manifest.file_count; i++) {
        wp_file_close(&checkpoint->files[i]);
    }
    wp_node_free(checkpoint->tree);
    wp_anchor_release(&checkpoint->anchor);
    wp_stored_index_free(&checkpoint->stored);
    wp_manifest_free(&checkpoint->manifest);
    wp_arena_free(&checkpoint->arena);
    free(checkpoint);
}

wp_status wp_checkpoint_hold_files(wp_opened_checkpoint *checkpoint, wp_error *error) {
    const wp_manifest *manifest = &checkpoint->manifest;
    for (size_t i = 0; i < manifest->file_count && !checkpoint->files[i].path; i++) {
        wp_file *file = &checkpoint->files[i];
        wp_status status = wp_data_file_open(checkpoint->path, &manifest->files[i], file, error);
        if (status == WP_NOT_FOUND) {
            return status;
        }
        if (status == WP_OK && !wp_file_may_stay_open(file)) {
            wp_file_close(file);
            break;
        }
    }
    return WP_OK;
}

/* Passes on the status of a read, unless that took another version's files for damage. */
static wp_status judge(const wp_opened_checkpoint *checkpoint, wp_status status, wp_error *error) {
    return status == WP_CORRUPT && wp_anchor_moved(&checkpoint->anchor, checkpoint->path)
               ? wp_anchor_lost(checkpoint->path, error)
               : status;
}

wp_status wp_checkpoint_read(wp_opened_checkpoint *checkpoint, const wp_read_request *requests,
                             size_t count, wp_progress *progress, wp_error *error) {
    wp_status status = wp_chunks_read(checkpoint->path, &checkpoint->manifest, checkpoint->files,
                                      requests, count, progress, error);
    return judge(checkpoint, status, error);
}

wp_status wp_checkpoint_verify_files(wp_opened_checkpoint *checkpoint, size_t first, size_t stride,
                                     const wp_io *io, wp_error *error) {
    wp_status status = wp_chunks_verify(checkpoint->path, checkpoint->path, &checkpoint->manifest,
                                        checkpoint->files, first, stride, io, error);
    return judge(checkpoint, status, error);
}

wp_status wp_checkpoint_verify(wp_opened_checkpoint *checkpoint, const wp_io *io, wp_error *error) {
    wp_arena arena = {0};
    wp_notes notes;
    WP_TRY(wp_checkpoint_verify_files(checkpoint, 0, 1, io, error));
    wp_status status = wp_notes_load(WP_LOCAL(checkpoint->path), &arena, &notes, error);
    wp_arena_free(&arena);
    return status;
}
