/* The memory that a background save copies the state into. It is kept between saves, because
 * copying into untouched pages takes over ten times as long. */
#ifndef WP_RUN_STAGING_H
#define WP_RUN_STAGING_H

#include "os/parallel.h"

/* The most memory that the process has had at once, by one way of counting. */
typedef struct wp_peak {
    uint64_t seen_bytes;
    uint64_t own_bytes; /* without the staging area */
} wp_peak;

/* Starts as {0}. */
typedef struct wp_staging {
    uint64_t limit_bytes; /* the user's, or 0 */
    char *area;
    size_t size_bytes;
    const wp_state *pinned_by; /* or NULL */
    pthread_t warmer;
    bool warming;
    atomic_bool stop_warming;
    wp_peak mapped;
    wp_peak resident;
    bool tight; /* it takes a good part of what memory is left */
} wp_staging;

/* The size that the area may have: within its limit, out of what training leaves at its peak, on a
 * machine that so many ranks share. An area that is larger is given back. */
uint64_t wp_staging_allowance(wp_staging *staging, uint64_t needed_bytes, int ranks,
                              bool peak_known);

/* Whether a limit on address space leaves room for a writer's thread, whose stack and heap stay
 * mapped for good. */
bool wp_staging_allows_thread(wp_staging *staging, bool peak_known);

/* Between saves. Where memory is tight, the kernel may take the pages back rather than kill. */
void wp_staging_rest(const wp_staging *staging);
bool wp_staging_is_lent_out(const wp_staging *staging);

/* Grows the area to hold `size_bytes`, or gives most of it back if far less is needed and
 * `may_shrink` is set. Without the memory it stays as it is, so check `size_bytes` afterwards. */
void wp_staging_fit(wp_staging *staging, uint64_t size_bytes, bool may_shrink);

/* Touches the area on a thread of its own, until the next call here. */
void wp_staging_warm(wp_staging *staging);

void wp_staging_pin(wp_staging *staging, const wp_state *state);

/* Returns the pages of a range that turned out not to be needed. */
void wp_staging_drop(const wp_staging *staging, char *start, uint64_t size_bytes);

void wp_staging_free(wp_staging *staging);

#endif
