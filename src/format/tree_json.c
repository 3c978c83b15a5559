#include "format/tree_json.h"

#include "base/checked.h"
#include "base/error.h"

/* The member that holds each kind which JSON has no form for. */
static const char *const members[] = {
    [WP_BIG_INTEGER] = "int", [WP_TEXT] = "text", [WP_BYTES] = "bytes", [WP_TENSOR] = "tensor",
    [WP_TUPLE] = "tuple",     [WP_SET] = "set",   [WP_DICT] = "dict",
};

static void write_items(const wp_node *node, const wp_leaves *leaves, wp_buffer *out) {
    wp_buffer_text(out, "[");
    for (size_t i = 0; i < node->count; i++) {
        const wp_item *item = &node->items[i];
        wp_buffer_text(out, i ? "," : "");
        if (item->key) {
            wp_buffer_text(out, "[");
            wp_tree_write(item->key, NULL, out);
            wp_buffer_text(out, ",");
        }
        wp_tree_write(item->value, leaves, out);
        wp_buffer_text(out, item->key ? "]" : "");
    }
    wp_buffer_text(out, "]");
}

static void write_member(const wp_node *node, const wp_leaves *leaves, wp_buffer *out) {
    wp_buffer_text(out, "{\"");
    wp_buffer_text(out, members[node->kind]);
    wp_buffer_text(out, "\":");
    if (node->kind == WP_TENSOR) {
        wp_json_write_string(out,
                             leaves ? leaves->items[leaves->items[node->entry].tied_to].name : "");
    } else if (node->kind == WP_BIG_INTEGER) {
        wp_json_write_string(out, node->data);
    } else if (wp_node_is_container(node)) {
        write_items(node, leaves, out);
    } else {
        wp_buffer_text(out, "\"");
        wp_buffer_hex(out, node->data, node->size);
        wp_buffer_text(out, "\"");
    }
    wp_buffer_text(out, "}");
}

void wp_tree_write(const wp_node *node, const wp_leaves *leaves, wp_buffer *out) {
    if (node->tag) {
        wp_buffer_text(out, "{\"tag\":");
        wp_json_write_string(out, node->tag);
        if (node->detail) {
            wp_buffer_text(out, ",\"detail\":");
            wp_tree_write(node->detail, NULL, out);
        }
        wp_buffer_text(out, ",\"value\":");
    }
    if (node->kind == WP_NONE) {
        wp_buffer_text(out, "null");
    } else if (node->kind == WP_FLAG) {
        wp_buffer_text(out, node->flag ? "true" : "false");
    } else if (node->kind == WP_INTEGER) {
        wp_buffer_integer(out, node->integer);
    } else if (node->kind == WP_REAL) {
        wp_json_write_real(out, node->real);
    } else if (node->kind == WP_TEXT && wp_utf8_is_valid(node->data, node->size)) {
        wp_json_write_string(out, node->data);
    } else if (node->kind == WP_LIST) {
        write_items(node, leaves, out);
    } else {
        write_member(node, leaves, out);
    }
    wp_buffer_text(out, node->tag ? "}" : "");
}

static wp_status malformed(const wp_tree_reading *reading, wp_error *error) {
    return wp_json_malformed(reading->label, "tree", error);
}

static wp_status read_item(const json_t *item, const wp_tree_reading *reading, wp_node *container,
                           wp_error *error) {
    wp_node *key = NULL;
    wp_node *value = NULL;
    if (container->kind != WP_DICT) {
        WP_TRY(wp_tree_read(item, reading, &value, error));
        return wp_node_append(container, value, error);
    }
    if (json_array_size(item) != 2) {
        return malformed(reading, error);
    }
    WP_TRY(wp_tree_read(json_array_get(item, 0), reading, &key, error));
    wp_status status = wp_tree_read(json_array_get(item, 1), reading, &value, error);
    return wp_node_add(container, key, value, status, error);
}

/* The functions below may leave a node in `out` when they fail, or NULL when they succeed: the
 * caller frees the one and reports the other as a lack of memory. */
static wp_status read_items(const json_t *items, wp_kind kind, const wp_tree_reading *reading,
                            wp_node **out, wp_error *error) {
    if (!json_is_array(items)) {
        return malformed(reading, error);
    }
    *out = wp_node_new(kind);
    for (size_t i = 0; *out && i < json_array_size(items); i++) {
        WP_TRY(read_item(json_array_get(items, i), reading, *out, error));
    }
    return WP_OK;
}

static wp_status read_member(const json_t *value, wp_kind kind, const wp_tree_reading *reading,
                             wp_node **out, wp_error *error) {
    const char *text = json_string_value(value);
    size_t size = json_string_length(value);
    if (kind >= WP_LIST) {
        return read_items(value, kind, reading, out, error);
    }
    if (!text) {
        return malformed(reading, error);
    }
    if (kind == WP_TENSOR) {
        return reading->tensor(reading->context, text, out, error);
    }
    *out = wp_node_new_data(kind, text, kind == WP_BIG_INTEGER ? size : size / 2);
    if (*out && kind != WP_BIG_INTEGER && !wp_json_read_hex(value, (*out)->data, size / 2)) {
        return malformed(reading, error);
    }
    return WP_OK;
}

static wp_status read_object(const json_t *value, const wp_tree_reading *reading, wp_node **out,
                             wp_error *error) {
    const char *tag = json_string_value(json_object_get(value, "tag"));
    if (tag) {
        const json_t *stored_detail = json_object_get(value, "detail");
        wp_node *detail = NULL;
        WP_TRY(wp_tree_read(json_object_get(value, "value"), reading, out, error));
        if (stored_detail) {
            WP_TRY(wp_tree_read(stored_detail, reading, &detail, error));
        }
        return wp_node_set_tag(*out, tag, detail, error);
    }
    for (size_t kind = 0; kind < WP_COUNT(members); kind++) {
        const json_t *member = members[kind] ? json_object_get(value, members[kind]) : NULL;
        if (member) {
            return read_member(member, (wp_kind)kind, reading, out, error);
        }
    }
    return malformed(reading, error);
}

wp_status wp_tree_read(const json_t *value, const wp_tree_reading *reading, wp_node **out,
                       wp_error *error) {
    wp_status status = WP_OK;
    double real = 0;
    *out = NULL;
    if (json_is_null(value)) {
        *out = wp_node_new(WP_NONE);
    } else if (json_is_boolean(value)) {
        *out = wp_node_new_flag(json_is_true(value));
    } else if (json_is_integer(value)) {
        *out = wp_node_new_integer(json_integer_value(value));
    } else if (json_is_string(value)) {
        *out = wp_node_new_text(json_string_value(value));
    } else if (json_is_array(value)) {
        status = read_items(value, WP_LIST, reading, out, error);
    } else if (wp_json_read_real(value, &real)) {
        *out = wp_node_new_real(real);
    } else {
        status = read_object(value, reading, out, error);
    }
    if (status == WP_OK) {
        return *out ? WP_OK : WP_OUT_OF_MEMORY(error);
    }
    wp_node_free(*out);
    *out = NULL;
    return status == WP_INVALID || status == WP_UNSUPPORTED ? malformed(reading, error) : status;
}

static bool same_frame(const json_t *a, const json_t *b) {
    const char *key = NULL;
    json_t *value = NULL;
    if (json_is_array(a) && json_is_array(b)) {
        return json_array_size(a) == json_array_size(b);
    }
    if (!json_is_object(a) || !json_is_object(b) || json_object_size(a) != json_object_size(b)) {
        return false;
    }
    json_object_foreach((json_t *)a, key, value) {
        if (!json_object_get(b, key)) {
            return false;
        }
    }
    return true;
}

static void write_changes(const json_t *base, const json_t *own, wp_buffer *path, size_t *count,
                          wp_buffer *out) {
    size_t path_size = path->size;
    const char *key = NULL;
    json_t *value = NULL;
    if (!same_frame(base, own)) {
        /* 0.0 equals -0.0 for Jansson, but not here. */
        if (!json_equal(base, own) ||
            __builtin_signbit(json_real_value(base)) != __builtin_signbit(json_real_value(own))) {
            wp_buffer_printf(out, "%s[[%s],", (*count)++ ? "," : "",
                             wp_buffer_string(path) + (path_size ? 1 : 0));
            wp_json_write_value(out, own);
            wp_buffer_text(out, "]");
        }
        return;
    }
    for (size_t i = 0; i < json_array_size(own); i++) {
        wp_buffer_text(path, ",");
        wp_buffer_integer(path, (int64_t)i);
        write_changes(json_array_get(base, i), json_array_get(own, i), path, count, out);
        wp_buffer_truncate(path, path_size);
    }
    json_object_foreach((json_t *)own, key, value) {
        wp_buffer_text(path, ",");
        wp_json_write_string(path, key);
        write_changes(json_object_get(base, key), value, path, count, out);
        wp_buffer_truncate(path, path_size);
    }
}

void wp_tree_write_patch(const json_t *base, const json_t *own, wp_buffer *out) {
    wp_buffer path = {0};
    size_t count = 0;
    wp_buffer_text(out, "[");
    write_changes(base, own, &path, &count, out);
    wp_buffer_text(out, "]");
    out->failed = out->failed || path.failed;
    wp_buffer_free(&path);
}

static json_t *follow(const json_t *parent, const json_t *step) {
    if (json_is_string(step)) {
        return json_object_get(parent, json_string_value(step));
    }
    return json_is_integer(step) ? json_array_get(parent, (size_t)json_integer_value(step)) : NULL;
}

wp_status wp_tree_apply_patch(json_t **tree, const json_t *patch, const char *label,
                              wp_error *error) {
    /* Deeper than any valid tree, and it keeps a chain of patches from nesting without end. */
    enum { LONGEST_PATH = 4 * (WP_MAX_DEPTH + 1) };
    for (size_t i = 0; i < json_array_size(patch); i++) {
        const json_t *path = json_array_get(json_array_get(patch, i), 0);
        json_t *value = json_array_get(json_array_get(patch, i), 1);
        json_t *parent = NULL;
        json_t *old = *tree;
        const json_t *step = NULL;
        for (size_t k = 0; old && k < json_array_size(path); k++) {
            parent = old;
            step = json_array_get(path, k);
            old = follow(parent, step);
        }
        if (!old || !value || !json_is_array(path) || json_array_size(path) > LONGEST_PATH) {
            return wp_json_malformed(label, "tree", error);
        }
        if (!parent) {
            json_decref(*tree);
            *tree = json_incref(value);
        } else if (json_is_string(step)
                       ? json_object_set(parent, json_string_value(step), value)
                       : json_array_set(parent, (size_t)json_integer_value(step), value)) {
            return WP_OUT_OF_MEMORY(error);
        }
    }
    return WP_OK;
}
