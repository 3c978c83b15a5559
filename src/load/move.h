/* Joins matches to readers: makes a match, and reads a tensor as the rules leave it. */
#ifndef WP_LOAD_MOVE_H
#define WP_LOAD_MOVE_H

#include "base/checked.h"
#include "format/tensor.h"
#include "names/match.h"
#include "os/parallel.h"

/* The most that is held of a tensor at once, before and again after its cast. */
#define WP_PIECE_BYTES (32 * WP_MIB)

/* wp_match_new, or a match for writing, which keeps a run's generators and attributes. */
wp_status wp_match_open(wp_reader *source, const wp_reader *target, const wp_rules *rules,
                        bool for_writing, wp_match **out, wp_error *error);

/* The shape and type of a move's result. It is WP_INDIRECT, with no token yet. */
wp_tensor wp_move_result(const wp_move *move);

/* The request that fills `target`, which has the source's dtype but the result's axes, with the box
 * of the result at `start`. `dims` holds what the request points to: 3 * ndim numbers. */
wp_read wp_move_request(const wp_move *move, const int64_t *start, const wp_tensor *target,
                        int64_t *dims);

typedef struct wp_piece_reader {
    wp_reader *reader;
    wp_io io;
    char *uncast;
    char *piece; /* WP_PIECE_BYTES for the caller to use */
    wp_progress progress;
} wp_piece_reader;

/* Free the pieces whatever the result. */
wp_status wp_piece_reader_open(wp_piece_reader *pieces, wp_reader *reader, const wp_io *io,
                               wp_error *error);
void wp_piece_reader_free(wp_piece_reader *pieces);
/* Reads a box of the result into `host`, in C order. */
wp_status wp_piece_reader_read(wp_piece_reader *pieces, const wp_move *move, const wp_box *box,
                               void *host, wp_error *error);
/* Reads the result's C-order bytes from `offset` on into `piece`, up to `most_bytes` of them. */
wp_status wp_piece_reader_next(wp_piece_reader *pieces, const wp_move *move, uint64_t offset,
                               char *piece, uint64_t most_bytes, uint64_t *size_bytes,
                               wp_error *error);

#endif
