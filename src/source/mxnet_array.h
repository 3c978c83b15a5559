/* One array as MXNet stores it, in a .params file and in a pickled NDArray alike:
 *
 *     magic, [storage type], [shape of the stored values], shape, device, dtype,
 *     [dtype and shape of each index array], values, [index arrays]
 *
 * The oldest records have no magic, and start with the rank. */
#ifndef WP_SOURCE_MXNET_ARRAY_H
#define WP_SOURCE_MXNET_ARRAY_H

#include "source/strided_source.h"

/* Gives a tensor, a record of a sparse array's tensors, or WP_NONE for an array with no value. */
wp_status wp_mxnet_array_read(wp_strided_source *source, wp_scanner *scanner, wp_node **out,
                              wp_error *error);

#endif
