#include "store/commit.h"

#include "base/checked.h"
#include "base/error.h"
#include "format/journal.h"
#include "format/json.h"
#include "os/file.h"
#include "store/revision.h"

#include <string.h>

#define DRAFT_NAME WP_MANIFEST_NAME WP_UNFINISHED

static wp_status try_claim(const char *directory, uint64_t commit, wp_path *folder,
                           uint64_t *last_commit, wp_error *error) {
    wp_run_entries entries;
    if (commit > WP_MAX_COMMIT) {
        return WP_FAIL(error, WP_UNSUPPORTED, "%s has used up its commit numbers.", directory);
    }
    *last_commit = commit;
    WP_TRY(wp_path_join(folder, directory, wp_name_unfinished(commit).text, error));
    WP_TRY(wp_folder_create(folder->text, error));
    /* Invariant 7: the number may belong to a commit that has left its unfinished name already. */
    wp_status status = wp_run_entries_list_from(directory, commit, &entries, error);
    *last_commit = wp_max(entries.last_commit, commit);
    if (status == WP_OK &&
        (entries.last_commit > commit ||
         (entries.count > 1 && entries.items[entries.count - 2].commit == commit))) {
        status = WP_EXISTS;
    }
    if (status != WP_OK) {
        (void)wp_folder_remove(folder->text, NULL);
    }
    wp_run_entries_free(&entries);
    return status;
}

wp_status wp_commit_claim(const char *directory, uint64_t lowest, uint64_t *commit, wp_path *folder,
                          wp_error *error) {
    wp_status status = WP_EXISTS;
    for (uint64_t last = lowest ? lowest - 1 : 0; status == WP_EXISTS;) {
        *commit = last + 1;
        status = try_claim(directory, *commit, folder, &last, error);
    }
    return status;
}

wp_status wp_commit_discard(const char *folder, wp_error *error) {
    wp_folder_names names = {0};
    wp_status status = WP_OK;
    /* A checkpoint that was moved elsewhere and linked back is the user's: only the link goes. */
    if (wp_path_is_symlink(folder)) {
        return wp_path_remove(folder, error);
    }
    WP_CHECK(wp_path_remove_in(folder, WP_MANIFEST_NAME, error));
    WP_CHECK(wp_folder_list(folder, &names, error));
    for (size_t i = 0; i < names.count; i++) {
        if (wp_name_is_ours(names.names[i])) {
            WP_CHECK(wp_path_remove_in(folder, names.names[i], error));
        }
    }
    status = wp_folder_remove(folder, error);
done:
    wp_folder_names_free(&names);
    return status;
}

static wp_status sync_parent(const char *path, wp_error *error) {
    wp_path parent;
    wp_path_parent(&parent, path);
    return wp_folder_sync(parent.text, error);
}

/* Invariant 2. */
static wp_status store_manifest(const char *folder, const char *name, const wp_buffer *manifest,
                                wp_error *error) {
    wp_path path;
    WP_TRY(wp_path_join(&path, folder, name, error));
    WP_TRY(wp_file_store(path.text, manifest->data, manifest->size, error));
    return wp_folder_sync(folder, error);
}

static wp_status name_manifest(const char *final, wp_error *error) {
    wp_path draft;
    wp_path manifest;
    WP_TRY(wp_path_join(&draft, final, DRAFT_NAME, error));
    WP_TRY(wp_path_join(&manifest, final, WP_MANIFEST_NAME, error));
    /* The folder's name is durable first, so that whoever sees the manifest sees a commit that
     * only one sync is left to confirm. */
    WP_TRY(sync_parent(final, error));
    WP_TRY(wp_path_rename(draft.text, manifest.text, error));
    return wp_folder_sync(final, error);
}

wp_status wp_commit_publish(const char *folder, const char *final, const wp_buffer *manifest,
                            wp_error *error) {
    wp_path leftover;
    wp_status status = store_manifest(folder, DRAFT_NAME, manifest, error);
    if (status == WP_OK) {
        status = wp_path_rename_new(folder, final, error);
    }
    if (status != WP_OK) {
        (void)wp_commit_discard(folder, NULL);
        return status;
    }
    status = name_manifest(final, error);
    if (status != WP_OK) {
        (void)wp_commit_delete(final, NULL, &leftover, NULL);
    }
    return status;
}

wp_status wp_commit_name_leftover(const char *stem, int stem_size, const char *from,
                                  wp_path *leftover, wp_error *error) {
    wp_status status = WP_EXISTS;
    for (int i = 1; status == WP_EXISTS; i++) {
        WP_TRY(i == 1 ? wp_path_format(leftover, error, "%.*s.files", stem_size, stem)
                      : wp_path_format(leftover, error, "%.*s.files-%d", stem_size, stem, i));
        status = from ? wp_path_rename_new(from, leftover->text, error)
                      : wp_folder_create(leftover->text, error);
    }
    return status;
}

static wp_status finish_deleting(const char *marked, wp_path *leftover, wp_error *error) {
    wp_status status = wp_commit_discard(marked, error);
    return status == WP_EXISTS
               ? wp_commit_name_leftover(marked, (int)(strrchr(marked, '.') - marked), marked,
                                         leftover, error)
               : status;
}

wp_status wp_commit_owns(const char *folder, const wp_summary *summary, const char *name,
                         bool *owns, wp_error *error) {
    bool listed = summary && wp_is_data_file_name(name);
    *owns = !listed && wp_name_is_ours(name) && strncmp(name, "part-", 5) != 0;
    for (size_t i = 0; listed && i < summary->file_count; i++) {
        *owns = *owns || strcmp(summary->files[i].name, name) == 0;
    }
    if (strcmp(name, WP_NOTES_NAME) != 0) {
        return WP_OK;
    }
    char head[WP_ENVELOPE_HEAD_BYTES];
    size_t size = sizeof head;
    wp_status status = wp_file_read_start(folder, name, head, &size, error);
    *owns = status == WP_OK && wp_envelope_resembles(head, size);
    return status == WP_UNSUPPORTED || status == WP_NOT_FOUND ? WP_OK : status;
}

/* Once the manifest is gone, only its name tells a file of the user's from one of Waypost's. So if
 * any could be mistaken, they all leave first. */
static wp_status move_users_files(const char *folder, const wp_summary *summary, wp_path *leftover,
                                  wp_error *error) {
    wp_status status = WP_OK;
    wp_folder_names names;
    bool mistakable = false;
    bool owns = false;
    WP_CHECK(wp_folder_list(folder, &names, error));
    for (size_t i = 0; i < names.count; i++) {
        WP_CHECK(wp_commit_owns(folder, summary, names.names[i], &owns, error));
        mistakable = mistakable || (wp_name_is_ours(names.names[i]) && !owns);
    }
    if (!mistakable) {
        goto done;
    }
    WP_CHECK(wp_commit_name_leftover(folder, (int)strlen(folder), NULL, leftover, error));
    WP_CHECK(sync_parent(folder, error));
    for (size_t i = 0; i < names.count; i++) {
        WP_CHECK(wp_commit_owns(folder, summary, names.names[i], &owns, error));
        WP_CHECK(owns ? WP_OK : wp_path_move(folder, names.names[i], leftover->text, error));
    }
    WP_CHECK(wp_folder_sync(leftover->text, error));
    status = wp_folder_sync(folder, error);
done:
    wp_folder_names_free(&names);
    return status;
}

wp_status wp_commit_delete(const char *folder, const wp_summary *summary, wp_path *leftover,
                           wp_error *error) {
    wp_path marked;
    wp_path_facts in_the_way;
    leftover->text[0] = '\0';
    if (summary && !wp_path_is_symlink(folder)) {
        WP_TRY(wp_revision_finish(folder, error));
        WP_TRY(move_users_files(folder, summary, leftover, error));
    }
    WP_TRY(wp_path_format(&marked, error, "%s" WP_DELETING, folder));
    WP_TRY(wp_path_inspect(marked.text, &in_the_way, error));
    WP_TRY(in_the_way.kind == WP_PATH_FOLDER ? finish_deleting(marked.text, leftover, error)
                                             : WP_OK);
    WP_TRY(wp_path_rename(folder, marked.text, error));
    WP_TRY(sync_parent(folder, error)); /* invariant 5 */
    return finish_deleting(marked.text, leftover, error);
}

static wp_status sweep_entry(const char *directory, const wp_run_entry *entry, size_t *swept,
                             wp_error *error) {
    wp_path folder;
    wp_path leftover;
    wp_commit_state state = WP_STATE_GONE;
    WP_TRY(wp_path_join(&folder, directory, entry->name.text, error));
    WP_TRY(wp_commit_state_find(folder.text, &state, error));
    if (entry->kind != WP_ENTRY_NAMED && state != WP_STATE_GONE) {
        /* The mark may come from a writer that was killed before it synced. */
        WP_TRY(wp_folder_sync(directory, error));
        WP_TRY(finish_deleting(folder.text, &leftover, error));
        ++*swept;
    } else if (state == WP_STATE_UNFINISHED) {
        WP_TRY(wp_commit_delete(folder.text, NULL, &leftover, error));
        ++*swept;
    } else if (state == WP_STATE_COMMITTED) {
        WP_TRY(wp_revision_finish(folder.text, error));
    }
    return WP_OK;
}

static void sweep_copies(const char *directory) {
    wp_folder_names names;
    wp_status status = wp_folder_list(directory, &names, NULL);
    for (size_t i = 0; status == WP_OK && i < names.count; i++) {
        if (strcmp(names.names[i], WP_PRUNING_MARK_NAME) == 0 ||
            strncmp(names.names[i], WP_COPY_PREFIX, strlen(WP_COPY_PREFIX)) == 0 ||
            strncmp(names.names[i], WP_UPLOAD_NAME, strlen(WP_UPLOAD_NAME)) == 0) {
            (void)wp_path_remove_in(directory, names.names[i], NULL);
        }
    }
    wp_folder_names_free(&names);
}

/* A mirror's folder has the journal in segments, and a run that opens there appends to one file. */
static wp_status join_journal(const char *directory, wp_error *error) {
    wp_status status = WP_OK;
    wp_path journal;
    wp_path draft;
    wp_path segment;
    wp_file file = {0};
    wp_buffer bytes = {0};
    WP_TRY(wp_path_join(&journal, directory, WP_JOURNAL_NAME, error));
    WP_TRY(wp_path_join(&draft, directory, WP_COPY_PREFIX "journal", error));
    for (uint64_t i = 0; i == 0 || bytes.size == WP_JOURNAL_SEGMENT_BYTES; i++) {
        WP_CHECK(wp_path_join(&segment, directory, wp_name_journal_segment(i).text, error));
        if (!wp_path_is_file(segment.text) || wp_path_is_file(journal.text)) {
            break;
        }
        wp_buffer_free(&bytes);
        WP_CHECK(wp_file_load(segment.text, WP_JOURNAL_SEGMENT_BYTES, &bytes, error));
        WP_CHECK(file.path ? WP_OK : wp_file_create(&file, draft.text, error));
        WP_CHECK(wp_file_write(&file, i * WP_JOURNAL_SEGMENT_BYTES, bytes.data, bytes.size, error));
    }
    if (file.path) {
        WP_CHECK(wp_file_finish(&file, error));
        status = wp_path_rename_new(draft.text, journal.text, error);
    }
done:
    wp_file_close(&file);
    wp_buffer_free(&bytes);
    return status;
}

wp_status wp_commit_sweep(const char *directory, size_t *swept, wp_error *error) {
    wp_run_entries entries;
    *swept = 0;
    sweep_copies(directory);
    wp_status status = wp_run_entries_list(directory, &entries, error);
    for (size_t i = 0; i < entries.count; i++) {
        wp_status outcome =
            sweep_entry(directory, &entries.items[i], swept, status == WP_OK ? error : NULL);
        status = status == WP_OK ? outcome : status;
    }
    wp_run_entries_free(&entries);
    return status == WP_OK ? join_journal(directory, error) : status;
}
