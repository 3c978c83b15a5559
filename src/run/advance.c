/* What follows a step: gathering the facts for wp_decide, and doing as it says. */
#include "base/error.h"
#include "policy/retention.h"
#include "run/run.h"
#include "store/requests.h"

#include <inttypes.h>
#include <stdio.h>

/* Collects the save in progress and saves what it did not. A failure of that one is still returned,
 * but does not keep this last save from being tried. */
static wp_status save_last(wp_run *run, wp_call call, const char *reason, wp_error *error) {
    wp_error earlier;
    earlier.status = wp_run_collect_save(run, call, &earlier);
    if (run->save.job || run->ranks.broken) {
        return wp_error_copy(error, &earlier);
    }
    bool rolled_back =
        run->folder->parent.commit != run->training.saved_commit || run->training.is_mixed;
    bool saved =
        run->folder->parent.commit && run->folder->parent.step == run->step && !rolled_back;
    wp_save_request request = {call, reason, true, saved && !run->training.save_again};
    if (run->training.steps_taken || (run->training.has_begun && rolled_back) ||
        run->training.save_again) {
        WP_TRY(wp_run_start_save(run, &request, error));
    }
    return earlier.status == WP_OK ? WP_OK : wp_error_copy(error, &earlier);
}

/* Whoever asked for a save or a stop hears how the last one went. */
static wp_status save_and_answer(wp_run *run, wp_call call, const char *reason, wp_error *error) {
    wp_status status = save_last(run, call, reason, error);
    wp_listener_answer_all(run->config.listener, status == WP_OK ? NULL : error,
                           status == WP_OK ? run->folder->parent.files.folder : NULL);
    return status;
}

static int pending_signal(const wp_run *run) {
    return run->signals.numbers ? wp_signals_stop_cause() : 0;
}

static const char *stop_reason(int cause) {
    return cause == WP_STOP_AT_LIMIT     ? "at the time limit"
           : cause == WP_STOP_ON_REQUEST ? "on request"
                                         : "on a signal";
}

static wp_status stopped(wp_run *run, int cause, wp_error *error) {
    char by_signal[32];
    (void)snprintf(by_signal, sizeof by_signal, "by signal %d", cause);
    const char *words = cause < WP_STOP_AT_LIMIT ? by_signal : stop_reason(cause);
    wp_signals_answer(&run->signals, cause);
    wp_error_set(error, WP_STOPPED, "Stopped %s at step %" PRId64 ". %s can be resumed.", words,
                 run->step, run->config.directory);
    wp_journal_event(run->config.journal, &(wp_event){WP_EVENT_STOP, run->step, .text = words});
    wp_inbox_post(&run->inbox, wp_ranks_lead(&run->ranks) ? WP_NOTICE : WP_INFO, "%s",
                  error->message);
    if (wp_ranks_lead(&run->ranks) && cause == WP_STOP_AT_LIMIT) {
        wp_requeue_mark(run->config.directory, true);
    }
    wp_config_deliver(&run->config);
    if (!run->config.options.mirror) {
        wp_signals_pass_on();
    }
    return WP_STOPPED;
}

/* A folder that cannot be listed does not cost the save. */
static bool any_new_best(wp_run *run) {
    const wp_keep *keep = &run->config.keep;
    wp_catalog catalog = {0};
    bool best =
        wp_run_folder_list(run->folder, &catalog, NULL) != WP_OK ||
        wp_line_mark(catalog.items, catalog.count, run->folder->parent.commit, NULL) != WP_OK;
    for (size_t i = 0; i < keep->best_count; i++) {
        const wp_score *score = &run->metrics.scores[i];
        best = best || (score->evaluated && wp_retention_is_new_best(&keep->best[i], score->value,
                                                                     catalog.items, catalog.count));
    }
    wp_catalog_free(&catalog);
    return best;
}

/* Often only rank 0 evaluates, and a vote would come a step late, so the ranks meet at each step.
 */
static wp_status find_new_best(wp_run *run, bool evaluated, bool *best, wp_error *error) {
    wp_agreement agreement = {.leader = {evaluated}};
    WP_TRY(wp_ranks_agree(&run->ranks, WP_CALL_ADVANCE, run->step, WP_OK, &agreement, error));
    if (!agreement.leader[0]) {
        return WP_OK;
    }
    /* The save in progress may hold a better one. */
    WP_TRY(wp_run_collect_save(run, WP_CALL_ADVANCE, error));
    agreement.leader[0] = wp_ranks_lead(&run->ranks) && any_new_best(run);
    WP_TRY(wp_ranks_agree(&run->ranks, WP_CALL_ADVANCE, run->step, WP_OK, &agreement, error));
    *best = agreement.leader[0];
    return WP_OK;
}

/* What this rank alone knows. Only rank 0 looks at its clock, so skew cannot matter. */
static wp_step_facts own_facts(wp_run *run) {
    wp_step_facts facts = {.stop = pending_signal(run),
                           .requested =
                               run->save_requested && atomic_exchange(&run->save_requested, false)};
    if (!wp_ranks_lead(&run->ranks)) {
        return facts;
    }
    wp_listener_poll(run->config.listener);
    facts.requested |= wp_listener_wants_save(run->config.listener);
    if (wp_listener_wants_stop(run->config.listener)) {
        facts.stop = WP_STOP_ON_REQUEST;
    }
    if (run->save.job) {
        facts.last_save =
            wp_job_reached(run->save.job, WP_JOB_DONE) && !wp_job_commits_by_group(run->save.job)
                ? WP_SAVE_FINISHED
                : WP_SAVE_WRITING;
    }
    facts.has_time = wp_schedule_uses_time(&run->schedule) || run->deadline.is_set;
    facts.now_ns = facts.has_time ? wp_config_steady_ns(&run->config) : 0;
    /* A caller's clock may step back. */
    if (facts.has_time && facts.now_ns < run->schedule.since_ns) {
        wp_schedule_restart(&run->schedule, facts.now_ns);
    }
    if (run->deadline.is_set) {
        wp_deadline_end_step(&run->deadline, facts.now_ns);
        run->deadline.upload_ns =
            run->config.mirror ? wp_mirror_longest_upload_ns(run->config.mirror) : 0;
        facts.deadline = &run->deadline;
    }
    return facts;
}

/* The kernel may have taken back the pages of an idle staging area, and faulting them in would
 * lengthen the pause many times. So that is done in the background, shortly before a save. */
static void warm_before_save(wp_run *run) {
    const double lead_ns = 10.0 * WP_SECOND_NS;
    wp_training *training = &run->training;
    if (run->save.job || training->warmed || !wp_staging_is_lent_out(&run->staging)) {
        return;
    }
    int64_t now_ns = wp_config_steady_ns(&run->config);
    double step_ns = (double)(now_ns - training->began_ns) / (double)training->steps_taken;
    double idle_ns =
        (double)(now_ns - (training->saved_ns ? training->saved_ns : training->began_ns));
    if (idle_ns > lead_ns &&
        wp_schedule_is_near(&run->schedule, run->step, idle_ns, step_ns, lead_ns)) {
        training->warmed = true;
        wp_staging_warm(&run->staging);
    }
}

/* Adds what every rank knows to `facts`, so that all decide alike. */
static wp_status act(wp_run *run, wp_step_facts facts, bool evaluated, wp_error *error) {
    char reason[64];
    facts.step = run->step;
    facts.requested |= wp_probe_requests_save(run->config.probe, run->step);
    wp_decision decision = wp_decide(&run->schedule, &facts);
    if (decision.action == WP_STOP) {
        WP_TRY(save_and_answer(run, WP_CALL_ADVANCE, stop_reason(decision.stop), error));
        return stopped(run, decision.stop, error);
    }
    wp_status status =
        decision.action == WP_GO_ON ? WP_OK : wp_run_collect_save(run, WP_CALL_ADVANCE, error);
    if (status != WP_OK && decision.action == WP_SAVE) {
        wp_error_append(error, " The save due at step %" PRId64 " was not started.", run->step);
    }
    WP_TRY(status);
    if (decision.action != WP_SAVE && (run->keeps_best || run->training.save_again)) {
        WP_TRY(run->keeps_best ? find_new_best(run, evaluated, &facts.new_best, error) : WP_OK);
        facts.requested = run->training.save_again;
        decision = wp_decide(&run->schedule, &facts);
    }
    if (decision.action == WP_SAVE) {
        wp_save_request request = {WP_CALL_ADVANCE,
                                   wp_schedule_reason(&run->schedule, decision.due, reason),
                                   run->config.options.blocking, false};
        wp_listener_begin_save(run->config.listener);
        status = wp_run_start_save(run, &request, error);
        if (status != WP_OK) {
            wp_listener_end_save(run->config.listener, error, NULL);
        }
        return status;
    }
    /* The first step shows what memory training needs, and an optimizer creates its state in it. */
    if (run->training.steps_taken == 1 && !run->save.job) {
        return wp_ranks_agree(&run->ranks, WP_CALL_ADVANCE, run->step, wp_run_prepare(run, error),
                              NULL, error);
    }
    warm_before_save(run);
    return WP_OK;
}

/* Each rank votes for what it would do alone, and at the next step all do the highest. Where the
 * folders are the nodes' own, a lowest bit says that a writer is busy. */
static wp_status act_together(wp_run *run, bool evaluated, wp_error *error) {
    int32_t vote = 0;
    wp_error later;
    WP_TRY(wp_ranks_count_votes(&run->ranks, &vote, error));
    int32_t scale = run->config.is_spread ? 2 : 1;
    bool is_over = false;
    wp_step_facts voted = {.voted = wp_decision_of_vote(vote / scale, run->voted_for)};
    wp_status status = run->config.is_spread && voted.voted.action == WP_GO_ON
                           ? wp_run_serve_if_ready(run, vote % scale, &is_over, error)
                           : WP_OK;
    voted.voted.action = is_over ? WP_COLLECT : voted.voted.action;
    status = status == WP_OK ? act(run, voted, evaluated, error) : status;
    if (status == WP_STOPPED) {
        return status;
    }
    wp_step_facts facts = own_facts(run);
    wp_decision alone = wp_decide(&run->schedule, &facts);
    run->voted_for = alone.due;
    bool busy = run->config.is_spread && wp_run_poll_writer(run);
    wp_status cast = wp_ranks_vote(&run->ranks, wp_decision_vote(alone) * scale + busy, &later);
    return status == WP_OK && cast != WP_OK ? wp_error_copy(error, &later) : status;
}

wp_status wp_run_end_step(wp_run *run, wp_error *error) {
    run->step++;
    run->training.steps_taken++;
    run->training.has_begun = true;
    bool evaluated = wp_step_metrics_end_step(&run->metrics);
    WP_TRY(wp_run_fence_save(run, true, error));
    return run->ranks.group.world_size == 1 ? act(run, own_facts(run), evaluated, error)
                                            : act_together(run, evaluated, error);
}

wp_status wp_run_finish_training(wp_run *run, wp_error *error) {
    int32_t vote = 0;
    wp_agreement agreement = {.highest = (uint64_t)pending_signal(run)};
    WP_TRY(wp_ranks_agree(&run->ranks, WP_CALL_CLOSE, run->step, WP_OK, &agreement, error));
    WP_TRY(wp_ranks_count_votes(&run->ranks, &vote, error));
    WP_TRY(save_and_answer(run, WP_CALL_CLOSE, "at the end", error));
    /* A signal may also have come during that save. */
    agreement.highest = wp_max(agreement.highest, (uint64_t)pending_signal(run));
    WP_TRY(wp_ranks_agree(&run->ranks, WP_CALL_CLOSE, run->step, WP_OK, &agreement, error));
    return agreement.highest && !run->signals.answered ? stopped(run, (int)agreement.highest, error)
                                                       : WP_OK;
}
