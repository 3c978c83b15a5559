/* The parts of `waypost check`. docs/check.md tells how they work together.
 *
 * A trial runs the job once from an empty folder, perhaps with kills, and takes a digest of each
 * commit. Only digests are remembered, so the disk holds a few checkpoints however long the job. */
#ifndef WP_CLI_CHECK_H
#define WP_CLI_CHECK_H

#include "check/job.h"
#include "common/compare.h"

/* ---- digest.c -------------------------------------------------------------------------------- */

/* Python saves the global generators whether or not the job seeds or uses them, so they are hashed
 * apart: an idle one that differs from launch to launch must not fail the check. Nor must times and
 * speeds in the state, which count as one more such generator. */
enum { CHECK_GENERATORS = 4, CHECK_MEASUREMENTS = CHECK_GENERATORS, CHECK_APART };

typedef struct check_generator {
    const char *branch;
    const char *seeding;
} check_generator;

extern const check_generator check_generators[CHECK_GENERATORS];

typedef struct check_digest {
    int64_t step;
    /* The first commit of its step. Only these are compared, and a run's last: a resumed job may
     * rightly repeat or skip a second save of the step that it resumes at. */
    bool leading;
    bool has_position; /* something in the state looks like a position in the data */
    int64_t epoch;     /* a loader's, or 0 */
    uint64_t state;
    uint64_t generators[CHECK_APART];
} check_digest;

wp_status check_digest_take(const char *path, const cli_call *call, check_digest *digest,
                            wp_error *error);
/* The generator that a leaf belongs to, or CHECK_MEASUREMENTS, or -1. */
int check_generator_of(const char *name, bool is_tensor);

/* ---- schedule.c ------------------------------------------------------------------------------ */

/* Ascending and distinct. Trials that are compared share one schedule, so that a job which looks at
 * its own checkpoints sees the same ones in each. */
typedef struct check_schedule {
    int64_t *steps;
    size_t count;
} check_schedule;

typedef struct check_kill {
    int64_t step;
    bool leading; /* at the step's first commit, or else at its second */
} check_kill;

typedef struct check_session {
    const cli_call *call;
    check_job job;
    check_schedule schedule;
    int64_t origin; /* the step that the job starts at, which start_from can make more than 0 */
    char *run_path;
    int64_t every_steps; /* the job's own */
    bool any_step;
    check_kill *kills; /* in the order that they come */
    size_t kill_count;
} check_session;

typedef struct check_trial check_trial;

/* Every early step, and then pairs of steps ever further apart. */
void check_schedule_begin(check_session *session);
/* Adds steps strictly between the two. */
void check_schedule_refine(check_schedule *schedule, int64_t low, int64_t high);
char *check_schedule_text(const check_schedule *schedule);
/* The step at which --steps ends a trial, or INT64_MAX. */
int64_t check_schedule_limit(const check_session *session);
wp_status check_schedule_kills(check_session *session, const check_trial *reference,
                               wp_error *error);

/* ---- trial.c --------------------------------------------------------------------------------- */

typedef enum check_outcome {
    CHECK_AGREED,       /* also with no reference */
    CHECK_OTHER_STATE,  /* at `parted_step` */
    CHECK_OTHER_ENDING, /* the same steps, and then another state at the close */
    CHECK_OTHER_LENGTH,
    CHECK_STARTED_OVER, /* after a kill it took up training at `parted_step` */
    CHECK_CRASHED,      /* after a kill it failed */
    CHECK_MOVED_ORIGIN  /* the first trial began at another step than the schedule assumed */
} check_outcome;

/* Sets of generators are bit masks. */
struct check_trial {
    const char *title;
    const check_trial *reference; /* NULL to only take digests */
    bool killed;
    unsigned compared_generators;
    int64_t stop_step;

    check_outcome outcome;
    check_digest *digests;
    size_t count;
    size_t capacity;
    size_t kills_done;
    bool stopped; /* at `stop_step` */
    unsigned differing_generators;
    int64_t equal_step; /* the last at which it agreed with the reference */
    int64_t parted_step;
    char *checkpoint; /* the last */
    char *crash;
};

/* Stops the job where it parts from the reference. A job that cannot be checked is an error. */
wp_status check_trial_run(check_session *session, check_trial *trial, wp_error *error);
static inline int64_t check_trial_last_step(const check_trial *trial) {
    return trial->count > 0 ? trial->digests[trial->count - 1].step : -1;
}

void check_trial_free(check_trial *trial);

/* ---- verdict.c ------------------------------------------------------------------------------- */

typedef struct check_findings {
    check_trial reference;
    check_trial trial;            /* the last that was compared with it */
    unsigned unsteady_generators; /* they differ between two runs without a break */
    cli_comparison comparison;    /* of the two at `trial.parted_step` */
} check_findings;

cli_exit check_report(const check_session *session, const check_findings *findings);

/* ---- cause.c --------------------------------------------------------------------------------- */

typedef struct check_cause {
    const char *name;
    char *advice; /* for free() */
} check_cause;

check_cause check_cause_find(const check_findings *findings);
/* The differences that matter, most telling first. Free only `items`: the rest is borrowed. */
cli_comparison check_evidence(const check_findings *findings);
/* Such as "Python's random and NumPy's generator", for free(). */
char *check_generator_list(unsigned generators, bool as_seeding);

#endif
