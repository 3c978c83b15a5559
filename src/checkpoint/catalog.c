#include "checkpoint/catalog.h"

#include "base/error.h"
#include "os/file.h"
#include "store/node.h"

#include <inttypes.h>
#include <stdlib.h>

wp_status wp_checkpoint_lacks(const wp_store_folder *folder, const char *name, wp_error *error) {
    wp_commit_state state = WP_STATE_GONE;
    WP_TRY(folder->store->state(folder, &state, error));
    if (state == WP_STATE_GONE) {
        return WP_FAIL(error, WP_NOT_FOUND, "%s was deleted while it was being read.",
                       folder->path);
    }
    if (state == WP_STATE_UNFINISHED ||
        (state == WP_STATE_COMMITTED && strcmp(name, WP_MANIFEST_NAME) == 0)) {
        return WP_FAIL(error, WP_NOT_FOUND, "%s is a save that was not finished.", folder->path);
    }
    if (folder->store->is_local && wp_is_on_another_node(folder->path, name)) {
        return wp_explain_other_node(folder->path, name, error);
    }
    return WP_FAIL(error, WP_CORRUPT, "%s is damaged: %s is missing.", folder->path, name);
}

wp_status wp_checkpoint_check_size(const char *folder, const char *name, uint64_t size_bytes,
                                   uint64_t expected_bytes, wp_error *error) {
    if (size_bytes == expected_bytes) {
        return WP_OK;
    }
    return WP_FAIL(error, WP_CORRUPT,
                   "%s is damaged: %s is %s (%" PRIu64 " bytes instead of %" PRIu64 ").", folder,
                   name, size_bytes < expected_bytes ? "truncated" : "too long", size_bytes,
                   expected_bytes);
}

wp_status wp_manifest_load(const wp_store_folder *folder, wp_path *path, wp_buffer *out,
                           wp_error *error) {
    WP_TRY(wp_path_join(path, folder->path, WP_MANIFEST_NAME, error));
    wp_status status =
        folder->store->load(folder, WP_MANIFEST_NAME, WP_MANIFEST_LIMIT_BYTES, out, error);
    if (status == WP_UNSUPPORTED) {
        return WP_FAIL(error, WP_CORRUPT, "%s is damaged: it is not a manifest.", path->text);
    }
    return status == WP_NOT_FOUND ? wp_checkpoint_lacks(folder, WP_MANIFEST_NAME, error) : status;
}

wp_status wp_manifest_open(const char *folder, int rank, wp_manifest *out, wp_error *error) {
    wp_buffer text = {0};
    wp_path label;
    *out = (wp_manifest){0};
    wp_status status = wp_manifest_load(WP_LOCAL(folder), &label, &text, error);
    if (status == WP_OK) {
        status = wp_manifest_read(text.data, text.size, label.text, rank, out, error);
    }
    wp_buffer_free(&text);
    return status;
}

bool wp_checkpoint_was_revised(const wp_store_folder *folder, wp_hash seal) {
    wp_buffer text = {0};
    wp_path label;
    wp_hash now = seal;
    bool is_read = folder->store->is_local && !wp_hash_equal(seal, (wp_hash){0}) &&
                   wp_manifest_load(folder, &label, &text, &(wp_error){0}) == WP_OK &&
                   wp_envelope_open(wp_buffer_string(&text), text.size, label.text, &(size_t){0},
                                    &now, NULL) == WP_OK;
    wp_buffer_free(&text);
    return is_read && !wp_hash_equal(now, seal);
}

static wp_status name_checkpoint(wp_checkpoint *checkpoint, const char *folder, bool trust_step,
                                 wp_arena *arena, wp_error *error) {
    int64_t step = 0;
    /* The name orders a run, so that a checkpoint can be copied in under a new number. */
    if (wp_name_parse(wp_path_name(folder), &checkpoint->commit, &step) && trust_step) {
        checkpoint->step = step;
    }
    checkpoint->reason = "";
    checkpoint->path = wp_arena_text(arena, folder);
    return checkpoint->path ? WP_OK : WP_OUT_OF_MEMORY(error);
}

static wp_status add_notes(const wp_store_folder *folder, wp_arena *arena, wp_description *found,
                           wp_error *error) {
    wp_error problem;
    WP_TRY(name_checkpoint(&found->summary.about, folder->path, false, arena, error));
    wp_status status = wp_notes_load(folder, arena, &found->notes, &problem);
    found->notes_unreadable = status == WP_CORRUPT;
    if (found->notes_unreadable) {
        /* The weights are still good, but a pin may be lost: as damage, it is never pruned. */
        found->notes = (wp_notes){.damage = wp_arena_text(arena, problem.message)};
        WP_TRY(found->notes.damage ? WP_OK : WP_OUT_OF_MEMORY(error));
    } else if (status != WP_OK) {
        return wp_error_copy(error, &problem);
    }
    return wp_notes_apply(&found->summary.about, &found->notes, arena, error);
}

wp_status wp_checkpoint_complete(wp_checkpoint *checkpoint, const wp_store_folder *folder,
                                 wp_arena *arena, wp_error *error) {
    wp_description found = {.summary.about = *checkpoint};
    WP_TRY(add_notes(folder, arena, &found, error));
    *checkpoint = found.summary.about;
    return WP_OK;
}

wp_status wp_catalog_append(wp_catalog *catalog, wp_summary **out, wp_error *error) {
    WP_TRY(WP_RESERVE(catalog->items, catalog->capacity, catalog->count + 1, error));
    *out = wp_arena_allocate(&catalog->arena, 1, sizeof **out);
    if (!*out) {
        return WP_OUT_OF_MEMORY(error);
    }
    catalog->items[catalog->count++] = &(*out)->about;
    return WP_OK;
}

wp_status wp_catalog_add(wp_catalog *catalog, const wp_summary *summary, wp_error *error) {
    wp_summary *added = NULL;
    WP_TRY(wp_catalog_append(catalog, &added, error));
    *added = *summary;
    return WP_OK;
}

static wp_status check_files(const wp_store_folder *folder, wp_summary *summary, wp_error *error) {
    wp_status first = WP_OK;
    for (size_t i = 0; i < summary->file_count; i++) {
        wp_file_size *file = &summary->files[i];
        wp_path_facts facts;
        WP_TRY(folder->store->inspect(folder, file->name, &facts, error));
        file->inode = facts.inode;
        if (facts.kind == WP_PATH_MISSING && folder->store->is_local &&
            wp_is_on_another_node(folder->path, file->name)) {
            summary->about.files_elsewhere++;
        } else if (first == WP_OK && facts.kind != WP_PATH_FILE) {
            first = wp_checkpoint_lacks(folder, file->name, error);
        } else if (first == WP_OK) {
            first = wp_checkpoint_check_size(folder->path, file->name, facts.size_bytes,
                                             file->size_bytes, error);
        }
    }
    return first;
}

static wp_status read_description(const wp_store_folder *folder, wp_arena *arena,
                                  wp_description *out, wp_error *error) {
    wp_buffer text = {0};
    wp_path path;
    wp_status status = wp_manifest_load(folder, &path, &text, error);
    if (status == WP_OK) {
        status = wp_summary_read(wp_buffer_string(&text), text.size, path.text, arena,
                                 &out->summary, error);
    }
    wp_buffer_free(&text);
    if (status != WP_OK) {
        out->summary = (wp_summary){0};
        return status;
    }
    WP_TRY(add_notes(folder, arena, out, error));
    return check_files(folder, &out->summary, error);
}

wp_status wp_description_set_damage(wp_description *found, const wp_error *damage, wp_arena *arena,
                                    wp_error *error) {
    const char *cause = wp_arena_text(arena, damage->message);
    WP_TRY(cause ? WP_OK : WP_OUT_OF_MEMORY(error));
    found->status = damage->status;
    found->summary.about.damage = cause;
    return WP_OK;
}

wp_status wp_describe(const wp_store_folder *folder, wp_arena *arena, wp_description *out,
                      wp_error *error) {
    wp_checkpoint *about = &out->summary.about;
    wp_error problem;
    *out = (wp_description){0};
    wp_status status = read_description(folder, arena, out, &problem);
    if (status == WP_CORRUPT && wp_checkpoint_was_revised(folder, out->summary.seal)) {
        status = read_description(folder, arena, out, &problem);
    }
    if (status != WP_OK && wp_error_is_archived(&problem)) {
        about->archived = true;
        return about->path ? WP_OK : name_checkpoint(about, folder->path, true, arena, error);
    }
    if (status != WP_CORRUPT && status != WP_TOO_NEW) {
        return status == WP_OK ? WP_OK : wp_error_copy(error, &problem);
    }
    WP_TRY(wp_description_set_damage(out, &problem, arena, error));
    return about->path ? WP_OK : name_checkpoint(about, folder->path, true, arena, error);
}

wp_status wp_catalog_add_checkpoint(wp_catalog *catalog, const char *folder, wp_error *error) {
    wp_description found;
    wp_error problem;
    wp_status status = wp_describe(WP_LOCAL(folder), &catalog->arena, &found, &problem);
    if (status != WP_OK) {
        return status == WP_NOT_FOUND ? WP_OK : wp_error_copy(error, &problem);
    }
    return wp_catalog_add(catalog, &found.summary, error);
}

/* A listing can fall between the commit of one checkpoint and the deletion of the one before it.
 * So an empty result holds only if the folder did not move on meanwhile. */
static wp_status list_again(const char *directory, wp_run_entries *entries, bool *moved,
                            wp_error *error) {
    wp_run_entries again;
    wp_status status = wp_run_entries_list(directory, &again, error);
    *moved = again.count != entries->count;
    for (size_t i = 0; !*moved && i < again.count; i++) {
        *moved = strcmp(again.items[i].name.text, entries->items[i].name.text) != 0;
    }
    wp_run_entries_free(entries);
    *entries = again;
    return status;
}

wp_status wp_catalog_add_run(wp_catalog *catalog, const char *directory, wp_error *error) {
    wp_status status = WP_OK;
    wp_run_entries entries;
    wp_path folder;
    size_t before = catalog->count;
    WP_CHECK(wp_run_entries_list(directory, &entries, error));
    for (bool moved = true; moved;) {
        for (size_t i = 0; i < entries.count; i++) {
            if (entries.items[i].kind == WP_ENTRY_NAMED) {
                WP_CHECK(wp_path_join(&folder, directory, entries.items[i].name.text, error));
                WP_CHECK(wp_catalog_add_checkpoint(catalog, folder.text, error));
            }
        }
        moved = false;
        if (catalog->count == before) {
            WP_CHECK(list_again(directory, &entries, &moved, error));
        }
    }
done:
    wp_run_entries_free(&entries);
    return status;
}

wp_status wp_catalog_check_one_run(const wp_catalog *catalog, const char *directory,
                                   wp_error *error) {
    const wp_checkpoint *last = NULL;
    for (size_t i = 0; i < catalog->count; i++) {
        const wp_checkpoint *one = catalog->items[i];
        if (last && *one->run_id && strcmp(one->run_id, last->run_id) != 0) {
            return WP_FAIL(error, WP_EXISTS,
                           "%s holds checkpoints of two runs, such as %s and %s. Move those of one "
                           "run to another folder; `waypost ls` tells them apart.",
                           directory, wp_path_name(last->path), wp_path_name(one->path));
        }
        last = *one->run_id ? one : last;
    }
    return WP_OK;
}

void wp_catalog_free(wp_catalog *catalog) {
    free((void *)catalog->items);
    wp_arena_free(&catalog->arena);
    *catalog = (wp_catalog){0};
}

static wp_status find_in(const char *directory, const wp_run_entries *entries, const int64_t *step,
                         wp_path *out, bool *found, wp_error *error) {
    for (size_t i = entries->count; i > 0 && !*found; i--) {
        const wp_run_entry *entry = &entries->items[i - 1];
        wp_commit_state state = WP_STATE_GONE;
        if (entry->kind == WP_ENTRY_NAMED && (!step || entry->step == *step)) {
            WP_TRY(wp_path_join(out, directory, entry->name.text, error));
            WP_TRY(wp_commit_state_find(out->text, &state, error));
        }
        *found = state == WP_STATE_COMMITTED || state == WP_STATE_NO_MANIFEST;
    }
    return WP_OK;
}

wp_status wp_run_explain_absence(const char *directory, const wp_run_entries *entries,
                                 const int64_t *step, wp_error *error) {
    enum { SHOWN = 8 };
    if (!step) {
        return WP_FAIL(error, WP_NOT_FOUND, "%s holds no checkpoint yet.", directory);
    }
    wp_error_set(error, WP_NOT_FOUND, "%s holds no checkpoint of step %" PRId64 ".", directory,
                 *step);
    size_t shown = 0;
    for (size_t i = entries->count; i > 0 && shown < SHOWN; i--) {
        if (entries->items[i - 1].kind == WP_ENTRY_NAMED) {
            wp_error_append(error, "%s%" PRId64, shown++ ? ", " : " Its latest steps are ",
                            entries->items[i - 1].step);
        }
    }
    wp_error_append(error, "%s", shown ? "." : "");
    return WP_NOT_FOUND;
}

wp_status wp_run_find(const char *directory, const int64_t *step, wp_path *out, wp_error *error) {
    wp_status status = WP_OK;
    wp_run_entries entries;
    bool found = false;
    WP_CHECK(wp_run_entries_list(directory, &entries, error));
    for (bool moved = true; moved && !found;) {
        WP_CHECK(find_in(directory, &entries, step, out, &found, error));
        if (!found) {
            WP_CHECK(list_again(directory, &entries, &moved, error));
        }
    }
    status = found ? WP_OK : wp_run_explain_absence(directory, &entries, step, error);
done:
    wp_run_entries_free(&entries);
    return status;
}

/* Other tools write a manifest.json too. */
static wp_status has_our_manifest(const char *folder, bool *ours, wp_error *error) {
    static const char opening[] = "{\"waypost\":";
    char start[sizeof opening - 1] = {0};
    wp_status status =
        wp_file_read_start(folder, WP_MANIFEST_NAME, start, &(size_t){sizeof start}, error);
    *ours = memcmp(start, opening, sizeof start) == 0;
    return status == WP_UNSUPPORTED ? WP_OK : status;
}

wp_status wp_place_identify(const char *path, wp_place *out, wp_error *error) {
    wp_status status = WP_OK;
    wp_path_facts facts;
    wp_run_entries entries;
    *out = WP_PLACE_OTHER;
    WP_TRY(wp_path_inspect(path, &facts, error));
    if (facts.kind != WP_PATH_FOLDER) {
        return WP_OK;
    }
    WP_CHECK(wp_run_entries_list(path, &entries, error));
    /* In a run, a file with a data file's name is the user's. */
    bool checkpoint = entries.is_checkpoint && !entries.is_run;
    if (!checkpoint && entries.has_manifest) {
        WP_CHECK(has_our_manifest(path, &checkpoint, error));
    }
    if (entries.is_run && !checkpoint) {
        *out = WP_PLACE_RUN;
    } else if (checkpoint || wp_has_checkpoint_name(path)) {
        *out = WP_PLACE_CHECKPOINT;
    }
done:
    wp_run_entries_free(&entries);
    return status;
}
