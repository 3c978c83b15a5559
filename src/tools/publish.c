#include "tools/publish.h"

#include "base/error.h"
#include "store/layout.h"
#include "tools/replace.h"

#include <string.h>

/* What a draft inside an empty folder is named after, and what a draft's name ends with. */
#define INSIDE "export"
#define ENDING ".files"

static wp_status remove_tree(const char *path, int levels, wp_error *error) {
    wp_path_facts facts;
    WP_TRY(wp_path_inspect(path, &facts, error));
    if (facts.kind != WP_PATH_FOLDER || wp_path_is_symlink(path)) {
        return wp_path_remove(path, error);
    }
    wp_folder_names list = {0};
    wp_status status = levels ? wp_folder_list(path, &list, error) : WP_OK;
    for (size_t i = 0; status == WP_OK && i < list.count; i++) {
        wp_path inner;
        status = wp_path_join(&inner, path, list.names[i], error);
        status = status == WP_OK ? remove_tree(inner.text, levels - 1, error) : status;
    }
    wp_folder_names_free(&list);
    return status == WP_OK ? wp_folder_remove(path, error) : status;
}

static wp_status check_free(const char *path, bool *exists, wp_error *error) {
    static const char own[] = "." INSIDE ".";
    wp_path_facts facts;
    wp_folder_names list = {0};
    WP_TRY(wp_path_inspect(path, &facts, error));
    *exists = facts.kind != WP_PATH_MISSING;
    bool is_free = !*exists || facts.kind == WP_PATH_FOLDER;
    wp_status status = *exists && is_free ? wp_folder_list(path, &list, error) : WP_OK;
    for (size_t i = 0; i < list.count; i++) {
        const char *name = list.names[i];
        bool is_draft = strncmp(name, own, strlen(own)) == 0 && strstr(name, WP_UNFINISHED);
        is_free = is_free && (is_draft || strcmp(name, "lost+found") == 0);
    }
    wp_folder_names_free(&list);
    return status != WP_OK || is_free
               ? status
               : WP_FAIL(error, WP_EXISTS,
                         "%s already exists and is not an empty folder, so it was left alone. "
                         "Choose another name, or remove it.",
                         path);
}

/* The folder itself stays, as it may be a mount point or somebody's working directory. Loaders look
 * for the weights, so those come last, once all else is durable. */
static wp_status move_in(const char *draft, const char *path, wp_error *error) {
    wp_folder_names list = {0};
    wp_status status = wp_folder_list(draft, &list, error);
    for (int weights = 0; status == WP_OK && weights < 2; weights++) {
        for (size_t i = 0; status == WP_OK && i < list.count; i++) {
            if ((strstr(list.names[i], ".safetensors") != NULL) == weights) {
                status = wp_path_move(draft, list.names[i], path, error);
            }
        }
        status = status == WP_OK ? wp_folder_sync(path, error) : status;
    }
    for (size_t i = 0; status != WP_OK && i < list.count; i++) {
        (void)wp_path_move(path, list.names[i], draft, NULL);
    }
    wp_folder_names_free(&list);
    return status;
}

wp_status wp_folder_publish(const char *path, wp_fill_folder *fill, void *context,
                            wp_error *error) {
    bool exists = false;
    bool exists_now = false;
    wp_path inside;
    wp_path draft = {""};
    wp_replacement lock;
    wp_status status;
    WP_TRY(check_free(path, &exists, error));
    WP_TRY(wp_path_join(&inside, path, INSIDE, error));
    WP_CHECK(wp_replacement_begin(&lock, exists ? inside.text : path, error));
    /* A replacement's own draft may hold a user's files, and so is never simply removed. */
    WP_CHECK(wp_path_format(&draft, error, "%s" ENDING, lock.path.text));
    WP_CHECK(remove_tree(draft.text, 2, error));
    WP_CHECK(check_free(path, &exists_now, error));
    WP_CHECK(wp_folder_create(draft.text, error));
    WP_CHECK(fill(context, draft.text, error));
    WP_CHECK(wp_folder_sync(draft.text, error));
    WP_CHECK(exists ? move_in(draft.text, path, error)
                    : wp_path_rename_new(draft.text, path, error));
    status = wp_folder_sync(lock.parent.text, error);
done:
    if (*draft.text) {
        (void)remove_tree(draft.text, 2, NULL);
    }
    wp_replacement_end(&lock);
    return status;
}
