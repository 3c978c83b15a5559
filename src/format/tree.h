/* The inside of a tree node. */
#ifndef WP_FORMAT_TREE_H
#define WP_FORMAT_TREE_H

#include "base/buffer.h"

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

#endif
