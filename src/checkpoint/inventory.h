/* A run in any store, as last listed. A checkpoint's manifest is read only when it is needed, and
 * not again while the store shows it unchanged. */
#ifndef WP_CHECKPOINT_INVENTORY_H
#define WP_CHECKPOINT_INVENTORY_H

#include "checkpoint/catalog.h"

typedef enum wp_item_state {
    WP_ITEM_UNFINISHED, /* or half deleted */
    WP_ITEM_REMOVED,    /* by this inventory */
    WP_ITEM_LISTED,     /* this and the later states are those of a whole checkpoint */
    WP_ITEM_DESCRIBED,
    WP_ITEM_VERIFIED
} wp_item_state;

typedef struct wp_inventory_item {
    const wp_run_entry *entry;
    wp_store_folder folder;
    wp_item_state state;
    wp_description found; /* zero until it is described */
    wp_arena arena;
} wp_inventory_item;

/* Belongs to one thread, and stays where it is. It starts with its first three fields set. */
typedef struct wp_inventory {
    wp_store_folder run;
    wp_say_fn say; /* may be NULL */
    void *context;
    wp_progress progress; /* every call polls its `io` */
    wp_run_entries entries;
    wp_inventory_item *items; /* by commit */
    size_t count;
    bool told_refusal;
    const struct wp_followers *followers; /* whom retention spares checkpoints for, or NULL */
} wp_inventory;

/* Lists the store again. On success, pointers to the earlier items are no longer valid. */
wp_status wp_inventory_refresh(wp_inventory *inventory, wp_error *error);
/* Empties it, and leaves the store open. */
void wp_inventory_free(wp_inventory *inventory);

void wp_inventory_say(const wp_inventory *inventory, wp_level level, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

static inline bool wp_item_is_whole(const wp_inventory_item *item) {
    return item && item->state >= WP_ITEM_LISTED;
}

/* Each gives NULL if there is none. The newest is the newest that is whole. */
wp_inventory_item *wp_inventory_find(const wp_inventory *inventory, const char *name);
wp_inventory_item *wp_inventory_newest(const wp_inventory *inventory);

/* Fills in `found`, if the item is whole and still is so. Damage is a finding, not an error. */
wp_status wp_item_describe(wp_inventory_item *item, wp_error *error);
/* Finds and describes a whole checkpoint, or gives WP_NOT_FOUND. */
wp_status wp_inventory_get(const wp_inventory *inventory, const char *name, wp_inventory_item **out,
                           wp_error *error);
/* Appends the checkpoints of `step`, or all if that is NULL. They borrow from the items. */
wp_status wp_inventory_catalog(wp_inventory *inventory, const int64_t *step, wp_catalog *catalog,
                               wp_error *error);

/* The identity of the newest checkpoint that can be read, or zero. */
wp_status wp_inventory_identity(const wp_inventory *inventory, wp_hash *out, wp_error *error);
/* WP_EXISTS if that is another than `identity`, which is that of the run at `path`. */
wp_status wp_inventory_check_identity(const wp_inventory *inventory, wp_hash identity,
                                      const char *path, wp_error *error);

/* What an inventory has under the commit number of a described item from elsewhere. */
typedef struct wp_counterparts {
    wp_inventory_item *same;  /* though one of the two may be trimmed */
    wp_inventory_item *rival; /* a different checkpoint: the run was continued in two places */
    wp_inventory_item *unreadable;
} wp_counterparts;

wp_status wp_inventory_counterparts(const wp_inventory *inventory, const wp_inventory_item *item,
                                    wp_counterparts *out, wp_error *error);

/* Deletes the checkpoints older than `whole` that `keep` lets go. Here and in a sweep, one that the
 * store will not part with stays, with a warning the first time. */
wp_status wp_inventory_retire(wp_inventory *inventory, const wp_keep *keep,
                              const wp_run_entry *whole, wp_error *error);
/* Removes what is unfinished, up to the commit `whole`. Anything later may be a live writer's. */
wp_status wp_inventory_sweep(wp_inventory *inventory, uint64_t whole, wp_error *error);

#endif
