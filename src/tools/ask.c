/* Reaching a live job from outside, through its run's folder. */
#include "base/error.h"
#include "checkpoint/catalog.h"
#include "os/lock.h"
#include "os/parallel.h"
#include "store/requests.h"

#include <stdio.h>
#include <unistd.h>

#define PAUSE_NS (WP_SECOND_NS / 10)
/* A job looks at least every five seconds, also in mid-step. */
#define SILENCE_IF_LOCKED_NS (30 * WP_SECOND_NS)
#define SILENCE_IF_UNLOCKED_NS (8 * WP_SECOND_NS)

typedef struct asking {
    wp_path directory;
    wp_ask_options options;
    wp_holder holder;
    wp_request request;
    wp_progress progress;
    int64_t began_ns;
} asking;

wp_status wp_holder_find(const char *directory, wp_holder *out, wp_error *error) {
    wp_path path;
    WP_TRY(wp_path_clean(&path, directory, error));
    WP_TRY(wp_place_require_run(path.text, error));
    return wp_lock_find_holder(path.text, out, &(uint64_t){0}, error);
}

static wp_status is_still_there(const asking *job, bool *there, wp_error *error) {
    wp_holder now;
    uint64_t token = 0;
    WP_TRY(wp_lock_find_holder(job->directory.text, &now, &token, error));
    *there = token == job->request.token && now.state >= job->holder.state;
    return WP_OK;
}

static bool is_out_of_time(const asking *job) {
    return job->options.timeout_ns &&
           wp_clock_steady_ns() - job->began_ns > job->options.timeout_ns;
}

static wp_status check_silence(const asking *job, wp_error *error) {
    bool locked = job->holder.state == WP_HOLDER_LIVE;
    if (wp_clock_steady_ns() - job->began_ns <
            (locked ? SILENCE_IF_LOCKED_NS : SILENCE_IF_UNLOCKED_NS) &&
        !is_out_of_time(job)) {
        return WP_OK;
    }
    return locked ? WP_FAIL(error, WP_TIMEOUT,
                            "%s is held by %s, which does not answer. It may be suspended, or no "
                            "training job.",
                            job->directory.text, job->holder.name)
                  : WP_FAIL(error, WP_NOT_FOUND,
                            "%s has no live job: the last one, %s, does not answer.",
                            job->directory.text, job->holder.name);
}

/* The holder is looked at first, as it answers before it leaves. A listing that falls into a rename
 * may show neither name, so a missing request says nothing. */
static wp_status await_answer(asking *job, wp_error *outcome, wp_error *error) {
    const char *directory = job->directory.text;
    for (bool heard = false;;) {
        bool there = false;
        wp_request_stage stage = WP_REQUEST_GONE;
        WP_TRY(is_still_there(job, &there, error));
        WP_TRY(wp_request_find(directory, job->request, &stage, error));
        heard = heard || stage == WP_REQUEST_HEARD;
        if (stage == WP_REQUEST_ANSWER) {
            return wp_request_read_answer(directory, job->request, outcome, error);
        }
        if (!there) {
            return WP_FAIL(error, WP_NOT_FOUND,
                           "The job of %s, %s, ended before it answered. `waypost ls` shows what "
                           "it saved.",
                           directory, job->holder.name);
        }
        WP_TRY(heard ? WP_OK : check_silence(job, error));
        if (is_out_of_time(job)) {
            return WP_FAIL(error, WP_TIMEOUT,
                           "The job of %s has not saved yet. It has the request, and follows it "
                           "when its step ends.",
                           directory);
        }
        WP_TRY(wp_progress_sleep(&job->progress, PAUSE_NS, error));
    }
}

/* So that the next command can have the run. */
static wp_status await_close(asking *job, wp_error *error) {
    for (bool there = true; there;) {
        WP_TRY(is_still_there(job, &there, error));
        if (there && is_out_of_time(job)) {
            return WP_FAIL(error, WP_TIMEOUT, "The job of %s has saved, but still holds the run.",
                           job->directory.text);
        }
        WP_TRY(there ? wp_progress_sleep(&job->progress, PAUSE_NS, error) : WP_OK);
    }
    return WP_OK;
}

static uint64_t new_id(const asking *job) {
    struct {
        int64_t wall_ns, steady_ns, process, address;
    } facts = {wp_clock_wall_ns(), wp_clock_steady_ns(), getpid(), (intptr_t)job};
    uint64_t id = 0;
    memcpy(&id, wp_hash_bytes(&facts, sizeof facts).bytes, sizeof id);
    return id;
}

wp_status wp_ask(const char *directory, const wp_ask_options *options, wp_answer *out,
                 wp_error *error) {
    asking job = {.began_ns = wp_clock_steady_ns()};
    wp_error outcome = {0};
    *out = (wp_answer){.step = -1};
    WP_TRY(wp_options_copy(&job.options, sizeof job.options, options, "wp_ask_options", error));
    WP_TRY(wp_path_clean(&job.directory, directory, error));
    WP_TRY(wp_place_require_run(job.directory.text, error));
    WP_TRY(wp_lock_find_holder(job.directory.text, &job.holder, &job.request.token, error));
    if (job.holder.state < WP_HOLDER_UNSURE) {
        return WP_FAIL(error, WP_NOT_FOUND, "%s has no live job.", job.directory.text);
    }
    job.progress.io = job.options.io;
    job.request.id = new_id(&job);
    wp_status status =
        wp_request_create(job.directory.text, job.request,
                          job.options.stop ? WP_REQUEST_STOP : WP_REQUEST_SAVE, error);
    status = status == WP_OK ? await_answer(&job, &outcome, error) : status;
    wp_request_remove(job.directory.text, job.request);
    WP_TRY(status);
    WP_TRY(outcome.status == WP_OK ? WP_OK : wp_error_copy(error, &outcome));
    if (wp_name_parse(outcome.message, &(uint64_t){0}, &out->step)) {
        (void)snprintf(out->name, sizeof out->name, "%.63s", outcome.message);
    }
    return job.options.stop ? await_close(&job, error) : WP_OK;
}
