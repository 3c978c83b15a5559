#include "store/layout.h"

#include "base/error.h"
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
static bool parse_slot(const char *name, wp_slot *slot) {
    char *rest = NULL;
    if (name[0] < '0' || name[0] > '9' || strlen(name) >= sizeof slot->name.text) {
        return false;
    }
    *slot = (wp_slot){.kind = WP_SLOT_UNFINISHED, .commit = strtoull(name, &rest, 10)};
    slot->name = wp_name_unfinished(slot->commit);
    if (strncmp(rest, "-step-", 6) == 0) {
        slot->step = strtoll(rest + 6, &rest, 10);
        slot->name = wp_name_checkpoint(slot->commit, slot->step);
        slot->kind = *rest ? WP_SLOT_DELETING : WP_SLOT_NAMED;
        size_t size = strlen(slot->name.text);
        (void)snprintf(slot->name.text + size, sizeof slot->name.text - size, "%s",
                       *rest ? WP_DELETING : "");
    }
    return slot->commit > 0 && slot->commit <= WP_MAX_COMMIT && slot->step >= 0 &&
           strcmp(name, slot->name.text) == 0;
}

bool wp_name_parse(const char *name, uint64_t *commit, int64_t *step) {
    wp_slot slot;
    if (!parse_slot(name, &slot) || slot.kind != WP_SLOT_NAMED) {
        return false;
    }
    *commit = slot.commit;
    *step = slot.step;
    return true;
}

static int compare_slots(const void *left, const void *right) {
    const wp_slot *a = left;
    const wp_slot *b = right;
    if (a->commit != b->commit) {
        return a->commit < b->commit ? -1 : 1;
    }
    return (a->step > b->step) - (a->step < b->step);
}

wp_status wp_slots_list(const char *directory, wp_slots *out, wp_error *error) {
    wp_status status = WP_OK;
    wp_folder_names names;
    *out = (wp_slots){0};
    WP_CHECK(wp_folder_list(directory, &names, error));
    out->items = calloc(names.count + 1, sizeof *out->items);
    if (!out->items) {
        WP_CHECK(WP_OUT_OF_MEMORY(error));
    }
    for (size_t i = 0; i < names.count; i++) {
        const char *name = names.names[i];
        out->count += parse_slot(name, &out->items[out->count]);
        out->is_run = out->is_run || out->count || strcmp(name, WP_LOCK_NAME) == 0;
        out->is_checkpoint = out->is_checkpoint || wp_is_data_file_name(name);
        out->has_manifest = out->has_manifest || strcmp(name, WP_MANIFEST_NAME) == 0;
    }
    qsort(out->items, out->count, sizeof *out->items, compare_slots);
    out->last_commit = out->count ? out->items[out->count - 1].commit : 0;
done:
    wp_folder_names_free(&names);
    return status;
}

void wp_slots_free(wp_slots *slots) {
    free(slots->items);
    *slots = (wp_slots){0};
}

wp_status wp_checkpoint_standing(const char *folder, wp_standing *out, wp_error *error) {
    /* A commit may rename the manifest between two looks, so it is looked for twice. */
    static const struct {
        const char *name;
        wp_standing standing;
    } signs[] = {{WP_MANIFEST_NAME, WP_STANDING_COMMITTED},
                 {WP_MANIFEST_NAME WP_UNFINISHED, WP_STANDING_UNFINISHED},
                 {WP_MANIFEST_NAME, WP_STANDING_COMMITTED},
                 {".", WP_STANDING_BARE}};
    *out = WP_STANDING_GONE;
    for (size_t i = 0; i < WP_COUNT(signs) && *out == WP_STANDING_GONE; i++) {
        wp_path_facts facts;
        WP_TRY(wp_path_inspect_in(folder, signs[i].name, &facts, error));
        *out = facts.kind == WP_PATH_MISSING ? WP_STANDING_GONE : signs[i].standing;
    }
    return WP_OK;
}
