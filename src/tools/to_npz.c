/* Writes an .npz: a zip with one uncompressed .npy for each tensor. */
#include "base/error.h"
#include "tools/writers.h"
#include "tools/zip_writer.h"

#include <string.h>
#include <zlib.h>

enum { NPY_ALIGNMENT = 64, NPY_PREAMBLE_BYTES = 10 };

static const char ENDING[] = ".npy";

const char *wp_npz_name_problem(const char *name) {
    if (strlen(name) + strlen(ENDING) > UINT16_MAX) {
        return "the name is too long";
    }
    bool escapes = *name == '/' || strncmp(name, "../", 3) == 0 || strstr(name, "/../");
    return escapes ? "unzipping it would write outside the folder" : NULL;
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

static wp_status write_member(wp_conversion *job, const wp_move *move, wp_zip_writer *zip,
                              wp_error *error) {
    wp_buffer npy = {0};
    wp_buffer name = {0};
    wp_status status;
    write_npy_header(&npy, &move->pair);
    wp_buffer_printf(&name, "%s%s", move->pair.target_name, ENDING);
    WP_CHECK(wp_buffer_check(&npy, error));
    WP_CHECK(wp_buffer_check(&name, error));
    wp_tensor result = wp_move_result(move);
    uint32_t crc = (uint32_t)crc32_z(0, (const Bytef *)npy.data, npy.size);
    uint64_t start = wp_zip_next_offset(zip, name.data);
    WP_CHECK(wp_file_write(zip->file, start, npy.data, npy.size, error));
    WP_CHECK(wp_write_tensor(job, move, zip->file, start + npy.size, &crc, error));
    status = wp_zip_add(zip, name.data, npy.size + wp_tensor_bytes(&result), crc, error);
done:
    wp_buffer_free(&npy);
    wp_buffer_free(&name);
    return status;
}

wp_status wp_fill_npz(wp_conversion *job, const wp_file *file, wp_error *error) {
    wp_zip_writer zip = {.file = file};
    wp_status status;
    WP_CHECK(wp_file_reserve(file, job->pieces.progress.total_bytes, error));
    for (size_t i = 0; i < job->count; i++) {
        WP_CHECK(write_member(job, job->tensors[i], &zip, error));
    }
    status = wp_zip_finish(&zip, error);
done:
    wp_buffer_free(&zip.directory);
    return status;
}
