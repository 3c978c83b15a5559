/* Growing text and arrays, and an arena for many small things with one lifetime. */
#ifndef WP_BASE_BUFFER_H
#define WP_BASE_BUFFER_H

#include "base/error.h"
#include "waypost.h"

/* Starts as {0}. Running out of memory is sticky: append freely, then call wp_buffer_check once. */
typedef struct wp_buffer {
    char *data; /* followed by a NUL; NULL until the first append */
    size_t size;
    size_t capacity;
    bool failed;
} wp_buffer;

void wp_buffer_add(wp_buffer *buffer, const void *data, size_t size);
void wp_buffer_text(wp_buffer *buffer, const char *text);
void wp_buffer_printf(wp_buffer *buffer, const char *format, ...)
    __attribute__((format(printf, 2, 3)));
void wp_buffer_integer(wp_buffer *buffer, int64_t value);
void wp_buffer_hex(wp_buffer *buffer, const void *data, size_t size);
void wp_buffer_truncate(wp_buffer *buffer, size_t size);
/* Never NULL. */
const char *wp_buffer_string(const wp_buffer *buffer);
wp_status wp_buffer_check(const wp_buffer *buffer, wp_error *error);
void wp_buffer_free(wp_buffer *buffer);

/* Writes two digits for each byte, and no NUL. */
void wp_hex_write(char *digits, const void *data, size_t size);

/* Makes room for `needed` items in the array that `items` points to. */
wp_status wp_array_reserve(void *items, size_t *capacity, size_t needed, size_t item_bytes,
                           wp_error *error);
#define WP_RESERVE(items, capacity, needed, error)                                                 \
    wp_array_reserve((void *)&(items), &(capacity), needed, sizeof(__typeof__(*(items))), error)

/* Starts as {0}. Allocations are zeroed, and NULL when memory runs out. */
typedef struct wp_arena {
    struct wp_arena_block *blocks;
} wp_arena;

void *wp_arena_allocate(wp_arena *arena, size_t count, size_t item_bytes);
#define WP_ALLOCATE(arena, items, count, error)                                                    \
    (((items) = wp_arena_allocate(arena, count, sizeof(__typeof__(*(items)))))                     \
         ? WP_OK                                                                                   \
         : WP_OUT_OF_MEMORY(error))
/* The copy is followed by a NUL. */
void *wp_arena_copy(wp_arena *arena, const void *data, size_t size);
char *wp_arena_text(wp_arena *arena, const char *text);
/* The same with a status. A `text` that is NULL stays so. */
wp_status wp_arena_keep(wp_arena *arena, const char *text, const char **out, wp_error *error);
void wp_arena_free(wp_arena *arena);

#endif
