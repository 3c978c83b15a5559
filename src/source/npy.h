/* NumPy's files. An .npy is a magic string, a version, a header that is a Python literal, and the
 * data. An .npz is a zip of them. */
#ifndef WP_SOURCE_NPY_H
#define WP_SOURCE_NPY_H

#include "source/source.h"

wp_status wp_npy_open(const char *path, wp_source **out, wp_error *error);
wp_status wp_npz_open(const char *path, wp_source **out, wp_error *error);

#endif
