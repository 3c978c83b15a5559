/* Making a data file of some of another's pieces. They keep their hashes. */
#ifndef WP_CHECKPOINT_REPACK_H
#define WP_CHECKPOINT_REPACK_H

#include "format/manifest.h"
#include "os/parallel.h"

typedef struct wp_repacking {
    const char *header;
    uint64_t *source_offsets;
} wp_repacking;

/* The pieces of `file` come with their offsets in the source, and get their own. */
wp_status wp_repack_lay_out(wp_data_file *file, wp_arena *arena, wp_repacking *out,
                            wp_error *error);
/* Creates and syncs `path`. WP_CORRUPT if a chunk of the source does not match its hash. */
wp_status wp_repack_write(const wp_data_file *file, const wp_repacking *repacking,
                          const char *source, const char *path, wp_progress *progress,
                          wp_error *error);

#endif
