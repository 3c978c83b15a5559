/* The caller's side of a save: agreeing on it with the other ranks, waiting for it, and taking over
 * its result. */
#include "base/error.h"
#include "os/limits.h"
#include "policy/retention.h"
#include "run/run.h"
#include "run/wishes.h"

#include <inttypes.h>

static wp_status capture(wp_run *run, wp_save_job *job, wp_error *error) {
    const wp_run_options *options = &run->config.options;
    WP_TRY(options->before_save ? options->before_save(options->context, run, error) : WP_OK);
    WP_TRY(wp_job_capture(job, error));
    return wp_step_metrics_take(&run->metrics, &job->packing.arena, &job->summary.about, error);
}

/* Of the ranks that write to this one's folder, by what they have just agreed on. */
static uint64_t bytes_of_node(const wp_ranks *ranks) {
    uint64_t size_bytes = 0;
    for (int rank = 0; rank < ranks->group.world_size; rank++) {
        size_bytes +=
            ranks->keepers[rank] == ranks->group.rank ? wp_ranks_said(ranks, rank)->sum : 0;
    }
    return size_bytes;
}

/* A node makes room by itself, so it must first hear what the others keep. A quota shows only in
 * mid-save. Then it goes by the last round of retention, and before the first save there is none.
 */
static wp_status exchange_wishes(wp_run *run, wp_call call, uint64_t size_bytes, wp_error *error) {
    wp_run_folder *folder = run->folder;
    bool keeps = run->config.keeps_folder;
    uint64_t free_bytes = UINT64_MAX;
    wp_catalog catalog = {0};
    wp_buffer mine = {0};
    wp_texts all = {0};
    if (keeps) {
        (void)wp_folder_free_bytes(run->config.directory, &free_bytes, NULL);
    }
    wp_agreement is_due = {.highest = free_bytes < size_bytes || !folder->commits};
    WP_TRY(wp_ranks_agree(&run->ranks, call, run->step, WP_OK, &is_due, error));
    if (!is_due.highest) {
        return WP_OK;
    }
    wp_status status =
        keeps ? wp_run_folder_wish_before_save(folder, &catalog, &mine, error) : WP_OK;
    WP_CHECK(wp_ranks_gather_texts(&run->ranks, call, run->step, status, &mine, keeps ? &all : NULL,
                                   error));
    status = wp_wishes_join(&all, &catalog, &folder->wished, error);
    status = wp_ranks_agree(&run->ranks, call, run->step, status, NULL, error);
done:
    wp_texts_free(&all);
    wp_buffer_free(&mine);
    wp_catalog_free(&catalog);
    return status;
}

/* Each keeper finds room for its ranks' parts, and claims the folder that they go into. Rank 0 goes
 * first, and so picks the number. */
static wp_status claim_together(wp_run *run, wp_save_job *job, wp_call call, wp_status status,
                                wp_error *error) {
    wp_ranks *ranks = &run->ranks;
    wp_agreement agreement = {.highest = run->folder->last_commit,
                              .sum = status == WP_OK ? wp_job_bytes_to_write(job, true) : 0};
    WP_TRY(wp_ranks_agree(ranks, call, run->step, status, &agreement, error));
    uint64_t size_bytes = bytes_of_node(ranks);
    WP_TRY(run->config.is_spread ? exchange_wishes(run, call, size_bytes, error) : WP_OK);
    if (run->config.keeps_folder) {
        run->folder->last_commit = agreement.highest;
        status = wp_run_folder_ensure_room(run->folder, run->step, size_bytes, error);
    }
    status = status == WP_OK && wp_ranks_lead(ranks) ? wp_job_claim(job, error) : status;
    agreement.leader[0] = job->summary.about.commit;
    status = wp_ranks_agree(ranks, call, run->step, status, &agreement, error);
    job->summary.about.commit = agreement.leader[0];
    if (status == WP_OK && run->config.is_spread) {
        status = run->config.keeps_folder ? wp_job_claim(job, error) : WP_OK;
        status = wp_ranks_agree(ranks, call, run->step, status, NULL, error);
    }
    if (status != WP_OK && *job->unfinished.text) {
        (void)wp_folder_remove(job->unfinished.text, NULL);
    }
    return status;
}

/* Everything that the ranks must settle before any of them writes. */
static wp_status arrange(wp_run *run, wp_save_job *job, const wp_save_request *request,
                         bool *needed, wp_error *error) {
    wp_ranks *ranks = &run->ranks;
    WP_TRY(wp_ranks_share(ranks, request->call, run->step, capture(run, job, error), &job->packing,
                          &run->config.io, error));
    wp_status status = wp_job_pack(job, &run->samples, error);
    if (request->unless_unchanged) {
        status = status == WP_OK ? wp_job_find_change(job, needed, error) : status;
        wp_agreement agreement = {.highest = *needed};
        WP_TRY(wp_ranks_agree(ranks, request->call, run->step, status, &agreement, error));
        *needed = agreement.highest;
    }
    return ranks->group.world_size > 1 && *needed
               ? claim_together(run, job, request->call, status, error)
               : status;
}

static bool any_file_touched(const wp_previous_files *previous) {
    wp_path path;
    for (const wp_past_file *file = previous->files; file < previous->files + previous->file_count;
         file++) {
        bool linkable =
            file->size_bytes >= WP_LINK_FROM_BYTES && file->pieces->trend != WP_TREND_CHANGED;
        if (linkable && wp_path_join(&path, previous->folder, file->name, NULL) == WP_OK &&
            !wp_past_file_is_untouched(file, path.text)) {
            return true;
        }
    }
    return false;
}

/* A file that this save would link may have been written to, or found damaged by another process or
 * by an upload. */
static wp_status heal_if_in_doubt(wp_run *run, wp_call call, wp_error *error) {
    const wp_parent *parent = &run->folder->parent;
    bool healed = false;
    if (!parent->commit) {
        return WP_OK;
    }
    bool marked = run->config.keeps_folder && wp_damage_take_mark(run->config.directory);
    wp_agreement agreement = {.highest = marked || any_file_touched(&parent->files)};
    WP_TRY(wp_ranks_agree(&run->ranks, call, run->step, WP_OK, &agreement, error));
    return agreement.highest ? wp_run_heal(run, call, parent->files.folder, &healed, error) : WP_OK;
}

wp_status wp_run_start_save(wp_run *run, const wp_save_request *request, wp_error *error) {
    int64_t began_ns = wp_config_steady_ns(&run->config);
    bool needed = true;
    WP_TRY(heal_if_in_doubt(run, request->call, error));
    wp_save_job *job = wp_job_new(run->folder, &run->staging, run->step, request->reason);
    if (!job) {
        return wp_ranks_agree(&run->ranks, request->call, run->step, WP_OUT_OF_MEMORY(error), NULL,
                              error);
    }
    wp_status status = arrange(run, job, request, &needed, error);
    if (status != WP_OK || !needed) {
        if (wp_job_reached(job, WP_JOB_CAPTURED)) {
            wp_job_release(job, false);
        }
        wp_job_free(job);
        return status;
    }
    wp_save_in_progress *save = &run->save;
    *save = (wp_save_in_progress){job, .commit = job->summary.about.commit,
                                  .step_ns = (began_ns - run->training.began_ns) /
                                             (int64_t)wp_max(run->training.steps_taken, 1)};
    run->training.saved_ns = began_ns;
    run->training.warmed = false;
    wp_recording_save(run, &job->summary, request->reason);
    run->folder = NULL;
    run->training.save_again = run->training.is_mixed = false;
    run->training.saved_step = run->step;
    save->launched = wp_job_launch(job, request->blocking, run->training.has_begun);
    int64_t now_ns = wp_config_steady_ns(&run->config);
    save->pause_ns = now_ns - began_ns;
    wp_schedule_restart(&run->schedule, now_ns);
    wp_deadline_leave_out(&run->deadline, save->pause_ns);
    bool over =
        (save->launched.failed || !save->launched.threaded) && run->ranks.group.world_size == 1;
    return request->blocking || over ? wp_run_collect_save(run, request->call, error) : WP_OK;
}

wp_status wp_run_fence_save(wp_run *run, bool late, wp_error *error) {
    wp_save_job *job = run->save.job;
    if (job && !wp_job_reached(job, WP_JOB_RELEASED)) {
        int64_t began_ns = wp_config_steady_ns(&run->config);
        WP_TRY(wp_job_await(job, WP_JOB_COPIED, &run->config.io, error));
        wp_job_release(job, late);
        run->save.pause_ns += wp_config_steady_ns(&run->config) - began_ns;
    }
    return WP_OK;
}

static wp_status wait_until_done(wp_run *run, wp_error *error) {
    WP_TRY(wp_run_fence_save(run, false, error));
    return wp_job_await(run->save.job, WP_JOB_DONE, &run->config.io, error);
}

/* Takes the folder back, and returns this rank's outcome. The job is then the caller's to free. */
static wp_status join(wp_run *run, wp_error *error) {
    const wp_save_job *job = run->save.job;
    if (run->save.launched.threaded) {
        pthread_join(run->save.launched.thread, NULL);
    }
    run->folder = job->folder;
    run->save.job = NULL;
    wp_event event = wp_event_at(WP_EVENT_COLLECTED, &job->summary,
                                 job->result.error.status ? job->result.error.message : "");
    event.pause_ns = run->save.pause_ns;
    wp_journal_event(run->config.journal, &event);
    if (job->result.error.status == WP_OK) {
        return WP_OK;
    }
    wp_error_copy(error, &job->result.error);
    wp_error_prepend(error, "The save of step %" PRId64 " %s. ", job->summary.about.step,
                     job->result.committed ? "is committed, but its hook failed" : "failed");
    return job->result.error.status;
}

static bool any_tensor_changed(const wp_previous_files *previous_files) {
    for (size_t i = 0; i < previous_files->piece_count; i++) {
        if (previous_files->pieces[i].trend != WP_TREND_SAME) {
            return true;
        }
    }
    return false;
}

static void adopt(wp_run *run, wp_parent *saved, bool changed) {
    int64_t parent_step = run->folder->parent.step;
    if (!changed && saved->step > parent_step && !run->training.warned_unchanged) {
        run->training.warned_unchanged = true;
        wp_inbox_post(&run->inbox, WP_WARNING,
                      "No tensor of the state changed between steps %" PRId64 " and %" PRId64
                      ", so these checkpoints may not hold what is being trained. %s",
                      parent_step, saved->step,
                      saved->poisons.count ? "Some have become NaN or infinite: see `waypost ls`."
                                           : "If the loop rebinds a local variable, put the new "
                                             "value back into the state.");
    }
    run->training.saved_commit = saved->commit;
    wp_run_folder_adopt(run->folder, saved);
}

/* Rank 0's writer cannot tell a dead rank from a slow one, but a collective can. So rank 0 waits
 * for the others here first. `lost` says what came of that. */
static wp_status wait_for_ranks(wp_run *run, wp_call call, wp_error *lost, wp_error *error) {
    lost->status = WP_OK;
    if (wp_job_commits_by_group(run->save.job)) {
        WP_TRY(wp_run_fence_save(run, false, error));
        WP_TRY(wp_run_serve_writers(run, call, error));
        return wait_until_done(run, error);
    }
    WP_TRY(wp_ranks_lead(&run->ranks) ? wp_run_fence_save(run, false, error)
                                      : wait_until_done(run, error));
    if (!run->save.ranks_met) {
        run->save.ranks_met = true;
        lost->status = wp_ranks_agree(&run->ranks, call, run->step, WP_OK, NULL, lost);
    }
    run->save.job->control.failing = run->ranks.broken;
    return wait_until_done(run, error);
}

/* A file that cannot be healed holds tensors that have changed since, so a new save is the cure. */
static wp_status heal_rot(wp_run *run, wp_call call, wp_error *error) {
    wp_agreement agreement = {0};
    bool healed = false;
    WP_TRY(wp_run_heal(run, call, run->folder->parent.files.folder, &healed, error));
    for (size_t i = 0; i < run->folder->parent.files.file_count; i++) {
        agreement.highest |= run->folder->parent.files.files[i].rotted;
    }
    WP_TRY(wp_ranks_agree(&run->ranks, call, run->step, WP_OK, &agreement, error));
    run->training.save_again = agreement.highest;
    if (run->training.save_again && wp_ranks_lead(&run->ranks)) {
        wp_error_set(error, WP_CORRUPT, "%s links to a file that is damaged.",
                     run->folder->parent.files.folder);
        wp_inbox_post(&run->inbox, WP_DAMAGE, "%s The state is saved again.", error->message);
        (void)wp_notes_update(WP_LOCAL(run->folder->parent.files.folder),
                              &(wp_notes){.damage = error->message}, NULL);
    }
    return WP_OK;
}

wp_status wp_run_collect_save(wp_run *run, wp_call call, wp_error *error) {
    wp_save_job *job = run->save.job;
    wp_error lost;
    if (!job) {
        return WP_OK;
    }
    WP_TRY(wait_for_ranks(run, call, &lost, error));
    wp_status status = join(run, error);
    if (lost.status != WP_OK && (status == WP_OK || status == WP_CORRUPT)) {
        status = wp_error_copy(error, &lost);
    }
    wp_save_result *result = &job->result;
    wp_agreement agreement = {.leader = {result->committed},
                              .highest = any_tensor_changed(&result->saved.files),
                              .sum = result->found_rot};
    status = wp_ranks_agree(&run->ranks, call, run->step, status, &agreement, error);
    bool is_first = result->committed && wp_ranks_lead(&run->ranks) && !run->folder->parent.commit;
    if (agreement.leader[0]) {
        adopt(run, &result->saved, agreement.highest || status != WP_OK);
    }
    /* The writers' threads take processor time from training unless cores are idle. */
    bool counts = run->save.launched.threaded && !run->config.options.clock_ns;
    wp_schedule_charge(&run->schedule,
                       run->save.pause_ns +
                           (counts ? job->progress.processor_ns / wp_cpus_usable() : 0));
    wp_deadline_note_save(&run->deadline, (int64_t)wp_max(run->save.pause_ns, result->duration_ns));
    if (is_first && !wp_keep_has_rule(&run->config.keep)) {
        wp_run_remark_on_disk(run, job->summary.about.size_bytes,
                              run->save.step_ns > 0 ? run->save.step_ns : 0);
    }
    wp_job_free(job);
    return status == WP_OK && agreement.sum ? heal_rot(run, call, error) : status;
}

wp_status wp_run_abandon_save(wp_run *run, wp_error *error) {
    wp_save_job *job = run->save.job;
    if (!job) {
        return WP_OK;
    }
    job->control.failing = true;
    wp_job_cut_off(job);
    if (wait_until_done(run, error) != WP_OK) {
        job->control.cancelled = true;
        (void)wp_job_await(job, WP_JOB_COPIED, NULL, NULL);
        (void)wp_run_fence_save(run, false, error);
    }
    wp_status status = join(run, error);
    if (job->result.committed && wp_job_commits_by_group(job)) {
        run->training.saved_commit = job->summary.about.commit;
    }
    /* With no group to agree over, such a save cannot finish, and that is no new failure. */
    if (status == WP_TIMEOUT && wp_job_commits_by_group(job)) {
        wp_inbox_post(&run->inbox, WP_INFO, "%s", error->message);
        status = WP_OK;
    }
    wp_job_free(job);
    return status;
}
