/* Reads ".metadata", and the values that are no tensors. */
#include "source/dcp/dcp.h"

#include "base/error.h"
#include "format/tree.h"
#include "source/common/sniff.h"

#include <stdlib.h>

#define METADATA_MODULE "torch.distributed.checkpoint.metadata"
/* What each value's pickle may expand to is bounded, and this bounds their sum. */
#define MAX_VALUE_BYTES WP_GIB
#define LARGE_METADATA_BYTES (16 * WP_MIB)
#define KEPT_SOURCE_BYTES (64 * WP_KIB)

/* The source's `extra`. */
typedef struct folder_state {
    wp_dcp folder;
    wp_foreign **kept; /* the sources of values that have tensors within them */
    size_t kept_count;
    size_t kept_capacity;
} folder_state;

typedef struct data_file {
    wp_region region;
    uint64_t unclaimed_bytes;
} data_file;

typedef struct parser {
    folder_state *state;
    wp_dcp *folder;
    wp_pickle pickle;
    wp_table items; /* by name and offsets */
    wp_table file_numbers;
    data_file *files;
    size_t file_capacity;
    bool *used; /* for each item */
    uint64_t value_bytes;
    wp_dcp_nesting nesting;
} parser;

typedef struct item_key {
    size_t size;
    char bytes[WP_PICKLE_SHORT_BYTES + 1 + WP_MAX_DIMS * sizeof(int64_t)];
} item_key;

static wp_value *attribute(const wp_value *object, const char *name) {
    const wp_value *state = wp_value_is(object, WP_VALUE_OBJECT) ? object->object->state : NULL;
    /* These classes have a few fields each, and a search takes time in proportion to them. */
    return wp_value_pairs(state)->count <= 64 ? wp_value_get(state, name) : NULL;
}

static void make_key(const char *name, int ndim, const int64_t *start, item_key *key) {
    size_t name_bytes = strlen(name) + 1;
    key->size = name_bytes + (size_t)ndim * sizeof *start;
    memcpy(key->bytes, name, name_bytes);
    memcpy(key->bytes + name_bytes, start, key->size - name_bytes);
}

static wp_status check_name(const parser *p, const wp_value *name, wp_error *error) {
    if (!wp_value_is(name, WP_VALUE_TEXT)) {
        return WP_PICKLE_MALFORMED(&p->pickle, "a name", error);
    }
    return name->size <= WP_PICKLE_SHORT_BYTES
               ? WP_OK
               : WP_FAIL(error, WP_UNSUPPORTED, "%s has a name over the limit of %d bytes.",
                         p->pickle.path, WP_PICKLE_SHORT_BYTES);
}

static wp_status find_file(parser *p, const char *name, data_file **out, wp_error *error) {
    size_t number = wp_table_get(&p->file_numbers, name, strlen(name));
    if (number != WP_ABSENT) {
        *out = &p->files[number];
        return WP_OK;
    }
    if (!wp_sniff_stays_inside(name)) {
        return WP_FAIL(error, WP_CORRUPT,
                       "%s names the file %s, which is outside its folder and was not read.",
                       p->pickle.path, name);
    }
    number = p->file_numbers.count;
    if (number == WP_FOREIGN_MAX_FILES) {
        return WP_FAIL(error, WP_UNSUPPORTED, "%s is over the limit of %d data files.",
                       p->pickle.path, WP_FOREIGN_MAX_FILES);
    }
    wp_path parent;
    wp_path path;
    wp_path_parent(&parent, p->pickle.path);
    WP_TRY(wp_path_join(&path, parent.text, name, error));
    wp_path_facts facts;
    WP_TRY(wp_path_inspect(path.text, &facts, error));
    if (facts.kind != WP_PATH_FILE) {
        return WP_FAIL(error, WP_CORRUPT,
                       "%s is missing. Each rank writes its own files: copy those of all ranks "
                       "into one folder.",
                       path.text);
    }
    wp_foreign *source = p->folder->source;
    WP_TRY(wp_foreign_open_file(source, path.text, error));
    WP_TRY(WP_RESERVE(p->files, p->file_capacity, number + 1, error));
    p->files[number] = (data_file){source->file, source->file.size};
    *out = &p->files[number];
    return wp_table_add(&p->file_numbers, name, strlen(name), number, NULL, error);
}

static wp_status place_item(parser *p, const wp_value *info, wp_dcp_item *item, wp_error *error) {
    const char *file_name = wp_value_text(attribute(info, "relative_path"));
    const wp_value *transform = wp_value_at(attribute(info, "transform_descriptors"), 0);
    if (transform) {
        return WP_FAIL(error, WP_UNSUPPORTED,
                       "%s was saved through the extension %s, which Waypost does not read. Load "
                       "it with torch, and save it again without _extensions.",
                       p->pickle.path, wp_value_text(transform));
    }
    if (!*file_name || !wp_value_size(attribute(info, "offset"), &item->offset) ||
        !wp_value_size(attribute(info, "length"), &item->size_bytes)) {
        return WP_PICKLE_MALFORMED(&p->pickle, "the place of an item", error);
    }
    data_file *file = NULL;
    WP_TRY(find_file(p, file_name, &file, error));
    item->file = file->region;
    /* Items that share their bytes could make a small file stand for any amount. */
    if (!wp_within(item->offset, item->size_bytes, item->file.size) ||
        item->size_bytes > file->unclaimed_bytes) {
        WP_TRY(wp_sniff_check_stand_in(item->file.path, error));
        uint64_t claimed = item->file.size - file->unclaimed_bytes;
        return wp_foreign_truncated(item->file.path, item->file.size,
                                    wp_max(item->offset, claimed) + item->size_bytes, error);
    }
    file->unclaimed_bytes -= item->size_bytes;
    return WP_OK;
}

static wp_status list_items(parser *p, const wp_values *places, wp_error *error) {
    wp_dcp *folder = p->folder;
    WP_TRY(WP_ALLOCATE(&folder->source->arena, folder->items, places->count / 2 + 1, error));
    WP_TRY(WP_ALLOCATE(p->pickle.arena, p->used, places->count / 2 + 1, error));
    for (size_t i = 0; i + 1 < places->count; i += 2) {
        wp_dcp_item *item = &folder->items[folder->item_count];
        const wp_value *name = attribute(places->items[i], "fqn");
        const wp_value *offsets = attribute(places->items[i], "offset");
        int ndim = 0;
        int64_t start[WP_MAX_DIMS];
        WP_TRY(check_name(p, name, error));
        if (offsets && offsets->kind != WP_VALUE_NONE && !wp_value_dims(offsets, &ndim, start)) {
            return WP_PICKLE_MALFORMED(&p->pickle, "the index of an item", error);
        }
        WP_TRY(wp_arena_keep(&folder->source->arena, wp_value_text(name), &item->name, error));
        WP_TRY(place_item(p, places->items[i + 1], item, error));
        item_key key;
        make_key(item->name, ndim, start, &key);
        WP_TRY(
            wp_table_add_copy(&p->items, key.bytes, key.size, folder->item_count++, NULL, error));
    }
    return WP_OK;
}

static wp_status take_item(parser *p, const char *name, int ndim, const int64_t *start,
                           wp_dcp_item **out, wp_error *error) {
    item_key key;
    make_key(name, ndim, start, &key);
    size_t index = wp_table_get(&p->items, key.bytes, key.size);
    if (index == WP_ABSENT || p->used[index]) {
        return WP_FAIL(error, WP_CORRUPT, "%s is damaged: it does not say where all of %s lies.",
                       p->pickle.path, name);
    }
    p->used[index] = true;
    *out = &p->folder->items[index];
    return WP_OK;
}

/* Leaves the item NULL for an empty chunk, which a rank has where the rows do not go round. */
static wp_status read_chunk(parser *p, const char *name, const wp_tensor *whole,
                            const wp_value *listed, wp_dcp_chunk *out, wp_error *error) {
    wp_box box;
    int ndim = 0;
    uint64_t size = 0;
    bool valid = wp_value_dims(attribute(listed, "offsets"), &box.ndim, box.start) &&
                 wp_value_dims(attribute(listed, "sizes"), &ndim, box.shape) &&
                 wp_shape_bytes(ndim, box.shape, wp_dtype_bytes(whole->dtype), &size);
    if (valid && !size) {
        return WP_OK;
    }
    valid = valid && ndim == whole->ndim && box.ndim == ndim;
    for (int d = 0; valid && d < ndim; d++) {
        valid = wp_within(box.start[d], box.shape[d], whole->shape[d]);
    }
    WP_TRY(valid ? WP_OK : WP_PICKLE_MALFORMED(&p->pickle, "a chunk", error));
    WP_TRY(take_item(p, name, ndim, box.start, &out->item, error));
    if (size > out->item->size_bytes) {
        return WP_FAIL(error, WP_CORRUPT, "%s is damaged: a chunk of %s is larger than its data.",
                       p->pickle.path, name);
    }
    wp_arena *arena = &p->folder->source->arena;
    out->start = wp_arena_copy(arena, box.start, (size_t)ndim * sizeof(int64_t));
    out->shape = wp_arena_copy(arena, box.shape, (size_t)ndim * sizeof(int64_t));
    return out->start && out->shape ? WP_OK : WP_OUT_OF_MEMORY(error);
}

/* The properties are pickled as a tuple that starts with the dtype, and before 2.3 as a dict. */
static const char *dtype_name(const wp_value *properties) {
    const wp_value *state =
        wp_value_is(properties, WP_VALUE_OBJECT) ? properties->object->state : NULL;
    const wp_value *dtype = wp_value_at(state, 0);
    const char *name = wp_value_name(dtype ? dtype : attribute(properties, "dtype"));
    return strncmp(name, WP_MAGIC("torch.")) == 0 ? name + strlen("torch.") : "";
}

static wp_status read_tensor(parser *p, const char *name, const wp_value *entry, wp_node **out,
                             wp_error *error) {
    int64_t shape[WP_MAX_DIMS];
    uint64_t size = 0;
    const char *type = dtype_name(attribute(entry, "properties"));
    wp_tensor whole = {.dtype = wp_dtype_from_name(type), .shape = shape};
    if (*type && (!whole.dtype || whole.dtype == WP_OPAQUE)) {
        return WP_FAIL(error, WP_UNSUPPORTED,
                       "%s: %s is a %.40s, which Waypost does not read here.", p->pickle.path, name,
                       type);
    }
    const wp_value *listed = attribute(entry, "chunks");
    if (!*type || !wp_value_dims(attribute(entry, "size"), &whole.ndim, shape) ||
        !wp_shape_bytes(whole.ndim, shape, wp_dtype_bytes(whole.dtype), &size)) {
        return WP_PICKLE_MALFORMED(&p->pickle, "a tensor", error);
    }
    wp_dcp_chunk *chunks;
    size_t count = 0;
    p->value_bytes += wp_value_length(listed) * sizeof *chunks;
    WP_TRY(WP_ALLOCATE(&p->folder->source->arena, chunks, wp_value_length(listed) + 1, error));
    for (size_t i = 0; i < wp_value_length(listed); i++) {
        WP_TRY(read_chunk(p, name, &whole, wp_value_at(listed, i), &chunks[count], error));
        count += chunks[count].item != NULL;
    }
    return wp_dcp_tensor_new(p->folder, name, &whole, chunks, count, out, error);
}

static uint64_t weigh(const wp_node *node) {
    size_t data_bytes = 0;
    if (!node) {
        return 0;
    }
    wp_node_data(node, &data_bytes);
    uint64_t total = sizeof *node + data_bytes + weigh(node->detail);
    for (size_t i = 0; i < wp_node_count(node); i++) {
        total += weigh(node->items[i].key) + weigh(node->items[i].value);
    }
    return total;
}

static wp_status read_value(parser *p, const char *name, wp_node **out, wp_error *error) {
    folder_state *state = p->state;
    wp_dcp_item *item = NULL;
    wp_foreign *part = NULL;
    WP_TRY(take_item(p, name, 0, &(int64_t){0}, &item, error));
    WP_TRY(WP_RESERVE(state->kept, state->kept_capacity, state->kept_count + 1, error));
    WP_TRY(wp_dcp_item_open(p->folder, item, &part, error));
    *out = part->base.tree;
    part->base.tree = NULL;
    p->value_bytes += weigh(*out);
    if ((*out)->holds_tensor) {
        p->value_bytes +=
            KEPT_SOURCE_BYTES + part->view_bytes - wp_min(part->view_bytes, item->size_bytes);
        state->kept[state->kept_count++] = part;
    } else {
        part->base.close(&part->base);
    }
    return WP_OK;
}

/* `path` is the planner's tuple of keys, or NULL if the state was saved flat. */
static wp_status add_entry(parser *p, wp_value *name, const wp_value *entry, const wp_value *path,
                           wp_error *error) {
    wp_node *node = NULL;
    WP_TRY(check_name(p, name, error));
    bool is_value = strcmp(wp_value_name(entry), METADATA_MODULE ".BytesStorageMetadata") == 0;
    wp_status status = is_value ? read_value(p, wp_value_text(name), &node, error)
                                : read_tensor(p, wp_value_text(name), entry, &node, error);
    if (status == WP_OK && p->value_bytes > MAX_VALUE_BYTES) {
        status = WP_FAIL(error, WP_UNSUPPORTED,
                         "%s has values that need more than the limit of 1 GiB of memory.",
                         p->pickle.path);
    }
    if (status != WP_OK) {
        wp_node_free(node);
        return status;
    }
    size_t depth = path ? wp_value_length(path) : 0;
    return wp_dcp_nest(&p->nesting, depth ? path->list.items : &name, depth ? depth : 1, node,
                       error);
}

/* The planner's list has the order of the state, and the entries that of the ranks' shares. */
static wp_status add_entries(parser *p, const wp_values *entries, const wp_values *paths,
                             wp_error *error) {
    wp_status status = WP_OK;
    wp_table by_name = {0};
    bool *added;
    if (entries->count / 2 > WP_FOREIGN_MAX_TENSORS) {
        return WP_FAIL(error, WP_UNSUPPORTED, "%s is over the limit of %d names.", p->pickle.path,
                       WP_FOREIGN_MAX_TENSORS);
    }
    WP_TRY(WP_ALLOCATE(p->pickle.arena, added, entries->count + 1, error));
    for (size_t i = 0; i + 1 < entries->count; i += 2) {
        const char *name = wp_value_text(entries->items[i]);
        WP_CHECK(wp_table_add(&by_name, name, strlen(name), i, NULL, error));
    }
    for (size_t i = 0; i + 1 < paths->count; i += 2) {
        const char *name = wp_value_text(paths->items[i]);
        size_t at = wp_table_get(&by_name, name, strlen(name));
        if (at != WP_ABSENT && !added[at]) {
            added[at] = true;
            WP_CHECK(add_entry(p, entries->items[at], entries->items[at + 1], paths->items[i + 1],
                               error));
        }
    }
    for (size_t i = 0; i + 1 < entries->count; i += 2) {
        WP_CHECK(added[i] ? WP_OK
                          : add_entry(p, entries->items[i], entries->items[i + 1], NULL, error));
    }
done:
    wp_table_free(&by_name);
    return status;
}

static wp_status parse(parser *p, wp_error *error) {
    wp_foreign *source = p->folder->source;
    wp_byte_cursor cursor = {source->file, .error = error};
    wp_value *root = NULL;
    WP_TRY(wp_sniff_check_stand_in(p->pickle.path, error));
    WP_TRY(wp_pickle_parse(&p->pickle, &cursor, &root));
    const wp_value *entries = attribute(root, "state_dict_metadata");
    if (strcmp(wp_value_name(root), METADATA_MODULE ".Metadata") != 0 || !entries) {
        return WP_PICKLE_MALFORMED(&p->pickle, "the metadata", error);
    }
    WP_TRY(list_items(p, wp_value_pairs(attribute(root, "storage_data")), error));
    WP_TRY(add_entries(p, wp_value_pairs(entries), wp_value_pairs(attribute(root, "planner_data")),
                       error));
    return wp_dcp_nesting_finish(&p->nesting, wp_foreign_new_tree(source), error);
}

static wp_status verify_items(wp_source *base, wp_error *error) {
    return wp_dcp_verify(&((folder_state *)((wp_foreign *)base)->extra)->folder, error);
}

static void free_state(void *extra) {
    folder_state *state = extra;
    for (size_t i = 0; i < state->kept_count; i++) {
        state->kept[i]->base.close(&state->kept[i]->base);
    }
    if (state->folder.open) {
        state->folder.open->base.close(&state->folder.open->base);
    }
    free((void *)state->kept);
}

static wp_status read_folder(wp_foreign *source, const char *path, wp_error *error) {
    folder_state *state;
    WP_TRY(wp_foreign_open_file(source, path, error));
    WP_TRY(WP_ALLOCATE(&source->arena, state, 1, error));
    state->folder = (wp_dcp){source, .path = source->file.path};
    source->extra = state;
    source->free_extra = free_state;
    source->base.verify_rest = verify_items;
    wp_arena graph = {0};
    parser p = {state, &state->folder, .pickle = {.path = source->file.path, .arena = &graph},
                .nesting = {.path = source->file.path}};
    /* A job of many ranks has millions of chunks. A small file gains nothing by this. */
    p.pickle.doublings = source->file.size > LARGE_METADATA_BYTES ? 4 : 0;
    wp_status status = parse(&p, error);
    wp_dcp_nesting_free(&p.nesting);
    wp_table_free(&p.items);
    wp_table_free(&p.file_numbers);
    free(p.files);
    wp_arena_free(&graph);
    return status;
}

const wp_file_format wp_dcp_format = {"dcp", "torch.distributed.checkpoint",
                                      WP_HOLDS_VALUES | WP_MAY_HAVE_CHECKSUMS, .read = read_folder};
