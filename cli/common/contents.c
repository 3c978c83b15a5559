#include "common/contents.h"

#include "common/frame.h"

#include <fnmatch.h>
#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>

wp_status cli_open(const cli_call *call, const char *path, const char *step, int rank,
                   wp_reader **out, wp_error *error) {
    wp_reader_options options = {.struct_size = sizeof options,
                                 .has_step = cli_has(call, step),
                                 .step = cli_number(call, step, 0),
                                 .rank = rank};
    return wp_reader_open(cli_text(call, path), &options, out, error);
}

int cli_world_size(const wp_reader *reader) {
    const wp_checkpoint *checkpoint = wp_reader_checkpoint(reader);
    return checkpoint != NULL && checkpoint->world_size > 1 ? checkpoint->world_size : 1;
}

bool cli_name_matches(const char *name, const char *wildcard) {
    return fnmatch(wildcard, name, FNM_LEADING_DIR) == 0;
}

static bool is_branch(const wp_node *node) {
    wp_kind kind = wp_node_kind(node);
    if (kind == WP_DICT) {
        return wp_node_count(node) > 0;
    }
    for (size_t i = 0; (kind == WP_LIST || kind == WP_TUPLE) && i < wp_node_count(node); i++) {
        if (wp_node_kind(wp_node_child(node, i)) >= WP_TENSOR) {
            return true;
        }
    }
    return false;
}

static char *path_of(const wp_node *node) {
    size_t capacity = wp_node_path(node, NULL, 0) + 1;
    char *path = cli_allocate(capacity, 1);
    wp_node_path(node, path, capacity);
    return path;
}

/* Takes over the leaf's name. */
static void add_leaf(cli_leaves *leaves, cli_leaf leaf) {
    leaves->items = cli_grow(leaves->items, leaves->count, sizeof leaf);
    leaves->items[leaves->count++] = leaf;
}

/* A pickle's unknown object is a record, whose class is listed as one more value. */
static bool is_record(const wp_node *node) {
    const char *tag = wp_node_tag(node);
    return tag != NULL && strcmp(tag, "record") == 0 && wp_node_detail(node) != NULL &&
           wp_node_kind(node) == WP_DICT;
}

/* Even with nothing in it, this is no value: its detail only says how to restore. */
static bool lists_changes(const wp_node *node) {
    return wp_node_tag(node) != NULL && strcmp(wp_node_tag(node), "changes") == 0;
}

static void collect(const wp_reader *reader, const wp_node *node, cli_leaves *leaves) {
    if (is_record(node)) {
        char *path = path_of(node);
        char *name = cli_format("%s%s__class__", path, path[0] != '\0' ? "/" : "");
        free(path);
        add_leaf(leaves, (cli_leaf){.name = name, .node = wp_node_detail(node)});
    }
    if (is_record(node) || lists_changes(node) || is_branch(node)) {
        for (size_t i = 0; i < wp_node_count(node); i++) {
            collect(reader, wp_node_child(node, i), leaves);
        }
        return;
    }
    cli_leaf leaf = {.node = node};
    if (wp_node_kind(node) == WP_TENSOR) {
        leaf.index = wp_node_entry(node);
        leaf.entry = wp_reader_entry(reader, leaf.index);
    }
    leaf.name = leaf.entry != NULL ? cli_format("%s", leaf.entry->name) : path_of(node);
    add_leaf(leaves, leaf);
}

wp_status cli_leaves_collect(const wp_reader *reader, const cli_call *call, cli_leaves *out,
                             wp_error *error) {
    return cli_leaves_collect_as(reader, call, NULL, out, error);
}

wp_status cli_leaves_collect_as(const wp_reader *reader, const cli_call *call, const char *prefix,
                                cli_leaves *out, wp_error *error) {
    cli_leaves all = {0};
    const wp_node *root = wp_reader_tree(reader);
    if (wp_node_kind(root) != WP_DICT || wp_node_count(root) > 0 || is_record(root)) {
        collect(reader, root, &all);
    }
    wp_status status = WP_OK;
    *out = (cli_leaves){0};
    for (size_t i = 0; i < all.count && status == WP_OK; i++) {
        bool selected = false;
        if (prefix != NULL) {
            char *name = all.items[i].name;
            all.items[i].name = cli_format("%s%s%s", prefix, name[0] != '\0' ? "/" : "", name);
            free(name);
        }
        status = wp_rules_select(call->rules, all.items[i].name, &selected, error);
        if (selected) {
            add_leaf(out, all.items[i]);
            all.items[i].name = NULL;
        }
    }
    cli_leaves_free(&all);
    return status;
}

void cli_leaves_free(cli_leaves *leaves) {
    for (size_t i = 0; i < leaves->count; i++) {
        free(leaves->items[i].name);
    }
    free(leaves->items);
    *leaves = (cli_leaves){0};
}

char *cli_value_text(const wp_node *node, size_t limit_bytes) {
    size_t length = wp_node_format(node, NULL, 0);
    size_t kept = length < limit_bytes ? length : limit_bytes;
    char *text = cli_allocate(kept + 2, 1);
    wp_node_format(node, text, kept + 2);
    if (kept == length) {
        return text;
    }
    while (kept > 0 && ((unsigned char)text[kept] & 0xc0U) == 0x80) {
        kept--;
    }
    bool counted = wp_node_kind(node) > WP_TENSOR;
    char *cut = cli_format("%.*s... (%zu %s)", (int)kept, text,
                           counted ? wp_node_count(node) : length, counted ? "items" : "bytes");
    free(text);
    return cut;
}

char *cli_shape_text(const wp_entry *entry) {
    char *text = cli_allocate((size_t)entry->ndim + 1, 24);
    char *end = stpcpy(text, "[");
    for (int i = 0; i < entry->ndim; i++) {
        end += sprintf(end, "%s%" PRId64, i > 0 ? ", " : "", entry->shape[i]);
    }
    *end = ']';
    return text;
}

json_t *cli_value_json(const wp_node *node) {
    size_t size_bytes = 0;
    switch (wp_node_kind(node)) {
    case WP_NONE:
        return json_null();
    case WP_FLAG:
        return json_boolean(wp_node_flag(node));
    case WP_INTEGER:
        return json_integer(wp_node_integer(node));
    case WP_REAL:
        return cli_json_real(wp_node_real(node));
    case WP_TEXT: {
        const char *data = wp_node_data(node, &size_bytes);
        return cli_json_data(data, size_bytes);
    }
    case WP_LIST:
    case WP_TUPLE:
    case WP_SET: {
        json_t *list = json_array();
        for (size_t i = 0; i < wp_node_count(node); i++) {
            cli_json_add(list, NULL, cli_value_json(wp_node_child(node, i)));
        }
        return list;
    }
    default:
        break;
    }
    if (wp_node_kind(node) == WP_DICT && wp_node_count(node) == 0) {
        return json_object();
    }
    char *text = cli_value_text(node, INT_MAX);
    json_t *value = cli_json_text(text);
    free(text);
    return value;
}

uint64_t cli_element_count(const wp_entry *entry) {
    uint64_t count = 1;
    for (int i = 0; i < entry->ndim; i++) {
        count *= (uint64_t)entry->shape[i];
    }
    return count;
}

bool cli_is_complex(wp_dtype dtype) {
    return dtype == WP_COMPLEX32 || dtype == WP_COMPLEX64 || dtype == WP_COMPLEX128;
}

wp_status cli_batch_fill(cli_batch *batch, wp_dtype dtype, const void *data, size_t count,
                         wp_error *error) {
    return wp_dtype_convert(dtype, data, batch->is_complex ? WP_COMPLEX128 : WP_FLOAT64,
                            batch->parts, count, error);
}

wp_status cli_read_piece(wp_reader *reader, size_t entry, uint64_t offset_bytes, void *target,
                         size_t size_bytes, cli_meter *meter, wp_error *error) {
    if (!cli_progress(meter->done_bytes, meter->total_bytes)) {
        return wp_error_set(error, WP_CANCELLED, "Interrupted.");
    }
    meter->done_bytes += size_bytes;
    return wp_reader_read_bytes(reader, entry, offset_bytes, target, size_bytes, error);
}
