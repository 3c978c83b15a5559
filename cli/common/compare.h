/* Comparing two checkpoints by name, bit for bit. */
#ifndef WP_CLI_COMPARE_H
#define WP_CLI_COMPARE_H

#include "common/contents.h"
#include "common/folder.h"

typedef enum cli_change {
    CLI_ONLY_IN_A,
    CLI_ONLY_IN_B,
    CLI_CHANGED_VALUE, /* also a tensor against a value */
    CLI_CHANGED_SHAPE,
    CLI_CHANGED_DTYPE,
    CLI_CHANGED_DATA
} cli_change;

/* How far apart two tensors of one shape are. */
typedef struct cli_distance {
    uint64_t count; /* of elements, or of bytes for a dtype that is not decoded */
    uint64_t differing_count;
    uint64_t nan_count; /* differing elements with a NaN on either side */
    bool numeric;       /* whether the two below are known; they leave NaNs out */
    double max_absolute;
    double max_relative; /* to the larger of the two magnitudes */
} cli_distance;

typedef struct cli_difference {
    char *name;
    int rank;
    bool is_tensor;
    cli_change change;
    char *a; /* the value, or the dtype and shape; NULL where there is none */
    char *b;
    cli_distance distance; /* all zero unless both are tensors of one shape */
} cli_difference;

typedef struct cli_comparison {
    cli_difference *items; /* by rank, in A's order, and then what only B has */
    size_t count;
    int world_size;
    size_t tensor_count; /* the names that were compared */
    size_t value_count;
    size_t ignored_count; /* values that one side has and the other's format cannot hold */
} cli_comparison;

/* Both readers are of rank 0. It obeys the call's --only and --skip. Free `out` in any case. */
wp_status cli_compare(wp_reader *a, wp_reader *b, const cli_call *call, cli_comparison *out,
                      wp_error *error);

typedef struct cli_scope {
    const char *prefix;          /* of every name, or NULL */
    const char *const *left_out; /* wildcards, up to a NULL; or NULL */
} cli_scope;

/* The same, added to a comparison that has begun. */
wp_status cli_compare_more(wp_reader *a, wp_reader *b, const cli_call *call, const cli_scope *scope,
                           cli_comparison *out, wp_error *error);
/* compare_folders.c. It adds the names of the files that it does not compare to `passed_over`. */
wp_status cli_compare_folders(const cli_folder folders[2], const cli_call *call,
                              cli_comparison *out, json_t *passed_over, wp_error *error);
void cli_comparison_free(cli_comparison *comparison);

/* distance.c. The tensors have the same shape. */
wp_status cli_distance_measure(wp_reader *const readers[2], const cli_leaf *const leaves[2],
                               cli_meter *meter, cli_distance *out, wp_error *error);

/* difference.c. `sides` says what to call A and B. */
void cli_difference_add_row(cli_table *table, const cli_comparison *comparison, size_t index,
                            const char *const sides[2]);
json_t *cli_comparison_json(const cli_comparison *comparison);

#endif
