#include "checkpoint/pruning.h"

#include "checkpoint/followers.h"
#include "checkpoint/rebuild.h"
#include "checkpoint/trim.h"
#include "policy/retention.h"
#include "store/commit.h"

static wp_status delete_released(wp_catalog *catalog, const char *directory, wp_error *error) {
    wp_path leftover;
    size_t deleted = 0;
    wp_status begun = wp_pruning_begin(directory, catalog, WP_SPARE_ALL, error);
    wp_status status = begun;
    for (size_t i = 0; begun == WP_OK && i < catalog->count; i++) {
        if (!catalog->items[i]->keep) {
            wp_status outcome =
                wp_retire(WP_LOCAL(catalog->items[i]->path), wp_catalog_summary(catalog, i),
                          &leftover, status == WP_OK ? error : NULL);
            deleted += outcome == WP_OK && !catalog->items[i]->keep;
            status = status == WP_OK ? outcome : status;
        }
    }
    wp_pruning_end(directory);
    if (status != WP_OK) {
        wp_error_append(error, " %zu other checkpoints were deleted.", deleted);
    }
    return status;
}

/* Goes on past one that cannot be trimmed, and returns the first failure. */
static wp_status trim_due(wp_catalog *catalog, const char *directory, const wp_keep *keep,
                          const wp_io *io, wp_error *error) {
    wp_status status = WP_OK;
    const wp_checkpoint *newest = catalog->items[catalog->count - 1];
    /* A run that has linked nothing may have been told not to. */
    const wp_trimming trimming = {directory, keep, catalog, newest->new_bytes == newest->size_bytes,
                                  io};
    for (size_t i = 0; i < catalog->count && status != WP_CANCELLED; i++) {
        if (wp_is_due_for_trimming(catalog->items[i])) {
            wp_status outcome = wp_trim(&trimming, i, status == WP_OK ? error : NULL);
            status = status == WP_OK ? outcome : status;
        }
    }
    return status;
}

wp_status wp_prune_decided(wp_catalog *catalog, const char *directory, const wp_keep *keep,
                           const wp_io *io, wp_error *error) {
    /* A writer that was killed may have left the newest commit one sync short of durable. */
    WP_TRY(wp_folder_sync(catalog->items[catalog->count - 1]->path, error));
    /* Pruning is how a full disk gets room, so it goes ahead even where a spare cannot be had. */
    WP_TRY(wp_keep_spares(catalog, directory, &(wp_progress){.io = io}, error) == WP_CANCELLED
               ? WP_CANCELLED
               : WP_OK);
    WP_TRY(delete_released(catalog, directory, error));
    return trim_due(catalog, directory, keep, io, error);
}

static wp_status prune_by_own_rules(const char *directory, bool is_leaving, const wp_io *io,
                                    wp_error *error) {
    wp_status status = WP_OK;
    wp_catalog catalog = {0};
    wp_followers followers = {0};
    WP_CHECK(wp_catalog_add_run(&catalog, directory, error));
    WP_CHECK(wp_catalog_check_one_run(&catalog, directory, error));
    WP_CHECK(wp_followers_find(directory, &followers, error));
    if (catalog.count) {
        /* A newest one that cannot be read gives no rule, and so all stay. */
        const wp_keep keep = wp_catalog_summary(&catalog, catalog.count - 1)->keep;
        WP_CHECK(wp_retention_decide(&keep, catalog.items, catalog.count, &catalog.arena, error));
        wp_followers_spare(&followers, WP_SPARE_ALL, &catalog);
        status = wp_prune_decided(&catalog, directory, &keep, io, error);
        status = status == WP_MISMATCH ? WP_OK : status;
        WP_CHECK(status);
    }
    wp_debt_set(directory, !is_leaving || followers.count);
done:
    wp_followers_free(&followers);
    wp_catalog_free(&catalog);
    return status;
}

wp_status wp_prune_for_writer(const char *directory, bool is_leaving, const wp_io *io,
                              bool *settled, wp_error *error) {
    wp_lock *lock = NULL;
    *settled = false;
    if (!wp_debt_is_owed(directory)) {
        return WP_OK;
    }
    wp_status status = wp_lock_idle_run(directory, &lock, error);
    if (status != WP_OK) {
        return status == WP_LOCKED ? WP_OK : status;
    }
    *settled = true;
    status = prune_by_own_rules(directory, is_leaving, io, error);
    wp_lock_release(lock);
    return status;
}
