#include "source/region.h"

#include "base/checked.h"
#include "base/error.h"

#include <inttypes.h>
#include <string.h>

enum { LATIN1_STEP = 16 * 1024 };

struct wp_latin1 {
    wp_region text;
    uint64_t *offsets; /* where in the text each LATIN1_STEP-th code point starts */
};

wp_region wp_region_of_file(const wp_file *file) {
    return (wp_region){.path = file->path, .file = file, .size = file->size_bytes};
}

wp_region wp_region_of_member(wp_zip *zip, size_t member) {
    return (wp_region){
        .path = wp_zip_path(zip), .zip = zip, .member = member, .size = wp_zip_size(zip, member)};
}

wp_region wp_region_part(const wp_region *region, uint64_t offset, uint64_t size) {
    wp_region part = *region;
    part.offset += offset;
    part.size = size;
    return part;
}

static wp_status truncated(const wp_region *region, uint64_t offset, uint64_t size,
                           wp_error *error) {
    return WP_FAIL(error, WP_CORRUPT,
                   "%s is truncated or damaged: its data ends %" PRIu64 " bytes too early.",
                   region->path, size - (region->size - offset));
}

static wp_status fill(wp_scanner *scanner, wp_error *error) {
    if (scanner->position >= scanner->buffer_offset &&
        scanner->position - scanner->buffer_offset < scanner->buffer_size) {
        return WP_OK;
    }
    if (scanner->position == scanner->region.size) {
        return WP_FAIL(error, WP_CORRUPT, "%s is truncated or damaged: its data ends too early.",
                       scanner->region.path);
    }
    size_t size = wp_min(sizeof scanner->buffer, scanner->region.size - scanner->position);
    scanner->buffer_size = 0;
    WP_TRY(wp_region_read(&scanner->region, scanner->position, scanner->buffer, size, error));
    scanner->buffer_offset = scanner->position;
    scanner->buffer_size = size;
    return WP_OK;
}

static inline wp_status next_byte(wp_scanner *scanner, uint8_t *byte, wp_error *error) {
    if (scanner->position - scanner->buffer_offset >= scanner->buffer_size) {
        WP_TRY(fill(scanner, error));
    }
    *byte = scanner->buffer[scanner->position++ - scanner->buffer_offset];
    return WP_OK;
}

static inline wp_status next_latin1(wp_scanner *text, uint8_t *byte, wp_error *error) {
    WP_TRY(next_byte(text, byte, error));
    if (*byte >= 0x80) {
        uint8_t rest = 0;
        WP_TRY(next_byte(text, &rest, error));
        if ((*byte & 0xFEU) != 0xC2 || (rest & 0xC0U) != 0x80) {
            return WP_FAIL(error, WP_CORRUPT,
                           "%s is damaged: bytes in its pickle are not valid Latin-1 text.",
                           text->region.path);
        }
        *byte = (uint8_t)(*byte << 6U | (rest & 0x3FU));
    }
    return WP_OK;
}

wp_status wp_region_latin1(const wp_region *text, wp_arena *arena, wp_region *out,
                           wp_error *error) {
    struct wp_latin1 *latin1 = wp_arena_allocate(arena, 1, sizeof *latin1);
    uint64_t *offsets = wp_arena_allocate(arena, text->size / LATIN1_STEP + 1, sizeof *offsets);
    if (!latin1 || !offsets) {
        return WP_OUT_OF_MEMORY(error);
    }
    *latin1 = (struct wp_latin1){*text, offsets};
    wp_scanner scanner = {.region = *text};
    uint64_t size = 0;
    for (uint8_t byte = 0; scanner.position < text->size; size++) {
        if (size % LATIN1_STEP == 0) {
            offsets[size / LATIN1_STEP] = scanner.position;
        }
        WP_TRY(next_latin1(&scanner, &byte, error));
    }
    *out = (wp_region){.path = text->path, .latin1 = latin1, .size = size};
    return WP_OK;
}

static wp_status read_latin1(const struct wp_latin1 *latin1, uint64_t offset, uint8_t *target,
                             size_t size, wp_error *error) {
    wp_scanner text = {.region = latin1->text, .position = latin1->offsets[offset / LATIN1_STEP]};
    for (uint64_t skip = offset % LATIN1_STEP; skip > 0; skip--) {
        WP_TRY(next_latin1(&text, target, error));
    }
    for (size_t i = 0; i < size; i++) {
        WP_TRY(next_latin1(&text, &target[i], error));
    }
    return WP_OK;
}

wp_status wp_region_read(const wp_region *region, uint64_t offset, void *target, size_t size,
                         wp_error *error) {
    if (!wp_within(offset, size, region->size)) {
        return truncated(region, offset, size, error);
    }
    offset += region->offset;
    if (size == 0) {
        return WP_OK;
    }
    if (region->file) {
        return wp_file_read(region->file, offset, target, size, error);
    }
    if (region->zip) {
        return wp_zip_read(region->zip, region->member, offset, target, size, error);
    }
    if (region->latin1) {
        return read_latin1(region->latin1, offset, target, size, error);
    }
    memcpy(target, region->memory + offset, size);
    return WP_OK;
}

wp_status wp_scanner_read(wp_scanner *scanner, void *target, size_t size, wp_error *error) {
    for (size_t done = 0; done < size;) {
        WP_TRY(fill(scanner, error));
        size_t at = scanner->position - scanner->buffer_offset;
        size_t piece = wp_min(size - done, scanner->buffer_size - at);
        memcpy((char *)target + done, scanner->buffer + at, piece);
        scanner->position += piece;
        done += piece;
    }
    return WP_OK;
}

wp_status wp_scanner_number(wp_scanner *scanner, size_t size, uint64_t *value, wp_error *error) {
    *value = 0;
    for (size_t i = 0; i < size; i++) {
        uint8_t byte = 0;
        WP_TRY(next_byte(scanner, &byte, error));
        *value |= (uint64_t)byte << (8 * i);
    }
    return WP_OK;
}

wp_status wp_scanner_take(wp_scanner *scanner, uint64_t size, wp_region *taken, wp_error *error) {
    if (!wp_within(scanner->position, size, scanner->region.size)) {
        return truncated(&scanner->region, scanner->position, size, error);
    }
    *taken = wp_region_part(&scanner->region, scanner->position, size);
    scanner->position += size;
    return WP_OK;
}

wp_status wp_scanner_line(wp_scanner *scanner, uint64_t limit_bytes, wp_buffer *line,
                          wp_error *error) {
    wp_buffer_truncate(line, 0);
    for (const uint8_t *end = NULL; !end;) {
        WP_TRY(fill(scanner, error));
        size_t at = scanner->position - scanner->buffer_offset;
        const uint8_t *start = scanner->buffer + at;
        end = memchr(start, '\n', scanner->buffer_size - at);
        size_t piece = end ? (size_t)(end - start) : scanner->buffer_size - at;
        wp_buffer_add(line, start, piece);
        WP_TRY(wp_buffer_check(line, error));
        scanner->position += piece + (end != NULL);
        if (line->size > limit_bytes) {
            return WP_FAIL(error, WP_UNSUPPORTED,
                           "%s has a line of text past the limit of %" PRIu64 " bytes.",
                           scanner->region.path, limit_bytes);
        }
    }
    return WP_OK;
}
