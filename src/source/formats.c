#include "source/formats.h"

#include "source/common/sniff.h"

/* In the order in which they are asked. Safetensors comes before pickles, because a header's length
 * can look like the start of one, and any zip that is empty counts as NumPy's. */
const wp_file_format *const wp_formats[] = {
    &wp_zip_format,
    &wp_safetensors_format,
    &wp_torch_format,
    &wp_tf_format,
    &wp_gguf_format,
    &wp_npy_format,
    &wp_mxnet_format,
    &wp_pickle_format,
    &wp_hdf5_format,
    &wp_npz_format,
    &wp_shard_index_format,
    &wp_tf_state_format,
    NULL,
};
