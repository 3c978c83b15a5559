#include "checkpoint/copy.h"

#include "base/error.h"
#include "base/table.h"
#include "checkpoint/chunks.h"

/* Starts as {0}. */
typedef struct loaded_manifest {
    wp_buffer text;
    wp_manifest parsed;
} loaded_manifest;

static wp_status load_manifest(const wp_inventory_item *item, loaded_manifest *out,
                               wp_error *error) {
    wp_path label;
    WP_TRY(wp_manifest_load(&item->folder, &label, &out->text, error));
    WP_TRY(wp_manifest_read(wp_buffer_string(&out->text), out->text.size, label.text, 0,
                            &out->parsed, error));
    return wp_hash_equal(out->parsed.summary.seal, item->found.summary.seal)
               ? WP_OK
               : WP_FAIL(error, WP_STORAGE, "%s was replaced while it was being read.",
                         item->folder.path);
}

static void free_manifest(loaded_manifest *manifest) {
    wp_buffer_free(&manifest->text);
    wp_manifest_free(&manifest->parsed);
}

/* Where reading all the data is dear, it is enough that no damage is known. */
static bool is_sound(const wp_inventory_item *item) {
    const wp_description *found = &item->found;
    return item->folder.store->is_local
               ? item->state == WP_ITEM_VERIFIED
               : item->state == WP_ITEM_DESCRIBED && found->status == WP_OK &&
                     (!found->notes.damage || found->notes_unreadable);
}

static const char *verb_for(const wp_inventory *to) {
    return to->run.store->is_local ? "downloaded" : "uploaded";
}

/* The newest sound checkpoint, whose unchanged files the store can copy by itself, or NULL. */
static wp_status find_earlier(const wp_inventory *to, const wp_store_folder **earlier,
                              loaded_manifest *manifest, wp_error *error) {
    for (size_t i = to->count; i-- > 0;) {
        wp_inventory_item *item = &to->items[i];
        WP_TRY(to->run.store->is_local ? WP_OK : wp_item_describe(item, error));
        if (is_sound(item)) {
            wp_status status = load_manifest(item, manifest, error);
            *earlier = status == WP_OK ? &item->folder : NULL;
            bool of_no_use = status == WP_CORRUPT || status == WP_NOT_FOUND ||
                             (status != WP_OK && wp_error_is_archived(error));
            return of_no_use ? WP_OK : status;
        }
    }
    return WP_OK;
}

static wp_status put_data(const wp_store_folder *from, const wp_manifest *manifest, bool is_share,
                          wp_inventory *to, const wp_store_folder *target, wp_path *draft,
                          uint64_t *moved_bytes, wp_error *error) {
    wp_status status = WP_OK;
    loaded_manifest loaded = {0};
    const wp_manifest *earlier = &loaded.parsed;
    wp_table by_digest = {0};
    wp_arena arena = {0};
    wp_file_copy *files = wp_arena_allocate(&arena, manifest->file_count, sizeof *files);
    wp_file_copies copies = {from, NULL, files, .count = manifest->file_count,
                             .is_share = is_share};
    WP_CHECK(find_earlier(to, &copies.earlier, &loaded, error));
    wp_hash *digests = wp_arena_allocate(&arena, earlier->file_count + 1, sizeof *digests);
    WP_CHECK(files && digests ? WP_OK : WP_OUT_OF_MEMORY(error));
    for (size_t i = 0; copies.earlier && i < earlier->file_count; i++) {
        WP_CHECK(wp_data_file_digest(&earlier->files[i], earlier->summary.chunk_bytes, &digests[i],
                                     error));
        WP_CHECK(wp_table_add(&by_digest, &digests[i], sizeof *digests, i, NULL, error));
    }
    for (size_t i = 0; i < manifest->file_count; i++) {
        const wp_data_file *file = &manifest->files[i];
        wp_hash digest;
        WP_CHECK(wp_data_file_digest(file, manifest->summary.chunk_bytes, &digest, error));
        size_t equal = wp_table_get(&by_digest, &digest, sizeof digest);
        files[i] = (wp_file_copy){file->name, file->size_bytes,
                                  equal < earlier->file_count ? earlier->files[equal].name : NULL};
        to->progress.total_bytes += file->size_bytes;
    }
    status = target->store->put(target, &copies, draft, moved_bytes, error);
done:
    wp_table_free(&by_digest);
    wp_arena_free(&arena);
    free_manifest(&loaded);
    return status;
}

wp_status wp_copy_share(const char *folder, const wp_manifest *share, wp_inventory *to,
                        uint64_t *moved_bytes, wp_error *error) {
    wp_path final;
    WP_TRY(wp_path_join(&final, to->run.path, wp_path_name(folder), error));
    WP_TRY(wp_chunks_verify(folder, folder, share, NULL, 0, 1, to->progress.io, error));
    return put_data(WP_LOCAL(folder), share, true, to,
                    &(wp_store_folder){to->run.store, final.text, .progress = &to->progress},
                    &(wp_path){""}, moved_bytes, error);
}

static wp_status carry_alone(const wp_cargo *cargo, wp_error *error) {
    const char *source = cargo->from->folder.path;
    const wp_io *io = cargo->to->progress.io;
    bool is_local = cargo->target->store->is_local;
    WP_TRY(is_local ? WP_OK
                    : wp_chunks_verify(source, source, cargo->manifest, NULL, 0, 1, io, error));
    WP_TRY(put_data(&cargo->from->folder, cargo->manifest, false, cargo->to, cargo->target,
                    cargo->draft, cargo->moved_bytes, error));
    return is_local ? wp_chunks_verify(cargo->draft->text, source, cargo->manifest, NULL, 0, 1, io,
                                       error)
                    : WP_OK;
}

/* Whether any of the notes go with a copy. Damage does not: it belongs to the old one. */
static bool keep_portable(wp_notes *notes) {
    notes->damage = NULL;
    return notes->sets_pin || notes->metric_count;
}

/* They are read again, because a pin may have come during a long copy. */
static wp_status put_notes(const wp_inventory_item *from, const wp_inventory *to,
                           const wp_store_folder *draft, wp_error *error) {
    wp_arena arena = {0};
    wp_notes notes;
    wp_status status = wp_notes_load(&from->folder, &arena, &notes, error);
    if (status == WP_CORRUPT) {
        wp_inventory_say(to, WP_DAMAGE, "%s The checkpoint is %s without it.", error->message,
                         verb_for(to));
        status = WP_OK;
    } else if (status == WP_OK && keep_portable(&notes)) {
        status = wp_notes_update(draft, &notes, error);
    }
    wp_arena_free(&arena);
    return status;
}

/* A trimmed checkpoint that gives way to the whole one hands its notes on, and is not kept. */
static bool gives_way(const wp_inventory_item *from, wp_inventory_item *to) {
    return to && wp_item_describe(to, NULL) == WP_OK && to->found.summary.about.trimmed_to &&
           !from->found.summary.about.trimmed_to &&
           wp_hash_equal(to->found.summary.origin, from->found.summary.origin);
}

static wp_status copy_files(const wp_carrier *carrier, const wp_inventory_item *from,
                            wp_inventory *to, uint64_t *moved_bytes, wp_error *error) {
    wp_status status = WP_OK;
    const wp_store *store = to->run.store;
    wp_inventory_item *in_the_way = wp_inventory_find(to, from->entry->name.text);
    bool restores = store->is_local && gives_way(from, in_the_way);
    wp_path final;
    wp_path draft = {""};
    wp_path aside = {""};
    const wp_store_folder target = {store, final.text, &to->progress,
                                    in_the_way ? in_the_way->entry : NULL};
    loaded_manifest manifest = {0};
    wp_cargo cargo = {from, &manifest.parsed, to, &target, .draft = &draft};
    cargo.moved_bytes = moved_bytes;
    WP_CHECK(wp_path_join(&final, to->run.path, from->entry->name.text, error));
    WP_CHECK(load_manifest(from, &manifest, error));
    WP_CHECK(carrier ? carrier->carry(carrier->context, &cargo, error)
                     : carry_alone(&cargo, error));
    /* With the listing, a notes.json of the user's that is still there is seen, and left alone. */
    WP_CHECK(put_notes(from, to,
                       &(wp_store_folder){store, draft.text, &to->progress, target.listed}, error));
    WP_CHECK(restores ? put_notes(in_the_way, to, WP_LOCAL(draft.text), error) : WP_OK);
    status = store->commit(&target, draft.text, &manifest.text, &aside, error);
done:
    if (status == WP_OK && restores && *aside.text) {
        (void)store->remove(WP_LOCAL(aside.text), &in_the_way->found.summary, &(wp_path){""}, NULL);
    } else if (*aside.text) {
        wp_inventory_say(to, WP_WARNING,
                         "The mirror's copy replaces %s. The damaged one is now %s.", final.text,
                         aside.text);
    }
    if (status != WP_OK && *draft.text && store->discard) {
        store->discard(draft.text);
    }
    to->progress.done_bytes = to->progress.total_bytes = 0;
    free_manifest(&manifest);
    return status;
}

static wp_mirrored nothing_moved(const wp_inventory_item *item) {
    return (wp_mirrored){item->entry->name.text, item->entry->step,
                         .size_bytes = item->found.summary.about.size_bytes};
}

wp_status wp_copy_by(const wp_carrier *carrier, wp_inventory_item *from, wp_inventory *to,
                     wp_mirrored *result, wp_error *error) {
    wp_description *found = &from->found;
    wp_commit_state state = WP_STATE_GONE;
    wp_error problem;
    *result = nothing_moved(from);
    if (found->status != WP_OK) {
        return WP_FAIL(error, found->status, "%s", found->summary.about.damage);
    }
    wp_status status = copy_files(carrier, from, to, &result->moved_bytes, &problem);
    if (status == WP_CORRUPT && wp_checkpoint_was_revised(&from->folder, found->summary.seal)) {
        return WP_FAIL(error, WP_NOT_FOUND, "%s was cut down while it was being read.",
                       from->folder.path);
    }
    if (status == WP_CORRUPT) {
        WP_TRY(wp_description_set_damage(found, &problem, &from->arena, error));
    }
    /* It may be the target that is gone, which is no reason to go on with the next checkpoint. */
    if (status == WP_NOT_FOUND && from->folder.store->is_local &&
        (from->folder.store->state(&from->folder, &state, NULL) != WP_OK ||
         state == WP_STATE_COMMITTED)) {
        problem.status = WP_STORAGE;
    }
    return status == WP_OK ? WP_OK : wp_error_copy(error, &problem);
}

wp_status wp_copy(wp_inventory_item *from, wp_inventory *to, wp_mirrored *result, wp_error *error) {
    return wp_copy_by(NULL, from, to, result, error);
}

/* Invariant 3. One that cannot be read may be anything, so it must be one that can be set aside. */
static wp_status find_same(const wp_inventory_item *from, const wp_inventory *to,
                           wp_inventory_item **same, wp_error *error) {
    wp_counterparts there;
    bool is_local = to->run.store->is_local;
    WP_TRY(wp_inventory_counterparts(to, from, &there, error));
    if (there.unreadable && !is_local) {
        return WP_FAIL(error, WP_EXISTS, "%s Delete it from the bucket to make way for %s.",
                       there.unreadable->found.summary.about.damage, from->folder.path);
    }
    if (there.unreadable && there.unreadable->found.status == WP_TOO_NEW) {
        return WP_FAIL(error, WP_TOO_NEW, "%s", there.unreadable->found.summary.about.damage);
    }
    if (there.rival) {
        return WP_FAIL(error, WP_EXISTS,
                       "%s was not %s: %s is a different checkpoint with the same number, so the "
                       "run was continued in two places.%s",
                       from->folder.path, verb_for(to), there.rival->folder.path,
                       is_local ? " Pull into another folder." : "");
    }
    *same = there.same;
    return WP_OK;
}

static wp_status verify(wp_inventory_item *item, wp_error *error) {
    const char *path = item->folder.path;
    loaded_manifest manifest = {0};
    wp_status status = load_manifest(item, &manifest, error);
    if (status == WP_OK) {
        status = wp_chunks_verify(path, path, &manifest.parsed, NULL, 0, 1,
                                  item->folder.progress->io, error);
    }
    free_manifest(&manifest);
    item->state = status == WP_OK ? WP_ITEM_VERIFIED : item->state;
    return status == WP_CORRUPT || status == WP_NOT_FOUND ? WP_OK : status;
}

wp_status wp_copy_if_missing_by(const wp_carrier *carrier, wp_inventory_item *from,
                                wp_inventory *to, wp_mirrored *result, wp_error *error) {
    wp_inventory_item *same = NULL;
    bool is_local = to->run.store->is_local;
    *result = nothing_moved(from);
    WP_TRY(find_same(from, to, &same, error));
    WP_TRY(same && is_local ? verify(same, error) : WP_OK);
    result->was_present = same && is_sound(same) && !gives_way(from, same);
    if (result->was_present) {
        return WP_OK;
    }
    WP_TRY(wp_copy_by(carrier, from, to, result, error));
    WP_TRY(wp_inventory_refresh(to, error));
    WP_TRY(find_same(from, to, &same, error));
    if (same && is_local) {
        same->state = WP_ITEM_VERIFIED;
    }
    return same && is_sound(same)
               ? WP_OK
               : WP_FAIL(error, WP_STORAGE, "%s was %s, but %s does not list it whole.",
                         from->folder.path, verb_for(to), to->run.path);
}

wp_status wp_copy_if_missing(wp_inventory_item *from, wp_inventory *to, wp_mirrored *result,
                             wp_error *error) {
    return wp_copy_if_missing_by(NULL, from, to, result, error);
}

static wp_status carry_notes(wp_inventory_item *from, wp_inventory_item *to, bool *changed,
                             wp_error *error) {
    wp_arena arena = {0};
    wp_notes notes;
    bool differ = false;
    wp_status status = wp_notes_load(&from->folder, &arena, &notes, error);
    if (status != WP_OK || !keep_portable(&notes)) {
        status = status == WP_CORRUPT ? WP_OK : status;
        goto done;
    }
    WP_CHECK(wp_item_describe(to, error));
    WP_CHECK(wp_notes_would_change(&to->found, &notes, &differ, error));
    WP_CHECK(differ ? wp_item_describe(from, error) : WP_OK);
    if (differ && to->found.summary.file_count &&
        wp_hash_equal(from->found.summary.origin, to->found.summary.origin)) {
        *changed = true;
        status = wp_notes_update(&to->folder, &notes, error);
    }
done:
    wp_arena_free(&arena);
    return status;
}

wp_status wp_copy_notes(wp_inventory_item *from, size_t count, wp_inventory *to, wp_error *error) {
    bool changed = false;
    for (size_t i = 0; i < count; i++) {
        wp_inventory_item *there = wp_inventory_find(to, from[i].entry->name.text);
        WP_TRY(wp_item_is_whole(there) ? carry_notes(&from[i], there, &changed, error) : WP_OK);
    }
    return changed && !to->run.store->is_local ? wp_inventory_refresh(to, error) : WP_OK;
}
