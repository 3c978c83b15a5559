/* Carrying out retention. */
#include "checkpoint/catalog.h"

#include "base/error.h"
#include "policy/retention.h"

wp_status wp_keep_copy(const wp_keep *given, wp_arena *arena, wp_keep *out, wp_error *error) {
    WP_TRY(wp_options_copy(out, sizeof *out, given, "wp_keep", error));
    WP_TRY(wp_retention_check(out, error));
    wp_best *best = wp_arena_copy(arena, out->best, out->best_count * sizeof *best);
    WP_TRY(best ? WP_OK : WP_OUT_OF_MEMORY(error));
    out->best = best;
    for (size_t i = 0; i < out->best_count; i++) {
        WP_TRY(wp_arena_keep(arena, best[i].metric, &best[i].metric, error));
    }
    return WP_OK;
}

wp_status wp_retire(const wp_store_folder *folder, wp_summary *summary, wp_path *leftover,
                    wp_error *error) {
    wp_checkpoint *checkpoint = &summary->about;
    wp_arena arena = {0};
    wp_notes notes;
    wp_status status = wp_notes_load(folder, &arena, &notes, error);
    wp_arena_free(&arena);
    WP_TRY(status);
    if (notes.pinned && !checkpoint->pinned) {
        checkpoint->pinned = true;
        checkpoint->keep = WP_KEEP_PINNED;
        checkpoint->reason = "pinned";
        return WP_OK;
    }
    return folder->store->remove(folder, summary, leftover, error);
}
