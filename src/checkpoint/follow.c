/* Taking each checkpoint of a run as it comes, from another process. */
#include "checkpoint/lease.h"
#include "checkpoint/pruning.h"
#include "policy/line.h"
#include "store/node.h"

#include <stdio.h>
#include <stdlib.h>

/* The pause between two looks grows with the wait. A look at a URL is a request. */
#define SHORTEST_PAUSE_NS (WP_SECOND_NS / 100)
#define LONGEST_PAUSE_NS (WP_SECOND_NS / 2)
#define LONGEST_REMOTE_PAUSE_NS (10 * WP_SECOND_NS)

struct wp_follower {
    wp_follow_options options;
    wp_io io;
    wp_progress progress;
    unsigned fork_depth;
    wp_path directory;
    wp_store_folder run;
    bool made_folder;

    wp_lease *lease; /* NULL at a URL */
    wp_claim claim;
    bool warned;
    bool has_released; /* a checkpoint, since it last applied the rules */

    char run_id[sizeof((wp_checkpoint *)NULL)->run_id];
    uint64_t listed;  /* the last commit that was added to `queue` */
    wp_catalog queue; /* those above the claim's `seen` are to come */
    wp_catalog current;
};

static void warn(const wp_follower *follower, const wp_error *problem, const char *consequence) {
    char message[sizeof problem->message + 256];
    (void)snprintf(message, sizeof message, "%s %s", problem->message, consequence);
    if (follower->options.on_warning) {
        follower->options.on_warning(follower->options.context, message);
    }
}

/* Following needs no right to write. Only being spared does. */
static bool claim(wp_follower *follower, uint64_t held) {
    wp_error problem;
    follower->claim.held = held;
    wp_status status =
        follower->lease ? wp_lease_claim(follower->lease, follower->claim, &problem) : WP_NOT_FOUND;
    if (status != WP_OK && status != WP_NOT_FOUND && !follower->warned) {
        follower->warned = true;
        warn(follower, &problem,
             "Retention does not know of this follower, and may delete a checkpoint under it.");
    }
    return status == WP_OK;
}

static void settle_debt(wp_follower *follower, bool is_leaving) {
    wp_error problem;
    bool settled = false;
    if (wp_prune_for_writer(follower->directory.text, is_leaving, &follower->io, &settled,
                            &problem) != WP_OK) {
        settled = true;
        if (!follower->warned) {
            warn(follower, &problem, "Old checkpoints were not pruned; `waypost prune` can.");
        }
        follower->warned = true;
    }
    follower->has_released &= !settled;
}

/* The folder is made if need be, so that the lease is there before the first checkpoint. */
static wp_status enter_folder(wp_follower *follower, const char *path, wp_error *error) {
    wp_place place = WP_PLACE_OTHER;
    wp_path_facts facts;
    const char *directory = follower->directory.text;
    WP_TRY(wp_path_absolute(&follower->directory, path, error));
    WP_TRY(wp_path_inspect(directory, &facts, error));
    WP_TRY(wp_place_identify(directory, &place, error));
    if (place == WP_PLACE_CHECKPOINT ||
        (facts.kind != WP_PATH_FOLDER && facts.kind != WP_PATH_MISSING)) {
        return WP_FAIL(error, WP_INVALID, "%s is %s. Only a run's folder can be followed.", path,
                       place == WP_PLACE_CHECKPOINT ? "one checkpoint" : "a file");
    }
    WP_TRY(facts.kind == WP_PATH_MISSING ? wp_destination_check(directory, true, error) : WP_OK);
    follower->made_folder =
        facts.kind == WP_PATH_MISSING && wp_folder_ensure(directory, NULL) == WP_OK;
    follower->run = *WP_LOCAL(directory);
    wp_lease_close(follower->lease);
    follower->lease = NULL;
    WP_TRY(wp_lease_open(directory, &follower->lease, error));
    (void)claim(follower, 0);
    return WP_OK;
}

/* A trainer keeps its run in a folder below its own, which may appear later. So may the mark of a
 * node. */
static wp_status locate(wp_follower *follower, wp_error *error) {
    char *path = wp_run_locate(follower->directory.text);
    WP_TRY(path ? WP_OK : WP_OUT_OF_MEMORY(error));
    wp_status status =
        strcmp(path, follower->directory.text) == 0 ? WP_OK : enter_folder(follower, path, error);
    free(path);
    if (status == WP_OK && wp_node_is_marked(follower->directory.text)) {
        return WP_FAIL(error, WP_UNSUPPORTED,
                       "%s holds only one node's part of a run with shared=False, so it cannot be "
                       "followed. Follow the run's mirror.",
                       follower->directory.text);
    }
    return status;
}

static wp_status enter_url(wp_follower *follower, const char *url, wp_error *error) {
    wp_name only;
    WP_TRY(wp_url_split(url, &follower->directory, &only, error));
    if (*only.text) {
        return WP_FAIL(error, WP_INVALID, "%s is one checkpoint. Only a run can be followed.", url);
    }
    return wp_store_open(follower->directory.text, NULL, NULL, &follower->run, error);
}

static wp_status start(wp_follower *follower, const char *directory,
                       const wp_follow_options *options, wp_error *error) {
    wp_follow_options *own = &follower->options;
    follower->fork_depth = wp_fork_depth();
    follower->progress.io = &follower->io;
    WP_TRY(wp_options_copy(own, sizeof *own, options, "wp_follow_options", error));
    WP_TRY(wp_options_copy(&follower->io, sizeof follower->io, own->io, "wp_io", error));
    follower->claim.backlog = own->has_backlog ? own->backlog : WP_DEFAULT_BACKLOG;
    WP_TRY(directory ? WP_OK : WP_FAIL(error, WP_INVALID, "A follower needs a run's folder."));
    const char *path = wp_path_unless_url(directory);
    WP_TRY(path ? enter_folder(follower, path, error) : enter_url(follower, directory, error));
    return path ? locate(follower, error) : WP_OK;
}

wp_status wp_follower_open(const char *directory, const wp_follow_options *options,
                           wp_follower **out, wp_error *error) {
    *out = calloc(1, sizeof **out);
    WP_TRY(*out ? WP_OK : WP_OUT_OF_MEMORY(error));
    wp_status status = start(*out, directory, options, error);
    if (status != WP_OK) {
        wp_follower_close(*out);
        *out = NULL;
    }
    return status;
}

/* Appends a checkpoint, unless it is unfinished or gone. */
static wp_status describe(wp_follower *follower, const wp_run_entry *entry, wp_catalog *catalog,
                          wp_error *error) {
    wp_path path;
    wp_description found;
    wp_commit_state state = WP_STATE_GONE;
    const wp_store_folder folder = {follower->run.store, path.text, &follower->progress, entry};
    WP_TRY(wp_path_join(&path, follower->run.path, entry->name.text, error));
    WP_TRY(folder.store->state(&folder, &state, error));
    wp_status status = state == WP_STATE_COMMITTED
                           ? wp_describe(&folder, &catalog->arena, &found, error)
                           : WP_NOT_FOUND;
    WP_TRY(status == WP_OK ? wp_catalog_add(catalog, &found.summary, error) : status);
    return WP_OK;
}

static wp_status describe_if_there(wp_follower *follower, const wp_run_entry *entry,
                                   wp_catalog *catalog, wp_error *error) {
    wp_status status =
        entry->kind == WP_ENTRY_NAMED ? describe(follower, entry, catalog, error) : WP_OK;
    return status == WP_NOT_FOUND ? WP_OK : status;
}

/* A run that was deleted and begun again counts its commits from the start. */
static wp_status notice_new_run(wp_follower *follower, const wp_run_entries *entries,
                                wp_error *error) {
    wp_catalog newest = {0};
    if (!entries->count || entries->last_commit == follower->listed) {
        return WP_OK;
    }
    wp_status status =
        describe_if_there(follower, &entries->items[entries->count - 1], &newest, error);
    const char *id = newest.count ? newest.items[0]->run_id : "";
    if (*id && strcmp(id, follower->run_id) != 0) {
        if (*follower->run_id) {
            follower->listed = follower->claim.seen = 0;
            wp_catalog_free(&follower->queue);
        }
        memcpy(follower->run_id, id, sizeof follower->run_id);
    }
    wp_catalog_free(&newest);
    return status;
}

static wp_status extend_queue(wp_follower *follower, const wp_run_entries *entries,
                              wp_error *error) {
    wp_catalog *queue = &follower->queue;
    WP_TRY(notice_new_run(follower, entries, error));
    if (follower->listed <= follower->claim.seen) {
        wp_catalog_free(queue);
    }
    for (size_t i = 0; i < entries->count; i++) {
        if (entries->items[i].commit > follower->listed) {
            WP_TRY(describe_if_there(follower, &entries->items[i], queue, error));
            follower->listed =
                queue->count ? queue->items[queue->count - 1]->commit : follower->listed;
        }
    }
    return wp_line_mark(queue->items, queue->count, 0, error);
}

/* Leaves it in `current`, if it is still there once it is claimed. */
static wp_status take(wp_follower *follower, const wp_run_entries *entries, uint64_t commit,
                      wp_error *error) {
    for (size_t i = 0; i < entries->count && !follower->current.count; i++) {
        if (entries->items[i].commit == commit) {
            WP_TRY(claim(follower, commit)
                       ? wp_lease_await_pruning(follower->lease, &follower->progress, error)
                       : WP_OK);
            WP_TRY(describe_if_there(follower, &entries->items[i], &follower->current, error));
        }
    }
    return WP_OK;
}

static wp_status look(wp_follower *follower, wp_error *error) {
    const wp_catalog *queue = &follower->queue;
    wp_run_entries entries = {0};
    WP_TRY(follower->lease && !follower->listed ? locate(follower, error) : WP_OK);
    follower->run.progress = &follower->progress;
    wp_status status = follower->run.store->list(&follower->run, &entries, error);
    WP_CHECK(status == WP_NOT_FOUND && follower->lease ? WP_OK : status);
    WP_CHECK(extend_queue(follower, &entries, error));
    for (size_t i = 0; i < queue->count && !follower->current.count; i++) {
        const wp_checkpoint *one = queue->items[i];
        if (one->commit <= follower->claim.seen) {
            continue;
        }
        if (wp_is_worth_following(queue->items, queue->count, i)) {
            WP_CHECK(take(follower, &entries, one->commit, error));
        } else if (one->damage) {
            wp_error damage;
            wp_error_set(&damage, WP_CORRUPT, "%s", one->damage);
            warn(follower, &damage, "The follower passes over it.");
        }
        follower->claim.seen = one->commit;
    }
done:
    wp_run_entries_free(&entries);
    return status;
}

wp_status wp_follower_next(wp_follower *follower, int64_t timeout_ns, const wp_checkpoint **out,
                           wp_error *error) {
    wp_error problem;
    int64_t began_ns = wp_clock_steady_ns();
    *out = NULL;
    if (follower->fork_depth != wp_fork_depth()) {
        return WP_FAIL(error, WP_INVALID, "The follower of %s belongs to this process's parent.",
                       follower->directory.text);
    }
    follower->has_released |= follower->current.count && follower->lease;
    wp_catalog_free(&follower->current);
    for (;;) {
        if (look(follower, &problem) != WP_OK) {
            return wp_error_copy(error, &problem);
        }
        *out = follower->current.count ? follower->current.items[0] : NULL;
        (void)claim(follower, *out ? (*out)->commit : 0);
        if (follower->has_released) {
            settle_debt(follower, false);
        }
        int64_t waited_ns = wp_clock_steady_ns() - began_ns;
        if (*out || (timeout_ns >= 0 && waited_ns >= timeout_ns)) {
            return WP_OK;
        }
        uint64_t pause_ns =
            follower->lease ? wp_min(SHORTEST_PAUSE_NS + waited_ns / 16, LONGEST_PAUSE_NS)
                            : wp_min(LONGEST_PAUSE_NS + waited_ns / 16, LONGEST_REMOTE_PAUSE_NS);
        pause_ns = timeout_ns < 0 ? pause_ns : wp_min(pause_ns, timeout_ns - waited_ns);
        WP_TRY(wp_progress_sleep(&follower->progress, (int64_t)pause_ns, error));
    }
}

void wp_follower_close(wp_follower *follower) {
    /* In a forked child the thread and the lease are the parent's. */
    if (!follower || follower->fork_depth != wp_fork_depth()) {
        return;
    }
    wp_lease_close(follower->lease);
    if (follower->lease) {
        settle_debt(follower, true);
    }
    if (follower->made_folder) {
        (void)wp_folder_remove(follower->directory.text, NULL);
    }
    wp_store_close(follower->run.store);
    wp_catalog_free(&follower->queue);
    wp_catalog_free(&follower->current);
    free(follower);
}
