/* A listing of a bucket that outlives the connection. */
#include "base/error.h"
#include "checkpoint/remote.h"

static bool own_text(wp_arena *arena, const char **text) {
    return !*text || (*text = wp_arena_text(arena, *text));
}

/* Gives the catalog its own copy of all that a summary points to. */
static bool own_summary(wp_arena *arena, wp_summary *summary) {
    wp_checkpoint *about = &summary->about;
    wp_keep *keep = &summary->keep;
    wp_metric *metrics =
        wp_arena_copy(arena, about->metrics, about->metric_count * sizeof *metrics);
    wp_best *best = wp_arena_copy(arena, keep->best, keep->best_count * sizeof *best);
    wp_file_size *files = wp_arena_copy(arena, summary->files, summary->file_count * sizeof *files);
    bool owned = metrics && best && files && own_text(arena, &about->damage);
    for (size_t i = 0; owned && i < about->metric_count; i++) {
        owned = own_text(arena, &metrics[i].name);
    }
    for (size_t i = 0; owned && i < keep->best_count; i++) {
        owned = own_text(arena, &best[i].metric);
    }
    for (size_t i = 0; owned && i < summary->file_count; i++) {
        owned = own_text(arena, &files[i].name);
    }
    about->metrics = metrics;
    keep->best = best;
    summary->files = files;
    return owned;
}

wp_status wp_mirror_list(const char *url, wp_catalog *out, wp_error *error) {
    wp_status status = WP_OK;
    wp_path run;
    wp_name only;
    wp_remote remote = {0};
    wp_watch watch = {0};
    size_t kept = out->count;
    WP_TRY(wp_remote_split(url, &run, &only, error));
    WP_TRY(wp_s3_open(run.text, &remote.s3, error));
    WP_CHECK(wp_remote_refresh(&remote, &watch, error));
    const wp_remote_folder *one = wp_remote_find(&remote, only.text);
    if (*only.text && (!one || !one->manifest)) {
        WP_CHECK(WP_FAIL(error, WP_NOT_FOUND, "%s holds no checkpoint %s.", run.text, only.text));
    }
    WP_CHECK(wp_remote_catalog(&remote, one ? &one->step : NULL, &watch, out, error));
    for (size_t i = kept; i < out->count; i++) {
        if (!own_summary(&out->arena, wp_catalog_summary(out, i))) {
            WP_CHECK(WP_OUT_OF_MEMORY(error));
        }
        if (!one || out->items[i]->commit == one->commit) {
            out->items[kept++] = out->items[i];
        }
    }
done:
    out->count = kept;
    wp_remote_free(&remote);
    wp_s3_close(remote.s3);
    return status;
}
