/* The calls of a training loop. */
#include "run/run.h"

#include "base/error.h"
#include "run/supply.h"

#include <inttypes.h>

static wp_status check_usable(const wp_run *run, bool resumed, wp_error *error) {
    if (!run) {
        return WP_FAIL(error, WP_INVALID, "The run is not open.");
    }
    if (run->fork_depth != wp_fork_depth()) {
        return WP_FAIL(error, WP_INVALID, "%s was opened by the parent of this forked process.",
                       run->config.directory);
    }
    if (wp_job_in_hook(&run->config)) {
        return WP_FAIL(error, WP_INVALID, "A commit hook cannot call into its own run.");
    }
    if (run->resumed != resumed) {
        return WP_FAIL(error, WP_INVALID, "Call wp_run_resume once, before the first step.");
    }
    return WP_OK;
}

typedef wp_status (*run_call)(wp_run *run, const void *argument, wp_error *error);

/* Every call into a run passes here, so that the code below always has an error to fill. */
static wp_status enter(wp_run *run, bool resumed, run_call call, const void *argument,
                       wp_error *error) {
    wp_error spare;
    error = error ? error : &spare;
    WP_TRY(check_usable(run, resumed, error));
    wp_status status = call(run, argument, error);
    error->status = status;
    wp_config_deliver(&run->config);
    return status;
}

static wp_status begin_training(wp_run *run, wp_call call, wp_error *error) {
    run->training.steps_taken = 0;
    run->training.save_again = false;
    wp_agreement agreement = {.leader = {run->config.keep.best_count}};
    wp_status status = wp_run_survey(run, NULL, error);
    status = status == WP_OK ? wp_run_prepare(run, error) : status;
    WP_TRY(wp_ranks_agree(&run->ranks, call, run->step, status, &agreement, error));
    run->keeps_best = agreement.leader[0];
    wp_step_metrics_restart(&run->metrics, wp_run_restored(run));
    run->training.began_ns = wp_config_steady_ns(&run->config);
    wp_schedule_restart(&run->schedule, run->training.began_ns);
    wp_deadline_begin_step(&run->deadline, run->training.began_ns);
    return WP_OK;
}

static wp_status resume(wp_run *run, const void *argument, wp_error *error) {
    (void)argument;
    WP_TRY(wp_run_restore_at_opening(run, error));
    WP_TRY(begin_training(run, WP_CALL_RESUME, error));
    WP_TRY(wp_recording_begin(run, error));
    if (wp_run_restored(run) && run->config.mirror) {
        wp_mirror_submit(run->config.mirror, wp_path_name(run->folder->parent.files.folder));
    }
    if (wp_run_restored(run)) {
        wp_share_uploader_alert(run->config.share_uploader);
    }
    run->training.saved_commit = run->folder->parent.commit;
    run->resumed = true;
    return WP_OK;
}

wp_status wp_run_resume(wp_run *run, wp_error *error) {
    return enter(run, false, resume, NULL, error);
}

wp_status wp_run_metric(wp_run *run, const char *name, double value, wp_error *error) {
    WP_TRY(check_usable(run, true, error));
    return wp_step_metrics_set(&run->metrics, name, value, error);
}

static wp_status advance(wp_run *run, const void *given, wp_error *error) {
    wp_step_record record;
    WP_TRY(wp_options_copy(&record, sizeof record, given, "wp_step_record", error));
    WP_TRY(wp_recording_step(run, &record, error));
    return wp_run_end_step(run, error);
}

wp_status wp_run_advance(wp_run *run, wp_error *error) {
    return enter(run, true, advance, NULL, error);
}

wp_status wp_run_advance_with(wp_run *run, const wp_step_record *record, wp_error *error) {
    return enter(run, true, advance, record, error);
}

static wp_status save(wp_run *run, const void *argument, wp_error *error) {
    wp_save_request request = {WP_CALL_SAVE, "on request", run->config.options.blocking, false};
    (void)argument;
    wp_recording_metrics_of_save(run);
    WP_TRY(wp_run_collect_save(run, WP_CALL_SAVE, error));
    return wp_run_start_save(run, &request, error);
}

wp_status wp_run_save(wp_run *run, wp_error *error) {
    return enter(run, true, save, NULL, error);
}

static wp_status fence(wp_run *run, const void *argument, wp_error *error) {
    (void)argument;
    return wp_run_fence_save(run, false, error);
}

wp_status wp_run_fence(wp_run *run, wp_error *error) {
    return enter(run, true, fence, NULL, error);
}

static wp_status wait_for_commit(wp_run *run, const void *argument, wp_error *error) {
    (void)argument;
    return wp_run_collect_save(run, WP_CALL_WAIT, error);
}

wp_status wp_run_wait(wp_run *run, wp_error *error) {
    return enter(run, true, wait_for_commit, NULL, error);
}

static wp_status stop(wp_run *run, const void *argument, wp_error *error) {
    wp_save_request request = {WP_CALL_SAVE, "on a signal", true, false};
    (void)argument;
    WP_TRY(wp_run_collect_save(run, WP_CALL_SAVE, error));
    bool saved = run->folder->parent.commit && run->folder->parent.step == run->step;
    WP_TRY(run->training.steps_taken && !saved ? wp_run_start_save(run, &request, error) : WP_OK);
    wp_signals_answer(&run->signals, wp_signals_stop_cause());
    return WP_OK;
}

wp_status wp_run_stop(wp_run *run, wp_error *error) {
    return enter(run, true, stop, NULL, error);
}

static wp_status go_back(wp_run *run, const wp_rollback *rollback, wp_error *error) {
    bool found = false;
    wp_status status = wp_registry_keep(&run->registry, rollback, error);
    WP_TRY(wp_ranks_agree(&run->ranks, WP_CALL_RESTORE, run->step, status, NULL, error));
    WP_TRY(wp_run_go_back(run, rollback, &found, error));
    if (!found && rollback->before) {
        return WP_FAIL(error, WP_NOT_FOUND,
                       "%s holds no checkpoint from before step %" PRId64 " on its live line.",
                       run->config.directory, rollback->step);
    }
    return found ? WP_OK
                 : WP_FAIL(error, WP_NOT_FOUND, "%s holds no checkpoint to restore.",
                           run->config.directory);
}

static wp_status roll_back(wp_run *run, const void *given, wp_error *error) {
    wp_rollback rollback;
    WP_TRY(wp_options_copy(&rollback, sizeof rollback, given, "wp_rollback", error));
    WP_TRY(wp_run_collect_save(run, WP_CALL_RESTORE, error));
    WP_TRY(go_back(run, &rollback, error));
    wp_recording_rollback(run, wp_rollback_words(&rollback).text);
    run->training.is_mixed = rollback.keep_count > 0;
    return begin_training(run, WP_CALL_RESTORE, error);
}

wp_status wp_run_roll_back(wp_run *run, const wp_rollback *rollback, wp_error *error) {
    return enter(run, true, roll_back, rollback, error);
}

wp_status wp_run_restore(wp_run *run, const int64_t *step, wp_error *error) {
    const wp_rollback rollback = {sizeof rollback, step != NULL, .step = step ? *step : 0};
    return wp_run_roll_back(run, &rollback, error);
}

static wp_status gather(wp_run *run, const void *path, wp_error *error) {
    wp_agreement choice = {0};
    int64_t step = 0;
    bool was_saving = run->save.job;
    WP_TRY(wp_run_collect_save(run, WP_CALL_WAIT, error));
    bool is_named = !path || !wp_ranks_lead(&run->ranks) ||
                    wp_name_parse(wp_path_name(path), &choice.leader[0], &step);
    wp_status status = is_named ? WP_OK
                                : WP_FAIL(error, WP_INVALID, "%s is not a checkpoint of a run.",
                                          (const char *)path);
    choice.leader[1] = (uint64_t)step;
    WP_TRY(wp_ranks_agree(&run->ranks, WP_CALL_WAIT, run->step, status, &choice, error));
    if (!run->config.is_spread || !choice.leader[0]) {
        return WP_OK;
    }
    const wp_name name = wp_name_checkpoint(choice.leader[0], (int64_t)choice.leader[1]);
    status = wp_supply_all(run, WP_CALL_WAIT, name.text, error);
    if (status == WP_NOT_FOUND && was_saving) {
        wp_error_append(error, " A save was in progress, and retention followed it. Call `wait` "
                               "before you choose the checkpoint to gather.");
    }
    return status;
}

wp_status wp_run_gather(wp_run *run, const char *path, wp_error *error) {
    return enter(run, true, gather, path, error);
}

void wp_run_request_save(wp_run *run) {
    run->save_requested = true;
}

int64_t wp_run_step(const wp_run *run) {
    return run->step;
}

int64_t wp_run_saved_step(const wp_run *run) {
    return run->training.saved_step;
}

/* The first failure is the one returned. */
static wp_status shut_down(wp_run *run, bool orderly, wp_status status, wp_error *error) {
    wp_error later;
    bool interrupted = run->save.job && status == WP_CANCELLED;
    uint64_t commit = run->save.job                              ? run->save.commit
                      : run->training.saved_step < 0 && !orderly ? 0
                                                                 : run->training.saved_commit;
    if (interrupted) {
        run->save.job->control.cancelled = true;
    }
    later.status = wp_run_abandon_save(run, &later);
    /* Where the ranks commit together, each knows what came of that save. */
    commit = run->config.is_spread ? run->training.saved_commit : commit;
    if (run->resumed) {
        wp_recording_end(run, status != WP_OK && status != WP_STOPPED ? error->message
                              : orderly                               ? ""
                                        : "It ended with no last save.");
    }
    if (!interrupted && later.status != WP_CANCELLED) {
        /* If the last save failed, the commit before it is the one to resume from. */
        wp_error upload;
        upload.status = wp_mirror_await_last_upload(&run->config, orderly, commit, &upload);
        if (later.status == WP_OK && upload.status != WP_OK) {
            wp_error_copy(&later, &upload);
        }
        if (later.status == WP_OK && status == WP_OK) {
            wp_run_folder_prune_at_close(run->folder);
        }
    }
    wp_run_folder_warn_unseen_metric(run->folder);
    if (later.status != WP_OK && (status == WP_OK || status == WP_STOPPED)) {
        status = wp_error_copy(error, &later);
    }
    bool handled_signals = run->signals.numbers;
    wp_run_free(run);
    if (handled_signals) {
        wp_signals_pass_on();
    }
    return status;
}

static wp_status end(wp_run *run, bool saving, wp_error *error) {
    wp_error spare;
    error = error ? error : &spare;
    /* In a forked child the threads, the staging area and the lock are the parent's. */
    if (!run || run->fork_depth != wp_fork_depth()) {
        return WP_OK;
    }
    WP_TRY(check_usable(run, run->resumed, error));
    return shut_down(run, saving || run->signals.answered,
                     saving && run->resumed ? wp_run_finish_training(run, error) : WP_OK, error);
}

wp_status wp_run_close(wp_run *run, wp_error *error) {
    return end(run, true, error);
}

wp_status wp_run_abandon(wp_run *run, wp_error *error) {
    return end(run, false, error);
}
