/* Making sure that a run's folder is still this writer's. A lock alone does not say: the folder can
 * be moved or made again, the lock's file deleted, and some file systems lock on one machine only.
 */
#include "base/error.h"
#include "run/run.h"

/* Whether the folder is as this writer left it. */
static wp_status check_undisturbed(const wp_run *run, wp_error *error) {
    wp_catalog catalog = {0};
    wp_status status = wp_catalog_add_run(&catalog, run->directory, error);
    const wp_summary *newest =
        catalog.count ? wp_catalog_summary(&catalog, catalog.count - 1) : NULL;
    bool foreign = newest && run->parent_commit && *newest->about.run_id &&
                   !wp_hash_equal(newest->run, run->identity);
    if (status == WP_NOT_FOUND || (status == WP_OK && !newest && run->parent_commit)) {
        status =
            WP_FAIL(error, WP_LOCKED,
                    "%s was moved or deleted while this job was training, so the job no longer "
                    "writes there. Put it back, or restart the job where the run now is.",
                    run->directory);
    } else if (status == WP_OK && newest && (foreign || newest->about.commit > run->last_commit)) {
        status = WP_FAIL(error, WP_LOCKED,
                         "Another writer has committed %s, so this job no longer writes to that "
                         "folder. A run takes one writer at a time.",
                         newest->about.path);
    }
    wp_catalog_free(&catalog);
    return status;
}

wp_status wp_run_own_folder(wp_run *run, wp_error *error) {
    bool lapsed = false;
    WP_TRY(wp_lock_check(run->lock, run->directory, &lapsed, error));
    if (!lapsed) {
        return WP_OK;
    }
    WP_TRY(check_undisturbed(run, error));
    return wp_lock_renew(&run->lock, run->directory, error);
}
