/* A run's mirror: opening it and resuming from it, on the caller's thread. */
#include "run/mirror.h"

#include "base/error.h"
#include "checkpoint/mirror_move.h"
#include "checkpoint/tidy.h"
#include "run/uploader.h"

#include <stdlib.h>

struct wp_mirror {
    wp_path directory;
    wp_remote remote; /* the uploader has a listing of its own */
    wp_uploader *uploader;
    uint64_t last_commit;
    uint64_t known_commit; /* the highest on either side at opening */
    wp_hash run;           /* the folder's at opening, or zero */
    atomic_uint_fast64_t highest_submitted;
    bool has_checkpoints;
    atomic_bool stale; /* the uploader may have changed the bucket since it was listed */
    wp_name fetched;   /* the last: downloading it again could mend nothing */
};

const wp_summary *wp_mirror_newest(const wp_mirror *mirror) {
    const wp_remote_folder *newest = wp_remote_newest(&mirror->remote);
    return newest && newest->facts && newest->facts->summary.file_count ? &newest->facts->summary
                                                                        : NULL;
}

void wp_mirror_publish_state(wp_mirror *mirror) {
    wp_uploader_publish_state(mirror->uploader);
}

static void warn_if_forked(wp_mirror *mirror, const wp_catalog *local) {
    const wp_remote_folder *newest = wp_remote_newest(&mirror->remote);
    const wp_summary *there = wp_mirror_newest(mirror);
    for (size_t i = 0; there && i < local->count; i++) {
        const wp_summary *here = wp_catalog_summary(local, i);
        if (here->about.commit == newest->commit && here->file_count &&
            !wp_hash_equal(here->seal, there->seal)) {
            wp_remote_say(&mirror->remote, WP_WARNING,
                          "%s differs from %s/%s, so the run was continued in two places. It goes "
                          "on from this folder, and retention will age the other line out.",
                          here->about.path, wp_remote_url(&mirror->remote), newest->name.text);
        }
    }
}

static wp_status survey(wp_mirror *mirror, const wp_catalog *local, const wp_io *io,
                        wp_error *error) {
    wp_remote *remote = &mirror->remote;
    const char *directory = mirror->directory.text;
    const wp_watch watch = wp_watch_from(io);
    wp_error problem;
    wp_status status = wp_remote_refresh(remote, &watch, &problem);
    if (status == WP_OK) {
        status = wp_remote_check_run(remote, mirror->run, directory, &watch, &problem);
    }
    if (status == WP_OK) {
        mirror->last_commit = remote->count ? remote->folders[remote->count - 1].commit : 0;
        mirror->has_checkpoints = wp_remote_newest(remote) != NULL;
        warn_if_forked(mirror, local);
        return WP_OK;
    }
    if (status == WP_EXISTS || status == WP_TOO_NEW || status == WP_NO_MEMORY ||
        status == WP_CANCELLED) {
        return wp_error_copy(error, &problem);
    }
    if (!local->count) {
        wp_error_append(&problem,
                        " %s holds no checkpoint, so without the mirror there is no telling "
                        "whether this run is new.",
                        directory);
        problem.status = status == WP_NOT_FOUND ? WP_STORAGE : status;
        return wp_error_copy(error, &problem);
    }
    wp_remote_free(remote);
    wp_remote_say(remote, WP_WARNING, "%s Going on from %s alone.", problem.message, directory);
    return WP_OK;
}

wp_status wp_mirror_open(const char *url, const char *directory, const wp_keep *keep,
                         const wp_io *io, wp_mirror_say say, void *context, wp_mirror **out,
                         wp_error *error) {
    static const wp_keep no_rule = {.struct_size = sizeof no_rule};
    wp_status status = WP_OK;
    wp_catalog local = {0};
    wp_mirror *mirror = calloc(1, sizeof *mirror);
    *out = NULL;
    if (!mirror) {
        return WP_OUT_OF_MEMORY(error);
    }
    mirror->remote = (wp_remote){.say = say, .context = context};
    WP_CHECK(wp_path_absolute(&mirror->directory, directory, error));
    WP_CHECK(wp_s3_open(url, &mirror->remote.s3, error));
    wp_s3_report_silence(mirror->remote.s3, say, context);
    WP_CHECK(wp_catalog_add_run(&local, mirror->directory.text, error));
    mirror->run = wp_catalog_run(&local);
    WP_CHECK(survey(mirror, &local, io, error));
    uint64_t local_commit = local.count ? local.items[local.count - 1]->commit : 0;
    mirror->known_commit = wp_max(mirror->last_commit, local_commit);
    WP_CHECK(wp_uploader_start(&mirror->remote, mirror->directory.text, keep ? keep : &no_rule,
                               mirror->known_commit, &mirror->uploader, error));
    *out = mirror;
    mirror = NULL;
done:
    wp_mirror_close(mirror);
    wp_catalog_free(&local);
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
static wp_status download(wp_mirror *mirror, wp_remote_folder *folder, const wp_io *io,
                          wp_error *error) {
    wp_remote *remote = &mirror->remote;
    wp_watch watch = wp_watch_from(io);
    wp_moved moved;
    char size[32];
    bool known = folder->facts->status != WP_OK;
    wp_status status =
        wp_mirror_download(remote, folder, mirror->directory.text, NULL, io, &moved, error);
    if (status == WP_OK || (status == WP_CORRUPT && !known)) {
        const wp_notes finding = {.damage = status == WP_OK ? "" : error->message};
        (void)wp_tidy_note(remote, folder, &finding, &watch, NULL);
    }
    if (status == WP_OK) {
        wp_remote_say(remote, WP_INFO, "Downloaded %s from %s (%s).", folder->name.text,
                      wp_remote_url(remote), wp_size_format(moved.size_bytes, size));
    }
    return status;
}

/* A rollback to a checkpoint that is here must work while the mirror is down. */
static wp_status refresh(wp_mirror *mirror, bool has_fallback, const wp_watch *watch,
                         wp_error *error) {
    wp_error problem;
    wp_status status = wp_remote_refresh(&mirror->remote, watch, &problem);
    if (status == WP_OK) {
        return WP_OK;
    }
    mirror->stale = true;
    if (!has_fallback || status == WP_CANCELLED || status == WP_NO_MEMORY) {
        return wp_error_copy(error, &problem);
    }
    wp_remote_free(&mirror->remote);
    wp_remote_say(&mirror->remote, WP_WARNING, "%s", problem.message);
    return WP_OK;
}

/* Invariant 4. Since opening, another writer may have come, or an outage may have ended. */
static bool is_foreign(const wp_mirror *mirror, const wp_remote_folder *folder) {
    const wp_summary *there = &folder->facts->summary;
    if (!there->file_count) {
        return false;
    }
    if (folder->commit <= mirror->known_commit) {
        const wp_hash none = {0};
        return !wp_hash_equal(mirror->run, none) && !wp_hash_equal(there->run, none) &&
               !wp_hash_equal(mirror->run, there->run);
    }
    return !wp_uploader_owns(mirror->uploader, there->seal) &&
           !wp_remote_has_twin(folder, mirror->directory.text);
}

wp_status wp_mirror_fetch(wp_mirror *mirror, uint64_t after_commit, uint64_t before_commit,
                          const int64_t *step, const wp_io *io, bool *fetched, wp_error *error) {
    wp_remote *remote = &mirror->remote;
    wp_watch watch = wp_watch_from(io);
    wp_error problem = {0};
    *fetched = false;
    /* Anything later would be another writer's. */
    if (after_commit >= wp_max(mirror->known_commit, mirror->highest_submitted)) {
        return WP_OK;
    }
    if (atomic_exchange(&mirror->stale, false)) {
        mirror->fetched = (wp_name){0};
        WP_TRY(refresh(mirror, after_commit > 0, &watch, error));
    }
    for (size_t i = remote->count; i > 0 && remote->folders[i - 1].commit > after_commit; i--) {
        wp_remote_folder *folder = &remote->folders[i - 1];
        if (folder->commit >= before_commit || (step && folder->step != *step) ||
            strcmp(folder->name.text, mirror->fetched.text) == 0) {
            continue;
        }
        WP_TRY(wp_remote_describe(remote, folder, &watch, error));
        if (!folder->manifest || is_foreign(mirror, folder)) {
            continue;
        }
        wp_status status = download(mirror, folder, io, &problem);
        if (status == WP_OK) {
            mirror->fetched = folder->name;
            *fetched = true;
            return WP_OK;
        }
        if (status != WP_CORRUPT) {
            break;
        }
        wp_remote_say(remote, WP_DAMAGE, "%s", problem.message);
        /* A step means its latest commit: an earlier one belongs to another history. */
        if (step) {
            break;
        }
    }
    return problem.status == WP_OK ? WP_OK : wp_error_copy(error, &problem);
}

void wp_mirror_submit(wp_mirror *mirror, const char *folder_name) {
    uint64_t commit = 0;
    int64_t step = 0;
    (void)wp_name_parse(folder_name, &commit, &step);
    mirror->highest_submitted = wp_max(mirror->highest_submitted, commit);
    wp_name skipped = wp_uploader_submit(mirror->uploader, folder_name);
    mirror->stale = true;
    if (*skipped.text) {
        wp_remote_say(&mirror->remote, WP_WARNING,
                      "The mirror %s is behind, so it skips %s and goes on with %s.",
                      wp_remote_url(&mirror->remote), skipped.text, folder_name);
    }
}

bool wp_mirror_holds(wp_mirror *mirror, const char *folder_name) {
    return wp_uploader_holds(mirror->uploader, folder_name);
}

wp_status wp_mirror_wait(wp_mirror *mirror, const wp_io *io, wp_error *error) {
    return wp_uploader_wait(mirror->uploader, io, error);
}

void wp_mirror_close(wp_mirror *mirror) {
    if (mirror) {
        wp_uploader_close(mirror->uploader);
        wp_remote_free(&mirror->remote);
        wp_s3_close(mirror->remote.s3);
        free(mirror);
    }
}
