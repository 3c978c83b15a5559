/* The formats of other tools. A new one is a folder here, named in this list and in the table. */
#ifndef WP_SOURCE_FORMATS_H
#define WP_SOURCE_FORMATS_H

#include "source/common/format.h"

extern const wp_file_format wp_safetensors_format, wp_shard_index_format, wp_torch_format,
    wp_pickle_format, wp_tf_format, wp_tf_state_format, wp_gguf_format, wp_split_gguf_format,
    wp_npy_format, wp_npz_format, wp_mxnet_format, wp_hdf5_format;

extern const wp_file_format *const wp_formats[];

#endif
