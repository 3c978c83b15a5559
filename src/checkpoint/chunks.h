/* Verified reads from the data files of a checkpoint in a local folder. */
#ifndef WP_CHECKPOINT_CHUNKS_H
#define WP_CHECKPOINT_CHUNKS_H

#include "checkpoint/needs.h"
#include "format/manifest.h"
#include "os/file.h"
#include "os/parallel.h"

/* Data files that are not open already are opened this many at a time. */
enum { WP_OPEN_FILES = 128 };

/* Opens a data file and checks its size and header. */
wp_status wp_data_file_open(const char *folder, const wp_data_file *data, wp_file *file,
                            wp_error *error);

wp_status wp_data_file_check_header(const char *folder, const wp_data_file *data,
                                    const wp_file *file, wp_error *error);

/* Checks one data file in a folder that need not be committed. */
wp_status wp_data_file_verify(const char *folder, const wp_data_file *data, wp_progress *progress,
                              wp_error *error);

/* Checks each chunk before any of it is copied out. `files` has an item, open or {0}, for each of
 * the manifest's. The token of each entry's tensor is its wp_stored. */
wp_status wp_chunks_read(const char *folder, const wp_manifest *manifest, wp_file *files,
                         const wp_read_request *requests, size_t count, wp_progress *progress,
                         wp_error *error);

/* The same for needs that are listed already. It takes their items over. */
wp_status wp_chunks_serve(const char *folder, wp_file *files, wp_needs *needs,
                          wp_progress *progress, wp_error *error);

/* Checks every `stride`th data file from `first` on, in a folder that need not be committed. Damage
 * is reported as that of `label`, such as a copy's original. `files` may be NULL. */
wp_status wp_chunks_verify(const char *folder, const char *label, const wp_manifest *manifest,
                           wp_file *files, size_t first, size_t stride, const wp_io *io,
                           wp_error *error);

#endif
