/* Guesses which of a checkpoint's leftover tensors belongs in which leftover place of the target.
 * Each step hashes or sorts, and compares a name with a bounded number of others. */
#ifndef WP_NAMES_PAIRING_H
#define WP_NAMES_PAIRING_H

#include "names/match.h"
#include "waypost.h"

#define WP_MOST_ALIKE 1000

/* What a tensor is to its layer, by the last word of its name. */
typedef enum wp_role {
    WP_ROLE_UNKNOWN,
    WP_ROLE_WEIGHT,
    WP_ROLE_BIAS,
    WP_ROLE_MEAN,
    WP_ROLE_VARIANCE
} wp_role;

typedef struct wp_features {
    uint64_t letters[4]; /* a hashed set of the words, their initials and their letter pairs */
    uint64_t words;      /* a hash of the words, in order */
    wp_role role;
    bool kernel; /* TensorFlow's and JAX's word, which means that the inputs come first */
} wp_features;

static inline uint64_t wp_stir(uint64_t hash, uint64_t value) {
    hash = (hash ^ value) * UINT64_C(0x9e3779b97f4a7c15) + 1;
    return hash ^ hash >> 29U;
}

/* The length of a name without what TensorFlow adds to a variable's. */
size_t wp_name_stem_bytes(const char *name);
void wp_features_of(const char *name, wp_features *features);
/* From 0 to WP_MOST_ALIKE, or negative for names of different roles. Numbers play no part. */
int wp_likeness(const wp_features *a, const wp_features *b);
/* Orders names by the numbers in them alone. */
int wp_numbers_compare(const char *a, const char *b);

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

/* What should become of a tensor. */
typedef struct wp_wish {
    const wp_move *move;
    const char *name; /* NULL if the tensor has no place, so that any name that is free will do */
    uint8_t axes[WP_MAX_DIMS];
    wp_dtype dtype;
} wp_wish;

/* Adds a few rules that, ahead of the match's own, grant the wishes. `places` holds the target's
 * names.
 */
wp_status wp_wishes_grant(const wp_wish *wishes, size_t count, const wp_table *places,
                          wp_rules *rules, wp_error *error);

#endif
