/* Finds the checkpoint that an export means, and says what became of it. */
#include "base/error.h"
#include "tools/recipe.h"

#include <inttypes.h>
#include <stdlib.h>

static wp_status open_best(wp_exporting *job, const char *run, wp_error *error) {
    wp_listing *listing = NULL;
    wp_reader_options options = {.struct_size = sizeof options, .io = job->options.io};
    WP_TRY(wp_listing_open(run, NULL, &listing, error));
    const wp_keep *keep = wp_listing_keep(listing);
    const wp_checkpoint *best = keep->best_count ? wp_listing_best(listing, keep->best) : NULL;
    wp_status status =
        best ? wp_reader_open(best->path, &options, &job->reader, error)
             : WP_FAIL(error, WP_NOT_FOUND,
                       "%s has no best checkpoint, as %s%s. Choose a step from 'waypost ls'.", run,
                       keep->best_count ? "none has a score for " : "it has no keep_best rule",
                       keep->best_count ? keep->best->metric : "");
    wp_listing_free(listing);
    return status;
}

static wp_status open_checkpoint(wp_exporting *job, const char *path, wp_error *error) {
    wp_reader_options options = {.struct_size = sizeof options,
                                 .has_step = job->options.has_step,
                                 .step = job->options.step,
                                 .io = job->options.io};
    char *run = wp_run_locate(path);
    wp_status status = !run                ? WP_OUT_OF_MEMORY(error)
                       : job->options.best ? open_best(job, run, error)
                                           : wp_reader_open(run, &options, &job->reader, error);
    free(run);
    if (status == WP_OK && !wp_reader_checkpoint(job->reader)) {
        return WP_FAIL(error, WP_UNSUPPORTED,
                       "%s is not a Waypost run or checkpoint. To change its format, use 'waypost "
                       "convert'.",
                       path);
    }
    return status;
}

static void tell(const wp_exporting *job, wp_level level, wp_buffer *text) {
    if (!text->failed) {
        job->options.on_message(job->options.context, level, wp_buffer_string(text));
    }
    wp_buffer_free(text);
}

static void tell_result(const wp_exporting *job) {
    const wp_checkpoint *about = wp_reader_checkpoint(job->reader);
    const char *remark = wp_recipe_text(job->recipe, "remark");
    wp_buffer text = {0};
    if (*remark) {
        wp_buffer_text(&text, remark);
        tell(job, WP_WARNING, &text);
    }
    if (about->poison_count) {
        wp_buffer_printf(&text, "At this step, %s is not finite. 'waypost ls' shows earlier ones.",
                         about->poisons->tensor);
        tell(job, WP_WARNING, &text);
    }
    char size[32];
    wp_buffer_printf(&text, "Exported the %s of step %" PRId64 " (%s) to %s, for %s.",
                     wp_recipe_text(job->recipe, "class"), about->step,
                     wp_size_format(job->progress.total_bytes, size), job->path.text,
                     wp_recipe_is_lightnings(job->recipe) ? "load_from_checkpoint"
                                                          : "from_pretrained");
    tell(job, WP_INFO, &text);
}

wp_status wp_export(const char *run, const char *path, const wp_export_options *options,
                    wp_error *error) {
    wp_exporting job = {0};
    wp_io io;
    wp_status status;
    WP_TRY(wp_options_copy(&job.options, sizeof job.options, options, "wp_export_options", error));
    WP_TRY(wp_options_copy(&io, sizeof io, job.options.io, "wp_io", error));
    job.progress.io = &io;
    if (job.options.has_step && job.options.best) {
        return WP_FAIL(error, WP_INVALID, "Export a step or the best checkpoint, not both.");
    }
    const char *local = wp_path_unless_url(path);
    if (!local) {
        return WP_FAIL(error, WP_INVALID,
                       "%s is a URL, so nothing was written. Export to a local path, and upload "
                       "that.",
                       path);
    }
    WP_TRY(wp_path_clean(&job.path, local, error));
    WP_CHECK(open_checkpoint(&job, run, error));
    WP_CHECK(wp_recipe_choose(&job, error));
    WP_CHECK(wp_recipe_is_lightnings(job.recipe) ? wp_export_lightning(&job, error)
                                                 : wp_export_folder(&job, error));
    if (job.options.on_message) {
        tell_result(&job);
    }
done:
    wp_reader_close(job.reader);
    wp_arena_free(&job.arena);
    free(job.piece);
    return status;
}
