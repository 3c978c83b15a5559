#include "source/pickle/tree.h"

#include "base/error.h"
#include "format/json.h"
#include "format/tree_json.h"

#include <stdio.h>
#include <string.h>

/* A tree may have this many nodes, and bytes of text, beyond a multiple of its pickle's. */
#define FREE_STEPS UINT64_C(1000000)
#define FREE_COPY_BYTES (64 * WP_MIB)
#define MAX_EXPANSION 4
/* A reference of two bytes to a key is no expansion to speak of. */
#define FREE_BYTES_PER_VALUE 64

wp_status wp_walk_spend(wp_walk *walk, uint64_t steps, uint64_t bytes) {
    walk->step_count += steps;
    walk->copied_bytes += wp_min(bytes, INT64_MAX);
    if (walk->step_count > walk->step_limit || walk->copied_bytes > walk->copy_limit) {
        return WP_FAIL(walk->error, WP_UNSUPPORTED,
                       "%s has a pickle whose %s expand past the limit for a file of its size.",
                       walk->pickle->path,
                       walk->step_count > walk->step_limit ? "shared values" : "strings and names");
    }
    return WP_OK;
}

wp_status wp_walk_descend(wp_walk *walk) {
    if (walk->depth++ > WP_MAX_DEPTH) {
        return WP_FAIL(walk->error, WP_UNSUPPORTED, "The tree is nested more than %d levels deep.",
                       WP_MAX_DEPTH);
    }
    return WP_OK;
}

static wp_status made(wp_walk *walk, wp_node *node, wp_node **out) {
    *out = node;
    return node ? WP_OK : WP_OUT_OF_MEMORY(walk->error);
}

wp_status wp_walk_tagged(wp_walk *walk, wp_node *node, const char *tag, wp_node **out) {
    WP_TRY(made(walk, node, out));
    return wp_node_set_tag(node, tag, NULL, walk->error);
}

static wp_status walk_string(wp_walk *walk, const wp_value *value, wp_node **out) {
    WP_TRY(wp_walk_spend(walk, 0, value->size));
    wp_buffer loaded = {0};
    wp_status status;
    WP_CHECK(value->data ? WP_OK
                         : wp_region_load(value->stored, 0, value->size, &loaded, walk->error));
    const char *data = value->data ? value->data : loaded.data;
    wp_kind kind = value->kind == WP_VALUE_BIG_INTEGER ? WP_BIG_INTEGER : WP_TEXT;
    if (value->kind == WP_VALUE_BYTES ||
        (value->kind == WP_VALUE_OLD_STRING && !wp_utf8_is_valid(data, value->size))) {
        kind = WP_BYTES;
    }
    status = made(walk, wp_node_new_data(kind, data, value->size), out);
done:
    wp_buffer_free(&loaded);
    return status;
}

/* Whether the node can be a key, and would be hashable in Python. */
static bool is_plain(const wp_node *node) {
    wp_kind kind = wp_node_kind(node);
    if (kind == WP_TENSOR || kind == WP_LIST || kind == WP_DICT ||
        (kind == WP_SET && !wp_node_tag(node))) {
        return false;
    }
    for (size_t i = 0; i < wp_node_count(node); i++) {
        if (!is_plain(wp_node_child(node, i))) {
            return false;
        }
    }
    return true;
}

static wp_status walk_items(wp_walk *walk, const wp_values *items, wp_kind kind, wp_node **out) {
    WP_TRY(made(walk, wp_node_new(kind), out));
    for (size_t i = 0; i < items->count; i++) {
        wp_node *item = NULL;
        wp_status status = wp_walk_value(walk, items->items[i], &item);
        WP_TRY(wp_node_add(*out, NULL, item, status, walk->error));
    }
    return WP_OK;
}

/* A set of objects stays a list, because their records may be equal and cannot be hashed. */
static wp_status walk_set(wp_walk *walk, const wp_value *value, wp_node **out) {
    WP_TRY(walk_items(walk, &value->list, WP_LIST, out));
    for (size_t i = 0; i < wp_node_count(*out); i++) {
        if (!is_plain(wp_node_child(*out, i))) {
            return WP_OK;
        }
    }
    (*out)->kind = WP_SET;
    return value->kind == WP_VALUE_FROZENSET ? wp_walk_tagged(walk, *out, "frozenset", out) : WP_OK;
}

/* Takes over `key`. A key that is already there is an error unless `claimed` is given. */
static wp_status insert(wp_walk *walk, wp_walk_dict *dict, wp_node *key, wp_value *value,
                        bool *claimed) {
    wp_status status;
    wp_node *node = NULL;
    size_t earlier = WP_ABSENT;
    WP_TRY(key ? WP_OK : WP_OUT_OF_MEMORY(walk->error));
    wp_buffer_truncate(&dict->text, 0);
    wp_tree_write(key, NULL, &dict->text);
    WP_CHECK(wp_buffer_check(&dict->text, walk->error));
    WP_CHECK(
        wp_table_add_copy(&dict->keys, dict->text.data, dict->text.size, 0, &earlier, walk->error));
    if (claimed) {
        *claimed = earlier == WP_ABSENT;
    }
    if (earlier != WP_ABSENT) {
        status = claimed ? WP_OK
                         : WP_FAIL(walk->error, WP_CORRUPT,
                                   "%s is damaged: a dict in its pickle has the key %.200s twice.",
                                   walk->pickle->path, dict->text.data);
        goto done;
    }
    walk->path_bytes += dict->text.size;
    WP_CHECK(wp_walk_value(walk, value, &node));
    walk->path_bytes -= dict->text.size;
    return wp_node_insert(dict->node, key, node, walk->error);
done:
    wp_node_free(key);
    wp_node_free(node);
    return status;
}

wp_status wp_walk_put(wp_walk *walk, wp_walk_dict *dict, const char *key, wp_value *value) {
    WP_TRY(wp_walk_spend(walk, 1, strlen(key)));
    return insert(walk, dict, wp_node_new_text(key), value, NULL);
}

void wp_walk_dict_finish(wp_walk_dict *dict) {
    wp_table_free(&dict->keys);
    wp_buffer_free(&dict->text);
}

/* An object that is a key, such as a parameter in an optimizer's state, is named by its place. */
static wp_status walk_key(wp_walk *walk, wp_value *value, size_t place, wp_node **out) {
    const char *name = wp_value_name(value);
    /* No object with a state is plain, and a walk would use up the one copy of a cyclic one. */
    if (value->kind != WP_VALUE_OBJECT || !value->object->state) {
        WP_TRY(wp_walk_value(walk, value, out));
        if (is_plain(*out)) {
            return WP_OK;
        }
        name = wp_node_kind(*out) == WP_TENSOR ? "tensor" : name;
    }
    WP_TRY(wp_walk_spend(walk, 1, 0));
    char text[256];
    (void)snprintf(text, sizeof text, "<%.200s %zu>", *name ? name : "object", place);
    wp_node_free(*out);
    return made(walk, wp_node_new_text(text), out);
}

static wp_status put_pairs(wp_walk *walk, wp_walk_dict *dict, const wp_values *pairs,
                           bool skip_repeats) {
    for (size_t i = 0; i < pairs->count; i += 2) {
        wp_node *key = NULL;
        wp_status status = walk_key(walk, pairs->items[i], i / 2, &key);
        if (status != WP_OK) {
            wp_node_free(key);
            return status;
        }
        bool claimed = false;
        WP_TRY(insert(walk, dict, key, pairs->items[i + 1], skip_repeats ? &claimed : NULL));
    }
    return WP_OK;
}

wp_status wp_walk_pairs(wp_walk *walk, const wp_values *pairs, wp_node **out) {
    WP_TRY(made(walk, wp_node_new(WP_DICT), out));
    wp_walk_dict dict = {.node = *out};
    wp_status status = put_pairs(walk, &dict, pairs, false);
    wp_walk_dict_finish(&dict);
    return status;
}

wp_status wp_walk_record(wp_walk *walk, const char *name, const wp_field *fields, size_t count,
                         wp_node **out) {
    WP_TRY(wp_walk_spend(walk, 1, strlen(name)));
    WP_TRY(wp_record_new(name, out, walk->error));
    wp_walk_dict dict = {.node = *out};
    wp_status status = WP_OK;
    for (size_t i = 0; status == WP_OK && i < count; i++) {
        if (fields[i].value) {
            status = wp_walk_put(walk, &dict, fields[i].key, fields[i].value);
        }
    }
    wp_walk_dict_finish(&dict);
    return status;
}

/* If an attribute has the name, as "args" often does, the part goes under "<args>". */
static wp_status put_part(wp_walk *walk, wp_walk_dict *dict, const char *key, wp_value *value) {
    bool claimed = false;
    WP_TRY(insert(walk, dict, wp_node_new_text(key), value, &claimed));
    char other[32];
    (void)snprintf(other, sizeof other, "<%s>", key);
    return claimed ? WP_OK : wp_walk_put(walk, dict, other, value);
}

static bool is_dict_or_none(const wp_value *value) {
    return wp_value_is(value, WP_VALUE_DICT) || wp_value_is(value, WP_VALUE_NONE);
}

/* A state is a dict of attributes, a pair of them for a class with slots, or anything at all. A
 * subclass of dict may repeat its items as attributes. */
static wp_status put_state(wp_walk *walk, wp_walk_dict *dict, wp_value *state) {
    if (!state || is_dict_or_none(state)) {
        return put_pairs(walk, dict, wp_value_pairs(state), true);
    }
    if (state->kind == WP_VALUE_TUPLE && state->list.count == 2 &&
        is_dict_or_none(state->list.items[0]) && state->list.items[1]->kind == WP_VALUE_DICT) {
        WP_TRY(put_pairs(walk, dict, wp_value_pairs(state->list.items[0]), true));
        return put_pairs(walk, dict, wp_value_pairs(state->list.items[1]), true);
    }
    return put_part(walk, dict, "state", state);
}

wp_status wp_walk_object(wp_walk *walk, const char *name, const wp_object *object, wp_node **out) {
    WP_TRY(wp_walk_record(walk, *name ? name : "builtins.object", NULL, 0, out));
    wp_status status;
    wp_walk_dict dict = {.node = *out};
    wp_value items = {.kind = WP_VALUE_LIST, .list = object->items};
    const wp_field parts[] = {
        {"callable", *name ? NULL : object->callable},
        {"args", wp_value_length(object->args) ? object->args : NULL},
        {"kwargs", wp_value_pairs(object->kwargs)->count ? object->kwargs : NULL},
        {"items", object->items.count ? &items : NULL},
    };
    WP_CHECK(put_pairs(walk, &dict, &object->pairs, false));
    WP_CHECK(put_state(walk, &dict, object->state));
    for (size_t i = 0; i < WP_COUNT(parts); i++) {
        if (parts[i].value) {
            WP_CHECK(put_part(walk, &dict, parts[i].key, parts[i].value));
        }
    }
done:
    wp_walk_dict_finish(&dict);
    return status;
}

static wp_status walk_named(wp_walk *walk, wp_value *value, wp_node **out) {
    for (wp_format_table format = walk->source->formats; *format; format++) {
        WP_TRY((*format)->unpickle ? (*format)->unpickle(walk, value, out) : WP_OK);
        if (*out) {
            return WP_OK;
        }
    }
    if (value->kind == WP_VALUE_OBJECT) {
        return wp_walk_object(walk, wp_value_name(value), value->object, out);
    }
    if (value->kind == WP_VALUE_GLOBAL) {
        return wp_walk_record(walk, value->data, NULL, 0, out);
    }
    return wp_walk_record(walk, "pickle.persistent_id", &(wp_field){"id", value->list.items[0]}, 1,
                          out);
}

static wp_status walk_kind(wp_walk *walk, wp_value *value, wp_node **out) {
    switch (value->kind) {
    case WP_VALUE_NONE:
        return made(walk, wp_node_new(WP_NONE), out);
    case WP_VALUE_FLAG:
        return made(walk, wp_node_new_flag(value->integer != 0), out);
    case WP_VALUE_INTEGER:
        return made(walk, wp_node_new_integer(value->integer), out);
    case WP_VALUE_REAL:
        return made(walk, wp_node_new_real(value->real), out);
    case WP_VALUE_BIG_INTEGER:
    case WP_VALUE_TEXT:
    case WP_VALUE_BYTES:
    case WP_VALUE_OLD_STRING:
        return walk_string(walk, value, out);
    case WP_VALUE_LIST:
        return walk_items(walk, &value->list, WP_LIST, out);
    case WP_VALUE_TUPLE:
        return walk_items(walk, &value->list, WP_TUPLE, out);
    case WP_VALUE_SET:
    case WP_VALUE_FROZENSET:
        return walk_set(walk, value, out);
    case WP_VALUE_DICT:
        return wp_walk_pairs(walk, &value->list, out);
    default:
        return walk_named(walk, value, out);
    }
}

/* A tree cannot hold a cycle, so the way back becomes a record. A value with a cycle below it is
 * also written out only once: objects that all refer to each other would otherwise be repeated
 * along every path between them. */
wp_status wp_walk_value(wp_walk *walk, wp_value *value, wp_node **out) {
    WP_TRY(wp_walk_spend(walk, 1, 0));
    if (value->entered || value->cyclic) {
        walk->cycle_count++;
        return wp_walk_record(walk, "pickle.cycle", NULL, 0, out);
    }
    uint64_t cycles_before = walk->cycle_count;
    WP_TRY(wp_walk_descend(walk));
    value->entered = true;
    WP_TRY(walk_kind(walk, value, out));
    value->entered = false;
    value->cyclic = walk->cycle_count != cycles_before;
    walk->depth--;
    return wp_node_kind(*out) == WP_TENSOR ? wp_walk_spend(walk, 0, walk->path_bytes) : WP_OK;
}

wp_status wp_pickle_to_tree(wp_foreign *source, wp_pickle *pickle, wp_value *root, wp_node **out,
                            wp_error *error) {
    uint64_t copy_limit = FREE_COPY_BYTES + FREE_BYTES_PER_VALUE * pickle->value_count +
                          MAX_EXPANSION * wp_min(pickle->parsed_bytes, WP_PICKLE_MAX_BYTES);
    wp_walk walk = {
        .source = source,
        .pickle = pickle,
        .error = error,
        .step_limit =
            FREE_STEPS + wp_min(MAX_EXPANSION * pickle->value_count, WP_PICKLE_MAX_VALUES),
        .copy_limit = wp_min(copy_limit, WP_PICKLE_MAX_BYTES),
    };
    wp_status status = wp_walk_value(&walk, root, out);
    /* The tree's own refusals do not know the file. */
    if (status == WP_UNSUPPORTED && error &&
        strncmp(error->message, pickle->path, strlen(pickle->path)) != 0) {
        wp_error_prepend(error, "%s is past a limit. ", pickle->path);
    }
    return status;
}
