/* From a path as a person gives it to the one file, TensorFlow prefix or split model that it means.
 */
#ifndef WP_SOURCE_LOCATE_H
#define WP_SOURCE_LOCATE_H

#include "os/path.h"
#include "source/sniff.h"

typedef struct wp_located {
    wp_sniffed kind; /* never WP_SNIFFED_NOTHING or WP_SNIFFED_TF_STATE */
    wp_path path;    /* a prefix for WP_SNIFFED_TF_TABLE, and a stem if there are `parts` */
    unsigned parts;  /* of a split GGUF model, or 0 */
} wp_located;

/* Each fails with a message that says what is there instead. */
wp_status wp_locate(const char *path, wp_located *out, wp_error *error);
wp_status wp_locate_file(const char *path, wp_located *out, wp_error *error);
wp_status wp_locate_in_folder(const char *folder, wp_located *out, wp_error *error);

/* If `name` ends in `lead`, "00001-of-00003" and `ending`, the length of what comes before, and
 * the second number. Otherwise 0. */
size_t wp_locate_part(const char *name, const char *lead, const char *ending, unsigned *count);

#endif
