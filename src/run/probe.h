/* A run's side of `waypost check`.
 *
 * The command sets two variables for the job that it starts:
 *
 *     WAYPOST_CHECK        a folder with the named pipes `reports` and `answers`, and `run`
 *     WAYPOST_CHECK_STEPS  the steps to save at, ascending and parted by commas
 *
 * The probe writes these reports, each ending in a NUL:
 *
 *     open EVERY_STEPS ANY_STEP PATH   ANY_STEP is 1 if time or a signal can start a save too
 *     outside PATH                     the run is not in `run`, and was refused
 *     begin STEP                       where this process took up training
 *     commit PATH                      then waits for one byte from `answers`
 *
 * That wait is what lets the command read a checkpoint, and kill the job before its next one,
 * however fast the job is. Every decision is the command's. */
#ifndef WP_RUN_PROBE_H
#define WP_RUN_PROBE_H

#include "waypost.h"

/* NULL outside a check. All the functions accept that. */
typedef struct wp_probe wp_probe;

/* Call it before anything is created, with the run's own copy of the options. In a check it takes
 * the clock out of the schedule and bounds what is kept: `options->keep` then points into the
 * probe. A run that has a probe must not use a mirror. */
wp_status wp_probe_open(const char *directory, wp_run_options *options, wp_probe **out,
                        wp_error *error);

/* Call it in every advance, with the step just counted. Every rank gets the same answer. */
bool wp_probe_requests_save(wp_probe *probe, int64_t step);

/* Call it on the thread that committed, before the next save can commit; among ranks, on rank 0. */
wp_status wp_probe_committed(const wp_probe *probe, const char *path, wp_error *error);

void wp_probe_free(wp_probe *probe);

#endif
