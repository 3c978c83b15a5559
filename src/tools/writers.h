/* What the writers of the three formats share. */
#ifndef WP_TOOLS_WRITERS_H
#define WP_TOOLS_WRITERS_H

#include "load/move.h"
#include "os/file.h"

typedef struct wp_conversion {
    wp_path path;
    wp_convert_options options;
    wp_match *match;
    const wp_move **tensors; /* those to write, in the source's order */
    size_t count;
    wp_piece_reader pieces;
} wp_conversion;

wp_status wp_write_checkpoint(wp_conversion *job, wp_error *error);
wp_status wp_write_safetensors(wp_conversion *job, wp_error *error);
wp_status wp_write_npz(wp_conversion *job, wp_error *error);

/* Such as "<f4". NULL for a dtype that NumPy lacks. */
const char *wp_npy_descriptor(wp_dtype dtype);
/* Why the format cannot hold a tensor of this name, or NULL. */
const char *wp_safetensors_name_problem(const char *name);
const char *wp_npz_name_problem(const char *name);

/* The source's tree as the rules leave it. Each tensor is WP_INDIRECT, with a move as its token. */
wp_status wp_match_tree(const wp_match *match, wp_node **out, wp_error *error);

/* Writes a tensor's bytes at `offset`. `crc` may be NULL; else it is carried on over them. */
wp_status wp_write_tensor(wp_conversion *job, const wp_move *move, const wp_file *file,
                          uint64_t offset, uint32_t *crc, wp_error *error);

/* Has `fill` write a file under a temporary name, which then becomes the job's path. */
wp_status wp_output_file(wp_conversion *job,
                         wp_status (*fill)(wp_conversion *job, const wp_file *file,
                                           wp_error *error),
                         wp_error *error);

#define WP_SHARD_INDEX "model.safetensors.index.json"

/* The same for a folder of shards. `fill` syncs the files that it writes. */
wp_status wp_output_shards(wp_conversion *job,
                           wp_status (*fill)(wp_conversion *job, const char *folder,
                                             wp_error *error),
                           wp_error *error);

/* WP_EXISTS, with advice. */
wp_status wp_output_refuse(const char *path, wp_error *error);

#endif
