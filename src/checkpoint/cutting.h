/* Which tensors are stored as slices, so that those that stay the same can be linked. No I/O. */
#ifndef WP_CHECKPOINT_CUTTING_H
#define WP_CHECKPOINT_CUTTING_H

#include "format/manifest.h"

#define WP_CUT_FROM_BYTES (64 * WP_MIB)

/* Sets `slice` to the one that begins at `first_byte` in C order, and returns its size. */
uint64_t wp_cut_slice(const wp_tensor *whole, uint64_t first_byte, wp_box *slice);

/* Whether a tensor of `size_bytes` has changed, but in at most half of the slices that it would
 * have. It goes by the hashes of its chunks. */
bool wp_cut_pays(uint64_t size_bytes, const wp_hash *before, const wp_hash *now);
/* The same for a tensor in host memory. It reads little of one that has changed throughout. */
wp_status wp_cut_pays_for_live(const wp_tensor *tensor, const wp_hash *before, const wp_io *io,
                               bool *pays, wp_error *error);

#endif
