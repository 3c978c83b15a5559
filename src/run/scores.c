/* Saving an evaluation's score that is a new best, when no save is due. */
#include "base/error.h"
#include "policy/retention.h"
#include "run/run.h"

void wp_run_forget_scores(wp_run *run) {
    const wp_checkpoint *restored = wp_run_restored(run);
    for (size_t i = 0; i < run->keep.best_count; i++) {
        /* With no step before to go by, a value passes for one that every step has. */
        run->scores[i] = (wp_score){.is_new = !restored};
        for (size_t m = 0; restored && m < restored->metric_count; m++) {
            run->scores[i].is_new |=
                strcmp(restored->metrics[m].name, run->keep.best[i].metric) == 0;
        }
    }
}

void wp_run_note_scores(wp_run *run) {
    for (size_t i = 0; i < run->keep.best_count; i++) {
        wp_score last = run->scores[i];
        wp_score now = {0};
        for (size_t m = 0; m < run->metric_count; m++) {
            if (strcmp(run->metrics[m].name, run->keep.best[i].metric) == 0) {
                now = (wp_score){true, run->metrics[m].value,
                                 .is_new = !last.given || last.value != run->metrics[m].value};
            }
        }
        now.evaluated = now.is_new && !last.is_new;
        run->scores[i] = now;
    }
}

static bool any_evaluated(const wp_run *run) {
    for (size_t i = 0; i < run->keep.best_count; i++) {
        if (run->scores[i].evaluated) {
            return true;
        }
    }
    return false;
}

/* A folder that cannot be listed does not cost the save. */
static bool any_new_best(wp_run *run) {
    wp_catalog catalog = {0};
    bool best = wp_run_list_own(run, &catalog, NULL) != WP_OK;
    for (size_t i = 0; i < run->keep.best_count; i++) {
        best = best || (run->scores[i].evaluated &&
                        wp_retention_is_new_best(&run->keep.best[i], run->scores[i].value,
                                                 catalog.items, catalog.count));
    }
    wp_catalog_free(&catalog);
    return best;
}

/* Often only rank 0 evaluates, and a vote would come a step late, so the ranks meet at each step.
 */
wp_status wp_run_has_new_best(wp_run *run, bool *best, wp_error *error) {
    wp_agreement agreement = {.leader = {any_evaluated(run)}};
    *best = false;
    WP_TRY(run->watches_scores
               ? wp_ranks_agree(&run->ranks, WP_CALL_ADVANCE, run->step, WP_OK, &agreement, error)
               : WP_OK);
    if (!run->watches_scores || !agreement.leader[0]) {
        return WP_OK;
    }
    /* The save under way may hold a better one. */
    WP_TRY(wp_flight_land(run, WP_CALL_ADVANCE, error));
    agreement.leader[0] = wp_ranks_lead(&run->ranks) && any_new_best(run);
    WP_TRY(wp_ranks_agree(&run->ranks, WP_CALL_ADVANCE, run->step, WP_OK, &agreement, error));
    *best = agreement.leader[0];
    return WP_OK;
}
