/* TensorFlow's tensor bundles: "<prefix>.index" describes the variables, whose bytes lie in
 * "<prefix>.data-00000-of-0000N". In the index, the key "" is the header, a key that starts with a
 * zero byte is a slice of a variable, and any other is a variable's name. */
#ifndef WP_SOURCE_TF_H
#define WP_SOURCE_TF_H

#include "source/source.h"

/* The index must exist. */
wp_status wp_tf_open(const char *prefix, wp_source **out, wp_error *error);

#endif
