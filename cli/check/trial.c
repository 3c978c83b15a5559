/* Following the job through one run, killing and restarting it where the session says. */
#include "check/check.h"

#include "common/frame.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

struct follower {
    check_session *session;
    check_trial *trial;
    char *steps;
    size_t cursor; /* the reference's first digest that has not been passed */
    size_t next_kill;
    bool opened;
    bool began; /* in this launch */
    bool finished;
};

static void conclude(struct follower *follower, check_outcome outcome, int64_t step) {
    follower->trial->outcome = outcome;
    follower->trial->parted_step = step;
    follower->finished = true;
}

static bool agrees(check_trial *trial, const check_digest *digest, const check_digest *expected) {
    unsigned differing = 0;
    for (unsigned i = 0; i < CHECK_APART; i++) {
        differing |= digest->generators[i] != expected->generators[i] ? 1U << i : 0;
    }
    trial->differing_generators |= differing;
    return digest->state == expected->state && (differing & trial->compared_generators) == 0;
}

static void compare(struct follower *follower, const check_digest *digest) {
    check_trial *trial = follower->trial;
    const check_trial *reference = trial->reference;
    for (size_t i = follower->cursor; i < reference->count; i++) {
        if (reference->digests[i].step != digest->step || !reference->digests[i].leading) {
            continue;
        }
        follower->cursor = i + 1;
        if (agrees(trial, digest, &reference->digests[i])) {
            trial->equal_step = digest->step;
        } else {
            conclude(follower, CHECK_OTHER_STATE, digest->step);
        }
        return;
    }
    /* Any other step that the reference lacks is a save that the job made by its own clock. */
    if (digest->step > check_trial_last_step(reference)) {
        conclude(follower, CHECK_OTHER_LENGTH, digest->step);
    }
}

static bool kill_is_due(struct follower *follower, const check_digest *digest) {
    const check_session *session = follower->session;
    while (follower->trial->killed && follower->next_kill < session->kill_count) {
        const check_kill *kill = &session->kills[follower->next_kill];
        if (kill->step >= digest->step) {
            bool due = kill->step == digest->step && kill->leading == digest->leading;
            follower->next_kill += due;
            return due;
        }
        follower->next_kill++;
    }
    return false;
}

static void show_progress(const struct follower *follower) {
    const check_trial *trial = follower->trial;
    char *text = follower->opened && trial->count > 0
                     ? cli_format("%s: step %" PRId64, trial->title, check_trial_last_step(trial))
                     : cli_format("%s: waiting for the first step", trial->title);
    if (!follower->session->job.verbose) {
        cli_progress_say(text);
    }
    free(text);
}

static wp_status on_commit(struct follower *follower, const char *path, wp_error *error) {
    check_session *session = follower->session;
    check_trial *trial = follower->trial;
    check_digest digest;
    wp_status status = check_digest_take(path, session->call, &digest, error);
    if (status != WP_OK) {
        return status;
    }
    digest.leading = digest.step != check_trial_last_step(trial);
    if (trial->count == trial->capacity) {
        trial->capacity = trial->capacity * 2 + 64;
        trial->digests = cli_resize(trial->digests, trial->capacity, sizeof *trial->digests);
    }
    trial->digests[trial->count++] = digest;
    free(trial->checkpoint);
    trial->checkpoint = cli_format("%s", path);
    show_progress(follower);

    if (digest.leading && trial->reference != NULL) {
        compare(follower, &digest);
    }
    trial->stopped = digest.step >= trial->stop_step;
    follower->finished = follower->finished || trial->stopped;
    if (follower->finished) {
        return WP_OK;
    }
    if (!kill_is_due(follower, &digest)) {
        return job_continue(&session->job, error);
    }
    job_stop(&session->job);
    trial->kills_done = follower->next_kill;
    follower->began = false;
    return job_start(&session->job, follower->steps, error);
}

static wp_status on_open(struct follower *follower, const job_event *event, wp_error *error) {
    check_session *session = follower->session;
    if (session->run_path == NULL) {
        session->run_path = cli_format("%s", event->path);
        session->every_steps = event->number;
        session->any_step = event->any_step;
    }
    follower->opened = true;
    if (strcmp(session->run_path, event->path) == 0) {
        return WP_OK;
    }
    size_t skipped = strlen(session->job.folder);
    return wp_error_set(error, WP_UNSUPPORTED,
                        "The job opened a run in {}%s and another in {}%s. A check follows one "
                        "run, which must have the same folder at every start.",
                        session->run_path + skipped, event->path + skipped);
}

static void on_begin(struct follower *follower, int64_t step) {
    const check_trial *trial = follower->trial;
    /* Every rank reports this, and so does a job that opens its run again. */
    if (follower->began) {
        return;
    }
    follower->began = true;
    if (trial->kills_done == 0) {
        if (step != follower->session->origin && trial->reference == NULL) {
            conclude(follower, CHECK_MOVED_ORIGIN, step);
        }
    } else if (step != follower->session->kills[trial->kills_done - 1].step) {
        conclude(follower, CHECK_STARTED_OVER, step);
    }
}

static void compare_endings(struct follower *follower) {
    check_trial *trial = follower->trial;
    const check_trial *reference = trial->reference;
    int64_t step = check_trial_last_step(trial);
    if (step != check_trial_last_step(reference)) {
        conclude(follower, CHECK_OTHER_LENGTH, step);
    } else if (!agrees(trial, &trial->digests[trial->count - 1],
                       &reference->digests[reference->count - 1])) {
        conclude(follower, CHECK_OTHER_ENDING, step);
    }
}

static wp_status on_end(struct follower *follower, int exit_status, wp_error *error) {
    check_trial *trial = follower->trial;
    follower->finished = true;
    if (exit_status == 0 && trial->count > 0) {
        if (trial->reference != NULL) {
            compare_endings(follower);
        }
        return WP_OK;
    }
    trial->crash = job_explain_end(&follower->session->job, exit_status);
    if (trial->kills_done > 0) {
        conclude(follower, CHECK_CRASHED, check_trial_last_step(trial));
        return WP_OK;
    }
    const char *problem =
        exit_status != 0   ? "The job failed before it was ever killed."
        : follower->opened ? "The job opened its run but saved nothing. Call advance after each "
                             "step of training."
                           : "The job never opened a Waypost run in {}. Pass {} where it takes the "
                             "folder of its run, and let WAYPOST_CHECK reach it.";
    return wp_error_set(error, WP_UNSUPPORTED, "%s\n%s", problem, trial->crash);
}

static wp_status on_event(struct follower *follower, const job_event *event, wp_error *error) {
    switch (event->kind) {
    case JOB_OPENED:
        return on_open(follower, event, error);
    case JOB_OUTSIDE:
        return wp_error_set(error, WP_UNSUPPORTED,
                            "The job tried to open a run in %s, and was stopped before it touched "
                            "it. Pass {} where it takes the folder of its run.",
                            event->path);
    case JOB_BEGAN:
        on_begin(follower, event->number);
        return WP_OK;
    case JOB_COMMITTED:
        return on_commit(follower, event->path, error);
    default:
        return on_end(follower, (int)event->number, error);
    }
}

wp_status check_trial_run(check_session *session, check_trial *trial, wp_error *error) {
    struct follower follower = {
        .session = session, .trial = trial, .steps = check_schedule_text(&session->schedule)};
    trial->equal_step = session->origin;
    show_progress(&follower);
    wp_status status = job_reset(&session->job, error);
    if (status == WP_OK) {
        status = job_start(&session->job, follower.steps, error);
    }
    while (status == WP_OK && !follower.finished) {
        job_event event;
        status = job_next(&session->job, &event, error);
        if (status == WP_OK) {
            status = on_event(&follower, &event, error);
        }
    }
    job_stop(&session->job);
    free(follower.steps);
    return status;
}

void check_trial_free(check_trial *trial) {
    free(trial->digests);
    free(trial->checkpoint);
    free(trial->crash);
    *trial = (check_trial){0};
}
