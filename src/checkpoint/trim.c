#include "checkpoint/trim.h"

#include "checkpoint/chunks.h"
#include "checkpoint/followers.h"
#include "checkpoint/repack.h"
#include "format/splice.h"
#include "format/tree_json.h"
#include "names/rules.h"
#include "policy/retention.h"
#include "store/revision.h"

#include <errno.h>

/* What becomes of one data file. */
typedef struct plan {
    const wp_data_file *old;
    wp_data_file new; /* with no name if it goes, and with the old name if it stays as it is */
    wp_repacking repacking;
} plan;

typedef struct trim_job {
    const wp_trimming *given;
    wp_summary *listed;
    const char *folder;
    wp_manifest manifest; /* its arena holds all else too */
    json_t *document;
    json_t *trees;   /* one for each rank */
    json_t *tensors; /* the names of those that stay, as keys */
    json_t *entries; /* likewise */
    bool *matched;   /* for each pattern */
    bool drops_any;
    plan *plans;
    size_t next_index; /* for the name of a new file */
    wp_progress progress;
} trim_job;

wp_status wp_explain_trimmed(const wp_checkpoint *checkpoint, wp_error *error) {
    return WP_FAIL(error, WP_INVALID,
                   "%s was cut down by keep_only to %s, so training cannot go on from it. What it "
                   "holds can still be loaded. A checkpoint that is pinned in time stays whole.",
                   checkpoint->path, checkpoint->trimmed_to);
}

static wp_status check_pattern(const char *pattern, const wp_node *state, wp_error *error) {
    wp_buffer known = {0};
    wp_status status = WP_OK;
    bool takes = false;
    for (size_t i = 0; state->kind == WP_DICT && i < state->count && !takes; i++) {
        const wp_node *key = state->items[i].key;
        if (key->kind == WP_TEXT && strncmp(key->data, "__", 2) != 0) {
            WP_CHECK(wp_pattern_takes(pattern, key->data, &takes, error));
            wp_buffer_printf(&known, "%s%s", known.size ? ", " : "", key->data);
        }
    }
    status = takes ? WP_OK
                   : WP_FAIL(error, WP_INVALID,
                             "keep_only names \"%s\", but the state's entries are: %.2000s.",
                             pattern, wp_buffer_string(&known));
done:
    wp_buffer_free(&known);
    return status;
}

wp_status wp_trim_check(const wp_keep *keep, const wp_node *state, wp_error *error) {
    for (size_t i = 0; i < keep->only_count; i++) {
        WP_TRY(check_pattern(keep->only[i], state, error));
    }
    return WP_OK;
}

/* ---- The trees ------------------------------------------------------------------------------- */

static wp_status takes_entry(void *context, const char *entry, bool *takes, wp_error *error) {
    trim_job *job = context;
    const wp_keep *keep = job->given->keep;
    for (size_t i = 0; i < keep->only_count; i++) {
        bool matches = false;
        WP_TRY(wp_pattern_takes(keep->only[i], entry, &matches, error));
        job->matched[i] |= matches;
        *takes |= matches;
    }
    job->drops_any |= !*takes && strcmp(entry, WP_GENERATORS_KEY) != 0;
    return !*takes || json_object_set_new_nocheck(job->entries, entry, json_null()) == 0
               ? WP_OK
               : WP_OUT_OF_MEMORY(error);
}

static wp_status add_tree(trim_job *job, const json_t *part, wp_error *error) {
    json_t *tree = json_deep_copy(json_object_get(job->document, "tree"));
    wp_status status = tree ? WP_OK : WP_OUT_OF_MEMORY(error);
    WP_CHECK(status);
    WP_CHECK(wp_tree_apply_patch(&tree, json_object_get(part, "own"), job->folder, error));
    WP_CHECK(wp_tree_trim(tree, takes_entry, job, job->tensors, error));
    status = json_array_append(job->trees, tree) == 0 ? WP_OK : WP_OUT_OF_MEMORY(error);
done:
    json_decref(tree);
    return status;
}

static wp_status make_trees(trim_job *job, wp_error *error) {
    const wp_keep *keep = job->given->keep;
    const json_t *parts = json_object_get(job->document, "parts");
    job->trees = json_array();
    job->tensors = json_object();
    job->entries = json_object();
    WP_TRY(job->trees && job->tensors && job->entries ? WP_OK : WP_OUT_OF_MEMORY(error));
    WP_TRY(WP_ALLOCATE(&job->manifest.arena, job->matched, keep->only_count, error));
    for (size_t rank = 0; rank < json_array_size(parts); rank++) {
        WP_TRY(add_tree(job, json_array_get(parts, rank), error));
    }
    for (size_t i = 0; i < keep->only_count; i++) {
        if (!job->matched[i]) {
            return WP_FAIL(error, WP_MISMATCH, "keep_only names %s, but %s has no such entry.",
                           keep->only[i], job->folder);
        }
    }
    return WP_OK;
}

/* ---- The files ------------------------------------------------------------------------------- */

/* Whether a checkpoint that is not being trimmed links to the same file. */
static bool is_shared(const trim_job *job, size_t file) {
    const wp_catalog *catalog = job->given->catalog;
    for (size_t i = 0; i < catalog->count; i++) {
        const wp_summary *other = wp_catalog_summary(catalog, i);
        bool stays = other->about.keep && !wp_is_due_for_trimming(&other->about);
        for (size_t f = 0; stays && f < other->file_count; f++) {
            if (other->files[f].inode == job->listed->files[file].inode) {
                return true;
            }
        }
    }
    return false;
}

/* One that neither the manifest nor a file of the user's has. */
static wp_status find_free_name(trim_job *job, wp_data_file *file, wp_error *error) {
    for (;;) {
        wp_name name =
            wp_name_data_file(file->rank, job->listed->about.world_size, job->next_index++);
        wp_path_facts facts;
        WP_TRY(wp_path_inspect_in(job->folder, name.text, &facts, error));
        if (facts.kind == WP_PATH_MISSING) {
            return wp_arena_keep(&job->manifest.arena, name.text, &file->name, error);
        }
    }
}

static wp_status plan_file(trim_job *job, size_t index, bool must_exist, wp_error *error) {
    /* To copy a shared file for the sake of a few bytes would take room, and free none. */
    enum { NEGLIGIBLE_SHARE = 16 };
    plan *one = &job->plans[index];
    const wp_data_file *old = one->old = &job->manifest.files[index];
    wp_data_file *new = &one->new;
    uint64_t dropped_bytes = 0;
    *new = (wp_data_file){.rank = old->rank, .supplied = old->supplied};
    WP_TRY(WP_ALLOCATE(&job->manifest.arena, new->pieces, old->piece_count, error));
    for (size_t i = 0; i < old->piece_count; i++) {
        if (json_object_get(job->tensors, old->pieces[i].name)) {
            new->pieces[new->piece_count++] = old->pieces[i];
        } else {
            dropped_bytes += old->pieces[i].size_bytes;
        }
    }
    if (!new->piece_count && !must_exist) {
        return WP_OK;
    }
    if (new->piece_count == old->piece_count ||
        (dropped_bytes < old->size_bytes / NEGLIGIBLE_SHARE && is_shared(job, index))) {
        *new = *old;
        return WP_OK;
    }
    WP_TRY(find_free_name(job, new, error));
    return wp_repack_lay_out(new, &job->manifest.arena, &one->repacking, error);
}

static bool is_rewritten(const plan *one) {
    return one->new.name && one->new.name != one->old->name;
}

static wp_status plan_files(trim_job *job, wp_buffer *names, wp_error *error) {
    size_t count = job->next_index = job->manifest.file_count;
    bool any_stays = false;
    WP_TRY(WP_ALLOCATE(&job->manifest.arena, job->plans, count, error));
    for (size_t i = 0; i < count; i++) {
        const plan *one = &job->plans[i];
        /* The format asks for at least one file. */
        WP_TRY(plan_file(job, i, i + 1 == count && !any_stays, error));
        any_stays |= one->new.name != NULL;
        wp_buffer_printf(names, "%s\n%s\n", one->old->name, is_rewritten(one) ? one->new.name : "");
    }
    return WP_OK;
}

/* Tensors that no longer change come out the same in each checkpoint that is trimmed. */
static bool link_equal(trim_job *job, const wp_data_file *data, const char *path) {
    const wp_catalog *catalog = job->given->catalog;
    wp_file_size own;
    if (job->given->never_link || wp_data_file_describe(data, &own, NULL) != WP_OK) {
        return false;
    }
    for (size_t i = catalog->count; own.has_digest && i-- > 0;) {
        const wp_summary *other = wp_catalog_summary(catalog, i);
        for (size_t f = 0; other->about.keep && f < other->file_count; f++) {
            wp_data_file named = *data;
            wp_path equal;
            named.name = other->files[f].name;
            if (other->files[f].has_digest && wp_hash_equal(other->files[f].digest, own.digest)) {
                return wp_data_file_verify(other->about.path, &named, &job->progress, NULL) ==
                           WP_OK &&
                       wp_path_join(&equal, other->about.path, named.name, NULL) == WP_OK &&
                       wp_path_link(equal.text, path, NULL) == WP_OK;
            }
        }
    }
    return false;
}

static wp_status make_file(trim_job *job, plan *one, wp_error *error) {
    wp_path source;
    wp_path path;
    uint64_t free_bytes = UINT64_MAX;
    WP_TRY(wp_path_join(&source, job->folder, one->old->name, error));
    WP_TRY(wp_path_join(&path, job->folder, one->new.name, error));
    one->new.linked = link_equal(job, &one->new, path.text);
    if (one->new.linked) {
        return WP_OK;
    }
    (void)wp_folder_free_bytes(job->folder, &free_bytes, NULL);
    if (free_bytes < one->new.size_bytes) {
        return WP_FAIL_SYSTEM(error, ENOSPC, "write", path.text);
    }
    WP_TRY(
        wp_repack_write(&one->new, &one->repacking, source.text, path.text, &job->progress, error));
    return wp_access_inherit(source.text, path.text, error);
}

/* ---- The manifest ---------------------------------------------------------------------------- */

/* The plans go by rank. `next` is the first of this one. */
static wp_status add_part(trim_job *job, int rank, size_t *next, wp_draft *draft, wp_error *error) {
    wp_status status = WP_OK;
    wp_buffer files = {0};
    wp_buffer list = {0};
    wp_buffer patch = {0};
    for (; *next < job->manifest.file_count && job->plans[*next].old->rank == rank; ++*next) {
        const wp_data_file *file = &job->plans[*next].new;
        wp_file_size listed;
        if (file->name) {
            WP_CHECK(wp_data_file_describe(file, &listed, error));
            wp_draft_add_file(draft, &listed, file->linked);
            wp_buffer_add(&files, file, sizeof *file);
        }
    }
    WP_CHECK(wp_buffer_check(&files, error));
    wp_files_write((const void *)files.data, files.size / sizeof(wp_data_file), &list);
    wp_tree_write_patch(json_array_get(job->trees, 0), json_array_get(job->trees, (size_t)rank),
                        &patch);
    WP_CHECK(wp_buffer_check(&list, error));
    WP_CHECK(wp_buffer_check(&patch, error));
    wp_draft_add_part(draft, list.data, patch.data);
done:
    wp_buffer_free(&files);
    wp_buffer_free(&list);
    wp_buffer_free(&patch);
    return status;
}

static wp_status write_manifest(trim_job *job, wp_buffer *out, wp_error *error) {
    wp_status status = WP_OK;
    wp_summary summary = job->manifest.summary;
    wp_draft draft = {0};
    wp_buffer tree = {0};
    wp_buffer entries = {0};
    size_t next = 0;
    const char *entry = NULL;
    json_t *unused = NULL;
    json_object_foreach(job->entries, entry, unused) {
        wp_buffer_printf(&entries, "%s%s", entries.size ? ", " : "", entry);
    }
    wp_json_write_value(&tree, json_array_get(job->trees, 0));
    WP_CHECK(wp_buffer_check(&entries, error));
    WP_CHECK(wp_buffer_check(&tree, error));
    summary.about.trimmed_to = wp_buffer_string(&entries);
    summary.about.tensor_count = wp_tree_count_tensors(json_array_get(job->trees, 0));
    for (int rank = 0; rank < summary.about.world_size; rank++) {
        WP_CHECK(add_part(job, rank, &next, &draft, error));
    }
    status = wp_draft_finish(&draft, &summary, tree.data, out, error);
done:
    wp_draft_free(&draft);
    wp_buffer_free(&tree);
    wp_buffer_free(&entries);
    return status;
}

/* ---- The change ------------------------------------------------------------------------------ */

/* The copying took long enough for a pin or a follower to have come. */
static wp_status commit_unless_wanted(trim_job *job, wp_error *error) {
    wp_checkpoint *about = &job->listed->about;
    wp_notes notes;
    wp_status status = wp_pruning_begin(job->given->directory, job->given->catalog, 0, error);
    WP_CHECK(status);
    WP_CHECK(wp_notes_load(WP_LOCAL(job->folder), &job->manifest.arena, &notes, error));
    about->keep |= notes.pinned ? WP_KEEP_PINNED : 0;
    status = wp_is_due_for_trimming(about) ? wp_revision_commit(job->folder, error) : WP_OK;
done:
    wp_pruning_end(job->given->directory);
    return status;
}

static wp_status revise(trim_job *job, wp_error *error) {
    wp_status status = WP_OK;
    wp_buffer names = {0};
    wp_buffer manifest = {0};
    WP_TRY(wp_revision_finish(job->folder, error));
    WP_CHECK(plan_files(job, &names, error));
    WP_CHECK(wp_revision_begin(job->folder, &names, error));
    for (size_t i = 0; i < job->manifest.file_count; i++) {
        WP_CHECK(is_rewritten(&job->plans[i]) ? make_file(job, &job->plans[i], error) : WP_OK);
    }
    WP_CHECK(write_manifest(job, &manifest, error));
    WP_CHECK(wp_revision_prepare(job->folder, &manifest, error));
    status = commit_unless_wanted(job, error);
done:
    wp_buffer_free(&names);
    wp_buffer_free(&manifest);
    wp_status finished = wp_revision_finish(job->folder, status == WP_OK ? error : NULL);
    return status == WP_OK ? finished : status;
}

static wp_status list_again(const trim_job *job, wp_error *error) {
    wp_description found;
    WP_TRY(wp_describe(WP_LOCAL(job->folder), &job->given->catalog->arena, &found, error));
    found.summary.about.keep = job->listed->about.keep;
    found.summary.about.reason = job->listed->about.reason;
    *job->listed = found.summary;
    return WP_OK;
}

wp_status wp_trim(const wp_trimming *trimming, size_t index, wp_error *error) {
    wp_status status = WP_OK;
    wp_summary *listed = wp_catalog_summary(trimming->catalog, index);
    trim_job job = {trimming, listed, listed->about.path, .progress.io = trimming->io};
    wp_buffer text = {0};
    wp_path label;
    wp_error problem;
    /* One that was moved elsewhere and linked back is the user's. */
    if (wp_path_is_symlink(job.folder)) {
        return WP_OK;
    }
    WP_CHECK(wp_manifest_load(WP_LOCAL(job.folder), &label, &text, error));
    WP_CHECK(wp_manifest_read(text.data, text.size, label.text, 0, &job.manifest, error));
    if (job.manifest.summary.chunk_bytes != WP_CHUNK_BYTES ||
        !wp_hash_equal(job.manifest.summary.seal, listed->seal)) {
        WP_CHECK(WP_FAIL(error, WP_UNSUPPORTED, "Another program wrote %s.", label.text));
    }
    WP_CHECK(wp_json_parse(text.data, text.size, label.text, &job.document, error));
    WP_CHECK(make_trees(&job, error));
    status = job.drops_any ? revise(&job, &problem) : WP_OK;
    if (status == WP_CORRUPT) {
        (void)wp_notes_update(WP_LOCAL(job.folder), &(wp_notes){.damage = problem.message}, NULL);
    }
    status = status == WP_OK ? list_again(&job, error) : wp_error_copy(error, &problem);
done:
    wp_buffer_free(&text);
    wp_manifest_free(&job.manifest);
    json_decref(job.document);
    json_decref(job.trees);
    json_decref(job.tensors);
    json_decref(job.entries);
    return status;
}
