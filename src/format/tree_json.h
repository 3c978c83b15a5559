/* A tree in the manifest's JSON, with every type kept. */
#ifndef WP_FORMAT_TREE_JSON_H
#define WP_FORMAT_TREE_JSON_H

#include "format/json.h"
#include "format/tree.h"

/* `leaves` are the tree's own. They may be NULL for a tree with no tensors. */
void wp_tree_write(const wp_node *node, const wp_leaves *leaves, wp_buffer *out);

typedef struct wp_tree_reading {
    const char *label;
    void *context;
    /* Makes the node for the tensor that is stored under `name`. */
    wp_status (*tensor)(void *context, const char *name, wp_node **out, wp_error *error);
} wp_tree_reading;

wp_status wp_tree_read(const json_t *value, const wp_tree_reading *reading, wp_node **out,
                       wp_error *error);

/* Ranks' trees are nearly equal, so the manifest holds rank 0's and a patch for each other. */
void wp_tree_write_patch(const json_t *base, const json_t *own, wp_buffer *out);
/* May replace `*tree`. */
wp_status wp_tree_apply_patch(json_t **tree, const json_t *patch, const char *label,
                              wp_error *error);

#endif
