/* Reads a safetensors file that another tool wrote.
 *
 *     u64 N, N bytes of JSON, data
 *
 * The JSON maps each name to its dtype, shape and data_offsets, which count from the data's start.
 * The ranges must fill the data exactly. The format has no checksum. */
#ifndef WP_SOURCE_SAFETENSORS_FILE_H
#define WP_SOURCE_SAFETENSORS_FILE_H

#include "source/flat.h"

wp_status wp_safetensors_open(const char *path, wp_source **out, wp_error *error);

/* Validates one file and adds its tensors. */
wp_status wp_safetensors_add_file(wp_flat *flat, const char *path, wp_error *error);

#endif
