#include "checkpoint/remote.h"

#include "base/error.h"
#include "os/anchor.h"

#include <stdlib.h>
#include <unistd.h>

static wp_status list_run(wp_remote *remote, wp_error *error) {
    wp_inventory *inventory = &remote->inventory;
    remote->store_url = remote->url;
    WP_TRY(wp_store_open(remote->url.text, NULL, NULL, &inventory->run, error));
    return wp_inventory_refresh(inventory, error);
}

/* Takes the URL for a folder of `parent`, if that has a checkpoint's files. Other tools write a
 * manifest.json too, but no data files with Waypost's names. */
static wp_status list_checkpoint(wp_remote *remote, const wp_path *parent, wp_error *error) {
    wp_status status = WP_OK;
    wp_inventory *inventory = &remote->inventory;
    const char *url = remote->url.text;
    wp_store_folder run;
    WP_TRY(wp_store_open(parent->text, NULL, NULL, &run, error));
    run.progress = &inventory->progress;
    WP_CHECK(run.store->list_one(&run, wp_path_name(url), &remote->listed, error));
    const wp_run_entry *entry = remote->listed.items;
    if (remote->listed.count && (wp_has_checkpoint_name(url) || remote->listed.is_checkpoint)) {
        remote->checkpoint = (wp_store_folder){run.store, url, run.progress, entry};
        wp_store_close(inventory->run.store);
        inventory->run = run;
        remote->store_url = *parent;
        return WP_OK;
    }
done:
    wp_store_close(run.store);
    return status;
}

static wp_status list(wp_remote *remote, wp_error *error) {
    const char *url = remote->url.text;
    const char *name = wp_path_name(url);
    wp_path parent;
    wp_path_parent(&parent, url);
    bool has_parent = strstr(parent.text, "://") != NULL;
    if (has_parent && strcmp(name, WP_MANIFEST_NAME) == 0) {
        remote->url = parent;
        return list(remote, error);
    }
    if (has_parent && wp_has_checkpoint_name(url)) {
        WP_TRY(list_checkpoint(remote, &parent, error));
        return remote->checkpoint.store
                   ? WP_OK
                   : WP_FAIL(error, WP_NOT_FOUND, "%s holds no checkpoint %s.", parent.text, name);
    }
    WP_TRY(list_run(remote, error));
    return has_parent && !remote->inventory.count ? list_checkpoint(remote, &parent, error) : WP_OK;
}

wp_status wp_remote_open(const char *url, const wp_io *io, wp_remote **out, wp_error *error) {
    wp_status status = WP_OK;
    wp_remote *remote = calloc(1, sizeof *remote);
    WP_TRY(remote ? WP_OK : WP_OUT_OF_MEMORY(error));
    remote->inventory.progress.io = io;
    remote->process = getpid();
    WP_CHECK(wp_path_clean(&remote->url, url, error));
    /* What is left of "s3://" would be taken for a folder. */
    WP_CHECK(wp_path_unless_url(url) || strstr(remote->url.text, "://")
                 ? WP_OK
                 : WP_FAIL(error, WP_INVALID, "The URL %s names no bucket or folder.", url));
    WP_CHECK(list(remote, error));
    *out = remote;
    return WP_OK;
done:
    wp_remote_close(remote);
    return status;
}

void wp_remote_close(wp_remote *remote) {
    if (remote) {
        wp_run_entries_free(&remote->listed);
        wp_inventory_free(&remote->inventory);
        wp_store_close(remote->process == getpid() ? remote->inventory.run.store : NULL);
        free(remote);
    }
}

wp_status wp_remote_follow_fork(wp_remote *remote, wp_store_folder *folder, wp_error *error) {
    wp_store_folder run;
    if (!remote || remote->process == getpid()) {
        return WP_OK;
    }
    WP_TRY(wp_store_open(remote->store_url.text, NULL, NULL, &run, error));
    remote->inventory.run = run;
    remote->process = getpid();
    folder->store = run.store;
    return WP_OK;
}

wp_status wp_remote_require_run(const wp_remote *remote, wp_error *error) {
    if (remote->checkpoint.store) {
        return WP_FAIL(error, WP_NOT_FOUND, "%s is one checkpoint, not a run.", remote->url.text);
    }
    return remote->inventory.count
               ? WP_OK
               : WP_FAIL(error, WP_NOT_FOUND,
                         "There is no run or checkpoint at %s. Check the URL. If it is of another "
                         "tool's model, download that first.",
                         remote->url.text);
}

static wp_status explain_absence(const wp_inventory *inventory, const int64_t *step,
                                 wp_error *error) {
    wp_run_entries whole = {.items = calloc(inventory->count + 1, sizeof *whole.items)};
    WP_TRY(whole.items ? WP_OK : WP_OUT_OF_MEMORY(error));
    for (size_t i = 0; i < inventory->count; i++) {
        if (wp_item_is_whole(&inventory->items[i])) {
            whole.items[whole.count++] = *inventory->items[i].entry;
        }
    }
    wp_status status = wp_run_explain_absence(inventory->run.path, &whole, step, error);
    free(whole.items);
    return status;
}

wp_status wp_remote_find(const wp_remote *remote, const int64_t *step, const wp_store_folder **out,
                         wp_error *error) {
    const wp_inventory *inventory = &remote->inventory;
    *out = &remote->checkpoint;
    if (remote->checkpoint.store) {
        return WP_OK;
    }
    WP_TRY(wp_remote_require_run(remote, error));
    for (size_t i = inventory->count; i-- > 0;) {
        const wp_inventory_item *item = &inventory->items[i];
        if (wp_item_is_whole(item) && (!step || item->entry->step == *step)) {
            *out = &item->folder;
            return WP_OK;
        }
    }
    return explain_absence(inventory, step, error);
}

/* From a new listing. WP_OK if that shows nothing more than the failed read did. */
static wp_status find_change(const wp_store_folder *now, wp_hash seal, wp_status failure,
                             wp_arena *arena, wp_error *error) {
    wp_description found;
    wp_status status = wp_describe(now, arena, &found, NULL);
    if (status != WP_OK) {
        return status == WP_NOT_FOUND
                   ? WP_FAIL(error, status, "%s was deleted while it was being read.", now->path)
                   : WP_OK;
    }
    const wp_summary *summary = &found.summary;
    if (failure == WP_EXISTS || (summary->file_count && !wp_hash_equal(seal, summary->seal))) {
        return wp_anchor_lost(now->path, error);
    }
    return failure == WP_NOT_FOUND && found.status == WP_CORRUPT
               ? WP_FAIL(error, WP_CORRUPT, "%s", summary->about.damage)
               : WP_OK;
}

wp_status wp_remote_judge(const wp_store_folder *folder, wp_hash seal, wp_status status,
                          const wp_io *io, wp_error *error) {
    if (status != WP_NOT_FOUND && status != WP_EXISTS && status != WP_CORRUPT) {
        return status;
    }
    wp_status change = WP_OK;
    wp_run_entries listed;
    wp_path parent;
    wp_path_parent(&parent, folder->path);
    wp_store_folder now = {folder->store, parent.text, .progress = &(wp_progress){.io = io}};
    if (now.store->list_one(&now, wp_path_name(folder->path), &listed, NULL) == WP_OK) {
        now.path = folder->path;
        now.listed = listed.count ? listed.items : NULL;
        change = find_change(&now, seal, status, &listed.arena, error);
    }
    wp_run_entries_free(&listed);
    return change == WP_OK ? status : change;
}
