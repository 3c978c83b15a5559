/* Choosing the checkpoint to restore, and falling back past damage. Rank 0 chooses for all. */
#include "base/error.h"
#include "checkpoint/trim.h"
#include "run/supply.h"
#include "source/reader.h"
#include "source/step.h"
#include "store/node.h"

#include <inttypes.h>

/* The stores to resume from. Of two copies of a commit, the earlier store's is tried first. */
enum { FOLDER, MIRROR, STORE_COUNT };

typedef struct candidate {
    uint64_t commit; /* 0 for none */
    int store;
    int64_t step;
} candidate;

typedef struct search {
    wp_run *run;
    wp_call call;
    const int64_t *step;
    const int64_t *before; /* only checkpoints of an earlier step will do */
    bool live;
    wp_abandoned abandoned; /* by the line of those that were passed over */
    bool passed_abandoned;
    bool takes_abandoned; /* the live line has nothing left */
    wp_inventory folder;
    wp_downloads downloads;
    candidate last;          /* on rank 0; only those after it remain */
    wp_buffer damage;        /* a line for each that was passed over */
    uint64_t trimmed_commit; /* of the first that was passed over as trimmed, or 0 */
    wp_error trimmed;
    bool overwrote;
    bool has_lost_part;  /* the one that was tried last */
    bool met_lost_part;  /* any */
    bool after_rollback; /* only what was saved after the rollback in the options will do */
} search;

static bool comes_after(candidate a, candidate b) {
    if (a.commit != b.commit) {
        return a.commit < b.commit;
    }
    return a.store != b.store ? a.store > b.store : a.step < b.step;
}

/* Gives NULL for a store that can have no commit later than `commit`. */
static wp_status list_store(search *job, int store, uint64_t commit, wp_inventory **out,
                            wp_error *error) {
    wp_mirror *mirror = job->run->config.mirror;
    if (store == FOLDER) {
        *out = &job->folder;
        return wp_inventory_refresh(*out, error);
    }
    return mirror ? wp_mirror_list(mirror, commit, &job->downloads.io, out, error) : WP_OK;
}

/* Moves `last` on to the next whole checkpoint in any store. `out` is NULL if there is none. */
static wp_status find_next(search *job, wp_inventory_item **out, wp_error *error) {
    candidate next = {0};
    bool passed_any = job->damage.size || job->trimmed_commit;
    *out = NULL;
    for (int store = 0; store < STORE_COUNT; store++) {
        wp_inventory *listed = NULL;
        WP_TRY(list_store(job, store, next.commit, &listed, error));
        for (size_t i = 0; listed && i < listed->count; i++) {
            wp_inventory_item *item = &listed->items[i];
            const candidate one = {item->entry->commit, store, item->entry->step};
            /* A step means its latest commit: an earlier one belongs to another history. */
            bool fits = !job->step ||
                        (one.step == *job->step && (!passed_any || one.commit == job->last.commit));
            if (fits && wp_item_is_whole(item) && comes_after(one, job->last) &&
                comes_after(next, one)) {
                next = one;
                *out = item;
            }
        }
    }
    job->last = next;
    return WP_OK;
}

static wp_status add_damage(search *job, wp_error *error) {
    wp_buffer_printf(&job->damage, "%s\n", error->message);
    return wp_buffer_check(&job->damage, error);
}

static bool follows_rollback(const wp_run *run, const wp_summary *summary) {
    return summary->rolled_back && summary->resume_step == run->config.options.resume_step;
}

/* A checkpoint that cannot be read says nothing here, and matters only if it is tried. */
static wp_status check_one_run(const wp_run *run, wp_error *error) {
    wp_catalog catalog = {0};
    wp_status status = wp_catalog_add_run(&catalog, run->config.directory, error);
    status = status == WP_NO_MEMORY
                 ? status
                 : wp_catalog_check_one_run(&catalog, run->config.directory, error);
    wp_catalog_free(&catalog);
    return status;
}

static wp_status remember_damage(wp_run *run, const char *folder, const char *message,
                                 wp_error *error) {
    wp_summary *summary = NULL;
    const char *path = wp_arena_text(&run->folder->found_damaged.arena, folder);
    const char *damage = wp_arena_text(&run->folder->found_damaged.arena, message);
    WP_TRY(path && damage ? WP_OK : WP_OUT_OF_MEMORY(error));
    WP_TRY(wp_catalog_append(&run->folder->found_damaged, &summary, error));
    summary->about = (wp_checkpoint){.path = path, .damage = damage};
    return WP_OK;
}

static void forget_damage(wp_run *run, const char *folder) {
    for (size_t i = 0; i < run->folder->found_damaged.count; i++) {
        if (strcmp(run->folder->found_damaged.items[i]->path, folder) == 0) {
            run->folder->found_damaged.items[i]->path = "";
        }
    }
}

/* This rank's files become what the next save may link to, if the same ranks wrote them. */
static wp_status recall_files(const wp_run *run, const wp_opened_checkpoint *opened,
                              wp_previous_files *out, wp_error *error) {
    const wp_manifest *manifest = &opened->manifest;
    size_t first = 0;
    size_t count = 0;
    bool usable = manifest->summary.about.world_size == run->ranks.group.world_size &&
                  manifest->summary.chunk_bytes == WP_CHUNK_BYTES;
    for (size_t i = 0; usable && i < manifest->file_count; i++) {
        first = count ? first : i;
        count += manifest->files[i].rank == run->ranks.group.rank;
    }
    return wp_previous_files_record(manifest->files + first, count, &(wp_previous_files){0},
                                    opened->path, opened->path, out, error);
}

static wp_status recall_poisons(const wp_checkpoint *about, wp_poisons *out, wp_error *error) {
    for (size_t i = 0; i < about->poison_count; i++) {
        WP_TRY(wp_poisons_add(out, &about->poisons[i], error));
    }
    return WP_OK;
}

static void adopt(wp_run *run, wp_opened_checkpoint *opened, wp_parent *parent) {
    const wp_summary *summary = &opened->manifest.summary;
    const wp_checkpoint *about = &summary->about;
    wp_error problem;
    parent->commit = about->commit;
    run->step = parent->step = about->step;
    wp_run_folder_adopt(run->folder, parent);
    run->folder->identity = summary->run;
    forget_damage(run, about->path);
    if (!wp_ranks_lead(&run->ranks)) {
        return;
    }
    if (about->damage && wp_checkpoint_verify(opened, &run->config.io, &problem) == WP_OK) {
        (void)wp_notes_update(WP_LOCAL(about->path), &(wp_notes){.damage = ""},
                              NULL); /* it was mended */
    } else if (about->damage) {
        wp_inbox_post(&run->inbox, WP_DAMAGE, "%s What was restored is intact.", problem.message);
    }
    if (about->world_size != run->ranks.group.world_size) {
        wp_inbox_post(&run->inbox, WP_WARNING,
                      "%s was saved by %d rank%s and is restored by %d. Replicated and sharded "
                      "tensors are exact. What each rank had of its own, such as random generators "
                      "and buffers, cannot carry over exactly: rank r takes that of rank r mod %d.",
                      about->path, about->world_size, about->world_size == 1 ? "" : "s",
                      run->ranks.group.world_size, about->world_size);
    }
}

/* With fewer ranks than saved, nobody restores what the others had of their own. That is part of
 * the checkpoint too, so each rank checks a share of it. */
static wp_status verify_orphans(const wp_run *run, wp_opened_checkpoint *opened, wp_error *error) {
    const wp_group *group = &run->ranks.group;
    wp_progress progress = {.io = &run->config.io};
    if (opened->manifest.summary.about.world_size > group->world_size) {
        WP_TRY(wp_checkpoint_parse_all(opened, error));
    }
    for (size_t f = 0; f < opened->manifest.file_count; f++) {
        const wp_data_file *file = &opened->manifest.files[f];
        if (file->rank < group->world_size || file->rank % group->world_size != group->rank ||
            (run->config.is_spread && wp_is_on_another_node(opened->path, file->name))) {
            continue;
        }
        wp_data_file stretch = *file;
        for (size_t first = 0; first < file->piece_count; first += stretch.piece_count + 1) {
            stretch.pieces = &file->pieces[first];
            stretch.piece_count = 0;
            while (first + stretch.piece_count < file->piece_count &&
                   stretch.pieces[stretch.piece_count].tensor.placement == WP_OWN) {
                stretch.piece_count++;
            }
            WP_TRY(stretch.piece_count
                       ? wp_data_file_verify(opened->path, &stretch, &progress, error)
                       : WP_OK);
        }
    }
    return WP_OK;
}

/* With no mirror, going back past a lost part is right only if every node has its part of an older
 * checkpoint. Otherwise a whole node is missing, and the job may just be on the wrong ones. */
static wp_status gather_parts(search *job, wp_supply *supply, wp_error *error) {
    wp_run *run = job->run;
    wp_status status = wp_supply_locate(supply, error);
    job->has_lost_part = supply->is_lost;
    job->met_lost_part |= supply->is_lost;
    WP_TRY(status);
    if (job->met_lost_part && !supply->is_on_every_node && !job->downloads.mirror.run.store) {
        job->has_lost_part = true;
        return WP_FAIL(error, WP_CORRUPT,
                       "%s is whole without the node that has lost its part. To go back that far, "
                       "ask for its step.",
                       supply->opened->path);
    }
    WP_TRY(wp_supply_bring(supply, error));
    return job->live ? wp_supply_check_node(run, job->call, supply->opened->path, false, error)
                     : WP_OK;
}

static wp_status restore(search *job, wp_reader *reader, wp_supply *supply, wp_error *error) {
    wp_run *run = job->run;
    for (bool again = true; again;) {
        wp_status status = run->config.state.restore(run->config.state.context, reader, error);
        job->overwrote = job->overwrote || status == WP_OK;
        if (!run->config.is_spread) {
            return wp_ranks_agree(&run->ranks, job->call, run->step, status, NULL, error);
        }
        WP_TRY(wp_supply_make_good(supply, status, &again, error));
    }
    return WP_OK;
}

static wp_status try_checkpoint(search *job, const char *folder, wp_error *error) {
    wp_run *run = job->run;
    const wp_group *group = &run->ranks.group;
    wp_opened_checkpoint *opened = NULL; /* the reader takes it over */
    wp_reader *reader = NULL;
    wp_parent parent = {0};
    wp_catalog earlier = run->restored;
    run->restored = (wp_catalog){0};
    wp_status status = wp_checkpoint_open(folder, group->rank, &opened, error);
    status =
        status == WP_OK ? wp_reader_of_checkpoint(opened, &job->overwrote, &reader, error) : status;
    status = status == WP_OK ? wp_catalog_add_checkpoint(&run->restored, folder, error) : status;
    wp_supply supply = {&job->downloads, .opened = opened};
    job->has_lost_part = false;
    if (run->config.is_spread) {
        WP_CHECK(wp_ranks_agree(&run->ranks, job->call, run->step, status, NULL, error));
        WP_CHECK(gather_parts(job, &supply, error));
    }
    status = status == WP_OK ? recall_files(run, opened, &parent.files, error) : status;
    status = status == WP_OK
                 ? recall_poisons(&opened->manifest.summary.about, &parent.poisons, error)
                 : status;
    status = status == WP_OK
                 ? wp_abandoned_add(&parent.abandoned, &opened->manifest.summary.about, error)
                 : status;
    if (status == WP_OK && job->live && !run->config.is_spread) {
        status = wp_checkpoint_verify_files(opened, (size_t)group->rank, (size_t)group->world_size,
                                            &run->config.io, error);
    } else if (status == WP_OK && !job->live) {
        status = verify_orphans(run, opened, error);
    }
    WP_CHECK(wp_ranks_agree(&run->ranks, job->call, run->step, status, NULL, error));
    /* Every rank has come this far, and a capture may need them all. */
    if (!job->live) {
        status = wp_run_survey(run, &parent.files, error);
        WP_CHECK(wp_ranks_agree(&run->ranks, job->call, run->step, status, NULL, error));
    }
    WP_CHECK(restore(job, reader, &supply, error));
    adopt(run, opened, &parent);
done:
    wp_catalog_free(status == WP_OK ? &earlier : &run->restored);
    run->restored = status == WP_OK ? run->restored : earlier;
    wp_parent_free(&parent);
    wp_reader_close(reader);
    return status;
}

/* Whether to try an item. What its line has abandoned is passed over after it. */
static wp_status weigh_line(search *job, wp_inventory_item *item, bool *fits, wp_error *error) {
    bool abandoned = wp_abandoned_has(&job->abandoned, item->entry->commit);
    job->passed_abandoned |= abandoned;
    *fits = job->step || abandoned == job->takes_abandoned;
    if (!*fits || job->step || job->takes_abandoned) {
        return WP_OK;
    }
    *fits = !job->before || item->entry->step < *job->before;
    WP_TRY(wp_item_describe(item, error));
    return wp_abandoned_add(&job->abandoned, &item->found.summary.about, error);
}

static wp_status fetch(search *job, wp_inventory_item *item, bool *fetched, wp_error *error) {
    const wp_config *config = &job->run->config;
    const wp_carrier all_ranks = {wp_downloads_carry, &job->downloads};
    bool alone = config->group.world_size == 1 && !config->is_spread;
    return wp_mirror_fetch(config->mirror, item, alone ? NULL : &all_ranks, config->is_spread,
                           fetched, error);
}

/* The mirror may have it whole. Past that, a rollback that meant it goes no further back. */
static wp_status weigh_trimming(search *job, wp_inventory_item *item, bool *fits, wp_error *error) {
    WP_TRY(item ? wp_item_describe(item, error) : WP_OK);
    if (job->trimmed_commit && (job->step || job->before) &&
        (!item || item->entry->commit != job->trimmed_commit)) {
        return wp_error_copy(error, &job->trimmed);
    }
    if (item && item->found.summary.about.trimmed_to) {
        *fits = false;
        if (!job->trimmed_commit) {
            (void)wp_explain_trimmed(&item->found.summary.about, &job->trimmed);
            job->trimmed_commit = item->entry->commit;
        }
    }
    /* What is left must not pass for an empty run. */
    if (!item && job->trimmed_commit && !job->after_rollback) {
        wp_buffer_printf(&job->damage, "%s\n", job->trimmed.message);
    }
    return wp_buffer_check(&job->damage, error);
}

/* Leaves in `last` the next checkpoint to try, which is then in the folder. */
static wp_status choose_next(search *job, wp_error *error) {
    WP_TRY(job->last.commit > WP_MAX_COMMIT ? check_one_run(job->run, error) : WP_OK);
    for (bool in_folder = false; !in_folder;) {
        wp_inventory_item *item = NULL;
        bool fits = false;
        WP_TRY(find_next(job, &item, error));
        if (!item && job->passed_abandoned && !job->takes_abandoned && !job->before &&
            !job->after_rollback) {
            job->takes_abandoned = true;
            job->last = (candidate){.commit = WP_MAX_COMMIT + 1};
            continue;
        }
        WP_TRY(item ? weigh_line(job, item, &fits, error) : WP_OK);
        WP_TRY(!item || fits ? weigh_trimming(job, item, &fits, error) : WP_OK);
        if (item && !fits) {
            continue;
        }
        /* A damaged manifest does not say what it follows, and is passed over as damage. */
        if (!item || (job->after_rollback && item->found.summary.file_count &&
                      !follows_rollback(job->run, &item->found.summary))) {
            job->last = (candidate){0};
            return WP_OK;
        }
        in_folder = job->last.store == FOLDER;
        wp_status status = in_folder ? WP_OK : fetch(job, item, &in_folder, error);
        WP_TRY(status == WP_CORRUPT ? add_damage(job, error) : status);
    }
    /* The journal cannot be replaced once the run has it open. */
    if (job->run->config.mirror && !job->live && !job->run->config.options.no_journal) {
        wp_mirror_fetch_journal(job->run->config.mirror, job->last.commit, &job->downloads.io);
    }
    return WP_OK;
}

static wp_status try_or_heal(search *job, const char *folder, wp_error *error) {
    wp_error problem;
    bool healed = false;
    wp_status status = try_checkpoint(job, folder, error);
    if (status == WP_CORRUPT && !job->has_lost_part &&
        wp_run_heal(job->run, job->call, folder, &healed, &problem) != WP_OK) {
        return wp_error_copy(error, &problem);
    }
    return healed ? try_checkpoint(job, folder, error) : status;
}

static wp_status agree_on_next(search *job, wp_agreement *agreement, wp_error *error) {
    wp_run *run = job->run;
    wp_status status = wp_ranks_lead(&run->ranks) ? choose_next(job, error) : WP_OK;
    *agreement = (wp_agreement){{job->last.commit, (uint64_t)job->last.step},
                                .highest = job->damage.size > 0,
                                .sum = job->last.store == MIRROR};
    return wp_downloads_agree(&job->downloads, status, agreement, error);
}

static wp_status search_back(search *job, bool *found, wp_error *error) {
    wp_run *run = job->run;
    while (!*found) {
        wp_path folder;
        wp_agreement agreement = {0};
        WP_TRY(agree_on_next(job, &agreement, error));
        if (!agreement.leader[0]) {
            return agreement.highest ? WP_CORRUPT : WP_OK;
        }
        const wp_name name = wp_name_checkpoint(agreement.leader[0], (int64_t)agreement.leader[1]);
        WP_TRY(wp_path_join(&folder, run->config.directory, name.text, error));
        if (agreement.sum && run->config.is_spread) {
            WP_TRY(wp_run_level_nodes(run, job->call, false, error));
            WP_TRY(wp_supply_check_node(run, job->call, folder.text, true, error));
        }
        wp_status status = try_or_heal(job, folder.text, error);
        if (status != WP_CORRUPT) {
            *found = status == WP_OK;
            return status;
        }
        WP_TRY(add_damage(job, error));
        /* The part may only be on a node that is away, and retention never deletes what is damaged.
         */
        WP_TRY(job->has_lost_part ? WP_OK
                                  : remember_damage(run, folder.text, error->message, error));
    }
    return WP_OK;
}

/* The line is that of the live state, which an earlier rollback may have changed with no save. */
static wp_status start_on_line(search *job, wp_error *error) {
    wp_run *run = job->run;
    const wp_parent *parent = &run->folder->parent;
    const wp_checkpoint line = {.abandons = parent->abandoned.items,
                                .abandon_count = parent->abandoned.count};
    wp_status status = wp_abandoned_add(&job->abandoned, &line, error);
    status =
        status == WP_OK ? wp_abandoned_add_after(&job->abandoned, parent->commit, error) : status;
    return wp_ranks_agree(&run->ranks, job->call, run->step, status, NULL, error);
}

static wp_status go_back(wp_run *run, const wp_rollback *goal, bool live, bool after_rollback,
                         bool *found, wp_error *error) {
    const int64_t *step = goal->has_step && !goal->before ? &goal->step : NULL;
    search job = {run,
                  live ? WP_CALL_RESTORE : WP_CALL_RESUME,
                  step,
                  goal->before ? &goal->step : NULL,
                  live,
                  .folder.run = *WP_LOCAL(run->config.directory),
                  .last.commit = WP_MAX_COMMIT + 1,
                  .after_rollback = after_rollback};
    wp_path unused;
    *found = false;
    wp_downloads_begin(&job.downloads, run, job.call);
    wp_status status = live ? wp_run_level_nodes(run, job.call, false, error) : WP_OK;
    status = status == WP_OK && goal->before ? start_on_line(&job, error) : status;
    status = status == WP_OK ? search_back(&job, found, error) : status;
    const char *damage = wp_buffer_string(&job.damage);
    if (status == WP_CORRUPT && after_rollback) {
        status = WP_OK;
        if (wp_ranks_lead(&run->ranks)) {
            wp_inbox_post(&run->inbox, WP_DAMAGE, "%.6000sRolling back to step %" PRId64 ".",
                          damage, run->config.options.resume_step);
        }
    } else if (status == WP_CORRUPT && step) {
        wp_error_set(error, status, "Step %" PRId64 " cannot be restored. %.3000s", *step, damage);
    } else if (status == WP_CORRUPT) {
        wp_error_set(error, status,
                     "No checkpoint in %s is usable, and starting from step 0 would hide that.\n"
                     "%.3000s%s, or use another folder to start afresh.",
                     run->config.directory, damage,
                     job.met_lost_part ? "Start the job on the nodes that have those files, or "
                                         "copy them to any of its nodes"
                                       : "Mend them from a copy");
    } else if (status == WP_OK && !*found && step) {
        status = wp_run_find(run->config.directory, step, &unused, error);
    } else if (*found && wp_ranks_lead(&run->ranks)) {
        if (job.trimmed_commit > run->folder->parent.commit) {
            wp_inbox_post(&run->inbox, WP_WARNING, "%s", job.trimmed.message);
        }
        if (*damage) {
            wp_inbox_post(&run->inbox, WP_DAMAGE, "%.6000sResuming from step %" PRId64 " instead.",
                          damage, run->step);
        }
        wp_inbox_post(&run->inbox, WP_NOTICE, "%s step %" PRId64 " (%s).",
                      live ? "Rolled back to" : "Resumed from", run->step,
                      run->folder->parent.files.folder);
        wp_run_remark_on_nan(run);
    }
    if (status != WP_OK && job.overwrote) {
        wp_error_append(error, WP_OVERWRITTEN);
    }
    wp_downloads_free(&job.downloads);
    wp_inventory_free(&job.folder);
    wp_buffer_free(&job.damage);
    wp_abandoned_free(&job.abandoned);
    return status;
}

wp_status wp_run_go_back(wp_run *run, const wp_rollback *rollback, bool *found, wp_error *error) {
    return go_back(run, rollback, true, false, found, error);
}

wp_status wp_run_resume_as_asked(wp_run *run, bool *found, wp_error *error) {
    const wp_run_options *options = &run->config.options;
    const wp_rollback goal = {.has_step = options->resume == WP_RESUME_STEP,
                              .step = options->resume_step};
    *found = false;
    WP_TRY(goal.has_step ? go_back(run, &(wp_rollback){0}, false, true, found, error) : WP_OK);
    return *found ? WP_OK : go_back(run, &goal, false, false, found, error);
}
