#include "format/tree.h"

#include "base/error.h"
#include "format/tensor.h"

#include <stdlib.h>
#include <string.h>

static wp_node *new_node(wp_kind kind, size_t extra_bytes) {
    wp_node *node = extra_bytes < INT64_MAX ? calloc(1, sizeof *node + extra_bytes) : NULL;
    if (node) {
        node->kind = kind;
    }
    return node;
}

static bool holds_data(wp_kind kind) {
    return kind == WP_TEXT || kind == WP_BYTES || kind == WP_BIG_INTEGER;
}

wp_node *wp_node_new(wp_kind kind) {
    return kind == WP_NONE || (kind >= WP_LIST && kind <= WP_DICT) ? new_node(kind, 0) : NULL;
}

static wp_node *new_scalar(wp_kind kind, const void *value, size_t size) {
    wp_node *node = new_node(kind, 0);
    if (node) {
        memcpy(&node->integer, value, size);
    }
    return node;
}

wp_node *wp_node_new_flag(bool value) {
    return new_scalar(WP_FLAG, &value, sizeof value);
}

wp_node *wp_node_new_integer(int64_t value) {
    return new_scalar(WP_INTEGER, &value, sizeof value);
}

wp_node *wp_node_new_real(double value) {
    return new_scalar(WP_REAL, &value, sizeof value);
}

wp_node *wp_node_new_data(wp_kind kind, const void *data, size_t size_bytes) {
    wp_node *node =
        holds_data(kind) && size_bytes < INT64_MAX ? new_node(kind, size_bytes + 1) : NULL;
    if (node) {
        node->data = (char *)(node + 1);
        node->size = size_bytes;
        if (size_bytes) {
            memcpy(node->data, data, size_bytes);
        }
    }
    return node;
}

wp_node *wp_node_new_text(const char *text) {
    return wp_node_new_data(WP_TEXT, text, strlen(text));
}

static const int64_t *keep_dims(int64_t **room, const int64_t *dims, int ndim) {
    int64_t *kept = *room;
    for (int d = 0; d < ndim; d++) {
        kept[d] = dims[d];
    }
    *room += ndim;
    return kept;
}

wp_status wp_node_new_tensor(const wp_tensor *tensor, wp_node **out, wp_error *error) {
    *out = NULL;
    WP_TRY(wp_tensor_check(tensor, error));
    bool sharded = tensor->placement == WP_SHARDED;
    size_t arrays = 1 + (tensor->strides_bytes ? 1 : 0) + (sharded ? 2 : 0);
    size_t type_bytes = tensor->dtype == WP_OPAQUE ? strlen(tensor->opaque_type) + 1 : 0;
    wp_node *node = new_node(
        WP_TENSOR, sizeof *tensor + arrays * (size_t)tensor->ndim * sizeof(int64_t) + type_bytes);
    if (!node) {
        return WP_OUT_OF_MEMORY(error);
    }
    wp_tensor *kept = node->tensor = (wp_tensor *)(node + 1);
    int64_t *room = (int64_t *)(kept + 1);
    *kept = *tensor;
    kept->shape = keep_dims(&room, tensor->shape, tensor->ndim);
    kept->strides_bytes =
        tensor->strides_bytes ? keep_dims(&room, tensor->strides_bytes, tensor->ndim) : NULL;
    kept->full_shape = sharded ? keep_dims(&room, tensor->full_shape, tensor->ndim) : NULL;
    kept->start = sharded ? keep_dims(&room, tensor->start, tensor->ndim) : NULL;
    kept->opaque_type = type_bytes ? memcpy(room, tensor->opaque_type, type_bytes) : NULL;
    node->holds_tensor = true;
    *out = node;
    return WP_OK;
}

void wp_node_free(wp_node *node) {
    if (!node) {
        return;
    }
    if (wp_node_is_container(node)) {
        for (size_t i = 0; i < node->count; i++) {
            wp_node_free(node->items[i].key);
            wp_node_free(node->items[i].value);
        }
        free(node->items);
    }
    wp_node_free(node->detail);
    free(node->tag);
    free(node);
}

/* The limit on depth is what lets every walk over a tree recurse. */
static wp_status check_depth(const wp_node *parent, const wp_node *child, wp_error *error) {
    int depth = child ? child->height : 0;
    for (; parent; parent = parent->parent) {
        depth++;
    }
    if (depth > WP_MAX_DEPTH) {
        return WP_FAIL(error, WP_UNSUPPORTED, "The tree is nested more than %d levels deep.",
                       WP_MAX_DEPTH);
    }
    return WP_OK;
}

static void adopt(wp_node *parent, wp_node *child, size_t index) {
    if (!child) {
        return;
    }
    child->parent = parent;
    child->index = index;
    for (; parent; child = parent, parent = parent->parent) {
        parent->height = child->height < parent->height ? parent->height : child->height + 1;
        parent->holds_tensor = parent->holds_tensor || child->holds_tensor;
    }
}

static wp_status add_item(wp_node *parent, bool keyed, wp_item item, wp_status status,
                          wp_error *error) {
    WP_CHECK(status);
    if (!parent || !item.value || (keyed && !item.key)) {
        WP_CHECK(WP_OUT_OF_MEMORY(error));
    }
    if (!wp_node_is_container(parent) || keyed != (parent->kind == WP_DICT)) {
        WP_CHECK(WP_FAIL(error, WP_INVALID, "The node is not a %s.", keyed ? "dict" : "sequence"));
    }
    if (keyed && item.key->holds_tensor) {
        WP_CHECK(WP_FAIL(error, WP_INVALID, "A tensor cannot be a key."));
    }
    WP_CHECK(check_depth(parent, item.key, error));
    WP_CHECK(check_depth(parent, item.value, error));
    WP_CHECK(WP_RESERVE(parent->items, parent->capacity, parent->count + 1, error));
    adopt(parent, item.key, parent->count);
    adopt(parent, item.value, parent->count);
    parent->items[parent->count++] = item;
    return WP_OK;
done:
    wp_node_free(item.key);
    wp_node_free(item.value);
    return status;
}

wp_status wp_node_append(wp_node *sequence, wp_node *value, wp_error *error) {
    return add_item(sequence, false, (wp_item){NULL, value}, WP_OK, error);
}

wp_status wp_node_insert(wp_node *dict, wp_node *key, wp_node *value, wp_error *error) {
    return add_item(dict, true, (wp_item){key, value}, WP_OK, error);
}

wp_status wp_node_add(wp_node *parent, wp_node *key, wp_node *value, wp_status status,
                      wp_error *error) {
    return add_item(parent, parent && parent->kind == WP_DICT, (wp_item){key, value}, status,
                    error);
}

wp_status wp_node_put(wp_node *dict, const char *key, wp_node *value, wp_error *error) {
    return wp_node_insert(dict, wp_node_new_text(key), value, error);
}

wp_status wp_node_set_tag(wp_node *node, const char *tag, wp_node *detail, wp_error *error) {
    wp_status status = WP_OK;
    if (!tag || (detail && detail->holds_tensor)) {
        WP_CHECK(WP_FAIL(error, WP_INVALID, "A tag needs a name, and its detail holds no tensor."));
    }
    if (detail) {
        WP_CHECK(check_depth(node, detail, error));
    }
    char *kept = node ? strdup(tag) : NULL;
    if (!kept) {
        WP_CHECK(WP_OUT_OF_MEMORY(error));
    }
    free(node->tag);
    wp_node_free(node->detail);
    node->tag = kept;
    node->detail = detail;
    adopt(node, detail, SIZE_MAX);
    return WP_OK;
done:
    wp_node_free(detail);
    return status;
}

static wp_status copy_items(const wp_node *node, wp_node *copy, wp_error *error) {
    for (size_t i = 0; i < node->count; i++) {
        wp_item item = {0};
        if (node->kind == WP_DICT) {
            WP_TRY(wp_node_copy(node->items[i].key, &item.key, error));
        }
        wp_status status = wp_node_copy(node->items[i].value, &item.value, error);
        WP_TRY(wp_node_add(copy, item.key, item.value, status, error));
    }
    return WP_OK;
}

wp_status wp_node_copy_tag(const wp_node *node, wp_node **copy, wp_status status, wp_error *error) {
    wp_node *detail = NULL;
    WP_CHECK(*copy ? status : WP_OUT_OF_MEMORY(error));
    if (node->tag) {
        WP_CHECK(node->detail ? wp_node_copy(node->detail, &detail, error) : WP_OK);
        WP_CHECK(wp_node_set_tag(*copy, node->tag, detail, error));
    }
    return WP_OK;
done:
    wp_node_free(*copy);
    *copy = NULL;
    return status;
}

wp_status wp_node_copy(const wp_node *node, wp_node **out, wp_error *error) {
    wp_status status = WP_OK;
    wp_node *copy = NULL;
    *out = NULL;
    if (node->kind == WP_TENSOR) {
        WP_TRY(wp_node_new_tensor(node->tensor, &copy, error));
        copy->entry = node->entry;
    } else {
        copy = holds_data(node->kind) ? wp_node_new_data(node->kind, node->data, node->size)
                                      : new_node(node->kind, 0);
        if (!copy) {
            return WP_OUT_OF_MEMORY(error);
        }
    }
    if (wp_node_is_container(node)) {
        status = copy_items(node, copy, error);
    } else if (node->kind < WP_TENSOR && !holds_data(node->kind)) {
        memcpy(&copy->integer, &node->integer, sizeof copy->integer);
    }
    *out = copy;
    return wp_node_copy_tag(node, out, status, error);
}

wp_kind wp_node_kind(const wp_node *node) {
    return node->kind;
}

const char *wp_node_tag(const wp_node *node) {
    return node->tag;
}

const wp_node *wp_node_detail(const wp_node *node) {
    return node->detail;
}

bool wp_node_flag(const wp_node *node) {
    return node->kind == WP_FLAG && node->flag;
}

int64_t wp_node_integer(const wp_node *node) {
    return node->kind == WP_INTEGER ? node->integer : 0;
}

double wp_node_real(const wp_node *node) {
    return node->kind == WP_REAL ? node->real : 0;
}

const char *wp_node_data(const wp_node *node, size_t *size_bytes) {
    if (size_bytes) {
        *size_bytes = holds_data(node->kind) ? node->size : 0;
    }
    return holds_data(node->kind) ? node->data : NULL;
}

const wp_tensor *wp_node_tensor(const wp_node *node) {
    return node->kind == WP_TENSOR ? node->tensor : NULL;
}

size_t wp_node_entry(const wp_node *node) {
    return node->kind == WP_TENSOR ? node->entry : SIZE_MAX;
}

size_t wp_node_count(const wp_node *container) {
    return wp_node_is_container(container) ? container->count : 0;
}

const wp_node *wp_node_child(const wp_node *container, size_t index) {
    return index < wp_node_count(container) ? container->items[index].value : NULL;
}

const wp_node *wp_node_key(const wp_node *dict, size_t index) {
    return index < wp_node_count(dict) ? dict->items[index].key : NULL;
}

static bool tensors_alike(const wp_tensor *a, const wp_tensor *b) {
    return strcmp(wp_tensor_type(a), wp_tensor_type(b)) == 0 && a->ndim == b->ndim &&
           wp_shape_equal(a->ndim, wp_tensor_whole_shape(a), wp_tensor_whole_shape(b));
}

bool wp_node_equal(const wp_node *a, const wp_node *b) {
    if (!a || !b) {
        return a == b;
    }
    if (a->kind != b->kind || !a->tag != !b->tag || (a->tag && strcmp(a->tag, b->tag) != 0) ||
        !wp_node_equal(a->detail, b->detail)) {
        return false;
    }
    if (a->kind == WP_TENSOR) {
        return tensors_alike(a->tensor, b->tensor);
    }
    if (holds_data(a->kind)) {
        return a->size == b->size && memcmp(a->data, b->data, a->size) == 0;
    }
    if (!wp_node_is_container(a)) {
        return a->integer == b->integer; /* the bits of any scalar */
    }
    bool equal = a->count == b->count;
    for (size_t i = 0; equal && i < a->count; i++) {
        equal = wp_node_equal(a->items[i].key, b->items[i].key) &&
                wp_node_equal(a->items[i].value, b->items[i].value);
    }
    return equal;
}
