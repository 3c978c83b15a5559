#include "os/parallel.h"

#include "base/checked.h"
#include "base/error.h"
#include "os/limits.h"

#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>

/* Memory bandwidth and disk queues are full well before these counts. */
enum { MEMORY_THREADS = 16, DISK_THREADS = 8, MAX_THREADS = 64 };
enum { BLOCK_BYTES = 4096, HUGE_PAGE_BYTES = 2 << 20, HELPER_STACK_BYTES = 1 << 20 };

typedef struct pool {
    const wp_work *work;
    bool waits;
    atomic_size_t next;
    atomic_size_t failed_index;
    pthread_mutex_t mutex; /* guards the rest */
    pthread_cond_t helper_ended;
    size_t ended;
    wp_error error;
} pool;

typedef struct helper {
    pool *shared;
    pthread_t thread;
    void *scratch;
} helper;

/* The pool of a thread whose work waits. In a loaded library, a thread's first look at a
 * _Thread_local would allocate, which start_helper forbids. */
static pthread_key_t waiting_key;
static atomic_bool has_waiting_key;

static void create_waiting_key(void) {
    has_waiting_key = pthread_key_create(&waiting_key, NULL) == 0;
}

wp_status wp_progress_poll(wp_progress *progress, wp_error *error) {
    const pool *waiting_pool = has_waiting_key ? pthread_getspecific(waiting_key) : NULL;
    const wp_io *io = progress && !waiting_pool ? progress->io : NULL;
    if ((waiting_pool && waiting_pool->failed_index != SIZE_MAX) ||
        (io && io->progress &&
         !io->progress(io->context, wp_min(progress->done_bytes, progress->total_bytes),
                       progress->total_bytes))) {
        return WP_FAIL(error, WP_CANCELLED, "Interrupted.");
    }
    return WP_OK;
}

wp_status wp_progress_sleep(wp_progress *progress, int64_t duration_ns, wp_error *error) {
    int64_t end_ns = wp_clock_steady_ns() + duration_ns;
    for (int64_t left_ns = duration_ns; left_ns > 0; left_ns = end_ns - wp_clock_steady_ns()) {
        WP_TRY(wp_progress_poll(progress, error));
        wp_clock_sleep((int64_t)wp_min(left_ns, WP_POLL_INTERVAL_NS));
    }
    return WP_OK;
}

static void fail(pool *shared, size_t index, wp_status status, const wp_error *error) {
    shared->next = shared->work->count;
    pthread_mutex_lock(&shared->mutex);
    if (index < shared->failed_index) {
        shared->failed_index = shared->waits ? 0 : index;
        shared->error = *error;
        shared->error.status = status;
    }
    pthread_mutex_unlock(&shared->mutex);
}

static void take_tasks(pool *shared, void *scratch, wp_progress *progress) {
    const wp_work *work = shared->work;
    wp_error error;
    for (size_t index; (index = shared->next++) < work->count;) {
        wp_status status = work->task(work->context, index, scratch, &error);
        if (status == WP_OK) {
            status = wp_progress_poll(progress, &error);
        }
        if (status != WP_OK) {
            fail(shared, index, status, &error);
        }
    }
}

static void supervise(pool *shared, size_t helpers) {
    wp_error error;
    for (bool working = true; working;) {
        pthread_mutex_lock(&shared->mutex);
        if (shared->ended < helpers) {
            wp_condition_wait(&shared->helper_ended, &shared->mutex, WP_POLL_INTERVAL_NS);
        }
        working = shared->ended < helpers;
        pthread_mutex_unlock(&shared->mutex);
        if (shared->failed_index == SIZE_MAX &&
            wp_progress_poll(shared->work->progress, &error) != WP_OK) {
            fail(shared, 0, WP_CANCELLED, &error);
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
    const helper *self = argument;
    pool *shared = self->shared;
    if (shared->waits && pthread_setspecific(waiting_key, shared) != 0) {
        wp_error error;
        fail(shared, 0, WP_OUT_OF_MEMORY(&error), &error);
    }
    take_tasks(shared, self->scratch, NULL);
    if (shared->work->progress) {
        shared->work->progress->processor_ns += wp_clock_thread_ns();
    }
    pthread_mutex_lock(&shared->mutex);
    shared->ended++;
    pthread_cond_signal(&shared->helper_ended);
    pthread_mutex_unlock(&shared->mutex);
    return NULL;
}

static bool start_thread(pthread_t *thread, const pthread_attr_t *attributes, void *(*main)(void *),
                         void *argument) {
    sigset_t blocked;
    sigset_t before;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGSEGV);
    sigdelset(&blocked, SIGBUS);
    pthread_sigmask(SIG_BLOCK, &blocked, &before);
    bool started = pthread_create(thread, attributes, main, argument) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return started;
}

/* Under a limit on address space, helpers must take little of it. So their stacks are small, and
 * they allocate nothing themselves: glibc would set 64 MiB aside for each, for good. */
static bool start_helper(helper *self, pool *shared) {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    (void)pthread_attr_setstacksize(&attributes, HELPER_STACK_BYTES);
    self->shared = shared;
    bool started = allocate_scratch(shared->work, &self->scratch) &&
                   start_thread(&self->thread, &attributes, helper_main, self);
    pthread_attr_destroy(&attributes);
    if (!started) {
        free(self->scratch);
    }
    return started;
}

static wp_status run_pool(const wp_work *work, bool waits, wp_error *error) {
    void *scratch = NULL;
    if (work->count == 0) {
        return WP_OK;
    }
    if (!waits && !allocate_scratch(work, &scratch)) {
        return WP_OUT_OF_MEMORY(error);
    }
    pool shared = {work, waits, .failed_index = SIZE_MAX, .mutex = PTHREAD_MUTEX_INITIALIZER,
                   .helper_ended = PTHREAD_COND_INITIALIZER};
    helper helpers[MAX_THREADS];
    size_t wanted = wp_min(wp_min((size_t)work->threads, MAX_THREADS), work->count);
    size_t started = 0;
    while (started + !waits < wanted && start_helper(&helpers[started], &shared)) {
        started++;
    }
    if (!waits) {
        take_tasks(&shared, scratch, work->progress);
    } else if (started) {
        supervise(&shared, started);
    } else {
        return WP_OUT_OF_MEMORY(error);
    }
    while (started-- > 0) {
        pthread_join(helpers[started].thread, NULL);
        free(helpers[started].scratch);
    }
    free(scratch);
    return shared.failed_index == SIZE_MAX ? WP_OK : wp_error_copy(error, &shared.error);
}

wp_status wp_parallel(const wp_work *work, wp_error *error) {
    return run_pool(work, false, error);
}

wp_status wp_parallel_waiting(const wp_work *work, wp_error *error) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, create_waiting_key);
    return has_waiting_key ? run_pool(work, true, error) : WP_OUT_OF_MEMORY(error);
}

int wp_threads_for_memory(const wp_io *io) {
    return io && io->threads > 0 ? io->threads : (int)wp_min(wp_cpus_usable(), MEMORY_THREADS);
}

int wp_threads_for_disk(const wp_io *io) {
    return io && io->threads > 0 ? io->threads : (int)wp_min(4 * wp_cpus_usable(), DISK_THREADS);
}

bool wp_thread_start(pthread_t *thread, void *(*main)(void *), void *argument) {
    return start_thread(thread, NULL, main, argument);
}

void wp_condition_wait(pthread_cond_t *condition, pthread_mutex_t *mutex, int64_t duration_ns) {
#if __GLIBC_PREREQ(2, 30)
    int64_t end_ns = wp_clock_steady_ns() + duration_ns;
    const struct timespec end = {end_ns / WP_SECOND_NS, end_ns % WP_SECOND_NS};
    (void)pthread_cond_clockwait(condition, mutex, CLOCK_MONOTONIC, &end);
#else
    int64_t end_ns = wp_clock_wall_ns() + duration_ns;
    const struct timespec end = {end_ns / WP_SECOND_NS, end_ns % WP_SECOND_NS};
    (void)pthread_cond_timedwait(condition, mutex, &end);
#endif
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
