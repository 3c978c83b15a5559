#include "ranks/agreement.h"

#include "base/error.h"
#include "os/parallel.h"

#include <inttypes.h>
#include <stdlib.h>

#define DEFAULT_TIMEOUT_NS (600 * WP_SECOND_NS)
#define COLLECTIVE_ADVICE                                                                          \
    " Every rank must open, advance, save, wait, restore and close a run together, also where "    \
    "only rank 0 logs or evaluates."

typedef struct wp_word {
    int32_t call;
    int32_t status;
    int64_t step;
    wp_agreement agreement;
} word;

static const char *const call_names[] = {"open", "resume",  "advance", "save",
                                         "wait", "restore", "close"};

wp_status wp_ranks_init(wp_ranks *ranks, const wp_group *group, wp_error *error) {
    wp_group *own = &ranks->group;
    WP_TRY(wp_options_copy(own, sizeof *own, group, "wp_group", error));
    own->world_size = own->world_size ? own->world_size : 1;
    own->timeout_ns = own->timeout_ns > 0 ? own->timeout_ns : DEFAULT_TIMEOUT_NS;
    if (own->rank < 0 || own->rank >= own->world_size) {
        return WP_FAIL(error, WP_INVALID, "There is no rank %d among %d.", own->rank,
                       own->world_size);
    }
    if (own->world_size > 1 && (!own->all_gather || !own->vote_start != !own->vote_finish)) {
        return WP_FAIL(error, WP_INVALID,
                       "A group needs all_gather, and both of its vote callbacks or neither.");
    }
    ranks->on_this_machine = ranks->node_count = 1;
    ranks->keepers = calloc((size_t)own->world_size, sizeof(int));
    ranks->words = calloc((size_t)own->world_size, sizeof(word));
    return ranks->words && ranks->keepers ? WP_OK : WP_OUT_OF_MEMORY(error);
}

void wp_ranks_free(wp_ranks *ranks) {
    free(ranks->words);
    free(ranks->keepers);
}

static wp_status check_unbroken(const wp_ranks *ranks, wp_error *error) {
    return ranks->broken ? WP_FAIL(error, WP_TIMEOUT,
                                   "The ranks lost touch earlier, so this run cannot go on. "
                                   "Restart the job to resume from its last checkpoint.")
                         : WP_OK;
}

wp_status wp_ranks_gather(wp_ranks *ranks, const void *mine, void *all, size_t size,
                          wp_error *error) {
    WP_TRY(check_unbroken(ranks, error));
    if (ranks->group.world_size == 1) {
        memcpy(all, mine, size);
        return WP_OK;
    }
    wp_status status = ranks->group.all_gather(ranks->group.context, mine, all, size, error);
    ranks->broken = status != WP_OK;
    if (status == WP_TIMEOUT) {
        wp_error_append(error, COLLECTIVE_ADVICE);
    }
    return status;
}

/* A failure's message travels through the room for the words, a slice at a time. */
static wp_status spread_failure(wp_ranks *ranks, int failed, wp_status mine, wp_error *error) {
    wp_error theirs = {.status = (wp_status)ranks->words[failed].status,
                       .system_error = (int)ranks->words[failed].agreement.highest};
    wp_error problem;
    for (size_t at = 0; at + sizeof(word) < sizeof theirs.message; at += sizeof(word)) {
        char slice[sizeof(word)] = {0};
        if (ranks->group.rank == failed) {
            memcpy(slice, error->message + at, strnlen(error->message + at, sizeof slice));
        }
        if (wp_ranks_gather(ranks, slice, ranks->words, sizeof slice, &problem) != WP_OK) {
            return mine != WP_OK ? mine : wp_error_copy(error, &problem);
        }
        memcpy(theirs.message + at, &ranks->words[failed], sizeof slice);
        if (memchr(theirs.message + at, '\0', sizeof slice)) {
            break;
        }
    }
    if (ranks->group.rank != failed) {
        wp_error_copy(error, &theirs);
        wp_error_prepend(error, "On rank %d: ", failed);
    }
    return theirs.status;
}

static wp_status check_in_step(wp_ranks *ranks, wp_error *error) {
    const word *first = &ranks->words[0];
    for (int rank = 1; rank < ranks->group.world_size; rank++) {
        const word *other = &ranks->words[rank];
        if (other->call != first->call || other->step != first->step) {
            ranks->broken = true;
            return WP_FAIL(error, WP_INVALID,
                           "The ranks are out of step: rank 0 called %s at step %" PRId64
                           ", and rank %d called %s at step %" PRId64 "." COLLECTIVE_ADVICE,
                           call_names[(size_t)first->call % WP_COUNT(call_names)], first->step,
                           rank, call_names[(size_t)other->call % WP_COUNT(call_names)],
                           other->step);
        }
    }
    return WP_OK;
}

wp_status wp_ranks_agree(wp_ranks *ranks, wp_call call, int64_t step, wp_status status,
                         wp_agreement *agreement, wp_error *error) {
    wp_agreement unused = {0};
    wp_error problem;
    agreement = agreement ? agreement : &unused;
    word mine = {call, status, step, *agreement};
    agreement->shared[0] = agreement->shared[1] = 1;
    if (ranks->group.world_size == 1) {
        return status;
    }
    if (status != WP_OK) {
        mine.agreement.highest = (uint64_t)error->system_error;
    }
    if (wp_ranks_gather(ranks, &mine, ranks->words, sizeof mine, &problem) != WP_OK ||
        check_in_step(ranks, &problem) != WP_OK) {
        return status != WP_OK && status != WP_CORRUPT ? status : wp_error_copy(error, &problem);
    }
    int failed = -1;
    agreement->sum = 0;
    memcpy(agreement->leader, ranks->words[0].agreement.leader, sizeof agreement->leader);
    for (int rank = 0; rank < ranks->group.world_size; rank++) {
        const word *other = &ranks->words[rank];
        agreement->highest = wp_max(agreement->highest, other->agreement.highest);
        agreement->sum += other->agreement.sum;
        agreement->shared[0] &= other->agreement.shared[0] == mine.agreement.shared[0];
        agreement->shared[1] &= other->agreement.shared[1] == mine.agreement.shared[1];
        if (other->status != WP_OK && (failed < 0 || ranks->words[failed].status == WP_CORRUPT)) {
            failed = rank;
        }
    }
    return failed < 0 ? WP_OK : spread_failure(ranks, failed, status, error);
}

const wp_agreement *wp_ranks_said(const wp_ranks *ranks, int rank) {
    return &ranks->words[rank].agreement;
}

wp_status wp_ranks_count_votes(wp_ranks *ranks, int32_t *highest, wp_error *error) {
    *highest = 0;
    WP_TRY(check_unbroken(ranks, error));
    if (!ranks->vote_open) {
        return WP_OK;
    }
    ranks->vote_open = false;
    wp_status status = ranks->group.vote_finish(ranks->group.context, highest, error);
    ranks->broken = status != WP_OK;
    if (status == WP_TIMEOUT) {
        wp_error_append(error, COLLECTIVE_ADVICE);
    }
    return status;
}

wp_status wp_ranks_vote(wp_ranks *ranks, int32_t vote, wp_error *error) {
    if (!ranks->group.vote_start || ranks->broken) {
        return WP_OK;
    }
    wp_status status = ranks->group.vote_start(ranks->group.context, vote, error);
    ranks->vote_open = status == WP_OK;
    ranks->broken = status != WP_OK;
    return status;
}
