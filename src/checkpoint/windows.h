/* Host memory that WP_INDIRECT tensors pass through when they are not staged. If the caller can
 * start transfers without waiting, there are two windows: the device works on one while the threads
 * work on the other. Otherwise both are the same memory. */
#ifndef WP_CHECKPOINT_WINDOWS_H
#define WP_CHECKPOINT_WINDOWS_H

#include "waypost.h"

/* Starts as {0}. */
typedef struct wp_windows {
    const wp_io *io;
    char *current;
    char *other;
    char *memory;
    size_t size_bytes; /* of both */
    uint64_t moved_bytes;
    bool pinned;
    bool under_way;
} wp_windows;

/* Does nothing if they are open already. */
wp_status wp_windows_open(wp_windows *windows, const wp_io *io, size_t each_bytes, wp_error *error);

/* Finishes the last transfers, and starts these. With one window, it completes them. */
wp_status wp_windows_start(wp_windows *windows, const wp_transfer *items, size_t count,
                           wp_error *error);
wp_status wp_windows_finish(wp_windows *windows, wp_error *error);

static inline void wp_windows_swap(wp_windows *windows) {
    char *current = windows->current;
    windows->current = windows->other;
    windows->other = current;
}

/* Waits for the device first, which must not touch memory that has been freed. */
void wp_windows_free(wp_windows *windows);

static inline bool wp_io_can_start(const wp_io *io) {
    return io->start_transfer && io->finish_transfer;
}

#endif
