#include "checkpoint/lease.h"

#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

#define RENEWAL_NS (WP_LEASE_NS / 12)
#define MARK_POLL_NS (WP_SECOND_NS / 200)

struct wp_lease {
    wp_path directory;
    wp_path path;
    pthread_t thread;
    int64_t stale_mark_ns; /* the time of a mark that was waited for in vain */

    pthread_mutex_t mutex; /* guards the rest */
    pthread_cond_t changed;
    bool closing;
    bool has_claim;
    wp_claim claim;
    wp_lock *lock;
};

/* One that was silent for too long has been taken for dead, and its file removed. */
static wp_status renew(wp_lease *lease, wp_error *error) {
    if (lease->lock && !wp_lock_is_in_place(lease->lock)) {
        wp_lock_release(lease->lock);
        lease->lock = NULL;
    }
    WP_TRY(lease->lock ? WP_OK : wp_lock_wait(lease->path.text, &lease->lock, error));
    const wp_lease_text record = wp_lease_format(&lease->claim, wp_lock_is_real(lease->lock));
    wp_status status = wp_lock_store(lease->lock, record.text, sizeof record.text, error);
    if (status != WP_OK) {
        /* On a network file system, the handle of a file that was removed is of no more use. */
        wp_lock_release(lease->lock);
        lease->lock = NULL;
    }
    return status;
}

static void *keep_renewing(void *context) {
    wp_lease *lease = context;
    pthread_mutex_lock(&lease->mutex);
    while (!lease->closing) {
        wp_condition_wait(&lease->changed, &lease->mutex, RENEWAL_NS);
        if (lease->has_claim && !lease->closing) {
            (void)renew(lease, NULL);
        }
    }
    pthread_mutex_unlock(&lease->mutex);
    return NULL;
}

wp_status wp_lease_open(const char *directory, wp_lease **out, wp_error *error) {
    wp_status status = WP_OK;
    wp_lease *lease = malloc(sizeof *lease);
    WP_TRY(lease ? WP_OK : WP_OUT_OF_MEMORY(error));
    *lease = (wp_lease){.mutex = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};
    const int64_t facts[] = {wp_clock_wall_ns(), wp_clock_steady_ns(), getpid(), (intptr_t)lease};
    WP_CHECK(wp_path_format(&lease->directory, error, "%s", directory));
    WP_CHECK(wp_path_format(&lease->path, error, "%s/" WP_LEASE_PREFIX "%016" PRIx64, directory,
                            wp_hash_word(wp_hash_bytes(facts, sizeof facts))));
    if (wp_thread_start(&lease->thread, keep_renewing, lease)) {
        *out = lease;
        return WP_OK;
    }
    status = WP_FAIL(error, WP_NO_MEMORY, "Could not start a thread.");
done:
    free(lease);
    return status;
}

wp_status wp_lease_claim(wp_lease *lease, wp_claim claim, wp_error *error) {
    pthread_mutex_lock(&lease->mutex);
    bool stands = lease->lock && memcmp(&lease->claim, &claim, sizeof claim) == 0 &&
                  wp_lock_is_in_place(lease->lock);
    lease->claim = claim;
    lease->has_claim = true;
    wp_status status = stands ? WP_OK : renew(lease, error);
    pthread_mutex_unlock(&lease->mutex);
    return status;
}

static bool may_be_pruning(const char *directory) {
    wp_holder holder;
    return wp_lock_find_holder(directory, &holder, &(uint64_t){0}, NULL) != WP_OK ||
           holder.state == WP_HOLDER_LIVE || holder.state == WP_HOLDER_UNSURE;
}

/* A later mark than the first was put up after the claim. */
wp_status wp_lease_await_pruning(wp_lease *lease, wp_progress *progress, wp_error *error) {
    const char *directory = lease->directory.text;
    int64_t began_ns = wp_clock_steady_ns();
    wp_path_facts first;
    WP_TRY(wp_path_inspect_in(directory, WP_PRUNING_MARK_NAME, &first, error));
    wp_path_facts mark = first;
    while (mark.kind == WP_PATH_FILE && mark.modified_ns == first.modified_ns &&
           mark.modified_ns != lease->stale_mark_ns && may_be_pruning(directory)) {
        if (wp_clock_steady_ns() - began_ns > WP_LEASE_NS) {
            lease->stale_mark_ns = mark.modified_ns;
        }
        WP_TRY(wp_progress_sleep(progress, MARK_POLL_NS, error));
        WP_TRY(wp_path_inspect_in(directory, WP_PRUNING_MARK_NAME, &mark, error));
    }
    return WP_OK;
}

void wp_lease_close(wp_lease *lease) {
    if (!lease) {
        return;
    }
    pthread_mutex_lock(&lease->mutex);
    lease->closing = true;
    pthread_cond_signal(&lease->changed);
    pthread_mutex_unlock(&lease->mutex);
    pthread_join(lease->thread, NULL);
    wp_lock_release(lease->lock);
    (void)wp_path_remove(lease->path.text, NULL);
    free(lease);
}
