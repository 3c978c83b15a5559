/* Waypost's own sources: a checkpoint, and a tree in memory. */
#include "base/error.h"
#include "format/tree.h"
#include "source/source.h"

#include <stdlib.h>

typedef struct checkpoint_source {
    wp_source base;
    wp_opened_checkpoint *checkpoint;
} checkpoint_source;

static wp_opened_checkpoint *checkpoint_of(const wp_source *source) {
    return ((const checkpoint_source *)source)->checkpoint;
}

/* A reader may be handed to forked workers. */
static wp_status follow_fork(const wp_source *source, wp_error *error) {
    wp_opened_checkpoint *checkpoint = checkpoint_of(source);
    return wp_remote_follow_fork(checkpoint->remote, &checkpoint->folder, error);
}

static wp_status read_checkpoint(wp_source *source, const wp_read_request *requests, size_t count,
                                 wp_progress *progress, wp_error *error) {
    WP_TRY(follow_fork(source, error));
    return wp_checkpoint_read(checkpoint_of(source), requests, count, progress, error);
}

static wp_status expect_reads(wp_source *source, const wp_read_request *requests, size_t count,
                              wp_error *error) {
    return wp_checkpoint_expect(checkpoint_of(source), requests, count, error);
}

static wp_status verify_checkpoint(wp_source *source, const wp_entry *entries, size_t count,
                                   const wp_io *io, wp_error *error) {
    (void)entries, (void)count;
    WP_TRY(follow_fork(source, error));
    return wp_checkpoint_verify(checkpoint_of(source), io, error);
}

static wp_storage_facts describe_stored(const wp_source *source, const wp_tensor *tensor) {
    const wp_stored *stored = tensor->data;
    const wp_shard *shard = stored->shards;
    const wp_piece *piece = shard->piece;
    uint64_t chunk_bytes = checkpoint_of(source)->manifest.summary.chunk_bytes;
    wp_placement placement = piece->is_cut ? WP_REPLICATED : piece->tensor.placement;
    bool in_pieces = shard->next || stored->is_partial;
    return (wp_storage_facts){placement, in_pieces, piece->hashes,
                              in_pieces ? 0 : wp_chunk_count(piece->size_bytes, chunk_bytes)};
}

static void close_checkpoint(wp_source *source) {
    wp_checkpoint_close(checkpoint_of(source));
    free(source);
}

wp_status wp_checkpoint_source(wp_opened_checkpoint *checkpoint, wp_source **out, wp_error *error) {
    checkpoint_source *source = malloc(sizeof *source);
    if (!source) {
        wp_checkpoint_close(checkpoint);
        return WP_OUT_OF_MEMORY(error);
    }
    *source = (checkpoint_source){{read_checkpoint, verify_checkpoint, describe_stored, "waypost",
                                   WP_HOLDS_VALUES | WP_HAS_CHECKSUMS,
                                   .about = &checkpoint->manifest.summary.about,
                                   .tree = checkpoint->tree, .close = close_checkpoint},
                                  checkpoint};
    source->base.expect = checkpoint->folder.store->is_local ? NULL : expect_reads;
    *out = &source->base;
    return WP_OK;
}

typedef struct memory_source {
    wp_source base;
    char label[];
} memory_source;

static wp_status gather(wp_source *source, const wp_tensor *tensor, uint64_t offset, void *target,
                        size_t size, wp_error *error) {
    (void)source, (void)error;
    wp_tensor_gather(tensor, offset, size, target);
    return WP_OK;
}

static wp_status read_memory(wp_source *source, const wp_read_request *requests, size_t count,
                             wp_progress *progress, wp_error *error) {
    for (size_t i = 0; i < count; i++) {
        const wp_entry *entry = requests[i].entry;
        const wp_tensor *tensor = entry->node->tensor;
        if (requests[i].size_bytes &&
            (tensor->flags & WP_INDIRECT || wp_tensor_bytes(tensor) != entry->size_bytes)) {
            return WP_FAIL(error, WP_INVALID, "%s: %s is not whole in host memory.",
                           ((memory_source *)source)->label, entry->name);
        }
    }
    return wp_ranges_read(source, requests, count, progress, error);
}

static void close_memory(wp_source *source) {
    wp_node_free(source->tree);
    free(source);
}

wp_status wp_memory_source(wp_node *tree, const char *label, wp_source **out, wp_error *error) {
    memory_source *source = tree ? malloc(sizeof *source + strlen(label) + 1) : NULL;
    if (!source) {
        wp_node_free(tree);
        return WP_OUT_OF_MEMORY(error);
    }
    source->base = (wp_source){read_memory,  .format = "memory",   .abilities = WP_HOLDS_VALUES,
                               .tree = tree, .read_range = gather, .close = close_memory};
    memcpy(source->label, label, strlen(label) + 1);
    *out = &source->base;
    return WP_OK;
}
