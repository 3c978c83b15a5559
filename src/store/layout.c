#include "store/layout.h"

#include "base/checked.h"
#include "base/error.h"
#include "format/journal.h"
#include "format/manifest.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

wp_name wp_name_checkpoint(uint64_t commit, int64_t step) {
    wp_name name;
    (void)snprintf(name.text, sizeof name.text, "%06" PRIu64 "-step-%" PRId64, commit, step);
    return name;
}

wp_name wp_name_unfinished(uint64_t commit) {
    wp_name name;
    (void)snprintf(name.text, sizeof name.text, "%06" PRIu64 WP_UNFINISHED, commit);
    return name;
}

wp_name wp_name_data_file(int rank, int world_size, size_t index) {
    wp_name name;
    if (world_size > 1) {
        (void)snprintf(name.text, sizeof name.text, "data-%05d-%05zu.safetensors", rank, index + 1);
    } else {
        (void)snprintf(name.text, sizeof name.text, "data-%05zu.safetensors", index + 1);
    }
    return name;
}

wp_name wp_name_part(int rank) {
    wp_name name;
    (void)snprintf(name.text, sizeof name.text, "part-%05d" WP_UNFINISHED, rank);
    return name;
}

wp_name wp_name_journal_segment(uint64_t index) {
    wp_name name;
    (void)snprintf(name.text, sizeof name.text, WP_JOURNAL_NAME "-%06" PRIu64, index);
    return name;
}

bool wp_name_is_ours(const char *name) {
    if (strncmp(name, "part-", 5) == 0) {
        const char *rest = name + 5 + strspn(name + 5, "0123456789");
        return strncmp(rest, WP_UNFINISHED, strlen(WP_UNFINISHED)) == 0;
    }
    return wp_is_data_file_name(name) || strcmp(name, WP_MANIFEST_NAME) == 0 ||
           strcmp(name, WP_MANIFEST_NAME WP_UNFINISHED) == 0 || strcmp(name, WP_NOTES_NAME) == 0 ||
           strcmp(name, WP_NOTES_NAME WP_UNFINISHED) == 0;
}

/* Only the exact spelling that Waypost writes counts: "12-step-5" is the user's. */
static bool parse_entry(const char *name, wp_run_entry *entry) {
    char *rest = NULL;
    if (name[0] < '0' || name[0] > '9' || strlen(name) >= sizeof entry->name.text) {
        return false;
    }
    *entry = (wp_run_entry){.kind = WP_ENTRY_UNFINISHED, .commit = strtoull(name, &rest, 10)};
    entry->name = wp_name_unfinished(entry->commit);
    if (strncmp(rest, "-step-", 6) == 0) {
        entry->step = strtoll(rest + 6, &rest, 10);
        entry->name = wp_name_checkpoint(entry->commit, entry->step);
        entry->kind = *rest ? WP_ENTRY_DELETING : WP_ENTRY_NAMED;
        size_t size = strlen(entry->name.text);
        (void)snprintf(entry->name.text + size, sizeof entry->name.text - size, "%s",
                       *rest ? WP_DELETING : "");
    }
    return entry->commit > 0 && entry->commit <= WP_MAX_COMMIT && entry->step >= 0 &&
           strcmp(name, entry->name.text) == 0;
}

bool wp_name_parse(const char *name, uint64_t *commit, int64_t *step) {
    wp_run_entry entry;
    if (!parse_entry(name, &entry) || entry.kind != WP_ENTRY_NAMED) {
        return false;
    }
    *commit = entry.commit;
    *step = entry.step;
    return true;
}

bool wp_has_checkpoint_name(const char *path) {
    return wp_name_parse(wp_path_name(path), &(uint64_t){0}, &(int64_t){0});
}

int wp_run_entry_compare(const void *left, const void *right) {
    const wp_run_entry *a = left;
    const wp_run_entry *b = right;
    return a->commit != b->commit ? WP_ORDER(a->commit, b->commit) : WP_ORDER(a->step, b->step);
}

void wp_run_entries_sort(wp_run_entries *entries) {
    qsort(entries->items, entries->count, sizeof *entries->items, wp_run_entry_compare);
    entries->last_commit = entries->count ? entries->items[entries->count - 1].commit : 0;
}

wp_status wp_run_entries_list(const char *directory, wp_run_entries *out, wp_error *error) {
    return wp_run_entries_list_from(directory, 0, out, error);
}

wp_status wp_run_entries_list_from(const char *directory, uint64_t commit, wp_run_entries *out,
                                   wp_error *error) {
    wp_status status = WP_OK;
    wp_folder_names names;
    *out = (wp_run_entries){0};
    WP_CHECK(wp_folder_list_from(directory, commit, &names, error));
    out->items = calloc(names.count + 1, sizeof *out->items);
    if (!out->items) {
        WP_CHECK(WP_OUT_OF_MEMORY(error));
    }
    for (size_t i = 0; i < names.count; i++) {
        const char *name = names.names[i];
        out->count += parse_entry(name, &out->items[out->count]);
        out->is_run = out->is_run || out->count || strcmp(name, WP_LOCK_NAME) == 0;
        out->is_checkpoint = out->is_checkpoint || wp_is_data_file_name(name);
        out->has_manifest = out->has_manifest || strcmp(name, WP_MANIFEST_NAME) == 0;
    }
    wp_run_entries_sort(out);
done:
    wp_folder_names_free(&names);
    return status;
}

void wp_run_entries_free(wp_run_entries *entries) {
    free(entries->items);
    wp_arena_free(&entries->arena);
    *entries = (wp_run_entries){0};
}

wp_status wp_commit_state_find(const char *folder, wp_commit_state *out, wp_error *error) {
    /* A commit may rename the manifest between two looks, so it is looked for twice. */
    static const struct {
        const char *name;
        wp_commit_state state;
    } signs[] = {{WP_MANIFEST_NAME, WP_STATE_COMMITTED},
                 {WP_MANIFEST_NAME WP_UNFINISHED, WP_STATE_UNFINISHED},
                 {WP_MANIFEST_NAME, WP_STATE_COMMITTED},
                 {".", WP_STATE_NO_MANIFEST}};
    *out = WP_STATE_GONE;
    for (size_t i = 0; i < WP_COUNT(signs) && *out == WP_STATE_GONE; i++) {
        wp_path_facts facts;
        WP_TRY(wp_path_inspect_in(folder, signs[i].name, &facts, error));
        *out = facts.kind == WP_PATH_MISSING ? WP_STATE_GONE : signs[i].state;
    }
    return WP_OK;
}
