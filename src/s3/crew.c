#include "s3/crew.h"

#include "base/checked.h"
#include "base/error.h"

#include <time.h>

#define MAX_THREADS 64

typedef struct crew {
    wp_crew_task task;
    void *context;
    size_t count;
    atomic_size_t next;
    atomic_uint_fast64_t done_bytes;
    atomic_bool failed;
    wp_error failure; /* written by whoever sets `failed` */

    pthread_mutex_t lock;
    pthread_cond_t changed;
    size_t finished; /* threads */
} crew;

void wp_crew_condition_init(pthread_cond_t *condition) {
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(condition, &attributes);
    pthread_condattr_destroy(&attributes);
}

void wp_crew_wait(pthread_cond_t *condition, pthread_mutex_t *lock, int64_t duration_ns) {
    int64_t end_ns = wp_clock_steady_ns() + duration_ns;
    const struct timespec end = {end_ns / WP_SECOND_NS, end_ns % WP_SECOND_NS};
    (void)pthread_cond_timedwait(condition, lock, &end);
}

static void fail(crew *team, const wp_error *error) {
    if (!atomic_exchange(&team->failed, true)) {
        team->failure = *error;
    }
}

static bool none_failed(void *context, uint64_t done_bytes, uint64_t total_bytes) {
    (void)done_bytes;
    (void)total_bytes;
    return !((crew *)context)->failed;
}

static void *work(void *context) {
    crew *team = context;
    const wp_watch watch = {.progress = none_failed, .context = team};
    wp_error error;
    for (size_t index = 0; !team->failed && (index = team->next++) < team->count;) {
        uint64_t moved_bytes = 0;
        if (team->task(team->context, index, &watch, &moved_bytes, &error) == WP_OK) {
            team->done_bytes += moved_bytes;
        } else {
            fail(team, &error);
        }
    }
    pthread_mutex_lock(&team->lock);
    team->finished++;
    pthread_cond_signal(&team->changed);
    pthread_mutex_unlock(&team->lock);
    return NULL;
}

static void supervise(crew *team, size_t threads, wp_watch *watch) {
    wp_error error;
    for (bool working = true; working;) {
        pthread_mutex_lock(&team->lock);
        if (team->finished < threads) {
            wp_crew_wait(&team->changed, &team->lock, WP_WATCH_INTERVAL_NS);
        }
        working = team->finished < threads;
        pthread_mutex_unlock(&team->lock);
        watch->done_bytes = team->done_bytes;
        if (!team->failed && wp_watch_poll(watch, &error) != WP_OK) {
            fail(team, &error);
        }
    }
}

wp_status wp_crew_run(int threads, size_t count, wp_crew_task task, void *context, wp_watch *watch,
                      wp_error *error) {
    crew team = {.task = task, .context = context, .count = count, .done_bytes = watch->done_bytes};
    pthread_mutex_init(&team.lock, NULL);
    wp_crew_condition_init(&team.changed);
    pthread_t members[MAX_THREADS];
    size_t wanted = wp_min(wp_min((uint64_t)threads, MAX_THREADS), count);
    size_t started = 0;
    while (started < wanted && wp_thread_start(&members[started], work, &team)) {
        started++;
    }
    wp_status status = WP_OK;
    if (wanted && !started) {
        status = WP_FAIL(error, WP_NO_MEMORY, "Could not start a thread.");
    }
    if (started) {
        supervise(&team, started, watch);
        for (size_t i = 0; i < started; i++) {
            pthread_join(members[i], NULL);
        }
        status = team.failed ? wp_error_copy(error, &team.failure) : WP_OK;
    }
    pthread_cond_destroy(&team.changed);
    pthread_mutex_destroy(&team.lock);
    return status;
}
