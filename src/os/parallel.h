/* Work on several threads. Threads live for one call, so nothing is left to go wrong in a fork. */
#ifndef WP_OS_PARALLEL_H
#define WP_OS_PARALLEL_H

#include "waypost.h"

#include <pthread.h>
#include <stdatomic.h>

/* No wait lasts longer than this without a call of wp_progress_poll. */
#define WP_POLL_INTERVAL_NS (WP_SECOND_NS / 20)

/* Counts finished bytes from any thread, and reports them on the calling one. */
typedef struct wp_progress {
    const wp_io *io; /* may be NULL */
    uint64_t total_bytes;
    atomic_uint_fast64_t done_bytes;
    atomic_int_fast64_t processor_ns; /* used by the threads that wp_parallel started */
} wp_progress;

/* WP_CANCELLED if the user asks to stop. `progress` may be NULL. */
wp_status wp_progress_poll(wp_progress *progress, wp_error *error);
wp_status wp_progress_sleep(wp_progress *progress, int64_t duration_ns, wp_error *error);

/* `scratch` belongs to the thread that runs the task, and is aligned for direct I/O. */
typedef wp_status (*wp_task_fn)(void *context, size_t index, void *scratch, wp_error *error);

typedef struct wp_work {
    wp_task_fn task;
    void *context;
    size_t count;
    int threads; /* at most, the calling one included */
    size_t scratch_bytes;
    wp_progress *progress;
} wp_work;

/* Runs the tasks, roughly in order, until one fails. Of several failures it returns the first in
 * that order. If threads or their scratch cannot be had, it goes on with fewer. */
wp_status wp_parallel(const wp_work *work, wp_error *error);
/* The same for tasks that wait for a network. The calling thread takes none, and only polls. A task
 * may poll `progress` too, and so hears of an interruption or of the first failure in time. */
wp_status wp_parallel_waiting(const wp_work *work, wp_error *error);

/* Memory that is aligned for direct I/O, or NULL. It is the caller's to free(). */
void *wp_io_memory_allocate(size_t size_bytes);

/* A level that one thread raises and others wait for. */
typedef struct wp_gate {
    pthread_mutex_t mutex;
    pthread_cond_t raised;
    atomic_uint_fast64_t level;
} wp_gate;

#define WP_GATE_CLOSED                                                                             \
    { PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, 0 }
#define WP_GATE_OPEN UINT64_MAX

/* Waits on a condition for at most that long, whatever happens to the time of day. */
void wp_condition_wait(pthread_cond_t *condition, pthread_mutex_t *mutex, int64_t duration_ns);

void wp_gate_raise(wp_gate *gate, uint64_t level);
void wp_gate_wait(wp_gate *gate, uint64_t level);

/* Thread counts for work that waits for memory, and for work that waits for a disk. */
int wp_threads_for_memory(const wp_io *io);
int wp_threads_for_disk(const wp_io *io);

/* Starts a thread with signals blocked, so that the program's handlers run on its own threads. */
bool wp_thread_start(pthread_t *thread, void *(*main)(void *), void *argument);

int64_t wp_clock_wall_ns(void);
int64_t wp_clock_steady_ns(void);
int64_t wp_clock_thread_ns(void);
void wp_clock_sleep(int64_t duration_ns);

#endif
