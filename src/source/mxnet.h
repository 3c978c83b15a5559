/* MXNet's files. */
#ifndef WP_SOURCE_MXNET_H
#define WP_SOURCE_MXNET_H

#include "source/source.h"

/* A .params file: u64 0x112, u64 0, the array count, the arrays, the name count, the names. */
wp_status wp_mxnet_open(const char *path, wp_source **out, wp_error *error);

/* A file that is one pickle, of any protocol. That is what a .states file is; a pickle that names
 * nothing of MXNet's, such as a dict of NumPy arrays, is opened too, as the format "pickle". */
wp_status wp_mxnet_states_open(const char *path, wp_source **out, wp_error *error);

#endif
