/* Every size and offset is in its zip64 form, so that large and small files take the same path. */
#include "tools/zip_writer.h"

#include "base/checked.h"
#include "base/error.h"

#include <string.h>
#include <zlib.h>

enum {
    LOCAL_SIGNATURE = 0x04034b50,
    CENTRAL_SIGNATURE = 0x02014b50,
    END64_SIGNATURE = 0x06064b50,
    LOCATOR_SIGNATURE = 0x07064b50,
    END_SIGNATURE = 0x06054b50,
    ZIP64_VERSION = 45,
    MADE_ON_UNIX = 3 << 8,
    UTF8_NAMES = 1 << 11,
    /* No clock goes into the file, so that equal input gives equal bytes. */
    FIRST_OF_JANUARY_1980 = 0x21,
    ZIP64_EXTRA = 1,
    LOCAL_HEADER_BYTES = 30,
    LOCAL_EXTRA_BYTES = 20,
    PADDING_EXTRA = 0xa11e,
    EXTRA_HEADER_BYTES = 4
};

/* The machine is little-endian, as zip is. */
static void put(wp_buffer *out, uint64_t value, size_t size) {
    wp_buffer_add(out, &value, size);
}

typedef struct member {
    const char *name;
    uint64_t offset;
    uint64_t size;
    uint32_t crc;
    size_t padding_bytes;
} member;

static void write_record(wp_buffer *out, const member *m, bool central) {
    size_t extra_bytes = LOCAL_EXTRA_BYTES + (central ? sizeof m->offset : 0);
    size_t padding_bytes = central ? 0 : m->padding_bytes;
    put(out, central ? CENTRAL_SIGNATURE : LOCAL_SIGNATURE, 4);
    put(out, MADE_ON_UNIX | ZIP64_VERSION, central ? 2 : 0);
    put(out, ZIP64_VERSION, 2);
    put(out, UTF8_NAMES, 2);
    put(out, 0, 4); /* stored; midnight */
    put(out, FIRST_OF_JANUARY_1980, 2);
    put(out, m->crc, 4);
    put(out, UINT64_MAX, 8); /* both sizes are in the extra field */
    put(out, strlen(m->name), 2);
    put(out, extra_bytes + padding_bytes, 2);
    if (central) {
        put(out, 0, 6); /* no comment; first disk; not text */
        put(out, UINT32_C(0100644) << 16U, 4);
        put(out, UINT32_MAX, 4); /* so is the offset */
    }
    wp_buffer_text(out, m->name);
    put(out, ZIP64_EXTRA, 2);
    put(out, extra_bytes - 4, 2);
    put(out, m->size, 8);
    put(out, m->size, 8);
    put(out, m->offset, central ? 8 : 0);
    if (padding_bytes) {
        put(out, PADDING_EXTRA, 2);
        put(out, padding_bytes - EXTRA_HEADER_BYTES, 2);
        wp_buffer_printf(out, "%*s", (int)(padding_bytes - EXTRA_HEADER_BYTES), "");
    }
}

static void write_end(wp_buffer *directory, uint64_t offset, uint64_t count) {
    uint64_t size = directory->size;
    put(directory, END64_SIGNATURE, 4);
    put(directory, 44, 8); /* the rest of this record */
    put(directory, MADE_ON_UNIX | ZIP64_VERSION, 2);
    put(directory, ZIP64_VERSION, 2);
    put(directory, 0, 8); /* disk numbers */
    put(directory, count, 8);
    put(directory, count, 8);
    put(directory, size, 8);
    put(directory, offset, 8);

    put(directory, LOCATOR_SIGNATURE, 4);
    put(directory, 0, 4);
    put(directory, offset + size, 8);
    put(directory, 1, 4); /* disks in all */

    put(directory, END_SIGNATURE, 4);
    put(directory, 0, 4);
    put(directory, wp_min(count, UINT16_MAX), 2);
    put(directory, wp_min(count, UINT16_MAX), 2);
    put(directory, wp_min(size, UINT32_MAX), 4);
    put(directory, wp_min(offset, UINT32_MAX), 4);
    put(directory, 0, 2); /* no comment */
}

static uint64_t header_end(const wp_zip_writer *zip, const char *name) {
    return zip->offset + LOCAL_HEADER_BYTES + strlen(name) + LOCAL_EXTRA_BYTES;
}

uint64_t wp_zip_next_offset(const wp_zip_writer *zip, const char *name) {
    uint64_t end = header_end(zip, name);
    return zip->alignment ? wp_round_up(end + EXTRA_HEADER_BYTES, zip->alignment) : end;
}

wp_status wp_zip_add(wp_zip_writer *zip, const char *name, uint64_t size_bytes, uint32_t crc,
                     wp_error *error) {
    uint64_t start = wp_zip_next_offset(zip, name);
    member m = {name, zip->offset, size_bytes, crc, start - header_end(zip, name)};
    wp_buffer local = {0};
    wp_status status;
    write_record(&local, &m, false);
    write_record(&zip->directory, &m, true);
    zip->offset = start + size_bytes;
    zip->count++;
    WP_CHECK(wp_buffer_check(&local, error));
    status = wp_file_write(zip->file, m.offset, local.data, local.size, error);
done:
    wp_buffer_free(&local);
    return status;
}

wp_status wp_zip_store(wp_zip_writer *zip, const char *name, const void *data, size_t size_bytes,
                       wp_error *error) {
    WP_TRY(wp_file_write(zip->file, wp_zip_next_offset(zip, name), data, size_bytes, error));
    return wp_zip_add(zip, name, size_bytes, (uint32_t)crc32_z(0, data, size_bytes), error);
}

wp_status wp_zip_finish(wp_zip_writer *zip, wp_error *error) {
    write_end(&zip->directory, zip->offset, zip->count);
    WP_TRY(wp_buffer_check(&zip->directory, error));
    return wp_file_write(zip->file, zip->offset, zip->directory.data, zip->directory.size, error);
}
