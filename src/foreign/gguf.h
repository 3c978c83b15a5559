/* GGUF, versions 2 and 3, in either byte order.
 *
 *     "GGUF", u32 version, u64 tensor count, u64 metadata count
 *     metadata:  string key, u32 type, value
 *     tensors:   string name, u32 rank, u64 dimensions (innermost first), u32 type, u64 offset
 *     padding to general.alignment, data
 *
 * A string is a u64 length and its bytes. The format has no checksum. */
#ifndef WP_FOREIGN_GGUF_H
#define WP_FOREIGN_GGUF_H

#include "foreign/source.h"

/* One file, also if it is a part of a split model. */
wp_status wp_gguf_open(const char *path, wp_source **out, wp_error *error);

/* A whole split model: the files "<stem>-00001-of-<count>.gguf" and so on. */
wp_status wp_gguf_open_split(const char *stem, unsigned count, wp_source **out, wp_error *error);

#endif
