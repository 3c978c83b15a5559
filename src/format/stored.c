#include "format/stored.h"

#include "base/error.h"
#include "format/tensor.h"
#include "format/tree_json.h"

#define PRIME ((UINT64_C(1) << 61U) - 1)

static uint64_t edge(int dimension, int64_t at) {
    int64_t key[] = {dimension, at};
    wp_hash hash = wp_hash_bytes(key, sizeof key);
    uint64_t value = 0;
    memcpy(&value, hash.bytes, sizeof value);
    return value % PRIME;
}

/* A random weight that adds up over disjoint boxes, as volume does, but that also depends on where
 * a box lies. So the shards' weights sum to the whole's only if they tile it, and checking that
 * takes linear time where comparing all pairs would not. */
static uint64_t weight(int ndim, const int64_t *start, const int64_t *shape) {
    __extension__ unsigned __int128 product = 1;
    for (int d = 0; d < ndim; d++) {
        int64_t from = start ? start[d] : 0;
        product = product * (edge(d, from + shape[d]) + PRIME - edge(d, from)) % PRIME;
    }
    return (uint64_t)product;
}

static bool same_whole(const wp_tensor *a, const wp_tensor *b) {
    return a->placement == WP_SHARDED && b->placement == WP_SHARDED && a->dtype == b->dtype &&
           a->ndim == b->ndim && wp_shape_equal(a->ndim, a->full_shape, b->full_shape);
}

static wp_status add_piece(wp_stored_index *index, const wp_piece *piece, size_t file,
                           const char *label, wp_error *error) {
    const wp_tensor *tensor = &piece->tensor;
    size_t at = index->by_name.count;
    size_t existing = WP_ABSENT;
    wp_shard *shard = wp_arena_allocate(&index->arena, 1, sizeof *shard);
    if (!shard) {
        return WP_OUT_OF_MEMORY(error);
    }
    WP_TRY(wp_table_add(&index->by_name, piece->name, strlen(piece->name), at, &existing, error));
    wp_stored *stored = &index->items[wp_min(at, existing)];
    if (stored->shards && !same_whole(&stored->shards->piece->tensor, tensor)) {
        return WP_FAIL(error, WP_CORRUPT, "%s: the ranks disagree on the shape or dtype of %s.",
                       label, piece->name);
    }
    *shard = (wp_shard){piece, file, stored->shards};
    stored->shards = shard;
    if (tensor->placement == WP_SHARDED) {
        stored->coverage += weight(tensor->ndim, tensor->start, tensor->shape);
        stored->coverage %= PRIME;
    }
    return WP_OK;
}

wp_status wp_stored_index_build(const wp_manifest *manifest, int rank, const char *label,
                                wp_stored_index *out, wp_error *error) {
    size_t pieces = 0;
    *out = (wp_stored_index){0};
    for (size_t f = 0; f < manifest->file_count; f++) {
        pieces += manifest->files[f].piece_count;
    }
    out->items = wp_arena_allocate(&out->arena, pieces, sizeof *out->items);
    if (!out->items) {
        return WP_OUT_OF_MEMORY(error);
    }
    for (size_t f = 0; f < manifest->file_count; f++) {
        const wp_data_file *file = &manifest->files[f];
        bool mine = file->rank == rank % manifest->summary.about.world_size;
        for (size_t i = 0; i < file->piece_count; i++) {
            if (mine || file->pieces[i].tensor.placement != WP_OWN) {
                WP_TRY(add_piece(out, &file->pieces[i], f, label, error));
            }
        }
    }
    for (size_t i = 0; i < out->by_name.count; i++) {
        const wp_piece *piece = out->items[i].shards->piece;
        if (piece->tensor.placement == WP_SHARDED &&
            out->items[i].coverage != weight(piece->tensor.ndim, NULL, piece->tensor.full_shape)) {
            return WP_FAIL(error, WP_CORRUPT, "%s: the shards of %s overlap or leave a gap.", label,
                           piece->name);
        }
    }
    return WP_OK;
}

void wp_stored_index_free(wp_stored_index *index) {
    wp_table_free(&index->by_name);
    wp_arena_free(&index->arena);
}

typedef struct lookup {
    const wp_stored_index *index;
    const char *label;
} lookup;

static wp_status make_node(void *context, const char *name, wp_node **out, wp_error *error) {
    const lookup *in = context;
    size_t at = wp_table_get(&in->index->by_name, name, strlen(name));
    if (at == WP_ABSENT) {
        return WP_FAIL(error, WP_CORRUPT, "%s: no rank wrote %s.", in->label, name);
    }
    const wp_piece *piece = in->index->items[at].shards->piece;
    int64_t strides[WP_MAX_DIMS];
    wp_tensor whole = piece->tensor;
    whole.shape = wp_tensor_whole_shape(&piece->tensor);
    whole.placement = WP_AUTO;
    whole.data = &in->index->items[at];
    if (piece->order) {
        wp_strides_dense(whole.ndim, whole.shape, piece->order, wp_dtype_bytes(whole.dtype),
                         strides);
        whole.strides_bytes = strides;
    }
    return wp_node_new_tensor(&whole, out, error);
}

wp_status wp_stored_tree(const wp_manifest *manifest, const wp_stored_index *index,
                         const char *label, wp_node **out, wp_error *error) {
    lookup in = {index, label};
    wp_tree_reading reading = {label, &in, make_node};
    return wp_tree_read(manifest->tree, &reading, out, error);
}
