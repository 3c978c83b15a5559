/* Retention in a live run: after each commit, and before a save that would not fit. */
#include "base/error.h"
#include "checkpoint/followers.h"
#include "checkpoint/rebuild.h"
#include "policy/retention.h"
#include "run/folder.h"
#include "run/wishes.h"

#include <errno.h>
#include <math.h>

void wp_run_folder_check_space(wp_run_folder *folder, uint64_t size_bytes) {
    uint64_t free_bytes = 0;
    char free_text[32];
    char size_text[32];
    if (!wp_config_leads(folder->config) ||
        wp_folder_free_bytes(folder->config->directory, &free_bytes, NULL) != WP_OK) {
        return;
    }
    if (free_bytes < size_bytes && !folder->warned_space) {
        wp_inbox_post(folder->config->inbox, WP_WARNING,
                      "The disk that holds %s has %s free, and the next save needs about %s. "
                      "Free some space, or keep fewer checkpoints.",
                      folder->config->directory, wp_size_format(free_bytes, free_text),
                      wp_size_format(size_bytes, size_text));
    }
    /* What is spared for a follower comes and goes all the time. */
    folder->warned_space = free_bytes < size_bytes || (folder->warned_space && folder->followers);
}

static void check_metrics_appear(wp_run_folder *folder, const wp_catalog *catalog) {
    /* A metric often comes only with the first evaluation. */
    enum { COMMITS_BEFORE_WARNING = 3 };
    for (size_t i = 0; i < folder->config->keep.best_count && !folder->warned_metrics; i++) {
        const wp_best *best = &folder->config->keep.best[i];
        folder->unseen_metric = NULL;
        if (wp_retention_best(best, catalog->items, catalog->count) == catalog->count) {
            folder->unseen_metric = best->metric;
            break;
        }
    }
    if (folder->commits >= COMMITS_BEFORE_WARNING) {
        wp_run_folder_warn_unseen_metric(folder);
    }
}

void wp_run_folder_warn_unseen_metric(wp_run_folder *folder) {
    if (folder->unseen_metric && !folder->warned_metrics && !folder->followers) {
        folder->warned_metrics = true;
        wp_inbox_post(folder->config->inbox, WP_WARNING,
                      "The best checkpoints by \"%s\" are to be kept, but none in %s has a finite "
                      "value for it, so that rule keeps nothing. Give that metric with a save.",
                      folder->unseen_metric, folder->config->directory);
    }
}

/* Damage inside a data file shows only when it is read. Noting it keeps the checkpoint from
 * counting toward a limit, now and after a restart. */
static void note_damage(wp_run_folder *folder, const wp_catalog *catalog) {
    for (size_t i = 0; i < folder->found_damaged.count; i++) {
        const wp_checkpoint *found = folder->found_damaged.items[i];
        for (size_t k = 0; k < catalog->count; k++) {
            wp_checkpoint *listed = catalog->items[k];
            if (!listed->damage && strcmp(listed->path, found->path) == 0) {
                listed->damage = found->damage;
                (void)wp_notes_update(WP_LOCAL(found->path), &(wp_notes){.damage = found->damage},
                                      NULL);
            }
        }
    }
}

/* A folder that cannot be deleted would otherwise be reported at every commit. */
static void warn_once(wp_run_folder *folder, const char *consequence, const wp_error *problem) {
    wp_hash hash = wp_hash_bytes(problem->message, strlen(problem->message));
    if (!wp_hash_equal(hash, folder->last_warning)) {
        wp_inbox_post(folder->config->inbox, WP_WARNING, "%s %s", consequence, problem->message);
    }
    folder->last_warning = hash;
}

wp_status wp_run_folder_list(wp_run_folder *folder, wp_catalog *catalog, wp_error *error) {
    size_t own = 0;
    wp_error mixed;
    WP_TRY(wp_catalog_add_run(catalog, folder->config->directory, error));
    if (wp_catalog_check_one_run(catalog, folder->config->directory, &mixed) != WP_OK) {
        warn_once(folder, "The next start will be refused.", &mixed);
    }
    for (size_t i = 0; i < catalog->count; i++) {
        bool foreign = *catalog->items[i]->run_id &&
                       !wp_hash_equal(wp_catalog_summary(catalog, i)->run, folder->identity);
        catalog->items[own] = catalog->items[i];
        own += !foreign;
    }
    catalog->count = own;
    note_damage(folder, catalog);
    return WP_OK;
}

static wp_status retire_one(wp_run_folder *folder, wp_summary *summary, wp_error *error) {
    const wp_checkpoint *checkpoint = &summary->about;
    wp_path leftover = {""};
    WP_TRY(wp_run_folder_confirm(folder, error));
    WP_TRY(wp_retire(WP_LOCAL(summary->about.path), summary, &leftover, error));
    if (!checkpoint->keep) {
        wp_inbox_post(folder->config->inbox, WP_INFO, "Deleted %s: %s.%s%s", checkpoint->path,
                      checkpoint->reason, *leftover.text ? " Your own files in it are now in " : "",
                      leftover.text);
    }
    return WP_OK;
}

static bool is_held_by_mirror(const wp_run_folder *folder, const wp_checkpoint *checkpoint) {
    return folder->config->mirror &&
           wp_mirror_holds(folder->config->mirror, wp_path_name(checkpoint->path));
}

/* Goes on past one that cannot be deleted, and returns the first failure. */
static wp_status retire_each(wp_run_folder *folder, const wp_catalog *catalog, wp_error *error) {
    wp_status status = WP_OK;
    for (size_t i = 0; i < catalog->count; i++) {
        if (catalog->items[i]->keep) {
            continue;
        }
        if (is_held_by_mirror(folder, catalog->items[i]) ||
            wp_wish_find(&folder->wished, catalog->items[i]->commit)) {
            folder->retention_owed = true;
            continue;
        }
        wp_status outcome =
            retire_one(folder, wp_catalog_summary(catalog, i), status == WP_OK ? error : NULL);
        status = status == WP_OK ? outcome : status;
    }
    return status;
}

static wp_status retire_released(wp_run_folder *folder, wp_catalog *catalog, wp_error *error) {
    const char *directory = folder->config->directory;
    wp_status status = WP_OK;
    bool any_goes = false;
    for (size_t i = 0; i < catalog->count; i++) {
        any_goes |= !catalog->items[i]->keep;
    }
    if (any_goes) {
        WP_TRY(wp_run_folder_confirm(folder, error));
        status = wp_pruning_begin(directory, catalog, folder->allowance, error);
        status = status == WP_OK ? retire_each(folder, catalog, error) : status;
        wp_pruning_end(directory);
    }
    wp_status trimmed = wp_run_folder_trim(folder, catalog, status == WP_OK ? error : NULL);
    return status == WP_OK ? trimmed : status;
}

/* Their scores and their progress change what may go, so the close has a round too. */
static wp_status spare_for_followers(wp_run_folder *folder, wp_catalog *catalog, wp_error *error) {
    wp_followers followers;
    if (folder->config->is_spread) {
        return WP_OK; /* a follower gives up once it sees that */
    }
    wp_status status = wp_followers_find(folder->config->directory, &followers, error);
    wp_followers_spare(&followers, folder->allowance, catalog);
    folder->followers = followers.count;
    folder->retention_put_off |= followers.count > 0;
    wp_debt_set(folder->config->directory, followers.count > 0);
    wp_followers_free(&followers);
    return status;
}

static wp_status decide(wp_run_folder *folder, wp_catalog *catalog, uint64_t spared_commit,
                        wp_error *error) {
    WP_TRY(wp_retention_decide(&folder->config->keep, catalog->items, catalog->count,
                               &catalog->arena, error));
    for (size_t i = 0; i < catalog->count; i++) {
        catalog->items[i]->keep |= catalog->items[i]->commit == spared_commit ? WP_KEEP_NEWEST : 0;
    }
    return spare_for_followers(folder, catalog, error);
}

static void end_round(wp_run_folder *folder, wp_catalog *catalog, wp_status status,
                      const wp_error *problem) {
    if (status != WP_OK) {
        folder->retention_owed = true;
        warn_once(folder, "Old checkpoints were not pruned; the next save tries again.", problem);
    }
    wp_catalog_free(catalog);
}

static wp_status begin_round(wp_run_folder *folder, wp_catalog *catalog, wp_error *error) {
    folder->retention_owed = folder->retention_put_off = false;
    folder->reads_to_earn = 0;
    WP_TRY(wp_run_folder_list(folder, catalog, error));
    if (wp_config_leads(folder->config)) {
        check_metrics_appear(folder, catalog);
    }
    WP_TRY(decide(folder, catalog, folder->last_commit, error));
    return wp_run_folder_confirm(folder, error);
}

static void finish_round(wp_run_folder *folder, wp_catalog *catalog, wp_status status,
                         wp_error *error) {
    for (size_t i = 0; i < catalog->count; i++) {
        folder->reads_to_earn += catalog->items[i]->keep != 0;
    }
    if (status == WP_OK &&
        wp_keep_spares(catalog, folder->config->directory, &(wp_progress){0}, error) != WP_OK) {
        folder->retention_owed = true;
        warn_once(folder, "Tensors that no longer change are on disk only once for now.", error);
    }
    status = status == WP_OK ? retire_released(folder, catalog, error) : status;
    end_round(folder, catalog, status, error);
    /* Among nodes, every keeper must be left knowing the same. */
    if (status == WP_OK || folder->config->is_spread) {
        wp_catalog_free(&folder->found_damaged);
    }
}

void wp_run_folder_prune(wp_run_folder *folder) {
    wp_catalog catalog = {0};
    wp_error error;
    finish_round(folder, &catalog, begin_round(folder, &catalog, &error), &error);
}

static void list_wishes(const wp_run_folder *folder, const wp_catalog *catalog, wp_buffer *wishes) {
    for (size_t i = 0; i < catalog->count; i++) {
        const wp_checkpoint *one = catalog->items[i];
        const wp_wish wish = {one->commit, one->keep, is_held_by_mirror(folder, one)};
        if (wish.keep || wish.is_for_mirror) {
            wp_buffer_add(wishes, &wish, sizeof wish);
        }
    }
}

wp_status wp_run_folder_wish(wp_run_folder *folder, wp_catalog *catalog, wp_buffer *wishes,
                             wp_error *error) {
    WP_TRY(begin_round(folder, catalog, error));
    list_wishes(folder, catalog, wishes);
    return WP_OK;
}

wp_status wp_run_folder_wish_before_save(wp_run_folder *folder, wp_catalog *catalog,
                                         wp_buffer *wishes, wp_error *error) {
    WP_TRY(wp_run_folder_list(folder, catalog, error));
    WP_TRY(decide(folder, catalog, folder->parent.commit, error));
    list_wishes(folder, catalog, wishes);
    return WP_OK;
}

void wp_run_folder_grant(wp_run_folder *folder, wp_catalog *catalog, const wp_texts *wishes,
                         wp_status status, wp_error *error) {
    status = status == WP_OK ? wp_wishes_join(wishes, catalog, &folder->wished, error) : status;
    finish_round(folder, catalog, status, error);
}

static wp_status retire_mirrored(wp_run_folder *folder, wp_catalog *catalog, wp_error *error) {
    WP_TRY(begin_round(folder, catalog, error));
    for (size_t i = 0; i < catalog->count; i++) {
        const wp_wish *wish = wp_wish_find(&folder->wished, catalog->items[i]->commit);
        if (!catalog->items[i]->keep && wish && !wish->keep) {
            WP_TRY(retire_one(folder, wp_catalog_summary(catalog, i), error));
        }
    }
    return WP_OK;
}

void wp_run_folder_prune_at_close(wp_run_folder *folder) {
    const wp_config *config = folder->config;
    wp_catalog catalog = {0};
    wp_error error;
    if (config->is_spread && config->group.world_size > 1) {
        end_round(folder, &catalog,
                  folder->wished.size ? retire_mirrored(folder, &catalog, &error) : WP_OK, &error);
    } else if (folder->retention_put_off ||
               (config->mirror && folder->retention_owed && folder->commits)) {
        wp_run_folder_prune(folder);
    }
}

/* A round reads every checkpoint afresh, as anyone may have pinned, deleted or damaged one. So its
 * cost is spread over the commits: each earns some reads, and a large one more. The rules choose
 * the same whenever they run, so a late round only deletes later. */
void wp_run_folder_prune_when_due(wp_run_folder *folder, uint64_t new_bytes) {
    enum { READS_PER_COMMIT = 64, BYTES_PER_READ = 256 << 10 };
    uint64_t earned = READS_PER_COMMIT + new_bytes / BYTES_PER_READ;
    if (earned >= folder->reads_to_earn) {
        wp_run_folder_prune(folder);
    } else {
        folder->reads_to_earn -= earned;
        folder->retention_owed = folder->retention_put_off = true;
    }
}

/* What deleting the released checkpoints would give back, which a file that stays linked does not.
 */
static wp_status count_released(const wp_run_folder *folder, const wp_catalog *catalog,
                                uint64_t *size_bytes, wp_error *error) {
    wp_status status = WP_OK;
    wp_table inodes = {0};
    *size_bytes = 0;
    for (int released = 0; released < 2; released++) {
        for (size_t i = 0; i < catalog->count; i++) {
            const wp_summary *one = wp_catalog_summary(catalog, i);
            bool goes = !one->about.keep && !wp_wish_find(&folder->wished, one->about.commit);
            for (size_t f = 0; goes == released && f < one->file_count; f++) {
                size_t known = WP_ABSENT;
                WP_CHECK(wp_table_add(&inodes, &one->files[f].inode, sizeof(uint64_t), 0, &known,
                                      error));
                *size_bytes += released && known == WP_ABSENT ? one->files[f].size_bytes : 0;
            }
        }
    }
done:
    wp_table_free(&inodes);
    return status;
}

/* Decides as if the save were committed. It may yet fail, so it displaces no best or healthy
 * checkpoint, and the newest stays whatever the rules would say. */
static wp_status decide_ahead(wp_run_folder *folder, wp_catalog *catalog, int64_t step,
                              wp_error *error) {
    static const wp_metric no_score = {"", NAN};
    size_t newest = 0;
    wp_summary *coming = NULL;
    while (newest < catalog->count && !(catalog->items[newest]->keep & WP_KEEP_NEWEST)) {
        newest++;
    }
    if (newest == catalog->count) {
        return WP_OK;
    }
    WP_TRY(wp_catalog_append(catalog, &coming, error));
    coming->about = *catalog->items[newest];
    coming->about.commit = coming->about.parent_commit = WP_MAX_COMMIT;
    coming->about.step = step;
    coming->about.pinned = false;
    coming->about.metrics = &no_score;
    coming->about.metric_count = 1;
    wp_status status = decide(folder, catalog, folder->parent.commit, error);
    catalog->count--;
    for (size_t i = catalog->count; i-- > 0;) {
        if (!catalog->items[i]->damage) {
            catalog->items[i]->keep |= WP_KEEP_NEWEST;
            break;
        }
    }
    return status;
}

/* Lowers `lacking` by what it frees, and returns how many were spared for followers. */
static int64_t release_early(wp_run_folder *folder, int64_t step, uint64_t *lacking) {
    wp_status status = WP_OK;
    uint64_t lacking_bytes = *lacking;
    int64_t spared = 0;
    wp_catalog catalog = {0};
    wp_error error;
    uint64_t now_bytes = 0;
    uint64_t ahead_bytes = 0;
    WP_CHECK(wp_run_folder_list(folder, &catalog, &error));
    WP_CHECK(decide(folder, &catalog, folder->parent.commit, &error));
    WP_CHECK(count_released(folder, &catalog, &now_bytes, &error));
    /* A checkpoint that the rules still keep goes early only if the save then fits. */
    if (now_bytes < lacking_bytes) {
        WP_CHECK(decide_ahead(folder, &catalog, step, &error));
        WP_CHECK(count_released(folder, &catalog, &ahead_bytes, &error));
        WP_CHECK(ahead_bytes < lacking_bytes
                     ? decide(folder, &catalog, folder->parent.commit, &error)
                     : WP_OK);
    }
    /* As in wp_prune: a killed writer may have left the parent one sync short of durable. */
    WP_CHECK(folder->parent.commit && !folder->commits
                 ? wp_folder_sync(folder->parent.files.folder, &error)
                 : WP_OK);
    status = retire_released(folder, &catalog, &error);
    WP_CHECK(status);
    WP_CHECK(count_released(folder, &catalog, &now_bytes, &error));
    *lacking -= wp_min(now_bytes, lacking_bytes);
    for (size_t i = 0; i < catalog.count; i++) {
        spared += (catalog.items[i]->keep & WP_KEEP_FOLLOWED) != 0;
    }
done:
    end_round(folder, &catalog, status, &error);
    return spared;
}

static uint64_t free_bytes_of(const wp_run_folder *folder) {
    uint64_t free_bytes = 0;
    (void)wp_folder_free_bytes(folder->config->directory, &free_bytes, NULL);
    return free_bytes;
}

/* A follower never costs a save: its backlog gives way one by one, and last the one that it has. */
void wp_run_folder_make_room(wp_run_folder *folder, int64_t step, uint64_t lacking_bytes) {
    /* Where a write was refused with no size known, as under a quota, free space says nothing. */
    uint64_t enough_bytes = lacking_bytes > 1 ? free_bytes_of(folder) + lacking_bytes : UINT64_MAX;
    int64_t spared = release_early(folder, step, &lacking_bytes);
    while (lacking_bytes && spared && folder->allowance != WP_SPARE_NONE &&
           free_bytes_of(folder) < enough_bytes) {
        if (!folder->warned_followers) {
            wp_inbox_post(folder->config->inbox, WP_WARNING,
                          "The disk that holds %s is full, so checkpoints that a follower waits "
                          "for give way to the next save.",
                          folder->config->directory);
        }
        folder->warned_followers = true;
        folder->allowance = (spared < folder->allowance ? spared : folder->allowance) - 1;
        spared = release_early(folder, step, &lacking_bytes);
    }
    folder->allowance = WP_SPARE_ALL;
}

static void give_up_spares(wp_run_folder *folder, uint64_t lacking_bytes) {
    wp_catalog catalog = {0};
    if (!folder->config->options.never_link && wp_run_folder_confirm(folder, NULL) == WP_OK &&
        wp_run_folder_list(folder, &catalog, NULL) == WP_OK &&
        decide(folder, &catalog, folder->parent.commit, NULL) == WP_OK) {
        /* The next round of retention says that they are missing, or makes them again. */
        folder->retention_owed |=
            wp_drop_spares(&catalog, folder->config->directory, lacking_bytes);
    }
    wp_catalog_free(&catalog);
}

wp_status wp_run_folder_ensure_room(wp_run_folder *folder, int64_t step, uint64_t size_bytes,
                                    wp_error *error) {
    uint64_t free_bytes = UINT64_MAX;
    char free_text[32];
    char size_text[32];
    (void)wp_folder_free_bytes(folder->config->directory, &free_bytes, NULL);
    if (free_bytes < size_bytes && folder->config->keeps_folder) {
        wp_run_folder_make_room(folder, step, size_bytes - free_bytes);
        (void)wp_folder_free_bytes(folder->config->directory, &free_bytes, NULL);
    }
    if (free_bytes < size_bytes && folder->config->keeps_folder) {
        give_up_spares(folder, size_bytes - free_bytes);
        (void)wp_folder_free_bytes(folder->config->directory, &free_bytes, NULL);
    }
    if (free_bytes >= size_bytes) {
        return WP_OK;
    }
    wp_path path;
    WP_TRY(wp_path_join(&path, folder->config->directory, "", error));
    (void)wp_error_system(error, ENOSPC, "save to", path.text);
    wp_error_append(error,
                    " It needs %s, and %s is free. Free some space, keep fewer checkpoints, or "
                    "delete one that is damaged or rolled back.",
                    wp_size_format(size_bytes, size_text), wp_size_format(free_bytes, free_text));
    return WP_STORAGE;
}
