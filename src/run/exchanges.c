/* Where each node has a folder of its own, the writers can reach each other only through the group,
 * which is the callers'. So a writer leaves an offer and waits. Once all have, which a vote shows,
 * the callers exchange the offers between two steps. */
#include "base/error.h"
#include "run/run.h"

static bool has_offer_or_is_done(const wp_save_job *job) {
    return job->exchange.is_offered || wp_job_reached(job, WP_JOB_DONE);
}

static wp_status await_writer(wp_run *run, wp_error *error) {
    wp_save_job *job = run->save.job;
    wp_progress progress = {.io = &run->config.io};
    while (!has_offer_or_is_done(job)) {
        pthread_mutex_lock(&job->control.mutex);
        if (!has_offer_or_is_done(job)) {
            wp_condition_wait(&job->control.changed, &job->control.mutex, WP_POLL_INTERVAL_NS);
        }
        pthread_mutex_unlock(&job->control.mutex);
        WP_TRY(wp_progress_poll(&progress, error));
    }
    return WP_OK;
}

/* A failure is the writer's to deal with, and comes back as its result. */
static wp_status serve_next(wp_run *run, wp_call call, bool *served, wp_error *error) {
    wp_job_offer *offer = &run->save.job->exchange;
    wp_error lost;
    WP_TRY(await_writer(run, error));
    wp_agreement offers = {.sum = offer->is_offered};
    wp_status status = wp_ranks_agree(&run->ranks, call, run->step, WP_OK, &offers, &lost);
    *served = status == WP_OK && offers.sum;
    run->save.is_polled = false;
    if (!offer->is_offered) {
        return WP_OK;
    }
    if (status != WP_OK) {
        status = wp_error_copy(offer->error, &lost);
    } else if (offers.sum < (uint64_t)run->ranks.group.world_size) {
        /* The mildest status, so that the cause on that rank is the one that is raised. */
        status = WP_FAIL(offer->error, WP_CORRUPT, "Another rank could not write its part.");
    } else {
        status = wp_ranks_gather_texts(&run->ranks, call, run->step, offer->status, offer->mine,
                                       offer->all, offer->error);
    }
    wp_job_answer(run->save.job, status, run->ranks.broken);
    return WP_OK;
}

wp_status wp_run_serve_writers(wp_run *run, wp_call call, wp_error *error) {
    for (bool served = true; served;) {
        WP_TRY(serve_next(run, call, &served, error));
    }
    wp_job_cut_off(run->save.job);
    return WP_OK;
}

bool wp_run_poll_writer(wp_run *run) {
    run->save.is_polled = true;
    return run->save.job && !has_offer_or_is_done(run->save.job);
}

wp_status wp_run_serve_if_ready(wp_run *run, bool any_busy, bool *is_over, wp_error *error) {
    bool served = false;
    if (run->save.job && !run->ranks.group.vote_start) {
        wp_agreement busy = {.highest = wp_run_poll_writer(run)};
        WP_TRY(wp_ranks_agree(&run->ranks, WP_CALL_ADVANCE, run->step, WP_OK, &busy, error));
        any_busy = busy.highest;
    }
    if (!run->save.job || !run->save.is_polled || any_busy) {
        return WP_OK;
    }
    int64_t began_ns = wp_config_steady_ns(&run->config);
    WP_TRY(serve_next(run, WP_CALL_ADVANCE, &served, error));
    run->save.pause_ns += wp_config_steady_ns(&run->config) - began_ns;
    *is_over = !served;
    return WP_OK;
}
