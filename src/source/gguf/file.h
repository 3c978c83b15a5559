/* One GGUF file, versions 2 and 3, in either byte order.
 *
 *     "GGUF", u32 version, u64 tensor count, u64 metadata count
 *     metadata:  string key, u32 type, value
 *     tensors:   string name, u32 rank, u64 dimensions (innermost first), u32 type, u64 offset
 *     padding to general.alignment, data
 *
 * A string is a u64 length and its bytes. The format has no checksum. */
#ifndef WP_SOURCE_GGUF_FILE_H
#define WP_SOURCE_GGUF_FILE_H

#include "source/common/foreign.h"

/* Adds the file's tensors, but those of a split model's part only if `as_part`. The caller frees
 * `*metadata` whatever the result. */
wp_status wp_gguf_add_file(wp_foreign *source, const char *path, bool as_part, wp_node **metadata,
                           wp_error *error);

/* -1 for a value that is no integer. */
int64_t wp_gguf_integer(const wp_node *metadata, const char *key, int64_t absent);

#endif
