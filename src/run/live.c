/* Looking at the state outside a save. */
#include "base/error.h"
#include "checkpoint/writer.h"
#include "format/tensor.h"
#include "run/run.h"

wp_status wp_live_capture(wp_live *live, const wp_config *config, wp_error *error) {
    *live = (wp_live){0};
    WP_TRY(config->state.capture(config->state.context, &live->tree, error));
    return wp_packing_begin(&live->packing, live->tree, &config->io, error);
}

void wp_live_release(wp_live *live, const wp_config *config) {
    if (config->state.release) {
        (void)config->state.release(config->state.context, &(wp_error){0});
    }
    wp_packing_free(&live->packing);
    wp_node_free(live->tree);
}

static wp_status hash_state(const wp_run *run, wp_packing *packing, const wp_previous_files *saved,
                            wp_previous_files *out, wp_error *error) {
    const wp_previous_files none = {0};
    wp_progress progress = {.io = &run->config.io};
    size_t count = 0;
    size_t same = 0;
    WP_TRY(wp_packing_fill(packing, saved ? saved : &none, &(wp_samples){0}, 0, 1, error));
    wp_packed_file **packed_files =
        wp_arena_allocate(&packing->arena, packing->file_count, sizeof *packed_files);
    WP_TRY(packed_files ? WP_OK : WP_OUT_OF_MEMORY(error));
    for (size_t i = 0; i < packing->file_count; i++) {
        wp_packed_file *packed = &packing->packed_files[i];
        /* What training made may be live only because this process has opened the run before. */
        if (!saved || (packed->previous && packed->previous->supplied &&
                       !wp_writer_sees_change(packed, saved))) {
            packed_files[count++] = packed;
        }
    }
    WP_TRY(wp_writer_compare(packed_files, count, saved, &progress, error));
    for (size_t i = 0; i < count; i++) {
        packing->files[same] = *packed_files[i]->data;
        same += !packed_files[i]->differs;
    }
    return wp_previous_files_record(packing->files, same, &none, NULL, "", out, error);
}

static wp_status survey(const wp_run *run, const wp_previous_files *saved, wp_previous_files *out,
                        wp_error *error) {
    wp_live live;
    wp_status status = wp_live_capture(&live, &run->config, error);
    status = status == WP_OK ? hash_state(run, &live.packing, saved, out, error) : status;
    wp_live_release(&live, &run->config);
    out->folder = "";
    /* A state may be fit to save only once it is restored. */
    return wp_status_if_fatal(status);
}

wp_status wp_run_survey(wp_run *run, const wp_previous_files *saved, wp_error *error) {
    wp_previous_files *initial = &run->folder->initial;
    return initial->folder ? WP_OK
                           : survey(run, saved && saved->file_count ? saved : NULL, initial, error);
}

wp_status wp_run_survey_values(wp_run *run, wp_error *error) {
    wp_previous_files *initial = &run->folder->initial;
    wp_previous_files now = {0};
    wp_status status = survey(run, NULL, &now, error);
    for (size_t i = 0; i < initial->piece_count; i++) {
        (void)wp_previous_worst(&now, initial->pieces[i].name, &initial->pieces[i].holds);
    }
    wp_previous_files_free(&now);
    return status;
}

wp_status wp_run_prepare(wp_run *run, wp_error *error) {
    wp_status status = WP_OK;
    wp_live live;
    const wp_packing *packing = &live.packing;
    uint64_t size = 0;
    bool indirect = false;
    WP_CHECK(wp_live_capture(&live, &run->config, error));
    WP_CHECK(run->resumed ? WP_OK : wp_run_check_trimming(&run->config, live.tree, error));
    if (run->training.steps_taken == 0 && !run->config.options.never_link) {
        wp_table_free(&run->samples);
        WP_CHECK(wp_samples_take(&packing->leaves, &run->samples, error));
    }
    for (size_t i = 0; i < packing->leaves.count; i++) {
        const wp_leaf *leaf = &packing->leaves.items[i];
        const wp_tensor *tensor = leaf->node->tensor;
        uint64_t bytes = packing->shares[i] == WP_AUTO ? 0 : wp_tensor_bytes(tensor);
        if (!(tensor->flags & WP_FROZEN) || run->config.options.never_link ||
            !wp_previous_tensor(&run->folder->parent.files, leaf->name, bytes)) {
            size += bytes / (tensor->placement == WP_REPLICATED ? run->ranks.group.world_size : 1);
        }
        indirect = indirect || tensor->flags & WP_INDIRECT;
    }
    wp_run_folder_check_space(run->folder, size * (uint64_t)run->ranks.group.world_size);
    if (!run->config.options.blocking && run->training.steps_taken &&
        wp_staging_allows_thread(&run->staging, true)) {
        /* Each file starts on a block, so a little more is needed than the tensors take. */
        size += size / 1024;
        wp_staging_fit(&run->staging,
                       wp_min(size, wp_staging_allowance(&run->staging, size,
                                                         run->ranks.on_this_machine, true)),
                       false);
        if (indirect) {
            wp_staging_pin(&run->staging, &run->config.state);
        }
        wp_staging_warm(&run->staging);
    }
done:
    wp_live_release(&live, &run->config);
    return status;
}

const wp_checkpoint *wp_run_restored(const wp_run *run) {
    return run->restored.count ? run->restored.items[0] : NULL;
}
