#include "base/table.h"

#include "base/error.h"

#include <stdlib.h>
#include <string.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

struct wp_table_slot {
    const void *key; /* NULL in a free slot */
    size_t key_bytes;
    uint64_t hash;
    size_t value;
};

static struct wp_table_slot *probe(const wp_table *table, const void *key, size_t key_bytes,
                                   uint64_t hash) {
    for (size_t i = hash;; i++) {
        struct wp_table_slot *slot = &table->slots[i & (table->capacity - 1)];
        if (!slot->key || (slot->hash == hash && slot->key_bytes == key_bytes &&
                           memcmp(slot->key, key, key_bytes) == 0)) {
            return slot;
        }
    }
}

static wp_status grow(wp_table *table, wp_error *error) {
    wp_table grown = *table;
    grown.capacity = table->slots ? table->capacity * 2 : 16;
    grown.slots = calloc(grown.capacity, sizeof *grown.slots);
    if (!grown.slots) {
        return WP_OUT_OF_MEMORY(error);
    }
    for (size_t i = 0; table->slots && i < table->capacity; i++) {
        const struct wp_table_slot *slot = &table->slots[i];
        if (slot->key) {
            *probe(&grown, slot->key, slot->key_bytes, slot->hash) = *slot;
        }
    }
    free(table->slots);
    *table = grown;
    return WP_OK;
}

wp_status wp_table_add(wp_table *table, const void *key, size_t key_bytes, size_t value,
                       size_t *existing, wp_error *error) {
    if (!table->slots || table->count >= table->capacity / 2) {
        WP_TRY(grow(table, error));
    }
    uint64_t hash = XXH3_64bits(key, key_bytes);
    struct wp_table_slot *slot = probe(table, key, key_bytes, hash);
    if (existing) {
        *existing = slot->key ? slot->value : WP_ABSENT;
    }
    if (!slot->key) {
        *slot = (struct wp_table_slot){key, key_bytes, hash, value};
        table->count++;
    }
    return WP_OK;
}

wp_status wp_table_add_copy(wp_table *table, const void *key, size_t key_bytes, size_t value,
                            size_t *existing, wp_error *error) {
    key = wp_arena_copy(&table->copies, key, key_bytes);
    return key ? wp_table_add(table, key, key_bytes, value, existing, error)
               : WP_OUT_OF_MEMORY(error);
}

size_t wp_table_get(const wp_table *table, const void *key, size_t key_bytes) {
    if (!table->slots) {
        return WP_ABSENT;
    }
    const struct wp_table_slot *slot = probe(table, key, key_bytes, XXH3_64bits(key, key_bytes));
    return slot->key ? slot->value : WP_ABSENT;
}

void wp_table_free(wp_table *table) {
    free(table->slots);
    wp_arena_free(&table->copies);
    *table = (wp_table){0};
}

int wp_compare_names(const void *a, const void *b) {
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}
