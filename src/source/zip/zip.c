/* The central directory. Sizes come from here, because writers that stream leave the local ones
 * zero. */
#include "source/zip/zip.h"

#include "base/bytes.h"
#include "base/checked.h"
#include "base/error.h"

#include <stdlib.h>
#include <string.h>

enum {
    END_BYTES = 22,
    LOCATOR_BYTES = 20,
    END64_BYTES = 56,
    ENTRY_BYTES = 46,
    MAX_COMMENT_BYTES = 65535,
    MAX_DEFLATE_RATIO = 1032 /* a 258-byte match takes two bits at least */
};

#define MAX_DIRECTORY_BYTES (256 * WP_MIB)

typedef struct directory {
    uint64_t count;
    uint64_t size_bytes;
    uint64_t offset;
    bool split;
} directory;

static wp_status damaged(const wp_zip *zip, const char *cause, wp_error *error) {
    return WP_FAIL(error, WP_CORRUPT, "%s is damaged: %s.", zip->file.path, cause);
}

static wp_status read_end64(const wp_zip *zip, const uint8_t *locator, directory *out,
                            wp_error *error) {
    uint64_t offset = wp_bytes_little(&(wp_bytes){.at = locator + 8, .left = 8}, 8);
    uint8_t record[END64_BYTES] = {0};
    if (wp_within(offset, sizeof record, zip->file.size)) {
        WP_TRY(wp_region_read(&zip->file, offset, record, sizeof record, error));
    }
    if (memcmp(record, "PK\6\6", 4) != 0) {
        return damaged(zip, "its zip64 end record is missing", error);
    }
    wp_bytes bytes = {.at = record + 16, .left = sizeof record - 16};
    out->split = wp_bytes_little(&bytes, 8) != 0;
    wp_bytes_take(&bytes, 8);
    out->count = wp_bytes_little(&bytes, 8);
    out->size_bytes = wp_bytes_little(&bytes, 8);
    out->offset = wp_bytes_little(&bytes, 8);
    return WP_OK;
}

/* Searches backwards, since a comment may follow the end record. The data of a truncated file can
 * hold the signature by chance, so the record must also fit the bytes around it. */
static wp_status search_end(const wp_zip *zip, const uint8_t *tail, size_t size, directory *out,
                            wp_error *error) {
    for (size_t end = size; end >= END_BYTES; end--) {
        const uint8_t *record = tail + end - END_BYTES;
        if (memcmp(record, "PK\5\6", 4) != 0) {
            continue;
        }
        wp_bytes bytes = {.at = record + 4, .left = END_BYTES - 4};
        out->split = wp_bytes_little(&bytes, 4) != 0;
        wp_bytes_take(&bytes, 2);
        out->count = wp_bytes_little(&bytes, 2);
        out->size_bytes = wp_bytes_little(&bytes, 4);
        out->offset = wp_bytes_little(&bytes, 4);
        if (wp_bytes_little(&bytes, 2) > size - end) {
            continue;
        }
        if (end >= END_BYTES + LOCATOR_BYTES && memcmp(record - LOCATOR_BYTES, "PK\6\7", 4) == 0) {
            return read_end64(zip, record - LOCATOR_BYTES, out, error);
        }
        if (end == size || wp_within(out->offset, out->size_bytes, zip->file.size)) {
            return WP_OK;
        }
    }
    return WP_FAIL(error, WP_CORRUPT,
                   "%s is truncated: the directory at the end of the zip archive is missing. The "
                   "save or the download probably did not finish.",
                   zip->file.path);
}

static wp_status find_directory(const wp_zip *zip, directory *out, wp_error *error) {
    size_t size = wp_min(zip->file.size, LOCATOR_BYTES + END_BYTES + MAX_COMMENT_BYTES);
    wp_buffer tail = {0};
    wp_status status = wp_region_load(&zip->file, zip->file.size - size, size, &tail, error);
    if (status == WP_OK) {
        status = search_end(zip, (const uint8_t *)tail.data, size, out, error);
    }
    wp_buffer_free(&tail);
    WP_TRY(status);
    if (out->split) {
        return WP_FAIL(error, WP_UNSUPPORTED,
                       "%s is one part of a split zip archive. Join the parts first.",
                       zip->file.path);
    }
    if (!wp_within(out->offset, out->size_bytes, zip->file.size) ||
        out->count > out->size_bytes / ENTRY_BYTES) {
        return damaged(zip, "its zip directory does not fit the file", error);
    }
    if (out->size_bytes > MAX_DIRECTORY_BYTES) {
        return WP_FAIL(error, WP_UNSUPPORTED, "%s has a zip directory past the limit of 256 MiB.",
                       zip->file.path);
    }
    return WP_OK;
}

/* The zip64 field holds, in this order, those of the three numbers that overflowed. */
static bool widen(wp_zip_member *member, wp_bytes extra) {
    while (extra.left >= 4) {
        uint64_t id = wp_bytes_little(&extra, 2);
        size_t size = wp_bytes_little(&extra, 2);
        wp_bytes field = {.at = wp_bytes_take(&extra, size), .left = size};
        if (id != 1 || !field.at) {
            continue;
        }
        uint64_t *numbers[] = {&member->size_bytes, &member->packed_bytes, &member->header_offset};
        for (size_t i = 0; i < WP_COUNT(numbers); i++) {
            if (*numbers[i] == UINT32_MAX) {
                *numbers[i] = wp_bytes_little(&field, 8);
            }
        }
        return !field.overrun;
    }
    return true;
}

static wp_status parse_entry(wp_zip *zip, wp_bytes *bytes, wp_zip_member *member, wp_error *error) {
    const uint8_t *start = wp_bytes_take(bytes, 8);
    member->encrypted = (wp_bytes_little(bytes, 2) & 1U) != 0;
    member->method = (uint16_t)wp_bytes_little(bytes, 2);
    wp_bytes_take(bytes, 4);
    member->crc = (uint32_t)wp_bytes_little(bytes, 4);
    member->packed_bytes = wp_bytes_little(bytes, 4);
    member->size_bytes = wp_bytes_little(bytes, 4);
    member->name_bytes = (uint16_t)wp_bytes_little(bytes, 2);
    size_t extra_bytes = wp_bytes_little(bytes, 2);
    size_t comment_bytes = wp_bytes_little(bytes, 2);
    wp_bytes_take(bytes, 8);
    member->header_offset = wp_bytes_little(bytes, 4);
    const uint8_t *name = wp_bytes_take(bytes, member->name_bytes);
    const uint8_t *extra = wp_bytes_take(bytes, extra_bytes);
    wp_bytes_take(bytes, comment_bytes);
    if (bytes->overrun || !start || !name || memcmp(start, "PK\1\2", 4) != 0 ||
        memchr(name, 0, member->name_bytes) ||
        !widen(member, (wp_bytes){.at = extra, .left = extra_bytes})) {
        return damaged(zip, "an entry of its zip directory is malformed", error);
    }
    member->name = wp_arena_copy(&zip->arena, name, member->name_bytes);
    return member->name ? WP_OK : WP_OUT_OF_MEMORY(error);
}

static bool sizes_agree(const wp_zip_member *member) {
    if (member->method == WP_ZIP_STORED && !member->encrypted) {
        return member->size_bytes == member->packed_bytes;
    }
    return member->size_bytes <= INT64_MAX &&
           (member->method != WP_ZIP_DEFLATED ||
            member->size_bytes / MAX_DEFLATE_RATIO <= member->packed_bytes);
}

static wp_status parse_directory(wp_zip *zip, wp_bytes bytes, wp_error *error) {
    /* Members that share their bytes could inflate a small file without bound. */
    uint64_t room = zip->directory_offset;
    for (size_t i = 0; i < zip->count; i++) {
        wp_zip_member *member = &zip->members[i];
        WP_TRY(parse_entry(zip, &bytes, member, error));
        if (!sizes_agree(member) || member->packed_bytes > room ||
            !wp_within(member->header_offset, member->packed_bytes, zip->directory_offset)) {
            return WP_FAIL(error, WP_CORRUPT,
                           "%s is damaged: the sizes of its member %.200s do not fit the file.",
                           zip->file.path, member->name);
        }
        room -= member->packed_bytes;
    }
    if (bytes.left >= ENTRY_BYTES) {
        return damaged(zip, "its zip directory has more entries than it counts", error);
    }
    /* Of two members with one name the later counts, as it does after an append in Python. */
    for (size_t i = zip->count; i-- > 0;) {
        const wp_zip_member *member = &zip->members[i];
        WP_TRY(wp_table_add(&zip->by_name, member->name, member->name_bytes, i, NULL, error));
    }
    return WP_OK;
}

wp_status wp_zip_open(const wp_region *file, wp_zip **out, wp_error *error) {
    *out = NULL;
    wp_zip *zip = calloc(1, sizeof *zip);
    if (!zip) {
        return WP_OUT_OF_MEMORY(error);
    }
    wp_status status;
    wp_buffer entries = {0};
    directory found = {0};
    zip->file = *file;
    WP_CHECK(find_directory(zip, &found, error));
    zip->directory_offset = found.offset;
    zip->count = found.count;
    WP_CHECK(WP_ALLOCATE(&zip->arena, zip->members, found.count, error));
    WP_CHECK(wp_region_load(&zip->file, found.offset, found.size_bytes, &entries, error));
    WP_CHECK(parse_directory(
        zip, (wp_bytes){.at = (const uint8_t *)entries.data, .left = found.size_bytes}, error));
    *out = zip;
    zip = NULL;
done:
    wp_buffer_free(&entries);
    wp_zip_close(zip);
    return status;
}

void wp_zip_close(wp_zip *zip) {
    if (zip) {
        wp_zip_inflater_free(zip->inflater);
        wp_table_free(&zip->by_name);
        wp_arena_free(&zip->arena);
        free(zip);
    }
}

size_t wp_zip_find(const wp_zip *zip, const char *name) {
    return wp_table_get(&zip->by_name, name, strlen(name));
}
