#include "run/supply.h"

#include "base/error.h"
#include "ranks/passing.h"
#include "store/node.h"

#include <stdlib.h>

/* So many restores may stop at a file that is elsewhere, before the rank takes all of them. */
enum { MOST_MISSES = 2 };
/* Every rank receives whatever passes over the group. So if more ranks than this have changed
 * nodes, each is faster to download its own files. */
enum { MOST_MOVED_RANKS = 6 };

static bool has_same_ranks(const wp_supply *supply) {
    return supply->opened->manifest.summary.about.world_size ==
           supply->downloads->run->ranks.group.world_size;
}

static bool comes_from_mirror(const wp_supply *supply, size_t file) {
    return supply->copy && !supply->doubts_copy &&
           (!supply->is_on_a_node[file] || !has_same_ranks(supply));
}

static wp_status list_files(wp_supply *supply, wp_error *error) {
    wp_opened_checkpoint *opened = supply->opened;
    size_t count = opened->manifest.file_count;
    wp_path path;
    WP_TRY(WP_ALLOCATE(&opened->arena, supply->files, count, error));
    WP_TRY(WP_ALLOCATE(&opened->arena, supply->is_on_a_node, count, error));
    for (size_t i = 0; i < count; i++) {
        WP_TRY(wp_path_join(&path, opened->path, opened->manifest.files[i].name, error));
        WP_TRY(wp_arena_keep(&opened->arena, path.text, &supply->files[i].path, error));
        supply->files[i].size_bytes = opened->manifest.files[i].size_bytes;
    }
    return WP_OK;
}

static void look_at_folder(wp_supply *supply) {
    for (size_t i = 0; i < supply->opened->manifest.file_count; i++) {
        supply->files[i].is_here =
            supply->files[i].is_here || wp_path_is_file(supply->files[i].path);
    }
}

static wp_status take_stock(wp_supply *supply, wp_status status, wp_error *error) {
    wp_run *run = supply->downloads->run;
    size_t count = supply->opened->manifest.file_count;
    wp_buffer mine = {0};
    wp_texts all = {0};
    if (status == WP_OK) {
        look_at_folder(supply);
    }
    for (size_t i = 0; status == WP_OK && run->config.keeps_folder && i < count; i++) {
        wp_buffer_add(&mine, &supply->files[i].is_here, 1);
    }
    WP_CHECK(wp_ranks_gather_texts(&run->ranks, supply->downloads->call, run->step, status, &mine,
                                   &all, error));
    supply->is_on_every_node = true;
    for (const wp_buffer *node = all.items; node < all.items + all.count; node++) {
        supply->is_on_every_node &= !node->size || memchr(node->data, true, node->size);
        for (size_t i = 0; i < wp_min(node->size, count); i++) {
            supply->is_on_a_node[i] |= node->data[i] != 0;
        }
    }
done:
    wp_texts_free(&all);
    wp_buffer_free(&mine);
    return status;
}

/* A mirror that cannot be reached ends the resume only if it is needed: it may have the part. */
static wp_status find_copy(wp_supply *supply, bool is_needed, wp_error *error) {
    const wp_opened_checkpoint *opened = supply->opened;
    wp_inventory_item *item = NULL;
    wp_status status =
        wp_downloads_find(supply->downloads, wp_path_name(opened->path), &item, error);
    bool same = item && item->found.status == WP_OK &&
                wp_hash_equal(item->found.summary.seal, opened->manifest.summary.seal);
    wp_agreement lacking = {.highest = same && item->found.notes.damage, .sum = !same};
    WP_TRY(wp_downloads_agree(supply->downloads, is_needed ? status : wp_status_if_fatal(status),
                              &lacking, error));
    supply->copy = lacking.sum ? NULL : item;
    supply->doubts_copy = supply->copy && lacking.highest;
    return WP_OK;
}

/* So that retention in the mirror does not count the copy, and no upload builds on its files. */
static wp_status note_if_damaged(const wp_supply *supply, wp_status status, const wp_error *error) {
    wp_store_folder folder = supply->copy->folder;
    folder.progress = &(wp_progress){.io = &supply->downloads->run->config.io};
    if (status == WP_CORRUPT) {
        (void)wp_notes_update(&folder, &(wp_notes){.damage = error->message}, NULL);
    }
    return status;
}

static wp_status explain_loss(wp_supply *supply, wp_error *error) {
    enum { SHOWN = 4 };
    const wp_manifest *manifest = &supply->opened->manifest;
    size_t count = 0;
    supply->is_lost = true;
    wp_error_set(error, WP_CORRUPT, "%s has lost a part: no node of this job has",
                 supply->opened->path);
    for (size_t i = 0; i < manifest->file_count; i++) {
        const wp_data_file *file = &manifest->files[i];
        if (!supply->is_on_a_node[i] && count++ < SHOWN) {
            /* A manifest that is parsed in part does not say, but the name does. */
            wp_error_append(error, "%s %s of rank %ld", count > 1 ? " or" : "", file->name,
                            file->rank >= 0 ? file->rank
                                            : strtol(file->name + strlen("data-"), NULL, 10));
        }
    }
    if (count > SHOWN) {
        wp_error_append(error, " or %zu more files", count - SHOWN);
    }
    wp_error_append(error, supply->downloads->mirror.run.store ? ", and the mirror has no copy."
                                                               : ", and the run has no mirror.");
    return WP_CORRUPT;
}

static wp_status count_moved_ranks(wp_supply *supply, wp_error *error) {
    const wp_manifest *manifest = &supply->opened->manifest;
    wp_run *run = supply->downloads->run;
    wp_agreement moved = {0};
    for (size_t i = 0; i < manifest->file_count; i++) {
        moved.sum |= manifest->files[i].rank == run->ranks.group.rank &&
                     !supply->files[i].is_here && supply->is_on_a_node[i];
    }
    WP_TRY(wp_ranks_agree(&run->ranks, supply->downloads->call, run->step, WP_OK, &moved, error));
    supply->prefers_mirror = moved.sum > MOST_MOVED_RANKS;
    return WP_OK;
}

wp_status wp_supply_locate(wp_supply *supply, wp_error *error) {
    WP_TRY(take_stock(supply, list_files(supply, error), error));
    WP_TRY(count_moved_ranks(supply, error));
    bool lacks = memchr(supply->is_on_a_node, false, supply->opened->manifest.file_count);
    WP_TRY(lacks || supply->prefers_mirror || !has_same_ranks(supply)
               ? find_copy(supply, lacks, error)
               : WP_OK);
    return lacks && !supply->copy ? explain_loss(supply, error) : WP_OK;
}

/* Each rank fetches what it once wrote, so that the nodes have the whole checkpoint again. */
static wp_status replace_lost(wp_supply *supply, wp_error *error) {
    wp_opened_checkpoint *opened = supply->opened;
    wp_run *run = supply->downloads->run;
    wp_status status = has_same_ranks(supply) ? WP_OK : wp_checkpoint_parse_all(opened, error);
    wp_agreement fetched = {0};
    char size[32];
    for (size_t i = 0; status == WP_OK && i < opened->manifest.file_count; i++) {
        bool due = supply->prefers_mirror && !supply->doubts_copy ? !supply->files[i].is_here
                                                                  : !supply->is_on_a_node[i];
        if (due &&
            opened->manifest.files[i].rank % run->ranks.group.world_size == run->ranks.group.rank) {
            status = wp_downloads_fetch(supply->downloads, supply->copy, &opened->manifest, i,
                                        opened->path, error);
            status = note_if_damaged(supply, status, error);
            fetched.sum += supply->files[i].size_bytes;
        }
    }
    status = status == WP_OK && fetched.sum ? wp_folder_sync(opened->path, error) : status;
    WP_TRY(wp_downloads_agree(supply->downloads, status, &fetched, error));
    if (wp_ranks_lead(&run->ranks) && fetched.sum) {
        wp_inbox_post(&run->inbox, WP_INFO, "Downloaded what the nodes lacked of %s (%s).",
                      supply->copy->folder.path, wp_size_format(fetched.sum, size));
    }
    return take_stock(supply, WP_OK, error);
}

static wp_status pass_wanted(wp_supply *supply, wp_error *error) {
    wp_run *run = supply->downloads->run;
    wp_call call = supply->downloads->call;
    size_t count = supply->opened->manifest.file_count;
    wp_status status = WP_OK;
    wp_path arrived;
    bool any = false;
    WP_TRY(wp_ranks_pass(&run->ranks, call, run->step, WP_OK, supply->files, count,
                         run->config.directory, error));
    for (size_t i = 0; status == WP_OK && i < count; i++) {
        if (supply->files[i].has_arrived) {
            any = true;
            status = wp_parcel_path(&arrived, run->config.directory, i, error);
            status = status == WP_OK ? wp_path_rename(arrived.text, supply->files[i].path, error)
                                     : status;
        }
    }
    status = status == WP_OK && any ? wp_folder_sync(supply->opened->path, error) : status;
    WP_TRY(wp_ranks_agree(&run->ranks, call, run->step, status, NULL, error));
    look_at_folder(supply);
    return WP_OK;
}

static void want(wp_supply *supply, size_t file) {
    supply->files[file].is_wanted = !comes_from_mirror(supply, file);
}

/* Its own files, and those with tensors that it reads whole. Which other slices it needs shows only
 * as it reads. */
static void want_the_certain(wp_supply *supply) {
    const wp_opened_checkpoint *opened = supply->opened;
    int rank = opened->rank % opened->manifest.summary.about.world_size;
    for (size_t i = 0; i < opened->manifest.file_count; i++) {
        if (opened->manifest.files[i].rank == rank) {
            want(supply, i);
        }
    }
    for (size_t i = 0; i < opened->stored.by_name.count; i++) {
        for (const wp_shard *shard = opened->stored.items[i].shards; shard; shard = shard->next) {
            if (shard->piece->tensor.placement != WP_SHARDED || shard->piece->is_cut) {
                want(supply, shard->file);
            }
        }
    }
}

static wp_status serve(void *context, wp_needs *needs, wp_progress *progress, wp_error *error) {
    wp_supply *supply = context;
    wp_opened_checkpoint *opened = supply->opened;
    wp_status status = WP_OK;
    wp_needs absent = {supply->copy ? supply->copy->folder.path : "", needs->files,
                       .chunk_bytes = needs->chunk_bytes};
    size_t kept = 0;
    for (size_t i = 0; i < needs->count; i++) {
        size_t file = needs->items[i].file;
        if (supply->files[file].is_here) {
            needs->items[kept++] = needs->items[i];
        } else if (comes_from_mirror(supply, file)) {
            WP_CHECK(wp_needs_add(&absent, needs->items[i], error));
        } else {
            supply->has_missed = supply->files[file].is_wanted = true;
        }
    }
    needs->count = kept;
    if (supply->has_missed) {
        /* The one failure after which a restore may be tried again. */
        WP_CHECK(WP_FAIL(error, WP_CORRUPT, "%s has files on other nodes.", opened->path));
    }
    WP_CHECK(wp_chunks_serve(opened->path, opened->files, needs, progress, error));
    if (absent.count) {
        status = wp_fetch(&supply->copy->folder, &absent, progress, error);
        status = note_if_damaged(supply, status, error);
    }
done:
    free(absent.items);
    return status;
}

wp_status wp_supply_bring(wp_supply *supply, wp_error *error) {
    /* The upload after the resume replaces a doubted copy, so the nodes must have all of it. */
    WP_TRY(supply->copy && (has_same_ranks(supply) || supply->doubts_copy)
               ? replace_lost(supply, error)
               : WP_OK);
    want_the_certain(supply);
    supply->opened->serve = serve;
    supply->opened->serve_context = supply;
    return pass_wanted(supply, error);
}

wp_status wp_supply_make_good(wp_supply *supply, wp_status status, bool *again, wp_error *error) {
    wp_run *run = supply->downloads->run;
    wp_agreement missed = {.highest = supply->has_missed};
    bool only_missed = supply->has_missed && status == WP_CORRUPT;
    *again = false;
    WP_TRY(wp_ranks_agree(&run->ranks, supply->downloads->call, run->step,
                          only_missed ? WP_OK : status, &missed, error));
    supply->misses += supply->has_missed;
    supply->has_missed = false;
    for (size_t i = 0; supply->misses > MOST_MISSES && i < supply->opened->manifest.file_count;
         i++) {
        want(supply, i);
    }
    WP_TRY(missed.highest ? pass_wanted(supply, error) : WP_OK);
    *again = missed.highest;
    /* A file that no node has sent has been deleted meanwhile. */
    status = WP_OK;
    for (size_t i = 0; *again && i < supply->opened->manifest.file_count; i++) {
        if (supply->files[i].is_wanted && !supply->files[i].is_here) {
            status = WP_FAIL(error, WP_CORRUPT, "No node has %s.", supply->files[i].path);
        }
    }
    return *again ? wp_ranks_agree(&run->ranks, supply->downloads->call, run->step, status, NULL,
                                   error)
                  : WP_OK;
}

/* Scores that were added on rank 0 decide which checkpoint the others take for the best. */
static wp_status pass_notes(wp_run *run, wp_call call, const char *folder, wp_error *error) {
    wp_path_facts facts = {0};
    wp_path path;
    wp_path arrived;
    bool leads = wp_ranks_lead(&run->ranks);
    wp_status status = wp_path_join(&path, folder, WP_NOTES_NAME, error);
    status = status == WP_OK && leads ? wp_path_inspect(path.text, &facts, error) : status;
    wp_agreement size = {.leader = {facts.size_bytes}};
    WP_TRY(wp_ranks_agree(&run->ranks, call, run->step, status, &size, error));
    wp_parcel notes = {path.text, size.leader[0], facts.kind == WP_PATH_FILE,
                       .is_wanted = run->config.keeps_folder && !wp_path_is_file(path.text)};
    WP_TRY(wp_ranks_pass(&run->ranks, call, run->step, WP_OK, &notes, 1, run->config.directory,
                         error));
    if (notes.has_arrived) {
        status = wp_parcel_path(&arrived, run->config.directory, 0, error);
        status = status == WP_OK ? wp_path_rename(arrived.text, path.text, error) : status;
    }
    return wp_ranks_agree(&run->ranks, call, run->step, status, NULL, error);
}

wp_status wp_supply_all(wp_run *run, wp_call call, const char *name, wp_error *error) {
    wp_downloads downloads;
    wp_supply supply = {.downloads = &downloads};
    wp_path folder;
    wp_downloads_begin(&downloads, run, call);
    wp_status status = wp_path_join(&folder, run->config.directory, name, error);
    status = status == WP_OK
                 ? wp_checkpoint_open(folder.text, run->ranks.group.rank, &supply.opened, error)
                 : status;
    status = status == WP_OK ? wp_checkpoint_parse_all(supply.opened, error) : status;
    WP_CHECK(wp_ranks_agree(&run->ranks, call, run->step, status, NULL, error));
    WP_CHECK(supply.opened ? wp_supply_locate(&supply, error) : WP_OUT_OF_MEMORY(error));
    WP_CHECK(supply.copy ? replace_lost(&supply, error) : WP_OK);
    for (size_t i = 0; i < supply.opened->manifest.file_count; i++) {
        supply.files[i].is_wanted = true;
    }
    WP_CHECK(pass_wanted(&supply, error));
    status = pass_notes(run, call, folder.text, error);
done:
    wp_checkpoint_close(supply.opened);
    wp_downloads_free(&downloads);
    return status;
}

wp_status wp_supply_check_node(wp_run *run, wp_call call, const char *folder, bool drops_damaged,
                               wp_error *error) {
    const wp_ranks *ranks = &run->ranks;
    size_t neighbours = 0;
    size_t place = 0;
    wp_manifest manifest;
    wp_path path;
    for (int rank = 0; rank < ranks->group.world_size; rank++) {
        bool same_node = ranks->keepers[rank] == ranks->keepers[ranks->group.rank];
        neighbours += same_node;
        place += same_node && rank < ranks->group.rank;
    }
    wp_status status = wp_manifest_open(folder, 0, &manifest, error);
    for (size_t i = place; status == WP_OK && i < manifest.file_count; i += neighbours) {
        if (wp_is_on_another_node(folder, manifest.files[i].name)) {
            continue;
        }
        status = wp_chunks_verify(folder, folder, &manifest, NULL, i, manifest.file_count,
                                  &run->config.io, error);
        if (status == WP_CORRUPT && drops_damaged) {
            status = wp_path_join(&path, folder, manifest.files[i].name, error);
            status = status == WP_OK ? wp_path_remove(path.text, error) : status;
        }
    }
    wp_manifest_free(&manifest);
    return wp_ranks_agree(&run->ranks, call, run->step, status, NULL, error);
}
