/* Copies ranges of packed files out of the live tensors: on threads from host memory, and through
 * the caller's transfer function from anywhere else. */
#ifndef WP_CHECKPOINT_COPIER_H
#define WP_CHECKPOINT_COPIER_H

#include "checkpoint/packing.h"
#include "checkpoint/windows.h"
#include "os/parallel.h"

/* Which tensors to copy. */
typedef enum wp_pick {
    WP_PICK_IMMEDIATE = 1,
    WP_PICK_DEFERRED = 2,           /* as wp_is_deferred has it */
    WP_PICK_DEFERRED_ON_DEVICE = 4, /* those that are also WP_INDIRECT */
    WP_PICK_UNDEFERRED = WP_PICK_IMMEDIATE | WP_PICK_DEFERRED_ON_DEVICE,
    WP_PICK_ALL = WP_PICK_UNDEFERRED | WP_PICK_DEFERRED
} wp_pick;

wp_pick wp_pick_of(const wp_tensor *tensor);

/* Starts as {0}. */
typedef struct wp_copier {
    struct wp_copy *copies;
    size_t copy_count;
    size_t copy_capacity;
    uint64_t copy_bytes;
    wp_transfer *transfers;
    size_t transfer_count;
    size_t transfer_capacity;
    wp_arena arena;
    /* With either of these the transfers are only started, and are the caller's to finish. */
    wp_windows *windows;
    bool only_start;
} wp_copier;

/* Queues the file's bytes from `begin` to `end`, which lie past its header, to go to `target`. */
wp_status wp_copier_add(wp_copier *copier, const wp_data_file *file, uint64_t begin, uint64_t end,
                        wp_pick pick, char *target, wp_error *error);

/* Makes the queued copies if `status` is good, and frees the copier either way. */
wp_status wp_copier_run(wp_copier *copier, wp_status status, wp_progress *progress,
                        wp_error *error);

/* The same on this thread, for a file with no WP_INDIRECT tensor. */
void wp_file_gather(const wp_data_file *file, uint64_t begin, uint64_t end, char *target);

/* The index of the piece that holds the byte at `offset`. */
size_t wp_file_piece_at(const wp_data_file *file, uint64_t offset);

#endif
