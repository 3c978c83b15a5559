/* A GGUF model, in one file or split into several. */
#ifndef WP_SOURCE_GGUF_H
#define WP_SOURCE_GGUF_H

#include "source/source.h"

/* A part of a split model stands for all of them. */
wp_status wp_gguf_open(const char *path, wp_source **out, wp_error *error);

/* A whole split model: the files "<stem>-00001-of-<count>.gguf" and so on. */
wp_status wp_gguf_open_split(const char *stem, unsigned count, wp_source **out, wp_error *error);

#endif
