/* A run's side of its journal: what it records, its id, and the proof of its resume. Only rank 0
 * keeps a journal. Nothing here fails a run, but for a rank that does not answer. */
#ifndef WP_RUN_RECORDING_H
#define WP_RUN_RECORDING_H

#include "run/journal.h"

/* Starts as {.mutex = PTHREAD_MUTEX_INITIALIZER}. */
typedef struct wp_recording {
    char id[33];
    bool has_proof;
    char change[512];       /* the first that was noted before the journal was open */
    int64_t sharing_step;   /* at which rank 0 tells the other ranks its verdict, or 0 */
    int64_t dense_until;    /* each step up to this one gets a fingerprint */
    int64_t fingerprint_ns; /* when the last was taken */
    wp_step_value *values;  /* room for a step's */
    size_t value_capacity;

    pthread_mutex_t mutex; /* late metrics come on any thread */
    wp_comparison comparison;
    wp_verdict recorded_verdict;
    int64_t recorded_steps;
} wp_recording;

/* Collective. Follows the restore at the opening. */
wp_status wp_recording_begin(wp_run *run, wp_error *error);
/* Comes before the step is counted. It is collective. */
wp_status wp_recording_step(wp_run *run, const wp_step_record *record, wp_error *error);
/* Records the metrics that were set for a save, and so belong to the step that has ended. */
void wp_recording_metrics_of_save(wp_run *run);
/* The summary has no commit number yet if the save will claim its own. */
void wp_recording_save(wp_run *run, const wp_summary *summary, const char *reason);
void wp_recording_rollback(wp_run *run, const char *kept);
/* `why` is empty for an orderly close. */
void wp_recording_end(wp_run *run, const char *why);
void wp_recording_free(wp_run *run);

#endif
