/* A manifest's pieces, joined into whole tensors as one rank sees them. */
#ifndef WP_FORMAT_STORED_H
#define WP_FORMAT_STORED_H

#include "base/table.h"
#include "format/manifest.h"

/* A random weight that adds up over disjoint boxes, as volume does, but that also depends on where
 * a box lies. So the weights of boxes sum to the whole's only if they tile it, and checking that
 * takes linear time where comparing all pairs would not. `start` is NULL for the origin. */
uint64_t wp_tiling_weight(int ndim, const int64_t *start, const int64_t *shape);
uint64_t wp_tiling_add(uint64_t sum, uint64_t weight);

typedef struct wp_shard {
    const wp_piece *piece;
    size_t file;
    const struct wp_shard *next;
} wp_shard;

typedef struct wp_stored {
    const wp_shard *shards; /* they cover the tensor exactly once, unless `is_partial` */
    bool is_partial;        /* it has only the rank's own shards, as the manifest is partial */
    const wp_piece *first;
    size_t copy; /* which one is taken, where several ranks wrote the same box */
    uint64_t coverage;
} wp_stored;

typedef struct wp_stored_index {
    wp_table by_name;
    wp_stored *items;
    wp_arena arena;
} wp_stored_index;

/* Shards that disagree, overlap or leave a gap give WP_CORRUPT. Free `out` whatever the result. */
wp_status wp_stored_index_build(const wp_manifest *manifest, int rank, const char *label,
                                wp_stored_index *out, wp_error *error);
void wp_stored_index_free(wp_stored_index *index);

/* The manifest's tree. Each tensor is whole and WP_INDIRECT, with its wp_stored as the token. */
wp_status wp_stored_tree(const wp_manifest *manifest, const wp_stored_index *index,
                         const char *label, wp_node **out, wp_error *error);

#endif
