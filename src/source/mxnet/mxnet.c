/* MXNet's .params files: u64 0x112, u64 0, the array count, the arrays, the name count, the names.
 * An array is stored there as in a pickled NDArray:
 *
 *     magic, [storage type], [shape of the stored values], shape, device, dtype,
 *     [dtype and shape of each index array], values, [index arrays]
 *
 * The oldest records have no magic, and start with the rank. */
#include "base/checked.h"
#include "base/error.h"
#include "format/tree.h"
#include "source/pickle/tree.h"

#include <inttypes.h>
#include <stdlib.h>

#define MAGIC_V1 0xF993FAC8U
#define MAGIC_V2 0xF993FAC9U /* adds the storage type */
#define MAGIC_V3 0xF993FACAU /* NumPy's shapes, in which rank 0 is a scalar */
#define NO_RANK UINT32_MAX
#define DEVICE_BYTES 8

/* A storage type is also the number of index arrays. */
enum { DENSE, ROW_SPARSE, CSR };

typedef struct parser {
    wp_foreign *source;
    wp_byte_cursor *cursor;
    wp_error *error;
} parser;

static wp_status malformed(const parser *self) {
    WP_TRY(self->cursor->status);
    return WP_FAIL(self->error, WP_CORRUPT,
                   "%s is damaged: the header of an MXNet array is malformed.",
                   self->source->file.path);
}

static wp_status read_dims(const parser *self, uint64_t rank, size_t dim_bytes, wp_view *view) {
    if (rank > WP_MAX_DIMS) {
        return malformed(self);
    }
    view->ndim = (int)rank;
    for (int i = 0; i < view->ndim; i++) {
        view->shape[i] = (int64_t)wp_cursor_number(self->cursor, dim_bytes);
    }
    return self->cursor->status;
}

static wp_status read_shape(const parser *self, wp_view *view) {
    return read_dims(self, wp_cursor_number(self->cursor, 4), 8, view);
}

static wp_status read_dtype(const parser *self, wp_view *view) {
    static const wp_dtype dtypes[] = {WP_FLOAT32, WP_FLOAT64, WP_FLOAT16, WP_UINT8, WP_INT32,
                                      WP_INT8,    WP_INT64,   WP_BOOL,    WP_INT16, WP_UINT16,
                                      WP_UINT32,  WP_UINT64,  WP_BFLOAT16};
    uint64_t code = wp_cursor_number(self->cursor, 4);
    WP_TRY(self->cursor->status);
    if (code >= WP_COUNT(dtypes)) {
        return WP_FAIL(self->error, WP_CORRUPT,
                       "%s is damaged: an MXNet array has the unknown dtype %" PRIu64 ".",
                       self->source->file.path, code);
    }
    view->element = wp_element_of(dtypes[code], false);
    return WP_OK;
}

static wp_status take_data(const parser *self, wp_view *view, wp_node **out) {
    uint64_t size_bytes = 0;
    if (!wp_view_size(view, &size_bytes)) {
        return malformed(self);
    }
    view->tag = "numpy";
    wp_view_pack(view, false);
    WP_TRY(wp_cursor_take(self->cursor, size_bytes, &view->region));
    return wp_view_add(self->source, view, out, self->error);
}

static wp_status put_data(const parser *self, wp_view *view, wp_node *record, const char *key) {
    wp_node *node = NULL;
    wp_status status = take_data(self, view, &node);
    return wp_node_add(record, wp_node_new_text(key), node, status, self->error);
}

static wp_status read_sparse(const parser *self, size_t type, wp_view *values, const wp_view *whole,
                             wp_node **out) {
    wp_view indices[CSR] = {0};
    for (size_t i = 0; i < type; i++) {
        WP_TRY(read_dtype(self, &indices[i]));
        WP_TRY(read_shape(self, &indices[i]));
    }
    WP_TRY(wp_record_new(type == CSR ? "mxnet.ndarray.sparse.CSRNDArray"
                                     : "mxnet.ndarray.sparse.RowSparseNDArray",
                         out, self->error));
    WP_TRY(put_data(self, values, *out, "data"));
    for (size_t i = 0; i < type; i++) {
        WP_TRY(put_data(self, &indices[i], *out, i + 1 < type ? "indptr" : "indices"));
    }
    wp_node *shape = wp_node_new(WP_TUPLE);
    WP_TRY(wp_node_put(*out, "shape", shape, self->error));
    for (int i = 0; i < whole->ndim; i++) {
        WP_TRY(wp_node_append(shape, wp_node_new_integer(whole->shape[i]), self->error));
    }
    return WP_OK;
}

/* Gives a tensor, a record of a sparse array's tensors, or WP_NONE for an array with no value. */
static wp_status read_array(wp_foreign *source, wp_byte_cursor *cursor, wp_node **out,
                            wp_error *error) {
    const parser self = {source, cursor, error};
    wp_view whole = {0};
    wp_view values = {0};
    uint64_t magic = wp_cursor_number(cursor, 4);
    uint64_t type = magic == MAGIC_V2 || magic == MAGIC_V3 ? wp_cursor_number(cursor, 4) : DENSE;
    /* An array with no value may have the storage type -1. */
    bool sparse = type == ROW_SPARSE || type == CSR;
    if (sparse) {
        WP_TRY(read_shape(&self, &values));
    }
    bool has_magic = magic >= MAGIC_V1 && magic <= MAGIC_V3;
    uint64_t rank = has_magic ? wp_cursor_number(cursor, 4) : magic;
    WP_TRY(cursor->status);
    if ((has_magic && rank == NO_RANK) || (rank == 0 && magic != MAGIC_V3)) {
        *out = wp_node_new(WP_NONE);
        return *out ? WP_OK : WP_OUT_OF_MEMORY(error);
    }
    if (type > CSR) {
        return malformed(&self);
    }
    WP_TRY(read_dims(&self, rank, has_magic ? 8 : 4, &whole));
    wp_cursor_number(cursor, DEVICE_BYTES);
    WP_TRY(read_dtype(&self, sparse ? &values : &whole));
    return sparse ? read_sparse(&self, type, &values, &whole, out) : take_data(&self, &whole, out);
}

/* Every class of array has the state {"handle": the array's record}. */
static wp_status unpickle(wp_walk *walk, wp_value *value, wp_node **out) {
    if (!wp_value_is_mxnet(value) || wp_value_pairs(value->object->state)->count != 2) {
        return WP_OK;
    }
    const wp_value *handle = wp_value_get(value->object->state, "handle");
    wp_byte_cursor cursor = {.error = walk->error};
    if (!wp_value_is(handle, WP_VALUE_BYTES) ||
        !wp_value_region(walk->pickle, handle, &cursor.region)) {
        return WP_OK;
    }
    /* Reading the header costs as much as many plain values, and a sparse array is many nodes. */
    WP_TRY(wp_walk_spend(walk, 8, 0));
    return read_array(walk->source, &cursor, out, walk->error);
}

/* ---- The file. Its names come last, so every array's header is walked to reach them. ----------
 */

enum { LIST_MAGIC = 0x112, MAX_ARRAYS = 1000000, MAX_NAME_BYTES = 65536 };

typedef struct params {
    wp_foreign *source;
    wp_byte_cursor cursor;
    wp_node **arrays; /* each is NULL once the tree has it */
    size_t count;
    size_t capacity;
    wp_table names;
} params;

static wp_status damaged(const params *file, const char *cause, wp_error *error) {
    return WP_FAIL(error, WP_CORRUPT, "%s is damaged: %s.", file->source->file.path, cause);
}

static wp_status read_arrays(params *file, wp_error *error) {
    uint64_t header[3];
    WP_TRY(wp_cursor_read(&file->cursor, header, sizeof header));
    if (header[0] != LIST_MAGIC) {
        return damaged(file, "it does not start with MXNet's magic number", error);
    }
    if (header[2] > MAX_ARRAYS) {
        return WP_FAIL(error, WP_UNSUPPORTED, "%s has more than the limit of %d arrays.",
                       file->source->file.path, MAX_ARRAYS);
    }
    while (file->count < header[2]) {
        WP_TRY(WP_RESERVE(file->arrays, file->capacity, file->count + 1, error));
        wp_node **array = &file->arrays[file->count++];
        *array = NULL;
        WP_TRY(read_array(file->source, &file->cursor, array, error));
    }
    return WP_OK;
}

static wp_status read_name(params *file, wp_node **out, wp_error *error) {
    uint64_t size = wp_cursor_number(&file->cursor, sizeof size);
    WP_TRY(file->cursor.status);
    if (size > MAX_NAME_BYTES) {
        return WP_FAIL(error, WP_UNSUPPORTED, "%s has a name past the limit of 64 KiB.",
                       file->source->file.path);
    }
    char *name = wp_arena_allocate(&file->source->arena, size + 1, 1);
    size_t earlier = WP_ABSENT;
    WP_TRY(name ? wp_cursor_read(&file->cursor, name, size) : WP_OUT_OF_MEMORY(error));
    WP_TRY(wp_table_add(&file->names, name, size, 0, &earlier, error));
    if (earlier != WP_ABSENT) {
        return WP_FAIL(error, WP_CORRUPT, "%s is damaged: it has the name %.200s twice.",
                       file->source->file.path, name);
    }
    *out = wp_node_new_data(WP_TEXT, name, size);
    return WP_OK;
}

static wp_status build_tree(params *file, wp_error *error) {
    uint64_t name_count = wp_cursor_number(&file->cursor, sizeof name_count);
    WP_TRY(file->cursor.status);
    if (name_count && name_count != file->count) {
        return damaged(file, "it does not have one name for each array", error);
    }
    wp_node *tree = *wp_foreign_new_tree(file->source) =
        wp_node_new(name_count ? WP_DICT : WP_LIST);
    for (size_t i = 0; i < file->count; i++) {
        wp_node *key = NULL;
        if (name_count) {
            WP_TRY(read_name(file, &key, error));
        }
        wp_node *array = file->arrays[i];
        file->arrays[i] = NULL;
        WP_TRY(wp_node_add(tree, key, array, WP_OK, error));
    }
    return tree ? WP_OK : WP_OUT_OF_MEMORY(error);
}

static wp_status read_file(wp_foreign *source, const char *path, wp_error *error) {
    WP_TRY(wp_foreign_open_file(source, path, error));
    params file = {.source = source, .cursor = {source->file, .error = error}};
    wp_status status = read_arrays(&file, error);
    if (status == WP_OK) {
        status = build_tree(&file, error);
    }
    for (size_t i = 0; i < file.count; i++) {
        wp_node_free(file.arrays[i]);
    }
    free((void *)file.arrays);
    wp_table_free(&file.names);
    return status;
}

const wp_file_format wp_mxnet_format = {
    "mxnet",
    "MXNet",
    .endings = {".params"},
    .magics = {{WP_MAGIC("\x12\1\0\0\0\0\0\0\0\0\0\0\0\0\0\0")}},
    .read = read_file,
    .unpickle = unpickle};
