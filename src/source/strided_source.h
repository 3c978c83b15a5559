/* The source that torch's, NumPy's and MXNet's files share: one file or zip, and arrays in it.
 *
 * Here and in those readers, a `wp_node **out` starts as NULL and is the caller's to free whatever
 * the result. */
#ifndef WP_SOURCE_STRIDED_SOURCE_H
#define WP_SOURCE_STRIDED_SOURCE_H

#include "source/source.h"
#include "source/strided.h"

typedef struct wp_strided_source {
    wp_source base;
    const char *path;
    wp_file file;
    wp_zip *zip; /* set by wp_strided_source_unzip */
    wp_arena arena;
    wp_table arrays; /* from what makes an array distinct to its index in `tokens` */
    wp_strided **tokens;
    size_t token_capacity;
    uint64_t stored_bytes; /* of the file or, once inflated, of the zip's members */
    uint64_t array_bytes;
    wp_strided_cache cache;
} wp_strided_source;

/* Opens the file and calls `parse`, which sets the tree. */
wp_status wp_strided_source_open(const char *path, const char *format,
                                 wp_status (*parse)(wp_strided_source *source, wp_error *error),
                                 wp_source **out, wp_error *error);
wp_status wp_strided_source_unzip(wp_strided_source *source, wp_error *error);

/* An array as a file describes it. Nothing in it is checked yet. */
typedef struct wp_view {
    const char *tag;   /* "torch" or "numpy" */
    const void *owner; /* views that are equal in all else are tied only if this is equal too */
    wp_region region;
    uint64_t offset; /* in elements */
    wp_element element;
    bool conjugate;
    bool negate;
    int ndim;
    int64_t shape[WP_MAX_DIMS];
    int64_t strides[WP_MAX_DIMS]; /* in elements */
} wp_view;

/* False if a dimension is negative or the size overflows. */
bool wp_view_size(const wp_view *view, uint64_t *size_bytes);
/* Sets the strides of a packed array. */
void wp_view_pack(wp_view *view, bool fortran_order);

/* For a type that Waypost does not know, nor so the size of an element. A view that can fill its
 * region keeps its shape. Any other becomes the region's bytes, in one dimension. */
void wp_view_make_opaque(wp_view *view, const char *type);

/* Checks the view against its region and the limit on expansion, and makes its tensor node. */
wp_status wp_strided_source_add(wp_strided_source *source, const wp_view *view, wp_node **out,
                                wp_error *error);

/* A WP_DICT tagged "record", which stands for an object of the class `name`. */
wp_status wp_record_new(const char *name, wp_node **out, wp_error *error);

#endif
