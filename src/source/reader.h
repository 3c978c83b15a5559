/* The inside of a reader: a source, and its tensors as entries. */
#ifndef WP_SOURCE_READER_H
#define WP_SOURCE_READER_H

#include "format/tree.h"
#include "source/source.h"

#define WP_OVERWRITTEN " The tensors being filled were partly overwritten."

struct wp_reader {
    wp_arena arena;
    const char *path;
    wp_source *source;
    wp_leaves leaves;
    wp_entry *entries;
    bool *overwrote; /* see wp_reader_of_checkpoint */
    /* They lie past the end of the tree's root, and their tensors past that of `leaves`. */
    const wp_node *hidden_recipes;
    size_t hidden_count;
};

/* Makes WP_RECIPES_KEY a part of the tree and the entries, and returns it. NULL if there is none.
 */
const wp_node *wp_reader_show_recipes(wp_reader *reader);

/* Takes over `checkpoint`, even when it fails. A caller that goes on to another checkpoint after a
 * failed read gives `overwrote`, which is then set in place of the remark WP_OVERWRITTEN. */
wp_status wp_reader_of_checkpoint(wp_opened_checkpoint *checkpoint, bool *overwrote,
                                  wp_reader **out, wp_error *error);

/* For a read that failed after it had begun to write to its caller's tensors. */
void wp_reader_note_overwritten(const wp_reader *reader, wp_error *error);

/* wp_reader_read, which adds its bytes to those of `progress`. Where the targets are
 * `only_buffers`, a failure notes no overwriting. */
wp_status wp_reader_fill(wp_reader *reader, const wp_read *reads, size_t count,
                         wp_progress *progress, bool only_buffers, wp_error *error);
/* wp_reader_expect for reads that may be of slices. They have been checked, and only their targets'
 * shapes count. */
wp_status wp_reader_expect_reads(wp_reader *reader, const wp_read *reads, size_t count,
                                 wp_error *error);
/* Whether the entry exists, and `io` can fill the target. */
wp_status wp_reader_check_target(const wp_reader *reader, size_t index, const wp_tensor *target,
                                 const wp_io *io, wp_error *error);

#endif
