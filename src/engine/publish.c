/* The end of a flight: the commit, then the hook, the mirror and retention, in that order. */
#include "base/error.h"
#include "engine/parts.h"
#include "engine/retire.h"
#include "engine/run.h"
#include "format/tree_json.h"
#include "policy/retention.h"
#include "store/commit.h"

#include <inttypes.h>

static _Thread_local const wp_run *run_in_hook;

bool wp_run_in_hook(const wp_run *run) {
    return run_in_hook == run;
}

void wp_run_check_space(wp_run *run, uint64_t size_bytes) {
    uint64_t free_bytes = 0;
    char free_text[32];
    char size_text[32];
    if (!wp_ranks_lead(&run->ranks) ||
        wp_folder_free_bytes(run->directory, &free_bytes, NULL) != WP_OK) {
        return;
    }
    if (free_bytes < size_bytes && !run->warned_space) {
        wp_inbox_post(&run->inbox, WP_WARNING,
                      "The disk that holds %s has %s free, and the next save needs about %s. "
                      "Free some space, or keep fewer checkpoints.",
                      run->directory, wp_size_format(free_bytes, free_text),
                      wp_size_format(size_bytes, size_text));
    }
    run->warned_space = free_bytes < size_bytes;
}

/* Everything that could fail on this rank is done before it reports its part. */
static wp_status seal_part(wp_flight *flight, wp_error *error) {
    const wp_run *run = flight->run;
    wp_buffer *text = &flight->tree_text;
    if (text->size == 0) {
        wp_tree_write(flight->tree, &flight->plan.leaves, text);
    }
    WP_TRY(wp_buffer_check(text, error));
    WP_TRY(wp_history_record(flight->plan.files, flight->plan.file_count, &run->history,
                             flight->folder.text, flight->final.text, &flight->history, error));
    flight->history.tree_hash = wp_hash_bytes(text->data, text->size);
    return wp_ranks_lead(&run->ranks) ? WP_OK
                                      : wp_part_post(flight->folder.text, run->ranks.group.rank,
                                                     &flight->plan, text->data, error);
}

static bool replaces_parent(const wp_flight *flight) {
    return flight->run->parent_commit && flight->run->parent_step == flight->summary.about.step;
}

static wp_status inherit(wp_flight *flight, wp_catalog *parent, wp_error *error) {
    wp_checkpoint *about = &flight->summary.about;
    if (!replaces_parent(flight)) {
        return WP_OK;
    }
    WP_TRY(wp_catalog_add_checkpoint(parent, flight->run->history.folder, error));
    if (parent->count) {
        wp_checkpoint *old = parent->items[0];
        WP_TRY(wp_metrics_merge(&old->metrics, &old->metric_count, about->metrics,
                                about->metric_count, &parent->arena, error));
        about->metrics = old->metrics;
        about->metric_count = old->metric_count;
        about->pinned = old->pinned;
    }
    return WP_OK;
}

/* The other ranks' parts are about the size of this one, so they should not take much longer. */
static wp_patience patience_for(const wp_flight *flight) {
    enum { SHARE_OF_TIMEOUT = 30, LONGEST_GRACE_S = 20 };
    int64_t usual_ns = flight->run->ranks.group.timeout_ns;
    uint64_t grace_ns = wp_min(usual_ns / SHARE_OF_TIMEOUT, LONGEST_GRACE_S * WP_SECOND_NS);
    uint64_t own_ns = wp_clock_steady_ns() - flight->began_ns;
    return (wp_patience){usual_ns, (int64_t)wp_min(usual_ns, grace_ns + 2 * own_ns),
                         &flight->failing};
}

static wp_status commit(wp_flight *flight, wp_catalog *parent, wp_status status, wp_error *error) {
    const wp_group *group = &flight->run->ranks.group;
    const char *folder = flight->folder.text;
    wp_buffer manifest = {0};
    wp_patience patience = patience_for(flight);
    wp_error later;
    /* Even after a failure, the folder is not removed from under ranks that still write to it. */
    wp_status others = wp_parts_await(folder, group->world_size, &patience, &flight->progress,
                                      status == WP_OK ? error : &later);
    WP_CHECK(status == WP_OK ? others : status);
    WP_CHECK(inherit(flight, parent, error));
    WP_CHECK(wp_parts_join(folder, group->world_size, &flight->plan, flight->tree_text.data,
                           &flight->summary, &manifest, error));
    status = wp_commit_publish(folder, flight->final.text, &manifest, error);
done:
    if (status != WP_OK && *folder) {
        (void)wp_commit_discard(folder, NULL);
    }
    wp_buffer_free(&manifest);
    return status;
}

static void check_metrics_appear(wp_run *run, const wp_catalog *catalog) {
    /* A metric often comes only with the first evaluation. */
    enum { PATIENCE_COMMITS = 3 };
    for (size_t i = 0; i < run->keep.best_count && !run->warned_metrics; i++) {
        const wp_best *best = &run->keep.best[i];
        run->unseen_metric = NULL;
        if (wp_retention_best(best, catalog->items, catalog->count) == catalog->count) {
            run->unseen_metric = best->metric;
            break;
        }
    }
    if (run->commits >= PATIENCE_COMMITS) {
        wp_run_warn_unseen_metric(run);
    }
}

void wp_run_warn_unseen_metric(wp_run *run) {
    if (run->unseen_metric && !run->warned_metrics) {
        run->warned_metrics = true;
        wp_inbox_post(&run->inbox, WP_WARNING,
                      "The best checkpoints by \"%s\" are to be kept, but none in %s has a finite "
                      "value for it, so that rule keeps nothing. Give that metric with a save.",
                      run->unseen_metric, run->directory);
    }
}

/* Damage inside a data file shows only when it is read. Noting it keeps the checkpoint from
 * counting toward a limit, now and after a restart. */
static void note_damage(wp_run *run, const wp_catalog *catalog) {
    for (size_t i = 0; i < run->found_damaged.count; i++) {
        const wp_checkpoint *found = run->found_damaged.items[i];
        for (size_t k = 0; k < catalog->count; k++) {
            wp_checkpoint *listed = catalog->items[k];
            if (!listed->damage && strcmp(listed->path, found->path) == 0) {
                listed->damage = found->damage;
                (void)wp_notes_update(found->path, &(wp_notes){.damage = found->damage}, NULL);
            }
        }
    }
}

static wp_status retire_released(wp_run *run, const wp_catalog *catalog, wp_error *error) {
    for (size_t i = 0; i < catalog->count; i++) {
        wp_checkpoint *checkpoint = catalog->items[i];
        wp_path leftover = {""};
        if (checkpoint->keep || checkpoint->commit == run->last_commit) {
            continue;
        }
        if (run->mirror && wp_mirror_holds(run->mirror, wp_path_name(checkpoint->path))) {
            run->retention_owed = true;
            continue;
        }
        WP_TRY(wp_retire(checkpoint, &leftover, error));
        if (!checkpoint->keep) {
            wp_inbox_post(&run->inbox, WP_INFO, "Deleted %s: %s.%s%s", checkpoint->path,
                          checkpoint->reason,
                          *leftover.text ? " Your own files in it are now in " : "", leftover.text);
        }
    }
    return WP_OK;
}

void wp_run_prune(wp_run *run) {
    wp_status status = WP_OK;
    wp_catalog catalog = {0};
    wp_error error;
    run->retention_owed = false;
    WP_CHECK(wp_catalog_add_run(&catalog, run->directory, &error));
    note_damage(run, &catalog);
    check_metrics_appear(run, &catalog);
    WP_CHECK(wp_retention_decide(&run->keep, catalog.items, catalog.count, &catalog.arena, &error));
    status = retire_released(run, &catalog, &error);
done:
    if (status != WP_OK) {
        run->retention_owed = true;
        wp_inbox_post(&run->inbox, WP_WARNING,
                      "Old checkpoints were not pruned; the next save tries again. %s",
                      error.message);
    }
    wp_catalog_free(&catalog);
    if (status == WP_OK) {
        wp_catalog_free(&run->found_damaged);
    }
}

static wp_status follow_up(wp_flight *flight, wp_error *error) {
    wp_status status = WP_OK;
    wp_run *run = flight->run;
    wp_checkpoint *about = &flight->summary.about;
    char size[32];
    about->keep = WP_KEEP_NEWEST;
    about->reason = "newest";
    wp_inbox_post(&run->inbox, WP_INFO, "Saved step %" PRId64 " to %s (%s; %s).", about->step,
                  about->path, wp_size_format(about->size_bytes, size), flight->reason);
    if (run->options.on_commit) {
        run_in_hook = run;
        status = run->options.on_commit(run->options.context, about, error);
        run_in_hook = NULL;
    }
    if (run->mirror) {
        wp_mirror_submit(run->mirror, wp_path_name(about->path));
    }
    /* The hook may have been the upload that makes the older checkpoints dispensable. */
    WP_TRY(status);
    WP_TRY(wp_probe_committed(run->probe, about->path, error));
    if (run->retention_owed || run->found_damaged.count || wp_keep_has_rule(&run->keep) ||
        replaces_parent(flight)) {
        wp_run_prune(run);
    }
    wp_run_check_space(run, about->new_bytes);
    return WP_OK;
}

void wp_flight_finish(wp_flight *flight) {
    wp_run *run = flight->run;
    wp_error *error = &flight->error;
    wp_catalog parent = {0};
    wp_status status = error->status == WP_OK ? seal_part(flight, error) : error->status;
    if (wp_ranks_lead(&run->ranks)) {
        status = commit(flight, &parent, status, error);
        flight->committed = status == WP_OK;
    } else if (status != WP_OK && flight->folder.text[0]) {
        wp_part_post_failure(flight->folder.text, run->ranks.group.rank, error->message);
    }
    if (flight->committed) {
        run->last_commit = flight->summary.about.commit;
        run->commits++;
        status = follow_up(flight, error);
    }
    error->status = status;
    wp_catalog_free(&parent);
}
