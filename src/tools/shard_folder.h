/* Divides tensors among safetensors files, and writes the index that `transformers` reads. */
#ifndef WP_TOOLS_SHARD_FOLDER_H
#define WP_TOOLS_SHARD_FOLDER_H

#include "waypost.h"

typedef struct wp_shard_tensor {
    const char *name;
    uint64_t size_bytes;
} wp_shard_tensor;

typedef struct wp_sharding {
    void *context;
    size_t count;
    uint64_t shard_bytes;
    uint64_t total_bytes;
    wp_shard_tensor (*describe)(const void *context, size_t index);
    /* Creates, fills and syncs one file. */
    wp_status (*write)(void *context, const char *folder, const char *name, size_t first,
                       size_t count, wp_error *error);
} wp_sharding;

size_t wp_sharding_count(const wp_sharding *sharding);
wp_status wp_sharding_write(const wp_sharding *sharding, const char *folder, wp_error *error);

#endif
