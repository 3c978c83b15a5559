/* keep_only in a live run. */
#include "checkpoint/trim.h"
#include "policy/retention.h"
#include "run/folder.h"
#include "store/revision.h"

wp_status wp_run_check_trimming(const wp_config *config, const wp_node *state, wp_error *error) {
    const wp_keep *keep = &config->keep;
    WP_TRY(wp_trim_check(keep, state, error));
    if (keep->only_count && !wp_keep_can_trim(keep) && wp_config_leads(config)) {
        wp_inbox_post(config->inbox, WP_WARNING,
                      "keep_only cuts down what keep_every, keep_every_steps or keep_best keeps. "
                      "The run has none of those, so all its checkpoints stay whole.");
    }
    return WP_OK;
}

static bool stays_whole(const wp_run_folder *folder, const wp_summary *one) {
    const wp_buffer *seals = &folder->untrimmable;
    return seals->size && memmem(seals->data, seals->size, &one->seal, sizeof one->seal);
}

static wp_status trim_one(wp_run_folder *folder, wp_catalog *catalog, size_t index,
                          wp_error *error) {
    const wp_config *config = folder->config;
    const wp_summary *one = wp_catalog_summary(catalog, index);
    const wp_trimming trimming = {config->directory, &config->keep, catalog,
                                  .never_link = config->options.never_link};
    wp_error problem;
    char size[32];
    WP_TRY(wp_run_folder_confirm(folder, error));
    wp_status status = wp_trim(&trimming, index, &problem);
    if (status == WP_MISMATCH || status == WP_UNSUPPORTED) {
        wp_inbox_post(config->inbox, WP_WARNING, "%s It stays whole.", problem.message);
    } else if (status != WP_OK) {
        wp_error_prepend(&problem, "%s was not cut down. ", one->about.path);
        return wp_error_copy(error, &problem);
    }
    if (one->about.trimmed_to) {
        wp_inbox_post(config->inbox, WP_INFO, "Cut %s down to %s (%s).", one->about.path,
                      one->about.trimmed_to, wp_size_format(one->about.size_bytes, size));
    } else if (wp_is_due_for_trimming(&one->about)) {
        wp_buffer_add(&folder->untrimmable, &one->seal, sizeof one->seal);
    }
    return WP_OK;
}

wp_status wp_run_folder_trim(wp_run_folder *folder, wp_catalog *catalog, wp_error *error) {
    wp_mirror *mirror = folder->config->mirror;
    wp_status status = WP_OK;
    for (size_t i = 0; i < catalog->count; i++) {
        const wp_checkpoint *one = catalog->items[i];
        if (one->trimmed_to && one->keep && !one->damage) {
            (void)wp_revision_finish(one->path, NULL); /* in case that failed before */
        }
        if (!wp_is_due_for_trimming(one) || stays_whole(folder, wp_catalog_summary(catalog, i))) {
            continue;
        }
        /* A job that was told to stop has no time for copying. */
        if (wp_signal_received() || (mirror && wp_mirror_holds(mirror, wp_path_name(one->path)))) {
            folder->retention_owed = true;
            continue;
        }
        wp_status outcome = trim_one(folder, catalog, i, status == WP_OK ? error : NULL);
        status = status == WP_OK ? outcome : status;
    }
    return status;
}
