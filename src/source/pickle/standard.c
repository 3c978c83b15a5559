/* The classes of Python's standard library that have a natural form in a tree. */
#include "source/pickle/tree.h"

#include "base/error.h"
#include "format/tree.h"

#include <string.h>

/* A state_dict carries its modules' versions in the attribute `_metadata`. */
static wp_status convert_ordered_dict(wp_walk *walk, const wp_object *object, wp_node **out) {
    WP_TRY(wp_walk_pairs(walk, &object->pairs, out));
    WP_TRY(wp_walk_spend(walk, wp_value_pairs(object->state)->count, 0));
    wp_value *metadata = wp_value_get(object->state, "_metadata");
    wp_node *detail = NULL;
    if (metadata) {
        wp_value key = {.kind = WP_VALUE_TEXT, .data = "_metadata", .size = strlen("_metadata")};
        wp_value *pair[] = {&key, metadata};
        wp_status status = wp_walk_pairs(walk, &(wp_values){.items = pair, .count = 2}, &detail);
        if (status != WP_OK || detail->holds_tensor) {
            wp_node_free(detail);
            detail = NULL;
        }
        WP_TRY(status);
    }
    return wp_node_set_tag(*out, "OrderedDict", detail, walk->error);
}

static wp_status convert_complex(wp_walk *walk, const wp_object *object, wp_node **out) {
    if (wp_value_length(object->args) != 2 ||
        !wp_value_is(wp_value_at(object->args, 0), WP_VALUE_REAL) ||
        !wp_value_is(wp_value_at(object->args, 1), WP_VALUE_REAL)) {
        return WP_OK;
    }
    WP_TRY(wp_walk_tagged(walk, wp_node_new(WP_TUPLE), "complex", out));
    WP_TRY(wp_node_append(*out, wp_node_new_real(wp_value_at(object->args, 0)->real), walk->error));
    return wp_node_append(*out, wp_node_new_real(wp_value_at(object->args, 1)->real), walk->error);
}

/* The arguments are the path's parts, of which a root ends with its own separator. */
static wp_status convert_path(wp_walk *walk, const wp_object *object, wp_node **out) {
    wp_status status = WP_OK;
    wp_buffer text = {0};
    for (size_t i = 0; i < wp_value_length(object->args); i++) {
        const char *part = wp_value_text(wp_value_at(object->args, i));
        WP_CHECK(wp_walk_spend(walk, 1, strlen(part)));
        if (!*part) {
            goto done;
        }
        if (text.size && !strchr("/\\", text.data[text.size - 1])) {
            wp_buffer_text(&text, "/");
        }
        wp_buffer_text(&text, part);
    }
    WP_CHECK(wp_buffer_check(&text, walk->error));
    status = wp_walk_tagged(walk, wp_node_new_text(text.size ? text.data : "."), "path", out);
done:
    wp_buffer_free(&text);
    return status;
}

wp_status wp_convert_standard(wp_walk *walk, wp_value *value, wp_node **out) {
    if (value->kind != WP_VALUE_OBJECT) {
        return WP_OK;
    }
    const wp_object *object = value->object;
    const char *name = wp_value_name(value);
    if (strcmp(name, "collections.OrderedDict") == 0) {
        return convert_ordered_dict(walk, object, out);
    }
    if (strcmp(name, "collections.Counter") == 0) {
        WP_TRY(wp_walk_pairs(walk, &object->pairs, out));
        return wp_walk_tagged(walk, *out, "Counter", out);
    }
    if (strcmp(name, "collections.defaultdict") == 0) {
        return wp_walk_pairs(walk, &object->pairs, out);
    }
    if (strcmp(name, "builtins.complex") == 0) {
        return convert_complex(walk, object, out);
    }
    if (strncmp(name, "pathlib.", strlen("pathlib.")) == 0) {
        return convert_path(walk, object, out);
    }
    return WP_OK;
}
