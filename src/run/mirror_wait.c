#include "run/mirror_wait.h"

#include "base/checked.h"
#include "base/error.h"
#include "os/signals.h"
#include "s3/http.h"
#include "store/node.h"

#define SILENCE_AFTER_SIGNAL_NS (3 * WP_SECOND_NS)
#define SILENCE_AFTER_FAILURE_NS (15 * WP_SECOND_NS)
#define SILENCE_AT_CLOSE_NS (30 * WP_SECOND_NS)
/* The other ranks hear of rank 0's progress late. */
#define HEARSAY_NS (3 * WP_SECOND_NS)

static bool goes_on(wp_mirror_wait_state *wait, uint64_t activity) {
    int64_t now_ns = wp_clock_steady_ns();
    if (activity != wait->activity) {
        wait->activity = activity;
        wait->heard_ns = now_ns;
    }
    int64_t silent_ns = now_ns - wait->heard_ns;
    bool signalled = wp_signals_count() != wait->signals;
    if (silent_ns > wait->limit_ns || (signalled && silent_ns > SILENCE_AFTER_SIGNAL_NS)) {
        wait->gave_up_ns = silent_ns;
    }
    return !wait->gave_up_ns;
}

bool wp_mirror_wait_poll(void *context, uint64_t done_bytes, uint64_t total_bytes) {
    wp_mirror_wait_state *wait = context;
    const wp_config *config = wait->config;
    wp_config_deliver(config);
    return goes_on(wait, wp_http_activity() + done_bytes) &&
           (!config->io.progress ||
            config->io.progress(config->io.context, done_bytes, total_bytes));
}

wp_mirror_wait_state wp_mirror_wait_begin(const wp_config *config) {
    return (wp_mirror_wait_state){config, wp_signals_count(), INT64_MAX,
                                  .heard_ns = wp_clock_steady_ns()};
}

static wp_status await_own_upload(wp_mirror_wait_state *wait, wp_error *error) {
    const wp_io io = {sizeof io, .context = wait, .progress = wp_mirror_wait_poll};
    char duration[32];
    wp_status status = wp_mirror_wait(wait->config->mirror, &io, error);
    if (!wait->gave_up_ns) {
        return status;
    }
    return WP_FAIL(
        error, WP_STORAGE,
        "The mirror %s did not answer for %s, so the job ends without the last upload. The "
        "checkpoints are in %s, and %s can send them later.",
        wait->config->options.mirror,
        wp_duration_format((int64_t)wp_round_down(wait->gave_up_ns, WP_SECOND_NS), duration),
        wait->config->directory, wp_later_sender(wait->config->directory));
}

/* The upload needs this rank, and a launcher kills rank 0 as soon as another rank exits. After a
 * failure the ranks cannot use their group, and rank 0 may not be ending at all, so the others
 * follow its uploader on the board. */
static wp_status await_leader(wp_mirror_wait_state *wait, uint64_t commit, wp_error *error) {
    wp_share_uploader *uploader = wait->config->share_uploader;
    wp_progress progress = {.io = &wait->config->io};
    wait->limit_ns += HEARSAY_NS;
    for (;;) {
        const wp_upload_order order = wp_share_uploader_order(uploader);
        if (order.task == WP_TASK_END || order.settled_commit >= commit ||
            !goes_on(wait, order.activity + order.number)) {
            return WP_OK;
        }
        wp_share_uploader_alert(uploader);
        WP_TRY(wp_progress_sleep(&progress, WP_POLL_INTERVAL_NS, error));
    }
}

wp_status wp_mirror_await_last_upload(const wp_config *config, bool orderly, uint64_t commit,
                                      wp_error *error) {
    wp_mirror_wait_state wait = wp_mirror_wait_begin(config);
    wait.limit_ns = orderly ? SILENCE_AT_CLOSE_NS : SILENCE_AFTER_FAILURE_NS;
    if (!config->mirror) {
        return config->share_uploader
                   ? await_leader(&wait, orderly && commit ? UINT64_MAX : commit, error)
                   : WP_OK;
    }
    if (!orderly) {
        wp_mirror_expect_failure(config->mirror);
    }
    wp_status status = await_own_upload(&wait, error);
    if (orderly || status == WP_OK || status == WP_CANCELLED) {
        return status;
    }
    /* The failure that ends the job is the one to show. */
    wp_inbox_post(config->inbox, WP_WARNING, "%s", error->message);
    return WP_OK;
}
