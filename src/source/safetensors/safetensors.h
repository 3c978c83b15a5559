/* Reads a safetensors file that another tool wrote.
 *
 *     u64 N, N bytes of JSON, data
 *
 * The JSON maps each name to its dtype, shape and data_offsets, which count from the data's start.
 * The ranges must fill the data exactly. The format has no checksum. */
#ifndef WP_SOURCE_SAFETENSORS_SAFETENSORS_H
#define WP_SOURCE_SAFETENSORS_SAFETENSORS_H

#include "source/common/format.h"

/* Its `read` may be called for several files, and adds the tensors of each. */
extern const wp_file_format wp_safetensors_format;

#endif
