/* What torch.save writes: a zip with a member "<folder>/data.pkl" or, before 1.6, five pickles in
 * a row followed by the storages. */
#ifndef WP_SOURCE_TORCH_TORCH_H
#define WP_SOURCE_TORCH_TORCH_H

#include "source/pickle/tree.h"

extern const wp_file_format wp_torch_format;

/* Also explains why a TorchScript archive, or the tar that torch wrote before 2017, is refused. */
wp_status wp_torch_read(wp_foreign *source, const char *path, wp_node **out, wp_error *error);

wp_convert_fn wp_convert_torch, wp_convert_module;

#endif
