/* Hashing planned files, and writing them with direct I/O. A file's bytes come from its staging
 * room if it has one, and otherwise from the live tensors through buffers of bounded size. */
#ifndef WP_ENGINE_WRITER_H
#define WP_ENGINE_WRITER_H

#include "engine/copier.h"

/* Whether the file's first live chunk differs from `history`. False proves nothing. */
bool wp_writer_sees_change(const wp_route *route, const wp_history *history);

/* Sets `differs` on each route, stopping at a file's first chunk that is not as in `history`.
 * A file that does not differ has all its hashes afterwards. With no history, every file gets its
 * hashes and its `holds`, as in a write. */
wp_status wp_writer_compare(wp_route *const *routes, size_t count, const wp_history *history,
                            wp_progress *progress, wp_error *error);

/* Creates, fills and syncs the files in `folder`, and fills in their hashes. */
wp_status wp_writer_write(wp_route *const *routes, size_t count, const char *folder,
                          wp_progress *progress, wp_error *error);

#endif
