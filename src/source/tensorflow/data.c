#include "source/tensorflow/data.h"

#include "base/checked.h"
#include "base/error.h"
#include "source/common/sniff.h"
#include "source/input/cursor.h"
#include "source/tensorflow/table.h"

#include <inttypes.h>
#include <stdlib.h>

#define STEP_BYTES WP_MIB

static wp_status damaged(const wp_tf_variable *variable, const wp_tf_piece *piece,
                         wp_error *error) {
    WP_TRY(wp_sniff_check_stand_in(piece->bytes.path, error));
    return WP_FAIL(error, WP_CORRUPT,
                   "%s: %s is damaged (bytes %" PRIu64 "-%" PRIu64 " fail their checksum).",
                   piece->bytes.path, variable->name, piece->bytes.offset,
                   piece->bytes.offset + wp_max(piece->bytes.size, 1) - 1);
}

/* Checksums cover a length as the writer held it in memory, not as the varint that is stored. */
static uint32_t extend_with_number(uint32_t crc, uint64_t number, size_t size, bool big_endian) {
    wp_swap_bytes(&number, size, big_endian ? size : 0);
    return wp_crc32c(crc, &number, size);
}

static uint64_t read_varint(wp_byte_cursor *cursor) {
    uint8_t raw[WP_VARINT_BYTES];
    size_t size = 0;
    do {
        raw[size] = wp_cursor_byte(cursor);
    } while (raw[size++] >= 0x80 && size < sizeof raw);
    return wp_proto_varint(&(wp_bytes){.at = raw, .left = size});
}

wp_status wp_tf_skip_lengths(const wp_tf_variable *variable, wp_tf_piece *piece, wp_error *error) {
    wp_byte_cursor cursor = {piece->bytes, error, .big_endian = variable->big_endian};
    uint32_t crc = 0;
    uint64_t total = 0;
    for (uint64_t left = piece->elements; left && wp_cursor_expect(&cursor, left, 1) == WP_OK;
         left--) {
        uint64_t length = read_varint(&cursor);
        crc = extend_with_number(crc, length, length > UINT32_MAX ? 8 : 4, variable->big_endian);
        total += length;
    }
    uint64_t stored = wp_cursor_number(&cursor, 4);
    if (cursor.status != WP_OK && cursor.status != WP_CORRUPT) {
        return cursor.status;
    }
    if (cursor.status != WP_OK || stored != wp_crc32c_mask(crc) ||
        total != piece->bytes.size - cursor.position) {
        return damaged(variable, piece, error);
    }
    piece->crc_before = extend_with_number(crc, stored, 4, variable->big_endian);
    piece->bytes = wp_region_part(&piece->bytes, cursor.position, total);
    return WP_OK;
}

static wp_status checksum_variants(const wp_tf_variable *variable, const wp_tf_piece *piece,
                                   uint8_t *buffer, uint32_t *crc, wp_error *error) {
    wp_byte_cursor cursor = {piece->bytes, error, .big_endian = variable->big_endian};
    while (cursor.status == WP_OK && cursor.position < piece->bytes.size) {
        uint64_t length = read_varint(&cursor);
        *crc = extend_with_number(*crc, length, 8, variable->big_endian);
        for (uint64_t left = length; left && wp_cursor_expect(&cursor, left, 1) == WP_OK;) {
            size_t step = wp_min(left, STEP_BYTES);
            wp_cursor_read(&cursor, buffer, step);
            *crc = wp_crc32c(*crc, buffer, step);
            left -= step;
        }
        *crc = extend_with_number(*crc, wp_cursor_number(&cursor, 4), 4, variable->big_endian);
    }
    return cursor.status == WP_CORRUPT ? damaged(variable, piece, error) : cursor.status;
}

/* Leaves the piece's bytes in `whole` unless that is NULL. */
static wp_status check_piece(const wp_tf_variable *variable, wp_tf_piece *piece, uint8_t *whole,
                             wp_error *error) {
    uint8_t *buffer = whole ? NULL : malloc(wp_min(piece->bytes.size, STEP_BYTES));
    uint32_t crc = piece->crc_before;
    wp_status status = WP_OK;
    if (!whole && !buffer) {
        return WP_OUT_OF_MEMORY(error);
    }
    if (!whole && variable->layout == WP_TF_VARIANTS) {
        WP_CHECK(checksum_variants(variable, piece, buffer, &crc, error));
    } else {
        for (uint64_t at = 0; at < piece->bytes.size; at += STEP_BYTES) {
            size_t step = wp_min(piece->bytes.size - at, STEP_BYTES);
            uint8_t *bytes = whole ? whole + at : buffer;
            WP_CHECK(wp_region_read(&piece->bytes, at, bytes, step, error));
            crc = wp_crc32c(crc, bytes, step);
        }
    }
    piece->checked = wp_crc32c_mask(crc) == piece->masked_crc;
    status = piece->checked ? WP_OK : damaged(variable, piece, error);
done:
    free(buffer);
    return status;
}

static wp_status read_piece(const wp_tf_variable *variable, wp_tf_piece *piece, uint64_t offset,
                            uint8_t *target, size_t size, wp_error *error) {
    if (size == piece->bytes.size && variable->layout != WP_TF_VARIANTS) {
        return check_piece(variable, piece, target, error);
    }
    if (!piece->checked) {
        WP_TRY(check_piece(variable, piece, NULL, error));
    }
    return wp_region_read(&piece->bytes, offset, target, size, error);
}

/* A piece of whole rows is one range of the variable's bytes. */
static wp_status read_rows(const wp_tf_variable *variable, wp_tf_piece *piece, uint64_t offset,
                           uint8_t *target, size_t size, wp_error *error) {
    uint64_t row_bytes = variable->ndim ? piece->bytes.size / (uint64_t)piece->shape[0] : 0;
    uint64_t start = (uint64_t)piece->start[0] * row_bytes;
    uint64_t from = wp_max(start, offset);
    uint64_t to = wp_min(start + piece->bytes.size, offset + size);
    return from < to ? read_piece(variable, piece, from - start, target + (from - offset),
                                  to - from, error)
                     : WP_OK;
}

static wp_status read_box(const wp_tf_variable *variable, wp_tf_piece *piece,
                          const wp_read_request *request, wp_error *error) {
    wp_tensor held = {variable->dtype, variable->ndim, piece->shape, .placement = WP_SHARDED,
                      .start = piece->start};
    uint64_t at = 0;
    uint64_t end = 0;
    if (!wp_read_request_range(request, &held, &at, &end)) {
        return WP_OK;
    }
    uint8_t *buffer = malloc(wp_min(end - at, STEP_BYTES));
    wp_status status = buffer ? WP_OK : WP_OUT_OF_MEMORY(error);
    for (; status == WP_OK && at < end; at += STEP_BYTES) {
        size_t step = wp_min(end - at, STEP_BYTES);
        status = read_piece(variable, piece, at, buffer, step, error);
        if (status == WP_OK) {
            wp_read_request_fill(request, &held, at, (const char *)buffer, step);
        }
    }
    free(buffer);
    return status;
}

static wp_status read_columns(const wp_tf_variable *variable, wp_tf_piece *piece, uint64_t offset,
                              uint8_t *target, size_t size, wp_error *error) {
    size_t width = wp_dtype_bytes(variable->dtype);
    wp_entry entry = {.ndim = variable->ndim};
    wp_box whole;
    wp_box part;
    wp_box_of(&(wp_tensor){variable->dtype, variable->ndim, .shape = variable->shape}, &whole);
    for (size_t done = 0; done < size; done += wp_box_elements(&part) * width) {
        wp_box_part(&whole, (offset + done) / width, (size - done) / width, &part);
        wp_read_request request = {&entry, (char *)target + done, .start = part.start,
                                   .shape = part.shape};
        WP_TRY(read_box(variable, piece, &request, error));
    }
    return WP_OK;
}

wp_status wp_tf_read(const wp_region *region, uint64_t offset, void *target, size_t size,
                     wp_error *error) {
    const wp_tf_variable *variable = region->input;
    for (size_t i = 0; i < variable->piece_count; i++) {
        wp_tf_piece *piece = &variable->pieces[i];
        bool rows = variable->ndim < 2 ||
                    wp_shape_equal(variable->ndim - 1, piece->shape + 1, variable->shape + 1);
        if (piece->bytes.size) {
            WP_TRY((rows ? read_rows : read_columns)(variable, piece, offset, target, size, error));
        }
    }
    return WP_OK;
}
