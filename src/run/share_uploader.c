#include "run/share_uploader.h"

#include "base/error.h"
#include "run/share.h"
#include "s3/http.h"

#include <stdio.h>
#include <stdlib.h>

/* Verifying runs beside training, and need only outpace the network. */
#define VERIFY_THREADS 2

struct wp_share_uploader {
    wp_share_settings settings;
    wp_store_folder mirror;
    wp_error open_failure;
    pthread_t thread;
    atomic_bool closing;

    /* The thread's own. */
    wp_io io;       /* for the files; it keeps in touch with rank 0 meanwhile */
    wp_io board_io; /* for that */
    wp_upload_report report;
    int64_t next_beat_ns;

    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t changed;
    wp_upload_order order;
    int64_t news_ns;
    bool is_alerted; /* ever: before that, rank 0 has nothing to upload */
};

static bool is_open(void *context, uint64_t done_bytes, uint64_t total_bytes) {
    (void)done_bytes, (void)total_bytes;
    return !((wp_share_uploader *)context)->closing;
}

static wp_upload_order look(wp_share_uploader *uploader) {
    wp_upload_order order;
    wp_status status = wp_board_read_order(&uploader->settings.board, &order, &uploader->board_io);
    pthread_mutex_lock(&uploader->lock);
    if (status == WP_OK) {
        uploader->news_ns =
            order.number != uploader->order.number ? wp_clock_steady_ns() : uploader->news_ns;
        uploader->order = order;
    }
    order = uploader->order;
    pthread_mutex_unlock(&uploader->lock);
    return order;
}

static bool post_report(wp_share_uploader *uploader) {
    const wp_board *board = &uploader->settings.board;
    uploader->report.beat++;
    wp_status status = wp_board_post_report(board, &uploader->report, &uploader->board_io);
    uploader->next_beat_ns = wp_clock_steady_ns() + wp_board_pause_ns(board, INT64_MAX);
    return status == WP_OK;
}

/* The work ends if rank 0 has gone on without it. */
static bool go_on(void *context, uint64_t done_bytes, uint64_t total_bytes) {
    wp_share_uploader *uploader = context;
    (void)total_bytes;
    if (!uploader->closing && wp_clock_steady_ns() >= uploader->next_beat_ns) {
        uploader->report.activity = wp_http_activity() + done_bytes;
        (void)post_report(uploader);
        (void)look(uploader);
    }
    return !uploader->closing && wp_share_uploader_order(uploader).number == uploader->report.order;
}

/* Of a large manifest, a rank parses only its own part if that is all that it sends. */
static wp_status read_manifest(const wp_share *share, wp_task task, wp_manifest *out,
                               wp_error *error) {
    wp_status status = WP_OK;
    wp_buffer text = {0};
    wp_path label;
    WP_CHECK(wp_manifest_load(WP_LOCAL(share->folder), &label, &text, error));
    WP_CHECK(wp_manifest_read_for_rank(wp_buffer_string(&text), text.size, label.text, share->rank,
                                       0, out, error));
    if (task != WP_TASK_OWN_FILES || out->summary.about.world_size > share->world_size) {
        wp_manifest_free(out);
        status = wp_manifest_read(text.data, text.size, label.text, 0, out, error);
    }
done:
    wp_buffer_free(&text);
    return status;
}

/* Only then is it worth listing the mirror, for files that it can copy by itself. */
static bool may_be_unchanged(const wp_share_uploader *uploader, const wp_share *share) {
    bool any = uploader->settings.never_links;
    for (size_t i = 0; i < share->manifest->file_count; i++) {
        const wp_data_file *file = &share->manifest->files[i];
        any = any || (file->linked && file->rank % share->world_size == share->rank);
    }
    return any;
}

static wp_status send_files(wp_share_uploader *uploader, const wp_upload_order *order,
                            wp_error *error) {
    const wp_share_settings *settings = &uploader->settings;
    wp_status status = WP_OK;
    wp_task task = (wp_task)order->task;
    wp_inventory remote = {uploader->mirror, settings->say, settings->context,
                           .progress.io = &uploader->io};
    wp_manifest manifest = {0};
    wp_path folder;
    wp_share share = {folder.text, &manifest, settings->board.rank, settings->board.world_size,
                      .keepers = settings->board.keepers};
    WP_TRY(uploader->mirror.store ? WP_OK : wp_error_copy(error, &uploader->open_failure));
    WP_TRY(wp_path_join(&folder, settings->directory, order->checkpoint.text, error));
    WP_CHECK(read_manifest(&share, task, &manifest, error));
    WP_CHECK(may_be_unchanged(uploader, &share) ? wp_inventory_refresh(&remote, error) : WP_OK);
    status = wp_share_send(&share, task, &remote, &uploader->report.sent, error);
done:
    wp_manifest_free(&manifest);
    wp_inventory_free(&remote);
    return status;
}

static void obey(wp_share_uploader *uploader, const wp_upload_order *order) {
    wp_upload_report *report = &uploader->report;
    wp_error outcome;
    *report = (wp_upload_report){order->number, .beat = report->beat};
    const wp_board *board = &uploader->settings.board;
    bool has_work = order->task == WP_TASK_OWN_FILES || board->keepers[board->rank] == board->rank;
    report->status = has_work ? send_files(uploader, order, &outcome) : WP_OK;
    report->has_ended = true;
    (void)snprintf(report->message, sizeof report->message, "%.1000s",
                   report->status ? outcome.message : "");
}

static void pause_for_news(wp_share_uploader *uploader) {
    pthread_mutex_lock(&uploader->lock);
    int64_t looked_ns = wp_clock_steady_ns();
    while (!uploader->closing) {
        int64_t now_ns = wp_clock_steady_ns();
        int64_t left_ns = looked_ns - now_ns +
                          wp_board_pause_ns(&uploader->settings.board, now_ns - uploader->news_ns);
        if (!uploader->is_alerted) {
            pthread_cond_wait(&uploader->changed, &uploader->lock);
        } else if (left_ns > 0) {
            wp_condition_wait(&uploader->changed, &uploader->lock, left_ns);
        } else {
            break;
        }
    }
    pthread_mutex_unlock(&uploader->lock);
}

static void *work(void *context) {
    wp_share_uploader *uploader = context;
    bool owes_report = false;
    for (pause_for_news(uploader); !uploader->closing; pause_for_news(uploader)) {
        const wp_upload_order order = look(uploader);
        bool has_task = order.task == WP_TASK_OWN_FILES || order.task == WP_TASK_THE_REST;
        if (has_task && order.number != uploader->report.order) {
            obey(uploader, &order);
            wp_share_uploader_alert(uploader);
            owes_report = true;
        }
        /* A rank that is leaving says nothing, and so counts as gone. */
        owes_report = owes_report && has_task && !uploader->closing && !post_report(uploader);
    }
    return NULL;
}

static void free_uploader(wp_share_uploader *uploader) {
    wp_store_close(uploader->mirror.store);
    pthread_cond_destroy(&uploader->changed);
    pthread_mutex_destroy(&uploader->lock);
    free(uploader);
}

wp_status wp_share_uploader_start(const wp_share_settings *settings, wp_share_uploader **out,
                                  wp_error *error) {
    wp_share_uploader *uploader = calloc(1, sizeof *uploader);
    WP_TRY(uploader ? WP_OK : WP_OUT_OF_MEMORY(error));
    wp_board *board = &uploader->settings.board;
    uploader->settings = *settings;
    uploader->io = (wp_io){sizeof(wp_io), VERIFY_THREADS, .context = uploader, .progress = go_on};
    uploader->board_io = (wp_io){sizeof(wp_io), .context = uploader, .progress = is_open};
    pthread_mutex_init(&uploader->lock, NULL);
    pthread_cond_init(&uploader->changed, NULL);
    wp_status status = wp_store_open(settings->url, settings->say, settings->context,
                                     &uploader->mirror, &uploader->open_failure);
    if (board->place.store) {
        /* The file is there before rank 0 looks for it, so no cache remembers that it was not. */
        (void)post_report(uploader);
    } else {
        WP_CHECK(status == WP_OK ? WP_OK : wp_error_copy(error, &uploader->open_failure));
        board->place = uploader->mirror;
    }
    if (!wp_thread_start(&uploader->thread, work, uploader)) {
        WP_CHECK(WP_FAIL(error, WP_NO_MEMORY, "Could not start a thread."));
    }
    *out = uploader;
    return WP_OK;
done:
    free_uploader(uploader);
    return status;
}

const wp_store_folder *wp_share_uploader_mirror(const wp_share_uploader *uploader) {
    return uploader->mirror.store ? &uploader->mirror : NULL;
}

wp_upload_order wp_share_uploader_order(wp_share_uploader *uploader) {
    pthread_mutex_lock(&uploader->lock);
    wp_upload_order order = uploader->order;
    pthread_mutex_unlock(&uploader->lock);
    return order;
}

void wp_share_uploader_alert(wp_share_uploader *uploader) {
    if (uploader) {
        pthread_mutex_lock(&uploader->lock);
        uploader->is_alerted = true;
        uploader->news_ns = wp_clock_steady_ns();
        pthread_cond_broadcast(&uploader->changed);
        pthread_mutex_unlock(&uploader->lock);
    }
}

void wp_share_uploader_close(wp_share_uploader *uploader) {
    if (uploader) {
        uploader->closing = true;
        wp_share_uploader_alert(uploader);
        pthread_join(uploader->thread, NULL);
        wp_board_leave(&uploader->settings.board);
        free_uploader(uploader);
    }
}
