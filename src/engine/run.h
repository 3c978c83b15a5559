/* The inside of a run, and of its one save in flight.
 *
 * From wp_flight_start until wp_flight_land, the writer's thread owns the flight, what is staged
 * and the run's fields from `history` on. The caller's thread owns everything else. */
#ifndef WP_ENGINE_RUN_H
#define WP_ENGINE_RUN_H

#include "engine/inbox.h"
#include "engine/probe.h"
#include "engine/ranks.h"
#include "engine/registry.h"
#include "engine/signals.h"
#include "engine/staging.h"
#include "mirror/mirror.h"
#include "policy/schedule.h"
#include "store/catalog.h"
#include "store/lock.h"

typedef struct wp_flight {
    wp_run *run;
    wp_node *tree;
    wp_plan plan;
    wp_route **chosen; /* room for a selection of the plan's routes */
    wp_gate filling;   /* the writer follows the copy into the staging area */
    wp_summary summary;
    char reason[64];
    wp_path folder; /* unfinished; empty until it is claimed */
    wp_path final;
    wp_buffer tree_text;
    wp_history history; /* the run's, if this commits */
    wp_io io;
    wp_progress progress;
    int64_t pause_ns;
    int64_t began_ns; /* by the system's steady clock */
    bool mustered;    /* the ranks have told each other that their parts are done */
    bool held;        /* the state's `release` is still to be called */

    pthread_t thread;
    bool threaded;
    atomic_bool cancelled;
    atomic_bool failing; /* see wp_patience */
    pthread_mutex_t mutex;
    pthread_cond_t changed;
    atomic_bool copied; /* these three are set under the mutex */
    atomic_bool fenced;
    atomic_bool finished;
    wp_error verdict; /* of the copy and the fence, which are the caller's */

    wp_error error; /* of the save; its status is WP_OK until something fails */
    bool committed;
} wp_flight;

typedef struct wp_step_metric {
    char *name;
    double value;
    bool spent; /* it belongs to a step that has ended */
} wp_step_metric;

struct wp_run {
    wp_arena arena;
    const char *directory;
    wp_run_options options;
    wp_keep keep;
    wp_io io;
    wp_state state;
    wp_registry registry;
    wp_ranks ranks;
    wp_lock *lock;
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
    wp_schedule schedule;
    wp_due voted_for; /* the reason behind rank 0's open vote */
    atomic_bool save_requested;
    bool save_again; /* the last save met a rotted file */
    bool warned_unchanged;
    wp_step_metric *metrics;
    size_t metric_count;
    size_t metric_capacity;
    wp_samples samples;
    wp_catalog restored; /* empty, or one */
    wp_flight *flight;
    wp_staging staging;

    wp_history history;
    wp_hash identity;
    uint64_t last_commit;   /* the highest number known to be taken */
    uint64_t parent_commit; /* 0 before the first commit of a fresh run */
    int64_t parent_step;
    wp_catalog found_damaged;  /* by a resume; the next commit writes it into their notes */
    bool retention_owed;       /* an earlier round, or process, may have left something to delete */
    const char *unseen_metric; /* of a best rule that no checkpoint has a score for */
    bool warned_space;
    bool warned_metrics;
    size_t commits;
};

/* Needs no save in flight. */
void wp_run_free(wp_run *run);

int64_t wp_run_steady_ns(const wp_run *run);
/* Whether this thread is inside the run's on_commit hook. */
bool wp_run_in_hook(const wp_run *run);

/* Reads the state without saving it: refuses one that cannot be saved, and gets the staging area
 * ready for it. */
wp_status wp_run_prepare(wp_run *run, wp_error *error);

/* Restores the newest good checkpoint, or exactly `*step`. `live` state is not overwritten until
 * a checkpoint is verified. `found` is false if the run holds none. */
wp_status wp_run_go_back(wp_run *run, const int64_t *step, bool live, bool *found, wp_error *error);
wp_status wp_run_start_from(wp_run *run, const char *path, wp_error *error);

/* Warns once if the disk has less room than a save of this size needs. */
void wp_run_check_space(wp_run *run, uint64_t size_bytes);
void wp_run_warn_unseen_metric(wp_run *run);
/* Applies the rules, on rank 0 and only after a commit. A failure becomes a warning. */
void wp_run_prune(wp_run *run);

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
/* Links the chosen routes that equal their twins. A twin that is due for a check gets it first if
 * `may_read` is set, and otherwise before the commit. */
wp_status wp_flight_link(wp_flight *flight, size_t count, bool may_read, wp_error *error);
/* Links or writes the routes that are not done: the staged ones, or the others. */
wp_status wp_flight_store(wp_flight *flight, bool staged, wp_error *error);
/* Commits, or cleans up after `flight->error`, and leaves the outcome there. */
void wp_flight_finish(wp_flight *flight);

#endif
