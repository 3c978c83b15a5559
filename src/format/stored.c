#include "format/stored.h"

#include "base/error.h"
#include "format/tensor.h"
#include "format/tree_json.h"

#define PRIME ((UINT64_C(1) << 61U) - 1)

static uint64_t edge(int dimension, int64_t at) {
    int64_t key[] = {dimension, at};
    return wp_hash_word(wp_hash_bytes(key, sizeof key)) % PRIME;
}

uint64_t wp_tiling_weight(int ndim, const int64_t *start, const int64_t *shape) {
    __extension__ unsigned __int128 product = 1;
    for (int d = 0; d < ndim; d++) {
        int64_t from = start ? start[d] : 0;
        product = product * (edge(d, from + shape[d]) + PRIME - edge(d, from)) % PRIME;
    }
    return (uint64_t)product;
}

uint64_t wp_tiling_add(uint64_t sum, uint64_t weight) {
    return (sum + weight) % PRIME;
}

static bool same_whole(const wp_tensor *a, const wp_tensor *b) {
    return a->placement == WP_SHARDED && b->placement == WP_SHARDED && a->dtype == b->dtype &&
           a->ndim == b->ndim && wp_shape_equal(a->ndim, a->full_shape, b->full_shape);
}

/* Several ranks may have written the same box: a layer that is sharded over one dimension of a mesh
 * is repeated along the others. Nothing says that such copies are equal. So a rank that wrote the
 * n-th copy of its box gets the n-th copy of every box of that tensor. */
typedef struct candidate {
    wp_shard shard;
    struct {
        size_t item;
        uint64_t weight;
    } box;
    size_t copy;
    bool has_later_copy;
} candidate;

typedef struct gathering {
    wp_stored_index *index;
    candidate *candidates;
    size_t count;
    wp_table first_of_box;
    size_t *last_of_box; /* by the index of the first */
    const char *label;
    size_t own_names; /* in a partial manifest, so many come from the rank's own part alone */
} gathering;

static wp_status number_copy(gathering *job, size_t at, wp_error *error) {
    candidate *found = &job->candidates[at];
    const wp_tensor *tensor = &found->shard.piece->tensor;
    size_t first = WP_ABSENT;
    found->box.weight = wp_tiling_weight(tensor->ndim, tensor->start, tensor->shape);
    WP_TRY(wp_table_add(&job->first_of_box, &found->box, sizeof found->box, at, &first, error));
    if (first != WP_ABSENT) {
        candidate *before = &job->candidates[job->last_of_box[first]];
        before->has_later_copy = true;
        found->copy = before->copy + 1;
    }
    job->last_of_box[wp_min(at, first)] = at;
    return WP_OK;
}

static wp_status add_piece(gathering *job, const wp_piece *piece, size_t file, bool mine,
                           wp_error *error) {
    wp_table *names = &job->index->by_name;
    size_t next = names->count;
    size_t existing = WP_ABSENT;
    WP_TRY(wp_table_add(names, piece->name, strlen(piece->name), next, &existing, error));
    candidate *found = &job->candidates[job->count++];
    *found = (candidate){{piece, file, NULL}, .box.item = wp_min(next, existing)};
    wp_stored *stored = &job->index->items[found->box.item];
    if (existing == WP_ABSENT) {
        stored->first = piece;
    } else if (!same_whole(&stored->first->tensor, &piece->tensor)) {
        return WP_FAIL(error, WP_CORRUPT, "%s: the ranks disagree on the shape or dtype of %s.",
                       job->label, piece->name);
    }
    if (piece->tensor.placement == WP_SHARDED) {
        WP_TRY(number_copy(job, job->count - 1, error));
        stored->copy = mine && piece->size_bytes ? found->copy : stored->copy;
    }
    return WP_OK;
}

static wp_status join_shards(const gathering *job, wp_error *error) {
    for (size_t i = 0; i < job->count; i++) {
        candidate *found = &job->candidates[i];
        wp_stored *stored = &job->index->items[found->box.item];
        if (found->copy == stored->copy || (found->copy < stored->copy && !found->has_later_copy)) {
            found->shard.next = stored->shards;
            stored->shards = &found->shard;
            stored->coverage = wp_tiling_add(stored->coverage, found->box.weight);
        }
    }
    for (size_t i = 0; i < job->index->by_name.count; i++) {
        wp_stored *stored = &job->index->items[i];
        const wp_tensor *tensor = &stored->first->tensor;
        stored->is_partial =
            tensor->placement == WP_SHARDED &&
            stored->coverage != wp_tiling_weight(tensor->ndim, NULL, tensor->full_shape);
        if (stored->is_partial && i >= job->own_names) {
            return WP_FAIL(error, WP_CORRUPT, "%s: the shards of %s overlap or leave a gap.",
                           job->label, stored->first->name);
        }
    }
    return WP_OK;
}

static wp_status add_pieces(gathering *job, const wp_manifest *manifest, int rank, bool own,
                            bool others, wp_error *error) {
    for (size_t f = 0; f < manifest->file_count; f++) {
        const wp_data_file *file = &manifest->files[f];
        bool mine = file->rank == rank % manifest->summary.about.world_size;
        for (size_t i = 0; (mine ? own : others) && i < file->piece_count; i++) {
            const wp_piece *piece = &file->pieces[i];
            bool settled = job->own_names && wp_table_get(&job->index->by_name, piece->name,
                                                          strlen(piece->name)) < job->own_names;
            if (mine || (piece->tensor.placement != WP_OWN && !settled)) {
                WP_TRY(add_piece(job, piece, f, mine, error));
            }
        }
    }
    return WP_OK;
}

wp_status wp_stored_index_build(const wp_manifest *manifest, int rank, const char *label,
                                wp_stored_index *out, wp_error *error) {
    wp_status status = WP_OK;
    gathering job = {out, .label = label};
    size_t pieces = 0;
    *out = (wp_stored_index){0};
    for (size_t f = 0; f < manifest->file_count; f++) {
        pieces += manifest->files[f].piece_count;
    }
    WP_TRY(WP_ALLOCATE(&out->arena, out->items, pieces, error));
    WP_TRY(WP_ALLOCATE(&out->arena, job.candidates, pieces, error));
    WP_TRY(WP_ALLOCATE(&out->arena, job.last_of_box, pieces, error));
    WP_CHECK(add_pieces(&job, manifest, rank, true, !manifest->is_partial, error));
    /* Without all the parts, nothing says which copy of a shard another rank's is. */
    if (manifest->is_partial) {
        job.own_names = out->by_name.count;
        WP_CHECK(add_pieces(&job, manifest, rank, false, true, error));
    }
    status = join_shards(&job, error);
done:
    wp_table_free(&job.first_of_box);
    return status;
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
