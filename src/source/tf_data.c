#include "source/tf_data.h"

#include "base/checked.h"
#include "base/error.h"
#include "source/crc32c.h"
#include "source/scan.h"
#include "source/sniff.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#define STEP_BYTES WP_MIB
#define PRIME ((UINT64_C(1) << 61U) - 1)

static wp_status damaged(const wp_flat *flat, const wp_tf_variable *variable,
                         const wp_tf_piece *piece, wp_error *error) {
    WP_TRY(wp_sniff_check_stand_in(flat->files[piece->file].path, error));
    return WP_FAIL(error, WP_CORRUPT,
                   "%s: %s is damaged (bytes %" PRIu64 "-%" PRIu64 " fail their checksum).",
                   flat->files[piece->file].path, variable->name, piece->offset,
                   piece->offset + wp_max(piece->size_bytes, 1) - 1);
}

/* Checksums cover a length as the writer held it in memory, not as the varint that is stored. */
static uint32_t extend_with_number(uint32_t crc, uint64_t number, size_t size, bool big_endian) {
    wp_flat_swap(&number, size, big_endian ? size : 0);
    return wp_crc32c(crc, &number, size);
}

static wp_status start_scan(wp_flat *flat, const wp_tf_variable *variable, const wp_tf_piece *piece,
                            wp_scan *scan, wp_error *error) {
    const wp_file *handle = NULL;
    WP_TRY(wp_flat_handle(flat, piece->file, &handle, error));
    wp_scan_start(scan, handle, piece->offset, piece->offset + piece->size_bytes, error);
    scan->big_endian = variable->big_endian;
    return WP_OK;
}

wp_status wp_tf_skip_lengths(wp_flat *flat, const wp_tf_variable *variable, wp_tf_piece *piece,
                             wp_error *error) {
    wp_scan scan;
    WP_TRY(start_scan(flat, variable, piece, &scan, error));
    uint32_t crc = 0;
    uint64_t total = 0;
    for (uint64_t left = piece->elements; left && wp_scan_expect(&scan, left, 1); left--) {
        uint64_t length = wp_scan_varint(&scan);
        crc = extend_with_number(crc, length, length > UINT32_MAX ? 8 : 4, variable->big_endian);
        total += length;
    }
    uint64_t stored = wp_scan_number(&scan, 4);
    if (scan.status != WP_OK && scan.status != WP_CORRUPT) {
        return scan.status;
    }
    if (scan.status != WP_OK || stored != wp_crc32c_mask(crc) || total != scan.end - scan.at) {
        return damaged(flat, variable, piece, error);
    }
    piece->crc_before = extend_with_number(crc, stored, 4, variable->big_endian);
    piece->offset = scan.at;
    piece->size_bytes = total;
    return WP_OK;
}

static uint64_t coordinate_hash(int64_t coordinate, int axis) {
    return XXH3_64bits_withSeed(&coordinate, sizeof coordinate, (uint64_t)axis) % PRIME;
}

/* A box's volume if the positions along each axis had random widths. */
static uint64_t random_volume(const int64_t *start, const int64_t *shape, int ndim) {
    uint64_t volume = 1;
    for (int i = 0; i < ndim; i++) {
        int64_t low = start ? start[i] : 0;
        uint64_t width = coordinate_hash(low + shape[i], i) + PRIME - coordinate_hash(low, i);
        volume = (uint64_t)((__uint128_t)volume * width % PRIME);
    }
    return volume;
}

/* An overlap and a gap can cancel in true volumes, but not in random ones. Unlike comparing each
 * pair of pieces, this takes linear time. */
bool wp_tf_pieces_tile(const wp_tf_variable *variable) {
    uint64_t sum = 0;
    for (size_t i = 0; i < variable->piece_count; i++) {
        const wp_tf_piece *piece = &variable->pieces[i];
        sum = (sum + random_volume(piece->start, piece->shape, variable->ndim)) % PRIME;
    }
    return sum == random_volume(NULL, variable->shape, variable->ndim);
}

static wp_status checksum_variants(wp_flat *flat, const wp_tf_variable *variable,
                                   const wp_tf_piece *piece, uint8_t *buffer, uint32_t *crc,
                                   wp_error *error) {
    wp_scan scan;
    WP_TRY(start_scan(flat, variable, piece, &scan, error));
    while (scan.status == WP_OK && scan.at < scan.end) {
        uint64_t length = wp_scan_varint(&scan);
        *crc = extend_with_number(*crc, length, 8, variable->big_endian);
        for (uint64_t left = length; left && wp_scan_expect(&scan, left, 1);) {
            size_t step = wp_min(left, STEP_BYTES);
            wp_scan_bytes(&scan, buffer, step);
            *crc = wp_crc32c(*crc, buffer, step);
            left -= step;
        }
        *crc = extend_with_number(*crc, wp_scan_number(&scan, 4), 4, variable->big_endian);
    }
    return scan.status == WP_CORRUPT ? damaged(flat, variable, piece, error) : scan.status;
}

/* Leaves the piece's bytes in `whole` unless that is NULL. */
static wp_status check_piece(wp_flat *flat, const wp_tf_variable *variable, wp_tf_piece *piece,
                             uint8_t *whole, wp_error *error) {
    uint8_t *buffer = whole ? NULL : malloc(wp_min(piece->size_bytes, STEP_BYTES));
    uint32_t crc = piece->crc_before;
    wp_status status = WP_OK;
    if (!whole && !buffer) {
        return WP_OUT_OF_MEMORY(error);
    }
    if (!whole && variable->layout == WP_TF_VARIANTS) {
        WP_CHECK(checksum_variants(flat, variable, piece, buffer, &crc, error));
    } else {
        for (uint64_t at = 0; at < piece->size_bytes; at += STEP_BYTES) {
            size_t step = wp_min(piece->size_bytes - at, STEP_BYTES);
            uint8_t *bytes = whole ? whole + at : buffer;
            WP_CHECK(wp_flat_read(flat, piece->file, piece->offset + at, bytes, step, error));
            crc = wp_crc32c(crc, bytes, step);
        }
    }
    piece->checked = wp_crc32c_mask(crc) == piece->masked_crc;
    status = piece->checked ? WP_OK : damaged(flat, variable, piece, error);
done:
    free(buffer);
    return status;
}

static wp_status read_piece(wp_flat *flat, const wp_tf_variable *variable, wp_tf_piece *piece,
                            uint64_t offset, uint8_t *target, size_t size, wp_error *error) {
    if (size == piece->size_bytes && variable->layout != WP_TF_VARIANTS) {
        return check_piece(flat, variable, piece, target, error);
    }
    if (!piece->checked) {
        WP_TRY(check_piece(flat, variable, piece, NULL, error));
    }
    return wp_flat_read(flat, piece->file, piece->offset + offset, target, size, error);
}

/* How many of a piece's elements come before the variable's element `index`, in C order. */
static uint64_t count_before(const wp_tf_variable *variable, const wp_tf_piece *piece,
                             uint64_t index) {
    uint64_t before = 0;
    uint64_t stride = 1;
    for (int i = variable->ndim - 1; i >= 0; i--) {
        int64_t at = (int64_t)(index % (uint64_t)variable->shape[i]) - piece->start[i];
        index /= (uint64_t)variable->shape[i];
        if (at < 0) {
            before = 0;
        } else if (at >= piece->shape[i]) {
            before = (uint64_t)piece->shape[i] * stride;
        } else {
            before += (uint64_t)at * stride;
        }
        stride *= (uint64_t)piece->shape[i];
    }
    return index ? stride : before;
}

/* The place in the variable of a piece's element. */
static uint64_t place_of(const wp_tf_variable *variable, const wp_tf_piece *piece, uint64_t index) {
    uint64_t place = 0;
    uint64_t stride = 1;
    for (int i = variable->ndim - 1; i >= 0; i--) {
        place += ((uint64_t)piece->start[i] + index % (uint64_t)piece->shape[i]) * stride;
        index /= (uint64_t)piece->shape[i];
        stride *= (uint64_t)variable->shape[i];
    }
    return place;
}

/* How many of a piece's elements at a time are neighbours in the variable too. */
static uint64_t run_length(const wp_tf_variable *variable, const wp_tf_piece *piece) {
    uint64_t run = 1;
    for (int i = variable->ndim - 1; i >= 0; i--) {
        run *= (uint64_t)piece->shape[i];
        if (piece->shape[i] != variable->shape[i]) {
            break;
        }
    }
    return run;
}

/* Copies the piece's elements [from, to) to `target`, which starts at the variable's `first`. */
static wp_status scatter(wp_flat *flat, const wp_tf_variable *variable, wp_tf_piece *piece,
                         uint64_t from, uint64_t to, uint64_t first, uint8_t *target,
                         wp_error *error) {
    size_t width = variable->element_bytes;
    uint64_t run = run_length(variable, piece);
    if (from / run == (to - 1) / run) {
        uint8_t *place = target + (place_of(variable, piece, from) - first) * width;
        return read_piece(flat, variable, piece, from * width, place, (to - from) * width, error);
    }
    uint64_t step = wp_min(to - from, STEP_BYTES / width);
    uint8_t *buffer = malloc(step * width);
    wp_status status = WP_OK;
    if (!buffer) {
        return WP_OUT_OF_MEMORY(error);
    }
    for (; from < to; from += step) {
        uint64_t end = wp_min(from + step, to);
        WP_CHECK(
            read_piece(flat, variable, piece, from * width, buffer, (end - from) * width, error));
        for (uint64_t at = from; at < end;) {
            uint64_t count = wp_min(run - at % run, end - at);
            memcpy(target + (place_of(variable, piece, at) - first) * width,
                   buffer + (at - from) * width, count * width);
            at += count;
        }
    }
done:
    free(buffer);
    return status;
}

wp_status wp_tf_read(wp_flat *flat, wp_flat_token *token, uint64_t offset, void *target,
                     size_t size, wp_error *error) {
    const wp_tf_variable *variable = (wp_tf_variable *)token;
    uint64_t first = offset / variable->element_bytes;
    uint64_t end = first + size / variable->element_bytes;
    for (size_t i = 0; i < variable->piece_count; i++) {
        wp_tf_piece *piece = &variable->pieces[i];
        uint64_t from = count_before(variable, piece, first);
        uint64_t to = count_before(variable, piece, end);
        if (from < to) {
            WP_TRY(scatter(flat, variable, piece, from, to, first, target, error));
        }
    }
    return WP_OK;
}
