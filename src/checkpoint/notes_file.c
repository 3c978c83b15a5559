/* What is learned after a commit: a checkpoint's notes.json, and a run's mark of damage. */
#include "base/error.h"
#include "checkpoint/catalog.h"
#include "os/access.h"
#include "os/file.h"
#include "os/lock.h"

#include <stdlib.h>

wp_status wp_notes_load(const char *folder, wp_arena *arena, wp_notes *out, wp_error *error) {
    wp_path path;
    wp_buffer text = {0};
    *out = (wp_notes){0};
    WP_TRY(wp_path_join(&path, folder, WP_NOTES_NAME, error));
    wp_status status = wp_file_load(path.text, WP_NOTES_LIMIT_BYTES, &text, error);
    if (status == WP_OK) {
        status = wp_notes_read(text.data, text.size, path.text, arena, out, error);
    } else if (status == WP_UNSUPPORTED) {
        status = wp_json_malformed(path.text, "content", error);
    }
    wp_buffer_free(&text);
    return status == WP_NOT_FOUND ? WP_OK : status;
}

/* The draft of the new notes is also the lock, and renaming it into place releases it. */
wp_status wp_notes_update(const char *folder, const wp_notes *change, wp_error *error) {
    wp_status status = WP_OK;
    wp_path draft;
    wp_path final;
    wp_lock *lock = NULL;
    wp_arena arena = {0};
    wp_buffer text = {0};
    wp_notes notes;
    WP_TRY(wp_path_join(&draft, folder, WP_NOTES_NAME WP_UNFINISHED, error));
    WP_TRY(wp_path_join(&final, folder, WP_NOTES_NAME, error));
    WP_TRY(wp_lock_wait(draft.text, &lock, error));
    status = wp_notes_load(folder, &arena, &notes, error);
    if (status == WP_CORRUPT) {
        wp_error_append(error, " Delete it to start this checkpoint's pin and notes afresh.");
    }
    WP_CHECK(status);
    WP_CHECK(wp_notes_merge(&notes, change, &arena, error));
    WP_CHECK(wp_notes_write(&notes, &text, error));
    WP_CHECK(wp_access_inherit(final.text, draft.text, error));
    WP_CHECK(wp_lock_store(lock, text.data, text.size, error));
    WP_CHECK(wp_path_rename(draft.text, final.text, error));
done:
    if (status != WP_OK) {
        (void)wp_path_remove(draft.text, NULL);
    }
    wp_lock_release(lock);
    wp_buffer_free(&text);
    wp_arena_free(&arena);
    return status == WP_OK ? wp_folder_sync(folder, error) : status;
}

void wp_damage_mark(const char *checkpoint) {
    wp_path resolved;
    wp_path directory;
    wp_path mark;
    wp_path_facts lock;
    wp_file file;
    if (!realpath(checkpoint, resolved.text) ||
        !wp_name_parse(wp_path_name(resolved.text), &(uint64_t){0}, &(int64_t){0})) {
        return;
    }
    wp_path_parent(&directory, resolved.text);
    if (wp_path_inspect_in(directory.text, WP_LOCK_NAME, &lock, NULL) == WP_OK &&
        lock.kind == WP_PATH_FILE &&
        wp_path_join(&mark, directory.text, WP_DAMAGE_MARK_NAME, NULL) == WP_OK &&
        wp_file_create(&file, mark.text, NULL) == WP_OK) {
        wp_file_close(&file);
    }
}

bool wp_damage_take_mark(const char *directory) {
    wp_path mark;
    wp_path_facts facts;
    if (wp_path_join(&mark, directory, WP_DAMAGE_MARK_NAME, NULL) != WP_OK ||
        wp_path_inspect(mark.text, &facts, NULL) != WP_OK || facts.kind != WP_PATH_FILE) {
        return false;
    }
    (void)wp_path_remove(mark.text, NULL);
    return true;
}
