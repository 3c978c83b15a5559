#include "checkpoint/remote.h"

#include "base/error.h"
#include "os/anchor.h"

#include <stdlib.h>

wp_status wp_remote_open(const char *url, const wp_io *io, wp_remote **out, wp_error *error) {
    wp_status status = WP_OK;
    wp_remote *remote = calloc(1, sizeof *remote);
    wp_path run;
    WP_TRY(remote ? WP_OK : WP_OUT_OF_MEMORY(error));
    remote->inventory.progress.io = io;
    WP_CHECK(wp_url_split(url, &run, &remote->only, error));
    WP_CHECK(wp_store_open(run.text, NULL, NULL, &remote->inventory.run, error));
    WP_CHECK(wp_inventory_refresh(&remote->inventory, error));
    *out = remote;
    return WP_OK;
done:
    wp_remote_close(remote);
    return status;
}

void wp_remote_close(wp_remote *remote) {
    if (remote) {
        wp_inventory_free(&remote->inventory);
        wp_store_close(remote->inventory.run.store);
        free(remote);
    }
}

static wp_status explain_absence(wp_remote *remote, const int64_t *step, wp_error *error) {
    wp_inventory *inventory = &remote->inventory;
    const char *url = inventory->run.path;
    if (!inventory->count) {
        return WP_FAIL(error, WP_NOT_FOUND,
                       "There is no run or checkpoint at %s%s%s. Check the URL. If it names "
                       "another tool's file, download that first.",
                       url, *remote->only.text ? "/" : "", remote->only.text);
    }
    wp_run_entries whole = {calloc(inventory->count, sizeof *whole.items), .count = 0};
    WP_TRY(whole.items ? WP_OK : WP_OUT_OF_MEMORY(error));
    for (size_t i = 0; i < inventory->count; i++) {
        if (wp_item_is_whole(&inventory->items[i])) {
            whole.items[whole.count++] = *inventory->items[i].entry;
        }
    }
    wp_status status = wp_run_explain_absence(url, &whole, step, error);
    free(whole.items);
    return status;
}

wp_status wp_remote_find(wp_remote *remote, const int64_t *step, const wp_store_folder **out,
                         wp_error *error) {
    const wp_inventory *inventory = &remote->inventory;
    if (*remote->only.text && inventory->count) {
        const wp_inventory_item *item = wp_inventory_find(inventory, remote->only.text);
        *out = item ? &item->folder : NULL;
        return item ? WP_OK
                    : WP_FAIL(error, WP_NOT_FOUND, "%s holds no checkpoint %s.",
                              inventory->run.path, remote->only.text);
    }
    for (size_t i = inventory->count; i-- > 0;) {
        const wp_inventory_item *item = &inventory->items[i];
        if (wp_item_is_whole(item) && (!step || item->entry->step == *step)) {
            *out = &item->folder;
            return WP_OK;
        }
    }
    return explain_absence(remote, step, error);
}

/* From a new listing. WP_OK if that shows nothing more than the read did. */
static wp_status find_change(wp_inventory *now, const char *path, wp_hash seal, wp_status failure,
                             wp_error *error) {
    if (wp_inventory_refresh(now, NULL) != WP_OK) {
        return WP_OK;
    }
    wp_inventory_item *item = wp_inventory_find(now, wp_path_name(path));
    if (item && wp_item_describe(item, NULL) != WP_OK) {
        return WP_OK;
    }
    if (!wp_item_is_whole(item)) {
        return WP_FAIL(error, WP_NOT_FOUND, "%s was deleted while it was being read.", path);
    }
    const wp_summary *summary = &item->found.summary;
    if (failure == WP_EXISTS || (summary->file_count && !wp_hash_equal(seal, summary->seal))) {
        return wp_anchor_lost(path, error);
    }
    return failure == WP_NOT_FOUND && item->found.status == WP_CORRUPT
               ? WP_FAIL(error, WP_CORRUPT, "%s", summary->about.damage)
               : WP_OK;
}

wp_status wp_remote_judge(const wp_store_folder *folder, wp_hash seal, wp_status status,
                          const wp_io *io, wp_error *error) {
    if (status != WP_NOT_FOUND && status != WP_EXISTS && status != WP_CORRUPT) {
        return status;
    }
    wp_path run;
    wp_path_parent(&run, folder->path);
    wp_inventory now = {{folder->store, .path = run.text}, .progress.io = io};
    wp_status change = find_change(&now, folder->path, seal, status, error);
    wp_inventory_free(&now);
    return change == WP_OK ? status : change;
}
