/* Guesses which of a checkpoint's leftover tensors belongs in which leftover place of the target.
 * Each step hashes or sorts, and compares a name with a bounded number of others. */
#ifndef WP_NAMES_PAIRING_H
#define WP_NAMES_PAIRING_H

#include "names/likeness.h"

typedef struct wp_loose {
    const char *name;
    const wp_entry *entry;
    wp_features features;
    uint64_t layer; /* equal for tensors whose siblings, such as a bias, have the same classes */
    struct wp_loose *partner; /* NULL until it is paired */
} wp_loose;

typedef struct wp_loose_list {
    wp_loose *items;
    size_t count;
} wp_loose_list;

/* Pairs names that are equal, or equal but for a prefix that many of them share. */
wp_status wp_pair_by_prefix(wp_loose_list sources, wp_loose_list targets, wp_error *error);
/* Pairs the rest by their shapes, words and numbers. */
wp_status wp_pair_by_likeness(wp_loose_list sources, wp_loose_list targets, wp_error *error);

/* Equal for tensors that a permutation and a cast within their kind can turn into each other. */
uint64_t wp_loose_class(const wp_loose *loose);
/* Finds the order of a source's axes that fits a target. False if there is none. */
bool wp_loose_axes(const wp_loose *source, const wp_loose *target, uint8_t axes[WP_MAX_DIMS]);

#endif
