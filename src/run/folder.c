#include "run/folder.h"
#include "base/error.h"
#include "checkpoint/followers.h"
#include "store/commit.h"
#include "store/node.h"
#include "store/requests.h"

#include <stdlib.h>
#include <unistd.h>

wp_status wp_run_folder_create(const char *directory, wp_error *error) {
    wp_place place = WP_PLACE_OTHER;
    WP_TRY(wp_place_identify(directory, &place, error));
    if (place == WP_PLACE_CHECKPOINT) {
        return WP_FAIL(error, WP_INVALID,
                       "%s is one checkpoint, not a run. Open the folder above it and ask for its "
                       "step, or start a new run from it.",
                       directory);
    }
    WP_TRY(wp_destination_check(directory, true, error));
    return wp_folder_ensure(directory, error);
}

static wp_status take_folder(wp_run_folder *folder, wp_error *error) {
    const char *directory = folder->config->directory;
    WP_TRY(wp_run_folder_create(directory, error));
    WP_TRY(wp_lock_run(directory, &folder->lock, error));
    return folder->config->is_spread ? wp_node_mark(directory, error) : WP_OK;
}

wp_status wp_run_folder_sweep(wp_run_folder *folder, wp_error *error) {
    wp_run_entries entries;
    size_t swept = 0;
    if (!folder->lock) {
        return WP_OK;
    }
    if (!wp_lock_is_real(folder->lock)) {
        wp_inbox_post(
            folder->config->inbox, WP_WARNING,
            "The file system of %s has no locks. A second writer would take over from this one, "
            "and what a killed one leaves behind is not removed.",
            folder->config->directory);
    } else if (wp_commit_sweep(folder->config->directory, &swept, error) != WP_OK) {
        wp_inbox_post(folder->config->inbox, WP_WARNING,
                      "%s It is no checkpoint, and you can delete it by hand.", error->message);
    }
    if (swept) {
        wp_inbox_post(folder->config->inbox, WP_INFO, "Removed %zu unfinished folder%s from %s.",
                      swept, swept == 1 ? "" : "s", folder->config->directory);
    }
    wp_requeue_mark(folder->config->directory, false);
    wp_status status = wp_run_entries_list(folder->config->directory, &entries, error);
    folder->last_commit = entries.last_commit;
    wp_run_entries_free(&entries);
    return status;
}

/* It only has to differ between runs, and must draw on no generator of the program's. */
static wp_hash new_identity(const wp_run_folder *folder) {
    struct {
        int64_t wall_ns, steady_ns, process, address;
        char host[64];
    } facts = {wp_clock_wall_ns(), wp_clock_steady_ns(), getpid(), (intptr_t)folder, ""};
    (void)gethostname(facts.host, sizeof facts.host - 1);
    return wp_hash_bytes(&facts, sizeof facts);
}

wp_status wp_run_folder_open(const wp_config *config, wp_run_folder **out, wp_error *error) {
    wp_run_folder *folder = *out = malloc(sizeof *folder);
    if (!folder) {
        return WP_OUT_OF_MEMORY(error);
    }
    *folder = (wp_run_folder){config, .retention_owed = true, .allowance = WP_SPARE_ALL};
    folder->identity = new_identity(folder);
    return config->keeps_folder ? take_folder(folder, error) : WP_OK;
}

void wp_parent_free(wp_parent *parent) {
    wp_previous_files_free(&parent->files);
    wp_poisons_free(&parent->poisons);
    wp_abandoned_free(&parent->abandoned);
}

void wp_run_folder_adopt(wp_run_folder *folder, wp_parent *parent) {
    wp_parent_free(&folder->parent);
    folder->parent = *parent;
    *parent = (wp_parent){0};
}

void wp_run_folder_free(wp_run_folder *folder) {
    if (folder) {
        wp_lock_release(folder->lock);
        wp_parent_free(&folder->parent);
        wp_previous_files_free(&folder->initial);
        wp_catalog_free(&folder->found_damaged);
        wp_buffer_free(&folder->wished);
        wp_buffer_free(&folder->untrimmable);
        free(folder);
    }
}

/* Whether the folder is as this writer left it. */
static wp_status check_undisturbed(const wp_run_folder *folder, wp_error *error) {
    wp_catalog catalog = {0};
    wp_status status = wp_catalog_add_run(&catalog, folder->config->directory, error);
    const wp_summary *newest =
        catalog.count ? wp_catalog_summary(&catalog, catalog.count - 1) : NULL;
    bool foreign = newest && folder->parent.commit && *newest->about.run_id &&
                   !wp_hash_equal(newest->run, folder->identity);
    if (status == WP_NOT_FOUND || (status == WP_OK && !newest && folder->parent.commit)) {
        status =
            WP_FAIL(error, WP_LOCKED,
                    "%s was moved or deleted while this job was training, so the job no longer "
                    "writes there. Put it back, or restart the job where the run now is.",
                    folder->config->directory);
    } else if (status == WP_OK && newest &&
               (foreign || newest->about.commit > folder->last_commit)) {
        status = WP_FAIL(error, WP_LOCKED,
                         "Another writer has committed %s, so this job no longer writes to that "
                         "folder. A run takes one writer at a time.",
                         newest->about.path);
    }
    wp_catalog_free(&catalog);
    return status;
}

/* A lock alone does not say: the folder can be moved or made again, the lock's file deleted, and
 * some file systems lock on one machine only. */
wp_status wp_run_folder_confirm(wp_run_folder *folder, wp_error *error) {
    bool lapsed = false;
    WP_TRY(wp_lock_check(folder->lock, folder->config->directory, &lapsed, error));
    if (!lapsed) {
        return WP_OK;
    }
    WP_TRY(check_undisturbed(folder, error));
    return wp_lock_renew(&folder->lock, folder->config->directory, error);
}
