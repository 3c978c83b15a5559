#include "source/shards.h"

#include "base/error.h"
#include "format/safetensors.h"
#include "source/json.h"
#include "source/safetensors_file.h"
#include "source/sniff.h"
#include "source/torch.h"

#include <stdlib.h>
#include <string.h>

/* Names are borrowed from the parsed index. */
typedef struct plan {
    const char *path;
    wp_path folder;
    wp_table owners;  /* tensor name to shard */
    wp_table numbers; /* file name to shard */
    const char **shards;
    size_t count;
    size_t capacity;
} plan;

typedef struct inner_token {
    wp_flat_token base;
    wp_source *source;
    const wp_tensor *tensor;
} inner_token;

static wp_status read_inner(wp_flat *flat, wp_flat_token *token, uint64_t offset, void *target,
                            size_t size, wp_error *error) {
    (void)flat;
    inner_token *inner = (inner_token *)token;
    return inner->source->read_range(inner->source, inner->tensor, offset, target, size, error);
}

static wp_status adopt_tensors(wp_flat *flat, wp_source *source, const char *path,
                               wp_error *error) {
    size_t count = wp_node_count(source->tree);
    inner_token *tokens = wp_arena_allocate(&flat->arena, count + 1, sizeof *tokens);
    wp_table tied = {0};
    wp_status status = WP_OK;
    if (!tokens) {
        return WP_OUT_OF_MEMORY(error);
    }
    for (size_t i = 0; i < count; i++) {
        const wp_node *key = wp_node_key(source->tree, i);
        const wp_node *node = wp_node_child(source->tree, i);
        if (wp_node_kind(key) != WP_TEXT || wp_node_kind(node) != WP_TENSOR) {
            continue;
        }
        wp_tensor tensor = *wp_node_tensor(node);
        tokens[i] = (inner_token){{.read = read_inner}, source, wp_node_tensor(node)};
        size_t first = WP_ABSENT;
        WP_CHECK(wp_table_add(&tied, &tokens[i].tensor->data, sizeof(void *), i, &first, error));
        tensor.data = &tokens[first == WP_ABSENT ? i : first];
        size_t name_bytes = 0;
        const char *name = wp_node_data(key, &name_bytes);
        WP_CHECK(wp_flat_add(flat, path, name, name_bytes, &tensor, "torch", error));
    }
done:
    wp_table_free(&tied);
    return status;
}

static wp_status add_torch_file(wp_flat *flat, const char *path, wp_error *error) {
    wp_source *source = NULL;
    WP_TRY(WP_RESERVE(flat->inner, flat->inner_capacity, flat->inner_count + 1, error));
    WP_TRY(wp_torch_open(path, &source, error));
    flat->inner[flat->inner_count++] = source;
    flat->source.format = source->format;
    if (wp_node_kind(source->tree) != WP_DICT) {
        return WP_FAIL(error, WP_CORRUPT, "%s is not a shard: it holds no state_dict.", path);
    }
    return adopt_tensors(flat, source, path, error);
}

static wp_status add_shard(wp_flat *flat, const char *path, wp_error *error) {
    wp_sniffed kind = WP_SNIFFED_NOTHING;
    WP_TRY(wp_sniff(path, &kind, error));
    switch (kind) {
    case WP_SNIFFED_SAFETENSORS:
        return wp_safetensors_add_file(flat, path, error);
    case WP_SNIFFED_ZIP:
    case WP_SNIFFED_TORCH:
        return add_torch_file(flat, path, error);
    case WP_SNIFFED_NOTHING:
        return wp_sniff_explain(path, error);
    default:
        return WP_FAIL(error, WP_UNSUPPORTED, "The shard %s is neither safetensors nor torch.",
                       path);
    }
}

static wp_status plan_shards(plan *index, json_t *map, wp_error *error) {
    if (json_object_size(map) == 0) {
        return WP_FAIL(error, WP_CORRUPT, "%s has no weight_map that names a tensor.", index->path);
    }
    const char *name = NULL;
    const json_t *value = NULL;
    json_object_foreach(map, name, value) {
        const char *shard = json_string_value(value);
        if (!shard || !*shard) {
            return WP_FAIL(error, WP_CORRUPT, "%s is damaged: it gives no file for %s.",
                           index->path, name);
        }
        if (!wp_flat_stays_inside(shard)) {
            return WP_FAIL(error, WP_CORRUPT,
                           "%s names the shard %s, which is outside its folder and was not read.",
                           index->path, shard);
        }
        size_t number = WP_ABSENT;
        WP_TRY(wp_table_add(&index->numbers, shard, strlen(shard), index->count, &number, error));
        if (number == WP_ABSENT) {
            if (index->count == WP_FLAT_MAX_FILES) {
                return WP_FAIL(error, WP_UNSUPPORTED, "%s is over the limit of %d shards.",
                               index->path, WP_FLAT_MAX_FILES);
            }
            WP_TRY(WP_RESERVE(index->shards, index->capacity, index->count + 1, error));
            number = index->count++;
            index->shards[number] = shard;
        }
        WP_TRY(wp_table_add(&index->owners, name, strlen(name), number, NULL, error));
    }
    return WP_OK;
}

/* Names the missing files together, so that one more download is enough. */
static wp_status check_present(const plan *index, wp_error *error) {
    wp_buffer names = {0};
    size_t missing = 0;
    wp_status status = WP_OK;
    for (size_t i = 0; i < index->count; i++) {
        wp_path_facts facts;
        WP_CHECK(wp_path_inspect_in(index->folder.text, index->shards[i], &facts, error));
        if (facts.kind == WP_PATH_MISSING) {
            wp_sniff_list(&names, missing++, index->shards[i]);
        }
    }
    WP_CHECK(wp_buffer_check(&names, error));
    if (missing) {
        status = WP_FAIL(error, WP_CORRUPT,
                         "%s is missing %zu of its %zu shards: %s. Copy or download what is "
                         "missing into the same folder.",
                         index->path, missing, index->count, wp_buffer_string(&names));
    }
done:
    wp_buffer_free(&names);
    return status;
}

static wp_status check_complete(const plan *index, const wp_flat *flat, json_t *map,
                                wp_error *error) {
    const char *name = NULL;
    const json_t *shard = NULL;
    json_object_foreach(map, name, shard) {
        if (wp_table_get(&flat->names, name, strlen(name)) == WP_ABSENT) {
            return WP_FAIL(error, WP_CORRUPT,
                           "%s puts %s in %s, which does not hold it. The files may come from "
                           "different saves.",
                           index->path, name, json_string_value(shard));
        }
    }
    return WP_OK;
}

static wp_status load_index(const char *path, json_t **root, wp_error *error) {
    wp_buffer text = {0};
    wp_status status = wp_file_load(path, WP_SAFETENSORS_HEADER_LIMIT, &text, error);
    if (status == WP_OK) {
        size_t mark = wp_sniff_byte_order_mark(text.data, text.size);
        status = wp_foreign_json_parse(path, text.data + mark, text.size - mark, root, error);
    }
    wp_buffer_free(&text);
    return status;
}

wp_status wp_shards_open(const char *index_path, wp_source **out, wp_error *error) {
    plan index = {.path = index_path};
    json_t *root = NULL;
    wp_flat *flat = NULL;
    wp_status status = WP_OK;
    wp_path_parent(&index.folder, index_path);
    WP_TRY(load_index(index_path, &root, error));
    json_t *map = json_object_get(root, "weight_map");
    WP_CHECK(plan_shards(&index, map, error));
    WP_CHECK(check_present(&index, error));
    WP_CHECK(wp_flat_new("safetensors", &flat, error));
    flat->owners = &index.owners;
    for (size_t i = 0; i < index.count; i++) {
        wp_path path;
        flat->part = i;
        WP_CHECK(wp_path_join(&path, index.folder.text, index.shards[i], error));
        WP_CHECK(add_shard(flat, path.text, error));
    }
    status = check_complete(&index, flat, map, error);
done:
    wp_table_free(&index.owners);
    wp_table_free(&index.numbers);
    free(index.shards);
    json_decref(root);
    return wp_flat_finish(flat, status, out);
}
