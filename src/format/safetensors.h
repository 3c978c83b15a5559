/* The safetensors layout: a length, a JSON header, then the tensors with no gaps. */
#ifndef WP_FORMAT_SAFETENSORS_H
#define WP_FORMAT_SAFETENSORS_H

#include "base/buffer.h"

/* The reference reader refuses a longer header. */
#define WP_SAFETENSORS_HEADER_LIMIT UINT64_C(100000000)

/* "F32" and the like. NULL, or 0, where the two have no type in common. */
const char *wp_safetensors_dtype_name(wp_dtype dtype);
wp_dtype wp_safetensors_dtype_from_name(const char *name);

/* Builds a header in an empty buffer. `metadata` is a JSON object of strings. */
void wp_safetensors_begin(wp_buffer *header, const char *metadata);
/* `offset` counts from the end of the header. A dtype that safetensors lacks is listed as bytes. */
void wp_safetensors_add(wp_buffer *header, const char *name, const wp_tensor *tensor,
                        uint64_t offset);
/* Pads it to a multiple of `alignment` bytes, and fills in the length. */
wp_status wp_safetensors_end(wp_buffer *header, uint64_t alignment, wp_error *error);

#endif
