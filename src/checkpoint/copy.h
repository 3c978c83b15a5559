/* Copying checkpoints from one store to another, of which at least one is local.
 *
 * Invariants:
 *  1. The data is verified before the copy is committed: at its target if that is local, or else at
 *     its source. Otherwise a copy that rotted could push the good ones out.
 *  2. A pin is in place before the manifest is.
 *  3. A whole checkpoint is replaced only by itself, and only if it is damaged or trimmed. A
 *     trimmed copy never replaces a sound one. */
#ifndef WP_CHECKPOINT_COPY_H
#define WP_CHECKPOINT_COPY_H

#include "checkpoint/inventory.h"

/* A copy that is under way. `draft` and `moved_bytes` are as for a store's `put`. */
typedef struct wp_cargo {
    const wp_inventory_item *from;
    const wp_manifest *manifest;
    wp_inventory *to;
    const wp_store_folder *target;
    wp_path *draft;
    uint64_t *moved_bytes;
} wp_cargo;

/* Moves the data files in place of the one process that copies, and answers for invariant 1. */
typedef struct wp_carrier {
    wp_status (*carry)(void *context, const wp_cargo *cargo, wp_error *error);
    void *context;
} wp_carrier;

/* Verifies the files that `share` lists, of a local checkpoint, and puts them beside any others in
 * a store that is not local. That need not have been listed. */
wp_status wp_copy_share(const char *folder, const wp_manifest *share, wp_inventory *to,
                        uint64_t *moved_bytes, wp_error *error);

/* Copies a described item, whatever `to` holds: the caller answers for invariant 3. WP_CORRUPT
 * means that the item is damaged, which it then records, and WP_NOT_FOUND that it is gone. */
wp_status wp_copy(wp_inventory_item *from, wp_inventory *to, wp_mirrored *result, wp_error *error);

/* The same, unless `to` has it. `to` must be up to date, and is so afterwards. WP_EXISTS if it has
 * another checkpoint of that number. */
wp_status wp_copy_if_missing(wp_inventory_item *from, wp_inventory *to, wp_mirrored *result,
                             wp_error *error);

/* The two above, by a `carrier` unless that is NULL. */
wp_status wp_copy_by(const wp_carrier *carrier, wp_inventory_item *from, wp_inventory *to,
                     wp_mirrored *result, wp_error *error);
wp_status wp_copy_if_missing_by(const wp_carrier *carrier, wp_inventory_item *from,
                                wp_inventory *to, wp_mirrored *result, wp_error *error);

/* Merges the pins and later metrics of `count` items into the same checkpoints in `to`, which is
 * refreshed if that changes any. */
wp_status wp_copy_notes(wp_inventory_item *from, size_t count, wp_inventory *to, wp_error *error);

#endif
