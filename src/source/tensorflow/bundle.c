/* TensorFlow's tensor bundles: "<prefix>.index" describes the variables, whose bytes lie in
 * "<prefix>.data-00000-of-0000N". In the index, the key "" is the header, a key that starts with a
 * zero byte is a slice of a variable, and any other is a variable's name. */
#include "base/checked.h"
#include "base/error.h"
#include "source/common/sniff.h"
#include "source/tensorflow/data.h"
#include "source/tensorflow/table.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { TYPE_STRING = 7, TYPE_VARIANT = 21 };

/* By TensorFlow's DataType. Its quantised integers are plain ones in a checkpoint. */
static const wp_dtype plain_types[] = {
    [1] = WP_FLOAT32,
    [2] = WP_FLOAT64,
    [3] = WP_INT32,
    [4] = WP_UINT8,
    [5] = WP_INT16,
    [6] = WP_INT8,
    [8] = WP_COMPLEX64,
    [9] = WP_INT64,
    [10] = WP_BOOL,
    [11] = WP_INT8,
    [12] = WP_UINT8,
    [13] = WP_INT32,
    [14] = WP_BFLOAT16,
    [15] = WP_INT16,
    [16] = WP_UINT16,
    [17] = WP_UINT16,
    [18] = WP_COMPLEX128,
    [19] = WP_FLOAT16,
    [22] = WP_UINT32,
    [23] = WP_UINT64,
    [24] = WP_FLOAT8_E5M2,
    [25] = WP_FLOAT8_E4M3FN,
    [26] = WP_FLOAT8_E4M3FNUZ,
    [27] = WP_FLOAT8_E4M3B11FNUZ,
    [28] = WP_FLOAT8_E5M2FNUZ,
};

static const char *const opaque_types[] = {
    [TYPE_STRING] = "string",
    [20] = "resource",
    [TYPE_VARIANT] = "variant",
    [29] = "int4",
    [30] = "uint4",
    [31] = "int2",
    [32] = "uint2",
    [33] = "float4_e2m1fn",
};

/* A BundleEntryProto. */
typedef struct entry {
    uint64_t type;
    int ndim;
    int64_t shape[WP_MAX_DIMS];
    uint64_t elements;
    uint64_t shard;
    uint64_t offset;
    uint64_t size_bytes;
    uint32_t masked_crc;
    size_t slice_count;
} entry;

typedef struct shard {
    wp_region file; /* {0} until it is needed */
    uint64_t claimed_bytes;
} shard;

typedef struct bundle {
    wp_foreign *source;
    const char *prefix;
    const char *path; /* of the index */
    bool big_endian;
    shard *shards; /* NULL before the header */
    uint64_t shard_count;
    /* Slices sort before the variables that they belong to, and wait here. */
    wp_arena waiting;
    wp_table slice_keys;
    wp_bytes *slices;
    size_t slice_capacity;
    wp_buffer key;
} bundle;

static wp_status damaged(const bundle *b, const char *name, const char *problem, wp_error *error) {
    return WP_FAIL(error, WP_CORRUPT, "%s is damaged: %s %s.", b->path, name, problem);
}

/* The last value of a numeric field. Protobuf leaves out zeros. */
static uint64_t field_integer(wp_bytes message, uint64_t number, uint64_t absent) {
    for (wp_proto_field field; wp_proto_next(&message, &field);) {
        absent = field.number == number ? field.integer : absent;
    }
    return absent;
}

static bool parse_shape(wp_bytes message, entry *out) {
    for (wp_proto_field field; wp_proto_next(&message, &field);) {
        if (field.number == 2) {
            if (out->ndim == WP_MAX_DIMS) {
                return false;
            }
            out->shape[out->ndim++] = (int64_t)field_integer(field.bytes, 1, 0);
        }
    }
    return !message.overrun;
}

static wp_status parse_entry(const bundle *b, const char *name, wp_bytes message, entry *out,
                             wp_error *error) {
    *out = (entry){
        .type = field_integer(message, 1, 0),
        .shard = field_integer(message, 3, 0),
        .offset = field_integer(message, 4, 0),
        .size_bytes = field_integer(message, 5, 0),
        .masked_crc = (uint32_t)field_integer(message, 6, 0),
    };
    bool valid = out->type != 0;
    for (wp_proto_field field; valid && wp_proto_next(&message, &field);) {
        valid = field.number != 2 || parse_shape(field.bytes, out);
        out->slice_count += field.number == 7;
    }
    if (!valid && out->ndim == WP_MAX_DIMS) {
        return WP_FAIL(error, WP_UNSUPPORTED, "%s: %s is over the limit of %d dimensions.", b->path,
                       name, WP_MAX_DIMS);
    }
    if (!valid || message.overrun || !wp_shape_bytes(out->ndim, out->shape, 1, &out->elements)) {
        return damaged(b, name, "has a malformed description", error);
    }
    return WP_OK;
}

static wp_status parse_header(bundle *b, wp_bytes message, wp_error *error) {
    b->shard_count = field_integer(message, 1, 0);
    b->big_endian = field_integer(message, 2, 0) == 1;
    for (wp_proto_field field; wp_proto_next(&message, &field);) {
        if (field.number == 3 && field_integer(field.bytes, 2, 0) > 1) {
            return WP_FAIL(error, WP_UNSUPPORTED,
                           "%s needs a reader for a later version of TensorFlow's format.",
                           b->path);
        }
    }
    if (message.overrun) {
        return damaged(b, "its header", "is malformed", error);
    }
    if (b->shard_count > WP_FOREIGN_MAX_FILES) {
        return WP_FAIL(error, WP_UNSUPPORTED, "%s is over the limit of %d shards.", b->path,
                       WP_FOREIGN_MAX_FILES);
    }
    b->shards = calloc(b->shard_count + 1, sizeof *b->shards);
    return b->shards ? WP_OK : WP_OUT_OF_MEMORY(error);
}

static wp_status open_shard(bundle *b, uint64_t number, wp_error *error) {
    wp_path path;
    WP_TRY(wp_path_format(&path, error, "%s.data-%05" PRIu64 "-of-%05" PRIu64, b->prefix, number,
                          b->shard_count));
    wp_status status = wp_foreign_open_file(b->source, path.text, error);
    if (status == WP_NOT_FOUND) {
        return WP_FAIL(error, WP_CORRUPT,
                       "%s is missing. A TensorFlow checkpoint is its .index file and all its "
                       ".data files: copy them together.",
                       path.text);
    }
    b->shards[number].file = b->source->file;
    return status;
}

/* Finds the piece's bytes, and checks that the file has them. */
static wp_status place_piece(bundle *b, const wp_tf_variable *variable, const entry *stored,
                             wp_tf_piece *piece, wp_error *error) {
    uint64_t end = 0;
    uint64_t expected = stored->size_bytes;
    if (stored->shard >= b->shard_count || !wp_add(stored->offset, stored->size_bytes, &end) ||
        (variable->dtype &&
         !wp_multiply(stored->elements, wp_dtype_bytes(variable->dtype), &expected)) ||
        expected != stored->size_bytes) {
        return damaged(b, variable->name, "has an impossible size or place", error);
    }
    shard *holder = &b->shards[stored->shard];
    if (!holder->file.path) {
        WP_TRY(open_shard(b, stored->shard, error));
    }
    const wp_region *file = &holder->file;
    if (end > file->size) {
        WP_TRY(wp_sniff_check_stand_in(file->path, error));
        return wp_foreign_truncated(file->path, file->size, end, error);
    }
    /* Otherwise a small file could stand for any amount of data. */
    holder->claimed_bytes += stored->size_bytes;
    if (holder->claimed_bytes > file->size) {
        return damaged(b, variable->name, "overlaps another variable", error);
    }
    piece->bytes = wp_region_part(file, stored->offset, stored->size_bytes);
    piece->elements = stored->elements;
    piece->masked_crc = stored->masked_crc;
    bool has_lengths = variable->layout == WP_TF_STRINGS && stored->size_bytes;
    return has_lengths ? wp_tf_skip_lengths(variable, piece, error) : WP_OK;
}

/* The order-preserving code of slice keys: n bytes are n one-bits, a zero and the value. */
static void add_ordered(wp_buffer *key, int64_t value) {
    if (value < 0) {
        wp_buffer_add(key, "\x7f", 1);
        return;
    }
    unsigned size = 1;
    while (size < 10 && (uint64_t)value >> (7 * size - 1)) {
        size++;
    }
    __uint128_t code = (__uint128_t)((1U << size) - 1) << 7 * size | (uint64_t)value;
    while (size--) {
        uint8_t byte = (uint8_t)(code >> 8 * size);
        wp_buffer_add(key, &byte, 1);
    }
}

/* Reads a TensorSliceProto into the piece's box, and spells the key of its entry. */
static bool parse_slice(bundle *b, const wp_tf_variable *variable, wp_bytes message,
                        wp_tf_piece *piece) {
    const uint8_t rank[] = {0, 1, variable->ndim > 0, (uint8_t)variable->ndim};
    wp_buffer_truncate(&b->key, 0);
    wp_buffer_add(&b->key, "", 1);
    wp_buffer_text(&b->key, variable->name);
    wp_buffer_add(&b->key, rank, variable->ndim ? 4 : 3);
    int axis = 0;
    for (wp_proto_field field; wp_proto_next(&message, &field); axis++) {
        if (field.number != 1 || axis == variable->ndim) {
            return false;
        }
        int64_t start = (int64_t)field_integer(field.bytes, 1, 0);
        int64_t length = (int64_t)field_integer(field.bytes, 2, UINT64_MAX);
        add_ordered(&b->key, start);
        add_ordered(&b->key, length);
        piece->start[axis] = start;
        piece->shape[axis] = length == -1 ? variable->shape[axis] : length;
        if (!wp_within((uint64_t)start, (uint64_t)piece->shape[axis],
                       (uint64_t)variable->shape[axis])) {
            return false;
        }
    }
    return !message.overrun && axis == variable->ndim;
}

static wp_status add_slice(bundle *b, const wp_tf_variable *variable, uint64_t type,
                           wp_bytes message, wp_tf_piece *piece, wp_error *error) {
    if (!parse_slice(b, variable, message, piece)) {
        return damaged(b, variable->name, "has a slice that lies outside it", error);
    }
    WP_TRY(wp_buffer_check(&b->key, error));
    size_t index = wp_table_get(&b->slice_keys, b->key.data, b->key.size);
    if (index == WP_ABSENT || !b->slices[index].left) {
        return damaged(b, variable->name, "lacks one of its slices", error);
    }
    entry stored;
    WP_TRY(parse_entry(b, variable->name, b->slices[index], &stored, error));
    b->slices[index].left = 0;
    if (stored.type != type || stored.ndim != variable->ndim ||
        memcmp(stored.shape, piece->shape, (size_t)stored.ndim * sizeof *stored.shape) != 0) {
        return damaged(b, variable->name, "has a slice of the wrong type or shape", error);
    }
    return place_piece(b, variable, &stored, piece, error);
}

/* Room for one dimension more than there is, so that a scalar can be viewed as bytes. */
static wp_status copy_shape(bundle *b, const entry *whole, int64_t **out, wp_error *error) {
    WP_TRY(WP_ALLOCATE(&b->source->arena, *out, (size_t)whole->ndim + 1, error));
    memcpy(*out, whole->shape, (size_t)whole->ndim * sizeof **out);
    return WP_OK;
}

static wp_status add_pieces(bundle *b, wp_tf_variable *variable, const entry *whole,
                            wp_bytes message, wp_error *error) {
    if (whole->slice_count > b->slice_keys.count) {
        return damaged(b, variable->name, "lacks one of its slices", error);
    }
    variable->piece_count = wp_max(whole->slice_count, 1);
    WP_TRY(WP_ALLOCATE(&b->source->arena, variable->pieces, variable->piece_count, error));
    uint64_t covered = 0;
    for (size_t i = 0; i < variable->piece_count; i++) {
        wp_tf_piece *piece = &variable->pieces[i];
        WP_TRY(WP_ALLOCATE(&b->source->arena, piece->start, (size_t)whole->ndim + 1, error));
        WP_TRY(copy_shape(b, whole, &piece->shape, error));
        wp_proto_field field = {0};
        while (field.number != 7 && wp_proto_next(&message, &field)) {
        }
        WP_TRY(whole->slice_count ? add_slice(b, variable, whole->type, field.bytes, piece, error)
                                  : place_piece(b, variable, whole, piece, error));
        covered =
            wp_tiling_add(covered, wp_tiling_weight(variable->ndim, piece->start, piece->shape));
    }
    return !whole->slice_count || covered == wp_tiling_weight(variable->ndim, NULL, variable->shape)
               ? WP_OK
               : damaged(b, variable->name, "has slices that overlap or leave a gap", error);
}

static int compare_starts(const void *a, const void *b) {
    return WP_ORDER(((const wp_tf_piece *)a)->start[0], ((const wp_tf_piece *)b)->start[0]);
}

/* Elements of no fixed size can only be put together by joining whole rows. */
static wp_status view_as_bytes(const bundle *b, wp_tf_variable *variable, wp_error *error) {
    qsort(variable->pieces, variable->piece_count, sizeof *variable->pieces, compare_starts);
    uint64_t total = 0;
    for (size_t i = 0; i < variable->piece_count; i++) {
        wp_tf_piece *piece = &variable->pieces[i];
        for (int axis = 1; axis < variable->ndim; axis++) {
            if (piece->shape[axis] != variable->shape[axis]) {
                return WP_FAIL(error, WP_UNSUPPORTED,
                               "%s: %s is not numeric and is sliced along an inner axis, which "
                               "Waypost does not read.",
                               b->path, variable->name);
            }
        }
        piece->start[0] = (int64_t)total;
        piece->shape[0] = (int64_t)piece->bytes.size;
        if (!wp_add(total, piece->bytes.size, &total)) {
            return damaged(b, variable->name, "has an impossible size", error);
        }
    }
    variable->ndim = 1;
    variable->shape[0] = (int64_t)total;
    return WP_OK;
}

static wp_status add_variable(bundle *b, wp_bytes key, wp_bytes message, wp_error *error) {
    entry whole;
    char unknown_type[48];
    const char *name = wp_arena_copy(&b->source->arena, key.at, key.left);
    wp_tf_variable *variable = wp_arena_allocate(&b->source->arena, 1, sizeof *variable);
    if (!name || !variable) {
        return WP_OUT_OF_MEMORY(error);
    }
    WP_TRY(parse_entry(b, name, message, &whole, error));
    wp_dtype plain = whole.type < WP_COUNT(plain_types) ? plain_types[whole.type] : 0;
    *variable = (wp_tf_variable){
        .name = name,
        .layout = whole.type == TYPE_STRING    ? WP_TF_STRINGS
                  : whole.type == TYPE_VARIANT ? WP_TF_VARIANTS
                                               : WP_TF_RAW,
        .big_endian = b->big_endian,
        .dtype = plain,
        .ndim = whole.ndim,
    };
    WP_TRY(copy_shape(b, &whole, &variable->shape, error));
    WP_TRY(add_pieces(b, variable, &whole, message, error));

    wp_tensor tensor = {.dtype = plain, .ndim = whole.ndim, .shape = whole.shape, .data = variable};
    if (!plain) {
        WP_TRY(view_as_bytes(b, variable, error));
        (void)snprintf(unknown_type, sizeof unknown_type, "tensorflow_type_%" PRIu64, whole.type);
        const char *known = whole.type < WP_COUNT(opaque_types) ? opaque_types[whole.type] : NULL;
        tensor.dtype = WP_OPAQUE;
        tensor.opaque_type = known ? known : unknown_type;
        tensor.opaque_bytes = (uint64_t)variable->shape[0];
    }
    uint64_t size_bytes = plain ? whole.elements * wp_dtype_bytes(plain) : tensor.opaque_bytes;
    variable->token = (wp_token){{b->path, wp_tf_read, variable, .size = size_bytes},
                                 plain ? wp_element_of(plain, b->big_endian).swap_bytes : 0};
    return wp_foreign_put(b->source, b->path, name, key.left, &tensor, "numpy", error);
}

static wp_status keep_slice(bundle *b, wp_bytes key, wp_bytes value, wp_error *error) {
    size_t index = b->slice_keys.count;
    if (index == WP_FOREIGN_MAX_TENSORS) {
        return WP_FAIL(error, WP_UNSUPPORTED, "%s is over the limit of %d slices.", b->path,
                       WP_FOREIGN_MAX_TENSORS);
    }
    WP_TRY(WP_RESERVE(b->slices, b->slice_capacity, index + 1, error));
    value.at = wp_arena_copy(&b->waiting, value.at, value.left);
    if (!value.at) {
        return WP_OUT_OF_MEMORY(error);
    }
    b->slices[index] = value;
    return wp_table_add_copy(&b->slice_keys, key.at, key.left, index, NULL, error);
}

static wp_status visit(void *context, wp_bytes key, wp_bytes value, wp_error *error) {
    bundle *b = context;
    if (!b->shards) {
        return key.left ? damaged(b, "its header", "is missing", error)
                        : parse_header(b, value, error);
    }
    return key.at[0] ? add_variable(b, key, value, error) : keep_slice(b, key, value, error);
}

static wp_status read_bundle(wp_foreign *source, const char *prefix, wp_error *error) {
    wp_path path;
    WP_TRY(wp_path_format(&path, error, "%s.index", prefix));
    bundle b = {source, prefix, .path = wp_arena_text(&source->arena, path.text)};
    WP_TRY(b.path ? WP_OK : WP_OUT_OF_MEMORY(error));
    wp_status status = wp_tf_table_walk(b.path, visit, &b, error);
    if (status == WP_OK && !b.shards) {
        status = damaged(&b, "its header", "is missing", error);
    }
    free(b.shards);
    free(b.slices);
    wp_buffer_free(&b.key);
    wp_table_free(&b.slice_keys);
    wp_arena_free(&b.waiting);
    return status;
}

static bool is_table(const wp_sample *file) {
    return file->tail == WP_TF_TABLE_MAGIC;
}

static bool is_state(const wp_sample *file) {
    const char *key = strstr(file->text, "model_checkpoint_path:");
    return file->text[0] != '{' && key && (key == file->text || key[-1] == '\n');
}

const wp_file_format wp_tf_format = {"tensorflow",          "TensorFlow checkpoints",
                                     WP_HAS_CHECKSUMS,      .endings = {".index"},
                                     .recognise = is_table, .read = read_bundle};
/* The text file "checkpoint", which names one. */
const wp_file_format wp_tf_state_format = {"tensorflow", .recognise = is_state};
