/* Pickle protocols before 3 hold bytes as UTF-8 text, with a code point for each. */
#include "base/error.h"
#include "source/pickle/build.h"

enum { STEP = 16 * 1024 };

typedef struct latin1 {
    wp_region text;
    uint64_t offsets[]; /* where in the text each STEP-th code point starts */
} latin1;

static inline uint8_t next_byte(wp_byte_cursor *text) {
    uint8_t byte = wp_cursor_byte(text);
    if (byte < 0x80) {
        return byte;
    }
    uint8_t rest = wp_cursor_byte(text);
    if (text->status == WP_OK && ((byte & 0xFEU) != 0xC2 || (rest & 0xC0U) != 0x80)) {
        text->status = WP_FAIL(text->error, WP_CORRUPT,
                               "%s is damaged: bytes in its pickle are not valid Latin-1 text.",
                               text->region.path);
    }
    return (uint8_t)(byte << 6U | (rest & 0x3FU));
}

static wp_status read_latin1(const wp_region *region, uint64_t offset, void *target, size_t size,
                             wp_error *error) {
    const latin1 *index = region->input;
    wp_byte_cursor text = {index->text, error, .position = index->offsets[offset / STEP]};
    for (uint64_t skip = offset % STEP; skip > 0; skip--) {
        next_byte(&text);
    }
    for (size_t i = 0; i < size; i++) {
        ((uint8_t *)target)[i] = next_byte(&text);
    }
    return text.status;
}

wp_status wp_region_latin1(const wp_region *text, wp_arena *arena, wp_region *out,
                           wp_error *error) {
    latin1 *index = wp_arena_allocate(
        arena, 1, sizeof *index + (text->size / STEP + 1) * sizeof *index->offsets);
    WP_TRY(index ? WP_OK : WP_OUT_OF_MEMORY(error));
    index->text = *text;
    wp_byte_cursor cursor = {*text, .error = error};
    uint64_t size = 0;
    for (; cursor.status == WP_OK && cursor.position < text->size; size++) {
        if (size % STEP == 0) {
            index->offsets[size / STEP] = cursor.position;
        }
        next_byte(&cursor);
    }
    *out = (wp_region){text->path, read_latin1, index, .size = size};
    return cursor.status;
}
