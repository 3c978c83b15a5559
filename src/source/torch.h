/* What torch.save writes: a zip with a member "<folder>/data.pkl" or, before 1.6, five pickles in
 * a row followed by the storages. */
#ifndef WP_SOURCE_TORCH_H
#define WP_SOURCE_TORCH_H

#include "source/source.h"

/* Also explains why a TorchScript archive, or the tar that torch wrote before 2017, is refused. */
wp_status wp_torch_open(const char *path, wp_source **out, wp_error *error);

/* Whether a file's first bytes are the legacy format's magic number, in any pickle protocol.
 * 64 bytes are enough. */
bool wp_torch_is_legacy(const void *head, size_t size);

#endif
