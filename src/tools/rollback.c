/* wp_roll_back: a new commit that is put together from two that exist. */
#include "base/error.h"
#include "checkpoint/catalog.h"
#include "checkpoint/chunks.h"
#include "checkpoint/repack.h"
#include "checkpoint/trim.h"
#include "format/splice.h"
#include "format/tree_json.h"
#include "names/rules.h"
#include "policy/line.h"
#include "run/journal.h"
#include "store/commit.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

enum { TARGET, NEWEST, SIDES };

typedef struct side {
    const wp_summary *listed; /* NULL if nothing comes from it */
    wp_manifest manifest;
    json_t *document;
    json_t *tensors; /* the names of those that it gives, as keys */
} side;

typedef struct rolling {
    wp_rollback options;
    wp_io io;
    wp_path directory;
    wp_lock *lock;
    wp_catalog catalog;
    side sides[SIDES];
    bool *matched;  /* for each pattern of `keep` */
    json_t *trees;  /* one for each rank */
    wp_path folder; /* unfinished */
    wp_draft draft;
    wp_abandoned abandoned;
} rolling;

/* A step means its latest commit on the live line, or else its latest. */
static wp_status choose_target(rolling *job, wp_error *error) {
    const wp_rollback *options = &job->options;
    const wp_catalog *catalog = &job->catalog;
    const wp_checkpoint *chosen = NULL;
    for (size_t i = 0; i < catalog->count; i++) {
        const wp_checkpoint *one = catalog->items[i];
        bool fits = options->before ? one->step < options->step && !one->abandoned && !one->damage
                                    : one->step == options->step;
        chosen = fits && (!chosen || chosen->abandoned || !one->abandoned) ? one : chosen;
    }
    job->sides[TARGET].listed = (const wp_summary *)chosen;
    if (chosen) {
        return chosen->trimmed_to ? wp_explain_trimmed(chosen, error) : WP_OK;
    }
    if (!options->before) {
        WP_TRY(wp_run_find(job->directory.text, &options->step, &(wp_path){""}, error));
    }
    return WP_FAIL(error, WP_NOT_FOUND, "%s holds no checkpoint from before step %" PRId64 ".",
                   job->directory.text, options->step);
}

static wp_status open_side(side *one, wp_error *error) {
    wp_status status = WP_OK;
    wp_buffer text = {0};
    wp_path path;
    WP_CHECK(wp_manifest_load(WP_LOCAL(one->listed->about.path), &path, &text, error));
    WP_CHECK(wp_manifest_read(text.data, text.size, path.text, 0, &one->manifest, error));
    WP_CHECK(wp_json_parse(text.data, text.size, path.text, &one->document, error));
    WP_CHECK((one->tensors = json_object()) ? WP_OK : WP_OUT_OF_MEMORY(error));
    if (one->manifest.summary.chunk_bytes != WP_CHUNK_BYTES) {
        status = WP_FAIL(error, WP_UNSUPPORTED, "Another program wrote %s.", path.text);
    }
done:
    wp_buffer_free(&text);
    return status;
}

/* ---- The trees ------------------------------------------------------------------------------- */

static wp_status is_kept(void *context, const char *entry, bool *kept, wp_error *error) {
    rolling *job = context;
    for (size_t i = 0; i < job->options.keep_count; i++) {
        bool takes = false;
        WP_TRY(wp_pattern_takes(job->options.keep[i], entry, &takes, error));
        job->matched[i] |= takes;
        *kept |= takes;
    }
    return WP_OK;
}

static wp_status tree_of_rank(const side *one, int rank, json_t **out, wp_error *error) {
    const json_t *part = json_array_get(json_object_get(one->document, "parts"), (size_t)rank);
    *out = json_deep_copy(json_object_get(one->document, "tree"));
    WP_TRY(*out ? WP_OK : WP_OUT_OF_MEMORY(error));
    return wp_tree_apply_patch(out, json_object_get(part, "own"), one->listed->about.path, error);
}

static wp_status add_tree(rolling *job, int rank, wp_error *error) {
    wp_status status = WP_OK;
    json_t *const tensors[] = {job->sides[TARGET].tensors, job->sides[NEWEST].tensors};
    json_t *tree = NULL;
    json_t *newest = NULL;
    WP_CHECK(tree_of_rank(&job->sides[TARGET], rank, &tree, error));
    if (job->options.keep_count) {
        WP_CHECK(tree_of_rank(&job->sides[NEWEST], rank, &newest, error));
        WP_CHECK(wp_tree_splice(tree, newest, is_kept, job, tensors, error));
    }
    status = json_array_append(job->trees, tree) == 0 ? WP_OK : WP_OUT_OF_MEMORY(error);
done:
    json_decref(tree);
    json_decref(newest);
    return status;
}

static wp_status make_trees(rolling *job, wp_error *error) {
    const wp_checkpoint *target = &job->sides[TARGET].listed->about;
    job->trees = json_array();
    job->matched = calloc(job->options.keep_count + 1, sizeof *job->matched);
    WP_TRY(job->trees && job->matched ? WP_OK : WP_OUT_OF_MEMORY(error));
    if (job->options.keep_count &&
        job->sides[NEWEST].listed->about.world_size != target->world_size) {
        return WP_FAIL(error, WP_UNSUPPORTED,
                       "%s was saved by another number of ranks than the newest checkpoint. Roll "
                       "back in the job, with run.restore(step, keep=...).",
                       target->path);
    }
    for (int rank = 0; rank < target->world_size; rank++) {
        WP_TRY(add_tree(job, rank, error));
    }
    for (size_t i = 0; i < job->options.keep_count; i++) {
        WP_TRY(job->matched[i] ? WP_OK
                               : WP_FAIL(error, WP_INVALID,
                                         "%s cannot be kept: %s has no such top-level entry.",
                                         job->options.keep[i], job->directory.text));
    }
    return WP_OK;
}

/* ---- The files ------------------------------------------------------------------------------- */

static wp_status write_file(rolling *job, const char *source, const char *path, wp_data_file *file,
                            wp_error *error) {
    wp_repacking repacking;
    file->supplied = false;
    WP_TRY(wp_repack_lay_out(file, &job->catalog.arena, &repacking, error));
    return wp_repack_write(file, &repacking, source, path,
                           &(wp_progress){.io = &job->io, .total_bytes = file->size_bytes}, error);
}

/* Cuts `file` down to the pieces that its side gives, and returns whether that is all of them. */
static bool select_pieces(const rolling *job, const side *one, wp_data_file *file) {
    size_t all = file->piece_count;
    file->piece_count = 0;
    for (size_t i = 0; i < all; i++) {
        if (!job->options.keep_count || json_object_get(one->tensors, file->pieces[i].name)) {
            file->pieces[file->piece_count++] = file->pieces[i];
        }
    }
    return file->piece_count == all;
}

static wp_status add_file(rolling *job, const side *one, wp_data_file *file, bool is_whole,
                          size_t index, wp_error *error) {
    wp_name name = wp_name_data_file(file->rank, one->listed->about.world_size, index);
    wp_path source;
    wp_path path;
    wp_file_size listed;
    WP_TRY(wp_path_join(&source, one->listed->about.path, file->name, error));
    WP_TRY(wp_path_join(&path, job->folder.text, name.text, error));
    file->name = wp_arena_text(&job->catalog.arena, name.text);
    WP_TRY(file->name ? WP_OK : WP_OUT_OF_MEMORY(error));
    file->linked = is_whole && file->size_bytes >= WP_LINK_FROM_BYTES &&
                   wp_path_link(source.text, path.text, NULL) == WP_OK;
    WP_TRY(file->linked ? WP_OK : write_file(job, source.text, path.text, file, error));
    WP_TRY(wp_data_file_describe(file, &listed, error));
    wp_draft_add_file(&job->draft, &listed, file->linked);
    return WP_OK;
}

static wp_status add_part(rolling *job, int rank, wp_error *error) {
    wp_status status = WP_OK;
    wp_buffer list = {0};
    wp_buffer patch = {0};
    size_t count = 0;
    wp_data_file *files =
        calloc(job->sides[TARGET].manifest.file_count + job->sides[NEWEST].manifest.file_count + 1,
               sizeof *files);
    WP_CHECK(files ? WP_OK : WP_OUT_OF_MEMORY(error));
    for (const side *one = job->sides; one < job->sides + SIDES; one++) {
        for (size_t i = 0; i < one->manifest.file_count; i++) {
            files[count] = one->manifest.files[i];
            bool is_whole = files[count].rank == rank && select_pieces(job, one, &files[count]);
            if (files[count].rank == rank && (is_whole || files[count].piece_count)) {
                WP_CHECK(add_file(job, one, &files[count], is_whole, count, error));
                count++;
            }
        }
    }
    wp_files_write(files, count, &list);
    wp_tree_write_patch(json_array_get(job->trees, 0), json_array_get(job->trees, (size_t)rank),
                        &patch);
    WP_CHECK(wp_buffer_check(&list, error));
    WP_CHECK(wp_buffer_check(&patch, error));
    wp_draft_add_part(&job->draft, list.data, patch.data);
done:
    wp_buffer_free(&list);
    wp_buffer_free(&patch);
    free(files);
    return status;
}

/* ---- The commit ------------------------------------------------------------------------------ */

/* The job's own options go on from the newest checkpoint, and all else from the target. */
static wp_status describe(rolling *job, wp_summary *out, wp_error *error) {
    const wp_summary *target = job->sides[TARGET].listed;
    const wp_summary *newest = wp_catalog_summary(&job->catalog, job->catalog.count - 1);
    newest = newest->file_count ? newest : target;
    WP_TRY(wp_abandoned_add(&job->abandoned, &target->about, error));
    *out = (wp_summary){target->about, target->run, newest->keep, newest->rolled_back,
                        .resume_step = newest->resume_step};
    out->about.parent_commit = target->about.commit;
    out->about.abandons = job->abandoned.items;
    out->about.abandon_count = job->abandoned.count;
    out->about.tensor_count = wp_tree_count_tensors(json_array_get(job->trees, 0));
    out->copy_of = job->options.keep_count ? 0
                   : target->copy_of       ? target->copy_of
                                           : target->about.commit;
    return WP_OK;
}

static wp_status verify(const rolling *job, const wp_buffer *text, wp_error *error) {
    const char *label = job->sides[TARGET].listed->about.path;
    wp_manifest manifest;
    wp_status status = wp_manifest_read(text->data, text->size, label, 0, &manifest, error);
    status = status == WP_OK
                 ? wp_chunks_verify(job->folder.text, label, &manifest, NULL, 0, 1, &job->io, error)
                 : status;
    wp_manifest_free(&manifest);
    return status;
}

static wp_status commit(rolling *job, wp_name *name, wp_error *error) {
    wp_status status = WP_OK;
    wp_summary summary;
    wp_buffer manifest = {0};
    wp_path final;
    wp_buffer tree = {0};
    wp_json_write_value(&tree, json_array_get(job->trees, 0));
    WP_CHECK(wp_buffer_check(&tree, error));
    WP_CHECK(describe(job, &summary, error));
    WP_CHECK(wp_commit_claim(job->directory.text,
                             job->catalog.items[job->catalog.count - 1]->commit + 1,
                             &summary.about.commit, &job->folder, error));
    for (int rank = 0; rank < summary.about.world_size; rank++) {
        WP_CHECK(add_part(job, rank, error));
    }
    WP_CHECK(wp_draft_finish(&job->draft, &summary, tree.data, &manifest, error));
    WP_CHECK(verify(job, &manifest, error));
    *name = wp_name_checkpoint(summary.about.commit, summary.about.step);
    WP_CHECK(wp_path_join(&final, job->directory.text, name->text, error));
    status = wp_commit_publish(job->folder.text, final.text, &manifest, error);
done:
    if (status != WP_OK && *job->folder.text) {
        (void)wp_commit_discard(job->folder.text, NULL);
    }
    wp_buffer_free(&manifest);
    wp_buffer_free(&tree);
    return status;
}

static wp_status roll_back(rolling *job, wp_answer *out, wp_error *error) {
    const char *directory = job->directory.text;
    wp_catalog *catalog = &job->catalog;
    WP_TRY(wp_place_require_run(directory, error));
    WP_TRY(wp_lock_run(directory, &job->lock, error));
    WP_TRY(wp_catalog_add_run(catalog, directory, error));
    WP_TRY(wp_catalog_check_one_run(catalog, directory, error));
    WP_TRY(wp_line_mark(catalog->items, catalog->count, 0, error));
    WP_TRY(choose_target(job, error));
    const wp_summary *target = job->sides[TARGET].listed;
    const wp_summary *newest = wp_catalog_summary(catalog, catalog->count - 1);
    wp_name name = wp_name_checkpoint(target->about.commit, target->about.step);
    if (target != newest) {
        job->sides[NEWEST].listed = job->options.keep_count ? newest : NULL;
        for (side *one = job->sides; one < job->sides + SIDES; one++) {
            WP_TRY(one->listed ? open_side(one, error) : WP_OK);
        }
        WP_TRY(make_trees(job, error));
        WP_TRY(commit(job, &name, error));
        wp_journal_note_rollback(directory, target, wp_rollback_words(&job->options).text);
    }
    out->step = target->about.step;
    (void)snprintf(out->name, sizeof out->name, "%s", name.text);
    return WP_OK;
}

wp_status wp_roll_back(const char *directory, const wp_rollback *rollback, const wp_io *io,
                       wp_answer *out, wp_error *error) {
    rolling job = {0};
    WP_TRY(wp_options_copy(&job.options, sizeof job.options, rollback, "wp_rollback", error));
    WP_TRY(wp_options_copy(&job.io, sizeof job.io, io, "wp_io", error));
    WP_TRY(job.options.has_step ? WP_OK
                                : WP_FAIL(error, WP_INVALID, "A rollback needs a step to go to."));
    WP_TRY(wp_path_clean(&job.directory, directory, error));
    wp_status status = roll_back(&job, out, error);
    for (side *one = job.sides; one < job.sides + SIDES; one++) {
        wp_manifest_free(&one->manifest);
        json_decref(one->document);
        json_decref(one->tensors);
    }
    json_decref(job.trees);
    free(job.matched);
    wp_draft_free(&job.draft);
    wp_abandoned_free(&job.abandoned);
    wp_catalog_free(&job.catalog);
    wp_lock_release(job.lock);
    return status;
}
