/* The end of a flight: the commit, then the hook, the mirror and retention, in that order. */
#include "base/error.h"
#include "format/tree_json.h"
#include "policy/retention.h"
#include "ranks/parts.h"
#include "run/run.h"
#include "store/commit.h"

#include <inttypes.h>

static _Thread_local const wp_run *run_in_hook;

bool wp_run_in_hook(const wp_run *run) {
    return run_in_hook == run;
}

/* Everything that could fail on this rank is done before it reports its part. */
static wp_status seal_part(wp_flight *flight, wp_error *error) {
    const wp_run *run = flight->run;
    wp_buffer *text = &flight->tree_text;
    if (text->size == 0) {
        wp_tree_write(flight->tree, &flight->plan.leaves, text);
    }
    WP_TRY(wp_buffer_check(text, error));
    wp_run_judge_files(run, &flight->plan);
    WP_TRY(wp_previous_files_record(flight->plan.files, flight->plan.file_count,
                                    &run->previous_files, flight->folder.text, flight->final.text,
                                    &flight->previous_files, error));
    flight->previous_files.tree_hash = wp_hash_bytes(text->data, text->size);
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
    WP_TRY(wp_catalog_add_checkpoint(parent, flight->run->previous_files.folder, error));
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
static wp_timeouts timeouts_for(const wp_flight *flight) {
    enum { SHARE_OF_TIMEOUT = 30, LONGEST_GRACE_S = 20 };
    int64_t usual_ns = flight->run->ranks.group.timeout_ns;
    uint64_t grace_ns = wp_min(usual_ns / SHARE_OF_TIMEOUT, LONGEST_GRACE_S * WP_SECOND_NS);
    uint64_t own_ns = wp_clock_steady_ns() - flight->began_ns;
    return (wp_timeouts){usual_ns, (int64_t)wp_min(usual_ns, grace_ns + 2 * own_ns),
                         &flight->failing};
}

static wp_status commit(wp_flight *flight, wp_catalog *parent, wp_status status, wp_error *error) {
    const wp_group *group = &flight->run->ranks.group;
    const char *folder = flight->folder.text;
    wp_buffer manifest = {0};
    wp_timeouts timeouts = timeouts_for(flight);
    wp_error later;
    /* Even after a failure, the folder is not removed from under ranks that still write to it. */
    wp_status others = wp_parts_await(folder, group->world_size, &timeouts, &flight->progress,
                                      status == WP_OK ? error : &later);
    WP_CHECK(status == WP_OK ? others : status);
    WP_CHECK(inherit(flight, parent, error));
    WP_CHECK(wp_parts_join(folder, group->world_size, &flight->plan, flight->tree_text.data,
                           &flight->summary, &flight->run->poisons, &flight->poisons, &manifest,
                           error));
    WP_CHECK(wp_run_own_folder(flight->run, error));
    status = wp_commit_publish(folder, flight->final.text, &manifest, error);
done:
    /* In a folder that was made again, that name may be another job's. */
    if (status != WP_OK && *folder && wp_lock_is_in_place(flight->run->lock)) {
        (void)wp_commit_discard(folder, NULL);
    }
    wp_buffer_free(&manifest);
    return status;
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
        replaces_parent(flight) || flight->summary.unsupplied_links != run->unsupplied_links) {
        wp_run_prune(run);
    }
    run->unsupplied_links = flight->summary.unsupplied_links;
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
