/* Getting a save's data files into its folder: by a link where the content allows, else by
 * writing them. */
#include "base/error.h"
#include "checkpoint/chunks.h"
#include "checkpoint/writer.h"
#include "format/notes.h"
#include "policy/retention.h"
#include "run/save_job.h"
#include "store/commit.h"

#include <errno.h>

/* A write to a linked file shows in its time stamp at once. Rot does not, so every so many links
 * the file is read again. */
enum { LINKS_BETWEEN_CHECKS = 8 };

wp_status wp_job_claim(wp_save_job *job, wp_error *error) {
    wp_checkpoint *about = &job->summary.about;
    wp_path folder;
    if (job->unfinished.text[0]) {
        return WP_OK;
    }
    if (wp_config_leads(job->config)) {
        WP_TRY(wp_run_folder_confirm(job->folder, error));
        WP_TRY(wp_commit_claim(job->config->directory, job->folder->last_commit + 1, &about->commit,
                               &folder, error));
    } else {
        WP_TRY(wp_path_join(&folder, job->config->directory, wp_name_unfinished(about->commit).text,
                            error));
        if (job->config->keeps_folder) {
            WP_TRY(wp_run_folder_confirm(job->folder, error));
            WP_TRY(wp_folder_create(folder.text, error));
        }
    }
    job->unfinished = folder;
    about->path = job->final.text;
    return wp_path_join(&job->final, job->config->directory,
                        wp_name_checkpoint(about->commit, about->step).text, error);
}

static bool is_due(const wp_past_file *previous) {
    return previous->unchecked_links + 1 >= LINKS_BETWEEN_CHECKS;
}

/* Rot fails no save: the caller's thread heals it when it takes over the outcome. */
static wp_status check_previous(wp_save_job *job, const wp_packed_file *packed, const char *folder,
                                const char *name, wp_error *error) {
    wp_data_file named = *packed->data;
    named.name = name;
    wp_status status = wp_data_file_verify(folder, &named, &job->progress, error);
    packed->previous->rotted = status == WP_CORRUPT;
    packed->previous->unchecked_links = status == WP_OK ? 0 : packed->previous->unchecked_links;
    job->result.found_rot = job->result.found_rot || packed->previous->rotted;
    return status;
}

/* Whatever keeps a file from being linked, writing it is the answer. */
static wp_status link_file(wp_save_job *job, wp_packed_file *packed, bool may_read,
                           wp_error *error) {
    const char *past = job->folder->parent.files.folder;
    wp_path from;
    wp_path to;
    wp_error problem;
    WP_TRY(wp_job_claim(job, error));
    WP_TRY(wp_path_join(&from, past, packed->previous->name, error));
    WP_TRY(wp_path_join(&to, job->unfinished.text, packed->data->name, error));
    bool good = !packed->previous->rotted && wp_past_file_is_untouched(packed->previous, from.text);
    if (good && may_read && is_due(packed->previous)) {
        wp_status status = check_previous(job, packed, past, packed->previous->name, &problem);
        WP_TRY(status == WP_CANCELLED ? wp_error_copy(error, &problem) : WP_OK);
        if (status == WP_CORRUPT) {
            wp_inbox_post(job->config->inbox, WP_WARNING, "%s It is written afresh.",
                          problem.message);
        }
        good = status == WP_OK;
    }
    packed->done = packed->data->linked = good && wp_path_link(from.text, to.text, NULL) == WP_OK;
    return WP_OK;
}

wp_status wp_job_link(wp_save_job *job, size_t count, bool may_read, wp_error *error) {
    wp_packed_file **fresh = wp_arena_allocate(&job->packing.arena, count, sizeof *fresh);
    size_t fresh_count = 0;
    WP_TRY(fresh ? WP_OK : WP_OUT_OF_MEMORY(error));
    for (size_t i = 0; i < count; i++) {
        if (job->chosen[i]->previous && !job->chosen[i]->compared) {
            fresh[fresh_count++] = job->chosen[i];
        }
    }
    WP_TRY(
        wp_writer_compare(fresh, fresh_count, &job->folder->parent.files, &job->progress, error));
    for (size_t i = 0; i < count; i++) {
        wp_packed_file *packed = job->chosen[i];
        WP_TRY(packed->previous && !packed->differs ? link_file(job, packed, may_read, error)
                                                    : WP_OK);
        packed->previous = packed->done ? packed->previous : NULL;
    }
    return WP_OK;
}

static size_t choose(wp_save_job *job, bool staged, bool with_previous) {
    size_t count = 0;
    for (size_t i = 0; i < job->packing.file_count; i++) {
        wp_packed_file *packed = &job->packing.packed_files[i];
        if (!packed->done && (packed->staged != NULL) == staged &&
            (with_previous || !packed->previous)) {
            job->chosen[count++] = packed;
        }
    }
    return count;
}

uint64_t wp_job_bytes_to_write(const wp_save_job *job, bool unless_steady) {
    enum { MANIFEST_BYTES_PER_PIECE = 256 };
    uint64_t size = WP_BLOCK_BYTES + MANIFEST_BYTES_PER_PIECE * job->packing.piece_count;
    for (size_t i = 0; i < job->packing.file_count; i++) {
        const wp_packed_file *packed = &job->packing.packed_files[i];
        bool may_link = packed->previous && (packed->steady || !unless_steady);
        size +=
            packed->done || may_link ? 0 : wp_round_up(packed->data->size_bytes, WP_BLOCK_BYTES);
    }
    return size;
}

/* A quota, or a lack of inodes, shows only when a write is refused. */
static wp_status write_again(wp_save_job *job, size_t count, wp_error *error) {
    wp_path path;
    size_t left = 0;
    for (size_t i = 0; i < count; i++) {
        if (!job->chosen[i]->done) {
            WP_TRY(wp_path_join(&path, job->unfinished.text, job->chosen[i]->data->name, error));
            WP_TRY(wp_path_remove(path.text, error));
            job->chosen[left++] = job->chosen[i];
        }
    }
    wp_run_folder_make_room(job->folder, job->summary.about.step, 1);
    return wp_writer_write(job->chosen, left, job->unfinished.text, &job->progress, error);
}

static wp_status write_chosen(wp_save_job *job, size_t count, wp_error *error) {
    if (count == 0) {
        return WP_OK;
    }
    WP_TRY(wp_job_claim(job, error));
    WP_TRY(wp_run_folder_ensure_room(job->folder, job->summary.about.step,
                                     wp_job_bytes_to_write(job, false), error));
    wp_status status =
        wp_writer_write(job->chosen, count, job->unfinished.text, &job->progress, error);
    bool full =
        status == WP_STORAGE && (error->system_error == ENOSPC || error->system_error == EDQUOT);
    return full && job->config->keeps_folder && wp_keep_has_rule(&job->config->keep)
               ? write_again(job, count, error)
               : status;
}

wp_status wp_job_store(wp_save_job *job, bool staged, wp_error *error) {
    if (staged) {
        /* These need not wait for a comparison, and so not for the end of the copy. */
        WP_TRY(wp_job_claim(job, error));
        WP_TRY(write_chosen(job, choose(job, staged, false), error));
    }
    WP_TRY(wp_job_link(job, choose(job, staged, true), true, error));
    WP_TRY(write_chosen(job, choose(job, staged, true), error));
    /* Links made while training waited were not checked then. */
    for (size_t i = 0; staged && i < job->packing.file_count; i++) {
        const wp_packed_file *packed = &job->packing.packed_files[i];
        if (packed->data->linked && is_due(packed->previous)) {
            wp_status status =
                check_previous(job, packed, job->unfinished.text, packed->data->name, error);
            WP_TRY(status == WP_CANCELLED ? status : WP_OK);
        }
    }
    return WP_OK;
}

wp_status wp_job_inherit(wp_save_job *job, wp_catalog *parent, wp_error *error) {
    wp_checkpoint *about = &job->summary.about;
    about->abandons = job->folder->parent.abandoned.items;
    about->abandon_count = job->folder->parent.abandoned.count;
    if (!wp_job_replaces_parent(job)) {
        return WP_OK;
    }
    WP_TRY(wp_catalog_add_checkpoint(parent, job->folder->parent.files.folder, error));
    if (parent->count) {
        wp_checkpoint *old = parent->items[0];
        WP_TRY(wp_metrics_merge(&old->metrics, &old->metric_count, about->metrics,
                                about->metric_count, &parent->arena, error));
        about->metrics = old->metrics;
        about->metric_count = old->metric_count;
        about->pinned = old->pinned;
    }
    return WP_OK;
}
