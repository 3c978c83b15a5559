/* Rebuilds the source's tree as the rules leave it. A leaf that keeps its name keeps its place,
 * with the types of its keys and containers. A renamed one goes under the deepest of its dicts that
 * its new name still starts with. */
#include "format/tree.h"

#include "base/error.h"
#include "tools/writers.h"

#include <stdlib.h>
#include <string.h>

/* What a path of the new tree is to hold: a leaf, a container of the source, or a new dict. */
typedef struct spot {
    bool leaf;
    const wp_node *source;
    wp_node *made;
} spot;

typedef struct builder {
    const wp_match *match;
    wp_node *root;
    bool flat; /* the source's containers are of no use, and every name is a key of the root */
    spot *spots;
    size_t spot_count;
    size_t spot_capacity;
    wp_table by_path;
    wp_table by_source;
    const wp_move **first_of; /* by the source's `stored_as` */
    wp_buffer path;
    wp_error *error;
} builder;

static bool is_renamed(const wp_move *move) {
    return strcmp(move->pair.source_name, move->pair.target_name) != 0;
}

/* The path within the subtree. It lasts until the next call. */
static const char *path_of(builder *b, const wp_node *node) {
    wp_buffer_truncate(&b->path, 0);
    wp_node_write_path(node, &b->path);
    return b->path.size > b->match->prefix_bytes ? b->path.data + b->match->prefix_bytes : "";
}

static wp_status add_spot(builder *b, const char *path, size_t size, spot next, size_t *index) {
    *index = b->spot_count;
    WP_TRY(WP_RESERVE(b->spots, b->spot_capacity, b->spot_count + 1, b->error));
    b->spots[b->spot_count++] = next;
    WP_TRY(wp_buffer_check(&b->path, b->error));
    WP_TRY(wp_table_add_copy(&b->by_path, path, size, *index, NULL, b->error));
    return wp_table_add_copy(&b->by_source, (const void *)&next.source, sizeof next.source, *index,
                             NULL, b->error);
}

static wp_status reserve_container(builder *b, const wp_node *node, size_t *index) {
    *index = wp_table_get(&b->by_source, (const void *)&node, sizeof node);
    if (*index < b->spot_count) {
        return WP_OK;
    }
    if (node != b->match->branch) {
        WP_TRY(reserve_container(b, node->parent, index));
    }
    const char *path = path_of(b, node);
    return add_spot(b, path, strlen(path), (spot){.source = node}, index);
}

static const wp_node *anchor_of(builder *b, const wp_move *move, size_t *rest) {
    const char *name = move->pair.target_name;
    const wp_node *node = move->pair.source->parent;
    for (; node != b->match->branch; node = node->parent) {
        const char *path = path_of(b, node);
        *rest = strlen(path) + 1;
        if (node->kind == WP_DICT && strncmp(name, path, *rest - 1) == 0 &&
            name[*rest - 1] == '/') {
            return node;
        }
    }
    *rest = 0;
    return node;
}

/* These two note every path that is spoken for, before a renamed leaf can make a dict there. */
static wp_status reserve_parent(builder *b, const wp_move *move) {
    size_t index;
    size_t rest;
    const wp_node *parent =
        is_renamed(move) ? anchor_of(b, move, &rest) : move->pair.source->parent;
    return reserve_container(b, parent, &index);
}

static wp_status reserve_leaf(builder *b, const wp_move *move) {
    const char *name = move->pair.target_name;
    size_t index = wp_table_get(&b->by_path, name, strlen(name));
    if (index != WP_ABSENT && is_renamed(move)) {
        return WP_FAIL(b->error, WP_MISMATCH, "%s cannot become %s, which is the name of a branch.",
                       move->pair.source_name, name);
    }
    return add_spot(b, name, strlen(name), (spot){.leaf = true}, &index);
}

/* None stands for what a sequence lost, so that later items keep their names. */
static wp_status pad(wp_node *sequence, size_t count, wp_error *error) {
    while (sequence->count < count) {
        WP_TRY(wp_node_append(sequence, wp_node_new(WP_NONE), error));
    }
    return WP_OK;
}

/* Puts `copy` where `source` was, and takes it over. */
static wp_status attach(wp_node *parent, const wp_node *source, wp_node *copy, wp_error *error) {
    wp_node *key = NULL;
    wp_status status = parent->kind == WP_DICT
                           ? wp_node_copy(wp_node_key(source->parent, source->index), &key, error)
                           : pad(parent, source->index, error);
    return wp_node_add(parent, key, copy, status, error);
}

static wp_status make_container(builder *b, const wp_node *source, wp_node **out) {
    size_t index;
    WP_TRY(reserve_container(b, source, &index));
    *out = b->spots[index].made;
    if (*out) {
        return WP_OK;
    }
    wp_node *parent = NULL;
    if (source != b->match->branch) {
        WP_TRY(make_container(b, source->parent, &parent));
    }
    *out = wp_node_new(source->kind);
    WP_TRY(wp_node_copy_tag(source, out, WP_OK, b->error));
    if (parent) {
        WP_TRY(attach(parent, source, *out, b->error));
    } else {
        b->root = *out;
    }
    b->spots[index].made = *out;
    return WP_OK;
}

/* Goes down from `*parent` through the dicts that the name's parts call for, as far as it can. */
static wp_status descend(builder *b, const char *name, const wp_node *source, wp_node **parent,
                         size_t *rest) {
    for (const char *slash; (slash = strchr(name + *rest, '/'));
         *rest = (size_t)(slash - name) + 1) {
        size_t size = (size_t)(slash - name);
        size_t index = wp_table_get(&b->by_path, name, size);
        if (index == WP_ABSENT) {
            wp_node *dict = wp_node_new(WP_DICT);
            WP_TRY(wp_node_insert(*parent, wp_node_new_data(WP_TEXT, name + *rest, size - *rest),
                                  dict, b->error));
            WP_TRY(add_spot(b, name, size, (spot){.made = dict}, &index));
        }
        spot next = b->spots[index];
        if (next.leaf ||
            (next.source && (next.source->kind != WP_DICT || next.source->parent != source))) {
            break;
        }
        source = next.source;
        *parent = next.made;
        if (source) {
            WP_TRY(make_container(b, source, parent));
        }
    }
    return WP_OK;
}

static wp_status make_leaf(builder *b, const wp_move *move, wp_node **out) {
    if (!move->from) {
        return wp_node_copy(move->pair.source, out, b->error);
    }
    /* Equal tokens keep tensors tied, unless the rules treat them differently. */
    const wp_move **first = &b->first_of[move->from->stored_as];
    *first = *first ? *first : move;
    const wp_pair *other = &(*first)->pair;
    bool alike = other->dtype == move->pair.dtype && !other->axes == !move->pair.axes &&
                 (!other->axes || memcmp(other->axes, move->pair.axes, (size_t)other->ndim) == 0);
    wp_tensor tensor = wp_move_result(move);
    tensor.data = (void *)(alike ? *first : move);
    int64_t strides[WP_MAX_DIMS];
    if (move->from->order && !move->pair.axes) {
        wp_strides_dense(tensor.ndim, tensor.shape, move->from->order, wp_dtype_bytes(tensor.dtype),
                         strides);
        tensor.strides_bytes = strides;
    }
    WP_TRY(wp_node_new_tensor(&tensor, out, b->error));
    return wp_node_copy_tag(move->pair.source, out, WP_OK, b->error);
}

static wp_status place(builder *b, const wp_move *move) {
    const wp_node *source = move->pair.source;
    const char *name = move->pair.target_name;
    wp_node *parent = b->root;
    wp_node *leaf;
    size_t rest = 0;
    if (!b->flat && !is_renamed(move)) {
        WP_TRY(make_container(b, source->parent, &parent));
        WP_TRY(make_leaf(b, move, &leaf));
        return attach(parent, source, leaf, b->error);
    }
    if (!b->flat) {
        const wp_node *anchor = anchor_of(b, move, &rest);
        WP_TRY(make_container(b, anchor, &parent));
        /* A leaf that stays in its dict only gets a new key, slashes and all. */
        if (anchor != source->parent) {
            WP_TRY(descend(b, name, anchor, &parent, &rest));
        }
    }
    WP_TRY(make_leaf(b, move, &leaf));
    return wp_node_put(parent, name + rest, leaf, b->error);
}

static wp_status build(builder *b) {
    const wp_match *match = b->match;
    const wp_move *end = match->moves + match->count;
    if (match->moves->pair.source == match->branch && !is_renamed(match->moves)) {
        return make_leaf(b, match->moves, &b->root);
    }
    b->flat = !match->branch || !wp_node_is_container(match->branch);
    for (const wp_move *move = match->moves; !b->flat && move < end; move++) {
        b->flat = move->pair.target_name && match->branch->kind != WP_DICT && is_renamed(move);
    }
    if (b->flat) {
        b->root = wp_node_new(WP_DICT);
    }
    for (const wp_move *move = match->moves; !b->flat && move < end; move++) {
        WP_TRY(move->pair.target_name ? reserve_parent(b, move) : WP_OK);
    }
    for (const wp_move *move = match->moves; !b->flat && move < end; move++) {
        WP_TRY(move->pair.target_name ? reserve_leaf(b, move) : WP_OK);
    }
    for (const wp_move *move = match->moves; move < end; move++) {
        WP_TRY(move->pair.target_name ? place(b, move) : WP_OK);
    }
    /* A tuple's length is a part of its type. */
    for (size_t i = 0; i < b->spot_count; i++) {
        const spot *s = &b->spots[i];
        if (s->made && s->made->kind == WP_TUPLE) {
            WP_TRY(pad(s->made, s->source->count, b->error));
        }
    }
    return WP_OK;
}

wp_status wp_match_tree(const wp_match *match, wp_node **out, wp_error *error) {
    builder b = {.match = match, .error = error};
    b.first_of = calloc(match->source.count + 1, sizeof *b.first_of);
    wp_status status = b.first_of ? build(&b) : WP_OUT_OF_MEMORY(error);
    *out = status == WP_OK ? b.root : NULL;
    if (status != WP_OK) {
        wp_node_free(b.root);
    }
    free(b.spots);
    wp_table_free(&b.by_path);
    wp_table_free(&b.by_source);
    wp_buffer_free(&b.path);
    free((void *)b.first_of);
    return status;
}
