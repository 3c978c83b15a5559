/* What the program holds before anything is restored or trained. Bytes that are still the same at a
 * save are ones that it can supply again, and a NaN that it starts with is no poison. */
#include "base/error.h"
#include "engine/run.h"
#include "engine/writer.h"

static wp_status survey(wp_run *run, wp_plan *plan, const wp_history *saved, wp_error *error) {
    const wp_history none = {0};
    wp_progress progress = {.io = &run->io};
    size_t count = 0;
    size_t same = 0;
    WP_TRY(wp_plan_files(plan, saved ? saved : &none, &(wp_samples){0}, 0, 1, error));
    wp_route **routes = wp_arena_allocate(&plan->arena, plan->file_count, sizeof *routes);
    WP_TRY(routes ? WP_OK : WP_OUT_OF_MEMORY(error));
    for (size_t i = 0; i < plan->file_count; i++) {
        wp_route *route = &plan->routes[i];
        if (!saved || (route->twin && !wp_writer_sees_change(route, saved))) {
            routes[count++] = route;
        }
    }
    WP_TRY(wp_writer_compare(routes, count, saved, &progress, error));
    for (size_t i = 0; i < count; i++) {
        plan->files[same] = *routes[i]->data;
        same += !routes[i]->differs;
    }
    return wp_history_record(plan->files, same, &none, NULL, "", &run->initial, error);
}

wp_status wp_run_survey(wp_run *run, const wp_history *saved, wp_error *error) {
    wp_live live;
    if (run->initial.folder) {
        return WP_OK;
    }
    wp_status status = wp_live_capture(&live, run, error);
    if (status == WP_OK) {
        status = survey(run, &live.plan, saved && saved->file_count ? saved : NULL, error);
    }
    wp_live_release(&live, run);
    run->initial.folder = "";
    /* A state may be fit to save only once it is restored. */
    return status == WP_CANCELLED || status == WP_NO_MEMORY ? status : WP_OK;
}

void wp_run_judge_files(const wp_run *run, wp_plan *plan) {
    for (wp_data_file *file = plan->files; file < plan->files + plan->file_count; file++) {
        file->supplied = true;
        for (wp_piece *piece = file->pieces; piece < file->pieces + file->piece_count; piece++) {
            const wp_past_piece *past = wp_history_namesake(&run->history, piece->name);
            past = past ? past : wp_history_namesake(&run->initial, piece->name);
            piece->holds = file->linked && past ? past->holds : piece->holds;
            piece->worsened =
                past && piece->holds > past->holds && !wp_history_has(&run->history, piece);
            file->supplied = file->supplied && wp_history_has(&run->initial, piece);
        }
    }
}
