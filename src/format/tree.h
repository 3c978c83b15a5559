/* The inside of a tree. */
#ifndef WP_FORMAT_TREE_H
#define WP_FORMAT_TREE_H

#include "base/buffer.h"
#include "base/table.h"

typedef struct wp_item {
    wp_node *key; /* NULL outside a dict */
    wp_node *value;
} wp_item;

struct wp_node {
    wp_kind kind;
    int height; /* levels below this node, keys and details included */
    bool holds_tensor;
    wp_node *parent;
    size_t index; /* among the parent's items */
    char *tag;
    wp_node *detail;
    union {
        bool flag;
        int64_t integer;
        double real;
        struct {
            char *data;
            size_t size;
        };
        struct {
            wp_item *items;
            size_t count;
            size_t capacity;
        };
        struct {
            wp_tensor *tensor;
            size_t entry; /* its index among the tree's tensors, set by wp_leaves_collect */
        };
    };
};

static inline bool wp_node_is_container(const wp_node *node) {
    return node->kind >= WP_LIST;
}

/* Appends the node's path. The root's is empty. */
void wp_node_write_path(const wp_node *node, wp_buffer *out);

/* These go on only if `status` is good, and free the new nodes if it is not or if they fail. */

/* Appends to a sequence, or with a key to a dict. */
wp_status wp_node_add(wp_node *parent, wp_node *key, wp_node *value, wp_status status,
                      wp_error *error);
/* Gives `*copy`, which is NULL if memory ran out, the tag and detail of `node`. */
wp_status wp_node_copy_tag(const wp_node *node, wp_node **copy, wp_status status, wp_error *error);

/* The tensors of a tree, each with a name of its own. docs/format.md states the naming rule. */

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
