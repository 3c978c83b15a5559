/* Text is UTF-8 whatever the locale. What is not, is shown as escapes and never dropped. */
#ifndef WP_BASE_UTF8_H
#define WP_BASE_UTF8_H

#include "base/buffer.h"

/* The length of the well-formed character at `text`, or 0. NUL counts as malformed. */
size_t wp_utf8_read(const char *text, size_t left, uint32_t *code);
bool wp_utf8_is_valid(const char *text, size_t size);
/* The length of the byte-order mark that starts the text, or 0. */
size_t wp_utf8_byte_order_mark(const char *text, size_t size);

/* Appends the text with each malformed byte as \xNN. Unless `special` is NULL, controls become \xNN
 * or \uNNNN too, and the characters in `special` are spelled as in C, after a backslash. */
void wp_utf8_write(wp_buffer *out, const char *text, size_t size, const char *special);
/* Appends one character. False for a number that is no code point. */
bool wp_code_point_write(wp_buffer *text, uint32_t point);

#endif
