#include "checkpoint/opened.h"

#include "base/error.h"
#include "checkpoint/catalog.h"
#include "format/tree.h"
#include "store/node.h"

#include <stdlib.h>

static bool is_local(const wp_opened_checkpoint *checkpoint) {
    return checkpoint->folder.store->is_local;
}

static wp_status load(wp_opened_checkpoint *checkpoint, const wp_store_folder *folder,
                      size_t most_files, wp_error *error) {
    wp_buffer *text = &checkpoint->text;
    int rank = checkpoint->rank;
    wp_manifest *manifest = &checkpoint->manifest;
    wp_path label;
    WP_TRY(wp_arena_keep(&checkpoint->arena, folder->path, &checkpoint->path, error));
    checkpoint->folder =
        (wp_store_folder){folder->store, checkpoint->path, .listed = folder->listed};
    WP_TRY(is_local(checkpoint) ? wp_anchor_hold(&checkpoint->anchor, folder->path, error) : WP_OK);
    WP_TRY(wp_manifest_load(folder, &label, text, error));
    WP_TRY(wp_manifest_read_for_rank(wp_buffer_string(text), text->size, label.text, rank,
                                     most_files, manifest, error));
    if (!manifest->is_partial) {
        wp_buffer_free(text);
    }
    WP_TRY(WP_ALLOCATE(&checkpoint->arena, checkpoint->files, manifest->file_count, error));
    for (size_t i = 0; manifest->file_count <= WP_OPEN_FILES && i < manifest->file_count; i++) {
        const wp_data_file *file = &manifest->files[i];
        if (is_local(checkpoint) && wp_is_on_another_node(folder->path, file->name)) {
            continue;
        }
        WP_TRY(is_local(checkpoint)
                   ? wp_data_file_open(folder->path, file, &checkpoint->files[i], error)
                   : wp_fetch_check_size(folder, file, error));
    }
    WP_TRY(wp_checkpoint_complete(&manifest->summary.about, folder, &checkpoint->arena, error));
    WP_TRY(wp_stored_index_build(manifest, rank, label.text, &checkpoint->stored, error));
    WP_TRY(wp_stored_tree(manifest, &checkpoint->stored, label.text, &checkpoint->tree, error));
    json_decref(manifest->tree);
    manifest->tree = NULL;
    return WP_OK;
}

wp_status wp_checkpoint_open_in(const wp_store_folder *folder, int rank, wp_opened_checkpoint **out,
                                wp_error *error) {
    /* Only the whole manifest can show that a tensor is missing. */
    for (size_t most_files = WP_OPEN_FILES;; most_files = SIZE_MAX) {
        WP_TRY((*out = calloc(1, sizeof **out)) ? WP_OK : WP_OUT_OF_MEMORY(error));
        (*out)->rank = rank;
        wp_status status = load(*out, folder, most_files, error);
        bool again = status == WP_CORRUPT &&
                     ((*out)->manifest.is_partial ||
                      wp_checkpoint_was_revised(folder, (*out)->manifest.summary.seal));
        if (status != WP_OK) {
            wp_checkpoint_close(*out);
            *out = NULL;
        }
        if (!again) {
            return status;
        }
    }
}

wp_status wp_checkpoint_open(const char *folder, int rank, wp_opened_checkpoint **out,
                             wp_error *error) {
    return wp_checkpoint_open_in(WP_LOCAL(folder), rank, out, error);
}

/* `tried` gets the path of the checkpoint, if there is one. */
static wp_status try_url(const char *url, const int64_t *step, int rank, const wp_io *io,
                         wp_path *tried, wp_opened_checkpoint **out, wp_error *error) {
    wp_status status = WP_OK;
    wp_remote *remote = NULL;
    const wp_store_folder *folder = NULL;
    WP_TRY(wp_remote_open(url, io, &remote, error));
    WP_CHECK(wp_remote_find(remote, step, &folder, error));
    WP_CHECK(wp_path_format(tried, error, "%s", folder->path));
    WP_CHECK(wp_checkpoint_open_in(folder, rank, out, error));
    remote->inventory.progress.io = NULL;
    (*out)->remote = remote;
    return WP_OK;
done:
    wp_remote_close(remote);
    return status;
}

/* Retention may delete the newest checkpoint between the listing and the read of its manifest. */
wp_status wp_checkpoint_open_url(const char *url, const int64_t *step, int rank, const wp_io *io,
                                 wp_opened_checkpoint **out, wp_error *error) {
    wp_path tried = {""};
    wp_path before;
    wp_status status = WP_OK;
    do {
        before = tried;
        status = try_url(url, step, rank, io, &tried, out, error);
    } while (status == WP_NOT_FOUND && strcmp(before.text, tried.text) != 0);
    return status;
}

static void adopt_whole(wp_opened_checkpoint *checkpoint) {
    for (size_t i = 0; i < checkpoint->stored.by_name.count; i++) {
        wp_stored *stored = &checkpoint->stored.items[i];
        const char *name = stored->first->name;
        size_t at = wp_table_get(&checkpoint->whole_stored.by_name, name, strlen(name));
        *stored = checkpoint->whole_stored.items[at];
    }
    /* A file that was held with no header to go by is left for a read to report. */
    for (size_t i = 0; i < checkpoint->manifest.file_count; i++) {
        wp_file *file = &checkpoint->files[i];
        if (file->path && wp_data_file_check_header(checkpoint->path, &checkpoint->whole.files[i],
                                                    file, NULL) != WP_OK) {
            wp_file_close(file);
        }
    }
    checkpoint->manifest.files = checkpoint->whole.files;
    checkpoint->manifest.is_partial = false;
    wp_buffer_free(&checkpoint->text);
}

wp_status wp_checkpoint_parse_all(wp_opened_checkpoint *checkpoint, wp_error *error) {
    const wp_buffer *text = &checkpoint->text;
    wp_path label;
    if (!checkpoint->manifest.is_partial) {
        return WP_OK;
    }
    wp_stored_index_free(&checkpoint->whole_stored);
    wp_manifest_free(&checkpoint->whole);
    WP_TRY(wp_path_join(&label, checkpoint->path, WP_MANIFEST_NAME, error));
    WP_TRY(wp_manifest_read(text->data, text->size, label.text, checkpoint->rank,
                            &checkpoint->whole, error));
    WP_TRY(wp_stored_index_build(&checkpoint->whole, checkpoint->rank, label.text,
                                 &checkpoint->whole_stored, error));
    adopt_whole(checkpoint);
    return WP_OK;
}

void wp_checkpoint_close(wp_opened_checkpoint *checkpoint) {
    if (!checkpoint) {
        return;
    }
    for (size_t i = 0; checkpoint->files && i < checkpoint->manifest.file_count; i++) {
        wp_file_close(&checkpoint->files[i]);
    }
    wp_read_ahead_free(&checkpoint->ahead);
    wp_remote_close(checkpoint->remote);
    wp_node_free(checkpoint->tree);
    wp_anchor_release(&checkpoint->anchor);
    wp_stored_index_free(&checkpoint->stored);
    wp_manifest_free(&checkpoint->manifest);
    wp_stored_index_free(&checkpoint->whole_stored);
    wp_manifest_free(&checkpoint->whole);
    wp_buffer_free(&checkpoint->text);
    wp_arena_free(&checkpoint->arena);
    free(checkpoint);
}

wp_status wp_checkpoint_hold_files(wp_opened_checkpoint *checkpoint, wp_error *error) {
    const wp_manifest *manifest = &checkpoint->manifest;
    for (size_t i = 0;
         is_local(checkpoint) && i < manifest->file_count && !checkpoint->files[i].path; i++) {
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
static wp_status judge(const wp_opened_checkpoint *checkpoint, wp_status status, const wp_io *io,
                       wp_error *error) {
    if (!is_local(checkpoint)) {
        return wp_remote_judge(&checkpoint->folder, checkpoint->manifest.summary.seal, status, io,
                               error);
    }
    return status == WP_CORRUPT && (wp_anchor_moved(&checkpoint->anchor, checkpoint->path) ||
                                    wp_checkpoint_was_revised(&checkpoint->folder,
                                                              checkpoint->manifest.summary.seal))
               ? wp_anchor_lost(checkpoint->path, error)
               : status;
}

static bool is_within_known_shard(const wp_read_request *request) {
    const wp_stored *stored = request->entry->node->tensor->data;
    wp_box wanted;
    wp_box held;
    wp_box both;
    if (!stored->is_partial || !request->shape) {
        return !stored->is_partial;
    }
    wp_read_request_box(request, &wanted);
    wp_box_of(&stored->shards->piece->tensor, &held);
    return wp_box_intersect(&wanted, &held, &both) &&
           wp_box_elements(&both) == wp_box_elements(&wanted);
}

static wp_status parse_for(wp_opened_checkpoint *checkpoint, const wp_read_request *requests,
                           size_t count, wp_error *error) {
    for (size_t i = 0; i < count; i++) {
        WP_TRY(is_within_known_shard(&requests[i]) ? WP_OK
                                                   : wp_checkpoint_parse_all(checkpoint, error));
    }
    return WP_OK;
}

/* Free the needs' items whatever the result. */
static wp_status list_needs(const wp_opened_checkpoint *checkpoint, const wp_read_request *requests,
                            size_t count, wp_needs *out, wp_error *error) {
    const wp_manifest *manifest = &checkpoint->manifest;
    *out =
        (wp_needs){checkpoint->path, manifest->files, .chunk_bytes = manifest->summary.chunk_bytes};
    return wp_needs_add_requests(out, requests, count, error);
}

static wp_status fetch(wp_opened_checkpoint *checkpoint, const wp_read_request *requests,
                       size_t count, wp_progress *progress, wp_error *error) {
    wp_needs needs;
    wp_status status = list_needs(checkpoint, requests, count, &needs, error);
    if (status == WP_OK) {
        status = checkpoint->serve
                     ? checkpoint->serve(checkpoint->serve_context, &needs, progress, error)
                     : wp_read_ahead_fetch(&checkpoint->ahead, &checkpoint->folder, &needs,
                                           progress, error);
    }
    free(needs.items);
    return status;
}

wp_status wp_checkpoint_read(wp_opened_checkpoint *checkpoint, const wp_read_request *requests,
                             size_t count, wp_progress *progress, wp_error *error) {
    WP_TRY(parse_for(checkpoint, requests, count, error));
    wp_status status = is_local(checkpoint) && !checkpoint->serve
                           ? wp_chunks_read(checkpoint->path, &checkpoint->manifest,
                                            checkpoint->files, requests, count, progress, error)
                           : fetch(checkpoint, requests, count, progress, error);
    return judge(checkpoint, status, progress->io, error);
}

wp_status wp_checkpoint_expect(wp_opened_checkpoint *checkpoint, const wp_read_request *requests,
                               size_t count, wp_error *error) {
    wp_needs needs;
    WP_TRY(parse_for(checkpoint, requests, count, error));
    wp_status status = list_needs(checkpoint, requests, count, &needs, error);
    status = status == WP_OK ? wp_read_ahead_expect(&checkpoint->ahead, &needs, error) : status;
    free(needs.items);
    return status;
}

wp_status wp_checkpoint_verify_files(wp_opened_checkpoint *checkpoint, size_t first, size_t stride,
                                     const wp_io *io, wp_error *error) {
    const wp_manifest *manifest = &checkpoint->manifest;
    WP_TRY(wp_checkpoint_parse_all(checkpoint, error));
    wp_status status =
        is_local(checkpoint)
            ? wp_chunks_verify(checkpoint->path, checkpoint->path, manifest, checkpoint->files,
                               first, stride, io, error)
            : wp_fetch_verify(&checkpoint->folder, manifest, first, stride, io, error);
    return judge(checkpoint, status, io, error);
}

/* A node's part is never called intact, but damage in it is found. */
static wp_status verify_if_part(wp_opened_checkpoint *checkpoint, const wp_io *io,
                                wp_error *error) {
    size_t count = checkpoint->manifest.file_count;
    size_t absent = 0;
    const char *name = NULL;
    for (size_t i = count; is_local(checkpoint) && i-- > 0;) {
        if (wp_is_on_another_node(checkpoint->path, checkpoint->manifest.files[i].name)) {
            name = checkpoint->manifest.files[i].name;
            absent++;
        }
    }
    if (!name) {
        return WP_OK;
    }
    for (size_t i = 0; i < count; i++) {
        WP_TRY(wp_is_on_another_node(checkpoint->path, checkpoint->manifest.files[i].name)
                   ? WP_OK
                   : wp_checkpoint_verify_files(checkpoint, i, count, io, error));
    }
    wp_status status = wp_explain_other_node(checkpoint->path, name, error);
    wp_error_append(error, " It has %zu of the %zu data files, with no damage in them.",
                    count - absent, count);
    return status;
}

wp_status wp_checkpoint_verify(wp_opened_checkpoint *checkpoint, const wp_io *io, wp_error *error) {
    wp_arena arena = {0};
    wp_notes notes;
    wp_store_folder folder = checkpoint->folder;
    folder.progress = &(wp_progress){.io = io};
    WP_TRY(verify_if_part(checkpoint, io, error));
    WP_TRY(wp_checkpoint_verify_files(checkpoint, 0, 1, io, error));
    wp_status status = wp_notes_load(&folder, &arena, &notes, error);
    wp_arena_free(&arena);
    return status;
}
