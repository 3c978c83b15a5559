/* Downloading from the mirror on several ranks at once, on the callers' threads. A download can
 * take longer than the group would wait in silence, so the ranks keep meeting while any is busy. */
#ifndef WP_RUN_DOWNLOAD_H
#define WP_RUN_DOWNLOAD_H

#include "checkpoint/copy.h"
#include "run/mirror_wait.h"
#include "run/run.h"

/* It stays where it is. */
typedef struct wp_downloads {
    wp_run *run;
    wp_call call;
    wp_io io; /* whoever polls it meets the other ranks now and then, and says that it is busy */
    wp_mirror_wait_state wait;
    int64_t next_meeting_ns;
    wp_error lost_touch;
    wp_inventory mirror; /* this rank's own listing, once it needs one */
    bool is_listed;
} wp_downloads;

void wp_downloads_begin(wp_downloads *downloads, wp_run *run, wp_call call);
void wp_downloads_free(wp_downloads *downloads);

/* Collective, after any work that polled `io`. Once no rank is busy, it is wp_ranks_agree. */
wp_status wp_downloads_agree(wp_downloads *downloads, wp_status status, wp_agreement *agreement,
                             wp_error *error);

/* The mirror's copy of a checkpoint, described, or NULL. */
wp_status wp_downloads_find(wp_downloads *downloads, const char *name, wp_inventory_item **out,
                            wp_error *error);
/* Gives one file its name in `folder` once it is verified and durable. */
wp_status wp_downloads_fetch(wp_downloads *downloads, const wp_inventory_item *from,
                             const wp_manifest *manifest, size_t file, const char *folder,
                             wp_error *error);

/* A wp_carrier's function for rank 0, while the others are in wp_downloads_agree. In a shared
 * folder they each fetch the files of their rank. For a node's folder it fetches none. */
wp_status wp_downloads_carry(void *context, const wp_cargo *cargo, wp_error *error);

#endif
