#include "policy/proof.h"

#include "base/error.h"
#include "policy/words.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

/* Noise may double at each step, but not jump by more than this. */
#define LONGEST_JUMP 100.0
/* A rate is worked out on the host, in doubles. */
#define RATE_ROUNDING 1e-9
/* A metric so near to the time of its record, in seconds since 1970, was read from the clock. */
#define CLOCK_SECONDS 3600.0

typedef struct wp_series {
    const char *name;
    wp_clue clue;
    bool is_ignored;
    bool is_count;    /* one changed prediction moves it by far more than rounding */
    bool is_progress; /* by its name, if its values are whole */
    double scale;     /* the largest size that it has had */
    /* Of the first time: */
    double latest;
    size_t samples;
    size_t changes;
} series;

typedef struct wp_expected {
    size_t step; /* counted from the first */
    size_t order;
    size_t series;
    bool is_fingerprint;
    bool is_outcome; /* it depends on the weights */
    bool was_repeated;
    double first;
    double second;
} expected;

const char *wp_verdict_name(wp_verdict verdict) {
    static const char *const names[] = {"unproven", "exact", "close", "diverged"};
    return (unsigned)verdict <= WP_DIVERGED ? names[verdict] : NULL;
}

/* ---- The first time -------------------------------------------------------------------------- */

static wp_status find_series(wp_comparison *comparison, const char *name, size_t *index,
                             wp_error *error) {
    *index = wp_table_get(&comparison->by_name, name, strlen(name));
    if (*index != WP_ABSENT) {
        return WP_OK;
    }
    *index = comparison->series_count;
    name = wp_arena_text(&comparison->arena, name);
    WP_TRY(name ? WP_OK : WP_OUT_OF_MEMORY(error));
    WP_TRY(WP_RESERVE(comparison->series, comparison->series_capacity, *index + 1, error));
    comparison->series[comparison->series_count++] = (series){
        name, wp_clue_of(name),
        .is_ignored = comparison->is_inexact && comparison->is_inexact(comparison->context, name),
        .is_count = wp_metric_prefers_high(name) || wp_name_has_word(name, " cer err error wer "),
        .is_progress =
            wp_name_has_word(name, " batch batches epoch examples frames i idx it iter "
                                   "iteration samples seen step steps tokens updates ") &&
            !wp_name_has_word(name, " correct loss reward ")};
    return wp_table_add(&comparison->by_name, name, strlen(name), *index, NULL, error);
}

static bool is_outcome(const wp_step_value *value, const series *named) {
    return !value->is_fingerprint && named->clue != WP_CLUE_RATE &&
           strcmp(named->name, "epoch") != 0 &&
           !(named->is_progress && value->value == floor(value->value));
}

wp_status wp_comparison_expect(wp_comparison *comparison, const wp_record *record, bool *full,
                               wp_error *error) {
    if (record->step <= comparison->base_step) {
        return WP_OK;
    }
    size_t step = (size_t)(record->step - comparison->base_step - 1);
    *full = step >= WP_PROOF_STEPS || comparison->value_count >= WP_PROOF_VALUES;
    if (*full) {
        return WP_OK;
    }
    WP_TRY(WP_RESERVE(comparison->steps, comparison->step_capacity, step + 1, error));
    while (comparison->step_count <= step) {
        comparison->steps[comparison->step_count++] = (wp_repeat){0};
    }
    for (size_t i = 0; i < record->value_count; i++) {
        const wp_step_value *value = &record->values[i];
        size_t index = 0;
        WP_TRY(find_series(comparison, value->name, &index, error));
        series *named = &comparison->series[index];
        named->changes += named->samples++ && named->latest != value->value;
        named->latest = value->value;
        bool is_clock = fabs(value->value - (double)record->time_ns / 1e9) < CLOCK_SECONDS;
        if (named->is_ignored ||
            ((is_clock || named->clue == WP_CLUE_MEASUREMENT) && !value->is_fingerprint)) {
            continue;
        }
        size_t order = comparison->value_count;
        WP_TRY(WP_RESERVE(comparison->values, comparison->value_capacity, order + 1, error));
        comparison->values[comparison->value_count++] = (expected){step,
                                                                   order,
                                                                   index,
                                                                   value->is_fingerprint,
                                                                   is_outcome(value, named),
                                                                   .first = value->value};
        comparison->has_outcome |= comparison->values[order].is_outcome;
        comparison->steps[step].count++;
        comparison->steps[step].has_fingerprint |= value->is_fingerprint;
    }
    return WP_OK;
}

static int by_step(const void *left, const void *right) {
    const expected *a = left;
    const expected *b = right;
    return a->step != b->step ? (a->step > b->step) - (a->step < b->step)
                              : (a->order > b->order) - (a->order < b->order);
}

static void set_cause(wp_comparison *comparison, const char *text) {
    (void)snprintf(comparison->proof.cause, sizeof comparison->proof.cause, "%s", text);
}

void wp_comparison_begin(wp_comparison *comparison) {
    if (comparison->value_count) {
        qsort(comparison->values, comparison->value_count, sizeof *comparison->values, by_step);
    }
    for (size_t i = 1; i < comparison->step_count; i++) {
        comparison->steps[i].first =
            comparison->steps[i - 1].first + comparison->steps[i - 1].count;
    }
    if (comparison->step_count) {
        set_cause(comparison, "No step was repeated yet.");
    } else {
        wp_comparison_settle(comparison, "The journal holds no later step to repeat.");
    }
}

/* ---- The second time ------------------------------------------------------------------------- */

static bool is_same(const expected *value) {
    return value->first == value->second || (isnan(value->first) && isnan(value->second));
}

static bool are_whole(const expected *value) {
    return value->first == floor(value->first) && value->second == floor(value->second);
}

/* Whether they are next to each other among the floats with so many bits of precision. */
static bool are_neighbours(const expected *value, int bits) {
    int exponent = 0;
    (void)frexp(fmin(fabs(value->first), fabs(value->second)), &exponent);
    double first = ldexp(value->first, bits - exponent);
    return first == floor(first) && fabs(first - ldexp(value->second, bits - exponent)) == 1;
}

static double relative_difference(const wp_comparison *comparison, const expected *value) {
    enum { BFLOAT16_BITS = 8, FLOAT16_BITS = 11 };
    if (!isfinite(value->first) || !isfinite(value->second)) {
        return INFINITY;
    }
    double difference = fabs(value->first - value->second) /
                        fmax(comparison->series[value->series].scale, fabs(value->second));
    bool last_bit = !are_whole(value) &&
                    (are_neighbours(value, BFLOAT16_BITS) || are_neighbours(value, FLOAT16_BITS));
    return last_bit ? fmin(difference, comparison->rounding) : difference;
}

typedef struct findings {
    wp_evidence evidence;
    const expected *telling; /* the first metric that is too far off, or else anything that is */
    bool only_metrics;       /* no loss, and nothing in the fingerprint, is */
    double noise;
} findings;

static bool is_too_far(const wp_comparison *comparison, const expected *value, findings *found) {
    const series *named = &comparison->series[value->series];
    double difference = relative_difference(comparison, value);
    double allowed = fmin(ldexp(comparison->rounding, comparison->noisy_steps),
                          LONGEST_JUMP * fmax(comparison->noise, comparison->rounding));
    if (named->clue == WP_CLUE_RATE) {
        allowed = RATE_ROUNDING;
    } else if (value->is_fingerprint) {
        return true;
    } else if (named->is_count || are_whole(value)) {
        if (comparison->noisy_steps && isfinite(difference)) {
            return false;
        }
        allowed = are_whole(value) ? 0 : allowed;
    }
    found->noise = fmax(found->noise, difference);
    return !(difference <= allowed && isfinite(difference));
}

static const char *generator_title(const char *name) {
    const char *title = wp_generator_title(name);
    return title ? title : name;
}

static bool is_generator(const expected *value, const series *named) {
    return value->is_fingerprint && wp_name_has_word(named->name, " prng random rng ");
}

/* A global generator that few steps draw from may serve only a validation loader or a tracker. Then
 * the metrics decide. */
static bool is_bystander(const wp_comparison *comparison, const series *named) {
    return wp_generator_title(named->name) &&
           (comparison->has_outcome ? named->changes * 2 <= named->samples : !named->changes);
}

static void note_difference(findings *found, const expected *value, const series *named) {
    wp_evidence *evidence = &found->evidence;
    if (!found->telling || (found->telling->is_fingerprint && !value->is_fingerprint)) {
        found->telling = value;
    }
    found->only_metrics &= !value->is_fingerprint && named->clue != WP_CLUE_RATE &&
                           !wp_name_has_word(named->name, " loss ");
    if (named->clue == WP_CLUE_RATE) {
        evidence->rate = named->name;
    } else if (is_generator(value, named)) {
        evidence->generator = generator_title(named->name);
    } else if (value->is_fingerprint) {
        evidence->position = named->name;
    }
}

static void declare_diverged(wp_comparison *comparison, const findings *found) {
    const expected *value = found->telling;
    const series *named = &comparison->series[value->series];
    wp_proof *proof = &comparison->proof;
    char what[280];
    wp_cause cause;
    wp_cause_find(&found->evidence, &cause);
    if (value->is_fingerprint && named->clue != WP_CLUE_RATE) {
        (void)snprintf(what, sizeof what, "%.200s is not as it was", generator_title(named->name));
    } else {
        (void)snprintf(what, sizeof what, "%.200s was %.9g and is now %.9g", named->name,
                       value->first, value->second);
    }
    proof->verdict = WP_DIVERGED;
    proof->step = comparison->base_step + proof->steps;
    (void)snprintf(
        proof->cause, sizeof proof->cause, "At step %" PRId64 ", %s. Likely cause: %.40s. %s%s",
        proof->step, what, cause.name, cause.advice,
        found->only_metrics ? " If that metric need not repeat, name it in inexact." : "");
    comparison->is_settled = true;
}

static void judge(wp_comparison *comparison, const wp_repeat *step) {
    findings found = {.only_metrics = true};
    wp_proof *proof = &comparison->proof;
    bool differs = false;
    for (size_t i = step->first; i < step->first + step->count; i++) {
        const expected *value = &comparison->values[i];
        series *named = &comparison->series[value->series];
        if (!value->was_repeated) {
            continue;
        }
        named->scale =
            isfinite(value->first) ? fmax(named->scale, fabs(value->first)) : named->scale;
        comparison->saw_outcome |= value->is_outcome;
        if (is_same(value)) {
            continue;
        }
        if (value->is_fingerprint && strstr(named->name, "batch_size")) {
            wp_comparison_settle(comparison, "The batch size has changed.");
            return;
        }
        if (is_bystander(comparison, named)) {
            if (named->changes || !proof->steps) {
                found.evidence.generator = generator_title(named->name);
            }
            continue;
        }
        differs = true;
        if (is_too_far(comparison, value, &found)) {
            note_difference(&found, value, named);
        }
    }
    proof->steps++;
    comparison->noise = fmax(comparison->noise, found.noise);
    comparison->noisy_steps += differs || comparison->noisy_steps;
    if (found.telling) {
        for (size_t i = 0; i < comparison->series_count; i++) {
            found.evidence.has_position |= comparison->series[i].clue == WP_CLUE_POSITION;
        }
        declare_diverged(comparison, &found);
    } else if (!comparison->saw_outcome) {
        set_cause(comparison, "The repeated steps have no metric to compare. Record the loss at "
                              "every step.");
    } else if (comparison->repeats_resume) {
        set_cause(comparison, "The steps agree with an earlier resume from this checkpoint, which "
                              "would have had the same faults. No other job took them.");
    } else if (comparison->noisy_steps) {
        proof->verdict = WP_CLOSE;
        set_cause(comparison, "The differences began at the size of rounding errors, as from "
                              "kernels that sum in a varying order.");
    } else {
        proof->verdict = WP_EXACT;
        set_cause(comparison, "");
    }
}

const wp_repeat *wp_comparison_find(const wp_comparison *comparison, int64_t step) {
    return !comparison->is_settled && step > comparison->base_step &&
                   (uint64_t)(step - comparison->base_step) <= comparison->step_count
               ? &comparison->steps[step - comparison->base_step - 1]
               : NULL;
}

/* Values tend to come in the same order as before, so the search goes on from the last match. */
static void match(wp_comparison *comparison, const wp_repeat *step, const wp_step_value *values,
                  size_t count) {
    size_t at = 0;
    for (const wp_step_value *value = values; value < values + count; value++) {
        size_t named = wp_table_get(&comparison->by_name, value->name, strlen(value->name));
        for (size_t tried = 0; named != WP_ABSENT && tried < step->count; tried++) {
            expected *slot = &comparison->values[step->first + at++ % step->count];
            if (slot->series == named && slot->is_fingerprint == value->is_fingerprint) {
                slot->second = value->value;
                slot->was_repeated = true;
                break;
            }
        }
    }
}

void wp_comparison_repeat(wp_comparison *comparison, int64_t step, const wp_step_value *values,
                          size_t count, bool is_complete) {
    if (!wp_comparison_find(comparison, step)) {
        return;
    }
    wp_repeat *repeat = &comparison->steps[step - comparison->base_step - 1];
    if (count) {
        match(comparison, repeat, values, count);
    }
    repeat->is_complete = is_complete;
    while (!comparison->is_settled && comparison->steps[comparison->proof.steps].is_complete) {
        judge(comparison, &comparison->steps[comparison->proof.steps]);
        comparison->is_settled |= (size_t)comparison->proof.steps == comparison->step_count;
    }
}

void wp_comparison_settle(wp_comparison *comparison, const char *reason) {
    if (reason && !comparison->is_settled) {
        comparison->proof.verdict = WP_UNPROVEN;
        set_cause(comparison, reason);
    }
    comparison->is_settled = true;
}

void wp_comparison_free(wp_comparison *comparison) {
    free(comparison->steps);
    free(comparison->values);
    free(comparison->series);
    wp_table_free(&comparison->by_name);
    wp_arena_free(&comparison->arena);
    *comparison = (wp_comparison){.proof = comparison->proof, .is_settled = true};
}
