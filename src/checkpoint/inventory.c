#include "checkpoint/inventory.h"

#include "base/error.h"
#include "checkpoint/followers.h"
#include "policy/retention.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

void wp_inventory_say(const wp_inventory *inventory, wp_level level, const char *format, ...) {
    if (inventory->say) {
        char message[sizeof(wp_error)];
        va_list arguments;
        va_start(arguments, format);
        (void)vsnprintf(message, sizeof message, format, arguments);
        va_end(arguments);
        inventory->say(inventory->context, level, message);
    }
}

static bool is_zero(wp_hash hash) {
    return wp_hash_equal(hash, (wp_hash){0});
}

static int compare_with_item(const void *entry, const void *item) {
    return wp_run_entry_compare(entry, ((const wp_inventory_item *)item)->entry);
}

wp_inventory_item *wp_inventory_find(const wp_inventory *inventory, const char *name) {
    wp_run_entry key = {0};
    return inventory->count && wp_name_parse(name, &key.commit, &key.step)
               ? bsearch(&key, inventory->items, inventory->count, sizeof *inventory->items,
                         compare_with_item)
               : NULL;
}

wp_inventory_item *wp_inventory_newest(const wp_inventory *inventory) {
    for (size_t i = inventory->count; i-- > 0;) {
        if (wp_item_is_whole(&inventory->items[i])) {
            return &inventory->items[i];
        }
    }
    return NULL;
}

/* Takes over what is known of the checkpoint, if the store can tell that it is unchanged. */
static wp_status add_item(wp_inventory *next, const wp_run_entry *entry, wp_inventory *before,
                          wp_error *error) {
    wp_inventory_item *item = &next->items[next->count++];
    wp_inventory_item *old = wp_inventory_find(before, entry->name.text);
    wp_commit_state state = WP_STATE_GONE;
    wp_path path;
    WP_TRY(wp_path_join(&path, before->run.path, entry->name.text, error));
    item->entry = entry;
    item->folder =
        (wp_store_folder){before->run.store, wp_arena_text(&next->entries.arena, path.text),
                          &before->progress, entry};
    WP_TRY(item->folder.path ? WP_OK : WP_OUT_OF_MEMORY(error));
    /* One that cannot be looked into may be whole, and fails only those who go on to read it. */
    bool unknown = item->folder.store->state(&item->folder, &state, NULL) != WP_OK;
    item->state = unknown || state >= WP_STATE_NO_MANIFEST ? WP_ITEM_LISTED : WP_ITEM_UNFINISHED;
    if (old && old->state == WP_ITEM_DESCRIBED && !is_zero(entry->version) &&
        wp_hash_equal(entry->version, old->entry->version)) {
        *item = (wp_inventory_item){entry, item->folder, old->state, old->found, old->arena};
        *old = (wp_inventory_item){old->entry, old->folder, .state = WP_ITEM_LISTED};
    }
    return WP_OK;
}

wp_status wp_inventory_refresh(wp_inventory *inventory, wp_error *error) {
    wp_status status = WP_OK;
    wp_inventory next = {0};
    inventory->run.progress = &inventory->progress;
    WP_CHECK(inventory->run.store->list(&inventory->run, &next.entries, error));
    next.items = calloc(next.entries.count + 1, sizeof *next.items);
    WP_CHECK(next.items ? WP_OK : WP_OUT_OF_MEMORY(error));
    for (size_t i = 0; i < next.entries.count; i++) {
        const wp_run_entry *entry = &next.entries.items[i];
        WP_CHECK(entry->kind == WP_ENTRY_NAMED ? add_item(&next, entry, inventory, error) : WP_OK);
    }
    wp_inventory_free(inventory);
    inventory->entries = next.entries;
    inventory->items = next.items;
    inventory->count = next.count;
    return WP_OK;
done:
    wp_inventory_free(&next);
    return status;
}

void wp_inventory_free(wp_inventory *inventory) {
    for (; inventory->count; inventory->count--) {
        wp_arena_free(&inventory->items[inventory->count - 1].arena);
    }
    free(inventory->items);
    inventory->items = NULL;
    wp_run_entries_free(&inventory->entries);
}

wp_status wp_item_describe(wp_inventory_item *item, wp_error *error) {
    if (item->state != WP_ITEM_LISTED) {
        return WP_OK;
    }
    wp_status status = wp_describe(&item->folder, &item->arena, &item->found, error);
    if (status == WP_OK) {
        item->state = WP_ITEM_DESCRIBED;
        return WP_OK;
    }
    item->found = (wp_description){0};
    item->state = status == WP_NOT_FOUND ? WP_ITEM_UNFINISHED : item->state;
    return status == WP_NOT_FOUND ? WP_OK : status;
}

wp_status wp_inventory_get(const wp_inventory *inventory, const char *name, wp_inventory_item **out,
                           wp_error *error) {
    *out = wp_inventory_find(inventory, name);
    WP_TRY(*out ? wp_item_describe(*out, error) : WP_OK);
    return wp_item_is_whole(*out) ? WP_OK
                                  : WP_FAIL(error, WP_NOT_FOUND, "%s holds no checkpoint %s.",
                                            inventory->run.path, name);
}

typedef struct selection {
    wp_inventory_item *items;
    const int64_t *step;
} selection;

static bool is_selected(const selection *chosen, size_t index) {
    const wp_inventory_item *item = &chosen->items[index];
    return wp_item_is_whole(item) && (!chosen->step || item->entry->step == *chosen->step);
}

static wp_status describe_selected(void *context, size_t index, void *scratch, wp_error *error) {
    (void)scratch;
    const selection *chosen = context;
    return is_selected(chosen, index) ? wp_item_describe(&chosen->items[index], error) : WP_OK;
}

wp_status wp_inventory_catalog(wp_inventory *inventory, const int64_t *step, wp_catalog *catalog,
                               wp_error *error) {
    selection chosen = {inventory->items, step};
    WP_TRY(
        wp_parallel_waiting(&(wp_work){describe_selected, &chosen, inventory->count,
                                       inventory->run.store->connections, 0, &inventory->progress},
                            error));
    for (size_t i = 0; i < inventory->count; i++) {
        WP_TRY(is_selected(&chosen, i)
                   ? wp_catalog_add(catalog, &inventory->items[i].found.summary, error)
                   : WP_OK);
    }
    return WP_OK;
}

wp_status wp_inventory_identity(const wp_inventory *inventory, wp_hash *out, wp_error *error) {
    *out = (wp_hash){0};
    for (size_t i = inventory->count; i-- > 0 && is_zero(*out);) {
        const wp_description *found = &inventory->items[i].found;
        WP_TRY(wp_item_describe(&inventory->items[i], error));
        if (found->status == WP_TOO_NEW) {
            return WP_FAIL(error, WP_TOO_NEW, "%s", found->summary.about.damage);
        }
        *out = found->summary.run;
    }
    return WP_OK;
}

wp_status wp_inventory_check_identity(const wp_inventory *inventory, wp_hash identity,
                                      const char *path, wp_error *error) {
    wp_hash there = {0};
    WP_TRY(is_zero(identity) ? WP_OK : wp_inventory_identity(inventory, &there, error));
    if (is_zero(there) || wp_hash_equal(there, identity)) {
        return WP_OK;
    }
    return WP_FAIL(error, WP_EXISTS,
                   "%s holds another run than %s does; its newest checkpoint is %s. Give each run "
                   "its own prefix, or use an empty folder to go on from the bucket's.",
                   inventory->run.path, path, wp_inventory_newest(inventory)->entry->name.text);
}

wp_status wp_inventory_counterparts(const wp_inventory *inventory, const wp_inventory_item *item,
                                    wp_counterparts *out, wp_error *error) {
    *out = (wp_counterparts){0};
    for (size_t i = 0; item->found.summary.file_count && i < inventory->count; i++) {
        wp_inventory_item *other = &inventory->items[i];
        bool same_number = other->entry->commit == item->entry->commit;
        WP_TRY(same_number ? wp_item_describe(other, error) : WP_OK);
        if (same_number && wp_item_is_whole(other)) {
            const wp_summary *there = &other->found.summary;
            bool by_name = there->about.archived && !there->file_count;
            bool same = by_name ? other->entry->step == item->entry->step
                                : wp_hash_equal(there->origin, item->found.summary.origin);
            *(!there->file_count && !by_name ? &out->unreadable
              : same                         ? &out->same
                                             : &out->rival) = other;
        }
    }
    return WP_OK;
}

/* A lock on one checkpoint must not keep the others from being deleted. */
static wp_status pass_refusal(wp_inventory *inventory, const wp_error *problem, wp_error *error) {
    if (!wp_error_is_refusal(problem) || inventory->run.store->is_local) {
        return wp_error_copy(error, problem);
    }
    if (!inventory->told_refusal) {
        wp_inventory_say(inventory, WP_WARNING,
                         "%s The mirror may keep more than the rules ask for.", problem->message);
    }
    inventory->told_refusal = true;
    return WP_OK;
}

wp_status wp_inventory_retire(wp_inventory *inventory, const wp_keep *keep,
                              const wp_run_entry *whole, wp_error *error) {
    wp_status status = WP_OK;
    wp_catalog catalog = {0};
    /* With no rule, only a checkpoint that was saved again at the same step can go. */
    const int64_t *step = wp_keep_has_rule(keep) ? NULL : &whole->step;
    WP_CHECK(wp_inventory_catalog(inventory, step, &catalog, error));
    WP_CHECK(wp_retention_decide(keep, catalog.items, catalog.count, &catalog.arena, error));
    if (inventory->followers) {
        wp_followers_spare(inventory->followers, WP_SPARE_ALL, &catalog);
    }
    for (size_t i = 0; i < catalog.count && catalog.items[i]->commit < whole->commit; i++) {
        const wp_checkpoint *about = catalog.items[i];
        wp_inventory_item *item = wp_inventory_find(inventory, wp_path_name(about->path));
        wp_summary *summary = wp_catalog_summary(&catalog, i);
        wp_error problem;
        if (!about->keep && wp_retire(&item->folder, summary, &(wp_path){""}, &problem) != WP_OK) {
            WP_CHECK(pass_refusal(inventory, &problem, error));
        } else if (!about->keep) {
            item->state = WP_ITEM_REMOVED;
            wp_inventory_say(inventory, WP_INFO, "Deleted %s: %s.", about->path, about->reason);
        }
    }
done:
    wp_catalog_free(&catalog);
    return status;
}

wp_status wp_inventory_sweep(wp_inventory *inventory, uint64_t whole, wp_error *error) {
    const wp_store *store = inventory->run.store;
    for (size_t i = 0; i < inventory->count && inventory->items[i].entry->commit <= whole; i++) {
        wp_inventory_item *item = &inventory->items[i];
        wp_path leftover;
        wp_error problem;
        if (item->state != WP_ITEM_UNFINISHED) {
            continue;
        }
        if (store->remove(&item->folder, NULL, &leftover, &problem) != WP_OK) {
            WP_TRY(pass_refusal(inventory, &problem, error));
            continue;
        }
        item->state = WP_ITEM_REMOVED;
        if (!*leftover.text) {
            wp_inventory_say(inventory, WP_INFO, "Deleted %s, which had no manifest.",
                             item->folder.path);
        }
    }
    return store->sweep(&inventory->run, whole, error);
}
