#include "base/buffer.h"

#include "base/checked.h"
#include "base/error.h"

#include <stdalign.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

wp_status wp_array_reserve(void *items, size_t *capacity, size_t needed, size_t item_bytes,
                           wp_error *error) {
    if (needed <= *capacity) {
        return WP_OK;
    }
    size_t count = wp_max(wp_max(needed, *capacity * 2), 4);
    uint64_t size = 0;
    void *old = NULL;
    memcpy((void *)&old, items, sizeof old);
    void *grown = wp_multiply(count, item_bytes, &size) ? realloc(old, size) : NULL;
    if (!grown) {
        return WP_OUT_OF_MEMORY(error);
    }
    memcpy(items, (void *)&grown, sizeof grown);
    *capacity = count;
    return WP_OK;
}

/* Room for `size` more bytes, which the caller fills. */
static char *extend(wp_buffer *buffer, size_t size) {
    uint64_t needed = 0;
    if (buffer->failed || !wp_add(buffer->size + 1, size, &needed) ||
        WP_RESERVE(buffer->data, buffer->capacity, needed, NULL) != WP_OK) {
        buffer->failed = true;
        return NULL;
    }
    char *room = buffer->data + buffer->size;
    buffer->size += size;
    room[size] = '\0';
    return room;
}

void wp_buffer_add(wp_buffer *buffer, const void *data, size_t size) {
    char *room = extend(buffer, size);
    if (room && size) {
        memcpy(room, data, size);
    }
}

void wp_buffer_text(wp_buffer *buffer, const char *text) {
    wp_buffer_add(buffer, text, strlen(text));
}

void wp_buffer_printf(wp_buffer *buffer, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    int size = vsnprintf(NULL, 0, format, arguments);
    va_end(arguments);
    char *room = extend(buffer, size < 0 ? SIZE_MAX : (size_t)size);
    if (room) {
        va_start(arguments, format);
        (void)vsnprintf(room, (size_t)size + 1, format, arguments);
        va_end(arguments);
    }
}

void wp_buffer_integer(wp_buffer *buffer, int64_t value) {
    char digits[20];
    size_t at = sizeof digits;
    uint64_t rest = value < 0 ? -(uint64_t)value : (uint64_t)value;
    do {
        digits[--at] = (char)('0' + rest % 10);
        rest /= 10;
    } while (rest);
    if (value < 0) {
        digits[--at] = '-';
    }
    wp_buffer_add(buffer, digits + at, sizeof digits - at);
}

void wp_hex_write(char *digits, const void *data, size_t size) {
    const unsigned char *bytes = data;
    for (size_t i = 0; digits && i < size; i++) {
        digits[2 * i] = "0123456789abcdef"[bytes[i] >> 4U];
        digits[2 * i + 1] = "0123456789abcdef"[bytes[i] & 15U];
    }
}

void wp_buffer_hex(wp_buffer *buffer, const void *data, size_t size) {
    wp_hex_write(extend(buffer, size * 2), data, size);
}

void wp_buffer_truncate(wp_buffer *buffer, size_t size) {
    if (size < buffer->size) {
        buffer->size = size;
        buffer->data[size] = '\0';
    }
}

const char *wp_buffer_string(const wp_buffer *buffer) {
    return buffer->data ? buffer->data : "";
}

wp_status wp_buffer_check(const wp_buffer *buffer, wp_error *error) {
    return buffer->failed ? WP_OUT_OF_MEMORY(error) : WP_OK;
}

void wp_buffer_free(wp_buffer *buffer) {
    free(buffer->data);
    *buffer = (wp_buffer){0};
}

struct wp_arena_block {
    struct wp_arena_block *next;
    size_t used;
    size_t capacity;
    alignas(max_align_t) char data[];
};

void *wp_arena_allocate(wp_arena *arena, size_t count, size_t item_bytes) {
    uint64_t size = 0;
    if (!wp_multiply(count, item_bytes, &size)) {
        return NULL;
    }
    size = wp_round_up(size, alignof(max_align_t));
    struct wp_arena_block *block = arena->blocks;
    if (!block || size > block->capacity - block->used) {
        size_t capacity = wp_max(size, block ? wp_min(block->capacity * 2, WP_MIB) : 512);
        block = calloc(1, sizeof *block + capacity);
        if (!block) {
            return NULL;
        }
        block->next = arena->blocks;
        block->capacity = capacity;
        arena->blocks = block;
    }
    block->used += size;
    return block->data + block->used - size;
}

void *wp_arena_copy(wp_arena *arena, const void *data, size_t size) {
    void *copy = wp_arena_allocate(arena, size + 1, 1);
    return copy && size ? memcpy(copy, data, size) : copy;
}

char *wp_arena_text(wp_arena *arena, const char *text) {
    return wp_arena_copy(arena, text, strlen(text));
}

wp_status wp_arena_keep(wp_arena *arena, const char *text, const char **out, wp_error *error) {
    *out = text ? wp_arena_text(arena, text) : NULL;
    return text && !*out ? WP_OUT_OF_MEMORY(error) : WP_OK;
}

void wp_arena_free(wp_arena *arena) {
    while (arena->blocks) {
        struct wp_arena_block *next = arena->blocks->next;
        free(arena->blocks);
        arena->blocks = next;
    }
}
