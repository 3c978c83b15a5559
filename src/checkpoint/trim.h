/* Cutting a checkpoint in a folder down to some of its top-level entries. */
#ifndef WP_CHECKPOINT_TRIM_H
#define WP_CHECKPOINT_TRIM_H

#include "checkpoint/catalog.h"

typedef struct wp_trimming {
    const char *directory; /* of the run, whose lock the caller holds */
    const wp_keep *keep;
    wp_catalog *catalog; /* as retention has decided on it */
    bool never_link;
    const wp_io *io; /* may be NULL */
} wp_trimming;

/* Trims one checkpoint of the catalog, and brings that up to date. It stays whole with WP_OK if it
 * was pinned or a follower came for it meanwhile, or if it has nothing else. It stays whole with
 * WP_MISMATCH if it lacks an entry that is to be kept. Damage that shows is noted. */
wp_status wp_trim(const wp_trimming *trimming, size_t index, wp_error *error);

/* Refuses a pattern of `only` that matches no entry of the state. */
wp_status wp_trim_check(const wp_keep *keep, const wp_node *state, wp_error *error);

/* WP_INVALID, for a trimmed checkpoint that training was to go on from. */
wp_status wp_explain_trimmed(const wp_checkpoint *checkpoint, wp_error *error);

#endif
