#include "run/joint_upload.h"

#include "base/error.h"
#include "checkpoint/fetch.h"
#include "run/share.h"

#include <stdlib.h>

/* How many of the board's longest pauses a rank may be silent for. Giving up on it costs nothing
 * where rank 0 can send its files. */
enum { SHORT_PATIENCE = 5, LONG_PATIENCE = 30 };
#define LAST_POST_NS (3 * WP_SECOND_NS)

typedef struct follower {
    wp_upload_report report; /* the last for this order */
    int64_t heard_ns;
} follower;

typedef struct joint_work {
    wp_joint_upload *joint;
    const wp_cargo *cargo;
    follower *followers;
    bool *failed;
    wp_share share;
    wp_sent sent;
} joint_work;

static bool is_open(void *context, uint64_t done_bytes, uint64_t total_bytes) {
    (void)done_bytes, (void)total_bytes;
    return !*((wp_joint_upload *)context)->closing;
}

static wp_status post_order(wp_joint_upload *joint, wp_error *error) {
    const wp_io io = {sizeof io, .context = joint, .progress = is_open};
    wp_status status = wp_board_post_order(&joint->board, &joint->order, &io, error);
    joint->next_post_ns = wp_clock_steady_ns() + WP_SECOND_NS;
    return status;
}

void wp_joint_upload_tell(wp_joint_upload *joint, uint64_t activity, bool at_once) {
    if (at_once || wp_clock_steady_ns() >= joint->next_post_ns) {
        joint->order.activity = activity;
        (void)post_order(joint, &(wp_error){0});
    }
}

static bool is_before(void *deadline_ns, uint64_t done_bytes, uint64_t total_bytes) {
    (void)done_bytes, (void)total_bytes;
    return wp_clock_steady_ns() < *(int64_t *)deadline_ns;
}

void wp_joint_upload_end(wp_joint_upload *joint) {
    int64_t deadline_ns = wp_clock_steady_ns() + LAST_POST_NS;
    const wp_io io = {sizeof io, .context = &deadline_ns, .progress = is_before};
    joint->order = (wp_upload_order){joint->order.number + 1, .task = WP_TASK_END};
    /* A mirror in which this job has posted nothing stays as it is. */
    if (wp_board_is_in_mirror(&joint->board) && joint->next_post_ns) {
        (void)wp_board_post_order(&joint->board, &joint->order, &io, &(wp_error){0});
    }
    wp_board_leave(&joint->board);
}

static wp_status hear(void *context, size_t index, void *scratch, wp_error *error) {
    (void)scratch, (void)error;
    const joint_work *job = context;
    const wp_io io = {sizeof io, .context = job->joint, .progress = is_open};
    follower *one = &job->followers[index + 1];
    wp_upload_report report;
    if (!one->report.has_ended &&
        wp_board_read_report(&job->joint->board, (int)index + 1, &report, &io) == WP_OK &&
        report.order == job->joint->order.number && report.beat != one->report.beat) {
        /* Whoever waits for this upload sees that it moves. */
        job->cargo->to->progress.done_bytes += report.activity != one->report.activity;
        *one = (follower){report, wp_clock_steady_ns()};
    }
    return WP_OK;
}

static wp_status judge(joint_work *job, int rank, int64_t asked_ns, bool *is_pending,
                       wp_error *error) {
    wp_joint_upload *joint = job->joint;
    const follower *one = &job->followers[rank];
    bool is_needed = wp_board_is_in_mirror(&joint->board);
    int64_t patience_ns = (is_needed && !joint->is_failing ? LONG_PATIENCE : SHORT_PATIENCE) *
                          wp_board_pause_ns(&joint->board, INT64_MAX);
    char duration[32];
    if (job->failed[rank] || (one->report.has_ended && one->report.status == WP_OK)) {
        return WP_OK;
    }
    if (one->report.has_ended) {
        wp_status status = (wp_status)one->report.status;
        wp_error_set(error, status == WP_CANCELLED ? WP_STORAGE : status,
                     "Rank %d could not upload its files. %s", rank, one->report.message);
    } else if (asked_ns - one->heard_ns > patience_ns) {
        wp_error_set(error, WP_STORAGE, "Rank %d has said nothing of its upload for %s.%s", rank,
                     wp_duration_format(patience_ns, duration),
                     is_needed ? " With shared=False, every node must reach the same mirror." : "");
    } else {
        *is_pending = true;
        return WP_OK;
    }
    job->failed[rank] = true;
    if (!is_needed && !joint->has_warned && error->status != WP_CORRUPT) {
        joint->has_warned = true;
        wp_inventory_say(job->cargo->to, WP_WARNING, "%s Rank 0 sends them instead.",
                         error->message);
    }
    return is_needed ? error->status : WP_OK;
}

static wp_status await_reports(joint_work *job, wp_error *error) {
    const wp_board *board = &job->joint->board;
    wp_progress *progress = &job->cargo->to->progress;
    const wp_work work = {
        hear, job, (size_t)board->world_size - 1, board->place.store->connections, 0, progress};
    int64_t began_ns = wp_clock_steady_ns();
    for (int rank = 1; rank < board->world_size; rank++) {
        job->followers[rank] = (follower){.heard_ns = began_ns};
    }
    for (;;) {
        int64_t asked_ns = wp_clock_steady_ns();
        bool is_pending = false;
        WP_TRY(wp_parallel_waiting(&work, error));
        for (int rank = 1; rank < board->world_size; rank++) {
            WP_TRY(judge(job, rank, asked_ns, &is_pending, error));
        }
        if (!is_pending) {
            break;
        }
        WP_TRY(wp_progress_sleep(progress, wp_board_pause_ns(board, asked_ns - began_ns), error));
    }
    for (int rank = 1; rank < board->world_size; rank++) {
        job->sent.files += job->followers[rank].report.sent.files;
        job->sent.moved_bytes += job->followers[rank].report.sent.moved_bytes;
    }
    return WP_OK;
}

static void set_task(wp_joint_upload *joint, wp_task task, wp_name checkpoint) {
    joint->order.number++;
    joint->order.task = task;
    joint->order.checkpoint = checkpoint;
}

static wp_status work_on(joint_work *job, wp_task task, wp_error *error) {
    wp_joint_upload *joint = job->joint;
    const wp_cargo *cargo = job->cargo;
    bool is_needed = wp_board_is_in_mirror(&joint->board);
    bool together = is_needed || task == WP_TASK_OWN_FILES;
    set_task(joint, together ? task : WP_TASK_NONE, cargo->from->entry->name);
    wp_status status = post_order(joint, error);
    WP_TRY(is_needed ? status : WP_OK);
    WP_TRY(wp_share_send(&job->share, task, cargo->to, &job->sent, error));
    return together ? await_reports(job, error) : WP_OK;
}

/* `missing` is the first file that a listing of the mirror does not show, or NULL. */
static wp_status find_missing(const wp_cargo *cargo, const wp_data_file **missing,
                              wp_error *error) {
    wp_status status = WP_OK;
    wp_inventory listing = {cargo->to->run, .progress.io = cargo->to->progress.io};
    *missing = NULL;
    WP_CHECK(wp_inventory_refresh(&listing, error));
    const wp_inventory_item *there = wp_inventory_find(&listing, cargo->from->entry->name.text);
    for (size_t i = 0; !*missing && i < cargo->manifest->file_count; i++) {
        const wp_data_file *file = &cargo->manifest->files[i];
        *missing = !there || wp_fetch_check_size(&there->folder, file, NULL) != WP_OK ? file : NULL;
    }
done:
    wp_inventory_free(&listing);
    return status;
}

/* A file that nobody has sent may be there all the same, left by another checkpoint of that name.
 */
static wp_status send_together(joint_work *job, const wp_data_file **missing, wp_error *error) {
    size_t count = job->cargo->manifest->file_count;
    WP_TRY(work_on(job, WP_TASK_OWN_FILES, error));
    WP_TRY(job->sent.files < count ? work_on(job, WP_TASK_THE_REST, error) : WP_OK);
    if (job->sent.files < count && wp_board_is_in_mirror(&job->joint->board)) {
        return WP_FAIL(error, WP_UNSUPPORTED,
                       "%s was not uploaded: it has lost a part, which no node has.",
                       job->cargo->from->folder.path);
    }
    return find_missing(job->cargo, missing, error);
}

static wp_status send_alone(joint_work *job, const wp_data_file **missing, wp_error *error) {
    for (int rank = 0; rank < job->joint->board.world_size; rank++) {
        job->failed[rank] = true;
    }
    WP_TRY(work_on(job, WP_TASK_THE_REST, error));
    return find_missing(job->cargo, missing, error);
}

static wp_status send_all(joint_work *job, wp_error *error) {
    wp_joint_upload *joint = job->joint;
    const wp_cargo *cargo = job->cargo;
    const wp_data_file *missing = NULL;
    WP_TRY(joint->is_alone ? WP_OK : send_together(job, &missing, error));
    /* Invariant 3. A path or an address can mean another place on each machine. */
    if (missing && !wp_board_is_in_mirror(&joint->board)) {
        joint->is_alone = true;
        wp_inventory_say(cargo->to, WP_WARNING,
                         "%s lacks %s, which rank %d has sent, so that rank may see another mirror "
                         "there. Rank 0 sends all files from now on.",
                         cargo->target->path, missing->name,
                         missing->rank % joint->board.world_size);
    }
    WP_TRY(joint->is_alone ? send_alone(job, &missing, error) : WP_OK);
    return missing ? WP_FAIL(error, WP_STORAGE, "%s was not uploaded: its %s has not arrived.",
                             cargo->from->folder.path, missing->name)
                   : WP_OK;
}

wp_status wp_joint_upload_carry(void *context, const wp_cargo *cargo, wp_error *error) {
    wp_joint_upload *joint = context;
    const wp_board *board = &joint->board;
    wp_status status = WP_OK;
    size_t count = (size_t)board->world_size;
    const wp_store_folder *from = &cargo->from->folder;
    joint_work job = {joint, cargo, calloc(count, sizeof(follower)),
                      .failed = calloc(count, sizeof(bool))};
    job.share = (wp_share){from->path, cargo->manifest,
                           0,          board->world_size,
                           job.failed, wp_board_is_in_mirror(board) ? board->keepers : NULL};
    WP_CHECK(job.followers && job.failed ? WP_OK : WP_OUT_OF_MEMORY(error));
    WP_CHECK(cargo->target->store->put(cargo->target, &(wp_file_copies){.from = from}, cargo->draft,
                                       cargo->moved_bytes, error));
    status = send_all(&job, error);
    *cargo->moved_bytes = job.sent.moved_bytes;
done:
    set_task(joint, WP_TASK_NONE, (wp_name){0});
    free(job.followers);
    free(job.failed);
    return status;
}
