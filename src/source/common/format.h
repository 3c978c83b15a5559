/* What Waypost knows of another tool's format. Each format's folder defines such a record, and
 * source/formats.h lists them. */
#ifndef WP_SOURCE_COMMON_FORMAT_H
#define WP_SOURCE_COMMON_FORMAT_H

#include "source/zip/zip.h"

struct wp_foreign;
struct wp_sample;
struct wp_value;
struct wp_walk;

#define WP_MAGIC(text) text, sizeof(text) - 1

/* All but the name is optional. */
typedef struct wp_file_format {
    const char *name;       /* as wp_reader_format gives it */
    const char *title;      /* in the list of formats that a refusal gives */
    unsigned abilities;     /* as wp_reader_abilities gives them */
    const char *endings[4]; /* of file names that promise this format */

    /* A file is the first format's that it starts with a magic of, or else that recognises it. */
    struct {
        const char *bytes;
        size_t size;
    } magics[2];
    bool (*recognise)(const struct wp_sample *file);
    bool (*recognise_zip)(const wp_zip *zip);

    /* Fills the source's tree. */
    wp_status (*read)(struct wp_foreign *source, const char *path, wp_error *error);
    /* Converts the library's objects in any pickle: see wp_convert_fn. */
    wp_status (*unpickle)(struct wp_walk *walk, struct wp_value *value, wp_node **out);
} wp_file_format;

/* The table of formats, which ends with NULL. */
typedef const wp_file_format *const *wp_format_table;

#endif
