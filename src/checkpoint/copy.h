/* Copying checkpoints from one store to another, of which at least one is local.
 *
 * Invariants:
 *  1. The data is verified before the copy is committed: at its target if that is local, or else at
 *     its source. Otherwise a copy that rotted could push the good ones out.
 *  2. A pin is in place before the manifest is.
 *  3. A whole checkpoint is replaced only by itself, and only if it is damaged. */
#ifndef WP_CHECKPOINT_COPY_H
#define WP_CHECKPOINT_COPY_H

#include "checkpoint/inventory.h"

/* Copies a described item, whatever `to` holds: the caller answers for invariant 3. WP_CORRUPT
 * means that the item is damaged, which it then records, and WP_NOT_FOUND that it is gone. */
wp_status wp_copy(wp_inventory_item *from, wp_inventory *to, wp_mirrored *result, wp_error *error);

/* The same, unless `to` has it. `to` must be up to date, and is so afterwards. WP_EXISTS if it has
 * another checkpoint of that number. */
wp_status wp_copy_if_missing(wp_inventory_item *from, wp_inventory *to, wp_mirrored *result,
                             wp_error *error);

/* Merges the pins and later metrics of `count` items into the same checkpoints in `to`, which is
 * refreshed if that changes any. */
wp_status wp_copy_notes(wp_inventory_item *from, size_t count, wp_inventory *to, wp_error *error);

#endif
