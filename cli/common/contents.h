/* What a checkpoint holds, as the commands that look inside one see it. */
#ifndef WP_CLI_CONTENTS_H
#define WP_CLI_CONTENTS_H

#include "cli.h"

/* Opens the path in the argument `path`, at the step in the option `step` if that was given. */
wp_status cli_open(const cli_call *call, const char *path, const char *step, int rank,
                   wp_reader **out, wp_error *error);
int cli_world_size(const wp_reader *reader);

/* A tensor or a value. A sequence of plain values counts as one value. */
typedef struct cli_leaf {
    char *name;
    const wp_node *node;
    const wp_entry *entry; /* NULL for a value */
    size_t index;          /* of `entry` */
} cli_leaf;

typedef struct cli_leaves {
    cli_leaf *items; /* in the tree's order */
    size_t count;
} cli_leaves;

/* For the command's own wildcards: whether one matches the name, or a branch that holds it. */
bool cli_name_matches(const char *name, const char *wildcard);
/* The leaves that pass the call's --only and --skip. Free `out` whatever the result. */
wp_status cli_leaves_collect(const wp_reader *reader, const cli_call *call, cli_leaves *out,
                             wp_error *error);
/* The same for one of a folder's files, whose `prefix` goes before each name. It may be NULL. */
wp_status cli_leaves_collect_as(const wp_reader *reader, const cli_call *call, const char *prefix,
                                cli_leaves *out, wp_error *error);
void cli_leaves_free(cli_leaves *leaves);

/* These return text for free(). A value is cut to about `limit_bytes`. */
char *cli_value_text(const wp_node *node, size_t limit_bytes);
char *cli_shape_text(const wp_entry *entry);
json_t *cli_value_json(const wp_node *node);
uint64_t cli_element_count(const wp_entry *entry);

/* Tensors are read in pieces of this size, and turned into numbers in smaller batches. */
enum { CLI_PIECE_BYTES = 8 << 20, CLI_BATCH = 2048 };

typedef struct cli_batch {
    double parts[2 * CLI_BATCH]; /* real and imaginary parts in turn if `is_complex` */
    bool is_complex;
} cli_batch;

bool cli_is_complex(wp_dtype dtype);
/* Set `is_complex` first. `count` is at most CLI_BATCH. */
wp_status cli_batch_fill(cli_batch *batch, wp_dtype dtype, const void *data, size_t count,
                         wp_error *error);

/* Counts the bytes of several tensors toward one progress line. */
typedef struct cli_meter {
    uint64_t done_bytes;
    uint64_t total_bytes;
} cli_meter;

/* wp_reader_read_bytes, which also moves the meter and can be cancelled. */
wp_status cli_read_piece(wp_reader *reader, size_t entry, uint64_t offset_bytes, void *target,
                         size_t size_bytes, cli_meter *meter, wp_error *error);

/* checkpoint.c: the facts that a listing has. */
/* The argument RUN, or the run inside it if that is a trainer's output folder, for free(). */
char *cli_run_path(const cli_call *call);
json_t *cli_checkpoint_json(const wp_checkpoint *checkpoint);
/* NULL if there is no such metric. */
const wp_metric *cli_checkpoint_metric(const wp_checkpoint *checkpoint, const char *name);
/* Such as "3h", in one unit. */
const char *cli_checkpoint_age(const wp_checkpoint *checkpoint, char text[32]);
const char *cli_metric_format(double value, char text[32]);
/* The names of all metrics, in order of appearance, as the keys of a JSON object. */
json_t *cli_metric_names(const wp_listing *listing);

#endif
