/* The sorted table in a TensorFlow ".index" file, and the protobuf messages that are its values.
 *
 *     data blocks, metaindex block, index block, 48-byte footer
 *
 * A block is followed by its compression (0 none, 1 Snappy) and a masked CRC-32C. Its entries are
 * three varints (bytes shared with the previous key, new key bytes, value bytes) and those bytes.
 * The index block's values, and the footer, give blocks as a varint offset and size. */
#ifndef WP_SOURCE_TENSORFLOW_TABLE_H
#define WP_SOURCE_TENSORFLOW_TABLE_H

#include "base/bytes.h"
#include "waypost.h"

#include <stddef.h>
#include <stdint.h>

/* The last eight bytes of a table. */
#define WP_TF_TABLE_MAGIC UINT64_C(0xdb4775248b80fb57)

/* Both are valid only during the call. */
typedef wp_status (*wp_tf_visit_fn)(void *context, wp_bytes key, wp_bytes value, wp_error *error);

/* Checks every block, and visits the entries in the order of their keys. */
wp_status wp_tf_table_walk(const char *path, wp_tf_visit_fn visit, void *context, wp_error *error);

enum { WP_VARINT_BYTES = 10 };

uint64_t wp_proto_varint(wp_bytes *bytes);

typedef struct wp_proto_field {
    uint64_t number;
    uint64_t integer; /* 0 in a field of bytes */
    wp_bytes bytes;   /* empty in a numeric field */
} wp_proto_field;

/* Takes the next field of a message. False at its end, or with `overrun` set if it is malformed. */
bool wp_proto_next(wp_bytes *message, wp_proto_field *field);

/* CRC-32C, the Castagnoli polynomial, as TensorFlow uses it. */

/* Extends `crc`, which starts as 0. Uses the processor's instruction where there is one. */
uint32_t wp_crc32c(uint32_t crc, const void *data, size_t size);
/* The same from tables alone. */
uint32_t wp_crc32c_portable(uint32_t crc, const void *data, size_t size);

/* The form that files store, so that data which holds CRCs can itself be checked. */
static inline uint32_t wp_crc32c_mask(uint32_t crc) {
    return (crc >> 15U | crc << 17U) + 0xa282ead8U;
}

#endif
