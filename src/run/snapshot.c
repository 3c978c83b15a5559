/* A save from the call until the state is safe: everything that training waits for. */
#include "base/error.h"
#include "checkpoint/writer.h"
#include "format/tensor.h"
#include "format/tree_json.h"
#include "os/file.h"
#include "run/run.h"

#include <stdio.h>
#include <stdlib.h>

#define FIRST_STRETCH_BYTES (16 * WP_MIB)

static wp_status release_state(const wp_run *run, wp_error *error) {
    return run->state.release ? run->state.release(run->state.context, error) : WP_OK;
}

/* Until a step has passed, training's own peak is unknown. */
static uint64_t staging_limit(wp_run *run, uint64_t wanted_bytes) {
    uint64_t limit =
        wp_staging_allowance(&run->staging, wanted_bytes, run->ranks.on_this_machine, run->trained);
    return run->options.staging_limit_bytes ? wp_min(limit, run->options.staging_limit_bytes)
                                            : limit;
}

wp_status wp_live_capture(wp_live *live, const wp_run *run, wp_error *error) {
    *live = (wp_live){0};
    WP_TRY(run->state.capture(run->state.context, &live->tree, error));
    return wp_plan_begin(&live->plan, live->tree, &run->io, error);
}

void wp_live_release(wp_live *live, const wp_run *run) {
    (void)release_state(run, &(wp_error){0});
    wp_plan_free(&live->plan);
    wp_node_free(live->tree);
}

wp_status wp_run_prepare(wp_run *run, wp_error *error) {
    wp_status status = WP_OK;
    wp_live live;
    const wp_plan *plan = &live.plan;
    uint64_t size = 0;
    bool indirect = false;
    WP_CHECK(wp_live_capture(&live, run, error));
    if (run->steps_taken == 0 && !run->options.never_link) {
        wp_samples_free(&run->samples);
        WP_CHECK(wp_samples_take(&plan->leaves, &run->samples, error));
    }
    for (size_t i = 0; i < plan->leaves.count; i++) {
        const wp_leaf *leaf = &plan->leaves.items[i];
        const wp_tensor *tensor = leaf->node->tensor;
        uint64_t bytes = plan->shares[i] == WP_AUTO ? 0 : wp_tensor_bytes(tensor);
        if (!(tensor->flags & WP_FROZEN) || run->options.never_link ||
            !wp_previous_piece(&run->previous_files, leaf->name, bytes)) {
            size += bytes / (tensor->placement == WP_REPLICATED ? run->ranks.group.world_size : 1);
        }
        indirect = indirect || tensor->flags & WP_INDIRECT;
    }
    wp_run_check_space(run, size * (uint64_t)run->ranks.group.world_size);
    if (!run->options.blocking && run->steps_taken) {
        /* Each file starts on a block, so a little more is needed than the tensors take. */
        size += size / 1024;
        wp_staging_fit(&run->staging, wp_min(size, staging_limit(run, size)), false);
        if (indirect) {
            wp_staging_pin(&run->staging, &run->state);
        }
        wp_staging_warm(&run->staging);
    }
done:
    wp_live_release(&live, run);
    return status;
}

static wp_status describe(wp_flight *flight, wp_error *error) {
    const wp_run *run = flight->run;
    wp_checkpoint *about = &flight->summary.about;
    wp_metric *metrics = wp_arena_allocate(&flight->plan.arena, run->metric_count, sizeof *metrics);
    WP_TRY(metrics ? WP_OK : WP_OUT_OF_MEMORY(error));
    for (size_t i = 0; i < run->metric_count; i++) {
        metrics[i].name = wp_arena_text(&flight->plan.arena, run->metrics[i].name);
        metrics[i].value = run->metrics[i].value;
        run->metrics[i].spent = true;
        WP_TRY(metrics[i].name ? WP_OK : WP_OUT_OF_MEMORY(error));
    }
    flight->summary.run = run->identity;
    flight->summary.keep = run->keep;
    flight->summary.rolled_back = run->options.resume == WP_RESUME_STEP;
    flight->summary.resume_step = run->options.resume_step;
    about->parent_commit = run->parent_commit;
    about->step = run->step;
    about->time_ns =
        run->options.clock_ns ? run->options.clock_ns(run->options.context) : wp_clock_wall_ns();
    about->metrics = metrics;
    about->metric_count = run->metric_count;
    return WP_OK;
}

static wp_status capture(wp_flight *flight, wp_error *error) {
    wp_run *run = flight->run;
    if (run->options.before_save) {
        WP_TRY(run->options.before_save(run->options.context, run, error));
    }
    flight->held = true;
    WP_TRY(run->state.capture(run->state.context, &flight->tree, error));
    WP_TRY(wp_plan_begin(&flight->plan, flight->tree, &run->io, error));
    return describe(flight, error);
}

static wp_status plan_files(wp_flight *flight, wp_error *error) {
    const wp_run *run = flight->run;
    wp_plan *plan = &flight->plan;
    WP_TRY(wp_plan_files(plan, &run->previous_files, &run->samples, run->ranks.group.rank,
                         run->ranks.group.world_size, error));
    flight->chosen = wp_arena_allocate(&plan->arena, plan->file_count, sizeof *flight->chosen);
    for (size_t i = 0; run->options.never_link && i < plan->file_count; i++) {
        plan->planned_files[i].previous = NULL;
    }
    return flight->chosen ? WP_OK : WP_OUT_OF_MEMORY(error);
}

static wp_status find_change(wp_flight *flight, uint64_t *changed, wp_error *error) {
    const wp_previous_files *previous_files = &flight->run->previous_files;
    wp_plan *plan = &flight->plan;
    wp_buffer *text = &flight->tree_text;
    wp_tree_write(flight->tree, &plan->leaves, text);
    WP_TRY(wp_buffer_check(text, error));
    *changed = plan->piece_count != previous_files->piece_count ||
               !wp_hash_equal(wp_hash_bytes(text->data, text->size), previous_files->tree_hash);
    if (!*changed && wp_ranks_lead(&flight->run->ranks)) {
        wp_commit_state state = WP_STATE_GONE;
        WP_TRY(wp_commit_state_find(previous_files->folder, &state, error));
        *changed = state != WP_STATE_COMMITTED;
    }
    for (size_t i = 0; !*changed && i < plan->file_count; i++) {
        wp_planned_file *planned = &plan->planned_files[i];
        WP_TRY(wp_writer_compare(&planned, 1, previous_files, &flight->progress, error));
        *changed = planned->differs || (planned->previous && planned->previous->rotted);
    }
    return WP_OK;
}

/* Everything that the ranks must settle before any of them writes. */
static wp_status arrange(wp_flight *flight, const wp_save_request *request, bool *needed,
                         wp_error *error) {
    wp_run *run = flight->run;
    wp_ranks *ranks = &run->ranks;
    wp_agreement agreement = {.highest = !request->unless_unchanged};
    WP_TRY(wp_ranks_share(ranks, request->call, run->step, capture(flight, error), &flight->plan,
                          &run->io, error));
    wp_status status = plan_files(flight, error);
    if (request->unless_unchanged) {
        status = status == WP_OK ? find_change(flight, &agreement.highest, error) : status;
        WP_TRY(wp_ranks_agree(ranks, request->call, run->step, status, &agreement, error));
    }
    *needed = agreement.highest;
    if (ranks->group.world_size == 1 || !*needed) {
        return status;
    }
    agreement.sum = status == WP_OK ? wp_flight_bytes_to_write(flight, true) : 0;
    WP_TRY(wp_ranks_agree(ranks, request->call, run->step, status, &agreement, error));
    if (wp_ranks_lead(ranks)) {
        status = wp_run_ensure_room(run, run->step, agreement.sum, error);
        status = status == WP_OK ? wp_flight_claim(flight, error) : status;
    }
    agreement.leader[0] = flight->summary.about.commit;
    status = wp_ranks_agree(ranks, request->call, run->step, status, &agreement, error);
    if (status != WP_OK && flight->folder.text[0]) {
        (void)wp_folder_remove(flight->folder.text, NULL);
    }
    flight->summary.about.commit = agreement.leader[0];
    return status;
}

static uint64_t bytes_left(const wp_plan *plan) {
    uint64_t size = 0;
    for (size_t i = 0; i < plan->file_count; i++) {
        size += plan->planned_files[i].done
                    ? 0
                    : wp_round_up(wp_planned_bytes(&plan->planned_files[i]), WP_BLOCK_BYTES);
    }
    return size;
}

/* Files that do not fit are written at once instead, which is slower but takes no memory. */
static void assign_staging(wp_flight *flight) {
    wp_run *run = flight->run;
    wp_plan *plan = &flight->plan;
    uint64_t room = staging_limit(run, bytes_left(plan));
    bool indirect = false;
    for (int pass = 0; pass < 2; pass++) {
        uint64_t used = 0;
        for (size_t i = 0; i < plan->file_count; i++) {
            wp_planned_file *planned = &plan->planned_files[i];
            uint64_t size = wp_round_up(wp_planned_bytes(planned), WP_BLOCK_BYTES);
            if (!planned->done && size <= room - used && (pass == 0 || run->staging.area)) {
                planned->staged = pass ? run->staging.area + used : NULL;
                planned->filling = &flight->filling;
                indirect = indirect || planned->indirect;
                used += size;
            }
        }
        if (pass == 0) {
            /* A second save of one step says nothing about what the next will need. */
            wp_staging_fit(&run->staging, used, run->step != run->parent_step);
            room = wp_min(room, run->staging.size_bytes);
        }
    }
    if (indirect) {
        wp_staging_pin(&run->staging, &run->state);
    }
}

/* Hashes the files that are expected to be unchanged where they lie, so they need no staging. */
static wp_status link_steady(wp_flight *flight, bool deferred, wp_error *error) {
    size_t count = 0;
    for (size_t i = 0; i < flight->plan.file_count; i++) {
        wp_planned_file *planned = &flight->plan.planned_files[i];
        if (planned->previous && planned->steady && !planned->done &&
            planned->deferred == deferred) {
            flight->chosen[count++] = planned;
        }
    }
    char **rooms = wp_arena_allocate(&flight->plan.arena, count, sizeof *rooms);
    WP_TRY(rooms ? WP_OK : WP_OUT_OF_MEMORY(error));
    for (size_t i = 0; i < count; i++) {
        rooms[i] = flight->chosen[i]->staged;
        flight->chosen[i]->staged = NULL;
    }
    WP_TRY(wp_flight_link(flight, count, deferred, error));
    for (size_t i = 0; i < count; i++) {
        wp_planned_file *planned = flight->chosen[i];
        planned->staged = planned->done ? NULL : rooms[i];
        if (planned->done && rooms[i]) {
            wp_staging_drop(&flight->run->staging, rooms[i], wp_planned_bytes(planned));
        }
    }
    return WP_OK;
}

/* Copies the part of the staged files that lies between two addresses of the staging area. */
static wp_status copy_range(const wp_plan *plan, uintptr_t from, uintptr_t to, wp_pick pick,
                            wp_progress *progress, wp_error *error) {
    wp_status status = WP_OK;
    wp_copier copier = {0};
    for (size_t i = 0; status == WP_OK && i < plan->file_count; i++) {
        const wp_planned_file *planned = &plan->planned_files[i];
        uintptr_t base = (uintptr_t)planned->staged;
        uintptr_t begin = wp_max(from, base);
        uintptr_t end = wp_min(to, base + wp_planned_bytes(planned));
        if (planned->staged && begin < end) {
            uint64_t header = planned->data->header_bytes;
            status =
                wp_copier_add(&copier, planned->data, header + (begin - base),
                              header + (end - base), pick, planned->staged + (begin - base), error);
        }
    }
    return wp_copier_run(&copier, status, progress, error);
}

/* The writer may already be running. A copy outruns any disk, so each stretch that it is given can
 * be several times the last. With deferred tensors there are gaps, and it must wait for the end. */
static wp_status fill_staging(wp_flight *flight, wp_error *error) {
    const wp_staging *staging = &flight->run->staging;
    wp_status status = WP_OK;
    wp_progress progress = {.io = &flight->run->io};
    uintptr_t at = (uintptr_t)staging->area;
    uintptr_t end = at + staging->size_bytes;
    uint64_t stretch = flight->plan.any_deferred ? staging->size_bytes : FIRST_STRETCH_BYTES;
    for (; status == WP_OK && at < end; at += stretch, stretch *= 4) {
        status = copy_range(&flight->plan, at, at + stretch, WP_PICK_IMMEDIATE, &progress, error);
        wp_gate_raise(&flight->filling, at + stretch);
    }
    wp_gate_raise(&flight->filling, WP_GATE_OPEN);
    return status;
}

/* Links or writes all that will not be staged. */
static wp_status store_unstaged(wp_flight *flight, bool blocking, wp_error *error) {
    for (size_t i = 0; i < flight->plan.file_count; i++) {
        wp_planned_file *planned = &flight->plan.planned_files[i];
        if (planned->previous && wp_writer_sees_change(planned, &flight->run->previous_files)) {
            planned->previous = NULL;
        }
    }
    if (!blocking) {
        WP_TRY(link_steady(flight, false, error));
        assign_staging(flight);
    }
    return wp_flight_store(flight, false, error);
}

static void announce(wp_flight *flight, atomic_bool *event) {
    pthread_mutex_lock(&flight->mutex);
    *event = true;
    pthread_cond_broadcast(&flight->changed);
    pthread_mutex_unlock(&flight->mutex);
}

static void record(wp_flight *flight, wp_status status) {
    flight->error.status = status;
}

static void copy_deferred(wp_flight *flight) {
    if (flight->error.status == WP_OK && flight->plan.any_deferred && !flight->copied) {
        record(flight, link_steady(flight, true, &flight->error));
        if (flight->error.status == WP_OK) {
            record(flight, copy_range(&flight->plan, 0, UINTPTR_MAX, WP_PICK_DEFERRED,
                                      &flight->progress, &flight->error));
        }
    }
    announce(flight, &flight->copied);
}

static void write_and_commit(wp_flight *flight) {
    copy_deferred(flight);
    if (flight->error.status == WP_OK) {
        record(flight, wp_flight_store(flight, true, &flight->error));
    }
    pthread_mutex_lock(&flight->mutex);
    while (!flight->fenced) {
        pthread_cond_wait(&flight->changed, &flight->mutex);
    }
    pthread_mutex_unlock(&flight->mutex);
    if (flight->error.status == WP_OK && flight->verdict.status != WP_OK) {
        flight->error = flight->verdict;
    }
    wp_flight_finish(flight);
}

static void *writer_main(void *argument) {
    wp_flight *flight = argument;
    write_and_commit(flight);
    wp_staging_rest(&flight->run->staging);
    flight->progress.processor_ns += wp_clock_thread_ns();
    announce(flight, &flight->finished);
    return NULL;
}

static bool is_wanted(void *context, uint64_t done_bytes, uint64_t total_bytes) {
    (void)done_bytes;
    (void)total_bytes;
    return !((wp_flight *)context)->cancelled;
}

void wp_flight_release(wp_flight *flight, bool late) {
    wp_error problem;
    if (flight->held) {
        flight->held = false;
        problem.status = release_state(flight->run, &problem);
        if (late && !flight->run->state.release) {
            wp_error_set(&problem, WP_INVALID,
                         "A step passed with no wp_run_fence, so the WP_DEFERRED tensors may have "
                         "changed while they were copied.");
        }
        if (problem.status != WP_OK && flight->verdict.status == WP_OK) {
            flight->verdict = problem;
        }
    }
    announce(flight, &flight->fenced);
}

static void start_writer(wp_flight *flight) {
    flight->io = (wp_io){sizeof(wp_io), flight->run->io.threads, flight, NULL, is_wanted};
    flight->threaded = wp_thread_start(&flight->thread, writer_main, flight);
    if (!flight->threaded) {
        flight->io = flight->run->io;
    }
}

/* Returns false if the save is already known to fail. */
static bool launch(wp_flight *flight, bool blocking) {
    bool sound = flight->error.status == WP_OK;
    /* Rank 0 may have the others to wait for, even after a failure of its own, and its caller
     * must be free meanwhile to find out that one has died. */
    bool background = (!blocking && sound) || flight->run->ranks.group.world_size > 1;
    bool deferring = !blocking && sound && flight->plan.any_deferred;
    if (background && !deferring) {
        start_writer(flight);
    }
    if (sound) {
        flight->verdict.status = fill_staging(flight, &flight->verdict);
    }
    if (deferring) {
        start_writer(flight);
    }
    if (!flight->threaded) {
        copy_deferred(flight);
    }
    if (!deferring || !flight->threaded) {
        wp_flight_release(flight, false);
    }
    if (!flight->threaded) {
        write_and_commit(flight);
        flight->finished = true;
    }
    return sound && flight->verdict.status == WP_OK;
}

/* Another process, or a mirror's upload, may have found damage in a file that this save would link.
 */
static wp_status heal_if_marked(wp_run *run, wp_call call, wp_error *error) {
    bool healed = false;
    if (!run->parent_commit) {
        return WP_OK;
    }
    wp_agreement agreement = {
        .leader = {wp_ranks_lead(&run->ranks) && wp_damage_take_mark(run->directory)}};
    WP_TRY(wp_ranks_agree(&run->ranks, call, run->step, WP_OK, &agreement, error));
    return agreement.leader[0] ? wp_run_heal(run, call, run->previous_files.folder, &healed, error)
                               : WP_OK;
}

wp_status wp_flight_start(wp_run *run, const wp_save_request *request, wp_error *error) {
    int64_t began_ns = wp_run_steady_ns(run);
    bool needed = false;
    WP_TRY(heal_if_marked(run, request->call, error));
    wp_flight *flight = malloc(sizeof *flight);
    if (!flight) {
        return wp_ranks_agree(&run->ranks, request->call, run->step, WP_OUT_OF_MEMORY(error), NULL,
                              error);
    }
    *flight = (wp_flight){.run = run,
                          .began_ns = wp_clock_steady_ns(),
                          .io = run->io,
                          .progress.io = &flight->io,
                          .filling = WP_GATE_CLOSED,
                          .mutex = PTHREAD_MUTEX_INITIALIZER,
                          .changed = PTHREAD_COND_INITIALIZER};
    (void)snprintf(flight->reason, sizeof flight->reason, "%s", request->reason);
    wp_status status = arrange(flight, request, &needed, error);
    if (status != WP_OK || !needed) {
        wp_flight_release(flight, false);
        wp_flight_free(flight);
        return status;
    }
    run->flight = flight;
    run->save_again = false;
    run->saved_step = run->step;
    /* Among ranks the folder is claimed by now, and a rank that fails needs its path to say so. */
    status = run->ranks.group.world_size > 1 ? wp_flight_claim(flight, &flight->error) : WP_OK;
    record(flight,
           status == WP_OK ? store_unstaged(flight, request->blocking, &flight->error) : status);
    flight->progress.processor_ns = 0; /* so far it is part of the pause */
    bool sound = launch(flight, request->blocking);
    int64_t now_ns = wp_run_steady_ns(run);
    flight->pause_ns = now_ns - began_ns;
    wp_schedule_restart(&run->schedule, now_ns);
    bool over =
        request->blocking || ((!sound || !flight->threaded) && run->ranks.group.world_size == 1);
    return over ? wp_flight_land(run, request->call, error) : WP_OK;
}
