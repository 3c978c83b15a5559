/* Tells what a file is from its first and last bytes, and says what is wrong with the others. */
#ifndef WP_SOURCE_SNIFF_H
#define WP_SOURCE_SNIFF_H

#include "base/buffer.h"

typedef enum wp_sniffed {
    WP_SNIFFED_NOTHING,
    WP_SNIFFED_SAFETENSORS,
    WP_SNIFFED_SHARD_INDEX,
    WP_SNIFFED_ZIP,
    WP_SNIFFED_TORCH, /* other than a zip */
    WP_SNIFFED_PICKLE,
    WP_SNIFFED_NPY,
    WP_SNIFFED_MXNET,
    WP_SNIFFED_GGUF,
    WP_SNIFFED_HDF5, /* or the index of sharded Keras weights */
    WP_SNIFFED_TF_TABLE,
    WP_SNIFFED_TF_STATE /* the text file "checkpoint" */
} wp_sniffed;

wp_status wp_sniff(const char *path, wp_sniffed *kind, wp_error *error);

/* Both always fail, naming the cause: for WP_SNIFFED_NOTHING, and for HDF5 and Keras archives. */
wp_status wp_sniff_explain(const char *path, wp_error *error);
wp_status wp_sniff_explain_hdf5(const char *path, wp_error *error);

/* For raw data that turned out wrong: fails if the file is empty, a pointer or a web page. */
wp_status wp_sniff_check_stand_in(const char *path, wp_error *error);

/* Whether a file's name promises one of the formats that Waypost reads. */
bool wp_sniff_promises_weights(const char *name);

bool wp_sniff_ends_with(const char *text, const char *ending);
/* The length of the UTF-8 byte-order mark that the text starts with, or 0. */
size_t wp_sniff_byte_order_mark(const char *text, size_t size);
/* Adds the name with this index to a list for a message. After a dozen, it says "and more". */
void wp_sniff_list(wp_buffer *list, size_t index, const char *name);

#endif
