/* Puts a converted file or folder in place: whole, durably, and over nothing unasked. */
#include "base/error.h"
#include "checkpoint/catalog.h"
#include "tools/writers.h"

static wp_status check_file(const wp_conversion *job, wp_error *error) {
    const char *path = job->path.text;
    wp_path_facts facts;
    WP_TRY(wp_path_inspect(path, &facts, error));
    if (facts.kind != WP_PATH_MISSING && facts.kind != WP_PATH_FILE) {
        return WP_FAIL(error, WP_EXISTS,
                       "%s is not a regular file, so it cannot be replaced by one.", path);
    }
    return facts.kind == WP_PATH_FILE && !job->options.overwrite ? wp_replace_refuse(path, error)
                                                                 : WP_OK;
}

wp_status wp_output_file(wp_conversion *job, wp_fill_file *fill, wp_error *error) {
    wp_replacement draft;
    wp_file file = {0};
    wp_status status;
    WP_TRY(wp_destination_check(job->path.text, false, error));
    WP_CHECK(wp_replacement_begin(&draft, job->path.text, error));
    WP_CHECK(check_file(job, error));
    WP_CHECK(wp_replacement_new_file(&draft, &file, error));
    WP_CHECK(fill(job, &file, error));
    WP_CHECK(wp_file_finish(&file, error));
    status = wp_replace_file(&draft, job->options.overwrite, error);
done:
    wp_file_close(&file);
    wp_replacement_end(&draft);
    return status;
}

/* Shards go `inside` a folder that has none yet, beside such files as a model's config.json. */
static wp_status check_folder(const wp_conversion *job, bool *inside, wp_error *error) {
    const char *path = job->path.text;
    wp_path_facts facts;
    WP_TRY(wp_path_inspect(path, &facts, error));
    if (facts.kind != WP_PATH_FOLDER) {
        return facts.kind == WP_PATH_MISSING
                   ? WP_OK
                   : WP_FAIL(error, WP_EXISTS, "%s is not a folder, so it cannot hold shards.",
                             path);
    }
    wp_folder_names list = {0};
    wp_status status = wp_folder_list(path, &list, error);
    size_t shards = 0;
    for (size_t i = 0; i < list.count; i++) {
        shards += wp_is_shard_name(list.names[i]);
    }
    *inside = !shards;
    if (status == WP_OK && shards && (shards < list.count || wp_path_is_symlink(path))) {
        status = WP_FAIL(error, WP_EXISTS,
                         "%s already holds a model, and is more than a plain folder of shards, so "
                         "it cannot be replaced in one step. "
                         "Remove its model*.safetensors* files, or choose another folder.",
                         path);
    } else if (status == WP_OK && shards && !job->options.overwrite) {
        status = wp_replace_refuse(path, error);
    }
    wp_folder_names_free(&list);
    return status;
}

/* The index is what makes the shards a model. It sorts after them, and moves once they are durable.
 */
static wp_status move_in(const char *draft, const char *path, wp_error *error) {
    wp_folder_names list = {0};
    size_t moved = 0;
    wp_status status;
    WP_CHECK(wp_folder_list(draft, &list, error));
    for (; moved < list.count; moved++) {
        if (moved + 1 == list.count) {
            WP_CHECK(wp_folder_sync(path, error));
        }
        WP_CHECK(wp_path_move(draft, list.names[moved], path, error));
    }
    status = wp_folder_sync(path, error);
done:
    while (status != WP_OK && moved) {
        (void)wp_path_move(path, list.names[--moved], draft, NULL);
    }
    wp_folder_names_free(&list);
    return status;
}

wp_status wp_output_shards(wp_conversion *job, wp_error *error) {
    const char *path = job->path.text;
    bool inside = false;
    wp_path index;
    wp_replacement draft;
    wp_status status;
    WP_TRY(wp_destination_check(path, true, error));
    WP_TRY(check_folder(job, &inside, error));
    WP_TRY(wp_path_join(&index, path, WP_SHARD_INDEX, error));
    WP_CHECK(wp_replacement_begin(&draft, inside ? index.text : path, error));
    bool is_free = false;
    WP_CHECK(check_folder(job, &is_free, error)); /* again, now under the lock */
    WP_CHECK(wp_replacement_new_folder(&draft, error));
    WP_CHECK(wp_fill_shards(job, draft.path.text, error));
    status = inside ? move_in(draft.path.text, path, error)
                    : wp_replace_folder(&draft, job->options.overwrite && !is_free, error);
done:
    wp_replacement_end(&draft);
    return status;
}
