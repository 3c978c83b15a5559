/* For a caller that reads piece by piece from a store that is not local. It says what it will read,
 * and a read that must fetch then brings along what comes next, up to a limit on memory.
 *
 * A chunk is fetched ahead at most once, and is held until it has been used. So reading in another
 * order than was said costs requests, but no bytes. */
#ifndef WP_CHECKPOINT_READ_AHEAD_H
#define WP_CHECKPOINT_READ_AHEAD_H

#include "base/table.h"
#include "checkpoint/fetch.h"

#define WP_READ_AHEAD_BYTES (64 * WP_MIB)

/* Starts as {0}, which expects nothing. */
typedef struct wp_read_ahead {
    struct wp_expected_chunk *chunks; /* in the order of their use */
    size_t count;
    wp_table by_place;
    struct wp_expected_chunk *used; /* the list of those that the last read used */
    uint64_t held_bytes;
} wp_read_ahead;

/* Replaces what was expected. The needs of one request lie together, and their requests are not
 * kept. */
wp_status wp_read_ahead_expect(wp_read_ahead *ahead, wp_needs *needs, wp_error *error);
/* As wp_fetch. It changes the needs. */
wp_status wp_read_ahead_fetch(wp_read_ahead *ahead, const wp_store_folder *folder, wp_needs *needs,
                              wp_progress *progress, wp_error *error);
void wp_read_ahead_free(wp_read_ahead *ahead);

#endif
