/* What is learned after a commit: a checkpoint's notes.json, and a run's mark of damage. */
#include "base/error.h"
#include "checkpoint/catalog.h"
#include "format/json.h"
#include "os/file.h"

#include <stdlib.h>

/* WP_EXISTS if a file of the user's has the notes' name. */
static wp_status load(const wp_store_folder *folder, wp_arena *arena, wp_notes *out,
                      wp_error *error) {
    char head[WP_ENVELOPE_HEAD_BYTES];
    wp_path path;
    wp_buffer text = {0};
    bool ours = true;
    *out = (wp_notes){0};
    WP_TRY(wp_path_join(&path, folder->path, WP_NOTES_NAME, error));
    wp_status status =
        folder->store->load(folder, WP_NOTES_NAME, WP_NOTES_LIMIT_BYTES, &text, error);
    if (status == WP_OK) {
        ours = wp_envelope_resembles(wp_buffer_string(&text), text.size);
        status = wp_notes_read(wp_buffer_string(&text), text.size, path.text, arena, out, error);
    } else if (status == WP_UNSUPPORTED) { /* too large, or no file */
        status = folder->store->read(folder, WP_NOTES_NAME, 0, head, sizeof head, error);
        ours =
            status == WP_OK ? wp_envelope_resembles(head, sizeof head) : status != WP_UNSUPPORTED;
        status = status == WP_OK ? wp_json_malformed(path.text, "content", error) : status;
    }
    wp_buffer_free(&text);
    if (!ours) {
        return WP_FAIL(error, WP_EXISTS,
                       "%s was not written by Waypost, which needs that name for the checkpoint's "
                       "pin and later metrics. Rename the file.",
                       path.text);
    }
    return status == WP_NOT_FOUND ? WP_OK : status;
}

wp_status wp_notes_load(const wp_store_folder *folder, wp_arena *arena, wp_notes *out,
                        wp_error *error) {
    wp_status status = load(folder, arena, out, error);
    return status == WP_EXISTS ? WP_OK : status;
}

static wp_status write_merged(wp_notes notes, const wp_notes *change, wp_buffer *out,
                              wp_error *error) {
    wp_arena arena = {0};
    wp_status status = wp_notes_merge(&notes, change, &arena, error);
    status = status == WP_OK ? wp_notes_write(&notes, out, error) : status;
    wp_arena_free(&arena);
    return status;
}

typedef struct update {
    const wp_store_folder *folder;
    const wp_notes *change;
} update;

/* Damaged notes may hold a pin. In a mirror, the folder that they came from still has it. */
static wp_status compose(const void *context, wp_buffer *out, wp_error *error) {
    const update *job = context;
    wp_arena arena = {0};
    wp_notes notes;
    wp_status status = load(job->folder, &arena, &notes, error);
    if (status == WP_CORRUPT && job->folder->store->is_local) {
        wp_error_append(error, " Delete it to start this checkpoint's pin and notes afresh.");
    } else if (status == WP_OK || status == WP_CORRUPT) {
        status = write_merged(status == WP_OK ? notes : (wp_notes){0}, job->change, out, error);
    }
    wp_arena_free(&arena);
    return status;
}

wp_status wp_notes_update(const wp_store_folder *folder, const wp_notes *change, wp_error *error) {
    return folder->store->replace(folder, WP_NOTES_NAME, compose, &(update){folder, change}, error);
}

wp_status wp_notes_would_change(const wp_description *found, const wp_notes *change, bool *differ,
                                wp_error *error) {
    const wp_notes notes = found->notes_unreadable ? (wp_notes){0} : found->notes;
    wp_buffer before = {0};
    wp_buffer after = {0};
    wp_status status = wp_notes_write(&notes, &before, error);
    status = status == WP_OK ? write_merged(notes, change, &after, error) : status;
    *differ = strcmp(wp_buffer_string(&before), wp_buffer_string(&after)) != 0;
    wp_buffer_free(&before);
    wp_buffer_free(&after);
    return status;
}

void wp_damage_mark(const char *checkpoint) {
    wp_path resolved;
    wp_path directory;
    wp_path mark;
    wp_path lock;
    wp_file file;
    if (!realpath(checkpoint, resolved.text) || !wp_has_checkpoint_name(resolved.text)) {
        return;
    }
    wp_path_parent(&directory, resolved.text);
    if (wp_path_join(&lock, directory.text, WP_LOCK_NAME, NULL) == WP_OK &&
        wp_path_is_file(lock.text) &&
        wp_path_join(&mark, directory.text, WP_DAMAGE_MARK_NAME, NULL) == WP_OK &&
        wp_file_create(&file, mark.text, NULL) == WP_OK) {
        wp_file_close(&file);
    }
}

bool wp_damage_take_mark(const char *directory) {
    wp_path mark;
    if (wp_path_join(&mark, directory, WP_DAMAGE_MARK_NAME, NULL) != WP_OK ||
        !wp_path_is_file(mark.text)) {
        return false;
    }
    (void)wp_path_remove(mark.text, NULL);
    return true;
}
