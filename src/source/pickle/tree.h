/* From a pickle's graph to a tree. A shared value is copied to each place where it is used, so the
 * copying has limits. tree.c knows the built-in types, and each format its library's. */
#ifndef WP_SOURCE_PICKLE_TREE_H
#define WP_SOURCE_PICKLE_TREE_H

#include "source/common/view.h"
#include "source/pickle/pickle.h"

/* The source's arena must be the pickle's, which holds the data of small arrays. */
wp_status wp_pickle_to_tree(wp_foreign *source, wp_pickle *pickle, wp_value *root, wp_node **out,
                            wp_error *error);

typedef struct wp_walk {
    wp_foreign *source;
    wp_pickle *pickle;
    wp_error *error;
    int depth;
    uint64_t cycle_count;
    uint64_t step_count;
    uint64_t step_limit;
    uint64_t copied_bytes;
    uint64_t copy_limit;
    uint64_t path_bytes; /* of the keys that lead here, which every tensor's name repeats */
} wp_walk;

wp_status wp_walk_value(wp_walk *walk, wp_value *value, wp_node **out);
wp_status wp_walk_pairs(wp_walk *walk, const wp_values *pairs, wp_node **out);
/* Counts work against the limits. */
wp_status wp_walk_spend(wp_walk *walk, uint64_t steps, uint64_t bytes);
/* Counts a level against the limit on nesting. The caller lowers `depth` again. */
wp_status wp_walk_descend(wp_walk *walk);

/* A dict node in the making, which keeps its keys distinct. Starts as {.node = ...}. */
typedef struct wp_walk_dict {
    wp_node *node;
    wp_table keys;
    wp_buffer text;
} wp_walk_dict;

wp_status wp_walk_put(wp_walk *walk, wp_walk_dict *dict, const char *key, wp_value *value);
/* Frees all but the node. */
void wp_walk_dict_finish(wp_walk_dict *dict);

/* A record of the class `name` with the given items, of which those that are NULL are left out. */
typedef struct wp_field {
    const char *key;
    wp_value *value;
} wp_field;

wp_status wp_walk_record(wp_walk *walk, const char *name, const wp_field *fields, size_t count,
                         wp_node **out);
/* A record of the class `name` with all that the pickle says about `object`. */
wp_status wp_walk_object(wp_walk *walk, const char *name, const wp_object *object, wp_node **out);
/* Takes over `node`, which is NULL if memory ran out. */
wp_status wp_walk_tagged(wp_walk *walk, wp_node *node, const char *tag, wp_node **out);

/* A format's `unpickle`. It takes an object, a global or a persistent id, and leaves `out` NULL if
 * it is not one that it knows. */
typedef wp_status wp_convert_fn(wp_walk *walk, wp_value *value, wp_node **out);
wp_convert_fn wp_convert_standard;

#endif
