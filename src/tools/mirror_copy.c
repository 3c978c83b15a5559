/* Pushing and pulling a whole run. */
#include "base/error.h"
#include "checkpoint/catalog.h"
#include "checkpoint/copy.h"
#include "run/journal_copy.h"

#include <inttypes.h>

typedef struct copying {
    wp_mirror_options options;
    wp_io io;
    wp_path directory;
    wp_inventory local;
    wp_inventory remote;
    wp_lock *lock;
    wp_name only;    /* empty, or the one checkpoint that was asked for */
    size_t copied;   /* or found present */
    size_t vanished; /* deleted by retention at the source meanwhile */
    wp_error damage; /* why the first was left behind */
} copying;

static wp_status begin(copying *job, const char *url, const char *directory,
                       const wp_mirror_options *options, wp_error *error) {
    wp_path run;
    WP_TRY(
        wp_options_copy(&job->options, sizeof job->options, options, "wp_mirror_options", error));
    WP_TRY(wp_options_copy(&job->io, sizeof job->io, job->options.io, "wp_io", error));
    job->local = (wp_inventory){*WP_LOCAL(job->directory.text), job->options.on_message,
                                job->options.context, .progress.io = &job->io};
    job->remote = job->local;
    WP_TRY(wp_url_split(url, &run, &job->only, error));
    WP_TRY(wp_store_open(run.text, NULL, NULL, &job->remote.run, error));
    return wp_path_clean(&job->directory, directory, error);
}

static wp_status end(copying *job, wp_status status, wp_error *error) {
    wp_lock_release(job->lock);
    wp_inventory_free(&job->local);
    wp_inventory_free(&job->remote);
    wp_store_close(job->remote.run.store);
    return status == WP_OK && job->damage.status ? wp_error_copy(error, &job->damage) : status;
}

static wp_status copy_one(copying *job, wp_inventory *from, const wp_run_entry *entry,
                          wp_inventory *to, wp_error *error) {
    wp_error problem;
    wp_inventory_item *item = NULL;
    wp_mirrored result = {0};
    wp_status status = wp_inventory_get(from, entry->name.text, &item, &problem);
    status = status == WP_OK ? wp_copy_if_missing(item, to, &result, &problem) : status;
    if (status == WP_OK && result.was_present) {
        status = wp_copy_notes(item, 1, to, &problem);
    }
    if (status == WP_NOT_FOUND) {
        job->vanished++;
        wp_inventory_say(to, WP_WARNING, "%s was not copied. %s", entry->name.text,
                         problem.message);
        return WP_OK;
    }
    /* Those who ask for the newest must not get an older one in its place. */
    if (status != WP_OK && wp_error_is_archived(&problem) && !job->options.newest) {
        wp_inventory_say(to, WP_WARNING, "%s is archived, and was not copied.", entry->name.text);
        job->damage = job->damage.status ? job->damage : problem;
        return WP_OK;
    }
    if (status != WP_OK && status != WP_CORRUPT) {
        return wp_error_copy(error, &problem);
    }
    job->copied += status == WP_OK;
    if (status == WP_CORRUPT) {
        result.damage = problem.message;
        job->damage = job->damage.status ? job->damage : problem;
    }
    if (job->options.on_checkpoint) {
        job->options.on_checkpoint(job->options.context, &result);
    }
    return WP_OK;
}

/* A whole run goes oldest first, so that each checkpoint can reuse the files of the one before. */
static wp_status copy_chosen(copying *job, wp_inventory *from, wp_inventory *to, wp_error *error) {
    const wp_mirror_options *options = &job->options;
    const char *source = from->run.path;
    bool backwards = options->newest || options->has_step;
    for (size_t i = 0; i < from->count && !(backwards && job->copied); i++) {
        const wp_inventory_item *item = &from->items[backwards ? from->count - 1 - i : i];
        if (!wp_item_is_whole(item) ||
            (*job->only.text && strcmp(item->entry->name.text, job->only.text) != 0) ||
            (options->has_step && item->entry->step != options->step)) {
            continue;
        }
        WP_TRY(copy_one(job, from, item->entry, to, error));
        if (options->has_step) {
            break;
        }
    }
    if (job->copied || job->damage.status) {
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

static wp_status compare_runs(copying *job, wp_error *error) {
    wp_hash identity;
    WP_TRY(wp_store_check_apart(&job->remote.run, job->directory.text, error));
    WP_TRY(wp_inventory_refresh(&job->local, error));
    WP_TRY(wp_inventory_identity(&job->local, &identity, error));
    return wp_inventory_check_identity(&job->remote, identity, job->directory.text, error);
}

static wp_status find_source(copying *job, wp_error *error) {
    const wp_path given = job->directory;
    wp_path_facts facts;
    wp_place place = WP_PLACE_OTHER;
    uint64_t commit = 0;
    int64_t step = 0;
    WP_TRY(wp_path_inspect(given.text, &facts, error));
    if (facts.kind == WP_PATH_MISSING) {
        return wp_path_explain_missing(given.text, error);
    }
    WP_TRY(wp_place_identify(given.text, &place, error));
    if (place == WP_PLACE_RUN) {
        return WP_OK;
    }
    if (place == WP_PLACE_OTHER || !wp_name_parse(wp_path_name(given.text), &commit, &step)) {
        return WP_FAIL(error, WP_UNSUPPORTED, "%s is neither a run nor a checkpoint in a run.",
                       given.text);
    }
    job->only = wp_name_checkpoint(commit, step);
    wp_path_parent(&job->directory, given.text);
    return WP_OK;
}

static wp_status push(copying *job, const char *url, wp_error *error) {
    wp_inventory *remote = &job->remote;
    wp_error problem;
    /* What went below such a URL could be neither listed nor pulled. */
    if (*job->only.text) {
        return WP_FAIL(error, WP_INVALID,
                       "%s names one checkpoint, not a run. Use %s instead: a checkpoint keeps its "
                       "name there.",
                       url, remote->run.path);
    }
    WP_TRY(find_source(job, error));
    WP_TRY(wp_inventory_refresh(remote, error));
    WP_TRY(compare_runs(job, error));
    WP_TRY(copy_chosen(job, &job->local, remote, error));
    WP_TRY(wp_copy_notes(job->local.items, job->local.count, remote, error));
    const wp_inventory_item *newest = wp_inventory_newest(remote);
    wp_status status = newest ? wp_inventory_sweep(remote, newest->entry->commit, &problem) : WP_OK;
    /* A mirror that is ahead has the longer journal. */
    if (newest && job->local.entries.last_commit >= newest->entry->commit) {
        WP_TRY(wp_journal_upload(job->directory.text, &remote->run, &(uint64_t){WP_NOTHING_SENT},
                                 error));
    }
    if (status != WP_OK && status != WP_CANCELLED) {
        wp_inventory_say(remote, WP_WARNING, "%s", problem.message);
    }
    return status == WP_CANCELLED ? wp_error_copy(error, &problem) : WP_OK;
}

wp_status wp_mirror_push(const char *directory, const char *url, const wp_mirror_options *options,
                         wp_error *error) {
    copying job = {0};
    wp_status status = begin(&job, url, directory, options, error);
    return end(&job, status == WP_OK ? push(&job, url, error) : status, error);
}

static wp_status take_target(copying *job, wp_error *error) {
    const char *directory = job->directory.text;
    wp_place place = WP_PLACE_OTHER;
    WP_TRY(wp_place_identify(directory, &place, error));
    if (place == WP_PLACE_CHECKPOINT) {
        return WP_FAIL(error, WP_EXISTS, "%s is one checkpoint. Pull into a run's folder.",
                       directory);
    }
    WP_TRY(wp_destination_check(directory, true, error));
    WP_TRY(wp_folder_ensure(directory, error));
    WP_TRY(wp_lock_run(directory, &job->lock, error));
    if (wp_lock_is_real(job->lock)) {
        (void)wp_inventory_sweep(&job->local, WP_MAX_COMMIT, NULL);
    }
    return compare_runs(job, error);
}

static wp_status pull(copying *job, wp_error *error) {
    WP_TRY(wp_inventory_refresh(&job->remote, error));
    /* A mistyped URL should leave no empty run behind. */
    WP_TRY(wp_inventory_newest(&job->remote) ? take_target(job, error) : WP_OK);
    WP_TRY(copy_chosen(job, &job->remote, &job->local, error));
    const wp_inventory_item *newest = wp_inventory_newest(&job->local);
    return newest ? wp_journal_download(&job->remote.run, job->directory.text,
                                        newest->entry->commit, error)
                  : WP_OK;
}

wp_status wp_mirror_pull(const char *url, const char *directory, const wp_mirror_options *options,
                         wp_error *error) {
    copying job = {0};
    wp_status status = begin(&job, url, directory, options, error);
    return end(&job, status == WP_OK ? pull(&job, error) : status, error);
}
