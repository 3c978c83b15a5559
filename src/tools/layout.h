/* How a tensor of an export lies in those of a checkpoint. docs/format.md gives the JSON. */
#ifndef WP_TOOLS_LAYOUT_H
#define WP_TOOLS_LAYOUT_H

#include "format/json.h"

typedef enum wp_layout_kind { WP_LAYOUT_STORED, WP_LAYOUT_VIEW, WP_LAYOUT_JOIN } wp_layout_kind;

/* A flat sequence of elements. */
typedef struct wp_layout {
    wp_layout_kind kind;
    wp_dtype dtype;
    uint64_t count;
    size_t entry; /* the stored tensor, or the first that lies below */
    /* A view has one part. A join takes `count / rounds` elements from each in turn. */
    struct wp_layout *parts;
    size_t part_count;
    uint64_t rounds;
    int ndim;
    const int64_t *shape;
    const int64_t *strides; /* in elements, as is the offset */
    uint64_t offset;
    bool reorders; /* it, or a part, goes back and forth in its source, as a transpose does */
} wp_layout;

/* Checks that it stays within the tensors whose names start with `prefix`. */
wp_status wp_layout_parse(const json_t *value, const wp_reader *reader, const char *prefix,
                          wp_arena *arena, wp_layout *out, wp_error *error);
/* Reads a list of sizes, and gives their product. */
wp_status wp_layout_parse_shape(const json_t *value, wp_arena *arena, int *ndim,
                                const int64_t **shape, uint64_t *count, wp_error *error);
wp_layout wp_layout_of_entry(const wp_reader *reader, size_t entry);

wp_status wp_layout_read(const wp_layout *layout, wp_reader *reader, uint64_t first, uint64_t count,
                         char *target, wp_error *error);

#endif
