/* Getting a rank the bytes that it reads, where each node has only its part of a checkpoint.
 *
 * A file comes from this node if it can, else from another node over the group, else from the
 * mirror. On another number of ranks the mirror comes second, as it can serve just the slices. So
 * it does if many ranks have changed nodes. */
#ifndef WP_RUN_SUPPLY_H
#define WP_RUN_SUPPLY_H

#include "checkpoint/opened.h"
#include "run/download.h"

/* Starts with its first two fields set, and stays where it is. */
typedef struct wp_supply {
    wp_downloads *downloads;
    wp_opened_checkpoint *opened;
    wp_parcel *files;        /* one for each of the manifest's */
    bool *is_on_a_node;      /* likewise */
    wp_inventory_item *copy; /* in the mirror, if it is needed and has one */
    bool has_missed;         /* a read needed a file that is on another node */
    int misses;
    bool prefers_mirror;   /* for a rank's own files, to the other nodes */
    bool doubts_copy;      /* it was once found damaged */
    bool is_lost;          /* a file is nowhere */
    bool is_on_every_node; /* each has some file of it */
} wp_supply;

/* All are collective. */

/* Finds out where the files are. WP_CORRUPT, with `is_lost` set, if one is nowhere. */
wp_status wp_supply_locate(wp_supply *supply, wp_error *error);
/* Brings what this rank is sure to read, and serves the checkpoint's reads from then on. */
wp_status wp_supply_bring(wp_supply *supply, wp_error *error);
/* After a restore with that `status`. If only files on other nodes stood in its way, it brings them
 * and sets `again`. Otherwise it agrees on the status. */
wp_status wp_supply_make_good(wp_supply *supply, wp_status status, bool *again, wp_error *error);

/* Gives every node all the files of the checkpoint of that name. */
wp_status wp_supply_all(wp_run *run, wp_call call, const char *name, wp_error *error);

/* Reads the files of a checkpoint that this node has. With `drops_damaged` it removes those that
 * are damaged, for the mirror's to take their place. */
wp_status wp_supply_check_node(wp_run *run, wp_call call, const char *folder, bool drops_damaged,
                               wp_error *error);

#endif
