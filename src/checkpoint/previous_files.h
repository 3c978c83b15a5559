/* What a run remembers of its last checkpoint's files, to pack the next and to link to them. */
#ifndef WP_CHECKPOINT_PREVIOUS_FILES_H
#define WP_CHECKPOINT_PREVIOUS_FILES_H

#include "format/manifest.h"
#include "format/tree.h"
#include "os/path.h"

/* How a tensor compared with the save before. */
typedef enum wp_trend { WP_TREND_UNKNOWN, WP_TREND_SAME, WP_TREND_CHANGED } wp_trend;

typedef struct wp_past_piece {
    const char *name;
    uint64_t size_bytes;
    const wp_hash *hashes;
    wp_trend trend;
    unsigned holds; /* as in wp_piece, like the next two */
    bool is_cut;
    uint64_t first_byte;
    uint64_t whole_bytes; /* of the tensor as its rank held it */
    bool changes_in_part; /* so that cutting it would pay */
    struct wp_past_piece *next_slice;
} wp_past_piece;

/* A hash that a device took of a file's tensors. It lives only in the process that saved them. */
typedef struct wp_device_fingerprint {
    bool known;
    wp_hash hash;
} wp_device_fingerprint;

typedef struct wp_past_file {
    const char *name;
    wp_hash header_hash;
    uint64_t size_bytes;
    wp_past_piece *pieces;
    size_t piece_count;
    wp_path_facts stamp; /* when it was known to be good; any later write changes it */
    unsigned unchecked_links;
    bool rotted;
    bool supplied; /* as in wp_data_file */
    wp_device_fingerprint fingerprint;
} wp_past_file;

/* Starts as {0}, which remembers nothing. */
typedef struct wp_previous_files {
    wp_arena arena;
    const char *folder;
    wp_hash tree_hash;
    wp_past_file *files;
    size_t file_count;
    wp_past_piece *pieces; /* of all files, in order */
    size_t piece_count;
    wp_table pieces_by_name; /* the first of each */
    wp_table files_by_header;
} wp_previous_files;

/* Copies one rank's files of a checkpoint, with trends against `before`. The files are in `now`,
 * unless that is NULL, and will be in `folder` when they are next needed. Free `out` whatever the
 * result. */
wp_status wp_previous_files_record(const wp_data_file *files, size_t count,
                                   const wp_previous_files *before, const char *now,
                                   const char *folder, wp_previous_files *out, wp_error *error);
void wp_previous_files_free(wp_previous_files *previous_files);

/* The first piece of the tensor of that name and size, or NULL. */
const wp_past_piece *wp_previous_tensor(const wp_previous_files *previous_files, const char *name,
                                        uint64_t size_bytes);
/* The same stretch of the tensor of that name, or NULL. */
const wp_past_piece *wp_previous_piece(const wp_previous_files *previous_files,
                                       const wp_piece *piece);
/* The worst that the tensor of that name held, whatever its size. False if there was none. */
bool wp_previous_worst(const wp_previous_files *previous_files, const char *name, unsigned *holds);
/* Whether the piece had these very bytes. */
bool wp_previous_files_hold(const wp_previous_files *previous_files, const wp_piece *piece);
/* The file with the same header, and so the same tensors, or NULL. */
wp_past_file *wp_previous_file(const wp_previous_files *previous_files, wp_hash header_hash);

/* Whether the file at `path` is still the one that was recorded, by its inode, size and time stamp.
 */
bool wp_past_file_is_untouched(const wp_past_file *file, const char *path);

/* Hashes all of a small tensor in host memory, and a few samples of a large one. */
uint64_t wp_tensor_sample(const wp_tensor *tensor);

/* Samples from the start of training, so that the first save can guess what does not change. */
typedef wp_table wp_samples;

wp_status wp_samples_take(const wp_leaves *leaves, wp_samples *out, wp_error *error);
bool wp_samples_match(const wp_samples *samples, const char *name, const wp_tensor *tensor);

#endif
