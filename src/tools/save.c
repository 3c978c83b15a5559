/* wp_save: one checkpoint folder, outside any run. */
#include "base/error.h"
#include "checkpoint/catalog.h"
#include "checkpoint/writer.h"
#include "format/tree_json.h"
#include "ranks/parts.h"
#include "tools/writers.h"

#include <stdlib.h>

static wp_status check_target(const char *path, bool overwrite, wp_error *error) {
    wp_path_facts facts;
    wp_folder_names names = {0};
    wp_place place = WP_PLACE_OTHER;
    WP_TRY(wp_path_inspect(path, &facts, error));
    if (facts.kind == WP_PATH_MISSING && !wp_path_is_symlink(path)) {
        return WP_OK;
    }
    WP_TRY(wp_place_identify(path, &place, error));
    if (facts.kind != WP_PATH_FOLDER || place == WP_PLACE_RUN) {
        return WP_FAIL(error, WP_EXISTS, "%s is %s, not a checkpoint, so it was not replaced.",
                       path, place == WP_PLACE_RUN ? "a run" : "a file");
    }
    WP_TRY(wp_path_inspect_in(path, WP_MANIFEST_NAME, &facts, error));
    if (place == WP_PLACE_CHECKPOINT && facts.kind != WP_PATH_MISSING) {
        return overwrite ? WP_OK : wp_replace_refuse(path, error);
    }
    wp_status status = wp_folder_list(path, &names, error);
    if (status == WP_OK && names.count) {
        status = WP_FAIL(error, WP_EXISTS,
                         "%s holds %s, which is no part of a checkpoint, so it was not replaced. "
                         "Choose another path.",
                         path, names.names[0]);
    }
    wp_folder_names_free(&names);
    return status;
}

static wp_status write_checkpoint(const wp_packing *packing, const wp_node *tree,
                                  const char *folder, const wp_save_options *options,
                                  wp_error *error) {
    wp_status status = WP_OK;
    wp_progress progress = {.io = options->io};
    wp_buffer text = {0};
    wp_buffer manifest = {0};
    wp_path path;
    wp_arena arena = {0};
    wp_summary summary = {.about = {.step = options->step, .time_ns = wp_clock_wall_ns()}};
    wp_packed_file **packed_files =
        wp_arena_allocate(&arena, packing->file_count, sizeof *packed_files);
    WP_CHECK(packed_files ? WP_OK : WP_OUT_OF_MEMORY(error));
    for (size_t i = 0; i < packing->file_count; i++) {
        packed_files[i] = &packing->packed_files[i];
    }
    WP_CHECK(wp_metrics_merge(&summary.about.metrics, &summary.about.metric_count, options->metrics,
                              options->metric_count, &arena, error));
    WP_CHECK(wp_writer_write(packed_files, packing->file_count, folder, &progress, error));
    wp_tree_write(tree, &packing->leaves, &text);
    WP_CHECK(wp_buffer_check(&text, error));
    WP_CHECK(wp_parts_join(folder, 1, packing, text.data, &summary, NULL, NULL, &manifest, error));
    WP_CHECK(wp_path_join(&path, folder, WP_MANIFEST_NAME, error));
    status = wp_file_store(path.text, manifest.data, manifest.size, error);
done:
    wp_buffer_free(&manifest);
    wp_buffer_free(&text);
    wp_arena_free(&arena);
    return status;
}

wp_status wp_save_checkpoint(const char *path, const wp_node *tree, const wp_save_options *options,
                             bool overwrite, wp_error *error) {
    wp_status status = WP_OK;
    wp_save_options known;
    wp_io io;
    wp_path final;
    wp_path resolved;
    wp_packing packing = {0};
    wp_replacement draft = {0};
    wp_node *own = NULL;
    WP_TRY(wp_options_copy(&known, sizeof known, options, "wp_save_options", error));
    WP_TRY(wp_options_copy(&io, sizeof io, known.io, "wp_io", error));
    WP_TRY(wp_metrics_check(known.metrics, known.metric_count, error));
    WP_TRY(known.step < 0 ? WP_FAIL(error, WP_INVALID, "A step cannot be negative.") : WP_OK);
    WP_TRY(wp_path_clean(&final, path, error));
    if (strstr(path, "://")) {
        return WP_FAIL(error, WP_INVALID,
                       "%s is a URL. Save to a folder; to upload, give a run a mirror.", path);
    }
    known.io = &io;
    WP_TRY(wp_destination_check(final.text, false, error));
    /* The checkpoint that a link points to is replaced, not the link. */
    const char *name = wp_path_name(final.text);
    if ((wp_path_is_symlink(final.text) || strcmp(name, ".") == 0 || strcmp(name, "..") == 0) &&
        realpath(final.text, resolved.text)) {
        final = resolved;
        WP_TRY(wp_destination_check(final.text, false, error));
    }
    /* Packing numbers the nodes, and the tree may be part of a reader's. */
    WP_TRY(tree ? wp_node_copy(tree, &own, error) : WP_OK);
    WP_CHECK(wp_packing_begin(&packing, own, &io, error));
    WP_CHECK(wp_packing_fill(&packing, &(wp_previous_files){0}, &(wp_samples){0}, 0, 1, error));
    WP_CHECK(wp_replacement_begin(&draft, final.text, error));
    WP_CHECK(check_target(final.text, overwrite, error));
    WP_CHECK(wp_replacement_new_folder(&draft, error));
    WP_CHECK(write_checkpoint(&packing, own, draft.path.text, &known, error));
    status = wp_replace_folder(&draft, true, error);
done:
    wp_replacement_end(&draft);
    wp_packing_free(&packing);
    wp_node_free(own);
    return status;
}

wp_status wp_save(const char *path, const wp_node *tree, const wp_save_options *options,
                  wp_error *error) {
    return wp_save_checkpoint(path, tree, options, true, error);
}
