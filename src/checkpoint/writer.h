/* Hashing packed files, and writing them with direct I/O. A file's bytes come from its staging
 * room if it has one, and otherwise from the live tensors through buffers of bounded size. */
#ifndef WP_CHECKPOINT_WRITER_H
#define WP_CHECKPOINT_WRITER_H

#include "checkpoint/copier.h"

/* Whether the file's first live chunk differs from `previous_files`. False proves nothing. */
bool wp_writer_sees_change(const wp_packed_file *packed, const wp_previous_files *previous_files);

/* Sets `differs` on each file, stopping at a file's first chunk that is not as in `previous_files`.
 * A file that does not differ has all its hashes afterwards. With no `previous_files`, every file
 * gets its hashes and its `holds`, as in a write. */
wp_status wp_writer_compare(wp_packed_file *const *packed_files, size_t count,
                            const wp_previous_files *previous_files, wp_progress *progress,
                            wp_error *error);

/* Creates, fills and syncs the files in `folder`, and fills in their hashes. */
wp_status wp_writer_write(wp_packed_file *const *packed_files, size_t count, const char *folder,
                          wp_progress *progress, wp_error *error);

#endif
