/* A hash table from byte strings to indices. It borrows its keys, unless it is told to copy one. */
#ifndef WP_BASE_TABLE_H
#define WP_BASE_TABLE_H

#include "base/buffer.h"
#include "waypost.h"

#define WP_ABSENT SIZE_MAX

/* Starts as {0}. */
typedef struct wp_table {
    struct wp_table_slot *slots;
    size_t count;
    size_t capacity;
    wp_arena copies;
} wp_table;

/* Adds the key unless it is there. `existing` (or NULL) gets its earlier value, or WP_ABSENT. */
wp_status wp_table_add(wp_table *table, const void *key, size_t key_bytes, size_t value,
                       size_t *existing, wp_error *error);
/* The same for a key that does not last. */
wp_status wp_table_add_copy(wp_table *table, const void *key, size_t key_bytes, size_t value,
                            size_t *existing, wp_error *error);
size_t wp_table_get(const wp_table *table, const void *key, size_t key_bytes);
void wp_table_free(wp_table *table);

/* For qsort and bsearch, on items that start with a pointer to their name. */
int wp_compare_names(const void *a, const void *b);

#endif
