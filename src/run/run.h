/* The inside of a run, and of its one save in flight.
 *
 * From wp_flight_start until wp_flight_land, the writer's thread owns the flight, what is staged
 * and the run's fields from `previous_files` on. The caller's thread owns everything else. */
#ifndef WP_RUN_RUN_H
#define WP_RUN_RUN_H

#include "checkpoint/catalog.h"
#include "os/lock.h"
#include "os/signals.h"
#include "policy/poison.h"
#include "policy/schedule.h"
#include "ranks/agreement.h"
#include "run/inbox.h"
#include "run/mirror.h"
#include "run/probe.h"
#include "run/registry.h"
#include "run/staging.h"

typedef struct wp_flight {
    wp_run *run;
    wp_node *tree;
    wp_plan plan;
    wp_planned_file **chosen; /* room for a selection of the plan's files */
    wp_gate filling;          /* the writer follows the copy into the staging area */
    wp_summary summary;
    char reason[64];
    wp_path folder; /* unfinished; empty until it is claimed */
    wp_path final;
    wp_buffer tree_text;
    wp_previous_files previous_files; /* the run's, if this commits */
    wp_poisons poisons;               /* likewise, on rank 0 */
    wp_io io;
    wp_progress progress;
    int64_t pause_ns;
    int64_t began_ns; /* by the system's steady clock */
    bool mustered;    /* the ranks have told each other that their parts are done */
    bool held;        /* the state's `release` is still to be called */

    pthread_t thread;
    bool threaded;
    atomic_bool cancelled;
    atomic_bool failing; /* see wp_timeouts */
    pthread_mutex_t mutex;
    pthread_cond_t changed;
    atomic_bool copied; /* these three are set under the mutex */
    atomic_bool fenced;
    atomic_bool finished;
    wp_error verdict; /* of the copy and the fence, which are the caller's */

    wp_error error; /* of the save; its status is WP_OK until something fails */
    bool committed;
    bool found_rot; /* in a file that it linked, or was about to */
} wp_flight;

typedef struct wp_step_metric {
    char *name;
    double value;
    bool spent; /* it belongs to a step that has ended */
} wp_step_metric;

/* The last step's value for a best rule. */
typedef struct wp_score {
    bool given;
    double value;
    bool is_new;    /* absent or different at the step before */
    bool evaluated; /* new, and the one before was not */
} wp_score;

struct wp_run {
    wp_arena arena;
    const char *directory;
    wp_run_options options;
    wp_keep keep;
    wp_io io;
    wp_state state;
    wp_registry registry;
    wp_ranks ranks;
    wp_mirror *mirror;
    wp_probe *probe;
    wp_inbox inbox;
    unsigned fork_depth;
    wp_signals signals;

    bool resumed;
    int64_t step;
    int64_t steps_taken;   /* since the last resume or restore */
    bool trained;          /* a step was taken since the run was opened */
    uint64_t saved_commit; /* the last that was made or resumed from; a rollback leaves it */
    int64_t saved_step;
    wp_score *scores;    /* one for each best rule */
    bool watches_scores; /* rank 0 has such a rule */
    wp_schedule schedule;
    wp_due voted_for; /* the reason behind rank 0's open vote */
    atomic_bool save_requested;
    bool save_again; /* the last save links to a file that could not be healed */
    bool warned_unchanged;
    wp_step_metric *metrics;
    size_t metric_count;
    size_t metric_capacity;
    wp_samples samples;
    wp_catalog restored; /* empty, or one */
    wp_flight *flight;
    wp_staging staging;

    wp_previous_files previous_files;
    wp_previous_files initial; /* see wp_run_survey */
    wp_poisons poisons;        /* the parent's */
    wp_lock *lock;
    wp_hash identity;
    uint64_t last_commit;   /* the highest number known to be taken */
    uint64_t parent_commit; /* 0 before the first commit of a fresh run */
    int64_t parent_step;
    wp_catalog found_damaged;  /* by a resume; the next commit writes it into their notes */
    bool retention_owed;       /* an earlier round, or process, may have left something to delete */
    const char *unseen_metric; /* of a best rule that no checkpoint has a score for */
    uint64_t unsupplied_links; /* of the last commit; see wp_summary */
    wp_hash last_warning;
    bool warned_space;
    bool warned_metrics;
    size_t commits;
};

/* Needs no save in flight. */
void wp_run_free(wp_run *run);

int64_t wp_run_steady_ns(const wp_run *run);
/* Whether this thread is inside the run's on_commit hook. */
bool wp_run_in_hook(const wp_run *run);

/* A look at the state outside a save. Release it whatever the result. */
typedef struct wp_live {
    wp_node *tree;
    wp_plan plan;
} wp_live;

wp_status wp_live_capture(wp_live *live, const wp_run *run, wp_error *error);
void wp_live_release(wp_live *live, const wp_run *run);

/* Hashes the state as the program built it, once: all of it, or what may equal the `saved` files.
 */
wp_status wp_run_survey(wp_run *run, const wp_previous_files *saved, wp_error *error);
/* Once a save's files have their hashes: which are supplied, and which tensors have worsened. */
void wp_run_judge_files(const wp_run *run, wp_plan *plan);

/* Collective, and needs no save in flight. Damage that it cannot heal is no failure. */
wp_status wp_run_heal(wp_run *run, wp_call call, const char *folder, bool *healed, wp_error *error);

/* On rank 0, before each change to the folder. WP_LOCKED if it is no longer this writer's. */
wp_status wp_run_own_folder(wp_run *run, wp_error *error);

void wp_run_forget_scores(wp_run *run);
void wp_run_note_scores(wp_run *run);
/* Collective. */
wp_status wp_run_has_new_best(wp_run *run, bool *best, wp_error *error);

typedef struct wp_mirror_wait_state {
    wp_run *run;
    unsigned signals; /* that had come when it began */
    int64_t limit_ns; /* of silence */
    uint64_t activity;
    int64_t heard_ns;
    int64_t gave_up_ns; /* the silence after which it did, or 0 */
} wp_mirror_wait_state;

wp_mirror_wait_state wp_mirror_wait_begin(wp_run *run);
/* A wp_io's progress function, with the state as its context. It also hands messages on. */
bool wp_mirror_wait_poll(void *context, uint64_t done_bytes, uint64_t total_bytes);
/* On every rank, until `commit` is uploaded. `orderly` says that all ranks are ending together. */
wp_status wp_run_await_mirror(wp_run *run, bool orderly, uint64_t commit, wp_error *error);

/* Reads the state without saving it: refuses one that cannot be saved, and gets the staging area
 * ready for it. */
wp_status wp_run_prepare(wp_run *run, wp_error *error);

/* Restores the newest good checkpoint, or exactly `*step`. `live` state is not overwritten until
 * a checkpoint is verified. `found` is false if the run holds none. */
wp_status wp_run_go_back(wp_run *run, const int64_t *step, bool live, bool *found, wp_error *error);
/* The same for the newest checkpoint, if that was saved after the rollback that the options ask
 * for. */
wp_status wp_run_go_on_after_rollback(wp_run *run, bool *found, wp_error *error);
wp_status wp_run_start_from(wp_run *run, const char *path, wp_error *error);

/* Warns once if the disk has less room than a save of this size needs. */
void wp_run_check_space(wp_run *run, uint64_t size_bytes);
void wp_run_warn_unseen_metric(wp_run *run);
/* Applies the rules, on rank 0 and only after a commit. A failure becomes a warning. */
void wp_run_prune(wp_run *run);
/* The same before a save of `step` that lacks so much room. The newest good checkpoint stays. */
void wp_run_make_room(wp_run *run, int64_t step, uint64_t lacking_bytes);
/* Makes room on rank 0 if need be, and fails if there still is none. */
wp_status wp_run_ensure_room(wp_run *run, int64_t step, uint64_t size_bytes, wp_error *error);
/* The folder's checkpoints, less any of another run. Free `catalog` whatever the result. */
wp_status wp_run_list_own(wp_run *run, wp_catalog *catalog, wp_error *error);

typedef struct wp_save_request {
    wp_call call;
    const char *reason;
    bool blocking;
    bool unless_unchanged;
} wp_save_request;

/* These are collective, run on the caller's thread and need an `error`. Starting needs no save in
 * flight, and leaves one unless it fails or finds the state unchanged. */
wp_status wp_flight_start(wp_run *run, const wp_save_request *request, wp_error *error);
/* Waits for the save in flight, if any, and returns its outcome. */
wp_status wp_flight_land(wp_run *run, wp_call call, wp_error *error);

/* These are not collective. `late` says that a step has passed since the save began. */
void wp_flight_release(wp_flight *flight, bool late);
wp_status wp_flight_fence(wp_flight *flight, bool late, wp_error *error);
/* Waits for the flight, or ends it if the user interrupts, and returns this rank's outcome. */
wp_status wp_flight_abandon(wp_run *run, wp_error *error);
void wp_flight_free(wp_flight *flight);

/* What follows runs on either thread, with the flight to itself. */
wp_status wp_flight_claim(wp_flight *flight, wp_error *error);
/* Links the chosen files that equal their previous files. A previous file that is due for a check
 * gets it first if `may_read` is set, and otherwise before the commit. */
wp_status wp_flight_link(wp_flight *flight, size_t count, bool may_read, wp_error *error);
/* Less the files that may be linked or, with `unless_steady`, those that probably will be. */
uint64_t wp_flight_bytes_to_write(const wp_flight *flight, bool unless_steady);
/* Links or writes the files that are not done: the staged ones, or the others. */
wp_status wp_flight_store(wp_flight *flight, bool staged, wp_error *error);
/* Commits, or cleans up after `flight->error`, and leaves the outcome there. */
void wp_flight_finish(wp_flight *flight);

#endif
