#include "source/tensorflow/table.h"

#include "base/checked.h"
#include "base/error.h"
#include "os/file.h"

#include <snappy-c.h>
#include <stdlib.h>
#include <string.h>

#define FOOTER_BYTES 48
#define TRAILER_BYTES 5
/* For the file, and again for its blocks and keys once expanded. docs/formats.md states it. */
#define MAX_BYTES (256 * WP_MIB)

typedef struct table {
    const char *path;
    wp_buffer file;
    uint64_t budget_bytes;
    wp_tf_visit_fn visit;
    void *context;
    wp_buffer last_key;
    bool has_last_key;
} table;

uint64_t wp_proto_varint(wp_bytes *bytes) {
    uint64_t value = 0;
    for (unsigned shift = 0; shift < 64; shift += 7) {
        uint64_t byte = wp_bytes_little(bytes, 1);
        value |= (byte & 0x7fU) << shift;
        if (byte < 0x80) {
            return value;
        }
    }
    bytes->overrun = true;
    return 0;
}

static wp_bytes take_bytes(wp_bytes *bytes, uint64_t size) {
    const uint8_t *at = wp_bytes_take(bytes, size);
    return (wp_bytes){.at = at, .left = at ? size : 0};
}

bool wp_proto_next(wp_bytes *message, wp_proto_field *field) {
    if (!message->left) {
        return false;
    }
    uint64_t tag = wp_proto_varint(message);
    *field = (wp_proto_field){.number = tag >> 3U};
    switch (tag & 7U) {
    case 0:
        field->integer = wp_proto_varint(message);
        break;
    case 1:
        field->integer = wp_bytes_little(message, 8);
        break;
    case 2:
        field->bytes = take_bytes(message, wp_proto_varint(message));
        break;
    case 5:
        field->integer = wp_bytes_little(message, 4);
        break;
    default:
        message->overrun = true;
    }
    return !message->overrun;
}

static wp_status damaged(const table *t, const char *problem, wp_error *error) {
    return WP_FAIL(error, WP_CORRUPT, "%s is damaged: %s.", t->path, problem);
}

static wp_status spend(table *t, uint64_t size, wp_error *error) {
    if (size > t->budget_bytes) {
        return WP_FAIL(error, WP_UNSUPPORTED, "%s expands past the limit of 256 MiB for an index.",
                       t->path);
    }
    t->budget_bytes -= size;
    return WP_OK;
}

/* The caller frees `*owned` whatever the result. */
static wp_status inflate_block(table *t, wp_bytes *block, char **owned, wp_error *error) {
    const char *packed = (const char *)block->at;
    size_t size = 0;
    if (snappy_uncompressed_length(packed, block->left, &size) == SNAPPY_OK) {
        WP_TRY(spend(t, size, error));
    }
    if (snappy_validate_compressed_buffer(packed, block->left) != SNAPPY_OK) {
        return damaged(t, "a Snappy block is malformed", error);
    }
    *owned = malloc(size + 1);
    if (!*owned) {
        return WP_OUT_OF_MEMORY(error);
    }
    if (snappy_uncompress(packed, block->left, *owned, &size) != SNAPPY_OK) {
        return damaged(t, "a Snappy block is malformed", error);
    }
    *block = (wp_bytes){.at = (const uint8_t *)*owned, .left = size};
    return WP_OK;
}

/* Takes a block's place from `handle`, and gives its entries without the restart points. */
static wp_status load_block(table *t, wp_bytes *handle, wp_bytes *block, char **owned,
                            wp_error *error) {
    uint64_t offset = wp_proto_varint(handle);
    uint64_t size = wp_proto_varint(handle);
    if (handle->overrun || !wp_within(offset, size, t->file.size - FOOTER_BYTES - TRAILER_BYTES)) {
        return damaged(t, "a block lies outside the file", error);
    }
    *block = (wp_bytes){.at = (const uint8_t *)t->file.data + offset, .left = size};
    wp_bytes trailer = {.at = block->at + size, .left = TRAILER_BYTES};
    uint64_t compression = wp_bytes_little(&trailer, 1);
    WP_TRY(spend(t, size + TRAILER_BYTES, error));
    if (wp_crc32c_mask(wp_crc32c(0, block->at, size + 1)) != wp_bytes_little(&trailer, 4)) {
        return damaged(t, "a block fails its checksum", error);
    }
    if (compression > 1) {
        return WP_FAIL(error, WP_UNSUPPORTED, "%s uses an unknown compression.", t->path);
    }
    if (compression == 1) {
        WP_TRY(inflate_block(t, block, owned, error));
    }
    uint32_t restarts = 0;
    if (block->left >= sizeof restarts) {
        memcpy(&restarts, block->at + block->left - sizeof restarts, sizeof restarts);
    }
    if (restarts >= block->left / sizeof restarts) {
        return damaged(t, "a block is malformed", error);
    }
    block->left -= ((size_t)restarts + 1) * sizeof restarts;
    return WP_OK;
}

static wp_status walk_block(table *t, wp_bytes *handle, wp_tf_visit_fn visit, wp_error *error) {
    wp_bytes block = {0};
    wp_buffer key = {0};
    char *owned = NULL;
    wp_status status = WP_OK;
    WP_CHECK(load_block(t, handle, &block, &owned, error));
    while (visit && block.left) {
        uint64_t shared = wp_proto_varint(&block);
        uint64_t fresh_bytes = wp_proto_varint(&block);
        uint64_t value_bytes = wp_proto_varint(&block);
        wp_bytes fresh = take_bytes(&block, fresh_bytes);
        wp_bytes value = take_bytes(&block, value_bytes);
        if (block.overrun || shared > key.size) {
            WP_CHECK(damaged(t, "a block is malformed", error));
        }
        WP_CHECK(spend(t, shared, error));
        wp_buffer_truncate(&key, shared);
        wp_buffer_add(&key, fresh.at, fresh.left);
        WP_CHECK(wp_buffer_check(&key, error));
        wp_bytes whole = {.at = (const uint8_t *)wp_buffer_string(&key), .left = key.size};
        WP_CHECK(visit(t, whole, value, error));
    }
done:
    wp_buffer_free(&key);
    free(owned);
    return status;
}

static wp_status visit_data(void *context, wp_bytes key, wp_bytes value, wp_error *error) {
    table *t = context;
    wp_buffer *last = &t->last_key;
    int order = memcmp(wp_buffer_string(last), key.at, wp_min(last->size, key.left));
    if (t->has_last_key && (order > 0 || (order == 0 && last->size >= key.left))) {
        return damaged(t, "its names are out of order", error);
    }
    t->has_last_key = true;
    wp_buffer_truncate(last, 0);
    wp_buffer_add(last, key.at, key.left);
    WP_TRY(wp_buffer_check(last, error));
    return t->visit(t->context, key, value, error);
}

static wp_status visit_index(void *context, wp_bytes key, wp_bytes value, wp_error *error) {
    (void)key;
    return walk_block(context, &value, visit_data, error);
}

wp_status wp_tf_table_walk(const char *path, wp_tf_visit_fn visit, void *context, wp_error *error) {
    table t = {.path = path, .budget_bytes = MAX_BYTES, .visit = visit, .context = context};
    uint64_t magic = 0;
    wp_status status = WP_OK;
    WP_CHECK(wp_file_load(path, MAX_BYTES, &t.file, error));
    const uint8_t *end = (const uint8_t *)t.file.data + t.file.size;
    if (t.file.size >= FOOTER_BYTES + TRAILER_BYTES) {
        memcpy(&magic, end - sizeof magic, sizeof magic);
    }
    if (magic != WP_TF_TABLE_MAGIC) {
        WP_CHECK(WP_FAIL(error, WP_CORRUPT, "%s is truncated: it lacks a whole footer.", path));
    }
    wp_bytes footer = {.at = end - FOOTER_BYTES, .left = FOOTER_BYTES - sizeof magic};
    WP_CHECK(walk_block(&t, &footer, NULL, error));
    status = walk_block(&t, &footer, visit_index, error);
done:
    wp_buffer_free(&t.last_key);
    wp_buffer_free(&t.file);
    return status;
}
