/* The table of other tools' formats. A new format is a folder that defines a wp_NAME_format, and a
 * line here. */
#ifndef WP_SOURCE_FORMATS_H
#define WP_SOURCE_FORMATS_H

#include "source/common/format.h"

/* In the order in which they are asked. Safetensors comes before pickles, because a header's length
 * can look like the start of one, and any zip that is empty counts as NumPy's. */
#define WP_FORMATS(X)                                                                              \
    X(wp_zip_format)                                                                               \
    X(wp_safetensors_format)                                                                       \
    X(wp_torch_format)                                                                             \
    X(wp_tf_format)                                                                                \
    X(wp_gguf_format)                                                                              \
    X(wp_npy_format)                                                                               \
    X(wp_mxnet_format)                                                                             \
    X(wp_pickle_format)                                                                            \
    X(wp_hdf5_format)                                                                              \
    X(wp_npz_format)                                                                               \
    X(wp_shard_index_format)                                                                       \
    X(wp_tf_state_format)                                                                          \
    X(wp_split_gguf_format)

#define WP_DECLARE_FORMAT(record) extern const wp_file_format record;
WP_FORMATS(WP_DECLARE_FORMAT)

extern const wp_file_format *const wp_formats[];

#endif
