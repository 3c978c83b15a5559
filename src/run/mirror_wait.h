/* Waiting for a mirror on the caller's thread. The wait lasts as long as bytes move, but a mirror
 * that has fallen silent holds neither a job that is told to stop nor one that is ending. */
#ifndef WP_RUN_MIRROR_WAIT_H
#define WP_RUN_MIRROR_WAIT_H

#include "run/config.h"

typedef struct wp_mirror_wait_state {
    const wp_config *config;
    unsigned signals; /* that had come when it began */
    int64_t limit_ns; /* of silence */
    uint64_t activity;
    int64_t heard_ns;
    int64_t gave_up_ns; /* the silence after which it did, or 0 */
} wp_mirror_wait_state;

wp_mirror_wait_state wp_mirror_wait_begin(const wp_config *config);
/* A wp_io's progress function, with the state as its context. It also hands messages on. */
bool wp_mirror_wait_poll(void *context, uint64_t done_bytes, uint64_t total_bytes);
/* On every rank, until `commit` is uploaded. `orderly` says that all ranks are ending together. */
wp_status wp_mirror_await_last_upload(const wp_config *config, bool orderly, uint64_t commit,
                                      wp_error *error);

#endif
