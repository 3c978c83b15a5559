/* One save. Its inputs are copied in, and it leaves one result. It knows nothing of the run, and
 * never uses the ranks' group.
 *
 * The caller's thread has the job to itself until wp_job_launch. From then on the job is the
 * writer's, and the caller uses only the functions under "Either thread" until it is WP_JOB_DONE.
 */
#ifndef WP_RUN_SAVE_JOB_H
#define WP_RUN_SAVE_JOB_H

#include "checkpoint/packing.h"
#include "ranks/passing.h"
#include "run/folder.h"
#include "run/staging.h"

/* The order matters: a state is reached once the job is in it or in a later one. save_job.c has the
 * table of transitions. */
typedef enum wp_job_state {
    WP_JOB_NEW,
    WP_JOB_CAPTURED,  /* it borrows the live tensors, and stores what is not staged */
    WP_JOB_COPYING,   /* the caller fills the staging area, and the writer follows */
    WP_JOB_DEFERRING, /* the writer copies the deferred tensors while training goes on */
    WP_JOB_COPIED,    /* it writes, but may not commit before the fence */
    WP_JOB_RELEASED,  /* it has let go of the live tensors, and writes and commits */
    WP_JOB_DONE
} wp_job_state;

typedef struct wp_save_result {
    wp_error error; /* its status is WP_OK until something fails */
    bool committed; /* in a shared folder, only rank 0 knows */
    bool found_rot; /* in a file that it linked, or was about to */
    int64_t duration_ns;
    wp_parent saved; /* the next save's parent, if this one commits */
} wp_save_result;

/* All that both threads touch. */
typedef struct wp_job_control {
    pthread_mutex_t mutex;
    pthread_cond_t changed;
    _Atomic wp_job_state state;
    wp_error verdict; /* the caller's, on the copy; the writer reads it once the job is released */
    atomic_bool cancelled;
    atomic_bool failing;      /* see wp_timeouts */
    wp_gate filling;          /* the address up to which the staging area is filled */
    bool transfers_under_way; /* the caller's; `filling` stays closed until it has finished them */
} wp_job_control;

/* What a writer wants exchanged with the others. It is the caller's while it is offered. */
typedef struct wp_job_offer {
    atomic_bool is_offered;
    atomic_bool is_cut_off; /* no more is exchanged, and the other ranks' fate is unknown */
    wp_status status;
    const wp_buffer *mine;
    wp_texts *all;
    wp_error *error;
} wp_job_offer;

typedef struct wp_save_job {
    const wp_config *config;
    wp_run_folder *folder; /* both are lent until the job is done */
    wp_staging *staging;
    wp_summary summary;
    char reason[64];
    int64_t began_ns; /* by the system's steady clock */

    wp_node *tree;
    wp_buffer tree_text;
    wp_packing packing;
    wp_packed_file **chosen; /* room for a selection of the packing's files */
    wp_path unfinished;      /* empty until it is claimed */
    wp_path final;
    wp_io io;
    wp_progress progress;

    wp_job_control control;
    wp_job_offer exchange;
    bool has_writer;
    wp_save_result result;
} wp_save_job;

/* NULL if memory runs out. */
wp_save_job *wp_job_new(wp_run_folder *folder, wp_staging *staging, int64_t step,
                        const char *reason);
void wp_job_free(wp_save_job *job);

wp_status wp_job_capture(wp_save_job *job, wp_error *error);
/* Once the ranks have settled who writes what. */
wp_status wp_job_pack(wp_save_job *job, const wp_samples *samples, wp_error *error);
/* Whether the state differs from the parent's. */
wp_status wp_job_find_change(wp_save_job *job, bool *changed, wp_error *error);

typedef struct wp_job_launched {
    pthread_t thread;
    bool threaded; /* otherwise the job is done */
    bool failed;   /* already */
} wp_job_launched;

/* Returns once the live tensors are copied, but for deferred ones. A `blocking` job stages nothing.
 * `peak_known` is as for wp_staging_allowance. */
wp_job_launched wp_job_launch(wp_save_job *job, bool blocking, bool peak_known);

/* ---- Either thread --------------------------------------------------------------------------- */

static inline bool wp_job_reached(const wp_save_job *job, wp_job_state state) {
    return job->control.state >= state;
}

/* Polls `io`, which may be NULL, meanwhile. That is how Ctrl-C gets through. */
wp_status wp_job_await(wp_save_job *job, wp_job_state state, const wp_io *io, wp_error *error);
/* On the caller's thread, once the live tensors are no longer read. `late` says that a step has
 * passed since the save began. */
void wp_job_release(wp_save_job *job, bool late);

/* As wp_ranks_gather_texts, for a writer. It waits until the caller's thread has answered. */
wp_status wp_job_exchange(wp_save_job *job, wp_status status, const wp_buffer *mine, wp_texts *all,
                          wp_error *error);
void wp_job_answer(wp_save_job *job, wp_status status, bool cuts_off);
/* Fails the exchange that is offered, and any later one. */
void wp_job_cut_off(wp_save_job *job);

/* ---- The stages, each on the thread that has the job ----------------------------------------- */

/* job_files.c */
wp_status wp_job_claim(wp_save_job *job, wp_error *error);
/* Links the chosen files that equal their previous files. One that is due for a check gets it first
 * if `may_read` is set, and otherwise before the commit. */
wp_status wp_job_link(wp_save_job *job, size_t count, bool may_read, wp_error *error);
/* Less the files that may be linked or, with `unless_steady`, those that probably will be. */
uint64_t wp_job_bytes_to_write(const wp_save_job *job, bool unless_steady);
/* Links or writes the files that are not done: the staged ones, or the others. */
wp_status wp_job_store(wp_save_job *job, bool staged, wp_error *error);

/* job_fingerprints.c. Marks as compared the files that a device says are unchanged. */
wp_status wp_job_compare_on_device(wp_save_job *job, wp_error *error);

/* job_staging.c */
wp_status wp_job_store_unstaged(wp_save_job *job, bool blocking, bool peak_known, wp_error *error);
wp_status wp_job_fill_staging(wp_save_job *job, wp_error *error);
/* Instead, where a device can copy deferred tensors by itself: the caller's thread starts that,
 * and finishes it at the fence. */
bool wp_job_can_defer_transfers(const wp_save_job *job);
wp_status wp_job_start_transfers(wp_save_job *job, wp_error *error);
void wp_job_finish_transfers(wp_save_job *job);
wp_status wp_job_copy_deferred(wp_save_job *job, wp_error *error);

/* job_spread.c. Every rank's writer calls the first, and if that succeeds the second. */
wp_status wp_job_commit_spread(wp_save_job *job, wp_status status, wp_error *error);
/* After a `failure` on any rank, such as of the hook, nothing is deleted. */
void wp_job_prune_spread(wp_save_job *job, bool is_due, wp_status status, const wp_error *failure);

static inline bool wp_job_commits_by_group(const wp_save_job *job) {
    return job->config->is_spread && job->config->group.world_size > 1;
}

/* job_files.c. On rank 0: what the checkpoint takes over from its parent, and borrows from
 * `parent`. */
wp_status wp_job_inherit(wp_save_job *job, wp_catalog *parent, wp_error *error);

static inline bool wp_job_replaces_parent(const wp_save_job *job) {
    return job->folder->parent.commit && job->folder->parent.step == job->summary.about.step;
}

/* job_commit.c. Commits, or cleans up after the result's error. */
void wp_job_finish(wp_save_job *job);
/* Whether this thread is inside the run's on_commit hook. */
bool wp_job_in_hook(const wp_config *config);

#endif
