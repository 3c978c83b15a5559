/* The inside of a reader, which is over a checkpoint, another tool's file or a tree in memory. */
#ifndef WP_SOURCE_READER_H
#define WP_SOURCE_READER_H

#include "format/leaves.h"
#include "format/stored.h"
#include "format/tensor.h"
#include "os/anchor.h"
#include "os/file.h"
#include "os/parallel.h"
#include "source/source.h"

#define WP_OVERWRITTEN " The tensors being filled were partly overwritten."

/* A checkpoint with up to this many data files holds them open, so that it stays readable if it is
 * replaced or deleted. wp_reader_open holds as many as it may. The rest open this many at a time.
 */
enum { WP_OPEN_FILES = 128 };

struct wp_reader {
    wp_arena arena;
    const char *path;
    wp_node *tree;
    wp_leaves leaves;
    wp_entry *entries;

    wp_source *source; /* of another tool's file; it owns the tree */

    wp_file *files;   /* of a checkpoint; NULL otherwise */
    wp_anchor anchor; /* on its folder */
    wp_manifest manifest;
    wp_stored_index stored;

    bool overwrote;    /* a read failed after it had begun to write */
    bool falling_back; /* the next checkpoint mends that, so errors do not mention it */
};

/* Opens one checkpoint folder. `rank` counts modulo the ranks that saved. */
wp_status wp_reader_open_checkpoint(const char *folder, int rank, wp_reader **out, wp_error *error);

/* Passes on the status of a read, unless that took another version's files for damage. */
wp_status wp_reader_judge(const wp_reader *reader, wp_status status, wp_error *error);

/* Part of a tensor, wanted in host memory: a range of its bytes or, if `shape` is set, a box. */
typedef struct wp_want {
    const wp_entry *entry;
    char *target;
    uint64_t offset;
    uint64_t size_bytes;
    const int64_t *start; /* NULL for the origin */
    const int64_t *shape;
    const int64_t *strides; /* NULL for C order */
} wp_want;

void wp_want_box(const wp_want *want, wp_box *box);

/* The bytes of `piece` that hold what is wanted, from the first to the last. False if none do. */
bool wp_want_range(const wp_want *want, const wp_tensor *piece, uint64_t *begin, uint64_t *end);

/* Copies what is wanted out of `size` bytes that lie at `offset` in `piece`. */
void wp_want_fill(const wp_want *want, const wp_tensor *piece, uint64_t offset, const char *bytes,
                  uint64_t size);

/* Opens a data file and checks its size and header. */
wp_status wp_data_file_open(const char *folder, const wp_data_file *data, wp_file *file,
                            wp_error *error);

/* Reads from a checkpoint's files, and checks each chunk before any of it is copied out. */
wp_status wp_chunks_read(wp_reader *reader, const wp_want *wants, size_t count,
                         wp_progress *progress, wp_error *error);

/* Checks every `stride`th data file from `first` on. */
wp_status wp_chunks_verify(wp_reader *reader, size_t first, size_t stride, const wp_io *io,
                           wp_error *error);

/* Checks one data file in a folder that need not be committed. */
wp_status wp_data_file_verify(const char *folder, const wp_data_file *data, wp_progress *progress,
                              wp_error *error);

#endif
