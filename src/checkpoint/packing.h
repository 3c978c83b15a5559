/* Which tensors go into which data file. No I/O. */
#ifndef WP_CHECKPOINT_PACKING_H
#define WP_CHECKPOINT_PACKING_H

#include "checkpoint/previous_files.h"
#include "os/parallel.h"

#include <stdatomic.h>

/* How one data file gets to the disk. */
typedef struct wp_packed_file {
    wp_data_file *data;
    wp_buffer header;
    wp_past_file *previous; /* a file of the last checkpoint that this one may equal */
    bool steady;            /* it probably does */
    bool indirect;          /* some tensor is WP_INDIRECT */
    bool deferred;          /* every tensor is WP_DEFERRED */
    char *staged;           /* room for its tensors in the staging area, or NULL */
    wp_gate *filling;       /* its level is the address up to which that area is filled */
    wp_device_fingerprint fingerprint;
    bool compared;
    atomic_bool differs; /* from the last checkpoint, once compared */
    bool done;           /* written and synced, or linked */
} wp_packed_file;

/* Starts as {0}. */
typedef struct wp_packing {
    wp_arena arena;
    wp_leaves leaves;
    /* For each leaf: WP_REPLICATED, WP_SHARDED or WP_OWN if this rank writes it, else WP_AUTO. */
    wp_placement *shares;
    bool *cuts;        /* for each leaf: whether it is written as slices */
    bool joins_slices; /* a tensor that was cut before is written whole */
    wp_data_file *files;
    wp_packed_file *packed_files;
    size_t file_count;
    size_t piece_count;
    bool any_deferred;
    bool any_sharded;
} wp_packing;

/* Names the tree's tensors, and gives all of them to this process. The tree must outlive the
 * packing. One with no tensors is refused. */
wp_status wp_packing_begin(wp_packing *packing, wp_node *tree, const wp_io *io, wp_error *error);

/* Marks the large tensors that change only in part. One that was cut before needs no mark. */
wp_status wp_packing_find_cuts(wp_packing *packing, const wp_previous_files *previous_files,
                               const wp_io *io, wp_error *error);

/* Lays this rank's share out in files, so that tensors that stay the same sit together. */
wp_status wp_packing_fill(wp_packing *packing, const wp_previous_files *previous_files,
                          const wp_samples *samples, int rank, int world_size, wp_error *error);
void wp_packing_free(wp_packing *packing);

/* Builds the header that lists the file's pieces, in an empty buffer. */
wp_status wp_data_file_header(const wp_data_file *file, wp_buffer *header, wp_error *error);

static inline uint64_t wp_packed_bytes(const wp_packed_file *packed) {
    return packed->data->size_bytes - packed->data->header_bytes;
}

/* Whether a tensor is copied by the writer's thread. One in a device's memory never is. */
static inline bool wp_is_deferred(const wp_tensor *tensor) {
    return (tensor->flags & (WP_DEFERRED | WP_INDIRECT)) == WP_DEFERRED;
}

#endif
