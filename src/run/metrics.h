/* The metrics of the step in progress, and which of them are an evaluation's scores. */
#ifndef WP_RUN_METRICS_H
#define WP_RUN_METRICS_H

#include "base/table.h"

typedef struct wp_step_metric {
    char *name;
    double value;
    bool spent; /* it belongs to a step that has ended */
} wp_step_metric;

/* The last step's value for a best rule. */
typedef struct wp_score {
    bool given;
    double value;   /* the last that was */
    bool is_new;    /* absent or different at the step before */
    bool evaluated; /* new, and the one before was not */
} wp_score;

typedef struct wp_step_metrics {
    const wp_keep *keep;
    wp_score *scores; /* one for each best rule */
    wp_step_metric *items;
    size_t count;
    size_t capacity;
    wp_table places; /* of the first items by name; a lookup adds the rest */
} wp_step_metrics;

/* Free `metrics` whatever the result. */
wp_status wp_step_metrics_init(wp_step_metrics *metrics, const wp_keep *keep, wp_error *error);
void wp_step_metrics_free(wp_step_metrics *metrics);

/* Training starts over from this checkpoint, which may be NULL. */
void wp_step_metrics_restart(wp_step_metrics *metrics, const wp_checkpoint *restored);
wp_status wp_step_metrics_set(wp_step_metrics *metrics, const char *name, double value,
                              wp_error *error);
/* Returns whether the step had an evaluation's score. */
bool wp_step_metrics_end_step(wp_step_metrics *metrics);
/* Copies them into a checkpoint that is being saved. */
wp_status wp_step_metrics_take(wp_step_metrics *metrics, wp_arena *arena, wp_checkpoint *about,
                               wp_error *error);

#endif
