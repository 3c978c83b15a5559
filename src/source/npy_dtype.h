/* NumPy's type codes, such as "<f4". */
#ifndef WP_SOURCE_NPY_DTYPE_H
#define WP_SOURCE_NPY_DTYPE_H

#include "source/strided.h"

/* Strings, dates, long doubles and raw bytes become WP_OPAQUE under their code, such as "U5".
 * False for objects, and for what is not a code. */
bool wp_npy_dtype_parse(const char *descr, wp_element *element);

#endif
