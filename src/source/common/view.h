/* Arrays that view part of a region with any strides, as torch's, NumPy's and MXNet's do. */
#ifndef WP_SOURCE_COMMON_VIEW_H
#define WP_SOURCE_COMMON_VIEW_H

#include "source/common/foreign.h"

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
wp_status wp_view_add(wp_foreign *source, const wp_view *view, wp_node **out, wp_error *error);

/* A WP_DICT tagged "record", which stands for an object of the class `name`. */
wp_status wp_record_new(const char *name, wp_node **out, wp_error *error);

#endif
