/* Paths and values as text. */
#include "format/json.h"
#include "format/tensor.h"
#include "format/tree.h"

#include <stdio.h>

enum { SHOWN_BYTES = 16 };

static void write_value(const wp_node *node, wp_buffer *out);

static void write_items(const wp_node *node, wp_buffer *out) {
    const char *brackets = node->kind == WP_LIST ? "[]" : "{}";
    brackets = node->kind == WP_TUPLE ? "()" : brackets;
    wp_buffer_add(out, brackets, 1);
    for (size_t i = 0; i < node->count; i++) {
        wp_buffer_text(out, i ? ", " : "");
        if (node->items[i].key) {
            write_value(node->items[i].key, out);
            wp_buffer_text(out, ": ");
        }
        write_value(node->items[i].value, out);
    }
    wp_buffer_add(out, brackets + 1, 1);
}

/* A NumPy scalar is stored as its bytes, but people want to see its value. */
static bool write_scalar(const wp_node *node, wp_buffer *out) {
    if (!node->tag || strcmp(node->tag, "numpy.scalar") != 0 || !node->detail) {
        return false;
    }
    wp_dtype dtype = wp_dtype_from_name(wp_node_data(node->detail, NULL));
    if (!dtype || wp_dtype_bytes(dtype) != node->size) {
        return false;
    }
    int64_t integer = 0;
    double real = 0;
    char text[32];
    if (dtype <= WP_INT64 && dtype != WP_UINT64 &&
        wp_dtype_convert(dtype, node->data, WP_INT64, &integer, 1, NULL) == WP_OK) {
        wp_buffer_integer(out, integer);
    } else if (wp_dtype_convert(dtype, node->data, WP_FLOAT64, &real, 1, NULL) == WP_OK) {
        wp_buffer_text(out, wp_real_format(real, text));
    } else {
        return false;
    }
    return true;
}

static void write_value(const wp_node *node, wp_buffer *out) {
    char text[128];
    switch (node->kind) {
    case WP_NONE:
        wp_buffer_text(out, "None");
        break;
    case WP_FLAG:
        wp_buffer_text(out, node->flag ? "True" : "False");
        break;
    case WP_INTEGER:
        wp_buffer_integer(out, node->integer);
        break;
    case WP_BIG_INTEGER:
        wp_utf8_write(out, node->data, node->size, NULL);
        break;
    case WP_REAL:
        wp_buffer_text(out, wp_real_format(node->real, text));
        break;
    case WP_TEXT:
        wp_buffer_text(out, "\"");
        wp_utf8_write(out, node->data, node->size, NULL);
        wp_buffer_text(out, "\"");
        break;
    case WP_BYTES:
        if (!write_scalar(node, out)) {
            wp_buffer_printf(out, "<%zu bytes%s", node->size, node->size ? " " : "");
            wp_buffer_hex(out, node->data, node->size < SHOWN_BYTES ? node->size : SHOWN_BYTES);
            wp_buffer_text(out, node->size > SHOWN_BYTES ? "...>" : ">");
        }
        break;
    case WP_TENSOR:
        wp_buffer_text(out, wp_tensor_type(node->tensor));
        wp_buffer_text(
            out, wp_shape_format(node->tensor->ndim, wp_tensor_whole_shape(node->tensor), text));
        break;
    default:
        write_items(node, out);
    }
}

static void write_part(const wp_node *parent, size_t index, wp_buffer *out) {
    const wp_node *key = wp_node_key(parent, index);
    if (!key) {
        wp_buffer_integer(out, (int64_t)index);
    } else if (key->kind == WP_TEXT) {
        wp_utf8_write(out, key->data, key->size, NULL);
    } else if (key->kind == WP_BYTES && !key->tag) {
        wp_buffer_hex(out, key->data, key->size);
    } else {
        write_value(key, out);
    }
}

void wp_node_write_path(const wp_node *node, wp_buffer *out) {
    if (!node->parent) {
        return;
    }
    if (node->parent->parent) {
        wp_node_write_path(node->parent, out);
        wp_buffer_text(out, "/");
    }
    write_part(node->parent, node->index, out);
}

static size_t hand_over(wp_buffer *written, char *text, size_t capacity) {
    size_t size = written->size;
    if (capacity) {
        (void)snprintf(text, capacity, "%s", wp_buffer_string(written));
    }
    wp_buffer_free(written);
    return size;
}

size_t wp_node_path(const wp_node *node, char *text, size_t capacity) {
    wp_buffer written = {0};
    wp_node_write_path(node, &written);
    return hand_over(&written, text, capacity);
}

size_t wp_node_format(const wp_node *node, char *text, size_t capacity) {
    wp_buffer written = {0};
    write_value(node, &written);
    return hand_over(&written, text, capacity);
}

/* A key may hold slashes itself, so every key that the path starts with is tried. */
static const wp_node *find_below(const wp_node *node, const char *path, wp_buffer *part) {
    for (size_t i = 0; i < wp_node_count(node); i++) {
        wp_buffer_truncate(part, 0);
        write_part(node, i, part);
        size_t size = part->size;
        if (part->failed || strncmp(path, wp_buffer_string(part), size) != 0) {
            continue;
        }
        const wp_node *found = node->items[i].value;
        if (path[size]) {
            found = path[size] == '/' ? find_below(found, path + size + 1, part) : NULL;
        }
        if (found) {
            return found;
        }
    }
    return NULL;
}

const wp_node *wp_node_find(const wp_node *root, const char *path) {
    wp_buffer part = {0};
    const wp_node *found = *path ? find_below(root, path, &part) : root;
    wp_buffer_free(&part);
    return found;
}
