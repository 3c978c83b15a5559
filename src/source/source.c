#include "source/source.h"

#include "base/error.h"
#include "source/gguf.h"
#include "source/locate.h"
#include "source/mxnet.h"
#include "source/npy.h"
#include "source/safetensors_file.h"
#include "source/shards.h"
#include "source/tf.h"
#include "source/torch.h"
#include "source/zip.h"

static bool has_member(const wp_zip *zip, const char *ending) {
    for (size_t i = 0; i < wp_zip_count(zip); i++) {
        if (wp_sniff_ends_with(wp_zip_name(zip, i), ending)) {
            return true;
        }
    }
    return false;
}

static wp_status refuse_zip(const wp_zip *zip, wp_error *error) {
    wp_buffer list = {0};
    for (size_t i = 0; i < wp_zip_count(zip); i++) {
        wp_sniff_list(&list, i, wp_zip_name(zip, i));
    }
    wp_status status = wp_buffer_check(&list, error);
    if (status == WP_OK) {
        status = WP_FAIL(error, WP_UNSUPPORTED,
                         "%s is a zip archive, but not one from torch, NumPy or Keras. If a "
                         "checkpoint is among its files, unpack it first. It holds %s.",
                         wp_zip_path(zip), wp_buffer_string(&list));
    }
    wp_buffer_free(&list);
    return status;
}

static wp_status open_zip(const char *path, wp_source **out, wp_error *error) {
    wp_zip *zip = NULL;
    wp_status status = WP_OK;
    WP_TRY(wp_zip_open(path, &zip, error));
    bool torch = has_member(zip, "/data.pkl") || wp_zip_find(zip, "data.pkl") != WP_ABSENT;
    if (!torch && wp_zip_find(zip, "model.weights.h5") != WP_ABSENT) {
        status = wp_sniff_explain_hdf5(path, error);
    } else if (!torch && wp_zip_count(zip) && !has_member(zip, ".npy")) {
        status = refuse_zip(zip, error);
    }
    wp_zip_close(zip);
    WP_TRY(status);
    return torch ? wp_torch_open(path, out, error) : wp_npz_open(path, out, error);
}

wp_status wp_source_open(const char *path, wp_source **out, wp_error *error) {
    wp_located found;
    WP_TRY(wp_locate(path, &found, error));
    path = found.path.text;
    switch (found.kind) {
    case WP_SNIFFED_SAFETENSORS:
        return wp_safetensors_open(path, out, error);
    case WP_SNIFFED_SHARD_INDEX:
        return wp_shards_open(path, out, error);
    case WP_SNIFFED_ZIP:
        return open_zip(path, out, error);
    case WP_SNIFFED_TORCH:
        return wp_torch_open(path, out, error);
    case WP_SNIFFED_PICKLE:
        return wp_mxnet_states_open(path, out, error);
    case WP_SNIFFED_NPY:
        return wp_npy_open(path, out, error);
    case WP_SNIFFED_MXNET:
        return wp_mxnet_open(path, out, error);
    case WP_SNIFFED_GGUF:
        return found.parts ? wp_gguf_open_split(path, found.parts, out, error)
                           : wp_gguf_open(path, out, error);
    case WP_SNIFFED_TF_TABLE:
        return wp_tf_open(path, out, error);
    case WP_SNIFFED_HDF5:
        return wp_sniff_explain_hdf5(path, error);
    default:
        return wp_sniff_explain(path, error);
    }
}
