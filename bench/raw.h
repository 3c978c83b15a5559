/* What the machine can do with no Waypost in the way. Each returns seconds, or exits on failure. */
#ifndef WP_BENCH_RAW_H
#define WP_BENCH_RAW_H

#include <stddef.h>

double raw_now(void);

/* Touched, block-aligned memory in huge pages. */
void *raw_allocate(size_t size);
void raw_free(void *memory, size_t size);

/* memcpy, split evenly over all usable processors. */
double raw_copy(void *target, const void *source, size_t size);

/* A new file: fallocate, direct writes of 4 MiB on `threads` threads, fsync. */
double raw_write(const char *path, const void *source, size_t size, int threads);

/* Direct reads of 4 MiB on `threads` threads. */
double raw_read(const char *path, void *target, size_t size, int threads);

#endif
