/* What the program holds before anything is restored or trained. Bytes that are still the same at a
 * save are ones that it can supply again, and a NaN that it starts with is no poison. */
#include "base/error.h"
#include "checkpoint/writer.h"
#include "run/run.h"

static wp_status survey(wp_run *run, wp_plan *plan, const wp_previous_files *saved,
                        wp_error *error) {
    const wp_previous_files none = {0};
    wp_progress progress = {.io = &run->io};
    size_t count = 0;
    size_t same = 0;
    WP_TRY(wp_plan_files(plan, saved ? saved : &none, &(wp_samples){0}, 0, 1, error));
    wp_planned_file **planned_files =
        wp_arena_allocate(&plan->arena, plan->file_count, sizeof *planned_files);
    WP_TRY(planned_files ? WP_OK : WP_OUT_OF_MEMORY(error));
    for (size_t i = 0; i < plan->file_count; i++) {
        wp_planned_file *planned = &plan->planned_files[i];
        if (!saved || (planned->previous && !wp_writer_sees_change(planned, saved))) {
            planned_files[count++] = planned;
        }
    }
    WP_TRY(wp_writer_compare(planned_files, count, saved, &progress, error));
    for (size_t i = 0; i < count; i++) {
        plan->files[same] = *planned_files[i]->data;
        same += !planned_files[i]->differs;
    }
    return wp_previous_files_record(plan->files, same, &none, NULL, "", &run->initial, error);
}

wp_status wp_run_survey(wp_run *run, const wp_previous_files *saved, wp_error *error) {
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
            const wp_past_piece *past = wp_previous_namesake(&run->previous_files, piece->name);
            past = past ? past : wp_previous_namesake(&run->initial, piece->name);
            piece->holds = file->linked && past ? past->holds : piece->holds;
            piece->worsened = past && piece->holds > past->holds &&
                              !wp_previous_files_hold(&run->previous_files, piece);
            file->supplied = file->supplied && wp_previous_files_hold(&run->initial, piece);
        }
    }
}
