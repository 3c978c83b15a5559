/* The end of a save where each node has a folder of its own. Every keeper commits the same manifest
 * beside its node's files.
 *
 * Invariants:
 *  1. No keeper commits until every rank's files are durable. So one manifest anywhere makes the
 *     checkpoint, and the next start finishes it on the other nodes.
 *  2. Unfinished files are removed only once all ranks know that the save has failed.
 *  3. Nothing is deleted until every node has the new commit, and then only what no node keeps. */
#include "base/error.h"
#include "ranks/parts.h"
#include "run/save_job.h"
#include "store/commit.h"

#include <stdlib.h>

/* What only rank 0 knows of the checkpoint travels as a manifest with nothing in it. */
static wp_status write_heading(wp_save_job *job, wp_buffer *out, wp_error *error) {
    wp_catalog parent = {0};
    wp_draft draft = {0};
    wp_status status = wp_job_inherit(job, &parent, error);
    job->summary.about.poisons = job->folder->parent.poisons.items;
    job->summary.about.poison_count = job->folder->parent.poisons.count;
    job->summary.about.tensor_count = job->packing.leaves.count;
    wp_draft_add_file(&draft, &(wp_file_size){.name = wp_name_data_file(0, 1, 0).text}, false);
    wp_draft_add_part(&draft, "[]", NULL);
    status = status == WP_OK ? wp_draft_finish(&draft, &job->summary, "null", out, error) : status;
    wp_draft_free(&draft);
    wp_catalog_free(&parent);
    return status;
}

/* A rank's report. Rank 0's follows its heading and its tree, each of which ends in a NUL. */
static wp_status write_offer(wp_save_job *job, wp_buffer *out, wp_error *error) {
    wp_status status = WP_OK;
    wp_buffer report = {0};
    WP_TRY(wp_folder_sync(job->unfinished.text, error));
    WP_TRY(wp_folder_sync(job->config->directory, error));
    if (wp_config_leads(job->config)) {
        WP_TRY(write_heading(job, out, error));
        wp_buffer_add(out, "", 1);
        wp_buffer_add(out, job->tree_text.data, job->tree_text.size + 1);
    }
    WP_CHECK(wp_part_write(&job->packing, job->tree_text.data, &report, error));
    wp_buffer_add(out, report.data, report.size);
done:
    wp_buffer_free(&report);
    return status;
}

static wp_status join_offers(wp_save_job *job, const wp_texts *offers, wp_buffer *manifest,
                             wp_error *error) {
    wp_status status = WP_OK;
    wp_checkpoint *about = &job->summary.about;
    const char *heading = offers->items[0].data;
    const char *tree = heading + strlen(heading) + 1;
    const char **reports = NULL;
    wp_poisons parent = {0};
    WP_TRY(wp_summary_read(heading, strlen(heading), job->final.text, &job->packing.arena,
                           &job->summary, error));
    about->path = job->final.text;
    job->summary.file_count = 0;
    job->folder->identity = job->summary.run;
    WP_TRY(WP_ALLOCATE(&job->packing.arena, reports, offers->count, error));
    for (size_t rank = 0; rank < offers->count; rank++) {
        reports[rank] = rank ? offers->items[rank].data : tree + strlen(tree) + 1;
    }
    for (size_t i = 0; i < about->poison_count; i++) {
        WP_CHECK(wp_poisons_add(&parent, &about->poisons[i], error));
    }
    WP_CHECK(wp_abandoned_add(&job->result.saved.abandoned, about, error));
    status = wp_reports_join(reports, (int)offers->count, tree, &job->summary, &parent,
                             &job->result.saved.poisons, manifest, error);
done:
    wp_poisons_free(&parent);
    return status;
}

static wp_status publish(wp_save_job *job, const wp_texts *offers, wp_error *error) {
    wp_status status = WP_OK;
    wp_buffer manifest = {0};
    WP_CHECK(join_offers(job, offers, &manifest, error));
    WP_CHECK(wp_run_folder_confirm(job->folder, error));
    status = wp_commit_publish(job->unfinished.text, job->final.text, &manifest, error);
done:
    wp_buffer_free(&manifest);
    return status;
}

wp_status wp_job_commit_spread(wp_save_job *job, wp_status status, wp_error *error) {
    bool keeps = job->config->keeps_folder;
    bool published = false;
    wp_buffer offer = {0};
    wp_texts offers = {0};
    status = status == WP_OK ? write_offer(job, &offer, error) : status;
    WP_CHECK(wp_job_exchange(job, status, &offer, keeps ? &offers : NULL, error));
    status = keeps ? publish(job, &offers, error) : WP_OK;
    published = keeps && status == WP_OK;
    status = wp_job_exchange(job, status, &(wp_buffer){0}, NULL, error);
done:
    /* A number is not used again, since a node may have been left with a folder that has it. */
    job->folder->last_commit = wp_max(job->folder->last_commit, job->summary.about.commit);
    if (status != WP_OK && keeps && !job->exchange.is_cut_off &&
        wp_lock_is_in_place(job->folder->lock)) {
        (void)(published ? wp_commit_delete(job->final.text, NULL, &(wp_path){""}, NULL)
                         : wp_commit_discard(job->unfinished.text, NULL));
    }
    wp_texts_free(&offers);
    wp_buffer_free(&offer);
    return status;
}

void wp_job_prune_spread(wp_save_job *job, bool is_due, wp_status status, const wp_error *failure) {
    wp_catalog catalog = {0};
    wp_buffer wishes = {0};
    wp_texts all = {0};
    wp_error problem = *failure;
    status = is_due && status == WP_OK
                 ? wp_run_folder_wish(job->folder, &catalog, &wishes, &problem)
                 : status;
    status = wp_job_exchange(job, status, &wishes, is_due ? &all : NULL, &problem);
    if (is_due && !job->exchange.is_cut_off) {
        wp_run_folder_grant(job->folder, &catalog, &all, status, &problem);
    }
    wp_catalog_free(&catalog);
    wp_texts_free(&all);
    wp_buffer_free(&wishes);
}
