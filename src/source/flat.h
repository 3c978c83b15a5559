/* What safetensors, TensorFlow and GGUF have in common: one level of named tensors, whose bytes lie
 * in one file or several. */
#ifndef WP_SOURCE_FLAT_H
#define WP_SOURCE_FLAT_H

#include "base/table.h"
#include "os/file.h"
#include "source/source.h"

/* docs/formats.md states these. The largest public models have a fifth of the tensors. */
#define WP_FLAT_MAX_TENSORS 1000000
#define WP_FLAT_MAX_NAME_BYTES 65535
#define WP_FLAT_MAX_FILES 99999

typedef struct wp_flat wp_flat;

/* The token of a tensor. A format that needs more than a range of a file embeds it first in a
 * record of its own, and sets `read`. */
typedef struct wp_flat_token {
    wp_status (*read)(wp_flat *flat, struct wp_flat_token *token, uint64_t offset, void *target,
                      size_t size, wp_error *error);
    size_t file;
    uint64_t offset;
    size_t swap_bytes; /* the width of a big-endian number, or 0 */
} wp_flat_token;

typedef struct wp_flat_file {
    const char *path;
    uint64_t size_bytes;
    uint64_t stamp;
    wp_file handle;
} wp_flat_file;

struct wp_flat {
    wp_source source;
    wp_arena arena;
    wp_table names; /* to the `part` that was being added */

    wp_flat_file *files;
    size_t file_count;
    size_t file_capacity;
    size_t spare; /* 0, or the one that is open of the files that may not stay so */

    wp_source **inner; /* sources that tokens lead into; closed with this one */
    size_t inner_count;
    size_t inner_capacity;

    /* While shards are added: a tensor that `owners` gives to another part is left out. */
    const wp_table *owners;
    size_t part;
};

wp_status wp_flat_new(const char *format, wp_flat **out, wp_error *error);
/* Hands the source out if `status` is WP_OK, and frees it otherwise. Returns `status`. */
wp_status wp_flat_finish(wp_flat *flat, wp_status status, wp_source **out);

wp_status wp_flat_add_file(wp_flat *flat, const char *path, size_t *file, wp_error *error);
/* The handle is valid until the next call that names another file. */
wp_status wp_flat_handle(wp_flat *flat, size_t file, const wp_file **out, wp_error *error);
wp_status wp_flat_read(wp_flat *flat, size_t file, uint64_t offset, void *target, size_t size,
                       wp_error *error);

/* Adds a tensor whose `data` is a wp_flat_token in the arena. `path` is for messages. */
wp_status wp_flat_add(wp_flat *flat, const char *path, const char *name, size_t name_bytes,
                      const wp_tensor *tensor, const char *tag, wp_error *error);

/* False if a dimension is negative or the others are too large to address together. */
bool wp_flat_count_elements(const int64_t *shape, int ndim, uint64_t *count);

/* The `swap_bytes` of a big-endian tensor, and the reversal itself. */
size_t wp_flat_number_bytes(wp_dtype dtype);
void wp_flat_swap(void *data, size_t size, size_t swap_bytes);

/* Whether a path that a file names stays within that file's folder. */
bool wp_flat_stays_inside(const char *relative);

/* WP_CORRUPT for a file that is shorter than its own description says. */
wp_status wp_flat_truncated(const char *path, uint64_t size_bytes, uint64_t needed_bytes,
                            wp_error *error);

#endif
