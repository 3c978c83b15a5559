/* Waiting that the caller can interrupt. */
#ifndef WP_S3_WATCH_H
#define WP_S3_WATCH_H

#include "os/parallel.h"

/* No wait lasts longer than this without a call of wp_watch_poll. */
#define WP_WATCH_INTERVAL_MS 50
#define WP_WATCH_INTERVAL_NS (WP_WATCH_INTERVAL_MS * INT64_C(1000000))

/* Belongs to one thread. */
typedef struct wp_watch {
    bool (*progress)(void *context, uint64_t done_bytes, uint64_t total_bytes); /* may be NULL */
    void *context;
    uint64_t done_bytes;
    uint64_t total_bytes;
    int64_t deadline_ns; /* by wp_clock_steady_ns; 0 for none */
} wp_watch;

wp_watch wp_watch_from(const wp_io *io);

/* WP_CANCELLED if the callback asks to stop or the deadline has passed. */
wp_status wp_watch_poll(const wp_watch *watch, wp_error *error);
wp_status wp_watch_sleep(const wp_watch *watch, int64_t duration_ns, wp_error *error);

#endif
