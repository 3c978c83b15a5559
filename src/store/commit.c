#include "store/commit.h"

#include "base/checked.h"
#include "base/error.h"
#include "store/access.h"
#include "store/file.h"

#include <string.h>

#define DRAFT_NAME WP_MANIFEST_NAME WP_UNFINISHED

static wp_status try_claim(const char *directory, uint64_t commit, wp_path *folder,
                           uint64_t *last_commit, wp_error *error) {
    wp_slots slots;
    if (commit > WP_MAX_COMMIT) {
        return WP_FAIL(error, WP_UNSUPPORTED, "%s has used up its commit numbers.", directory);
    }
    *last_commit = commit;
    WP_TRY(wp_path_join(folder, directory, wp_name_unfinished(commit).text, error));
    WP_TRY(wp_folder_create(folder->text, error));
    /* Invariant 7: the number may belong to a commit that has left its unfinished name already. */
    wp_status status = wp_slots_list(directory, &slots, error);
    *last_commit = wp_max(slots.last_commit, commit);
    if (status == WP_OK && (slots.last_commit > commit ||
                            (slots.count > 1 && slots.items[slots.count - 2].commit == commit))) {
        status = WP_EXISTS;
    }
    if (status != WP_OK) {
        (void)wp_folder_remove(folder->text, NULL);
    }
    wp_slots_free(&slots);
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

static wp_status remove_in(const char *folder, const char *name, wp_error *error) {
    wp_path path;
    WP_TRY(wp_path_join(&path, folder, name, error));
    return wp_path_remove(path.text, error);
}

wp_status wp_commit_discard(const char *folder, wp_error *error) {
    wp_folder_names names = {0};
    wp_status status = WP_OK;
    /* A checkpoint that was moved elsewhere and linked back is the user's: only the link goes. */
    if (wp_path_is_symlink(folder)) {
        return wp_path_remove(folder, error);
    }
    WP_CHECK(remove_in(folder, WP_MANIFEST_NAME, error));
    WP_CHECK(wp_folder_list(folder, &names, error));
    for (size_t i = 0; i < names.count; i++) {
        if (wp_name_is_ours(names.names[i])) {
            WP_CHECK(remove_in(folder, names.names[i], error));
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
        (void)wp_commit_delete(final, &leftover, NULL);
    }
    return status;
}

/* Where names cannot be swapped there is a moment with no checkpoint at `final`. Both the old and
 * the new one are whole beside it then. */
static wp_status swap_in_steps(const char *folder, const char *final, wp_path *old,
                               wp_error *error) {
    WP_TRY(wp_path_format(old, error, "%s.old", folder));
    WP_TRY(wp_path_rename_new(final, old->text, error));
    wp_status status = wp_path_rename(folder, final, error);
    if (status != WP_OK) {
        (void)wp_path_rename(old->text, final, NULL);
    }
    return status;
}

wp_status wp_commit_replace(const char *folder, const char *final, const wp_buffer *manifest,
                            wp_error *error) {
    wp_path old;
    bool replaced = false;
    wp_status status = WP_OK;
    WP_CHECK(wp_path_clean(&old, folder, error));
    WP_CHECK(store_manifest(folder, WP_MANIFEST_NAME, manifest, error));
    WP_CHECK(wp_access_inherit(final, folder, error));
    status = wp_path_rename_new(folder, final, error);
    if (status == WP_EXISTS) {
        replaced = true;
        status = wp_path_exchange(folder, final, error);
    }
    if (status == WP_UNSUPPORTED) {
        status = swap_in_steps(folder, final, &old, error);
    }
done:
    if (status != WP_OK) {
        (void)wp_commit_discard(folder, NULL);
        return status;
    }
    WP_TRY(sync_parent(final, error));
    if (replaced) {
        (void)wp_commit_discard(old.text, NULL);
    }
    return WP_OK;
}

static wp_status finish_deleting(const char *marked, wp_path *leftover, wp_error *error) {
    wp_status status = wp_commit_discard(marked, error);
    if (status != WP_EXISTS) {
        return status;
    }
    int stem = (int)(strrchr(marked, '.') - marked);
    WP_TRY(wp_path_format(leftover, error, "%.*s.files", stem, marked));
    return wp_path_rename_new(marked, leftover->text, error);
}

wp_status wp_commit_delete(const char *folder, wp_path *leftover, wp_error *error) {
    wp_path marked;
    leftover->text[0] = '\0';
    WP_TRY(wp_path_format(&marked, error, "%s" WP_DELETING, folder));
    WP_TRY(wp_path_rename(folder, marked.text, error));
    WP_TRY(sync_parent(folder, error)); /* invariant 5 */
    return finish_deleting(marked.text, leftover, error);
}

static wp_status sweep_slot(const char *directory, const wp_slot *slot, size_t *swept,
                            wp_error *error) {
    wp_path folder;
    wp_path leftover;
    wp_standing standing = WP_STANDING_GONE;
    WP_TRY(wp_path_join(&folder, directory, slot->name.text, error));
    WP_TRY(wp_checkpoint_standing(folder.text, &standing, error));
    if (slot->kind != WP_SLOT_NAMED && standing != WP_STANDING_GONE) {
        ++*swept;
        /* The mark may come from a writer that was killed before it synced. */
        WP_TRY(wp_folder_sync(directory, error));
        return finish_deleting(folder.text, &leftover, error);
    }
    if (standing == WP_STANDING_UNFINISHED) {
        ++*swept;
        return wp_commit_delete(folder.text, &leftover, error);
    }
    return WP_OK;
}

wp_status wp_commit_sweep(const char *directory, size_t *swept, wp_error *error) {
    wp_slots slots;
    *swept = 0;
    wp_status status = wp_slots_list(directory, &slots, error);
    for (size_t i = 0; status == WP_OK && i < slots.count; i++) {
        status = sweep_slot(directory, &slots.items[i], swept, error);
    }
    wp_slots_free(&slots);
    return status;
}
