/* A stand-in for a training job, with its run in the folder "run". All of its state follows from
 * one number, the version, so a test can tell which save a resume gave, and that it gave all of
 * it. Unless a test says otherwise, the version is the step. */
#ifndef WP_TESTS_JOB_H
#define WP_TESTS_JOB_H

#include "support/disk.h"
#include "support/outside.h"

#define JOB_SECOND_NS INT64_C(1000000000)
#define JOB_HOUR_NS (3600 * JOB_SECOND_NS)

/* The frozen tensor is just large enough for its file to be linked. */
enum { JOB_ELEMENTS = 24, JOB_FROZEN_BYTES = (1 << 20) + 100 };

/* A version with one of these bits has a NaN in that tensor. No other has any. */
#define JOB_NAN_WEIGHTS (INT64_C(1) << 40U)
#define JOB_NAN_MOMENTS (INT64_C(1) << 41U)

typedef struct job_state {
    uint32_t weights[JOB_ELEMENTS];
    uint16_t moments[JOB_ELEMENTS];
    int64_t version;
    double rate;
    wp_random random;
} job_state;

typedef struct test_job {
    const char *folder;
    wp_run_options options; /* saves at every step and keeps all, until a test changes it */
    wp_keep keep;
    wp_io io;
    bool has_frozen;
    bool supplies_frozen; /* before the resume, as a script that loads a pretrained base does */
    _Atomic int64_t now_ns;

    wp_run *run;
    job_state state;
    uint8_t frozen[JOB_FROZEN_BYTES];

    char log[1 << 16]; /* the messages since job_open, one a line */
    int warnings;
    int damage_reports;
} test_job;

extern test_job job;

/* Run a test in a scratch folder with a new job: in memory, or on the real disk. */
#define job_test(test) cmocka_unit_test_setup_teardown(test, job_enter_memory, job_leave)
#define job_test_on_disk(test) cmocka_unit_test_setup_teardown(test, job_enter, job_leave)
int job_enter(void **state);
int job_enter_memory(void **state);
int job_leave(void **state);
void job_reset(void);

void job_set(int64_t version);
bool job_holds(int64_t version);

/* Starts at version 0, as a new process would, and resumes. After a failure the run is closed. */
wp_status job_open(void);
wp_status job_step(void);
wp_status job_step_and_wait(void);
wp_status job_close(void);
wp_status job_abandon(void);
/* Opens the run, steps until `step` and closes it, all without a failure. */
void job_train_to(int64_t step);
/* Opens the run, and returns the step whose whole state it then holds. */
int64_t job_resumed_step(void);

/* The steps of the run's checkpoints, oldest first, such as "1 2 3". */
const char *job_steps(void);
/* The folder of a step's latest commit, and a file in it. */
const char *job_checkpoint(int64_t step);
const char *job_file(int64_t step, const char *name);
/* With `has_frozen`, a checkpoint's file that holds that tensor, or the other. */
const char *job_data_file(const char *checkpoint, bool frozen);
/* Reads every byte of one checkpoint, or of all in the run. */
wp_status job_verify(const char *path);
wp_status job_verify_all(void);
/* What the run holds besides its checkpoints, its lock and its journal. */
size_t job_litter(void);

/* The same state as one checkpoint outside a run, and the version that one holds whole, or -1. */
wp_status job_save_to(const char *path, int64_t version);
wp_status job_load_from(const char *path, int64_t *version);

#define JOB_DATA "data-00001.safetensors"

#endif
