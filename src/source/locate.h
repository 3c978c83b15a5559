/* From a path as a person gives it to the one file, TensorFlow prefix or split model that it means.
 */
#ifndef WP_SOURCE_LOCATE_H
#define WP_SOURCE_LOCATE_H

#include "os/path.h"
#include "source/common/sniff.h"
#include "source/formats.h"

typedef struct wp_located {
    const wp_file_format *format; /* never NULL or wp_tf_state_format */
    wp_path path;                 /* a prefix for wp_tf_format */
} wp_located;

/* Each fails with a message that says what is there instead. */
wp_status wp_locate(const char *path, wp_located *out, wp_error *error);
wp_status wp_locate_file(const char *path, wp_located *out, wp_error *error);
/* For a path that does not exist, but that the names of files may continue. */
wp_status wp_locate_prefix(const char *prefix, wp_located *out, wp_error *error);

#endif
