/* Turns what should become of each tensor into few rules. */
#ifndef WP_NAMES_GENERALISE_H
#define WP_NAMES_GENERALISE_H

#include "names/match.h"

typedef struct wp_wish {
    const wp_move *move;
    const char *name; /* NULL if the tensor has no place, so that any name that is free will do */
    uint8_t axes[WP_MAX_DIMS];
    wp_dtype dtype;
} wp_wish;

/* Adds rules that, ahead of the match's own, grant the wishes. `places` holds the target's names.
 */
wp_status wp_wishes_grant(const wp_wish *wishes, size_t count, const wp_table *places,
                          wp_rules *rules, wp_error *error);

#endif
