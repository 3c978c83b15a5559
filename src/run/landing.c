/* The caller's side of a save in flight: waiting for it, and taking over its outcome. */
#include "base/error.h"
#include "os/cpus.h"
#include "run/run.h"

#include <inttypes.h>
#include <stdlib.h>
#include <time.h>

/* Polls the user's progress function meanwhile, which is how Ctrl-C gets through. */
static wp_status await(wp_flight *flight, const atomic_bool *event, wp_error *error) {
    enum { POLL_NS = 50000000 };
    wp_progress watcher = {.io = &flight->run->io};
    while (!*event) {
        int64_t until_ns = wp_clock_wall_ns() + POLL_NS;
        struct timespec until = {until_ns / WP_SECOND_NS, until_ns % WP_SECOND_NS};
        pthread_mutex_lock(&flight->mutex);
        if (!*event) {
            pthread_cond_timedwait(&flight->changed, &flight->mutex, &until);
        }
        pthread_mutex_unlock(&flight->mutex);
        WP_TRY(*event ? WP_OK : wp_progress_poll(&watcher, error));
    }
    return WP_OK;
}

wp_status wp_flight_fence(wp_flight *flight, bool late, wp_error *error) {
    if (!flight->fenced) {
        int64_t began_ns = wp_run_steady_ns(flight->run);
        WP_TRY(await(flight, &flight->copied, error));
        wp_flight_release(flight, late);
        flight->pause_ns += wp_run_steady_ns(flight->run) - began_ns;
    }
    return WP_OK;
}

void wp_flight_free(wp_flight *flight) {
    wp_previous_files_free(&flight->previous_files);
    wp_poisons_free(&flight->poisons);
    wp_buffer_free(&flight->tree_text);
    wp_plan_free(&flight->plan);
    wp_node_free(flight->tree);
    free(flight);
}

static wp_status wait_until_finished(wp_flight *flight, wp_error *error) {
    WP_TRY(wp_flight_fence(flight, false, error));
    return await(flight, &flight->finished, error);
}

static wp_status join(wp_flight *flight, wp_error *error) {
    if (flight->threaded) {
        pthread_join(flight->thread, NULL);
    }
    if (flight->error.status == WP_OK) {
        return WP_OK;
    }
    wp_error_copy(error, &flight->error);
    wp_error_prepend(error, "The save of step %" PRId64 " %s. ", flight->summary.about.step,
                     flight->committed ? "is committed, but its hook failed" : "failed");
    return flight->error.status;
}

static bool any_tensor_changed(const wp_previous_files *previous_files) {
    for (size_t i = 0; i < previous_files->piece_count; i++) {
        if (previous_files->pieces[i].trend != WP_TREND_SAME) {
            return true;
        }
    }
    return false;
}

static void adopt(wp_run *run, wp_flight *flight, bool changed) {
    const wp_checkpoint *about = &flight->summary.about;
    if (!changed && about->step > run->parent_step && !run->warned_unchanged) {
        run->warned_unchanged = true;
        wp_inbox_post(&run->inbox, WP_WARNING,
                      "No tensor of the state changed between steps %" PRId64 " and %" PRId64
                      ", so these checkpoints may not hold what is being trained. If the loop "
                      "rebinds a local variable, put the new value back into the state.",
                      run->parent_step, about->step);
    }
    wp_previous_files_free(&run->previous_files);
    run->previous_files = flight->previous_files;
    flight->previous_files = (wp_previous_files){0};
    wp_poisons_free(&run->poisons);
    run->poisons = flight->poisons;
    flight->poisons = (wp_poisons){0};
    run->parent_commit = run->saved_commit = about->commit;
    run->parent_step = about->step;
}

/* Rank 0's writer cannot tell a dead rank from a slow one, but a collective can. So rank 0 waits
 * for the others here first. `lost` says what came of that. */
static wp_status muster(wp_flight *flight, wp_call call, wp_error *lost, wp_error *error) {
    wp_run *run = flight->run;
    lost->status = WP_OK;
    WP_TRY(wp_ranks_lead(&run->ranks) ? wp_flight_fence(flight, false, error)
                                      : wait_until_finished(flight, error));
    if (!flight->mustered) {
        flight->mustered = true;
        lost->status = wp_ranks_agree(&run->ranks, call, run->step, WP_OK, NULL, lost);
    }
    flight->failing = run->ranks.broken;
    return wait_until_finished(flight, error);
}

/* A file that cannot be healed holds tensors that have changed since, so a new save is the cure. */
static wp_status heal_rot(wp_run *run, wp_call call, wp_error *error) {
    wp_agreement agreement = {0};
    bool healed = false;
    WP_TRY(wp_run_heal(run, call, run->previous_files.folder, &healed, error));
    for (size_t i = 0; i < run->previous_files.file_count; i++) {
        agreement.highest |= run->previous_files.files[i].rotted;
    }
    WP_TRY(wp_ranks_agree(&run->ranks, call, run->step, WP_OK, &agreement, error));
    run->save_again = agreement.highest;
    if (run->save_again && wp_ranks_lead(&run->ranks)) {
        wp_error_set(error, WP_CORRUPT, "%s links to a file that is damaged.",
                     run->previous_files.folder);
        wp_inbox_post(&run->inbox, WP_DAMAGE, "%s The state is saved again.", error->message);
        (void)wp_notes_update(run->previous_files.folder, &(wp_notes){.damage = error->message},
                              NULL);
    }
    return WP_OK;
}

wp_status wp_flight_land(wp_run *run, wp_call call, wp_error *error) {
    wp_flight *flight = run->flight;
    if (!flight) {
        return WP_OK;
    }
    wp_error lost;
    WP_TRY(muster(flight, call, &lost, error));
    wp_status status = join(flight, error);
    if (lost.status != WP_OK && (status == WP_OK || status == WP_CORRUPT)) {
        status = wp_error_copy(error, &lost);
    }
    wp_agreement agreement = {.leader = {flight->committed},
                              .highest = any_tensor_changed(&flight->previous_files),
                              .sum = flight->found_rot};
    status = wp_ranks_agree(&run->ranks, call, run->step, status, &agreement, error);
    if (agreement.leader[0]) {
        adopt(run, flight, agreement.highest || status != WP_OK);
    }
    /* The writers' threads take processor time from training unless cores are idle. */
    int64_t background_ns = flight->threaded && !run->options.clock_ns
                                ? flight->progress.processor_ns / wp_cpus_usable()
                                : 0;
    wp_schedule_charge(&run->schedule, flight->pause_ns + background_ns);
    run->flight = NULL;
    wp_flight_free(flight);
    return status == WP_OK && agreement.sum ? heal_rot(run, call, error) : status;
}

wp_status wp_flight_abandon(wp_run *run, wp_error *error) {
    wp_flight *flight = run->flight;
    if (!flight) {
        return WP_OK;
    }
    flight->failing = true;
    if (wait_until_finished(flight, error) != WP_OK) {
        flight->cancelled = true;
        while (!flight->copied) {
            wp_clock_sleep(WP_SECOND_NS / 1000);
        }
        wp_flight_release(flight, false);
    }
    wp_status status = join(flight, error);
    run->flight = NULL;
    wp_flight_free(flight);
    return status;
}
