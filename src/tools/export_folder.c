/* Writes the folder that from_pretrained opens: a recipe's files, and its weights as safetensors.
 */
#include "base/checked.h"
#include "base/error.h"
#include "checkpoint/catalog.h"
#include "format/safetensors.h"
#include "tools/publish.h"
#include "tools/recipe.h"
#include "tools/replace.h"
#include "tools/shard_folder.h"

#include <stdlib.h>
#include <string.h>

/* As save_pretrained has them. */
#define DEFAULT_SHARD_BYTES UINT64_C(50000000000)
#define MODEL_FILE "model.safetensors"
enum { HEADER_ALIGNMENT = 64 };

typedef struct weight {
    const char *name;
    wp_tensor tensor;
    uint64_t size_bytes;
    size_t place;
    wp_layout layout;
} weight;

typedef struct weight_file {
    const char *name;
    weight *weights;
    size_t count;
    uint64_t size_bytes;
} weight_file;

/* Anyone may have written the checkpoint, so a name must not lead out of the folder. */
static wp_status name_at(const wp_exporting *job, const wp_node *dict, size_t index,
                         const char **name, wp_error *error) {
    const wp_node *key = wp_node_key(dict, index);
    *name = key && wp_node_kind(key) == WP_TEXT ? wp_node_data(key, NULL) : "";
    const char *slash = strchr(*name, '/');
    const char *file = slash ? slash + 1 : *name;
    bool is_plain = slash != *name && **name != '.' && *file && *file != '.' && !strchr(file, '/');
    return is_plain ? WP_OK : wp_recipe_malformed(job, error);
}

static wp_status parse_weight(wp_exporting *job, const json_t *item, weight *out, wp_error *error) {
    uint64_t count = 0;
    WP_TRY(
        wp_arena_keep(&job->arena, json_string_value(json_array_get(item, 0)), &out->name, error));
    WP_TRY(out->name ? WP_OK : wp_recipe_malformed(job, error));
    wp_status status = wp_layout_parse_shape(json_array_get(item, 1), &job->arena,
                                             &out->tensor.ndim, &out->tensor.shape, &count, error);
    if (status == WP_OK) {
        status = wp_layout_parse(json_array_get(item, 2), job->reader,
                                 wp_recipe_text(job->recipe, "prefix"), &job->arena, &out->layout,
                                 error);
    }
    if (status != WP_OK) {
        wp_error_prepend(error, "Could not export %s. ", out->name);
        return status;
    }
    out->tensor.dtype = out->layout.dtype;
    if (!wp_safetensors_dtype_name(out->tensor.dtype)) {
        return WP_FAIL(error, WP_UNSUPPORTED,
                       "Nothing was exported: %s is %s, which safetensors cannot hold.", out->name,
                       wp_reader_entry(job->reader, out->layout.entry)->dtype_name);
    }
    return count == out->layout.count &&
                   wp_multiply(count, wp_dtype_bytes(out->tensor.dtype), &out->size_bytes)
               ? WP_OK
               : WP_FAIL(error, WP_MISMATCH,
                         "Nothing was exported: in %s, %s has another size than its config gives.",
                         wp_reader_path(job->reader), out->name);
}

static wp_status parse_weights(wp_exporting *job, const wp_node *node, weight_file *out,
                               wp_error *error) {
    wp_buffer text = {0};
    json_t *item = NULL;
    size_t lines = 0;
    wp_status status;
    WP_CHECK(wp_export_read_bytes(job, node, &text, error));
    const char *line = wp_buffer_string(&text);
    for (const char *at = line; (at = strchr(at, '\n')); at++) {
        lines++;
    }
    WP_CHECK(lines ? WP_OK : wp_recipe_malformed(job, error));
    WP_CHECK(WP_ALLOCATE(&job->arena, out->weights, lines, error));
    for (; out->count < lines; out->count++) {
        weight *next = &out->weights[out->count];
        size_t size = strcspn(line, "\n");
        json_decref(item);
        item = NULL;
        WP_CHECK(wp_json_parse(line, size, wp_reader_path(job->reader), &item, error));
        WP_CHECK(parse_weight(job, item, next, error));
        WP_CHECK(wp_add(out->size_bytes, next->size_bytes, &out->size_bytes)
                     ? WP_OK
                     : wp_recipe_malformed(job, error));
        next->place = out->count;
        line += size + 1;
    }
    job->progress.total_bytes += out->size_bytes;
done:
    json_decref(item);
    wp_buffer_free(&text);
    return status;
}

static wp_status create(const char *folder, const char *name, wp_file *file, wp_error *error) {
    wp_path path;
    wp_path parent;
    WP_TRY(wp_path_join(&path, folder, name, error));
    wp_path_parent(&parent, path.text);
    WP_TRY(wp_folder_ensure(parent.text, error));
    WP_TRY(wp_file_create(file, path.text, error));
    return strchr(name, '/') ? wp_folder_sync(parent.text, error) : WP_OK;
}

/* The data has no gaps, so only this order keeps every tensor aligned. */
static int compare_widest_first(const void *left, const void *right) {
    const weight *a = left;
    const weight *b = right;
    int order = WP_ORDER(wp_dtype_bytes(b->tensor.dtype), wp_dtype_bytes(a->tensor.dtype));
    return order ? order : WP_ORDER(a->place, b->place);
}

static wp_status announce(wp_exporting *job, const weight *weights, size_t count, wp_error *error) {
    size_t *entries;
    size_t distinct = 0;
    WP_TRY(WP_ALLOCATE(&job->arena, entries, count, error));
    for (size_t i = 0; i < count; i++) {
        if (!distinct || entries[distinct - 1] != weights[i].layout.entry) {
            entries[distinct++] = weights[i].layout.entry;
        }
    }
    return wp_reader_expect(job->reader, entries, distinct, error);
}

static wp_status write_safetensors(wp_exporting *job, const char *folder, const char *name,
                                   weight *weights, size_t count, wp_error *error) {
    wp_buffer header = {0};
    wp_file file = {0};
    uint64_t offset = 0;
    wp_status status;
    qsort(weights, count, sizeof *weights, compare_widest_first);
    wp_safetensors_begin(&header, "{\"format\":\"pt\"}");
    for (size_t i = 0; i < count; i++) {
        wp_safetensors_add(&header, weights[i].name, &weights[i].tensor, offset);
        offset += weights[i].size_bytes;
    }
    WP_CHECK(wp_safetensors_end(&header, HEADER_ALIGNMENT, error));
    WP_CHECK(announce(job, weights, count, error));
    WP_CHECK(create(folder, name, &file, error));
    WP_CHECK(wp_file_reserve(&file, header.size + offset, error));
    WP_CHECK(wp_file_write(&file, 0, header.data, header.size, error));
    offset = header.size;
    for (size_t i = 0; i < count; i++) {
        WP_CHECK(wp_export_write(job, &weights[i].layout, &file, offset, NULL, error));
        offset += weights[i].size_bytes;
    }
    status = wp_file_finish(&file, error);
done:
    wp_file_close(&file);
    wp_buffer_free(&header);
    return status;
}

typedef struct sharded {
    wp_exporting *job;
    const weight_file *whole;
} sharded;

static wp_shard_tensor describe_weight(const void *context, size_t index) {
    const weight_file *whole = ((const sharded *)context)->whole;
    return (wp_shard_tensor){whole->weights[index].name, whole->weights[index].size_bytes};
}

static wp_status write_shard(void *context, const char *folder, const char *name, size_t first,
                             size_t count, wp_error *error) {
    const sharded *of = context;
    return write_safetensors(of->job, folder, name, of->whole->weights + first, count, error);
}

static wp_status write_weights(wp_exporting *job, const char *folder, const weight_file *whole,
                               wp_error *error) {
    uint64_t limit = job->options.shard_bytes ? job->options.shard_bytes : DEFAULT_SHARD_BYTES;
    const wp_sharding sharding = {&(sharded){job, whole}, whole->count,    limit,
                                  whole->size_bytes,      describe_weight, write_shard};
    /* PEFT reads no shards. */
    if (wp_sharding_count(&sharding) == 1 || strcmp(whole->name, MODEL_FILE) != 0) {
        return write_safetensors(job, folder, whole->name, whole->weights, whole->count, error);
    }
    return wp_sharding_write(&sharding, folder, error);
}

static wp_status write_file(wp_exporting *job, const char *folder, const char *name,
                            const wp_node *node, wp_error *error) {
    wp_file file = {0};
    wp_buffer content = {0};
    wp_status status;
    WP_CHECK(wp_export_read_bytes(job, node, &content, error));
    WP_CHECK(create(folder, name, &file, error));
    WP_CHECK(wp_file_write(&file, 0, wp_buffer_string(&content), content.size, error));
    status = wp_file_finish(&file, error);
done:
    wp_file_close(&file);
    wp_buffer_free(&content);
    return status;
}

static wp_status fill(void *context, const char *folder, wp_error *error) {
    wp_exporting *job = context;
    const wp_node *files = wp_node_find(job->recipe, "files");
    const wp_node *weights = wp_node_find(job->recipe, "weights");
    weight_file *parsed;
    WP_TRY(files && weights ? WP_OK : wp_recipe_malformed(job, error));
    WP_TRY(WP_ALLOCATE(&job->arena, parsed, wp_node_count(weights) + 1, error));
    for (size_t i = 0; i < wp_node_count(weights); i++) {
        WP_TRY(name_at(job, weights, i, &parsed[i].name, error));
        WP_TRY(parse_weights(job, wp_node_child(weights, i), &parsed[i], error));
    }
    for (size_t i = 0; i < wp_node_count(files); i++) {
        const char *name;
        WP_TRY(name_at(job, files, i, &name, error));
        WP_TRY(write_file(job, folder, name, wp_node_child(files, i), error));
    }
    for (size_t i = 0; i < wp_node_count(weights); i++) {
        WP_TRY(write_weights(job, folder, &parsed[i], error));
    }
    return WP_OK;
}

wp_status wp_export_folder(wp_exporting *job, wp_error *error) {
    WP_TRY(wp_destination_check(job->path.text, true, error));
    return wp_folder_publish(job->path.text, fill, job, error);
}
