#include "format/tree.h"

#include "base/checked.h"
#include "base/error.h"
#include "format/tensor.h"
#include "format/tree_json.h"

#include <stdlib.h>
#include <string.h>

#define RESERVED_NAME "__metadata__"

static wp_status collect_below(wp_node *node, wp_leaves *leaves, wp_buffer *path, wp_error *error) {
    if (node->kind != WP_TENSOR) {
        for (size_t i = 0; node->holds_tensor && i < node->count; i++) {
            WP_TRY(collect_below(node->items[i].value, leaves, path, error));
        }
        return WP_OK;
    }
    wp_buffer_truncate(path, 0);
    wp_node_write_path(node, path);
    const char *name;
    WP_TRY(wp_buffer_check(path, error));
    WP_TRY(wp_arena_keep(&leaves->arena, wp_buffer_string(path), &name, error));
    WP_TRY(WP_RESERVE(leaves->items, leaves->capacity, leaves->count + 1, error));
    node->entry = leaves->count;
    leaves->items[leaves->count++] = (wp_leaf){name, node, node->entry};
    return WP_OK;
}

/* A leaf whose path reads like another's. */
typedef struct rival {
    wp_leaf *leaf;
    const char *keys; /* its keys in their stored form, which does tell them apart */
} rival;

static void write_keys(const wp_node *node, wp_buffer *out) {
    if (!node->parent) {
        return;
    }
    write_keys(node->parent, out);
    const wp_node *key = wp_node_key(node->parent, node->index);
    if (key) {
        wp_tree_write(key, NULL, out);
    } else {
        wp_buffer_integer(out, (int64_t)node->index);
    }
    wp_buffer_text(out, ",");
}

static int compare_rivals(const void *left, const void *right) {
    const rival *a = left;
    const rival *b = right;
    int order = strcmp(a->leaf->name, b->leaf->name);
    order = order ? order : strcmp(a->keys, b->keys);
    return order ? order : WP_ORDER(a->leaf, b->leaf);
}

static wp_status add_name(wp_leaves *leaves, const wp_leaf *leaf, size_t *existing,
                          wp_error *error) {
    return wp_table_add(&leaves->by_name, leaf->name, strlen(leaf->name),
                        (size_t)(leaf - leaves->items), existing, error);
}

/* Rivals are ranked by their keys and not by their place, so that a dict's order changes no name.
 * `by_name` holds every plain name on entry. */
static wp_status number_rivals(wp_leaves *leaves, rival *rivals, size_t count, wp_buffer *text,
                               wp_error *error) {
    const char *plain = NULL;
    size_t number = 0;
    qsort(rivals, count, sizeof *rivals, compare_rivals);
    for (size_t i = 0; i < count; i++) {
        wp_leaf *leaf = rivals[i].leaf;
        if (!plain || strcmp(plain, leaf->name) != 0) {
            plain = leaf->name;
            number = 1;
            if (strcmp(plain, RESERVED_NAME) != 0) {
                continue;
            }
        }
        do {
            wp_buffer_truncate(text, 0);
            wp_buffer_printf(text, "%s~%zu", plain, ++number);
            WP_TRY(wp_buffer_check(text, error));
        } while (wp_table_get(&leaves->by_name, text->data, text->size) != WP_ABSENT);
        WP_TRY(wp_arena_keep(&leaves->arena, text->data, &leaf->name, error));
    }
    wp_table_free(&leaves->by_name);
    for (size_t i = 0; i < leaves->count; i++) {
        WP_TRY(add_name(leaves, &leaves->items[i], NULL, error));
    }
    return WP_OK;
}

static wp_status separate_names(wp_leaves *leaves, wp_buffer *text, wp_error *error) {
    wp_status status = WP_OK;
    rival *rivals = NULL;
    size_t count = 0;
    size_t capacity = 0;
    bool *contested;
    WP_TRY(WP_ALLOCATE(&leaves->arena, contested, leaves->count, error));
    for (size_t i = 0; i < leaves->count; i++) {
        size_t first = WP_ABSENT;
        WP_TRY(add_name(leaves, &leaves->items[i], &first, error));
        contested[i] = strcmp(leaves->items[i].name, RESERVED_NAME) == 0;
        if (first != WP_ABSENT) {
            contested[first] = contested[i] = true;
        }
    }
    for (size_t i = 0; i < leaves->count; i++) {
        if (contested[i]) {
            wp_buffer_truncate(text, 0);
            write_keys(leaves->items[i].node, text);
            const char *keys = wp_arena_text(&leaves->arena, wp_buffer_string(text));
            WP_CHECK(keys ? wp_buffer_check(text, error) : WP_OUT_OF_MEMORY(error));
            WP_CHECK(WP_RESERVE(rivals, capacity, count + 1, error));
            rivals[count++] = (rival){&leaves->items[i], keys};
        }
    }
    if (count) {
        status = number_rivals(leaves, rivals, count, text, error);
    }
done:
    free(rivals);
    return status;
}

/* Everything that makes two tensors the same view, as bytes. */
static void write_view(const wp_tensor *tensor, wp_buffer *out) {
    size_t dims_bytes = (size_t)tensor->ndim * sizeof(int64_t);
    int64_t facts[] = {(int64_t)(intptr_t)tensor->data, tensor->ndim, tensor->placement,
                       tensor->flags & WP_INDIRECT, (int64_t)wp_tensor_bytes(tensor)};
    wp_buffer_add(out, facts, sizeof facts);
    wp_buffer_add(out, tensor->shape, dims_bytes);
    if (tensor->placement == WP_SHARDED) {
        wp_buffer_add(out, tensor->start, dims_bytes);
        wp_buffer_add(out, tensor->full_shape, dims_bytes);
    }
    if (!wp_tensor_is_contiguous(tensor)) {
        wp_buffer_add(out, tensor->strides_bytes, dims_bytes);
    }
    wp_buffer_text(out, wp_tensor_type(tensor));
}

static wp_status find_ties(wp_leaves *leaves, wp_buffer *view, wp_error *error) {
    wp_status status = WP_OK;
    wp_table seen = {0};
    for (size_t i = 0; i < leaves->count; i++) {
        const wp_tensor *tensor = leaves->items[i].node->tensor;
        size_t first = WP_ABSENT;
        /* Empty tensors share addresses by chance. */
        if (!tensor->data || (!wp_tensor_bytes(tensor) && !(tensor->flags & WP_INDIRECT))) {
            continue;
        }
        wp_buffer_truncate(view, 0);
        write_view(tensor, view);
        WP_CHECK(wp_buffer_check(view, error));
        WP_CHECK(wp_table_add_copy(&seen, view->data, view->size, i, &first, error));
        leaves->items[i].tied_to = wp_min(first, i);
    }
done:
    wp_table_free(&seen);
    return status;
}

wp_status wp_leaves_collect(wp_node *root, wp_leaves *out, wp_error *error) {
    wp_status status = WP_OK;
    wp_buffer text = {0};
    *out = (wp_leaves){0};
    WP_CHECK(collect_below(root, out, &text, error));
    WP_CHECK(separate_names(out, &text, error));
    WP_CHECK(find_ties(out, &text, error));
done:
    wp_buffer_free(&text);
    return status;
}

void wp_leaves_free(wp_leaves *leaves) {
    free(leaves->items);
    wp_table_free(&leaves->by_name);
    wp_arena_free(&leaves->arena);
    *leaves = (wp_leaves){0};
}
