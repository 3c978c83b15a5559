/* Where a run's state comes from when it opens: its own checkpoint, another run, or nowhere. */
#include "base/error.h"
#include "run/run.h"
#include "source/reader.h"
#include "source/step.h"

#include <inttypes.h>

/* The run at `path` may commit between two ranks' looks at it. All then take rank 0's step. */
static wp_status open_on_all_ranks(wp_run *run, const char *path, wp_status status,
                                   wp_reader **reader, wp_error *error) {
    wp_reader_options options = {sizeof options, .rank = run->ranks.group.rank,
                                 .io = &run->config.io};
    if (status == WP_OK) {
        status = wp_reader_open(path, &options, reader, error);
        status = status == WP_UNSUPPORTED && run->config.state.restore_other ? WP_OK : status;
    }
    const wp_checkpoint *about = *reader ? wp_reader_checkpoint(*reader) : NULL;
    uint64_t step = about ? (uint64_t)about->step : 0;
    wp_agreement found = {.leader = {step},
                          .shared = {wp_hash_word(wp_hash_bytes(path, strlen(path))), step}};
    WP_TRY(wp_ranks_agree(&run->ranks, WP_CALL_RESUME, 0, status, &found, error));
    if (!found.shared[0] || found.shared[1]) {
        return WP_OK;
    }
    if (step != found.leader[0]) {
        options.has_step = true;
        options.step = (int64_t)found.leader[0];
        wp_reader_close(*reader);
        status = wp_reader_open(path, &options, reader, error);
    }
    return wp_ranks_agree(&run->ranks, WP_CALL_RESUME, 0, status, NULL, error);
}

static wp_status start_from(wp_run *run, const char *path, wp_error *error) {
    wp_status status = WP_OK;
    wp_reader *reader = NULL;
    const wp_state *state = &run->config.state;
    int64_t step = 0;
    WP_CHECK(open_on_all_ranks(run, path, wp_run_survey(run, NULL, error), &reader, error));
    run->registry.extras_allowed = true;
    status = reader ? state->restore(state->context, reader, error)
                    : state->restore_other(state->context, path, &step, error);
    run->registry.extras_allowed = false;
    WP_CHECK(wp_ranks_agree(&run->ranks, WP_CALL_RESUME, 0, status, NULL, error));
    WP_CHECK(wp_ranks_agree(&run->ranks, WP_CALL_RESUME, 0, wp_run_survey_values(run, error), NULL,
                            error));
    run->step = reader ? wp_reader_step(reader) : step;
    if (wp_ranks_lead(&run->ranks)) {
        wp_inbox_post(&run->inbox, WP_INFO, "Started from %s, at step %" PRId64 ".",
                      reader ? wp_reader_path(reader) : path, run->step);
        if (!run->step && reader && strcmp(wp_reader_format(reader), wp_dcp_format.name) == 0) {
            wp_inbox_post(&run->inbox, WP_WARNING,
                          "Found no step in %s, so the run counts from 0. To count on from step N, "
                          "start a new run from a link to that folder named step-N.",
                          path);
        }
    }
done:
    wp_reader_close(reader);
    return status;
}

static wp_status refuse_checkpoints(wp_run *run, wp_error *error) {
    wp_path newest;
    wp_status status = wp_run_find(run->config.directory, NULL, &newest, error);
    if (status == WP_OK || (run->config.mirror && wp_mirror_has_checkpoints(run->config.mirror))) {
        return WP_FAIL(error, WP_EXISTS,
                       "A fresh start was asked for, but %s%s already holds checkpoints. "
                       "Resume from them, or use another folder.",
                       status == WP_OK ? "" : "the mirror of ", run->config.directory);
    }
    return status == WP_NOT_FOUND ? WP_OK : status;
}

wp_status wp_run_restore_at_opening(wp_run *run, wp_error *error) {
    const wp_run_options *options = &run->config.options;
    bool found = false;
    if (options->resume == WP_RESUME_NEVER) {
        wp_status status = wp_ranks_lead(&run->ranks) ? refuse_checkpoints(run, error) : WP_OK;
        WP_TRY(wp_ranks_agree(&run->ranks, WP_CALL_RESUME, run->step, status, NULL, error));
    } else {
        WP_TRY(wp_run_resume_as_asked(run, &found, error));
    }
    return !found && options->start_from ? start_from(run, options->start_from, error) : WP_OK;
}
