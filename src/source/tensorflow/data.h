/* The bytes of TensorFlow variables: their checksums, and putting slices back together. */
#ifndef WP_SOURCE_TENSORFLOW_DATA_H
#define WP_SOURCE_TENSORFLOW_DATA_H

#include "source/common/foreign.h"

typedef enum wp_tf_layout {
    WP_TF_RAW,
    WP_TF_STRINGS, /* each length as a varint, a masked CRC of the lengths, then all the text */
    WP_TF_VARIANTS /* for each element a varint length, its bytes and the masked CRC so far */
} wp_tf_layout;

/* A variable, or one slice of it, as it lies in a data file. */
typedef struct wp_tf_piece {
    wp_region bytes;
    uint64_t elements;
    uint32_t crc_before; /* of the lengths of strings, which `bytes` then leaves out */
    uint32_t masked_crc;
    bool checked;
    int64_t *start; /* the box that it fills */
    int64_t *shape;
} wp_tf_piece;

/* Read as an array of `shape`, which for an opaque type is one dimension of bytes. */
typedef struct wp_tf_variable {
    wp_token token;
    const char *name;
    wp_tf_layout layout;
    bool big_endian;
    wp_dtype dtype; /* 0 for an opaque type */
    int ndim;
    int64_t *shape;
    wp_tf_piece *pieces;
    size_t piece_count;
} wp_tf_variable;

/* Reads and checks the lengths of a piece of strings, and narrows the piece to the text. */
wp_status wp_tf_skip_lengths(const wp_tf_variable *variable, wp_tf_piece *piece, wp_error *error);

/* The input of a variable's token. */
wp_input_fn wp_tf_read;

#endif
