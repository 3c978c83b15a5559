#include "run/metrics.h"
#include "base/error.h"
#include "format/notes.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

wp_status wp_step_metrics_init(wp_step_metrics *metrics, const wp_keep *keep, wp_error *error) {
    *metrics = (wp_step_metrics){keep, .scores = calloc(keep->best_count + 1, sizeof(wp_score))};
    return metrics->scores ? WP_OK : WP_OUT_OF_MEMORY(error);
}

static void clear(wp_step_metrics *metrics) {
    wp_table_free(&metrics->places);
    while (metrics->count > 0) {
        free(metrics->items[--metrics->count].name);
    }
}

void wp_step_metrics_free(wp_step_metrics *metrics) {
    clear(metrics);
    free(metrics->items);
    free(metrics->scores);
}

void wp_step_metrics_restart(wp_step_metrics *metrics, const wp_checkpoint *restored) {
    clear(metrics);
    for (size_t i = 0; i < metrics->keep->best_count; i++) {
        const char *name = metrics->keep->best[i].metric;
        const wp_metric *last =
            restored ? wp_metric_find(restored->metrics, restored->metric_count, name) : NULL;
        /* With no step before to go by, a value passes for one that every step has. */
        metrics->scores[i] = (wp_score){
            last != NULL, last ? last->value : NAN,
            .is_new = !restored ||
                      (last && !wp_metric_find(restored->repeats, restored->repeat_count, name))};
    }
}

wp_status wp_step_metrics_set(wp_step_metrics *metrics, const char *name, double value,
                              wp_error *error) {
    WP_TRY(wp_metrics_check(&(wp_metric){name, value}, 1, error));
    for (size_t i = metrics->places.count; i < metrics->count; i++) {
        const char *known = metrics->items[i].name;
        WP_TRY(wp_table_add(&metrics->places, known, strlen(known), i, NULL, error));
    }
    size_t at = wp_table_get(&metrics->places, name, strlen(name));
    if (at == WP_ABSENT) {
        at = metrics->count;
        WP_TRY(WP_RESERVE(metrics->items, metrics->capacity, at + 1, error));
        metrics->items[at].name = strdup(name);
        WP_TRY(metrics->items[at].name ? WP_OK : WP_OUT_OF_MEMORY(error));
        metrics->count++;
    }
    metrics->items[at].value = value;
    metrics->items[at].spent = false;
    return WP_OK;
}

/* An earlier step's score must not pass for this one's. */
static void drop_spent(wp_step_metrics *metrics) {
    size_t kept = 0;
    for (size_t i = 0; i < metrics->count; i++) {
        if (metrics->items[i].spent) {
            free(metrics->items[i].name);
        } else {
            metrics->items[kept] = metrics->items[i];
            metrics->items[kept++].spent = true;
        }
    }
    if (kept < metrics->count) {
        wp_table_free(&metrics->places);
    }
    metrics->count = kept;
}

bool wp_step_metrics_end_step(wp_step_metrics *metrics) {
    bool evaluated = false;
    drop_spent(metrics);
    for (size_t i = 0; i < metrics->keep->best_count; i++) {
        wp_score last = metrics->scores[i];
        wp_score now = {.value = last.value};
        for (size_t m = 0; m < metrics->count; m++) {
            if (strcmp(metrics->items[m].name, metrics->keep->best[i].metric) == 0) {
                now = (wp_score){true, metrics->items[m].value,
                                 .is_new = !last.given || last.value != metrics->items[m].value};
            }
        }
        now.evaluated = now.is_new && !last.is_new;
        metrics->scores[i] = now;
        evaluated = evaluated || now.evaluated;
    }
    return evaluated;
}

wp_status wp_step_metrics_take(wp_step_metrics *metrics, wp_arena *arena, wp_checkpoint *about,
                               wp_error *error) {
    wp_metric *copies = wp_arena_allocate(arena, metrics->count, sizeof *copies);
    WP_TRY(copies ? WP_OK : WP_OUT_OF_MEMORY(error));
    for (size_t i = 0; i < metrics->count; i++) {
        copies[i] =
            (wp_metric){wp_arena_text(arena, metrics->items[i].name), metrics->items[i].value};
        metrics->items[i].spent = true;
        WP_TRY(copies[i].name ? WP_OK : WP_OUT_OF_MEMORY(error));
    }
    wp_metric *repeats = wp_arena_allocate(arena, metrics->keep->best_count, sizeof *repeats);
    WP_TRY(repeats ? WP_OK : WP_OUT_OF_MEMORY(error));
    about->metrics = copies;
    about->metric_count = metrics->count;
    about->repeats = repeats;
    for (size_t i = 0; i < metrics->keep->best_count; i++) {
        const char *name = metrics->keep->best[i].metric;
        const wp_metric *score = wp_metric_find(copies, metrics->count, name);
        if (score && !metrics->scores[i].is_new && score->value == metrics->scores[i].value &&
            !wp_metric_find(repeats, about->repeat_count, name)) {
            repeats[about->repeat_count++] = *score;
        }
    }
    return WP_OK;
}
