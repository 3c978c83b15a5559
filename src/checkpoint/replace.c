#include "checkpoint/replace.h"

#include "base/error.h"
#include "checkpoint/catalog.h"
#include "os/access.h"
#include "os/file.h"
#include "store/commit.h"

#include <string.h>

/* Under `name` or, where that is taken, the first free one of "name.1", "name.2" and so on. */
static wp_status move_to_free_name(const char *from, const char *name, wp_error *error) {
    wp_status status = wp_path_rename_new(from, name, error);
    for (int number = 1; status == WP_EXISTS; number++) {
        wp_path to;
        WP_TRY(wp_path_format(&to, error, "%s.%d", name, number));
        status = wp_path_rename_new(from, to.text, error);
    }
    return status;
}

/* Only a manifest can tell a data file from a file of the user's with such a name. */
static bool belongs(const wp_catalog *checkpoint, const char *name) {
    const wp_summary *summary = checkpoint->count ? wp_catalog_summary(checkpoint, 0) : NULL;
    if (!summary || !summary->chunk_bytes || !wp_is_data_file_name(name)) {
        return wp_name_is_ours(name);
    }
    for (size_t i = 0; i < summary->file_count; i++) {
        if (strcmp(summary->files[i].name, name) == 0) {
            return true;
        }
    }
    return false;
}

static wp_status hand_over(const char *old, const char *final, wp_error *error) {
    wp_status status = WP_OK;
    wp_catalog checkpoint = {0};
    wp_folder_names list = {0};
    bool moved = false;
    WP_CHECK(wp_catalog_add_checkpoint(&checkpoint, old, error));
    WP_CHECK(wp_folder_list(old, &list, error));
    for (size_t i = 0; i < list.count; i++) {
        wp_path from;
        wp_path to;
        if (!belongs(&checkpoint, list.names[i])) {
            WP_CHECK(wp_path_join(&from, old, list.names[i], error));
            WP_CHECK(wp_path_join(&to, final, list.names[i], error));
            WP_CHECK(move_to_free_name(from.text, to.text, error));
            moved = true;
        }
    }
    WP_CHECK(moved ? wp_folder_sync(final, error) : WP_OK);
    status = moved ? wp_folder_sync(old, error) : WP_OK;
done:
    wp_folder_names_free(&list);
    wp_catalog_free(&checkpoint);
    return status;
}

static wp_status clear(const char *old, const char *final, wp_error *error) {
    WP_TRY(hand_over(old, final, error));
    return wp_commit_discard(old, error);
}

/* A folder that cannot be deleted must not block every later save. */
static wp_status clear_or_set_aside(const char *old, const char *final, wp_error *error) {
    wp_path aside;
    WP_TRY(wp_path_format(&aside, error, "%s.files", final));
    return clear(old, final, NULL) == WP_OK ? WP_OK : move_to_free_name(old, aside.text, error);
}

wp_status wp_replace_recover(const char *folder, const char *final, wp_error *error) {
    wp_path old;
    wp_path_facts facts;
    WP_TRY(wp_path_format(&old, error, "%s.old", folder));
    WP_TRY(wp_path_inspect(old.text, &facts, error));
    if (facts.kind == WP_PATH_FOLDER) {
        wp_status status = wp_path_rename_new(old.text, final, error);
        WP_TRY(status == WP_EXISTS ? clear_or_set_aside(old.text, final, error) : status);
    }
    WP_TRY(wp_path_inspect(folder, &facts, error));
    return facts.kind == WP_PATH_FOLDER ? clear_or_set_aside(folder, final, error) : WP_OK;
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

wp_status wp_replace_commit(const char *folder, const char *final, const wp_buffer *manifest,
                            wp_error *error) {
    wp_path path;
    wp_path old;
    bool replaced = false;
    wp_status status = WP_OK;
    WP_CHECK(wp_path_clean(&old, folder, error));
    WP_CHECK(wp_path_join(&path, folder, WP_MANIFEST_NAME, error));
    WP_CHECK(wp_file_store(path.text, manifest->data, manifest->size, error));
    WP_CHECK(wp_access_inherit(final, folder, error));
    WP_CHECK(wp_folder_sync(folder, error));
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
    wp_path_parent(&path, final);
    WP_TRY(wp_folder_sync(path.text, error));
    if (replaced) {
        (void)clear(old.text, final, NULL);
    }
    return WP_OK;
}
