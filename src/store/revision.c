#include "store/revision.h"

#include "format/manifest.h"
#include "os/file.h"
#include "store/layout.h"

#define LIST_NAME ".waypost.revision"
#define DRAFT_NAME ".waypost.manifest"

static wp_status store_durably(const char *folder, const char *name, const wp_buffer *content,
                               wp_error *error) {
    wp_path path;
    WP_TRY(wp_buffer_check(content, error));
    WP_TRY(wp_path_join(&path, folder, name, error));
    WP_TRY(wp_file_store(path.text, wp_buffer_string(content), content->size, error));
    return wp_folder_sync(folder, error);
}

wp_status wp_revision_begin(const char *folder, const wp_buffer *names, wp_error *error) {
    return store_durably(folder, LIST_NAME, names, error);
}

wp_status wp_revision_prepare(const char *folder, const wp_buffer *manifest, wp_error *error) {
    return store_durably(folder, DRAFT_NAME, manifest, error);
}

wp_status wp_revision_commit(const char *folder, wp_error *error) {
    wp_path draft;
    wp_path manifest;
    WP_TRY(wp_path_join(&draft, folder, DRAFT_NAME, error));
    WP_TRY(wp_path_join(&manifest, folder, WP_MANIFEST_NAME, error));
    WP_TRY(wp_access_inherit(manifest.text, draft.text, error));
    return wp_path_rename(draft.text, manifest.text, error);
}

static wp_status remove_unlisted(const char *folder, char *names, const wp_summary *summary,
                                 wp_error *error) {
    char *rest = NULL;
    for (const char *name = strtok_r(names, "\n", &rest); name;
         name = strtok_r(NULL, "\n", &rest)) {
        bool stays = !wp_is_data_file_name(name);
        for (size_t i = 0; i < summary->file_count && !stays; i++) {
            stays = strcmp(summary->files[i].name, name) == 0;
        }
        WP_TRY(stays ? WP_OK : wp_path_remove_in(folder, name, error));
    }
    return WP_OK;
}

wp_status wp_revision_finish(const char *folder, wp_error *error) {
    wp_status status = WP_OK;
    wp_buffer names = {0};
    wp_buffer text = {0};
    wp_arena arena = {0};
    wp_summary summary;
    wp_path_facts facts;
    wp_path path;
    WP_TRY(wp_path_join(&path, folder, LIST_NAME, error));
    WP_TRY(wp_path_inspect(path.text, &facts, error));
    if (facts.kind != WP_PATH_FILE) {
        return WP_OK;
    }
    WP_CHECK(wp_file_load(path.text, WP_MANIFEST_LIMIT_BYTES, &names, error));
    WP_CHECK(wp_path_join(&path, folder, WP_MANIFEST_NAME, error));
    WP_CHECK(wp_file_load(path.text, WP_MANIFEST_LIMIT_BYTES, &text, error));
    WP_CHECK(
        wp_summary_read(wp_buffer_string(&text), text.size, path.text, &arena, &summary, error));
    WP_CHECK(wp_folder_sync(folder, error)); /* invariant 1 */
    WP_CHECK(names.size ? remove_unlisted(folder, names.data, &summary, error) : WP_OK);
    WP_CHECK(wp_path_remove_in(folder, DRAFT_NAME, error));
    WP_CHECK(wp_folder_sync(folder, error)); /* invariant 2 */
    status = wp_path_remove_in(folder, LIST_NAME, error);
done:
    wp_buffer_free(&names);
    wp_buffer_free(&text);
    wp_arena_free(&arena);
    return status;
}
