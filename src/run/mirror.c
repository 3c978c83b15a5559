/* A run's mirror: opening it and resuming from it, on the caller's thread. */
#include "run/mirror.h"

#include "base/error.h"
#include "checkpoint/copy.h"
#include "run/journal_copy.h"
#include "run/uploader.h"

#include <stdlib.h>

struct wp_mirror {
    wp_path directory;
    wp_inventory local; /* the uploader has these two of its own */
    wp_inventory remote;
    wp_uploader *uploader;
    uint64_t last_commit;
    uint64_t known_commit; /* the highest on either side at opening */
    wp_hash run;           /* the folder's at opening, or zero */
    atomic_uint_fast64_t highest_submitted;
    bool has_checkpoints;
    wp_thinning thinning; /* these two go with the run's folder, to each save and back */
    wp_name passed_over;
    atomic_bool stale; /* the uploader may have changed the bucket since it was listed */
};

void wp_mirror_lead(wp_mirror *mirror, wp_board board) {
    board.place = board.place.store ? board.place : mirror->remote.run;
    wp_uploader_lead(mirror->uploader, &board);
}

void wp_mirror_expect_failure(wp_mirror *mirror) {
    wp_uploader_expect_failure(mirror->uploader);
}

void wp_mirror_thin(wp_mirror *mirror, wp_thinning thinning) {
    mirror->thinning = thinning;
}

const wp_store_folder *wp_mirror_place(const wp_mirror *mirror) {
    return &mirror->remote.run;
}

static wp_status warn_if_forked(const wp_mirror *mirror, wp_error *error) {
    const wp_inventory_item *newest = wp_inventory_newest(&mirror->remote);
    wp_counterparts here = {0};
    WP_TRY(newest ? wp_inventory_counterparts(&mirror->local, newest, &here, error) : WP_OK);
    if (here.rival) {
        wp_inventory_say(&mirror->remote, WP_WARNING,
                         "%s differs from %s, so the run was continued in two places. It goes on "
                         "from this folder, and retention will age the other line out.",
                         here.rival->folder.path, newest->folder.path);
    }
    return WP_OK;
}

static wp_status survey(wp_mirror *mirror, wp_error *error) {
    wp_inventory *remote = &mirror->remote;
    const char *directory = mirror->directory.text;
    wp_error problem;
    wp_status status = wp_inventory_refresh(remote, &problem);
    if (status == WP_OK) {
        status = wp_inventory_check_identity(remote, mirror->run, directory, &problem);
    }
    if (status == WP_OK) {
        mirror->last_commit = remote->entries.last_commit;
        mirror->has_checkpoints = wp_inventory_newest(remote) != NULL;
        return warn_if_forked(mirror, error);
    }
    if (status == WP_EXISTS || status == WP_TOO_NEW || status == WP_NO_MEMORY ||
        status == WP_CANCELLED) {
        return wp_error_copy(error, &problem);
    }
    if (!wp_inventory_newest(&mirror->local)) {
        wp_error_append(&problem,
                        " %s holds no checkpoint, so without the mirror there is no telling "
                        "whether this run is new.",
                        directory);
        problem.status = status == WP_NOT_FOUND ? WP_STORAGE : status;
        return wp_error_copy(error, &problem);
    }
    wp_inventory_free(remote);
    wp_inventory_say(remote, WP_WARNING, "%s Going on from %s alone.", problem.message, directory);
    return WP_OK;
}

wp_status wp_mirror_open(const char *url, const char *directory, const wp_keep *keep,
                         const wp_io *io, wp_say_fn say, void *context, wp_mirror **out,
                         wp_error *error) {
    static const wp_keep no_rule = {.struct_size = sizeof no_rule};
    wp_status status = WP_OK;
    wp_mirror *mirror = calloc(1, sizeof *mirror);
    *out = NULL;
    if (!mirror) {
        return WP_OUT_OF_MEMORY(error);
    }
    mirror->local =
        (wp_inventory){*WP_LOCAL(mirror->directory.text), say, context, .progress.io = io};
    mirror->remote = mirror->local;
    WP_CHECK(wp_path_absolute(&mirror->directory, directory, error));
    WP_CHECK(wp_store_open(url, say, context, &mirror->remote.run, error));
    WP_CHECK(wp_store_check_apart(&mirror->remote.run, directory, error));
    WP_CHECK(wp_inventory_refresh(&mirror->local, error));
    WP_CHECK(wp_inventory_identity(&mirror->local, &mirror->run, error));
    WP_CHECK(survey(mirror, error));
    const wp_inventory_item *newest = wp_inventory_newest(&mirror->local);
    mirror->known_commit = wp_max(mirror->last_commit, newest ? newest->entry->commit : 0);
    WP_CHECK(wp_uploader_start(&mirror->remote, mirror->directory.text, keep ? keep : &no_rule,
                               mirror->known_commit, &mirror->uploader, error));
    *out = mirror;
    mirror = NULL;
done:
    wp_mirror_close(mirror);
    return status;
}

uint64_t wp_mirror_last_commit(const wp_mirror *mirror) {
    return mirror->last_commit;
}

bool wp_mirror_has_checkpoints(const wp_mirror *mirror) {
    return mirror->has_checkpoints;
}

/* The finding is noted in the bucket, so that retention there neither counts nor deletes a damaged
 * checkpoint, and nothing is copied from it. Failing to note it must not fail a resume. */
static wp_status download(wp_mirror *mirror, wp_inventory_item *item, const wp_carrier *carrier,
                          bool is_part, wp_error *error) {
    wp_mirrored result;
    char size[32];
    bool known = item->found.status != WP_OK;
    /* A node's folder takes only the manifest here, which says nothing of the mirror's files. */
    if (is_part) {
        wp_counterparts here;
        WP_TRY(wp_inventory_counterparts(&mirror->local, item, &here, error));
        return here.same && !known ? WP_OK
                                   : wp_copy_by(carrier, item, &mirror->local, &result, error);
    }
    wp_status status = wp_copy_by(carrier, item, &mirror->local, &result, error);
    const wp_notes finding = {.damage = status == WP_OK ? "" : error->message};
    if (status == WP_OK ? item->found.notes.damage && !item->found.notes_unreadable
                        : status == WP_CORRUPT && !known) {
        (void)wp_notes_update(&item->folder, &finding, NULL);
    }
    if (status == WP_OK) {
        wp_inventory_say(&mirror->remote, WP_INFO, "Downloaded %s from %s (%s).", result.name,
                         mirror->remote.run.path, wp_size_format(result.size_bytes, size));
    }
    return status;
}

/* A rollback to a checkpoint that is here must work while the mirror is down. */
static wp_status refresh(wp_mirror *mirror, bool has_fallback, wp_error *error) {
    wp_error problem;
    wp_status status = wp_inventory_refresh(&mirror->remote, &problem);
    if (status == WP_OK) {
        return WP_OK;
    }
    mirror->stale = true;
    if (!has_fallback || status == WP_CANCELLED || status == WP_NO_MEMORY) {
        return wp_error_copy(error, &problem);
    }
    wp_inventory_free(&mirror->remote);
    wp_inventory_say(&mirror->remote, WP_WARNING, "%s", problem.message);
    return WP_OK;
}

/* Invariant 2. Since opening, another writer may have come, or an outage may have ended. */
static wp_status check_origin(wp_mirror *mirror, const wp_inventory_item *item, bool *ours,
                              wp_error *error) {
    const wp_summary *there = &item->found.summary;
    const wp_hash none = {0};
    if (there->file_count && item->entry->commit > mirror->known_commit) {
        return wp_uploader_sent(mirror->uploader, &mirror->local, item, ours, error);
    }
    *ours = wp_hash_equal(mirror->run, none) || wp_hash_equal(there->run, none) ||
            wp_hash_equal(mirror->run, there->run);
    return WP_OK;
}

wp_status wp_mirror_list(wp_mirror *mirror, uint64_t after_commit, const wp_io *io,
                         wp_inventory **out, wp_error *error) {
    mirror->remote.progress.io = mirror->local.progress.io = io;
    /* Anything later would be another writer's. */
    bool may_have = after_commit < wp_max(mirror->known_commit, mirror->highest_submitted);
    *out = may_have ? &mirror->remote : NULL;
    return may_have && atomic_exchange(&mirror->stale, false)
               ? refresh(mirror, after_commit > 0, error)
               : WP_OK;
}

wp_status wp_mirror_fetch(wp_mirror *mirror, wp_inventory_item *item, const wp_carrier *carrier,
                          bool is_part, bool *fetched, wp_error *error) {
    bool ours = false;
    *fetched = false;
    WP_TRY(wp_inventory_refresh(&mirror->local, error));
    WP_TRY(wp_item_describe(item, error));
    WP_TRY(wp_item_is_whole(item) ? check_origin(mirror, item, &ours, error) : WP_OK);
    WP_TRY(ours ? download(mirror, item, carrier, is_part, error) : WP_OK);
    *fetched = ours;
    return WP_OK;
}

void wp_mirror_fetch_journal(wp_mirror *mirror, uint64_t commit, const wp_io *io) {
    wp_error problem;
    mirror->remote.progress.io = io;
    if (mirror->last_commit >= commit &&
        wp_journal_download(&mirror->remote.run, mirror->directory.text, commit, &problem) !=
            WP_OK) {
        wp_inventory_say(&mirror->remote, WP_WARNING, "%s The journal lacks the earlier steps.",
                         problem.message);
    }
}

int64_t wp_mirror_longest_upload_ns(const wp_mirror *mirror) {
    return wp_uploader_longest_ns(mirror->uploader);
}

void wp_mirror_submit(wp_mirror *mirror, const char *folder_name) {
    uint64_t commit = 0;
    int64_t step = 0;
    (void)wp_name_parse(folder_name, &commit, &step);
    mirror->highest_submitted = wp_max(mirror->highest_submitted, commit);
    mirror->passed_over = (wp_name){0};
    wp_name skipped = wp_uploader_submit(mirror->uploader, folder_name);
    mirror->stale = true;
    if (*skipped.text) {
        wp_inventory_say(&mirror->remote, WP_WARNING,
                         "The mirror %s is behind, so it skips %s and goes on with %s.",
                         mirror->remote.run.path, skipped.text, folder_name);
    }
}

/* Commits count by their numbers, so a job that restarts often is mirrored as often as any. A clock
 * may step back. */
static bool is_due(const wp_thinning *thinning, uint64_t commit, int64_t time_ns) {
    uint64_t every = (uint64_t)thinning->every_commits;
    return thinning->takes_next || (!every && !thinning->every_ns) ||
           (every && commit / every != thinning->last_commit / every) ||
           (thinning->every_ns &&
            (uint64_t)time_ns - (uint64_t)thinning->last_ns >= (uint64_t)thinning->every_ns);
}

void wp_mirror_offer(wp_mirror *mirror, const char *folder_name, int64_t time_ns) {
    wp_thinning *thinning = &mirror->thinning;
    uint64_t commit = 0;
    int64_t step = 0;
    (void)wp_name_parse(folder_name, &commit, &step);
    if (is_due(thinning, commit, time_ns)) {
        *thinning =
            (wp_thinning){thinning->every_commits, thinning->every_ns, false, commit, time_ns};
        wp_mirror_submit(mirror, folder_name);
        return;
    }
    wp_uploader_claim(mirror->uploader, folder_name);
    mirror->passed_over = wp_name_checkpoint(commit, step);
    mirror->highest_submitted = wp_max(mirror->highest_submitted, commit);
    mirror->stale = true;
}

bool wp_mirror_holds(wp_mirror *mirror, const char *folder_name) {
    return wp_uploader_holds(mirror->uploader, folder_name);
}

wp_status wp_mirror_wait(wp_mirror *mirror, const wp_io *io, wp_error *error) {
    const wp_name newest = mirror->passed_over;
    if (*newest.text) {
        wp_mirror_submit(mirror, newest.text);
    }
    return wp_uploader_wait(mirror->uploader, io, error);
}

void wp_mirror_close(wp_mirror *mirror) {
    if (mirror) {
        wp_uploader_close(mirror->uploader);
        wp_inventory_free(&mirror->remote);
        wp_inventory_free(&mirror->local);
        wp_store_close(mirror->remote.run.store);
        free(mirror);
    }
}
