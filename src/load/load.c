/* Carries a match out. Most tensors go straight into their targets in one threaded read, where a
 * transposition is only a matter of strides. The others pass through a buffer, piece by piece. */
#include "base/error.h"
#include "load/move.h"
#include "source/reader.h"

#include <stdlib.h>
#include <string.h>

/* A checkpoint may hold two copies of what the target ties. Unless they agree, one would be lost.
 */
static wp_status check_tie(wp_piece_reader *pieces, const wp_move *move, wp_error *error) {
    const wp_move *first = (const wp_move *)move->pair.tied_to;
    if (move->from->stored_as == first->from->stored_as && !move->pair.axes && !first->pair.axes) {
        return WP_OK;
    }
    const uint64_t half = WP_PIECE_BYTES / 2;
    wp_tensor result = wp_move_result(move);
    uint64_t size = 0;
    for (uint64_t offset = 0; offset < wp_tensor_bytes(&result); offset += size) {
        WP_TRY(wp_piece_reader_next(pieces, move, offset, pieces->piece, half, &size, error));
        WP_TRY(
            wp_piece_reader_next(pieces, first, offset, pieces->piece + half, half, &size, error));
        if (memcmp(pieces->piece, pieces->piece + half, size) != 0) {
            return WP_FAIL(
                error, WP_MISMATCH,
                "Nothing was loaded from %s: %s and %s differ, but the target ties %s to %s. "
                "Skip one of them, or untie the target.",
                wp_reader_path(pieces->reader), first->pair.source_name, move->pair.source_name,
                first->pair.target_name, move->pair.target_name);
        }
    }
    return WP_OK;
}

wp_status wp_match_check_ties(const wp_match *match, wp_error *error) {
    wp_piece_reader pieces;
    wp_status status = wp_piece_reader_open(&pieces, match->reader, NULL, error);
    for (size_t i = 0; status == WP_OK && i < match->count; i++) {
        if (match->moves[i].pair.tied_to && match->moves[i].from) {
            status = check_tie(&pieces, &match->moves[i], error);
        }
    }
    wp_piece_reader_free(&pieces);
    return status;
}

static wp_move move_of(const wp_reader *reader, const wp_read_as *read) {
    const wp_entry *entry = wp_reader_entry(reader, read->entry);
    return (wp_move){
        .pair = {.source = entry->node, .dtype = read->target.dtype, .axes = read->axes},
        .from = entry};
}

static bool goes_straight(const wp_reader *reader, const wp_read_as *read) {
    return read->target.dtype == wp_reader_entry(reader, read->entry)->dtype &&
           !((read->target.flags & WP_INDIRECT) && read->axes);
}

static wp_status place_piece(wp_piece_reader *pieces, const wp_tensor *target, const wp_box *whole,
                             const wp_box *part, wp_error *error) {
    size_t item_bytes = wp_dtype_bytes(target->dtype);
    if (target->flags & WP_INDIRECT) {
        int64_t start[WP_MAX_DIMS];
        for (int d = 0; d < part->ndim; d++) {
            start[d] = part->start[d] - whole->start[d];
        }
        wp_transfer item = {target->data, part->ndim,    start,
                            part->shape,  pieces->piece, wp_box_elements(part) * item_bytes};
        return pieces->io.transfer(pieces->io.context, &item, 1, error);
    }
    int64_t packed[WP_MAX_DIMS];
    int64_t dense[WP_MAX_DIMS];
    wp_strides_dense(part->ndim, part->shape, NULL, item_bytes, packed);
    wp_strides_dense(whole->ndim, whole->shape, NULL, item_bytes, dense);
    const int64_t *strides = target->strides_bytes ? target->strides_bytes : dense;
    wp_box_copy(part, item_bytes, (char *)target->data + wp_box_offset(whole, part, strides),
                strides, pieces->piece, packed);
    return WP_OK;
}

/* The pieces follow the source's order, so that each stored byte is read once. */
static wp_status load_in_pieces(wp_piece_reader *pieces, const wp_read_as *read, wp_error *error) {
    const wp_move move = move_of(pieces->reader, read);
    const wp_tensor *target = &read->target;
    uint64_t widest = wp_max(wp_dtype_bytes(target->dtype), wp_dtype_bytes(move.from->dtype));
    uint8_t axes[WP_MAX_DIMS];
    wp_rule_axes(&(wp_rule){.axes = read->axes}, target->ndim, axes);
    wp_box whole;
    wp_box_of(target, &whole);
    wp_box stored = whole;
    for (int d = 0; d < whole.ndim; d++) {
        stored.start[axes[d]] = whole.start[d];
        stored.shape[axes[d]] = whole.shape[d];
    }
    uint64_t count = wp_box_elements(&whole);
    for (uint64_t done = 0; done < count;) {
        wp_box stored_part;
        uint64_t taken =
            wp_box_part(&stored, done, wp_min(count - done, WP_PIECE_BYTES / widest), &stored_part);
        wp_box part = stored_part;
        for (int d = 0; d < part.ndim; d++) {
            part.start[d] = stored_part.start[axes[d]];
            part.shape[d] = stored_part.shape[axes[d]];
        }
        WP_TRY(wp_piece_reader_read(pieces, &move, &part, pieces->piece, error));
        WP_TRY(place_piece(pieces, target, &whole, &part, error));
        pieces->progress.done_bytes += taken * wp_dtype_bytes(target->dtype);
        WP_TRY(wp_progress_poll(&pieces->progress, error));
        done += taken;
    }
    return WP_OK;
}

/* Reads those that go straight, and announces the others. */
static wp_status load_straight(wp_piece_reader *pieces, const wp_read_as *all, size_t all_count,
                               wp_arena *arena, wp_error *error) {
    wp_read *reads;
    wp_read *later;
    WP_TRY(WP_ALLOCATE(arena, reads, all_count + 1, error));
    WP_TRY(WP_ALLOCATE(arena, later, all_count + 1, error));
    size_t count = 0;
    size_t later_count = 0;
    for (size_t i = 0; i < all_count; i++) {
        const wp_tensor *target = &all[i].target;
        wp_move move = move_of(pieces->reader, &all[i]);
        int64_t *dims;
        WP_TRY(WP_ALLOCATE(arena, dims, 3 * (size_t)target->ndim + 1, error));
        wp_read read = wp_move_request(
            &move, target->placement == WP_SHARDED ? target->start : NULL, target, dims);
        if (goes_straight(pieces->reader, &all[i])) {
            reads[count++] = read;
        } else {
            read.target.dtype = move.from->dtype;
            later[later_count++] = read;
            pieces->progress.total_bytes += wp_tensor_bytes(target);
        }
    }
    WP_TRY(wp_reader_expect_reads(pieces->reader, later, later_count, error));
    return wp_reader_fill(pieces->reader, reads, count, &pieces->progress, false, error);
}

static wp_status check_read(const wp_piece_reader *pieces, const wp_read_as *read,
                            wp_error *error) {
    const wp_entry *entry = wp_reader_entry(pieces->reader, read->entry);
    const wp_tensor *target = &read->target;
    WP_TRY(wp_reader_check_target(pieces->reader, read->entry, target, &pieces->io, error));
    if (read->axes && (entry->dtype == WP_OPAQUE || !wp_axes_are_valid(read->axes, entry->ndim))) {
        return WP_FAIL(error, WP_INVALID, "The axes of %s cannot be put in that order.",
                       entry->name);
    }
    if (!wp_entry_fits(entry, read->axes,
                       &(wp_entry){.ndim = target->ndim, .shape = wp_tensor_whole_shape(target)})) {
        return WP_FAIL(error, WP_MISMATCH, "%s: %s does not have its target's shape.",
                       wp_reader_path(pieces->reader), entry->name);
    }
    return entry->dtype == target->dtype
               ? WP_OK
               : wp_dtype_convert(entry->dtype, NULL, target->dtype, NULL, 0, error);
}

wp_status wp_reader_read_as(wp_reader *reader, const wp_read_as *reads, size_t count,
                            const wp_io *io, wp_error *error) {
    wp_piece_reader pieces;
    wp_arena arena = {0};
    wp_status status;
    WP_CHECK(wp_piece_reader_open(&pieces, reader, io, error));
    for (size_t i = 0; i < count; i++) {
        WP_CHECK(check_read(&pieces, &reads[i], error));
    }
    WP_CHECK(load_straight(&pieces, reads, count, &arena, error));
    for (size_t i = 0; status == WP_OK && i < count; i++) {
        if (!goes_straight(reader, &reads[i])) {
            status = load_in_pieces(&pieces, &reads[i], error);
        }
    }
    if (status != WP_OK) {
        wp_reader_note_overwritten(reader, error);
    }
done:
    wp_arena_free(&arena);
    wp_piece_reader_free(&pieces);
    return status;
}

wp_status wp_match_load(const wp_match *match, const wp_io *io, wp_error *error) {
    WP_TRY(wp_match_check_ties(match, error));
    wp_read_as *reads = calloc(match->count + 1, sizeof *reads);
    if (!reads) {
        return WP_OUT_OF_MEMORY(error);
    }
    size_t count = 0;
    for (size_t i = 0; i < match->count; i++) {
        const wp_pair *pair = &match->moves[i].pair;
        if (pair->outcome == WP_LOADED && match->moves[i].to && !pair->tied_to) {
            reads[count++] = (wp_read_as){wp_node_entry(pair->source), pair->axes,
                                          *wp_node_tensor(pair->target)};
        }
    }
    wp_status status = wp_reader_read_as(match->reader, reads, count, io, error);
    free(reads);
    return status;
}
