#include "raw.h"

#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum { REQUEST_BYTES = 4 << 20, BLOCK_BYTES = 4096, MAX_THREADS = 256 };

typedef struct job {
    char *target;       /* NULL to write to the file */
    const char *source; /* NULL to read from it */
    int fd;
    size_t size;
    size_t step;
    atomic_size_t next;
} job;

static void require(int fine, const char *what) {
    if (!fine) {
        perror(what);
        exit(1);
    }
}

double raw_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

void *raw_allocate(size_t size) {
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(memory != MAP_FAILED, "mmap");
    (void)madvise(memory, size, MADV_HUGEPAGE);
    (void)madvise(memory, size, MADV_DONTFORK);
    return memset(memory, 1, size);
}

void raw_free(void *memory, size_t size) {
    munmap(memory, size);
}

static void *work(void *argument) {
    job *task = argument;
    for (size_t at; (at = atomic_fetch_add(&task->next, task->step)) < task->size;) {
        size_t size = task->size - at < task->step ? task->size - at : task->step;
        if (task->target && task->source) {
            memcpy(task->target + at, task->source + at, size);
        } else if (task->source) {
            require(pwrite(task->fd, task->source + at, size, (off_t)at) == (ssize_t)size, "write");
        } else {
            require(pread(task->fd, task->target + at, size, (off_t)at) == (ssize_t)size, "read");
        }
    }
    return NULL;
}

static void run(job *task, int threads) {
    pthread_t others[MAX_THREADS];
    int count = threads < MAX_THREADS ? threads - 1 : MAX_THREADS;
    for (int i = 0; i < count; i++) {
        require(pthread_create(&others[i], NULL, work, task) == 0, "pthread_create");
    }
    work(task);
    for (int i = 0; i < count; i++) {
        pthread_join(others[i], NULL);
    }
}

double raw_copy(void *target, const void *source, size_t size) {
    cpu_set_t allowed;
    require(sched_getaffinity(0, sizeof allowed, &allowed) == 0, "sched_getaffinity");
    int threads = CPU_COUNT(&allowed);
    double start = raw_now();
    run(&(job){target, source, -1, size, size / (size_t)threads + 1, 0}, threads);
    return raw_now() - start;
}

double raw_write(const char *path, const void *source, size_t size, int threads) {
    size -= size % BLOCK_BYTES;
    double start = raw_now();
    int fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_DIRECT, 0666);
    require(fd >= 0 && fallocate(fd, 0, 0, (off_t)size) == 0, path);
    run(&(job){NULL, source, fd, size, REQUEST_BYTES, 0}, threads);
    require(fsync(fd) == 0 && close(fd) == 0, path);
    return raw_now() - start;
}

double raw_read(const char *path, void *target, size_t size, int threads) {
    double start = raw_now();
    int fd = open(path, O_RDONLY | O_DIRECT);
    require(fd >= 0, path);
    run(&(job){target, NULL, fd, size - size % BLOCK_BYTES, REQUEST_BYTES, 0}, threads);
    close(fd);
    return raw_now() - start;
}
