#include "load/move.h"

#include "base/error.h"
#include "format/tree.h"
#include "os/file.h"
#include "source/reader.h"

#include <stdlib.h>

#define RULE_FILE_LIMIT (64 * WP_MIB)

wp_status wp_rules_load(wp_rules *rules, const char *path, wp_error *error) {
    wp_buffer text = {0};
    wp_status status = wp_file_load(path, RULE_FILE_LIMIT, &text, error);
    /* As a failed redirection leaves it. A file that is meant to hold no rules can say so in a
     * comment. */
    if (status == WP_OK && !text.size) {
        status = WP_FAIL(error, WP_INVALID, "The rule file %s is empty.", path);
    }
    if (status == WP_OK) {
        status = wp_rules_parse(rules, text.data, text.size, path, error);
    }
    wp_buffer_free(&text);
    return status;
}

static const wp_node *find_generators(const wp_reader *reader) {
    const wp_node *node = wp_node_find(wp_reader_tree(reader), WP_GENERATORS_KEY);
    return node && !node->holds_tensor ? node : NULL;
}

static wp_status side_of(const wp_reader *reader, wp_arena *arena, wp_side *side, wp_error *error) {
    size_t count = wp_reader_count(reader);
    const wp_entry **entries;
    WP_TRY(WP_ALLOCATE(arena, entries, count + 1, error));
    for (size_t i = 0; i < count; i++) {
        entries[i] = wp_reader_entry(reader, i);
    }
    *side = (wp_side){wp_reader_path(reader),
                      wp_reader_tree(reader),
                      entries,
                      count,
                      find_generators(reader),
                      wp_node_find(wp_reader_tree(reader), WP_ATTRIBUTES_KEY)};
    return WP_OK;
}

wp_status wp_match_open(wp_reader *source, const wp_reader *target, const wp_rules *rules,
                        bool for_writing, wp_match **out, wp_error *error) {
    *out = NULL;
    wp_match *match = calloc(1, sizeof *match);
    if (!match) {
        return WP_OUT_OF_MEMORY(error);
    }
    wp_side from;
    wp_side to = {0};
    wp_status status;
    match->reader = source;
    match->for_writing = for_writing;
    WP_CHECK(side_of(source, &match->arena, &from, error));
    if (target) {
        WP_CHECK(side_of(target, &match->arena, &to, error));
    }
    from.generators = for_writing ? NULL : from.generators;
    from.attributes = for_writing || (rules && rules->subtree) ? NULL : from.attributes;
    WP_CHECK(wp_match_build(match, &from, &to, rules, error));
    WP_CHECK(wp_match_check_rules(match, error));
    *out = match;
    return WP_OK;
done:
    wp_match_free(match);
    return status;
}

wp_status wp_match_new(wp_reader *source, const wp_reader *target, const wp_rules *rules,
                       wp_match **out, wp_error *error) {
    return wp_match_open(source, target, rules, false, out, error);
}

wp_tensor wp_move_result(const wp_move *move) {
    wp_tensor result = {.dtype = move->pair.dtype,
                        .ndim = move->pair.ndim,
                        .shape = move->pair.shape,
                        .flags = WP_INDIRECT};
    if (result.dtype == WP_OPAQUE) {
        result.opaque_type = move->from->dtype_name;
        result.opaque_bytes = move->from->size_bytes;
    }
    return result;
}

wp_read wp_move_request(const wp_move *move, const int64_t *start, const wp_tensor *target,
                        int64_t *dims) {
    wp_read read = {.entry = wp_node_entry(move->pair.source), .start = start, .target = *target};
    read.target.placement = WP_AUTO;
    const uint8_t *axes = move->pair.axes;
    if (!axes) {
        return read;
    }
    int ndim = target->ndim;
    int64_t dense[WP_MAX_DIMS];
    wp_strides_dense(ndim, target->shape, NULL, wp_dtype_bytes(target->dtype), dense);
    for (int d = 0; d < ndim; d++) {
        dims[axes[d]] = target->shape[d];
        dims[ndim + axes[d]] = target->strides_bytes ? target->strides_bytes[d] : dense[d];
        dims[2 * ndim + axes[d]] = start ? start[d] : 0;
    }
    read.target.shape = dims;
    read.target.strides_bytes = dims + ndim;
    read.start = start ? dims + 2 * ndim : NULL;
    return read;
}

wp_status wp_piece_reader_open(wp_piece_reader *pieces, wp_reader *reader, const wp_io *io,
                               wp_error *error) {
    *pieces = (wp_piece_reader){.reader = reader, .progress.io = &pieces->io};
    WP_TRY(wp_options_copy(&pieces->io, sizeof pieces->io, io, "wp_io", error));
    /* Pages that are never touched cost nothing. */
    pieces->uncast = malloc(2 * WP_PIECE_BYTES);
    if (!pieces->uncast) {
        return WP_OUT_OF_MEMORY(error);
    }
    pieces->piece = pieces->uncast + WP_PIECE_BYTES;
    return WP_OK;
}

void wp_piece_reader_free(wp_piece_reader *pieces) {
    free(pieces->uncast);
    *pieces = (wp_piece_reader){0};
}

/* A piece that waits for a network can be interrupted, but the progress is that of the whole. */
static bool report_whole(void *context, uint64_t done_bytes, uint64_t total_bytes) {
    (void)done_bytes, (void)total_bytes;
    return wp_progress_poll(context, NULL) == WP_OK;
}

static wp_status read_uncast(wp_piece_reader *pieces, const wp_move *move, const wp_box *box,
                             void *host, wp_error *error) {
    int64_t dims[3 * WP_MAX_DIMS];
    wp_tensor target = {
        .dtype = move->from->dtype, .ndim = box->ndim, .shape = box->shape, .data = host};
    wp_read read = wp_move_request(move, box->start, &target, dims);
    wp_io quiet = {.struct_size = sizeof quiet, .threads = pieces->io.threads};
    if (pieces->reader->source->expect) {
        quiet.context = &pieces->progress;
        quiet.progress = report_whole;
    }
    return wp_reader_fill(pieces->reader, &read, 1, &(wp_progress){.io = &quiet}, true, error);
}

wp_status wp_piece_reader_read(wp_piece_reader *pieces, const wp_move *move, const wp_box *box,
                               void *host, wp_error *error) {
    wp_dtype from = move->from->dtype;
    wp_dtype to = move->pair.dtype;
    uint64_t count = wp_box_elements(box);
    if (from == WP_OPAQUE) {
        return wp_reader_read_bytes(pieces->reader, wp_node_entry(move->pair.source),
                                    (uint64_t)box->start[0], host, count, error);
    }
    if (from == to) {
        return read_uncast(pieces, move, box, host, error);
    }
    for (uint64_t done = 0; done < count;) {
        wp_box part;
        uint64_t most = wp_min(count - done, WP_PIECE_BYTES / wp_dtype_bytes(from));
        uint64_t taken = wp_box_part(box, done, most, &part);
        WP_TRY(read_uncast(pieces, move, &part, pieces->uncast, error));
        WP_TRY(wp_dtype_convert(from, pieces->uncast, to, (char *)host + done * wp_dtype_bytes(to),
                                taken, error));
        done += taken;
    }
    return WP_OK;
}

wp_status wp_piece_reader_next(wp_piece_reader *pieces, const wp_move *move, uint64_t offset,
                               char *piece, uint64_t most_bytes, uint64_t *size_bytes,
                               wp_error *error) {
    wp_tensor result = wp_move_result(move);
    uint64_t item_bytes = result.dtype == WP_OPAQUE ? 1 : wp_dtype_bytes(result.dtype);
    uint64_t count = wp_min(wp_tensor_bytes(&result) - offset, most_bytes) / item_bytes;
    wp_box whole;
    wp_box part;
    wp_box_of(&result, &whole);
    *size_bytes = wp_box_part(&whole, offset / item_bytes, count, &part) * item_bytes;
    return wp_piece_reader_read(pieces, move, &part, piece, error);
}
