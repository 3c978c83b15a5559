/* The inside of a run. All of it belongs to the caller's thread. */
#ifndef WP_RUN_RUN_H
#define WP_RUN_RUN_H

#include "os/signals.h"
#include "policy/decision.h"
#include "ranks/agreement.h"
#include "run/metrics.h"
#include "run/recording.h"
#include "run/registry.h"
#include "run/save_job.h"

/* The caller's side of a save job. One is under way at a time, which bounds memory. */
typedef struct wp_save_in_progress {
    wp_save_job *job; /* NULL for none */
    wp_job_launched launched;
    uint64_t commit; /* if the ranks have settled it, else 0 */
    int64_t pause_ns;
    int64_t step_ns; /* the mean of the steps before it */
    bool ranks_met;  /* they have told each other that their parts are done */
    bool is_polled;  /* the open vote says whether the writers are ready for their next exchange */
} wp_save_in_progress;

/* Where training stands, against what is saved. */
typedef struct wp_training {
    int64_t steps_taken;   /* since the last resume or restore */
    bool has_begun;        /* a step was taken since the run was opened */
    uint64_t saved_commit; /* the last that was made or resumed from; a rollback leaves it */
    int64_t saved_step;    /* see wp_run_saved_step */
    bool save_again;       /* the last save links to a file that could not be healed */
    bool is_mixed;         /* a rollback has kept entries, so no checkpoint holds the state */
    int64_t began_ns;      /* at the last resume or restore */
    int64_t saved_ns;      /* when the last save began, or 0 */
    bool warmed;           /* the staging area, since then */
    bool warned_unchanged;
} wp_training;

struct wp_run {
    wp_arena arena;
    wp_config config;
    wp_inbox inbox;
    wp_registry registry;
    wp_ranks ranks;
    wp_signals signals;
    unsigned fork_depth;

    bool resumed;
    wp_catalog restored; /* empty, or one */
    int64_t step;
    wp_training training;
    wp_step_metrics metrics;
    bool keeps_best; /* by rank 0's rules */
    wp_schedule schedule;
    wp_due voted_for; /* the reason behind rank 0's open vote */
    atomic_bool save_requested;
    wp_deadline deadline;
    wp_recording recording;

    wp_samples samples;
    wp_staging staging;    /* a save in progress has the use of it */
    wp_run_folder *folder; /* NULL while a save in progress has it */
    wp_save_in_progress save;
};

/* open.c. Needs no save in progress. */
void wp_run_free(wp_run *run);

/* ---- Looking at the state outside a save, in live.c ------------------------------------------ */

typedef struct wp_live {
    wp_node *tree;
    wp_packing packing;
} wp_live;

/* Release it whatever the result. */
wp_status wp_live_capture(wp_live *live, const wp_config *config, wp_error *error);
void wp_live_release(wp_live *live, const wp_config *config);

/* For work that a run can do without. */
static inline wp_status wp_status_if_fatal(wp_status status) {
    return status == WP_CANCELLED || status == WP_NO_MEMORY ? status : WP_OK;
}

/* Hashes the state as the program built it, once: all of it, or what may equal the `saved` files.
 * Bytes that are still the same at a save are ones that the program can supply again, and a NaN
 * that it starts with is no poison. */
wp_status wp_run_survey(wp_run *run, const wp_previous_files *saved, wp_error *error);
/* Looks again for what is not finite, once another run's state is loaded. */
wp_status wp_run_survey_values(wp_run *run, wp_error *error);
/* Refuses a state that cannot be saved, and gets the staging area ready for it. */
wp_status wp_run_prepare(wp_run *run, wp_error *error);

/* ---- Remarks to the user, on rank 0, in remarks.c -------------------------------------------- */

/* If the checkpoint that was restored holds a NaN, says so and where to go back to. */
void wp_run_remark_on_nan(wp_run *run);
/* After the first save of a run that keeps everything. */
void wp_run_remark_on_disk(wp_run *run, uint64_t size_bytes, int64_t step_ns);

/* ---- What follows is collective, and needs an `error` ---------------------------------------- */

/* heal.c. Needs no save in progress. Damage that it cannot heal is no failure. */
wp_status wp_run_heal(wp_run *run, wp_call call, const char *folder, bool *healed, wp_error *error);

/* resume.c. The live state is not overwritten until a checkpoint is verified. `found` is false if
 * the run holds none that will do. */
wp_status wp_run_go_back(wp_run *run, const wp_rollback *rollback, bool *found, wp_error *error);
/* The same at opening, from the checkpoint that the options ask for. */
wp_status wp_run_resume_as_asked(wp_run *run, bool *found, wp_error *error);

/* starting.c. Restores as the options say. */
wp_status wp_run_restore_at_opening(wp_run *run, wp_error *error);

typedef struct wp_save_request {
    wp_call call;
    const char *reason;
    bool blocking;
    bool unless_unchanged;
} wp_save_request;

/* saving.c. Needs no save in progress, and leaves one unless it blocks, fails or finds the state
 * unchanged. */
wp_status wp_run_start_save(wp_run *run, const wp_save_request *request, wp_error *error);
/* Waits for the save in progress, if any, and returns its outcome. */
wp_status wp_run_collect_save(wp_run *run, wp_call call, wp_error *error);
/* These two are not collective. `late` is as for wp_job_release. */
wp_status wp_run_fence_save(wp_run *run, bool late, wp_error *error);
/* Waits for the save, or ends it if the user interrupts, and returns this rank's outcome. */
wp_status wp_run_abandon_save(wp_run *run, wp_error *error);

/* exchanges.c, for a save that is committed over the group. After the fence, serves its writers
 * until they end. */
wp_status wp_run_serve_writers(wp_run *run, wp_call call, wp_error *error);
/* Not collective. Whether this rank's writer is busy, for the next vote. */
bool wp_run_poll_writer(wp_run *run);
/* After a step: takes the save one exchange further, if that needs no wait, or sets `is_over`. */
wp_status wp_run_serve_if_ready(wp_run *run, bool any_busy, bool *is_over, wp_error *error);

/* leveling.c. Gives every node the manifests that any has, and rank 0's node the notes, and the
 * journal if `with_journal` is set. Then rank 0's folder speaks for the run. */
wp_status wp_run_level_nodes(wp_run *run, wp_call call, bool with_journal, wp_error *error);

/* advance.c: what follows a step, and the last save. */
wp_status wp_run_end_step(wp_run *run, wp_error *error);
wp_status wp_run_finish_training(wp_run *run, wp_error *error);

#endif
