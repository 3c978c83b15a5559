/* The table of other tools' formats. A new format is a folder that defines a wp_NAME_format, and a
 * line here. */
#ifndef WP_SOURCE_FORMATS_H
#define WP_SOURCE_FORMATS_H

#include "source/zip/zip.h"

struct wp_foreign;
struct wp_sample;
struct wp_value;
struct wp_walk;

#define WP_MAGIC(text) text, sizeof(text) - 1

/* All but the name is optional. */
typedef struct wp_file_format {
    const char *name;       /* as wp_reader_format gives it */
    const char *title;      /* in the list of formats that a refusal gives */
    unsigned abilities;     /* as wp_reader_abilities gives them */
    const char *endings[4]; /* of file names that promise this format */

    /* A file is the first format's that it starts with a magic of, or else that recognises it. */
    struct {
        const char *bytes;
        size_t size;
    } magics[2];
    bool (*recognise)(const struct wp_sample *file);
    bool (*recognise_zip)(const wp_zip *zip);

    /* Fills the source's tree. */
    wp_status (*read)(struct wp_foreign *source, const char *path, wp_error *error);
    /* Converts the library's objects in any pickle: see wp_convert_fn. */
    wp_status (*unpickle)(struct wp_walk *walk, struct wp_value *value, wp_node **out);
} wp_file_format;

/* The table of formats, which ends with NULL. */
typedef const wp_file_format *const *wp_format_table;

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
    X(wp_flax_format)                                                                              \
    X(wp_dcp_format)                                                                               \
    X(wp_orbax_format)                                                                             \
    X(wp_deepspeed_format)                                                                         \
    X(wp_shard_index_format)                                                                       \
    X(wp_tf_state_format)                                                                          \
    X(wp_split_gguf_format)

#define WP_DECLARE_FORMAT(record) extern const wp_file_format record;
WP_FORMATS(WP_DECLARE_FORMAT)

extern const wp_file_format *const wp_formats[];

#endif
