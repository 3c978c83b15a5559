/* Pushing and pulling a whole run. */
#include "base/error.h"
#include "checkpoint/destination.h"
#include "checkpoint/mirror_move.h"
#include "checkpoint/tidy.h"
#include "os/lock.h"
#include "store/commit.h"

#include <inttypes.h>
#include <stdlib.h>

typedef struct copying {
    wp_mirror_options options;
    wp_io io;
    wp_watch watch;
    wp_remote remote;
    wp_path directory;
    wp_name only;       /* empty, or the one checkpoint that was asked for */
    wp_catalog local;   /* as it was at the start */
    wp_parcel verified; /* in a pull, the last local checkpoint that was read in full */
    size_t copied;      /* or found present */
    size_t damaged;
    size_t vanished; /* deleted by retention at the source meanwhile */
    wp_error damage; /* the first */
} copying;

typedef wp_status (*copy_fn)(copying *job, const char *name, wp_moved *moved, wp_error *error);

static wp_status begin(copying *job, const wp_mirror_options *options, wp_error *error) {
    WP_TRY(
        wp_options_copy(&job->options, sizeof job->options, options, "wp_mirror_options", error));
    WP_TRY(wp_options_copy(&job->io, sizeof job->io, job->options.io, "wp_io", error));
    job->watch = wp_watch_from(&job->io);
    job->remote.say = job->options.on_message;
    job->remote.context = job->options.context;
    return WP_OK;
}

static void end(copying *job) {
    wp_parcel_free(&job->verified);
    wp_catalog_free(&job->local);
    wp_remote_free(&job->remote);
    wp_s3_close(job->remote.s3);
}

static wp_status copy_one(copying *job, const wp_run_entry *entry, copy_fn copy, wp_error *error) {
    wp_error problem;
    wp_moved moved = {0};
    wp_status status = copy(job, entry->name.text, &moved, &problem);
    if (status == WP_NOT_FOUND) {
        job->vanished++;
        wp_remote_say(&job->remote, WP_WARNING, "%s was not copied. %s", entry->name.text,
                      problem.message);
        return WP_OK;
    }
    if (status != WP_OK && status != WP_CORRUPT) {
        return wp_error_copy(error, &problem);
    }
    job->copied += status == WP_OK;
    if (status == WP_CORRUPT && job->damaged++ == 0) {
        job->damage = problem;
    }
    const wp_mirrored result = {entry->name.text,  entry->step,
                                moved.size_bytes,  moved.moved_bytes,
                                moved.was_present, status == WP_CORRUPT ? problem.message : NULL};
    if (job->options.on_checkpoint) {
        job->options.on_checkpoint(job->options.context, &result);
    }
    return WP_OK;
}

/* A whole run goes oldest first, so that each checkpoint can reuse the files of the one before. */
static wp_status copy_chosen(copying *job, const wp_run_entry *entries, size_t count,
                             const char *source, copy_fn copy, wp_error *error) {
    const wp_mirror_options *options = &job->options;
    bool backwards = options->newest || options->has_step;
    for (size_t i = 0; i < count && !(backwards && job->copied); i++) {
        const wp_run_entry *entry = &entries[backwards ? count - 1 - i : i];
        if ((*job->only.text && strcmp(entry->name.text, job->only.text) != 0) ||
            (options->has_step && entry->step != options->step)) {
            continue;
        }
        WP_TRY(copy_one(job, entry, copy, error));
        if (options->has_step) {
            break;
        }
    }
    if (job->copied || job->damaged) {
        return WP_OK;
    }
    if (job->vanished) {
        return WP_FAIL(error, WP_NOT_FOUND, "Nothing was copied from %s. Try again.", source);
    }
    if (options->has_step) {
        return WP_FAIL(error, WP_NOT_FOUND, "%s holds no checkpoint of step %" PRId64 ".", source,
                       options->step);
    }
    return WP_FAIL(error, WP_NOT_FOUND, "%s holds no checkpoint%s%s.", source,
                   *job->only.text ? " " : "", job->only.text);
}

static wp_status verdict(const copying *job, wp_error *error) {
    return job->damaged ? wp_error_copy(error, &job->damage) : WP_OK;
}

static wp_status push_one(copying *job, const char *name, wp_moved *moved, wp_error *error) {
    wp_parcel parcel = {0};
    wp_commit_state state = WP_STATE_COMMITTED;
    wp_status status = wp_parcel_load(&parcel, job->directory.text, name, error);
    if (status == WP_OK) {
        status = wp_mirror_upload(&job->remote, &parcel, &job->io, moved, error);
    }
    /* It may be the bucket or an upload that is gone, which is no reason to go on. */
    if (status == WP_NOT_FOUND &&
        (wp_commit_state_find(parcel.folder.text, &state, NULL) != WP_OK ||
         state == WP_STATE_COMMITTED)) {
        status = error->status = WP_STORAGE;
    }
    wp_parcel_free(&parcel);
    return status;
}

static wp_status find_source(copying *job, const char *path, wp_error *error) {
    wp_path_facts facts;
    wp_place place = WP_PLACE_OTHER;
    uint64_t commit = 0;
    int64_t step = 0;
    WP_TRY(wp_path_clean(&job->directory, path, error));
    WP_TRY(wp_path_inspect(job->directory.text, &facts, error));
    if (facts.kind == WP_PATH_MISSING) {
        return wp_path_explain_missing(job->directory.text, error);
    }
    WP_TRY(wp_place_identify(job->directory.text, &place, error));
    if (place == WP_PLACE_RUN) {
        return WP_OK;
    }
    if (place == WP_PLACE_OTHER ||
        !wp_name_parse(wp_path_name(job->directory.text), &commit, &step)) {
        return WP_FAIL(error, WP_UNSUPPORTED, "%s is neither a run nor a checkpoint in a run.",
                       job->directory.text);
    }
    job->only = wp_name_checkpoint(commit, step);
    wp_path checkpoint = job->directory;
    wp_path_parent(&job->directory, checkpoint.text);
    return WP_OK;
}

static wp_status compare_runs(copying *job, wp_error *error) {
    WP_TRY(wp_catalog_add_run(&job->local, job->directory.text, error));
    return wp_remote_check_run(&job->remote, wp_catalog_run(&job->local), job->directory.text,
                               &job->watch, error);
}

static wp_status tidy_after_push(copying *job, wp_error *error) {
    wp_error problem;
    WP_TRY(wp_tidy_notes(&job->remote, job->directory.text, &job->watch, error));
    const wp_remote_folder *newest = wp_remote_newest(&job->remote);
    wp_status status =
        newest ? wp_tidy_sweep(&job->remote, newest->commit, &job->watch, &problem) : WP_OK;
    if (status != WP_OK && status != WP_CANCELLED) {
        wp_remote_say(&job->remote, WP_WARNING, "%s", problem.message);
    }
    return status == WP_CANCELLED ? wp_error_copy(error, &problem) : WP_OK;
}

/* What went below such a URL could be neither listed nor pulled. */
static wp_status check_names_run(const char *url, wp_error *error) {
    wp_path run;
    wp_name only;
    WP_TRY(wp_remote_split(url, &run, &only, error));
    return *only.text ? WP_FAIL(error, WP_INVALID,
                                "%s names one checkpoint, not a run. Use %s instead: a checkpoint "
                                "keeps its name there.",
                                url, run.text)
                      : WP_OK;
}

wp_status wp_mirror_push(const char *directory, const char *url, const wp_mirror_options *options,
                         wp_error *error) {
    wp_status status = WP_OK;
    copying job = {0};
    wp_run_entries entries = {0};
    size_t named = 0;
    WP_CHECK(begin(&job, options, error));
    WP_CHECK(check_names_run(url, error));
    WP_CHECK(wp_s3_open(url, &job.remote.s3, error));
    WP_CHECK(find_source(&job, directory, error));
    WP_CHECK(wp_remote_refresh(&job.remote, &job.watch, error));
    WP_CHECK(compare_runs(&job, error));
    WP_CHECK(wp_run_entries_list(job.directory.text, &entries, error));
    for (size_t i = 0; i < entries.count; i++) {
        entries.items[named] = entries.items[i];
        named += entries.items[i].kind == WP_ENTRY_NAMED;
    }
    WP_CHECK(copy_chosen(&job, entries.items, named, job.directory.text, push_one, error));
    WP_CHECK(tidy_after_push(&job, error));
    status = verdict(&job, error);
done:
    wp_run_entries_free(&entries);
    end(&job);
    return status;
}

static wp_status check_no_rival(const copying *job, const wp_remote_folder *folder,
                                wp_error *error) {
    const wp_summary *there = &folder->facts->summary;
    for (size_t i = 0; there->file_count && i < job->local.count; i++) {
        const wp_summary *here = wp_catalog_summary(&job->local, i);
        if (here->about.commit == folder->commit && here->file_count &&
            !wp_hash_equal(here->seal, there->seal)) {
            return WP_FAIL(error, WP_EXISTS,
                           "%s/%s was not downloaded: %s is a different checkpoint with the same "
                           "number, so the run was continued in two places. Pull into another "
                           "folder.",
                           wp_remote_url(&job->remote), folder->name.text, here->about.path);
        }
    }
    return WP_OK;
}

static wp_status adopt_notes(const wp_remote_facts *facts, const char *folder, wp_error *error) {
    wp_notes notes = facts->notes;
    notes.damage = NULL;
    return notes.sets_pin || notes.metric_count ? wp_notes_update(folder, &notes, error) : WP_OK;
}

static wp_status pull_one(copying *job, const char *name, wp_moved *moved, wp_error *error) {
    wp_remote_folder *folder = wp_remote_find(&job->remote, name);
    const char *directory = job->directory.text;
    WP_TRY(wp_remote_describe(&job->remote, folder, &job->watch, error));
    if (!folder->manifest) {
        return WP_FAIL(error, WP_NOT_FOUND, "It was deleted meanwhile.");
    }
    WP_TRY(check_no_rival(job, folder, error));
    wp_parcel parcel = {0};
    wp_status status = wp_parcel_load(&parcel, directory, name, error);
    if (status == WP_OK) {
        status = wp_parcel_verify(&parcel, &job->io, error);
    }
    if (status == WP_OK) {
        *moved = (wp_moved){parcel.manifest.summary.about.size_bytes, .was_present = true};
        WP_CHECK(adopt_notes(folder->facts, parcel.folder.text, error));
    } else if (status == WP_NOT_FOUND || status == WP_CORRUPT) {
        wp_parcel_free(&parcel);
        WP_CHECK(wp_mirror_download(&job->remote, folder, directory, &job->verified, &job->io,
                                    moved, error));
        WP_CHECK(wp_parcel_load(&parcel, directory, name, error));
    }
done:
    if (status == WP_OK) {
        wp_parcel_free(&job->verified);
        job->verified = parcel;
    } else {
        wp_parcel_free(&parcel);
    }
    return status;
}

static wp_status take_target(copying *job, wp_lock **lock, wp_error *error) {
    const char *directory = job->directory.text;
    wp_place place = WP_PLACE_OTHER;
    size_t swept = 0;
    WP_TRY(wp_place_identify(directory, &place, error));
    if (place == WP_PLACE_CHECKPOINT) {
        return WP_FAIL(error, WP_EXISTS, "%s is one checkpoint. Pull into a run's folder.",
                       directory);
    }
    WP_TRY(wp_destination_check_folder(directory, error));
    WP_TRY(wp_folder_ensure(directory, error));
    WP_TRY(wp_lock_run(directory, lock, error));
    if (wp_lock_is_real(*lock)) {
        (void)wp_commit_sweep(directory, &swept, NULL);
    }
    return WP_OK;
}

wp_status wp_mirror_pull(const char *url, const char *directory, const wp_mirror_options *options,
                         wp_error *error) {
    wp_status status = WP_OK;
    copying job = {0};
    wp_path run;
    wp_lock *lock = NULL;
    wp_run_entry *entries = NULL;
    size_t count = 0;
    WP_CHECK(begin(&job, options, error));
    WP_CHECK(wp_remote_split(url, &run, &job.only, error));
    WP_CHECK(wp_path_clean(&job.directory, directory, error));
    WP_CHECK(wp_s3_open(run.text, &job.remote.s3, error));
    WP_CHECK(wp_remote_refresh(&job.remote, &job.watch, error));
    entries = calloc(job.remote.count + 1, sizeof *entries);
    if (!entries) {
        WP_CHECK(WP_OUT_OF_MEMORY(error));
    }
    for (size_t i = 0; i < job.remote.count; i++) {
        const wp_remote_folder *folder = &job.remote.folders[i];
        entries[count] = (wp_run_entry){folder->name, WP_ENTRY_NAMED, folder->commit, folder->step};
        count += folder->manifest != NULL;
    }
    /* A mistyped URL should leave no empty run behind. */
    if (count) {
        WP_CHECK(take_target(&job, &lock, error));
        WP_CHECK(compare_runs(&job, error));
    }
    WP_CHECK(copy_chosen(&job, entries, count, run.text, pull_one, error));
    status = verdict(&job, error);
done:
    free(entries);
    wp_lock_release(lock);
    end(&job);
    return status;
}
