/* Agreement among ranks, on the callers' threads. With one rank, each call only echoes its input.
 */
#ifndef WP_RANKS_AGREEMENT_H
#define WP_RANKS_AGREEMENT_H

#include "checkpoint/packing.h"

typedef struct wp_ranks {
    wp_group group;
    struct wp_word *words; /* room for one from each rank, so that agreeing never allocates */
    bool broken;           /* the ranks are out of step for good */
    bool vote_open;
    int on_this_machine;
    uint64_t token; /* tells this job from earlier ones */
    /* A node is the ranks that see one folder. The lowest of them is its keeper. */
    int *keepers; /* each rank's */
    int node_count;
} wp_ranks;

/* What the ranks are doing, so that a call that only some of them make is found at once. */
typedef enum wp_call {
    WP_CALL_OPEN,
    WP_CALL_RESUME,
    WP_CALL_ADVANCE,
    WP_CALL_SAVE,
    WP_CALL_WAIT,
    WP_CALL_RESTORE,
    WP_CALL_CLOSE
} wp_call;

/* Each rank fills it in, and gets the outcome back in it. */
typedef struct wp_agreement {
    uint64_t leader[2]; /* rank 0's */
    uint64_t highest;
    uint64_t sum;
    uint64_t shared[2]; /* becomes 1 if all ranks gave the same value, else 0 */
} wp_agreement;

wp_status wp_ranks_init(wp_ranks *ranks, const wp_group *group, wp_error *error);
void wp_ranks_free(wp_ranks *ranks);

static inline bool wp_ranks_lead(const wp_ranks *ranks) {
    return ranks->group.rank == 0;
}

/* All ranks get the same status back: the gravest that any passed in, with its message. WP_CORRUPT
 * is the mildest, since a run can fall back from it. `error` is not NULL; `agreement` may be. */
wp_status wp_ranks_agree(wp_ranks *ranks, wp_call call, int64_t step, wp_status status,
                         wp_agreement *agreement, wp_error *error);

wp_status wp_ranks_gather(wp_ranks *ranks, const void *mine, void *all, size_t size_bytes,
                          wp_error *error);

/* What one of several ranks gave to the last agreement, if that succeeded. */
const wp_agreement *wp_ranks_said(const wp_ranks *ranks, int rank);

/* Agrees on `status`, finds which tensors are equal on all ranks, and spreads those over them. */
wp_status wp_ranks_share(wp_ranks *ranks, wp_call call, int64_t step, wp_status status,
                         wp_packing *packing, const wp_io *io, wp_error *error);

/* The result of the vote begun a step ago, or 0. By now training's own collectives have carried
 * every rank past it, so this does not wait. */
wp_status wp_ranks_count_votes(wp_ranks *ranks, int32_t *highest, wp_error *error);
wp_status wp_ranks_vote(wp_ranks *ranks, int32_t vote, wp_error *error);

#endif
