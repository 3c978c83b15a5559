/* Verified reads from a checkpoint in a store that is not local, where each request and each byte
 * costs. A read fetches no header, since the chunks' hashes vouch for all that it hands out. */
#ifndef WP_CHECKPOINT_FETCH_H
#define WP_CHECKPOINT_FETCH_H

#include "checkpoint/needs.h"
#include "store/store.h"

/* Whether the folder has the file, with its size. */
wp_status wp_fetch_check_size(const wp_store_folder *folder, const wp_data_file *file,
                              wp_error *error);

/* Sorts the needs, and serves them by ranges on the store's connections. */
wp_status wp_fetch(const wp_store_folder *folder, wp_needs *needs, wp_progress *progress,
                   wp_error *error);

/* Checks every `stride`th data file from `first` on, with its header. */
wp_status wp_fetch_verify(const wp_store_folder *folder, const wp_manifest *manifest, size_t first,
                          size_t stride, const wp_io *io, wp_error *error);

#endif
