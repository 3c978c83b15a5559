#include "run/save_job.h"
#include "base/error.h"
#include "checkpoint/writer.h"
#include "format/tree_json.h"

#include <stdio.h>
#include <stdlib.h>

#define TO(state) (1U << (unsigned)(state))

static const unsigned transitions[] = {
    [WP_JOB_NEW] = TO(WP_JOB_CAPTURED),
    [WP_JOB_CAPTURED] = TO(WP_JOB_COPYING) | TO(WP_JOB_DEFERRING) | TO(WP_JOB_RELEASED),
    [WP_JOB_COPYING] = TO(WP_JOB_RELEASED),
    [WP_JOB_DEFERRING] = TO(WP_JOB_COPIED),
    [WP_JOB_COPIED] = TO(WP_JOB_RELEASED),
    [WP_JOB_RELEASED] = TO(WP_JOB_DONE),
    [WP_JOB_DONE] = 0,
};

/* A move that the table lacks would be a fault of the library's. It fails the save. */
static void move_to(wp_save_job *job, wp_job_state next) {
    wp_job_control *control = &job->control;
    pthread_mutex_lock(&control->mutex);
    if (!(transitions[control->state] & TO(next))) {
        wp_error_set(&control->verdict, WP_INVALID, "A save went from state %d to %d.",
                     (int)control->state, (int)next);
    }
    control->state = next;
    pthread_cond_broadcast(&control->changed);
    pthread_mutex_unlock(&control->mutex);
}

wp_status wp_job_await(wp_save_job *job, wp_job_state state, const wp_io *io, wp_error *error) {
    wp_job_control *control = &job->control;
    wp_progress progress = {.io = io};
    while (!wp_job_reached(job, state)) {
        pthread_mutex_lock(&control->mutex);
        if (!wp_job_reached(job, state)) {
            wp_condition_wait(&control->changed, &control->mutex, WP_POLL_INTERVAL_NS);
        }
        pthread_mutex_unlock(&control->mutex);
        WP_TRY(wp_job_reached(job, state) ? WP_OK : wp_progress_poll(&progress, error));
    }
    return WP_OK;
}

wp_save_job *wp_job_new(wp_run_folder *folder, wp_staging *staging, int64_t step,
                        const char *reason) {
    const wp_config *config = folder->config;
    const wp_run_options *options = &config->options;
    wp_save_job *job = malloc(sizeof *job);
    if (!job) {
        return NULL;
    }
    *job =
        (wp_save_job){config,
                      folder,
                      staging,
                      .summary = {.about = {.parent_commit = folder->parent.commit, .step = step},
                                  .run = folder->identity,
                                  .keep = config->keep,
                                  .rolled_back = options->resume == WP_RESUME_STEP,
                                  .resume_step = options->resume_step},
                      .began_ns = wp_clock_steady_ns(),
                      .io = config->io,
                      .progress.io = &job->io,
                      .control = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER,
                                  .filling = WP_GATE_CLOSED}};
    job->summary.about.time_ns =
        options->clock_ns ? options->clock_ns(options->context) : wp_clock_wall_ns();
    (void)snprintf(job->reason, sizeof job->reason, "%s", reason);
    return job;
}

void wp_job_free(wp_save_job *job) {
    wp_parent_free(&job->result.saved);
    wp_buffer_free(&job->tree_text);
    wp_packing_free(&job->packing);
    wp_node_free(job->tree);
    free(job);
}

wp_status wp_job_capture(wp_save_job *job, wp_error *error) {
    const wp_state *state = &job->config->state;
    move_to(job, WP_JOB_CAPTURED);
    WP_TRY(state->capture(state->context, &job->tree, error));
    return wp_packing_begin(&job->packing, job->tree, &job->config->io, error);
}

wp_status wp_job_pack(wp_save_job *job, const wp_samples *samples, wp_error *error) {
    wp_packing *packing = &job->packing;
    /* A second save of one step keeps the layout, by which it finds that nothing has changed. */
    bool is_new_step = job->summary.about.step != job->folder->parent.step;
    packing->joins_slices = is_new_step && job->config->options.never_link;
    if (is_new_step && !job->config->options.never_link) {
        WP_TRY(wp_packing_find_cuts(packing, &job->folder->parent.files, &job->config->io, error));
    }
    WP_TRY(wp_packing_fill(packing, &job->folder->parent.files, samples, job->config->group.rank,
                           job->config->group.world_size, error));
    job->chosen = wp_arena_allocate(&packing->arena, packing->file_count, sizeof *job->chosen);
    for (size_t i = 0; job->config->options.never_link && i < packing->file_count; i++) {
        packing->packed_files[i].previous = NULL;
    }
    return job->chosen ? wp_job_compare_on_device(job, error) : WP_OUT_OF_MEMORY(error);
}

wp_status wp_job_find_change(wp_save_job *job, bool *changed, wp_error *error) {
    const wp_previous_files *previous_files = &job->folder->parent.files;
    wp_packing *packing = &job->packing;
    wp_buffer *text = &job->tree_text;
    wp_tree_write(job->tree, &packing->leaves, text);
    WP_TRY(wp_buffer_check(text, error));
    *changed = packing->piece_count != previous_files->piece_count ||
               !wp_hash_equal(wp_hash_bytes(text->data, text->size), previous_files->tree_hash);
    if (!*changed && job->config->keeps_folder) {
        wp_commit_state state = WP_STATE_GONE;
        WP_TRY(wp_commit_state_find(previous_files->folder, &state, error));
        *changed = state != WP_STATE_COMMITTED;
    }
    for (size_t i = 0; !*changed && i < packing->file_count; i++) {
        wp_packed_file *packed = &packing->packed_files[i];
        WP_TRY(packed->compared
                   ? WP_OK
                   : wp_writer_compare(&packed, 1, previous_files, &job->progress, error));
        *changed = packed->differs || (packed->previous && packed->previous->rotted);
    }
    return WP_OK;
}

void wp_job_release(wp_save_job *job, bool late) {
    const wp_state *state = &job->config->state;
    wp_error problem;
    wp_job_finish_transfers(job);
    problem.status = state->release ? state->release(state->context, &problem) : WP_OK;
    if (late && !state->release) {
        wp_error_set(&problem, WP_INVALID,
                     "A step passed with no wp_run_fence, so the WP_DEFERRED tensors may have "
                     "changed while they were copied.");
    }
    if (problem.status != WP_OK && job->control.verdict.status == WP_OK) {
        job->control.verdict = problem;
    }
    move_to(job, WP_JOB_RELEASED);
}

static void copy_deferred(wp_save_job *job) {
    job->result.error.status = wp_job_copy_deferred(job, &job->result.error);
    move_to(job, WP_JOB_COPIED);
}

static void write_and_commit(wp_save_job *job) {
    wp_error *error = &job->result.error;
    if (error->status == WP_OK) {
        error->status = wp_job_store(job, true, error);
    }
    (void)wp_job_await(job, WP_JOB_RELEASED, NULL, NULL);
    if (error->status == WP_OK && job->control.verdict.status != WP_OK) {
        *error = job->control.verdict;
    }
    wp_job_finish(job);
    wp_staging_rest(job->staging);
}

static void *writer_main(void *argument) {
    wp_save_job *job = argument;
    if (job->control.state == WP_JOB_DEFERRING) {
        copy_deferred(job);
    }
    write_and_commit(job);
    job->progress.processor_ns += wp_clock_thread_ns();
    move_to(job, WP_JOB_DONE);
    return NULL;
}

static bool is_not_cancelled(void *context, uint64_t done_bytes, uint64_t total_bytes) {
    (void)done_bytes;
    (void)total_bytes;
    return !((wp_job_control *)context)->cancelled;
}

static bool start_writer(wp_save_job *job, pthread_t *thread) {
    job->io = (wp_io){sizeof(wp_io), job->config->io.threads, &job->control,
                      .progress = is_not_cancelled};
    job->has_writer = true;
    if (wp_thread_start(thread, writer_main, job)) {
        return true;
    }
    job->has_writer = false;
    job->io = job->config->io;
    return false;
}

/* With deferred tensors the staging area has gaps, so the writer cannot follow the copy. */
static void launch_deferring(wp_save_job *job, bool on_device, wp_job_launched *launched) {
    job->control.verdict.status =
        (on_device ? wp_job_start_transfers : wp_job_fill_staging)(job, &job->control.verdict);
    move_to(job, WP_JOB_DEFERRING);
    launched->threaded = start_writer(job, &launched->thread);
    if (!launched->threaded) {
        copy_deferred(job);
        wp_job_release(job, false);
    }
}

static void launch_copying(wp_save_job *job, bool blocking, wp_job_launched *launched) {
    /* Rank 0 may have the others to wait for, even after a failure of its own, and its caller
     * must be free meanwhile to find out that one has died. */
    bool background = (!blocking && !launched->failed) || job->config->group.world_size > 1;
    move_to(job, WP_JOB_COPYING);
    launched->threaded = background && start_writer(job, &launched->thread);
    if (!launched->failed) {
        job->control.verdict.status = wp_job_fill_staging(job, &job->control.verdict);
    }
    wp_job_release(job, false);
}

wp_job_launched wp_job_launch(wp_save_job *job, bool blocking, bool peak_known) {
    wp_error *error = &job->result.error;
    blocking = blocking || !wp_staging_allows_thread(job->staging, peak_known);
    /* Among ranks the folder is claimed by now, and a rank that fails needs its path to say so. */
    wp_status status = job->config->group.world_size > 1 ? wp_job_claim(job, error) : WP_OK;
    error->status =
        status == WP_OK ? wp_job_store_unstaged(job, blocking, peak_known, error) : status;
    job->progress.processor_ns = 0; /* so far it is part of the pause */
    wp_job_launched launched = {.failed = error->status != WP_OK};
    bool on_device = wp_job_can_defer_transfers(job);
    if (!blocking && !launched.failed && (on_device || job->packing.any_deferred)) {
        launch_deferring(job, on_device, &launched);
    } else {
        launch_copying(job, blocking, &launched);
    }
    if (!launched.threaded) {
        write_and_commit(job);
        move_to(job, WP_JOB_DONE);
    }
    launched.failed = launched.failed || job->control.verdict.status != WP_OK;
    return launched;
}
