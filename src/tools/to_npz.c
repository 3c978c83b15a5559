/* Writes an .npz: a zip with one uncompressed .npy for each tensor. Every size and offset is in its
 * zip64 form, so that large and small files take the same path. */
#include "base/error.h"
#include "tools/writers.h"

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
    NPY_ALIGNMENT = 64,
    NPY_PREAMBLE_BYTES = 10
};

static const char ENDING[] = ".npy";

const char *wp_npz_name_problem(const char *name) {
    if (strlen(name) + strlen(ENDING) > UINT16_MAX) {
        return "the name is too long";
    }
    bool escapes = *name == '/' || strncmp(name, "../", 3) == 0 || strstr(name, "/../");
    return escapes ? "unzipping it would write outside the folder" : NULL;
}

/* The machine is little-endian, as zip is. */
static void put(wp_buffer *out, uint64_t value, size_t size) {
    wp_buffer_add(out, &value, size);
}

static void write_npy_header(wp_buffer *out, const wp_pair *pair) {
    wp_buffer_add(out, "\x93NUMPY\x01\x00\x00\x00", NPY_PREAMBLE_BYTES);
    wp_buffer_printf(out, "{'descr': '%s', 'fortran_order': False, 'shape': (",
                     wp_npy_descriptor(pair->dtype));
    for (int d = 0; d < pair->ndim; d++) {
        wp_buffer_text(out, d ? ", " : "");
        wp_buffer_integer(out, pair->shape[d]);
    }
    wp_buffer_text(out, pair->ndim == 1 ? ",), }" : "), }");
    wp_buffer_printf(out, "%*s\n", (int)(wp_round_up(out->size + 1, NPY_ALIGNMENT) - out->size - 1),
                     "");
    if (!out->failed) {
        uint16_t length = (uint16_t)(out->size - NPY_PREAMBLE_BYTES);
        memcpy(out->data + NPY_PREAMBLE_BYTES - sizeof length, &length, sizeof length);
    }
}

typedef struct member {
    const char *name;
    uint64_t offset;
    uint64_t size;
    uint32_t crc;
} member;

static void write_record(wp_buffer *out, const member *m, bool central) {
    size_t extra_bytes = LOCAL_EXTRA_BYTES + (central ? sizeof m->offset : 0);
    put(out, central ? CENTRAL_SIGNATURE : LOCAL_SIGNATURE, 4);
    put(out, MADE_ON_UNIX | ZIP64_VERSION, central ? 2 : 0);
    put(out, ZIP64_VERSION, 2);
    put(out, UTF8_NAMES, 2);
    put(out, 0, 4); /* stored; midnight */
    put(out, FIRST_OF_JANUARY_1980, 2);
    put(out, m->crc, 4);
    put(out, UINT64_MAX, 8); /* both sizes are in the extra field */
    put(out, strlen(m->name) + strlen(ENDING), 2);
    put(out, extra_bytes, 2);
    if (central) {
        put(out, 0, 6); /* no comment; first disk; not text */
        put(out, UINT32_C(0100644) << 16U, 4);
        put(out, UINT32_MAX, 4); /* so is the offset */
    }
    wp_buffer_text(out, m->name);
    wp_buffer_text(out, ENDING);
    put(out, ZIP64_EXTRA, 2);
    put(out, extra_bytes - 4, 2);
    put(out, m->size, 8);
    put(out, m->size, 8);
    put(out, m->offset, central ? 8 : 0);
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

/* The headers hold the data's CRC, so they are written after it. */
static wp_status write_member(wp_conversion *job, const wp_move *move, const wp_file *file,
                              uint64_t *offset, wp_buffer *directory, wp_error *error) {
    wp_buffer npy = {0};
    wp_buffer local = {0};
    wp_status status;
    write_npy_header(&npy, &move->pair);
    WP_CHECK(wp_buffer_check(&npy, error));
    wp_tensor result = wp_move_result(move);
    member m = {move->pair.target_name, *offset, npy.size + wp_tensor_bytes(&result),
                (uint32_t)crc32_z(0, (const Bytef *)npy.data, npy.size)};
    uint64_t start =
        m.offset + LOCAL_HEADER_BYTES + strlen(m.name) + strlen(ENDING) + LOCAL_EXTRA_BYTES;
    WP_CHECK(wp_write_tensor(job, move, file, start + npy.size, &m.crc, error));
    write_record(&local, &m, false);
    wp_buffer_add(&local, npy.data, npy.size);
    WP_CHECK(wp_buffer_check(&local, error));
    WP_CHECK(wp_file_write(file, m.offset, local.data, local.size, error));
    write_record(directory, &m, true);
    *offset = start + m.size;
done:
    wp_buffer_free(&npy);
    wp_buffer_free(&local);
    return status;
}

wp_status wp_fill_npz(wp_conversion *job, const wp_file *file, wp_error *error) {
    wp_buffer directory = {0};
    uint64_t offset = 0;
    wp_status status;
    WP_CHECK(wp_file_reserve(file, job->pieces.progress.total_bytes, error));
    for (size_t i = 0; i < job->count; i++) {
        WP_CHECK(write_member(job, job->tensors[i], file, &offset, &directory, error));
    }
    write_end(&directory, offset, job->count);
    WP_CHECK(wp_buffer_check(&directory, error));
    status = wp_file_write(file, offset, directory.data, directory.size, error);
done:
    wp_buffer_free(&directory);
    return status;
}
