#include "os/parallel.h"

#include "base/checked.h"
#include "base/error.h"
#include "os/cpus.h"

#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>

/* Memory bandwidth and disk queues are full well before these counts. */
enum { MEMORY_THREADS = 16, DISK_THREADS = 8, MAX_THREADS = 64 };
enum { BLOCK_BYTES = 4096, HUGE_PAGE_BYTES = 2 << 20 };

typedef struct team {
    const wp_work *work;
    atomic_size_t next;
    pthread_mutex_t mutex;
    size_t failed_index;
    wp_error error;
} team;

wp_status wp_progress_poll(wp_progress *progress, wp_error *error) {
    const wp_io *io = progress ? progress->io : NULL;
    if (io && io->progress &&
        !io->progress(io->context, wp_min(progress->done_bytes, progress->total_bytes),
                      progress->total_bytes)) {
        return WP_FAIL(error, WP_CANCELLED, "Interrupted.");
    }
    return WP_OK;
}

static void take_tasks(team *shared, void *scratch, wp_progress *progress) {
    const wp_work *work = shared->work;
    wp_error error;
    for (size_t index; (index = shared->next++) < work->count;) {
        wp_status status = work->task(work->context, index, scratch, &error);
        if (status == WP_OK) {
            status = wp_progress_poll(progress, &error);
        }
        if (status != WP_OK) {
            shared->next = work->count;
            pthread_mutex_lock(&shared->mutex);
            if (index < shared->failed_index) {
                shared->failed_index = index;
                shared->error = error;
                shared->error.status = status;
            }
            pthread_mutex_unlock(&shared->mutex);
        }
    }
}

/* In huge pages, a direct transfer is one segment and not a thousand, and takes half the time. */
void *wp_io_memory_allocate(size_t size_bytes) {
    size_t alignment = size_bytes >= HUGE_PAGE_BYTES ? HUGE_PAGE_BYTES : BLOCK_BYTES;
    void *memory = aligned_alloc(alignment, wp_round_up(size_bytes, alignment));
    if (memory && alignment == HUGE_PAGE_BYTES) {
        (void)madvise(memory, wp_round_down(size_bytes, HUGE_PAGE_BYTES), MADV_HUGEPAGE);
    }
    return memory;
}

static bool allocate_scratch(const wp_work *work, void **scratch) {
    *scratch = work->scratch_bytes ? wp_io_memory_allocate(work->scratch_bytes) : NULL;
    return *scratch || !work->scratch_bytes;
}

static void *helper_main(void *argument) {
    team *shared = argument;
    void *scratch = NULL;
    if (allocate_scratch(shared->work, &scratch)) {
        take_tasks(shared, scratch, NULL);
    }
    free(scratch);
    if (shared->work->progress) {
        shared->work->progress->processor_ns += wp_clock_thread_ns();
    }
    return NULL;
}

wp_status wp_parallel(const wp_work *work, wp_error *error) {
    void *scratch = NULL;
    if (work->count == 0) {
        return WP_OK;
    }
    if (!allocate_scratch(work, &scratch)) {
        return WP_OUT_OF_MEMORY(error);
    }
    team shared = {.work = work, .mutex = PTHREAD_MUTEX_INITIALIZER, .failed_index = SIZE_MAX};
    pthread_t helpers[MAX_THREADS];
    size_t wanted = wp_min(wp_min((size_t)work->threads, MAX_THREADS), work->count);
    size_t started = 0;
    while (started + 1 < wanted && wp_thread_start(&helpers[started], helper_main, &shared)) {
        started++;
    }
    take_tasks(&shared, scratch, work->progress);
    while (started > 0) {
        pthread_join(helpers[--started], NULL);
    }
    free(scratch);
    return shared.failed_index == SIZE_MAX ? WP_OK : wp_error_copy(error, &shared.error);
}

int wp_threads_for_memory(const wp_io *io) {
    return io && io->threads > 0 ? io->threads : (int)wp_min(wp_cpus_usable(), MEMORY_THREADS);
}

int wp_threads_for_disk(const wp_io *io) {
    return io && io->threads > 0 ? io->threads : (int)wp_min(4 * wp_cpus_usable(), DISK_THREADS);
}

bool wp_thread_start(pthread_t *thread, void *(*main)(void *), void *argument) {
    sigset_t blocked;
    sigset_t before;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGSEGV);
    sigdelset(&blocked, SIGBUS);
    pthread_sigmask(SIG_BLOCK, &blocked, &before);
    bool started = pthread_create(thread, NULL, main, argument) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return started;
}

static int64_t read_clock(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * WP_SECOND_NS + now.tv_nsec;
}

void wp_gate_raise(wp_gate *gate, uint64_t level) {
    pthread_mutex_lock(&gate->mutex);
    gate->level = level;
    pthread_cond_broadcast(&gate->raised);
    pthread_mutex_unlock(&gate->mutex);
}

void wp_gate_wait(wp_gate *gate, uint64_t level) {
    pthread_mutex_lock(&gate->mutex);
    while (gate->level < level) {
        pthread_cond_wait(&gate->raised, &gate->mutex);
    }
    pthread_mutex_unlock(&gate->mutex);
}

int64_t wp_clock_wall_ns(void) {
    return read_clock(CLOCK_REALTIME);
}

int64_t wp_clock_steady_ns(void) {
    return read_clock(CLOCK_MONOTONIC);
}

int64_t wp_clock_thread_ns(void) {
    return read_clock(CLOCK_THREAD_CPUTIME_ID);
}

void wp_clock_sleep(int64_t duration_ns) {
    struct timespec duration = {duration_ns / WP_SECOND_NS, duration_ns % WP_SECOND_NS};
    nanosleep(&duration, NULL);
}
