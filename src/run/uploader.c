#include "run/uploader.h"

#include "base/error.h"
#include "checkpoint/copy.h"
#include "checkpoint/followers.h"
#include "policy/retention.h"
#include "run/joint_upload.h"
#include "run/journal_copy.h"
#include "s3/http.h"
#include "store/node.h"

#include <stdio.h>
#include <stdlib.h>

#define RETRY_PAUSE_NS (30 * WP_SECOND_NS)
/* Verifying runs beside training, and need only outpace the network. */
#define VERIFY_THREADS 2
#define MISSING_IN_MIRROR "A pinned or best checkpoint may be missing in the mirror."

struct wp_uploader {
    const char *directory;
    const wp_keep *keep;
    pthread_t thread;
    atomic_bool closing;
    atomic_uint_fast64_t done_bytes;
    atomic_uint_fast64_t total_bytes;
    atomic_int_fast64_t turn_began_ns; /* 0 between turns */
    atomic_int_fast64_t longest_turn_ns;

    /* The thread's own. */
    wp_io io;
    wp_inventory local;
    wp_inventory remote;
    uint64_t known_commit;
    wp_buffer arrived_seals; /* of all that it saw whole in the bucket */
    wp_buffer lost_seals;    /* of those that the nodes no longer have whole */
    uint64_t journal_bytes;  /* that were sent */
    wp_error last_warning;
    wp_joint_upload joint; /* its board has no ranks if there is only this one */

    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t changed;
    wp_buffer own_seals; /* of all that was submitted or uploaded */
    wp_name queued;
    wp_name uploading;
    int64_t not_before_ns; /* when `queued` is one that failed */
    wp_name submitted;     /* the last */
    uint64_t waits;        /* calls of wp_uploader_wait */
    uint64_t waits_served;
    wp_error outcome; /* of the last attempt at `submitted` */
};

static void tell_ranks(wp_uploader *uploader, bool at_once) {
    if (uploader->joint.board.world_size > 1) {
        wp_joint_upload_tell(&uploader->joint, wp_http_activity() + uploader->done_bytes, at_once);
    }
}

void wp_uploader_lead(wp_uploader *uploader, const wp_board *board) {
    uploader->joint.board = *board;
    uploader->joint.closing = &uploader->closing;
    if (!wp_board_is_in_mirror(board)) {
        tell_ranks(uploader, true);
    }
}

void wp_uploader_expect_failure(wp_uploader *uploader) {
    uploader->joint.is_failing = true;
}

static bool go_on(void *context, uint64_t done_bytes, uint64_t total_bytes) {
    wp_uploader *uploader = context;
    uploader->done_bytes = done_bytes;
    uploader->total_bytes = total_bytes;
    tell_ranks(uploader, false);
    return !uploader->closing;
}

/* A missing permission would otherwise be reported at every commit. */
static void warn_once(wp_uploader *uploader, const wp_error *problem, const char *consequence) {
    if (problem->status != WP_CANCELLED &&
        strcmp(problem->message, uploader->last_warning.message) != 0) {
        wp_inventory_say(&uploader->remote, problem->status == WP_CORRUPT ? WP_DAMAGE : WP_WARNING,
                         "%s %s", problem->message, consequence);
        uploader->last_warning = *problem;
    }
}

static bool has_seal(const wp_buffer *seals, wp_hash seal) {
    return seals->size && memmem(seals->data, seals->size, &seal, sizeof seal);
}

static wp_status add_seal(wp_buffer *seals, wp_hash seal, wp_error *error) {
    if (!has_seal(seals, seal)) {
        wp_buffer_add(seals, &seal, sizeof seal);
    }
    return wp_buffer_check(seals, error);
}

wp_status wp_uploader_sent(wp_uploader *uploader, const wp_inventory *local,
                           const wp_inventory_item *item, bool *sent, wp_error *error) {
    wp_counterparts here = {0};
    pthread_mutex_lock(&uploader->lock);
    *sent = has_seal(&uploader->own_seals, item->found.summary.origin);
    pthread_mutex_unlock(&uploader->lock);
    WP_TRY(*sent ? WP_OK : wp_inventory_counterparts(local, item, &here, error));
    *sent = *sent || here.same;
    return WP_OK;
}

static wp_status claim(wp_uploader *uploader, wp_hash seal, wp_error *error) {
    pthread_mutex_lock(&uploader->lock);
    wp_status status = add_seal(&uploader->own_seals, seal, error);
    pthread_mutex_unlock(&uploader->lock);
    return status;
}

static wp_status check_sole_writer(wp_uploader *uploader, wp_error *error) {
    wp_inventory_item *newest = wp_inventory_newest(&uploader->remote);
    bool sent = false;
    if (!newest || newest->entry->commit <= uploader->known_commit) {
        return WP_OK;
    }
    WP_TRY(wp_item_describe(newest, error));
    WP_TRY(wp_uploader_sent(uploader, &uploader->local, newest, &sent, error));
    if (sent || !wp_item_is_whole(newest)) {
        uploader->known_commit = newest->entry->commit;
        return WP_OK;
    }
    return WP_FAIL(error, WP_EXISTS,
                   "%s holds %s, which did not come from %s: the run is being continued "
                   "elsewhere, or was while the mirror could not be reached.",
                   uploader->remote.run.path, newest->entry->name.text, uploader->directory);
}

/* The folder is listed last, so that it shows whatever a push has taken from it to the mirror. */
static wp_status upload(wp_uploader *uploader, const char *name, wp_mirrored *result,
                        wp_error *error) {
    wp_inventory *remote = &uploader->remote;
    wp_inventory_item *item = NULL;
    char size[32];
    WP_TRY(wp_inventory_refresh(remote, error));
    WP_TRY(wp_inventory_refresh(&uploader->local, error));
    WP_TRY(wp_inventory_get(&uploader->local, name, &item, error));
    const wp_summary *summary = &item->found.summary;
    WP_TRY(wp_inventory_check_identity(remote, summary->run, uploader->directory, error));
    WP_TRY(check_sole_writer(uploader, error));
    WP_TRY(summary->file_count ? claim(uploader, summary->origin, error) : WP_OK);
    if (wp_journal_upload(uploader->directory, &remote->run, &uploader->journal_bytes, error) !=
        WP_OK) {
        warn_once(uploader, error, "The journal in the mirror may lack steps.");
    }
    const wp_carrier all_ranks = {wp_joint_upload_carry, &uploader->joint};
    WP_TRY(wp_copy_if_missing_by(uploader->joint.board.world_size > 1 ? &all_ranks : NULL, item,
                                 remote, result, error));
    if (!result->was_present) {
        wp_inventory_say(remote, WP_INFO, "Mirrored %s to %s (%s sent).", name, remote->run.path,
                         wp_size_format(result->moved_bytes, size));
    }
    return add_seal(&uploader->arrived_seals, summary->origin, error);
}

/* Invariant 1: `fresh` has just been confirmed whole. Pins go first, so that they count. */
static wp_status retire_older(wp_uploader *uploader, const char *fresh, wp_error *error) {
    wp_inventory *remote = &uploader->remote;
    WP_TRY(wp_copy_notes(uploader->local.items, uploader->local.count, remote, error));
    const wp_inventory_item *whole = fresh ? wp_inventory_find(remote, fresh) : NULL;
    if (!whole || !wp_item_is_whole(whole)) {
        return WP_OK;
    }
    WP_TRY(wp_inventory_retire(remote, uploader->keep, whole->entry, error));
    return wp_inventory_sweep(remote, whole->entry->commit, error);
}

/* A checkpoint that waits for a follower's score may yet be the best. */
static wp_status clean_up(wp_uploader *uploader, const char *fresh, wp_error *error) {
    wp_followers followers;
    wp_status status = wp_followers_find(uploader->directory, &followers, error);
    uploader->remote.followers = &followers;
    status = status == WP_OK ? retire_older(uploader, fresh, error) : status;
    uploader->remote.followers = NULL;
    wp_followers_free(&followers);
    return status;
}

/* Sets what is uploading, unless a commit waits. An empty name always succeeds. */
static bool hold_if_idle(wp_uploader *uploader, const char *name) {
    pthread_mutex_lock(&uploader->lock);
    bool idle = !*name || !*uploader->queued.text;
    if (idle) {
        (void)snprintf(uploader->uploading.text, sizeof uploader->uploading.text, "%s", name);
    }
    pthread_mutex_unlock(&uploader->lock);
    return idle;
}

/* Spares reading every manifest after every commit. */
static bool any_missing(const wp_uploader *uploader) {
    bool missing = false;
    for (size_t i = 0; i < uploader->local.count && !missing; i++) {
        const char *name = uploader->local.items[i].entry->name.text;
        missing = !wp_item_is_whole(wp_inventory_find(&uploader->remote, name));
    }
    return missing;
}

/* What is wrong with one checkpoint keeps no other from its turn. */
static wp_status upload_late(wp_uploader *uploader, const char *name, wp_hash seal,
                             wp_error *error) {
    wp_status status = upload(uploader, name, &(wp_mirrored){0}, error);
    if (status != WP_CORRUPT && status != WP_UNSUPPORTED) {
        return status;
    }
    warn_once(uploader, error, MISSING_IN_MIRROR);
    return status == WP_UNSUPPORTED ? add_seal(&uploader->lost_seals, seal, error) : WP_OK;
}

/* Skipping ahead must not cost the checkpoints that the user singled out. */
static wp_status catch_up(wp_uploader *uploader, wp_error *error) {
    wp_status status = WP_OK;
    wp_catalog local = {0};
    WP_CHECK(any_missing(uploader) ? wp_catalog_add_run(&local, uploader->directory, error)
                                   : WP_OK);
    WP_CHECK(wp_retention_decide(uploader->keep, local.items, local.count, &local.arena, error));
    /* The newest is left to its own submission. */
    for (size_t i = 0; i + 1 < local.count; i++) {
        const wp_checkpoint *checkpoint = local.items[i];
        const char *name = wp_path_name(checkpoint->path);
        const wp_inventory_item *there = wp_inventory_find(&uploader->remote, name);
        bool missing = !there || there->state == WP_ITEM_UNFINISHED;
        const wp_hash seal = wp_catalog_summary(&local, i)->origin;
        bool had_arrived = has_seal(&uploader->arrived_seals, seal);
        bool singled_out =
            checkpoint->keep &&
            (checkpoint->pinned || (checkpoint->keep & (WP_KEEP_BEST | WP_KEEP_HEALTHY)));
        if (singled_out && !checkpoint->damage && missing && (checkpoint->pinned || !had_arrived) &&
            !has_seal(&uploader->lost_seals, seal) && hold_if_idle(uploader, name)) {
            WP_CHECK(upload_late(uploader, name, seal, error));
        }
    }
done:
    (void)hold_if_idle(uploader, "");
    wp_catalog_free(&local);
    return status;
}

/* Uploads `name` if the bucket lacks it, and returns how that went. Trouble with the upkeep that
 * follows loses nothing, so it is only a warning. */
static wp_status serve(wp_uploader *uploader, const char *name, wp_error *error) {
    wp_mirrored result = {0};
    wp_error problem;
    WP_TRY(upload(uploader, name, &result, error));
    (void)hold_if_idle(uploader, "");
    if (clean_up(uploader, result.was_present ? NULL : name, &problem) != WP_OK) {
        warn_once(uploader, &problem, "The mirror may keep more than the rules ask for.");
    }
    if (catch_up(uploader, &problem) != WP_OK) {
        warn_once(uploader, &problem, MISSING_IN_MIRROR);
    }
    return WP_OK;
}

static bool may_pass(wp_status status) {
    return status == WP_STORAGE || status == WP_NOT_FOUND || status == WP_INVALID ||
           status == WP_NO_MEMORY;
}

int64_t wp_uploader_longest_ns(const wp_uploader *uploader) {
    int64_t began_ns = uploader->turn_began_ns;
    return (int64_t)wp_max(uploader->longest_turn_ns,
                           began_ns ? wp_clock_steady_ns() - began_ns : 0);
}

/* Takes the queued checkpoint. It is called, and returns, with the lock held. */
static void take_turn(wp_uploader *uploader) {
    wp_name name = uploader->queued;
    uint64_t waits = uploader->waits;
    uploader->uploading = name;
    uploader->queued = (wp_name){0};
    pthread_mutex_unlock(&uploader->lock);

    wp_error outcome;
    uploader->turn_began_ns = wp_clock_steady_ns();
    wp_status status = serve(uploader, name.text, &outcome);
    uploader->longest_turn_ns =
        status == WP_OK ? wp_uploader_longest_ns(uploader) : uploader->longest_turn_ns;
    uploader->turn_began_ns = 0;
    if (status != WP_OK) {
        warn_once(uploader, &outcome,
                  may_pass(status) ? "Training goes on, and the upload will be tried again."
                                   : "Training goes on, but this checkpoint is not mirrored.");
    }
    (void)wp_name_parse(name.text, &uploader->joint.order.settled_commit, &(int64_t){0});
    tell_ranks(uploader, true);

    pthread_mutex_lock(&uploader->lock);
    uploader->uploading = (wp_name){0};
    if (strcmp(name.text, uploader->submitted.text) == 0) {
        uploader->outcome = status == WP_OK ? (wp_error){0} : outcome;
        uploader->waits_served = waits;
    }
    if (may_pass(status) && !*uploader->queued.text) {
        uploader->queued = name;
        uploader->not_before_ns = wp_clock_steady_ns() + RETRY_PAUSE_NS;
    }
    pthread_cond_broadcast(&uploader->changed);
}

static void *work(void *context) {
    wp_uploader *uploader = context;
    pthread_mutex_lock(&uploader->lock);
    while (!uploader->closing) {
        int64_t pause_ns = uploader->not_before_ns - wp_clock_steady_ns();
        if (!*uploader->queued.text) {
            pthread_cond_wait(&uploader->changed, &uploader->lock);
        } else if (pause_ns > 0) {
            wp_condition_wait(&uploader->changed, &uploader->lock, pause_ns);
        } else {
            take_turn(uploader);
        }
    }
    pthread_mutex_unlock(&uploader->lock);
    return NULL;
}

static void free_uploader(wp_uploader *uploader) {
    wp_inventory_free(&uploader->local);
    wp_inventory_free(&uploader->remote);
    wp_buffer_free(&uploader->arrived_seals);
    wp_buffer_free(&uploader->lost_seals);
    wp_buffer_free(&uploader->own_seals);
    pthread_cond_destroy(&uploader->changed);
    pthread_mutex_destroy(&uploader->lock);
    free(uploader);
}

wp_status wp_uploader_start(const wp_inventory *remote, const char *directory, const wp_keep *keep,
                            uint64_t known_commit, wp_uploader **out, wp_error *error) {
    wp_uploader *uploader = calloc(1, sizeof *uploader);
    if (!uploader) {
        return WP_OUT_OF_MEMORY(error);
    }
    uploader->directory = directory;
    uploader->keep = keep;
    uploader->journal_bytes = WP_NOTHING_SENT;
    uploader->known_commit = known_commit;
    uploader->local.run = *WP_LOCAL(directory);
    uploader->remote =
        (wp_inventory){remote->run, remote->say, remote->context, .progress.io = &uploader->io};
    uploader->io = (wp_io){sizeof(wp_io), VERIFY_THREADS, .context = uploader, .progress = go_on};
    pthread_mutex_init(&uploader->lock, NULL);
    pthread_cond_init(&uploader->changed, NULL);
    if (!wp_thread_start(&uploader->thread, work, uploader)) {
        free_uploader(uploader);
        return WP_FAIL(error, WP_NO_MEMORY, "Could not start a thread.");
    }
    *out = uploader;
    return WP_OK;
}

/* Called with the lock held. */
static void queue_submitted(wp_uploader *uploader) {
    uploader->queued = uploader->submitted;
    uploader->not_before_ns = 0;
    pthread_cond_broadcast(&uploader->changed);
}

/* One that is skipped and then pruned may still reach the bucket, by `waypost push`. */
void wp_uploader_claim(wp_uploader *uploader, const char *name) {
    wp_path path;
    wp_catalog one = {0};
    if (wp_path_join(&path, uploader->directory, name, NULL) == WP_OK &&
        wp_catalog_add_checkpoint(&one, path.text, NULL) == WP_OK && one.count) {
        (void)claim(uploader, wp_catalog_summary(&one, 0)->origin, NULL);
    }
    wp_catalog_free(&one);
}

wp_name wp_uploader_submit(wp_uploader *uploader, const char *name) {
    wp_uploader_claim(uploader, name);
    pthread_mutex_lock(&uploader->lock);
    wp_name skipped = uploader->queued;
    (void)snprintf(uploader->submitted.text, sizeof uploader->submitted.text, "%s", name);
    queue_submitted(uploader);
    pthread_mutex_unlock(&uploader->lock);
    return strcmp(skipped.text, name) == 0 ? (wp_name){0} : skipped;
}

bool wp_uploader_holds(wp_uploader *uploader, const char *name) {
    pthread_mutex_lock(&uploader->lock);
    bool holds =
        strcmp(name, uploader->queued.text) == 0 || strcmp(name, uploader->uploading.text) == 0;
    pthread_mutex_unlock(&uploader->lock);
    return holds;
}

/* Asks for a turn that starts after the call, so that an earlier failure is tried again at once,
 * and the latest pins and metrics are carried over. */
wp_status wp_uploader_wait(wp_uploader *uploader, const wp_io *io, wp_error *error) {
    wp_status status = WP_OK;
    pthread_mutex_lock(&uploader->lock);
    uint64_t ticket = *uploader->submitted.text ? ++uploader->waits : 0;
    queue_submitted(uploader);
    while (status == WP_OK && uploader->waits_served < ticket) {
        wp_condition_wait(&uploader->changed, &uploader->lock, WP_POLL_INTERVAL_NS);
        pthread_mutex_unlock(&uploader->lock);
        wp_progress progress = {io, uploader->total_bytes, .done_bytes = uploader->done_bytes};
        status = wp_progress_poll(&progress, error);
        pthread_mutex_lock(&uploader->lock);
    }
    if (status == WP_OK && uploader->outcome.status != WP_OK) {
        status = wp_error_copy(error, &uploader->outcome);
        wp_error_append(error, " The mirror lacks %s; %s can send it later.",
                        uploader->submitted.text, wp_later_sender(uploader->directory));
    }
    pthread_mutex_unlock(&uploader->lock);
    return status;
}

void wp_uploader_close(wp_uploader *uploader) {
    if (!uploader) {
        return;
    }
    pthread_mutex_lock(&uploader->lock);
    uploader->closing = true;
    pthread_cond_broadcast(&uploader->changed);
    pthread_mutex_unlock(&uploader->lock);
    pthread_join(uploader->thread, NULL);
    if (uploader->joint.board.world_size > 1) {
        wp_joint_upload_end(&uploader->joint);
    }
    free_uploader(uploader);
}
