/* How alike two names are, across the habits of different frameworks. */
#ifndef WP_NAMES_LIKENESS_H
#define WP_NAMES_LIKENESS_H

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

#endif
