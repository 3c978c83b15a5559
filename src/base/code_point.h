/* Turns the characters of other encodings into UTF-8. */
#ifndef WP_BASE_CODE_POINT_H
#define WP_BASE_CODE_POINT_H

#include "base/buffer.h"

/* Appends UTF-8. False for a number that is no code point. */
bool wp_code_point_write(wp_buffer *text, uint32_t point);

#endif
