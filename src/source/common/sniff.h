/* Tells what a file is from its first and last bytes, and says what is wrong with the others. */
#ifndef WP_SOURCE_COMMON_SNIFF_H
#define WP_SOURCE_COMMON_SNIFF_H

#include "base/buffer.h"
#include "source/formats.h"

#define WP_SPACE " \t\r\n"

enum { WP_SAMPLE_BYTES = 4096 };

typedef struct wp_sample {
    const char *path;
    uint64_t size_bytes;
    size_t head_bytes;
    char head[WP_SAMPLE_BYTES + 1]; /* filled up with zeros */
    uint64_t tail;                  /* the last eight bytes, or 0 */
    bool is_text;
    const char *text; /* the head after a byte-order mark and white space; "" unless text */
} wp_sample;

wp_status wp_sample_take(const char *path, wp_sample *out, wp_error *error);
bool wp_sample_has(const wp_sample *file, size_t offset, const char *magic, size_t size);

/* Any zip archive. Its members tell which format it is. */
extern const wp_file_format wp_zip_format;

/* `*out` is NULL for a file that no format recognises. */
wp_status wp_sniff(wp_format_table formats, const char *path, const wp_file_format **out,
                   wp_error *error);
/* For such a file: always fails, and names the cause. */
wp_status wp_sniff_explain(wp_format_table formats, const char *path, wp_error *error);

/* For raw data that turned out wrong: fails if the file is empty, a pointer or a web page. */
wp_status wp_sniff_check_stand_in(const char *path, wp_error *error);

/* Whether a file's name promises one of the formats. */
bool wp_sniff_promises_weights(wp_format_table formats, const char *name);

/* If `name` ends in `lead`, "00001-of-00003" and `ending`, the length of what comes before, and
 * the second number. Otherwise 0. */
size_t wp_sniff_part(const char *name, const char *lead, const char *ending, unsigned *count);
/* Whether a path that a file names stays within that file's folder. */
bool wp_sniff_stays_inside(const char *relative);
bool wp_sniff_ends_with(const char *text, const char *ending);
/* Adds the name with this index to a list in a message. After a dozen, it says "and more". */
void wp_sniff_list(wp_error *error, size_t index, const char *name);

#endif
