#include "tools/shard_folder.h"

#include "format/json.h"
#include "os/file.h"
#include "tools/replace.h"

/* A tensor is never split, so one that is over the size gets a shard to itself. */
static size_t shard_end(const wp_sharding *job, size_t first) {
    uint64_t size = job->describe(job->context, first).size_bytes;
    size_t end = first + 1;
    while (end < job->count &&
           (size += job->describe(job->context, end).size_bytes) <= job->shard_bytes) {
        end++;
    }
    return end;
}

size_t wp_sharding_count(const wp_sharding *sharding) {
    size_t shards = 0;
    for (size_t first = 0; first < sharding->count; first = shard_end(sharding, first)) {
        shards++;
    }
    return shards;
}

wp_status wp_sharding_write(const wp_sharding *sharding, const char *folder, wp_error *error) {
    size_t shards = wp_sharding_count(sharding);
    wp_buffer index = {0};
    wp_path path;
    wp_status status;
    wp_buffer_text(&index, "{\n  \"metadata\": {\n    \"total_size\": ");
    wp_buffer_integer(&index, (int64_t)sharding->total_bytes);
    wp_buffer_text(&index, "\n  },\n  \"weight_map\": {");
    for (size_t first = 0, number = 1; first < sharding->count; number++) {
        size_t end = shard_end(sharding, first);
        WP_CHECK(wp_path_format(&path, error, "model-%05zu-of-%05zu.safetensors", number, shards));
        for (size_t i = first; i < end; i++) {
            wp_buffer_text(&index, i ? ",\n    " : "\n    ");
            wp_json_write_string(&index, sharding->describe(sharding->context, i).name);
            wp_buffer_printf(&index, ": \"%s\"", path.text);
        }
        WP_CHECK(sharding->write(sharding->context, folder, path.text, first, end - first, error));
        first = end;
    }
    wp_buffer_text(&index, "\n  }\n}\n");
    WP_CHECK(wp_buffer_check(&index, error));
    WP_CHECK(wp_path_join(&path, folder, WP_SHARD_INDEX, error));
    status = wp_file_store(path.text, index.data, index.size, error);
done:
    wp_buffer_free(&index);
    return status;
}
