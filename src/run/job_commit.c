/* The end of a save: the commit, then the hook, the mirror and retention, in that order. */
#include "base/error.h"
#include "checkpoint/followers.h"
#include "format/tree_json.h"
#include "policy/retention.h"
#include "ranks/parts.h"
#include "run/save_job.h"
#include "store/commit.h"

#include <inttypes.h>

static _Thread_local const wp_config *run_in_hook;

bool wp_job_in_hook(const wp_config *config) {
    return run_in_hook == config;
}

/* Once the files have their hashes: which are supplied, and which tensors have worsened. */
static void judge_files(wp_save_job *job) {
    wp_packing *packing = &job->packing;
    for (wp_data_file *file = packing->files; file < packing->files + packing->file_count; file++) {
        file->supplied = true;
        for (wp_piece *piece = file->pieces; piece < file->pieces + file->piece_count; piece++) {
            const wp_previous_files *parent = &job->folder->parent.files;
            const wp_past_piece *past = wp_previous_piece(parent, piece);
            unsigned worst = WP_FINITE;
            bool known = wp_previous_worst(parent, piece->name, &worst) ||
                         wp_previous_worst(&job->folder->initial, piece->name, &worst);
            piece->holds = file->linked && past ? past->holds : piece->holds;
            piece->worsened =
                known && piece->holds > worst && !wp_previous_files_hold(parent, piece);
            file->supplied = file->supplied && wp_previous_files_hold(&job->folder->initial, piece);
        }
    }
}

/* Everything that could fail on this rank is done before it reports its part. */
static wp_status seal_part(wp_save_job *job, wp_error *error) {
    wp_buffer *text = &job->tree_text;
    if (text->size == 0) {
        wp_tree_write(job->tree, &job->packing.leaves, text);
    }
    WP_TRY(wp_buffer_check(text, error));
    judge_files(job);
    WP_TRY(wp_previous_files_record(job->packing.files, job->packing.file_count,
                                    &job->folder->parent.files, job->unfinished.text,
                                    job->final.text, &job->result.saved.files, error));
    for (size_t i = 0; i < job->packing.file_count; i++) {
        job->result.saved.files.files[i].fingerprint = job->packing.packed_files[i].fingerprint;
    }
    job->result.saved.commit = job->summary.about.commit;
    job->result.saved.step = job->summary.about.step;
    job->result.saved.files.tree_hash = wp_hash_bytes(text->data, text->size);
    return wp_config_leads(job->config) || wp_job_commits_by_group(job)
               ? WP_OK
               : wp_part_post(job->unfinished.text, job->config->group.rank, &job->packing,
                              text->data, error);
}

/* The other ranks' parts are about the size of this one, so they should not take much longer. */
static wp_timeouts timeouts_for(const wp_save_job *job) {
    enum { SHARE_OF_TIMEOUT = 30, LONGEST_GRACE_S = 20 };
    int64_t usual_ns = job->config->group.timeout_ns;
    uint64_t grace_ns = wp_min(usual_ns / SHARE_OF_TIMEOUT, LONGEST_GRACE_S * WP_SECOND_NS);
    uint64_t own_ns = wp_clock_steady_ns() - job->began_ns;
    return (wp_timeouts){usual_ns, (int64_t)wp_min(usual_ns, grace_ns + 2 * own_ns),
                         &job->control.failing};
}

static wp_status commit(wp_save_job *job, wp_catalog *parent, wp_status status, wp_error *error) {
    const wp_group *group = &job->config->group;
    const char *folder = job->unfinished.text;
    wp_buffer manifest = {0};
    wp_timeouts timeouts = timeouts_for(job);
    wp_error later;
    /* Even after a failure, the folder is not removed from under ranks that still write to it. */
    wp_status others = wp_parts_await(folder, group->world_size, &timeouts, &job->progress,
                                      status == WP_OK ? error : &later);
    WP_CHECK(status == WP_OK ? others : status);
    WP_CHECK(wp_job_inherit(job, parent, error));
    WP_CHECK(wp_abandoned_add(&job->result.saved.abandoned, &job->summary.about, error));
    WP_CHECK(wp_parts_join(folder, group->world_size, &job->packing, job->tree_text.data,
                           &job->summary, &job->folder->parent.poisons, &job->result.saved.poisons,
                           &manifest, error));
    WP_CHECK(wp_run_folder_confirm(job->folder, error));
    status = wp_commit_publish(folder, job->final.text, &manifest, error);
done:
    /* In a folder that was made again, that name may be another job's. */
    if (status != WP_OK && *folder && wp_lock_is_in_place(job->folder->lock)) {
        (void)wp_commit_discard(folder, NULL);
    }
    wp_buffer_free(&manifest);
    return status;
}

static wp_status announce(wp_save_job *job, wp_error *error) {
    wp_status status = WP_OK;
    wp_checkpoint *about = &job->summary.about;
    char size[32];
    about->keep = WP_KEEP_NEWEST;
    about->reason = "newest";
    wp_inbox_post(job->config->inbox, WP_INFO, "Saved step %" PRId64 " to %s (%s; %s).",
                  about->step, about->path, wp_size_format(about->size_bytes, size), job->reason);
    wp_event event = wp_event_at(WP_EVENT_COMMITTED, &job->summary, "");
    event.duration_ns = wp_clock_steady_ns() - job->began_ns;
    wp_journal_event(job->config->journal, &event);
    wp_journal_flush(job->config->journal);
    if (job->config->options.on_commit) {
        run_in_hook = job->config;
        status = job->config->options.on_commit(job->config->options.context, about, error);
        run_in_hook = NULL;
    }
    if (job->config->mirror) {
        wp_mirror_offer(job->config->mirror, wp_path_name(about->path), about->time_ns);
    }
    /* The hook may have been the upload that makes the older checkpoints dispensable. */
    job->folder->retention_put_off &= status == WP_OK;
    if (status != WP_OK) {
        wp_debt_set(job->config->directory, false);
    }
    WP_TRY(status);
    return wp_probe_committed(job->config->probe, about->path, error);
}

static void prune(wp_save_job *job) {
    wp_run_folder *folder = job->folder;
    if (folder->found_damaged.count || wp_job_replaces_parent(job)) {
        wp_run_folder_prune(folder);
    } else if (folder->retention_owed || wp_keep_has_rule(&job->config->keep) ||
               job->summary.unsupplied_links != folder->unsupplied_links) {
        wp_run_folder_prune_when_due(folder, job->summary.about.new_bytes);
    }
}

/* All keepers must come to the same answer, so it follows from the commits alone. */
static bool is_pruning_due_on_all_nodes(const wp_save_job *job) {
    const wp_run_folder *folder = job->folder;
    return job->config->keeps_folder &&
           (folder->commits == 1 || folder->found_damaged.count || wp_job_replaces_parent(job) ||
            wp_keep_has_rule(&job->config->keep) ||
            job->summary.unsupplied_links != folder->unsupplied_links);
}

static wp_status follow_up(wp_save_job *job, wp_error *error) {
    wp_status status = wp_config_leads(job->config) ? announce(job, error) : WP_OK;
    if (wp_job_commits_by_group(job)) {
        wp_job_prune_spread(job, is_pruning_due_on_all_nodes(job), status, error);
    } else if (status == WP_OK) {
        prune(job);
    }
    WP_TRY(status);
    job->folder->unsupplied_links = job->summary.unsupplied_links;
    wp_run_folder_check_space(job->folder, job->summary.about.new_bytes);
    return WP_OK;
}

void wp_job_finish(wp_save_job *job) {
    wp_error *error = &job->result.error;
    wp_catalog parent = {0};
    wp_status status = error->status == WP_OK ? seal_part(job, error) : error->status;
    if (wp_job_commits_by_group(job)) {
        status = wp_job_commit_spread(job, status, error);
        job->result.committed = status == WP_OK;
    } else if (wp_config_leads(job->config)) {
        status = commit(job, &parent, status, error);
        job->result.committed = status == WP_OK;
    } else if (status != WP_OK && job->unfinished.text[0]) {
        wp_part_post_failure(job->unfinished.text, job->config->group.rank, error->message);
    }
    if (job->result.committed) {
        job->folder->last_commit = job->summary.about.commit;
        job->folder->commits++;
        status = follow_up(job, error);
    }
    wp_share_uploader_alert(job->config->share_uploader);
    error->status = status;
    job->result.duration_ns = wp_clock_steady_ns() - job->began_ns;
    wp_listener_end_save(job->config->listener, job->result.committed ? NULL : error,
                         job->final.text);
    wp_catalog_free(&parent);
}
