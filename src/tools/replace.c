#include "tools/replace.h"

#include "base/error.h"
#include "checkpoint/catalog.h"
#include "os/path.h"
#include "store/commit.h"

#include <fnmatch.h>
#include <string.h>
#include <unistd.h>

bool wp_is_shard_name(const char *name) {
    return strcmp(name, WP_SHARD_INDEX) == 0 || strcmp(name, "model.safetensors") == 0 ||
           fnmatch("model-[0-9]*-of-[0-9]*.safetensors", name, 0) == 0;
}

wp_status wp_replace_refuse(const char *path, wp_error *error) {
    return WP_FAIL(error, WP_EXISTS,
                   "%s already exists, and was left alone. Choose another name, or pass --force "
                   "(in C, overwrite).",
                   path);
}

static wp_status move_aside(const char *from, const char *stem, wp_error *error) {
    wp_path aside;
    return wp_commit_name_leftover(stem, (int)strlen(stem), from, &aside, error);
}

static wp_status move_into(const char *from, const char *folder, wp_error *error) {
    wp_path to;
    WP_TRY(wp_path_join(&to, folder, wp_path_name(from), error));
    wp_status status = wp_path_rename_new(from, to.text, error);
    return status == WP_EXISTS ? move_aside(from, to.text, error) : status;
}

/* Removes a checkpoint, a folder of shards or a part of either. All else in it moves to `final`. */
static wp_status clear(const char *old, const char *final, wp_error *error) {
    wp_status status;
    wp_catalog checkpoint = {0};
    wp_folder_names list = {0};
    wp_path_facts manifest;
    bool moved = false;
    WP_CHECK(wp_path_inspect_in(old, WP_MANIFEST_NAME, &manifest, error));
    bool is_checkpoint = manifest.kind != WP_PATH_MISSING;
    WP_CHECK(is_checkpoint ? wp_catalog_add_checkpoint(&checkpoint, old, error) : WP_OK);
    const wp_summary *summary = checkpoint.count ? wp_catalog_summary(&checkpoint, 0) : NULL;
    summary = summary && summary->chunk_bytes ? summary : NULL;
    WP_CHECK(wp_folder_list(old, &list, error));
    for (size_t i = 0; i < list.count; i++) {
        wp_path path;
        bool ours = false;
        WP_CHECK(wp_path_join(&path, old, list.names[i], error));
        WP_CHECK(wp_commit_owns(old, summary, list.names[i], &ours, error));
        if (!is_checkpoint && wp_is_shard_name(list.names[i])) {
            WP_CHECK(wp_path_remove(path.text, error));
        } else if (!ours) {
            WP_CHECK(move_into(path.text, final, error));
            moved = true;
        }
    }
    WP_CHECK(moved ? wp_folder_sync(final, error) : WP_OK);
    WP_CHECK(moved ? wp_folder_sync(old, error) : WP_OK);
    status = wp_commit_discard(old, error);
done:
    wp_folder_names_free(&list);
    wp_catalog_free(&checkpoint);
    return status;
}

static wp_status sweep(const char *left, const char *final, wp_error *error) {
    wp_path_facts facts;
    WP_TRY(wp_path_inspect(left, &facts, error));
    if (facts.kind != WP_PATH_FOLDER) {
        return facts.kind == WP_PATH_FILE ? wp_path_remove(left, error) : WP_OK;
    }
    /* A folder that cannot be deleted must not block every later writer. */
    return clear(left, final, NULL) == WP_OK ? WP_OK : move_aside(left, final, error);
}

wp_status wp_replacement_begin(wp_replacement *draft, const char *final, wp_error *error) {
    const char *name = wp_path_name(final);
    const char *parent = draft->parent.text;
    wp_path old;
    wp_path_facts facts;
    *draft = (wp_replacement){.final = final};
    wp_path_parent(&draft->parent, final);
    WP_TRY(wp_folder_ensure(parent, error));
    WP_TRY(
        wp_path_format(&draft->lock_path, error, "%s/.%.200s" WP_UNFINISHED ".lock", parent, name));
    WP_TRY(wp_lock_wait(draft->lock_path.text, &draft->lock, error));
    WP_TRY(wp_path_format(&draft->path, error, "%s/.%.200s.%d" WP_UNFINISHED, parent, name,
                          wp_lock_is_real(draft->lock) ? 0 : getpid()));
    WP_TRY(wp_path_format(&old, error, "%s.old", draft->path.text));
    WP_TRY(wp_path_inspect(old.text, &facts, error));
    if (facts.kind == WP_PATH_FOLDER) {
        wp_status status = wp_path_rename_new(old.text, final, error);
        WP_TRY(status == WP_EXISTS ? sweep(old.text, final, error) : status);
    }
    return sweep(draft->path.text, final, error);
}

void wp_replacement_end(wp_replacement *draft) {
    /* In this order, a failed checkpoint goes even when memory has run out. */
    if (draft->unfinished && wp_path_remove(draft->path.text, NULL) != WP_OK &&
        wp_commit_discard(draft->path.text, NULL) != WP_OK) {
        (void)clear(draft->path.text, draft->final, NULL);
    }
    if (draft->lock) {
        (void)wp_path_remove(draft->lock_path.text, NULL);
        wp_lock_release(draft->lock);
    }
}

wp_status wp_replacement_new_file(wp_replacement *draft, wp_file *file, wp_error *error) {
    draft->unfinished = true;
    WP_TRY(wp_file_create(file, draft->path.text, error));
    return wp_access_inherit(draft->final, draft->path.text, error);
}

wp_status wp_replacement_new_folder(wp_replacement *draft, wp_error *error) {
    draft->unfinished = true;
    WP_TRY(wp_folder_create(draft->path.text, error));
    return wp_access_hide(draft->final, draft->path.text, error);
}

wp_status wp_replace_file(wp_replacement *draft, bool overwrite, wp_error *error) {
    WP_TRY(
        (overwrite ? wp_path_rename : wp_path_rename_new)(draft->path.text, draft->final, error));
    draft->unfinished = false;
    return wp_folder_sync(draft->parent.text, error);
}

/* Where names cannot be swapped there is a moment with nothing at the path. Both the old and the
 * new folder are whole beside it then. */
static wp_status swap_in_steps(const wp_replacement *draft, wp_path *old, wp_error *error) {
    WP_TRY(wp_path_format(old, error, "%s.old", draft->path.text));
    WP_TRY(wp_path_rename_new(draft->final, old->text, error));
    wp_status status = wp_path_rename(draft->path.text, draft->final, error);
    if (status != WP_OK) {
        (void)wp_path_rename(old->text, draft->final, NULL);
    }
    return status;
}

wp_status wp_replace_folder(wp_replacement *draft, bool overwrite, wp_error *error) {
    wp_path old = draft->path;
    WP_TRY(wp_access_inherit(draft->final, draft->path.text, error));
    WP_TRY(wp_folder_sync(draft->path.text, error));
    wp_status status = wp_path_rename_new(draft->path.text, draft->final, error);
    bool swaps = status == WP_EXISTS && overwrite;
    status = swaps ? wp_path_exchange(draft->path.text, draft->final, error) : status;
    WP_TRY(swaps && status == WP_UNSUPPORTED ? swap_in_steps(draft, &old, error) : status);
    draft->unfinished = false;
    WP_TRY(wp_folder_sync(draft->parent.text, error));
    if (swaps) {
        (void)clear(old.text, draft->final, NULL);
    }
    return WP_OK;
}
