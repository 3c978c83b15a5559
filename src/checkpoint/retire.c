/* Carrying out retention. */
#include "checkpoint/catalog.h"

#include "base/error.h"
#include "policy/retention.h"

#include <math.h>

wp_status wp_keep_copy(const wp_keep *given, wp_arena *arena, wp_keep *out, wp_error *error) {
    WP_TRY(wp_options_copy(out, sizeof *out, given, "wp_keep", error));
    WP_TRY(wp_retention_check(out, error));
    wp_best *best = wp_arena_copy(arena, out->best, out->best_count * sizeof *best);
    WP_TRY(best ? WP_OK : WP_OUT_OF_MEMORY(error));
    out->best = best;
    for (size_t i = 0; i < out->best_count; i++) {
        WP_TRY(wp_arena_keep(arena, best[i].metric, &best[i].metric, error));
    }
    const char **only = wp_arena_copy(arena, out->only, out->only_count * sizeof *only);
    WP_TRY(only ? WP_OK : WP_OUT_OF_MEMORY(error));
    out->only = only;
    for (size_t i = 0; i < out->only_count; i++) {
        WP_TRY(wp_arena_keep(arena, only[i], &only[i], error));
    }
    return WP_OK;
}

static bool has_new_score(const wp_notes *notes, const wp_checkpoint *checkpoint) {
    for (const wp_metric *now = notes->metrics; now < notes->metrics + notes->metric_count; now++) {
        const wp_metric *then =
            wp_metric_find(checkpoint->metrics, checkpoint->metric_count, now->name);
        if (isfinite(now->value) && (!then || then->value != now->value)) {
            return true;
        }
    }
    return false;
}

wp_status wp_retire(const wp_store_folder *folder, wp_summary *summary, wp_path *leftover,
                    wp_error *error) {
    wp_checkpoint *checkpoint = &summary->about;
    wp_arena arena = {0};
    wp_notes notes;
    wp_status status = wp_notes_load(folder, &arena, &notes, error);
    bool was_scored = status == WP_OK && notes.metric_count && has_new_score(&notes, checkpoint);
    wp_arena_free(&arena);
    WP_TRY(status);
    if (was_scored) {
        checkpoint->keep = WP_KEEP_FOLLOWED;
        checkpoint->reason = "scored just now";
        return WP_OK;
    }
    if (notes.pinned && !checkpoint->pinned) {
        checkpoint->pinned = true;
        checkpoint->keep = WP_KEEP_PINNED;
        checkpoint->reason = "pinned";
        return WP_OK;
    }
    return folder->store->remove(folder, summary, leftover, error);
}
