#include "run/share.h"

#include "base/error.h"
#include "checkpoint/copy.h"
#include "store/node.h"

#include <stdlib.h>

static bool includes(const wp_share *share, wp_task task, const wp_data_file *file) {
    if (file->rank < 0) {
        return false;
    }
    int owner = file->rank % share->world_size;
    bool due = task == WP_TASK_OWN_FILES ? owner == share->rank
               : share->keepers          ? share->keepers[owner] != share->rank
                                         : share->failed[owner];
    return due && !wp_is_on_another_node(share->folder, file->name);
}

wp_status wp_share_send(const wp_share *share, wp_task task, wp_inventory *to, wp_sent *sent,
                        wp_error *error) {
    const wp_manifest *whole = share->manifest;
    wp_manifest own = {.summary = whole->summary,
                       .files = calloc(whole->file_count + 1, sizeof *own.files)};
    uint64_t moved = 0;
    WP_TRY(own.files ? WP_OK : WP_OUT_OF_MEMORY(error));
    for (size_t i = 0; i < whole->file_count; i++) {
        own.files[own.file_count] = whole->files[i];
        own.file_count += includes(share, task, &whole->files[i]);
    }
    wp_status status =
        own.file_count ? wp_copy_share(share->folder, &own, to, &moved, error) : WP_OK;
    sent->moved_bytes += moved;
    sent->files += status == WP_OK ? own.file_count : 0;
    free(own.files);
    return status;
}
