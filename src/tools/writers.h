/* What the writers of the three formats share. */
#ifndef WP_TOOLS_WRITERS_H
#define WP_TOOLS_WRITERS_H

#include "load/move.h"
#include "source/numpy/numpy.h"
#include "tools/replace.h"

typedef struct wp_conversion {
    wp_path path;
    wp_convert_options options;
    wp_match *match;
    const wp_move **tensors; /* those to write, in the source's order */
    size_t count;
    wp_piece_reader pieces;
} wp_conversion;

wp_status wp_write_checkpoint(wp_conversion *job, wp_error *error);

/* Why the format cannot hold a tensor of this name, or NULL. */
const char *wp_safetensors_name_problem(const char *name);
const char *wp_npz_name_problem(const char *name);

/* The source's tree as the rules leave it. Each tensor is WP_INDIRECT, with a move as its token. */
wp_status wp_match_tree(const wp_match *match, wp_node **out, wp_error *error);

/* Writes a tensor's bytes at `offset`. `crc` may be NULL; else it is carried on over them. */
wp_status wp_write_tensor(wp_conversion *job, const wp_move *move, const wp_file *file,
                          uint64_t offset, uint32_t *crc, wp_error *error);

/* These write a draft, which then becomes the job's path. In a folder, they sync its files. */
typedef wp_status wp_fill_file(wp_conversion *job, const wp_file *file, wp_error *error);
wp_fill_file wp_fill_safetensors, wp_fill_npz;
wp_status wp_fill_shards(wp_conversion *job, const char *folder, wp_error *error);

wp_status wp_output_file(wp_conversion *job, wp_fill_file *fill, wp_error *error);
wp_status wp_output_shards(wp_conversion *job, wp_error *error);

/* wp_save, which without `overwrite` leaves an old checkpoint alone. */
wp_status wp_save_checkpoint(const char *path, const wp_node *tree, const wp_save_options *options,
                             bool overwrite, wp_error *error);

#endif
