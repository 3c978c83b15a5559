/* The tensors of a tree, each with a name of its own. docs/format.md states the naming rule. */
#ifndef WP_FORMAT_LEAVES_H
#define WP_FORMAT_LEAVES_H

#include "base/table.h"
#include "format/tree.h"

typedef struct wp_leaf {
    const char *name;
    const wp_node *node;
    size_t tied_to; /* the first leaf that views the same memory in the same way, or itself */
} wp_leaf;

typedef struct wp_leaves {
    wp_leaf *items; /* in the tree's order */
    size_t count;
    size_t capacity;
    wp_table by_name;
    wp_arena arena;
} wp_leaves;

/* Also numbers the tree's tensor nodes. Free `out` whatever the result. */
wp_status wp_leaves_collect(wp_node *root, wp_leaves *out, wp_error *error);
void wp_leaves_free(wp_leaves *leaves);

#endif
