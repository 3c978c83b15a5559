#include "source/dcp/dcp.h"

#include "base/error.h"
#include "format/tree.h"

#include <stdlib.h>

/* An empty dict in a list is not saved, and leaves a gap. */
#define MAX_GAPS 1000000

/* Branches refer to each other by index. The root is 0, which also stands for none. */
typedef struct wp_dcp_branch {
    const wp_value *key;
    wp_node *leaf;
    size_t first_child;
    size_t last_child;
    size_t next;
    size_t child_count;
    uint64_t list_length; /* 0 unless it is a list */
} branch;

static wp_status clash(const wp_dcp_nesting *nesting, wp_error *error) {
    return WP_FAIL(error, WP_CORRUPT, "%s is damaged: its names do not form a tree.",
                   nesting->path);
}

static wp_status add_branch(wp_dcp_nesting *nesting, const wp_value *key, wp_error *error) {
    if (nesting->count == WP_PICKLE_MAX_VALUES) {
        return WP_FAIL(error, WP_UNSUPPORTED, "%s is over the limit of %d values.", nesting->path,
                       WP_PICKLE_MAX_VALUES);
    }
    WP_TRY(WP_RESERVE(nesting->branches, nesting->capacity, nesting->count + 1, error));
    nesting->branches[nesting->count++] = (branch){.key = key};
    return WP_OK;
}

static wp_status descend(wp_dcp_nesting *nesting, size_t *at, const wp_value *key,
                         wp_error *error) {
    struct {
        size_t parent;
        char bytes[WP_PICKLE_SHORT_BYTES];
    } name = {.parent = *at};
    uint64_t position = 0;
    bool in_list = wp_value_size(key, &position);
    const branch *parent = &nesting->branches[*at];
    bool is_text = key->kind == WP_VALUE_TEXT && key->size == strlen(wp_value_text(key));
    if (!(in_list || is_text) || parent->leaf ||
        (parent->child_count && in_list != (parent->list_length > 0))) {
        return clash(nesting, error);
    }
    size_t size = in_list ? sizeof position : key->size;
    memcpy(name.bytes, in_list ? (const void *)&position : wp_value_text(key), size);
    size_t child = WP_ABSENT;
    WP_TRY(wp_table_add_copy(&nesting->by_key, &name, sizeof name.parent + size, nesting->count,
                             &child, error));
    if (child == WP_ABSENT) {
        child = nesting->count;
        WP_TRY(add_branch(nesting, key, error));
        branch *above = &nesting->branches[*at];
        *(above->last_child ? &nesting->branches[above->last_child].next : &above->first_child) =
            child;
        above->last_child = child;
        above->child_count++;
        above->list_length = in_list ? wp_max(above->list_length, position + 1) : 0;
    }
    *at = child;
    return WP_OK;
}

wp_status wp_dcp_nest(wp_dcp_nesting *nesting, wp_value *const *keys, size_t key_count,
                      wp_node *node, wp_error *error) {
    wp_status status = WP_OK;
    size_t at = 0;
    if (key_count >= WP_MAX_DEPTH) {
        WP_CHECK(WP_FAIL(error, WP_UNSUPPORTED, "%s nests past the limit of %d levels.",
                         nesting->path, WP_MAX_DEPTH));
    }
    WP_CHECK(nesting->count ? WP_OK : add_branch(nesting, NULL, error));
    for (size_t i = 0; i < key_count; i++) {
        WP_CHECK(descend(nesting, &at, keys[i], error));
    }
    branch *place = &nesting->branches[at];
    WP_CHECK(!at || place->leaf || place->child_count ? clash(nesting, error) : WP_OK);
    place->leaf = node;
    return WP_OK;
done:
    wp_node_free(node);
    return status;
}

static wp_status build(wp_dcp_nesting *nesting, size_t index, wp_node **out, wp_error *error);

static wp_status fill_list(wp_dcp_nesting *nesting, const branch *list, wp_node *node,
                           wp_error *error) {
    if (list->list_length - list->child_count > MAX_GAPS - nesting->gap_count) {
        return WP_FAIL(error, WP_UNSUPPORTED, "%s is over the limit of %d gaps in lists.",
                       nesting->path, MAX_GAPS);
    }
    nesting->gap_count += list->list_length - list->child_count;
    size_t *children;
    WP_TRY(WP_ALLOCATE(&nesting->arena, children, list->list_length, error));
    for (size_t i = list->first_child; i; i = nesting->branches[i].next) {
        children[nesting->branches[i].key->integer] = i;
    }
    for (size_t i = 0; i < list->list_length; i++) {
        wp_node *child = children[i] ? NULL : wp_node_new(WP_DICT);
        wp_status status = children[i] ? build(nesting, children[i], &child, error) : WP_OK;
        WP_TRY(wp_node_add(node, NULL, child, status, error));
    }
    return WP_OK;
}

static wp_status build(wp_dcp_nesting *nesting, size_t index, wp_node **out, wp_error *error) {
    branch *self = &nesting->branches[index];
    if (self->leaf) {
        *out = self->leaf;
        self->leaf = NULL;
        return WP_OK;
    }
    *out = wp_node_new(self->list_length ? WP_LIST : WP_DICT);
    WP_TRY(*out ? WP_OK : WP_OUT_OF_MEMORY(error));
    if (self->list_length) {
        return fill_list(nesting, self, *out, error);
    }
    for (size_t i = self->first_child; i; i = nesting->branches[i].next) {
        wp_node *child = NULL;
        wp_status status = build(nesting, i, &child, error);
        wp_node *key = wp_node_new_text(wp_value_text(nesting->branches[i].key));
        WP_TRY(wp_node_add(*out, key, child, status, error));
    }
    return WP_OK;
}

wp_status wp_dcp_nesting_finish(wp_dcp_nesting *nesting, wp_node **out, wp_error *error) {
    WP_TRY(nesting->count ? WP_OK : add_branch(nesting, NULL, error));
    return build(nesting, 0, out, error);
}

void wp_dcp_nesting_free(wp_dcp_nesting *nesting) {
    for (size_t i = 0; i < nesting->count; i++) {
        wp_node_free(nesting->branches[i].leaf);
    }
    free(nesting->branches);
    wp_table_free(&nesting->by_key);
    wp_arena_free(&nesting->arena);
}
