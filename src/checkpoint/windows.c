#include "checkpoint/windows.h"

#include "base/checked.h"
#include "base/error.h"
#include "os/parallel.h"

#include <stdlib.h>

/* Pinning costs more than it saves on less than this. */
#define PIN_FROM_BYTES (16 * WP_MIB)

wp_status wp_windows_open(wp_windows *windows, const wp_io *io, size_t each_bytes,
                          wp_error *error) {
    if (windows->memory) {
        return WP_OK;
    }
    size_t size = wp_io_can_start(io) ? 2 * each_bytes : each_bytes;
    char *memory = wp_io_memory_allocate(size);
    if (!memory) {
        return WP_OUT_OF_MEMORY(error);
    }
    *windows = (wp_windows){io, memory, memory + (size - each_bytes), memory, .size_bytes = size};
    return WP_OK;
}

wp_status wp_windows_start(wp_windows *windows, const wp_transfer *items, size_t count,
                           wp_error *error) {
    const wp_io *io = windows->io;
    WP_TRY(wp_windows_finish(windows, error));
    for (size_t i = 0; i < count; i++) {
        windows->moved_bytes += items[i].size_bytes;
    }
    if (io->pin && !windows->pinned && windows->moved_bytes >= PIN_FROM_BYTES) {
        io->pin(io->context, windows->memory, windows->size_bytes, true);
        windows->pinned = true;
    }
    windows->under_way = wp_io_can_start(io);
    return (windows->under_way ? io->start_transfer : io->transfer)(io->context, items, count,
                                                                    error);
}

wp_status wp_windows_finish(wp_windows *windows, wp_error *error) {
    if (!windows->under_way) {
        return WP_OK;
    }
    windows->under_way = false;
    return windows->io->finish_transfer(windows->io->context, error);
}

void wp_windows_free(wp_windows *windows) {
    (void)wp_windows_finish(windows, &(wp_error){0});
    if (windows->pinned) {
        windows->io->pin(windows->io->context, windows->memory, windows->size_bytes, false);
    }
    free(windows->memory);
    *windows = (wp_windows){0};
}
