/* A checkpoint that is open for reading. */
#ifndef WP_CHECKPOINT_OPENED_H
#define WP_CHECKPOINT_OPENED_H

#include "checkpoint/chunks.h"
#include "checkpoint/read_ahead.h"
#include "checkpoint/remote.h"
#include "format/stored.h"
#include "os/anchor.h"

/* In a local folder, with up to WP_OPEN_FILES data files, it holds them open, and so stays readable
 * if it is replaced or deleted. With more, from several ranks, it parses the other ranks' parts of
 * the manifest only when it needs them. */
typedef struct wp_opened_checkpoint {
    wp_arena arena;
    const char *path;
    wp_store_folder folder; /* with no progress: each call brings its own */
    wp_remote *remote;      /* what the folder borrows from, if it was opened by its URL */
    wp_read_ahead ahead;
    wp_anchor anchor;
    wp_manifest manifest;
    wp_file *files;
    wp_stored_index stored;
    wp_node *tree; /* as wp_stored_tree gives it */

    /* If it is set, it serves every read, as of a checkpoint whose files lie in several places. */
    wp_status (*serve)(void *context, wp_needs *needs, wp_progress *progress, wp_error *error);
    void *serve_context;

    int rank;
    wp_buffer text;    /* while the manifest is partial */
    wp_manifest whole; /* these two lend their content to those above once it no longer is */
    wp_stored_index whole_stored;
} wp_opened_checkpoint;

/* `rank` counts modulo the ranks that saved. Closing NULL is safe. */
wp_status wp_checkpoint_open(const char *folder, int rank, wp_opened_checkpoint **out,
                             wp_error *error);
/* The same in any store. The store and the folder's listing must outlive the checkpoint. */
wp_status wp_checkpoint_open_in(const wp_store_folder *folder, int rank, wp_opened_checkpoint **out,
                                wp_error *error);
/* The checkpoint that wp_remote_find takes. `io` may be NULL, and is not kept. */
wp_status wp_checkpoint_open_url(const char *url, const int64_t *step, int rank, const wp_io *io,
                                 wp_opened_checkpoint **out, wp_error *error);
void wp_checkpoint_close(wp_opened_checkpoint *checkpoint);

/* Makes a partial manifest whole. Reading and verifying do so by themselves. */
wp_status wp_checkpoint_parse_all(wp_opened_checkpoint *checkpoint, wp_error *error);

/* For a caller that holds no lock: opens as many more data files as may stay open. WP_NOT_FOUND if
 * the checkpoint is gone. Any other file that cannot be opened is left for a read to report. */
wp_status wp_checkpoint_hold_files(wp_opened_checkpoint *checkpoint, wp_error *error);

wp_status wp_checkpoint_read(wp_opened_checkpoint *checkpoint, const wp_read_request *requests,
                             size_t count, wp_progress *progress, wp_error *error);

/* Says what the next reads will ask for, in order. The requests need no targets. */
wp_status wp_checkpoint_expect(wp_opened_checkpoint *checkpoint, const wp_read_request *requests,
                               size_t count, wp_error *error);

/* Checks every `stride`th data file from `first` on. */
wp_status wp_checkpoint_verify_files(wp_opened_checkpoint *checkpoint, size_t first, size_t stride,
                                     const wp_io *io, wp_error *error);
/* Checks all ranks' data files, and the notes. */
wp_status wp_checkpoint_verify(wp_opened_checkpoint *checkpoint, const wp_io *io, wp_error *error);

#endif
