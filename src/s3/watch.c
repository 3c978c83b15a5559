#include "s3/watch.h"

#include "base/error.h"

wp_watch wp_watch_from(const wp_io *io) {
    return io ? (wp_watch){.progress = io->progress, .context = io->context} : (wp_watch){0};
}

wp_status wp_watch_poll(const wp_watch *watch, wp_error *error) {
    if ((watch->deadline_ns && wp_clock_steady_ns() >= watch->deadline_ns) ||
        (watch->progress &&
         !watch->progress(watch->context, watch->done_bytes, watch->total_bytes))) {
        return WP_FAIL(error, WP_CANCELLED, "Interrupted.");
    }
    return WP_OK;
}

wp_status wp_watch_sleep(const wp_watch *watch, int64_t duration_ns, wp_error *error) {
    int64_t end_ns = wp_clock_steady_ns() + duration_ns;
    for (int64_t left_ns = duration_ns; left_ns > 0; left_ns = end_ns - wp_clock_steady_ns()) {
        WP_TRY(wp_watch_poll(watch, error));
        wp_clock_sleep(left_ns < WP_WATCH_INTERVAL_NS ? left_ns : WP_WATCH_INTERVAL_NS);
    }
    return WP_OK;
}
