/* A checkpoint that is open for reading. */
#ifndef WP_CHECKPOINT_OPENED_H
#define WP_CHECKPOINT_OPENED_H

#include "checkpoint/chunks.h"
#include "format/stored.h"
#include "os/anchor.h"

/* With up to WP_OPEN_FILES data files it holds them open, and so stays readable if it is replaced
 * or deleted. With more, from several ranks, it parses the other ranks' parts of the manifest only
 * when it needs them. */
typedef struct wp_opened_checkpoint {
    wp_arena arena;
    const char *path;
    wp_anchor anchor;
    wp_manifest manifest;
    wp_file *files;
    wp_stored_index stored;
    wp_node *tree; /* as wp_stored_tree gives it */

    int rank;
    wp_buffer text;    /* while the manifest is partial */
    wp_manifest whole; /* these two lend their content to those above once it no longer is */
    wp_stored_index whole_stored;
} wp_opened_checkpoint;

/* `rank` counts modulo the ranks that saved. Closing NULL is safe. */
wp_status wp_checkpoint_open(const char *folder, int rank, wp_opened_checkpoint **out,
                             wp_error *error);
void wp_checkpoint_close(wp_opened_checkpoint *checkpoint);

/* Makes a partial manifest whole. Reading and verifying do so by themselves. */
wp_status wp_checkpoint_parse_all(wp_opened_checkpoint *checkpoint, wp_error *error);

/* For a caller that holds no lock: opens as many more data files as may stay open. WP_NOT_FOUND if
 * the checkpoint is gone. Any other file that cannot be opened is left for a read to report. */
wp_status wp_checkpoint_hold_files(wp_opened_checkpoint *checkpoint, wp_error *error);

wp_status wp_checkpoint_read(wp_opened_checkpoint *checkpoint, const wp_read_request *requests,
                             size_t count, wp_progress *progress, wp_error *error);

/* Checks every `stride`th data file from `first` on. */
wp_status wp_checkpoint_verify_files(wp_opened_checkpoint *checkpoint, size_t first, size_t stride,
                                     const wp_io *io, wp_error *error);
/* Checks all ranks' data files, and the notes. */
wp_status wp_checkpoint_verify(wp_opened_checkpoint *checkpoint, const wp_io *io, wp_error *error);

#endif
