#include "source/mxnet_array.h"

#include "base/checked.h"
#include "base/error.h"

#include <inttypes.h>

#define MAGIC_V1 0xF993FAC8U
#define MAGIC_V2 0xF993FAC9U /* adds the storage type */
#define MAGIC_V3 0xF993FACAU /* NumPy's shapes, in which rank 0 is a scalar */
#define NO_RANK UINT32_MAX
#define DEVICE_BYTES 8

/* A storage type is also the number of index arrays. */
enum { DENSE, ROW_SPARSE, CSR };

typedef struct parser {
    wp_strided_source *source;
    wp_scanner *scanner;
    wp_error *error;
} parser;

static wp_status read_word(const parser *self, uint64_t *word) {
    return wp_scanner_number(self->scanner, 4, word, self->error);
}

static wp_status malformed(const parser *self) {
    return WP_FAIL(self->error, WP_CORRUPT,
                   "%s is damaged: the header of an MXNet array is malformed.", self->source->path);
}

static wp_status read_dims(const parser *self, uint64_t rank, size_t dim_bytes, wp_view *view) {
    if (rank > WP_MAX_DIMS) {
        return malformed(self);
    }
    view->ndim = (int)rank;
    for (int i = 0; i < view->ndim; i++) {
        uint64_t dim = 0;
        WP_TRY(wp_scanner_number(self->scanner, dim_bytes, &dim, self->error));
        view->shape[i] = (int64_t)dim;
    }
    return WP_OK;
}

static wp_status read_shape(const parser *self, wp_view *view) {
    uint64_t rank = 0;
    WP_TRY(read_word(self, &rank));
    return read_dims(self, rank, 8, view);
}

static wp_status read_dtype(const parser *self, wp_view *view) {
    static const wp_dtype dtypes[] = {WP_FLOAT32, WP_FLOAT64, WP_FLOAT16, WP_UINT8, WP_INT32,
                                      WP_INT8,    WP_INT64,   WP_BOOL,    WP_INT16, WP_UINT16,
                                      WP_UINT32,  WP_UINT64,  WP_BFLOAT16};
    uint64_t code = 0;
    WP_TRY(read_word(self, &code));
    if (code >= WP_COUNT(dtypes)) {
        return WP_FAIL(self->error, WP_CORRUPT,
                       "%s is damaged: an MXNet array has the unknown dtype %" PRIu64 ".",
                       self->source->path, code);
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
    WP_TRY(wp_scanner_take(self->scanner, size_bytes, &view->region, self->error));
    return wp_strided_source_add(self->source, view, out, self->error);
}

static wp_status put_data(const parser *self, wp_view *view, wp_node *record, const char *key) {
    wp_node *node = NULL;
    wp_status status = take_data(self, view, &node);
    if (status != WP_OK) {
        wp_node_free(node);
        return status;
    }
    return wp_node_put(record, key, node, self->error);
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

wp_status wp_mxnet_array_read(wp_strided_source *source, wp_scanner *scanner, wp_node **out,
                              wp_error *error) {
    const parser self = {source, scanner, error};
    wp_view whole = {0};
    wp_view values = {0};
    uint64_t magic = 0;
    uint64_t type = DENSE;
    WP_TRY(read_word(&self, &magic));
    if (magic == MAGIC_V2 || magic == MAGIC_V3) {
        WP_TRY(read_word(&self, &type));
    }
    /* An array with no value may have the storage type -1. */
    bool sparse = type == ROW_SPARSE || type == CSR;
    if (sparse) {
        WP_TRY(read_shape(&self, &values));
    }
    uint64_t rank = magic;
    bool has_magic = magic >= MAGIC_V1 && magic <= MAGIC_V3;
    if (has_magic) {
        WP_TRY(read_word(&self, &rank));
    }
    if ((has_magic && rank == NO_RANK) || (rank == 0 && magic != MAGIC_V3)) {
        *out = wp_node_new(WP_NONE);
        return *out ? WP_OK : WP_OUT_OF_MEMORY(error);
    }
    if (type > CSR) {
        return malformed(&self);
    }
    uint64_t device = 0;
    WP_TRY(read_dims(&self, rank, has_magic ? 8 : 4, &whole));
    WP_TRY(wp_scanner_number(scanner, DEVICE_BYTES, &device, error));
    WP_TRY(read_dtype(&self, sparse ? &values : &whole));
    return sparse ? read_sparse(&self, type, &values, &whole, out) : take_data(&self, &whole, out);
}
