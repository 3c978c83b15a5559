/* The source behind every other tool's format: its files, and a tree whose tensors lie in them.
 *
 * Here and in the formats' folders, a `wp_node **out` starts as NULL and is the caller's to free
 * whatever the result. */
#ifndef WP_SOURCE_COMMON_FOREIGN_H
#define WP_SOURCE_COMMON_FOREIGN_H

#include "format/tensor.h"
#include "source/common/strided.h"
#include "source/formats.h"
#include "source/source.h"
#include "waypost.h"

#include <jansson.h>

/* docs/formats.md states these. The largest public models have a fifth of the tensors. */
#define WP_FOREIGN_MAX_TENSORS 1000000
#define WP_FOREIGN_MAX_NAME_BYTES 65535
#define WP_FOREIGN_MAX_FILES 99999

/* The `data` of a tensor: its bytes in C order. */
typedef struct wp_token {
    wp_region bytes;
    size_t swap_bytes; /* the width of a big-endian number, or 0 */
} wp_token;

typedef struct wp_foreign {
    wp_source base; /* its tree starts as an empty dict */
    wp_format_table formats;
    wp_arena arena;
    struct wp_foreign_file *files; /* a list, in the order of opening */
    struct wp_foreign_file *last;
    struct wp_foreign_file *spare; /* the one that is open of those that may not stay so */

    /* The file that was opened last. */
    wp_region file;
    wp_zip *zip;           /* set by wp_foreign_unzip */
    uint64_t stored_bytes; /* of the file or, once inflated, of the zip's members */
    uint64_t view_bytes;

    /* For wp_foreign_put. While shards are added, `owners` tells which part a name belongs to. */
    wp_table names;
    const wp_table *owners;
    size_t part;

    /* For wp_view_add. */
    wp_table views; /* from what makes a view distinct to its index in `tokens` */
    wp_token **tokens;
    size_t token_capacity;
    wp_strided_cache cache;

    /* What a format keeps beside the arena, and how closing the source lets go of it. */
    void *extra;
    void (*free_extra)(void *extra);
} wp_foreign;

wp_status wp_foreign_new(wp_format_table formats, wp_foreign **out, wp_error *error);
void wp_foreign_set_format(wp_foreign *source, const wp_file_format *format);

/* Sets `file`, whose region stays readable until the source is closed. */
wp_status wp_foreign_open_file(wp_foreign *source, const char *path, wp_error *error);
/* The same for bytes within another source's file, which must outlive this source. A format then
 * reads them under the region's path. */
wp_status wp_foreign_open_region(wp_foreign *source, const wp_region *region, wp_error *error);
/* The same for a zip archive. It also sets `zip`. */
wp_status wp_foreign_unzip(wp_foreign *source, const char *path, wp_error *error);

/* Frees the tree, and gives the place for another. */
wp_node **wp_foreign_new_tree(wp_foreign *source);

/* Adds a tensor to a tree of one level, unless another part owns its name. `path` is for messages.
 */
wp_status wp_foreign_put(wp_foreign *source, const char *path, const char *name, size_t name_bytes,
                         const wp_tensor *tensor, const char *tag, wp_error *error);

/* WP_CORRUPT for a file that is shorter than its own description says. */
wp_status wp_foreign_truncated(const char *path, uint64_t size_bytes, uint64_t needed_bytes,
                               wp_error *error);

/* docs/formats.md states it. A tensor in a safetensors header takes about seven. */
#define WP_FOREIGN_JSON_MAX_VALUES 4000000

/* The text must be one object with distinct keys. Release `*out` with json_decref. */
wp_status wp_foreign_json_parse(const char *path, const char *text, size_t size, json_t **out,
                                wp_error *error);

#endif
