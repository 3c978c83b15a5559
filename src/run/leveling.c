/* Bringing the nodes' folders level. A node may be new or wiped, may have missed the last commit by
 * a moment, or may have been rank 0's. */
#include "base/error.h"
#include "os/file.h"
#include "ranks/passing.h"
#include "run/journal_tail.h"
#include "run/run.h"

#include <stdlib.h>

/* What a keeper says of a manifest that it can read. */
typedef struct holding {
    uint64_t commit;
    int64_t step;
    int64_t time_ns;
    wp_hash run;
    wp_hash seal;
    uint64_t size_bytes;
    int64_t keeper;
    uint64_t notes_bytes;
} holding;

typedef struct leveling {
    wp_run *run;
    wp_call call;
    wp_buffer own;    /* of holdings */
    wp_buffer chosen; /* one for each name that any node has */
    wp_table names;
    wp_parcel *parcels;
    wp_arena arena;
} leveling;

static holding *holdings_in(const wp_buffer *buffer, size_t *count) {
    *count = buffer->size / sizeof(holding);
    return (holding *)(void *)buffer->data;
}

static wp_status list_own(leveling *job, wp_error *error) {
    wp_status status = WP_OK;
    wp_catalog catalog = {0};
    WP_CHECK(wp_catalog_add_run(&catalog, job->run->config.directory, error));
    for (size_t i = 0; i < catalog.count; i++) {
        const wp_summary *one = wp_catalog_summary(&catalog, i);
        wp_path_facts facts;
        wp_path_facts notes;
        WP_CHECK(wp_path_inspect_in(one->about.path, WP_MANIFEST_NAME, &facts, error));
        WP_CHECK(wp_path_inspect_in(one->about.path, WP_NOTES_NAME, &notes, error));
        holding found = {one->about.commit,
                         one->about.step,
                         one->about.time_ns,
                         one->run,
                         one->seal,
                         facts.size_bytes,
                         job->run->ranks.group.rank,
                         notes.kind == WP_PATH_FILE ? notes.size_bytes : 0};
        /* One that cannot be read is named too, so that no job starts afresh beside it. */
        found.size_bytes = one->file_count ? found.size_bytes : 0;
        (void)wp_name_parse(wp_path_name(one->about.path), &found.commit, &found.step);
        wp_buffer_add(&job->own, &found, sizeof found);
    }
done:
    wp_catalog_free(&catalog);
    return status;
}

/* Where a node has come back with an older checkpoint of the same name, the later one counts. */
static wp_status choose(leveling *job, const holding *one, wp_error *error) {
    size_t count = 0;
    size_t known = WP_ABSENT;
    holding *chosen = holdings_in(&job->chosen, &count);
    WP_TRY(wp_table_add_copy(&job->names, one, offsetof(holding, time_ns), count, &known, error));
    if (known == WP_ABSENT) {
        wp_buffer_add(&job->chosen, one, sizeof *one);
    } else if (one->size_bytes &&
               (!chosen[known].size_bytes || one->time_ns > chosen[known].time_ns)) {
        chosen[known] = *one;
    }
    return wp_buffer_check(&job->chosen, error);
}

static wp_status choose_all(leveling *job, const wp_texts *all, wp_error *error) {
    const holding *first = NULL;
    for (size_t rank = 0; rank < all->count; rank++) {
        size_t count = 0;
        const holding *theirs = holdings_in(&all->items[rank], &count);
        for (size_t i = 0; i < count; i++) {
            const holding *one = &theirs[i];
            bool has_run = !wp_hash_equal(one->run, (wp_hash){0});
            if (has_run && first && !wp_hash_equal(first->run, one->run)) {
                return WP_FAIL(
                    error, WP_EXISTS,
                    "%s holds checkpoints of two runs: %s on the node of rank %d, and %s "
                    "on that of rank %d. Move those of one run to another folder.",
                    job->run->config.directory, wp_name_checkpoint(first->commit, first->step).text,
                    (int)first->keeper, wp_name_checkpoint(one->commit, one->step).text,
                    (int)one->keeper);
            }
            first = has_run && !first ? one : first;
            WP_TRY(choose(job, one, error));
        }
    }
    return WP_OK;
}

static wp_status list_parcels(leveling *job, wp_error *error) {
    size_t count = 0;
    size_t own_count = 0;
    const holding *chosen = holdings_in(&job->chosen, &count);
    const holding *own = holdings_in(&job->own, &own_count);
    wp_path path;
    WP_TRY(WP_ALLOCATE(&job->arena, job->parcels, count + 1, error));
    for (size_t i = 0; i < count; i++) {
        WP_TRY(wp_path_format(&path, error, "%s/%s/" WP_MANIFEST_NAME, job->run->config.directory,
                              wp_name_checkpoint(chosen[i].commit, chosen[i].step).text));
        job->parcels[i] = (wp_parcel){.size_bytes = chosen[i].size_bytes,
                                      .is_wanted = job->run->config.keeps_folder};
        WP_TRY(wp_arena_keep(&job->arena, path.text, &job->parcels[i].path, error));
    }
    for (size_t i = 0; i < own_count; i++) {
        size_t at = wp_table_get(&job->names, &own[i], offsetof(holding, time_ns));
        job->parcels[at].is_here = wp_hash_equal(own[i].seal, chosen[at].seal);
    }
    return WP_OK;
}

static bool has_readable_manifest(const leveling *job, const holding *one) {
    size_t count = 0;
    const holding *own = holdings_in(&job->own, &count);
    for (size_t i = 0; i < count; i++) {
        if (own[i].commit == one->commit && own[i].step == one->step) {
            return own[i].size_bytes;
        }
    }
    return false;
}

/* The node's files stay, whether they lie under the checkpoint's name or in the save that was about
 * to get it. Only those of a different checkpoint are set aside. */
static wp_status install(const leveling *job, const holding *one, size_t index, wp_error *error) {
    const char *directory = job->run->config.directory;
    const char *target = job->parcels[index].path;
    wp_status status = WP_OK;
    wp_buffer text = {0};
    wp_path_facts facts;
    wp_path arrived;
    wp_path final;
    wp_path draft;
    wp_path stale;
    wp_path_parent(&final, target);
    WP_TRY(wp_parcel_path(&arrived, directory, index, error));
    WP_TRY(wp_path_inspect(final.text, &facts, error));
    bool in_place = facts.kind == WP_PATH_FOLDER && !has_readable_manifest(job, one);
    WP_TRY(wp_path_join(&draft, directory, wp_name_unfinished(one->commit).text, error));
    WP_TRY(wp_path_join(&stale, in_place ? final.text : draft.text, WP_MANIFEST_NAME WP_UNFINISHED,
                        error));
    if (in_place) {
        WP_TRY(wp_path_rename(arrived.text, target, error));
        WP_TRY(wp_path_remove(stale.text, error));
        return wp_folder_sync(final.text, error);
    }
    WP_CHECK(wp_file_load(arrived.text, WP_MANIFEST_LIMIT_BYTES, &text, error));
    WP_CHECK(wp_folder_ensure(draft.text, error));
    WP_CHECK(wp_path_remove(stale.text, error));
    WP_CHECK(
        wp_folder_store.commit(WP_LOCAL(final.text), draft.text, &text, &(wp_path){""}, error));
    status = wp_path_remove(arrived.text, error);
done:
    wp_buffer_free(&text);
    return status;
}

/* Of the nodes that have notes on a checkpoint, the first offers them. */
static wp_status list_notes(leveling *job, const wp_texts *all, wp_error *error) {
    size_t count = 0;
    const holding *chosen = holdings_in(&job->chosen, &count);
    const wp_ranks *ranks = &job->run->ranks;
    wp_path path;
    memset(job->parcels, 0, count * sizeof *job->parcels);
    for (size_t rank = 0; rank < all->count; rank++) {
        const holding *theirs = holdings_in(&all->items[rank], &count);
        for (const holding *one = theirs; count-- > 0; one++) {
            size_t at = wp_table_get(&job->names, one, offsetof(holding, time_ns));
            wp_parcel *notes = &job->parcels[at];
            if (notes->path || !one->notes_bytes || !wp_hash_equal(one->seal, chosen[at].seal)) {
                continue;
            }
            *notes = (wp_parcel){NULL, one->notes_bytes, one->keeper == ranks->group.rank,
                                 .is_wanted = wp_ranks_lead(ranks)};
            WP_TRY(wp_path_format(&path, error, "%s/%s/" WP_NOTES_NAME, job->run->config.directory,
                                  wp_name_checkpoint(one->commit, one->step).text));
            WP_TRY(wp_arena_keep(&job->arena, path.text, &notes->path, error));
        }
    }
    return WP_OK;
}

/* Rank 0 picks the best checkpoint and tells the mirror of pins, so it gets the notes it lacks. */
static wp_status bring_notes(leveling *job, const wp_texts *all, size_t count, wp_error *error) {
    wp_run *run = job->run;
    const char *directory = run->config.directory;
    wp_status status = WP_OK;
    wp_path arrived;
    WP_TRY(wp_ranks_pass(&run->ranks, job->call, run->step, list_notes(job, all, error),
                         job->parcels, count, directory, error));
    for (size_t i = 0; i < count && status == WP_OK; i++) {
        if (job->parcels[i].has_arrived) {
            status = wp_parcel_path(&arrived, directory, i, error);
            status = status == WP_OK ? wp_path_rename(arrived.text, job->parcels[i].path, error)
                                     : status;
        }
    }
    return wp_ranks_agree(&run->ranks, job->call, run->step, status, NULL, error);
}

static wp_status level_manifests(leveling *job, wp_error *error) {
    wp_run *run = job->run;
    wp_texts all = {0};
    size_t count = 0;
    wp_status status = run->config.keeps_folder ? list_own(job, error) : WP_OK;
    WP_CHECK(
        wp_ranks_gather_texts(&run->ranks, job->call, run->step, status, &job->own, &all, error));
    status = choose_all(job, &all, error);
    status = status == WP_OK ? list_parcels(job, error) : status;
    const holding *chosen = holdings_in(&job->chosen, &count);
    WP_CHECK(wp_ranks_pass(&run->ranks, job->call, run->step, status, job->parcels,
                           status == WP_OK ? count : 0, run->config.directory, error));
    for (size_t i = 0; i < count && status == WP_OK; i++) {
        status = job->parcels[i].has_arrived ? install(job, &chosen[i], i, error) : WP_OK;
    }
    WP_CHECK(wp_ranks_agree(&run->ranks, job->call, run->step, status, NULL, error));
    status = job->parcels ? bring_notes(job, &all, count, error) : WP_OUT_OF_MEMORY(error);
done:
    wp_texts_free(&all);
    return status;
}

/* The journal that has come furthest is that of the last job's rank 0. */
static wp_status move_journal(wp_run *run, wp_call call, wp_error *error) {
    wp_ranks *ranks = &run->ranks;
    const char *directory = run->config.directory;
    wp_journal_end end = {0};
    wp_path path;
    wp_path arrived;
    wp_status status = wp_path_join(&path, directory, WP_JOURNAL_NAME, error);
    if (status == WP_OK && run->config.keeps_folder &&
        wp_journal_find_end(path.text, &end, error) != WP_OK) {
        end = (wp_journal_end){0};
    }
    wp_agreement agreement = {.highest = end.header.begun_commit, .sum = end.size_bytes};
    WP_TRY(wp_ranks_agree(ranks, call, run->step, status, &agreement, error));
    int holder = 0;
    for (int rank = 1; rank < ranks->group.world_size; rank++) {
        const wp_agreement *best = wp_ranks_said(ranks, holder);
        const wp_agreement *one = wp_ranks_said(ranks, rank);
        bool further =
            one->highest != best->highest ? one->highest > best->highest : one->sum > best->sum;
        holder = further ? rank : holder;
    }
    wp_parcel journal = {path.text, wp_ranks_said(ranks, holder)->sum, ranks->group.rank == holder,
                         .is_wanted = wp_ranks_lead(ranks)};
    WP_TRY(wp_ranks_pass(ranks, call, run->step, WP_OK, &journal, 1, directory, error));
    if (journal.has_arrived) {
        status = wp_parcel_path(&arrived, directory, 0, error);
        status = status == WP_OK ? wp_path_rename(arrived.text, path.text, error) : status;
    }
    return wp_ranks_agree(ranks, call, run->step, status, NULL, error);
}

wp_status wp_run_level_nodes(wp_run *run, wp_call call, bool with_journal, wp_error *error) {
    leveling job = {run, .call = call};
    if (run->ranks.node_count == 1) {
        return WP_OK;
    }
    wp_status status = level_manifests(&job, error);
    wp_buffer_free(&job.own);
    wp_buffer_free(&job.chosen);
    wp_table_free(&job.names);
    wp_arena_free(&job.arena);
    return status == WP_OK && with_journal ? move_journal(run, call, error) : status;
}
