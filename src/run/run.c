/* The calls of a training loop. */
#include "run/run.h"

#include "base/error.h"

#include <inttypes.h>
#include <stdlib.h>

/* What a rank wants at the next step. The highest wins, and each includes those below it. */
enum { VOTE_NOTHING, VOTE_LAND, VOTE_SAVE, VOTE_STOP /* plus the signal's number */ };

int64_t wp_run_steady_ns(const wp_run *run) {
    return run->options.clock_ns ? run->options.clock_ns(run->options.context)
                                 : wp_clock_steady_ns();
}

static wp_status check_usable(const wp_run *run, bool resumed, wp_error *error) {
    if (!run) {
        return WP_FAIL(error, WP_INVALID, "The run is not open.");
    }
    if (run->fork_depth != wp_fork_depth()) {
        return WP_FAIL(error, WP_INVALID, "%s was opened by the parent of this forked process.",
                       run->directory);
    }
    if (wp_run_in_hook(run)) {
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
    wp_inbox_deliver(&run->inbox, run->options.on_message, run->options.context);
    return status;
}

static wp_status refuse_checkpoints(wp_run *run, wp_error *error) {
    wp_path newest;
    wp_status status = wp_run_find(run->directory, NULL, &newest, error);
    if (status == WP_OK || (run->mirror && wp_mirror_has_checkpoints(run->mirror))) {
        return WP_FAIL(error, WP_EXISTS,
                       "A fresh start was asked for, but %s%s already holds checkpoints. "
                       "Resume from them, or use another folder.",
                       status == WP_OK ? "" : "the mirror of ", run->directory);
    }
    return status == WP_NOT_FOUND ? WP_OK : status;
}

static wp_status begin_training(wp_run *run, wp_call call, wp_error *error) {
    run->steps_taken = 0;
    run->save_again = false;
    wp_agreement agreement = {.leader = {run->keep.best_count}};
    wp_status status = wp_run_survey(run, NULL, error);
    status = status == WP_OK ? wp_run_prepare(run, error) : status;
    WP_TRY(wp_ranks_agree(&run->ranks, call, run->step, status, &agreement, error));
    run->watches_scores = agreement.leader[0];
    wp_run_forget_scores(run);
    wp_schedule_restart(&run->schedule, wp_run_steady_ns(run));
    return WP_OK;
}

static wp_status resume(wp_run *run, const void *argument, wp_error *error) {
    const wp_run_options *options = &run->options;
    bool found = false;
    (void)argument;
    if (options->resume == WP_RESUME_NEVER) {
        wp_status status = wp_ranks_lead(&run->ranks) ? refuse_checkpoints(run, error) : WP_OK;
        WP_TRY(wp_ranks_agree(&run->ranks, WP_CALL_RESUME, run->step, status, NULL, error));
    } else {
        const int64_t *step = options->resume == WP_RESUME_STEP ? &options->resume_step : NULL;
        WP_TRY(step ? wp_run_go_on_after_rollback(run, &found, error) : WP_OK);
        WP_TRY(found ? WP_OK : wp_run_go_back(run, step, false, &found, error));
    }
    if (!found && options->start_from) {
        WP_TRY(wp_run_start_from(run, options->start_from, error));
    }
    if (found && run->mirror) {
        wp_mirror_submit(run->mirror, wp_path_name(run->previous_files.folder));
    }
    WP_TRY(begin_training(run, WP_CALL_RESUME, error));
    run->saved_commit = run->parent_commit;
    run->resumed = true;
    return WP_OK;
}

wp_status wp_run_resume(wp_run *run, wp_error *error) {
    return enter(run, false, resume, NULL, error);
}

wp_status wp_run_metric(wp_run *run, const char *name, double value, wp_error *error) {
    WP_TRY(check_usable(run, true, error));
    WP_TRY(wp_metrics_check(&(wp_metric){name, value}, 1, error));
    size_t at = 0;
    while (at < run->metric_count && strcmp(run->metrics[at].name, name) != 0) {
        at++;
    }
    if (at == run->metric_count) {
        WP_TRY(WP_RESERVE(run->metrics, run->metric_capacity, at + 1, error));
        run->metrics[at].name = strdup(name);
        WP_TRY(run->metrics[at].name ? WP_OK : WP_OUT_OF_MEMORY(error));
        run->metric_count++;
    }
    run->metrics[at].value = value;
    run->metrics[at].spent = false;
    return WP_OK;
}

/* An earlier step's score must not pass for this one's. */
static void end_metrics(wp_run *run) {
    size_t kept = 0;
    for (size_t i = 0; i < run->metric_count; i++) {
        if (run->metrics[i].spent) {
            free(run->metrics[i].name);
        } else {
            run->metrics[kept] = run->metrics[i];
            run->metrics[kept++].spent = true;
        }
    }
    run->metric_count = kept;
}

/* Lands the save in flight and saves what it did not. A failure of that one is still returned, but
 * does not keep this last save from being tried. */
static wp_status save_last(wp_run *run, wp_call call, const char *reason, wp_error *error) {
    wp_error earlier;
    earlier.status = wp_flight_land(run, call, &earlier);
    if (run->flight || run->ranks.broken) {
        return wp_error_copy(error, &earlier);
    }
    bool rolled_back = run->parent_commit != run->saved_commit;
    bool saved = run->parent_commit && run->parent_step == run->step && !rolled_back;
    wp_save_request request = {call, reason, true, saved && !run->save_again};
    if (run->steps_taken || (run->trained && rolled_back) || run->save_again) {
        WP_TRY(wp_flight_start(run, &request, error));
    }
    return earlier.status == WP_OK ? WP_OK : wp_error_copy(error, &earlier);
}

static int pending_signal(const wp_run *run) {
    return run->signals.numbers ? wp_signal_received() : 0;
}

static wp_status stopped(wp_run *run, int number, wp_error *error) {
    wp_signals_answer(&run->signals, number);
    wp_error_set(error, WP_STOPPED, "Stopped by signal %d at step %" PRId64 ". %s can be resumed.",
                 number, run->step, run->directory);
    wp_inbox_post(&run->inbox, WP_INFO, "%s", error->message);
    wp_inbox_deliver(&run->inbox, run->options.on_message, run->options.context);
    if (!run->options.mirror) {
        wp_signals_pass_on();
    }
    return WP_STOPPED;
}

/* Only rank 0 looks at its clock, so skew between the ranks' clocks cannot matter. */
static int32_t own_vote(wp_run *run, wp_due *due) {
    bool busy = run->flight && !run->flight->finished;
    bool leads = wp_ranks_lead(&run->ranks);
    if (pending_signal(run)) {
        return VOTE_STOP + pending_signal(run);
    }
    if (leads && wp_schedule_uses_time(&run->schedule)) {
        int64_t now_ns = wp_run_steady_ns(run);
        /* A caller's clock may step back. */
        if (now_ns < run->schedule.since_ns) {
            wp_schedule_restart(&run->schedule, now_ns);
        }
        wp_schedule by_time = run->schedule;
        by_time.every_steps = 0;
        /* Until a save has landed, the budget does not know what it cost. */
        by_time.max_overhead = run->flight ? 0 : by_time.max_overhead;
        *due = wp_schedule_due(&by_time, run->step, now_ns, busy);
    }
    if (*due != WP_NOT_DUE ||
        (run->save_requested && atomic_exchange(&run->save_requested, false))) {
        return VOTE_SAVE;
    }
    return leads && run->flight && !busy ? VOTE_LAND : VOTE_NOTHING;
}

static wp_status act(wp_run *run, int32_t vote, wp_due due, wp_error *error) {
    char reason[64];
    if (vote >= VOTE_STOP) {
        WP_TRY(save_last(run, WP_CALL_ADVANCE, "on a signal", error));
        return stopped(run, vote - VOTE_STOP, error);
    }
    if (wp_schedule_due(&run->schedule, run->step, 0, true) == WP_DUE_STEPS) {
        due = WP_DUE_STEPS;
    }
    bool wanted =
        wp_probe_wants_save(run->probe, run->step) || vote == VOTE_SAVE || due != WP_NOT_DUE;
    wp_status status =
        wanted || vote == VOTE_LAND ? wp_flight_land(run, WP_CALL_ADVANCE, error) : WP_OK;
    if (status != WP_OK && wanted) {
        wp_error_append(error, " The save due at step %" PRId64 " was not started.", run->step);
    }
    WP_TRY(status);
    bool best = false;
    WP_TRY(wanted ? WP_OK : wp_run_has_new_best(run, &best, error));
    if (wanted || best || run->save_again) {
        wp_save_request request = {WP_CALL_ADVANCE, best ? "a new best" : "on request",
                                   run->options.blocking, false};
        request.reason = due ? wp_schedule_reason(&run->schedule, due, reason) : request.reason;
        return wp_flight_start(run, &request, error);
    }
    /* The first step shows what memory training needs, and an optimizer creates its state in it. */
    if (run->steps_taken == 1 && !run->flight) {
        return wp_ranks_agree(&run->ranks, WP_CALL_ADVANCE, run->step, wp_run_prepare(run, error),
                              NULL, error);
    }
    return WP_OK;
}

static wp_status advance_alone(wp_run *run, wp_error *error) {
    wp_due due = WP_NOT_DUE;
    int32_t vote = own_vote(run, &due);
    return act(run, vote, due, error);
}

static wp_status advance_together(wp_run *run, wp_error *error) {
    int32_t vote = VOTE_NOTHING;
    wp_error later;
    WP_TRY(wp_ranks_count_votes(&run->ranks, &vote, error));
    wp_status status = act(run, vote, vote == VOTE_SAVE ? run->voted_for : WP_NOT_DUE, error);
    if (status == WP_STOPPED) {
        return status;
    }
    run->voted_for = WP_NOT_DUE;
    wp_status cast = wp_ranks_vote(&run->ranks, own_vote(run, &run->voted_for), &later);
    return status == WP_OK && cast != WP_OK ? wp_error_copy(error, &later) : status;
}

static wp_status advance(wp_run *run, const void *argument, wp_error *error) {
    (void)argument;
    run->step++;
    run->steps_taken++;
    run->trained = true;
    end_metrics(run);
    wp_run_note_scores(run);
    WP_TRY(run->flight ? wp_flight_fence(run->flight, true, error) : WP_OK);
    return (run->ranks.group.world_size == 1 ? advance_alone : advance_together)(run, error);
}

wp_status wp_run_advance(wp_run *run, wp_error *error) {
    return enter(run, true, advance, NULL, error);
}

static wp_status save(wp_run *run, const void *argument, wp_error *error) {
    wp_save_request request = {WP_CALL_SAVE, "on request", run->options.blocking, false};
    (void)argument;
    WP_TRY(wp_flight_land(run, WP_CALL_SAVE, error));
    return wp_flight_start(run, &request, error);
}

wp_status wp_run_save(wp_run *run, wp_error *error) {
    return enter(run, true, save, NULL, error);
}

static wp_status fence(wp_run *run, const void *argument, wp_error *error) {
    (void)argument;
    return run->flight ? wp_flight_fence(run->flight, false, error) : WP_OK;
}

wp_status wp_run_fence(wp_run *run, wp_error *error) {
    return enter(run, true, fence, NULL, error);
}

static wp_status wait_for_commit(wp_run *run, const void *argument, wp_error *error) {
    (void)argument;
    return wp_flight_land(run, WP_CALL_WAIT, error);
}

wp_status wp_run_wait(wp_run *run, wp_error *error) {
    return enter(run, true, wait_for_commit, NULL, error);
}

static wp_status stop(wp_run *run, const void *argument, wp_error *error) {
    wp_save_request request = {WP_CALL_SAVE, "on a signal", true, false};
    (void)argument;
    WP_TRY(wp_flight_land(run, WP_CALL_SAVE, error));
    bool saved = run->parent_commit && run->parent_step == run->step;
    WP_TRY(run->steps_taken && !saved ? wp_flight_start(run, &request, error) : WP_OK);
    wp_signals_answer(&run->signals, wp_signal_received());
    return WP_OK;
}

wp_status wp_run_stop(wp_run *run, wp_error *error) {
    return enter(run, true, stop, NULL, error);
}

static wp_status restore(wp_run *run, const void *step, wp_error *error) {
    bool found = false;
    WP_TRY(wp_flight_land(run, WP_CALL_RESTORE, error));
    wp_status status = wp_run_go_back(run, step, true, &found, error);
    if (status == WP_OK && !found) {
        return WP_FAIL(error, WP_NOT_FOUND, "%s holds no checkpoint to restore.", run->directory);
    }
    WP_TRY(status);
    for (size_t i = 0; i < run->metric_count; i++) {
        run->metrics[i].spent = true;
    }
    end_metrics(run);
    return begin_training(run, WP_CALL_RESTORE, error);
}

wp_status wp_run_restore(wp_run *run, const int64_t *step, wp_error *error) {
    return enter(run, true, restore, step, error);
}

void wp_run_request_save(wp_run *run) {
    run->save_requested = true;
}

int64_t wp_run_step(const wp_run *run) {
    return run->step;
}

int64_t wp_run_saved_step(const wp_run *run) {
    return run->saved_step;
}

const wp_checkpoint *wp_run_restored(const wp_run *run) {
    return run->restored.count ? run->restored.items[0] : NULL;
}

/* The first failure is the one returned. */
static wp_status shut_down(wp_run *run, bool orderly, wp_status status, wp_error *error) {
    wp_error later;
    bool interrupted = run->flight && status == WP_CANCELLED;
    if (interrupted) {
        run->flight->cancelled = true;
    }
    /* Among ranks the number is settled before the writer's thread starts. */
    bool among_ranks = run->flight && run->ranks.group.world_size > 1;
    uint64_t commit = among_ranks           ? run->flight->summary.about.commit
                      : run->saved_step < 0 ? 0
                                            : run->saved_commit;
    later.status = wp_flight_abandon(run, &later);
    if (!interrupted && later.status != WP_CANCELLED) {
        /* If the last save failed, the commit before it is the one to resume from. */
        wp_error upload;
        upload.status = wp_run_await_mirror(run, orderly, commit, &upload);
        if (later.status == WP_OK && upload.status != WP_OK) {
            wp_error_copy(&later, &upload);
        }
        if (run->mirror && run->retention_owed && run->commits && later.status == WP_OK &&
            status == WP_OK) {
            wp_run_prune(run);
        }
    }
    wp_run_warn_unseen_metric(run);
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

static wp_status finish_training(wp_run *run, wp_error *error) {
    int32_t vote = VOTE_NOTHING;
    wp_agreement agreement = {.highest = (uint64_t)pending_signal(run)};
    WP_TRY(wp_ranks_agree(&run->ranks, WP_CALL_CLOSE, run->step, WP_OK, &agreement, error));
    WP_TRY(wp_ranks_count_votes(&run->ranks, &vote, error));
    WP_TRY(save_last(run, WP_CALL_CLOSE, "at the end", error));
    /* A signal may also have come during that save. */
    agreement.highest = wp_max(agreement.highest, (uint64_t)pending_signal(run));
    WP_TRY(wp_ranks_agree(&run->ranks, WP_CALL_CLOSE, run->step, WP_OK, &agreement, error));
    return agreement.highest && !run->signals.answered ? stopped(run, (int)agreement.highest, error)
                                                       : WP_OK;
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
                     saving && run->resumed ? finish_training(run, error) : WP_OK, error);
}

wp_status wp_run_close(wp_run *run, wp_error *error) {
    return end(run, true, error);
}

wp_status wp_run_abandon(wp_run *run, wp_error *error) {
    return end(run, false, error);
}
