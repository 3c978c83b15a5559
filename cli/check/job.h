/* The job under check: its temporary folder, its processes and its reports.
 * src/run/probe.h is the other end. */
#ifndef WP_CLI_CHECK_JOB_H
#define WP_CLI_CHECK_JOB_H

#include "cli.h"

#include <limits.h>
#include <sys/types.h>

typedef enum job_event_kind {
    JOB_OPENED,    /* `number` is its every_steps */
    JOB_OUTSIDE,   /* it tried to open a run elsewhere */
    JOB_BEGAN,     /* `number` is the step that it took up training at */
    JOB_COMMITTED, /* it now waits for job_continue or job_stop */
    JOB_ENDED      /* `number` is its status, as wait() gives it */
} job_event_kind;

typedef struct job_event {
    job_event_kind kind;
    int64_t number;
    bool any_step; /* JOB_OPENED: time or a signal can start a save too */
    char path[PIPE_BUF];
} job_event;

typedef struct check_job {
    char *home;
    /* What {} stands for. The same in every run, since a job may keep it in its state. */
    char *folder;
    char **words;
    bool verbose;
    int reports;
    int answers;
    int link; /* to the supervisor, or -1 while no job runs */
    pid_t supervisor;
    char pending[2 * PIPE_BUF];
    size_t pending_bytes;
} check_job;

/* Call job_destroy whatever the result. */
wp_status job_create(check_job *job, const cli_call *call, wp_error *error);
void job_destroy(check_job *job, bool keep_folder);

/* `steps` lists the steps to save at, parted by commas. */
wp_status job_start(check_job *job, const char *steps, wp_error *error);
wp_status job_next(check_job *job, job_event *event, wp_error *error);
wp_status job_continue(check_job *job, wp_error *error);
/* Kills every process of the job, and returns when they are gone. */
void job_stop(check_job *job);

/* Empties the job's folder. */
wp_status job_reset(check_job *job, wp_error *error);
/* Moves the job's folder to `name` beside it, and rewrites `*path`, which lies in it, to match. */
wp_status job_set_aside(check_job *job, const char *name, char **path, wp_error *error);
/* Says how the job ended and what it printed last, for free(). */
char *job_explain_end(const check_job *job, int status);

/* supervisor.c */
typedef struct job_result {
    int start_error; /* errno */
    int status;
} job_result;

/* The body of a forked process that starts the job and outlives it. When the job ends, or `link`
 * closes, it kills all that is left of the job and sends a job_result. */
_Noreturn void supervisor_run(char *const *words, int output, int link);

#endif
