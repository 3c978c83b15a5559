#include "support/team.h"

#include "support/test.h"

#include <pthread.h>
#include <string.h>

/* No rank gets two rounds ahead of another, so two slots each are enough. */
enum { SLOTS = 2, GATHER_BYTES = (1 << 20) + 4096 };

team_member team[TEAM_MAX];

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static char offers[SLOTS][TEAM_MAX][GATHER_BYTES];
static int32_t votes[SLOTS][TEAM_MAX];
static bool gone[TEAM_MAX];
static wp_status (*rank_body)(team_member *self);

static wp_status await_all(const team_member *self, bool voting, wp_error *error) {
    for (int rank = 0; rank < self->size; rank++) {
        while (voting ? team[rank].votes < self->votes : team[rank].gathers < self->gathers) {
            if (gone[rank]) {
                return wp_error_set(error, WP_TIMEOUT, "A peer hung up.");
            }
            pthread_cond_wait(&changed, &mutex);
        }
    }
    return WP_OK;
}

static wp_status all_gather(void *context, const void *mine, void *all, size_t size,
                            wp_error *error) {
    team_member *self = context;
    if (size > GATHER_BYTES) {
        return wp_error_set(error, WP_INVALID, "The test's group cannot gather %zu bytes.", size);
    }
    pthread_mutex_lock(&mutex);
    long slot = ++self->gathers % SLOTS;
    memcpy(offers[slot][self->rank], mine, size);
    pthread_cond_broadcast(&changed);
    wp_status status = await_all(self, false, error);
    for (int rank = 0; rank < self->size; rank++) {
        memcpy((char *)all + (size_t)rank * size, offers[slot][rank], size);
    }
    pthread_mutex_unlock(&mutex);
    return status;
}

static wp_status vote_start(void *context, int32_t vote, wp_error *error) {
    team_member *self = context;
    (void)error;
    pthread_mutex_lock(&mutex);
    votes[++self->votes % SLOTS][self->rank] = vote;
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&mutex);
    return WP_OK;
}

static wp_status vote_finish(void *context, int32_t *highest, wp_error *error) {
    const team_member *self = context;
    pthread_mutex_lock(&mutex);
    wp_status status = await_all(self, true, error);
    *highest = 0;
    for (int rank = 0; rank < self->size; rank++) {
        int32_t vote = votes[self->votes % SLOTS][rank];
        *highest = vote > *highest ? vote : *highest;
    }
    pthread_mutex_unlock(&mutex);
    return status;
}

static void *rank_main(void *argument) {
    team_member *self = argument;
    self->status = rank_body(self);
    pthread_mutex_lock(&mutex);
    gone[self->rank] = true;
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&mutex);
    return NULL;
}

void team_run(int size, wp_status (*body)(team_member *self)) {
    pthread_t threads[TEAM_MAX];
    rank_body = body;
    for (int rank = 0; rank < size; rank++) {
        wp_group group = {sizeof group, rank,       size,        &team[rank],
                          all_gather,   vote_start, vote_finish, .timeout_ns = 0};
        team[rank] = (team_member){rank, size, .group = group};
        gone[rank] = false;
    }
    for (int rank = 0; rank < size; rank++) {
        assert_int_equal(pthread_create(&threads[rank], NULL, rank_main, &team[rank]), 0);
    }
    for (int rank = 0; rank < size; rank++) {
        assert_int_equal(pthread_join(threads[rank], NULL), 0);
    }
}
