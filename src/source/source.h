/* The one table behind which everything readable lies: a checkpoint, another tool's file or a tree
 * in memory. */
#ifndef WP_SOURCE_SOURCE_H
#define WP_SOURCE_SOURCE_H

#include "checkpoint/catalog.h"
#include "checkpoint/opened.h"
#include "os/path.h"
#include "source/common/sniff.h"
#include "source/formats.h"

typedef struct wp_source wp_source;

/* How a tensor is stored, where the tree does not tell. */
typedef struct wp_storage_facts {
    wp_placement placement;
    bool in_pieces;        /* so it takes requests for boxes, but none for a range of bytes */
    const wp_hash *hashes; /* of its bytes, if they are known without a read */
    size_t hash_count;
} wp_storage_facts;

/* A format's own struct starts with this one. Its calls come from one thread at a time. */
struct wp_source {
    /* Where the format has a checksum, no byte is handed out unchecked. */
    wp_status (*read)(wp_source *source, const wp_read_request *requests, size_t count,
                      wp_progress *progress, wp_error *error);
    /* Checks every byte. `entries` are all the tensors of the tree. NULL if nothing can be wrong.
     */
    wp_status (*verify)(wp_source *source, const wp_entry *entries, size_t count, const wp_io *io,
                        wp_error *error);
    /* NULL if the tree tells all. */
    wp_storage_facts (*describe)(const wp_source *source, const wp_tensor *tensor);

    const char *format;         /* "waypost", "torch", "safetensors", ... */
    unsigned abilities;         /* as wp_reader_abilities gives them */
    const wp_checkpoint *about; /* of a checkpoint */
    const char *unread_key;     /* of metadata that the file holds and the tree does not */

    /* Everything in the file. A file's tensors are WP_INDIRECT, and the token is the format's own
     * record. Two tensors with one token are tied. Strides are optional, and only tell the order
     * in which the dimensions lay in memory. The source frees the tree. */
    wp_node *tree;

    /* For wp_ranges_read. Copies whole elements from the tensor's little-endian bytes in C
     * order. The range is valid and not empty. Callers mostly go through a tensor in order, some
     * megabytes at a time, and memory must stay bounded. A read that does not cover all that a
     * checksum covers checks the rest too, once. */
    wp_status (*read_range)(wp_source *source, const wp_tensor *tensor, uint64_t offset,
                            void *target, size_t size, wp_error *error);
    /* For wp_ranges_verify, optional. Checks what no tensor covers, as a zip's other members. */
    wp_status (*verify_rest)(wp_source *source, wp_error *error);

    /* As wp_checkpoint_expect. NULL where reading piece by piece costs nothing more. */
    wp_status (*expect)(wp_source *source, const wp_read_request *requests, size_t count,
                        wp_error *error);

    void (*close)(wp_source *source);
};

/* The calls of a source that serves one range of a tensor at a time. */
wp_status wp_ranges_read(wp_source *source, const wp_read_request *requests, size_t count,
                         wp_progress *progress, wp_error *error);
wp_status wp_ranges_verify(wp_source *source, const wp_entry *entries, size_t count,
                           const wp_io *io, wp_error *error);

static inline wp_storage_facts wp_source_describe(const wp_source *source,
                                                  const wp_tensor *tensor) {
    return source->describe ? source->describe(source, tensor)
                            : (wp_storage_facts){.placement = tensor->placement};
}

/* Each takes over its first argument, even when it fails. */
wp_status wp_checkpoint_source(wp_opened_checkpoint *checkpoint, wp_source **out, wp_error *error);
wp_status wp_memory_source(wp_node *tree, const char *label, wp_source **out, wp_error *error);

/* Whether a path means a run or a checkpoint, and which folder that is. */
wp_status wp_source_place(const char *path, wp_path *folder, wp_place *out, wp_error *error);

/* Opens another tool's file, folder or TensorFlow prefix. With no `format`, the content tells. */
wp_status wp_source_open(const char *path, const wp_file_format *format, wp_source **out,
                         wp_error *error);

/* From a path as a person gives it to the one file, TensorFlow prefix or split model that it means.
 */

typedef struct wp_located {
    const wp_file_format *format; /* never NULL or wp_tf_state_format */
    wp_path path;                 /* a prefix for wp_tf_format */
} wp_located;

/* Each fails with a message that says what is there instead. */
wp_status wp_locate(const char *path, wp_located *out, wp_error *error);
wp_status wp_locate_file(const char *path, wp_located *out, wp_error *error);
/* For a folder of torch.distributed.checkpoint. */
wp_status wp_locate_dcp(const char *folder, wp_located *out, wp_error *error);
/* For a path that does not exist, but that the names of files may continue. */
wp_status wp_locate_prefix(const char *prefix, wp_located *out, wp_error *error);

#endif
