/* Comparing the steps that a resumed job repeats with what they gave the first time. */
#ifndef WP_POLICY_PROOF_H
#define WP_POLICY_PROOF_H

#include "format/journal.h"

/* These bound the memory, and how much of a journal is read. */
enum { WP_PROOF_STEPS = 10000, WP_PROOF_VALUES = 200000 };

typedef struct wp_repeat {
    size_t first; /* of its values */
    size_t count;
    bool has_fingerprint;
    bool is_complete; /* it was taken again, and no value of it is still to come */
} wp_repeat;

/* Set the first four fields, and zero the rest. */
typedef struct wp_comparison {
    int64_t base_step; /* the one resumed from */
    double rounding;
    bool (*is_inexact)(void *context, const char *name); /* may be NULL */
    void *context;

    wp_proof proof;
    bool is_settled;

    wp_repeat *steps;
    size_t step_count;
    size_t step_capacity;
    struct wp_expected *values;
    size_t value_count;
    size_t value_capacity;
    struct wp_series *series; /* one for each name */
    size_t series_count;
    size_t series_capacity;
    wp_table by_name;
    wp_arena arena;

    bool repeats_resume; /* the first time was itself a resume from the checkpoint */
    bool has_outcome;    /* it has a metric that depends on the weights */
    bool saw_outcome;    /* such a metric was compared */
    double noise;        /* the largest relative difference so far */
    int noisy_steps;     /* since the first that differed */
} wp_comparison;

/* Takes a record of the first time. `*full` says that no later one can be of use. */
wp_status wp_comparison_expect(wp_comparison *comparison, const wp_record *record, bool *full,
                               wp_error *error);
/* Follows the last of those. */
void wp_comparison_begin(wp_comparison *comparison);

/* NULL for a step that is not to be compared. */
const wp_repeat *wp_comparison_find(const wp_comparison *comparison, int64_t step);
/* Takes values of the second time, and judges the steps that are then complete, in order. */
void wp_comparison_repeat(wp_comparison *comparison, int64_t step, const wp_step_value *values,
                          size_t count, bool is_complete);
/* Ends it. With a `reason`, it is unproven unless it was settled before. */
void wp_comparison_settle(wp_comparison *comparison, const char *reason);
/* The proof stays. */
void wp_comparison_free(wp_comparison *comparison);

#endif
