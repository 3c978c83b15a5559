/* What NumPy's files and its pickled arrays share. */
#ifndef WP_SOURCE_NUMPY_NUMPY_H
#define WP_SOURCE_NUMPY_NUMPY_H

#include "source/pickle/tree.h"

/* Strings, dates, long doubles and raw bytes become WP_OPAQUE under their code, such as "U5".
 * False for objects, and for what is not a code. */
bool wp_npy_dtype_parse(const char *descr, wp_element *element);

/* Such as "<f4". NULL for a dtype that NumPy lacks. */
const char *wp_npy_descriptor(wp_dtype dtype);

wp_convert_fn wp_convert_numpy;

#endif
