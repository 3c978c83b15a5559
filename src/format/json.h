/* Writing JSON straight into a buffer, and the envelope around Waypost's own JSON files. Jansson
 * does all the parsing. */
#ifndef WP_FORMAT_JSON_H
#define WP_FORMAT_JSON_H

#include "base/kernels.h"
#include "base/utf8.h"

#include <jansson.h>

/* The shortest digits that read back as `value`, with a point or an exponent, in any locale. */
const char *wp_real_format(double value, char text[32]);

/* Malformed bytes become the four characters \xNN. */
void wp_json_write_string(wp_buffer *out, const char *text);
void wp_json_write_dims(wp_buffer *out, int ndim, const int64_t *dims);
/* A number or, if it is not finite, {"real": its bits in hexadecimal}. */
void wp_json_write_real(wp_buffer *out, double value);
void wp_json_write_hash(wp_buffer *out, wp_hash hash);
void wp_json_write_metrics(wp_buffer *out, const wp_metric *metrics, size_t count);
void wp_json_write_value(wp_buffer *out, const json_t *value);

/* Malformed text gives WP_CORRUPT, with a message that starts with `label`. */
wp_status wp_json_parse(const char *text, size_t size, const char *label, json_t **out,
                        wp_error *error);
bool wp_json_read_real(const json_t *value, double *real);
/* Reads a string of exactly `2 * size` lower-case hexadecimal digits. */
bool wp_json_read_hex(const json_t *value, void *data, size_t size);
bool wp_json_read_count(const json_t *value, uint64_t *count);
wp_status wp_json_read_metrics(const json_t *value, const char *label, wp_arena *arena,
                               const wp_metric **metrics, size_t *count, wp_error *error);
wp_status wp_json_malformed(const char *label, const char *what, wp_error *error);

#define WP_ENVELOPE_OPENING "{\"waypost\":\""

/* The envelope is the first line: {"waypost":"<hash of all later bytes>","version":1,
 * Begin it in an empty buffer, append members and the closing brace, then seal it. */
void wp_envelope_begin(wp_buffer *out);
wp_status wp_envelope_seal(wp_buffer *out, wp_error *error);

/* Whether a text may be an envelope that was damaged or cut short, and so is no one else's file.
 * Its first WP_ENVELOPE_HEAD_BYTES are enough to tell. */
#define WP_ENVELOPE_HEAD_BYTES 64
bool wp_envelope_resembles(const char *text, size_t size);

/* Checks the hash, then the version. `body` gets the offset of the second line. */
wp_status wp_envelope_open(const char *text, size_t size, const char *label, size_t *body,
                           wp_hash *hash, wp_error *error);

#endif
