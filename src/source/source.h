/* The one interface behind which each outside format is read. */
#ifndef WP_SOURCE_SOURCE_H
#define WP_SOURCE_SOURCE_H

#include "waypost.h"

typedef struct wp_source wp_source;

/* A format's own struct starts with this one. Its calls come from one thread at a time. */
struct wp_source {
    const char *format; /* "torch", "safetensors", ... */

    /* Everything in the file. Each tensor is WP_INDIRECT, and its token is the format's own record
     * of it. Two tensors with one token are tied. Strides are optional, and only tell the order
     * in which the dimensions lay in memory. The source frees the tree. */
    wp_node *tree;

    /* Copies whole elements from the tensor's little-endian bytes in C order. The range is valid
     * and not empty. Callers mostly go through a tensor in order, some megabytes at a time, and
     * memory must stay bounded. Where the format has a checksum, no byte is handed out unchecked:
     * a read that does not cover all that a checksum covers checks the rest too, once. */
    wp_status (*read)(wp_source *source, void *token, uint64_t offset, void *target, size_t size,
                      wp_error *error);

    /* Optional. Checks what reading every tensor would not, such as a zip's other members. */
    wp_status (*verify_rest)(wp_source *source, wp_error *error);

    void (*close)(wp_source *source);

    /* Optional. One key of the metadata that the file holds and the tree does not. */
    const char *unread_key;
};

/* Finds the format of a file, a folder or a TensorFlow prefix by its content, and opens it. */
wp_status wp_source_open(const char *path, wp_source **out, wp_error *error);

#endif
