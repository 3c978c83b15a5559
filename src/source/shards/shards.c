/* A model in several safetensors or torch files, as Hugging Face writes it: an index in JSON whose
 * "weight_map" gives the file of each tensor. */
#include "base/error.h"
#include "base/utf8.h"
#include "format/safetensors.h"
#include "source/common/foreign.h"
#include "source/common/sniff.h"
#include "source/formats.h"
#include "source/torch/torch.h"

#include <stdlib.h>
#include <string.h>

/* Names are borrowed from the parsed index. */
typedef struct shard_index {
    const char *path;
    wp_path folder;
    wp_table owners;  /* tensor name to shard */
    wp_table numbers; /* file name to shard */
    const char **shards;
    size_t count;
    size_t capacity;
} shard_index;

static wp_status adopt_tensors(wp_foreign *source, const wp_node *tree, const char *path,
                               wp_error *error) {
    if (wp_node_kind(tree) != WP_DICT) {
        return WP_FAIL(error, WP_CORRUPT, "%s is not a shard: it holds no state_dict.", path);
    }
    for (size_t i = 0; i < wp_node_count(tree); i++) {
        const wp_node *key = wp_node_key(tree, i);
        const wp_node *node = wp_node_child(tree, i);
        if (wp_node_kind(key) == WP_TEXT && wp_node_kind(node) == WP_TENSOR) {
            size_t name_bytes = 0;
            const char *name = wp_node_data(key, &name_bytes);
            WP_TRY(wp_foreign_put(source, path, name, name_bytes, wp_node_tensor(node), "torch",
                                  error));
        }
    }
    return WP_OK;
}

static wp_status add_shard(wp_foreign *source, const char *path, wp_error *error) {
    const wp_file_format *format = NULL;
    WP_TRY(wp_sniff(source->formats, path, &format, error));
    if (!format) {
        return wp_sniff_explain(source->formats, path, error);
    }
    if (format == &wp_safetensors_format) {
        return format->read(source, path, error);
    }
    if (format != &wp_zip_format && format != &wp_torch_format) {
        return WP_FAIL(error, WP_UNSUPPORTED, "The shard %s is neither safetensors nor torch.",
                       path);
    }
    wp_node *tree = NULL;
    wp_foreign_set_format(source, &wp_torch_format);
    wp_status status = wp_torch_read(source, path, &tree, error);
    status = status == WP_OK ? adopt_tensors(source, tree, path, error) : status;
    wp_node_free(tree);
    return status;
}

static wp_status list_shards(shard_index *index, json_t *map, wp_error *error) {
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
        if (!wp_sniff_stays_inside(shard)) {
            return WP_FAIL(error, WP_CORRUPT,
                           "%s names the shard %s, which is outside its folder and was not read.",
                           index->path, shard);
        }
        size_t number = WP_ABSENT;
        WP_TRY(wp_table_add(&index->numbers, shard, strlen(shard), index->count, &number, error));
        if (number == WP_ABSENT) {
            if (index->count == WP_FOREIGN_MAX_FILES) {
                return WP_FAIL(error, WP_UNSUPPORTED, "%s is over the limit of %d shards.",
                               index->path, WP_FOREIGN_MAX_FILES);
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
static wp_status check_present(const shard_index *index, wp_error *error) {
    wp_error names = {0};
    size_t missing = 0;
    for (size_t i = 0; i < index->count; i++) {
        wp_path_facts facts;
        WP_TRY(wp_path_inspect_in(index->folder.text, index->shards[i], &facts, error));
        if (facts.kind == WP_PATH_MISSING) {
            wp_sniff_list(&names, missing++, index->shards[i]);
        }
    }
    if (missing) {
        return WP_FAIL(error, WP_CORRUPT,
                       "%s is missing %zu of its %zu shards: %s. Copy or download what is "
                       "missing into the same folder.",
                       index->path, missing, index->count, names.message);
    }
    return WP_OK;
}

static wp_status check_complete(const shard_index *index, const wp_foreign *source, json_t *map,
                                wp_error *error) {
    const char *name = NULL;
    const json_t *shard = NULL;
    json_object_foreach(map, name, shard) {
        if (wp_table_get(&source->names, name, strlen(name)) == WP_ABSENT) {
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
        size_t mark = wp_utf8_byte_order_mark(text.data, text.size);
        status = wp_foreign_json_parse(path, text.data + mark, text.size - mark, root, error);
    }
    wp_buffer_free(&text);
    return status;
}

static wp_status read_shards(wp_foreign *source, const char *index_path, wp_error *error) {
    shard_index index = {.path = index_path};
    json_t *root = NULL;
    wp_status status = WP_OK;
    wp_path_parent(&index.folder, index_path);
    WP_TRY(load_index(index_path, &root, error));
    json_t *map = json_object_get(root, "weight_map");
    WP_CHECK(list_shards(&index, map, error));
    WP_CHECK(check_present(&index, error));
    source->owners = &index.owners;
    for (size_t i = 0; i < index.count; i++) {
        wp_path path;
        source->part = i;
        WP_CHECK(wp_path_join(&path, index.folder.text, index.shards[i], error));
        WP_CHECK(add_shard(source, path.text, error));
    }
    status = check_complete(&index, source, map, error);
done:
    source->owners = NULL;
    wp_table_free(&index.owners);
    wp_table_free(&index.numbers);
    free(index.shards);
    json_decref(root);
    return status;
}

static bool recognise(const wp_sample *file) {
    return file->text[0] == '{' &&
           (strstr(file->text, "\"weight_map\"") || wp_sniff_ends_with(file->path, ".index.json"));
}

const wp_file_format wp_shard_index_format = {"safetensors", .endings = {".index.json"},
                                              .recognise = recognise, .read = read_shards};
