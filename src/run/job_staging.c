/* Getting a save's tensors into the staging area, or past it. */
#include "base/error.h"
#include "checkpoint/writer.h"
#include "os/file.h"
#include "run/save_job.h"

#define FIRST_STRETCH_BYTES (16 * WP_MIB)

static uint64_t bytes_left(const wp_packing *packing) {
    uint64_t size = 0;
    for (size_t i = 0; i < packing->file_count; i++) {
        size += packing->packed_files[i].done
                    ? 0
                    : wp_round_up(wp_packed_bytes(&packing->packed_files[i]), WP_BLOCK_BYTES);
    }
    return size;
}

/* Files that do not fit are written at once instead, which is slower but takes no memory. */
static void assign_staging(wp_save_job *job, bool peak_known) {
    wp_packing *packing = &job->packing;
    uint64_t room = wp_staging_allowance(job->staging, bytes_left(packing),
                                         job->config->ranks_on_this_machine, peak_known);
    bool indirect = false;
    for (int pass = 0; pass < 2; pass++) {
        uint64_t used = 0;
        for (size_t i = 0; i < packing->file_count; i++) {
            wp_packed_file *packed = &packing->packed_files[i];
            uint64_t size = wp_round_up(wp_packed_bytes(packed), WP_BLOCK_BYTES);
            if (!packed->done && size <= room - used && (pass == 0 || job->staging->area)) {
                packed->staged = pass ? job->staging->area + used : NULL;
                packed->filling = &job->control.filling;
                indirect = indirect || packed->indirect;
                used += size;
            }
        }
        if (pass == 0) {
            /* A second save of one step says nothing about what the next will need. */
            wp_staging_fit(job->staging, used, job->summary.about.step != job->folder->parent.step);
            room = wp_min(room, job->staging->size_bytes);
        }
    }
    if (indirect) {
        wp_staging_pin(job->staging, &job->config->state);
    }
}

/* Hashes the files that are expected to be unchanged where they lie, so they need no staging. */
static wp_status link_steady(wp_save_job *job, bool deferred, wp_error *error) {
    size_t count = 0;
    for (size_t i = 0; i < job->packing.file_count; i++) {
        wp_packed_file *packed = &job->packing.packed_files[i];
        if (packed->previous && packed->steady && !packed->done && packed->deferred == deferred) {
            job->chosen[count++] = packed;
        }
    }
    char **rooms = wp_arena_allocate(&job->packing.arena, count, sizeof *rooms);
    WP_TRY(rooms ? WP_OK : WP_OUT_OF_MEMORY(error));
    for (size_t i = 0; i < count; i++) {
        rooms[i] = job->chosen[i]->staged;
        job->chosen[i]->staged = NULL;
    }
    WP_TRY(wp_job_link(job, count, deferred, error));
    for (size_t i = 0; i < count; i++) {
        wp_packed_file *packed = job->chosen[i];
        packed->staged = packed->done ? NULL : rooms[i];
        if (packed->done && rooms[i]) {
            wp_staging_drop(job->staging, rooms[i], wp_packed_bytes(packed));
        }
    }
    return WP_OK;
}

/* Copies the part of the staged files that lies between two addresses of the staging area. */
static wp_status copy_range(const wp_packing *packing, uintptr_t from, uintptr_t to, wp_pick pick,
                            wp_progress *progress, wp_error *error) {
    wp_status status = WP_OK;
    wp_copier copier = {.only_start = pick == WP_PICK_DEFERRED_ON_DEVICE};
    for (size_t i = 0; status == WP_OK && i < packing->file_count; i++) {
        const wp_packed_file *packed = &packing->packed_files[i];
        uintptr_t base = (uintptr_t)packed->staged;
        uintptr_t begin = wp_max(from, base);
        uintptr_t end = wp_min(to, base + wp_packed_bytes(packed));
        if (packed->staged && begin < end) {
            uint64_t header = packed->data->header_bytes;
            status =
                wp_copier_add(&copier, packed->data, header + (begin - base), header + (end - base),
                              pick, packed->staged + (begin - base), error);
        }
    }
    return wp_copier_run(&copier, status, progress, error);
}

/* The writer may already be running. A copy outruns any disk, so each stretch that it is given can
 * be several times the last. With deferred tensors there are gaps, and it must wait for the end. */
wp_status wp_job_fill_staging(wp_save_job *job, wp_error *error) {
    const wp_staging *staging = job->staging;
    wp_status status = WP_OK;
    wp_progress progress = {.io = &job->config->io};
    uintptr_t at = (uintptr_t)staging->area;
    uintptr_t end = at + staging->size_bytes;
    uint64_t stretch = job->packing.any_deferred ? staging->size_bytes : FIRST_STRETCH_BYTES;
    for (; status == WP_OK && at < end; at += stretch, stretch *= 4) {
        status = copy_range(&job->packing, at, at + stretch, WP_PICK_UNDEFERRED, &progress, error);
        wp_gate_raise(&job->control.filling, at + stretch);
    }
    wp_gate_raise(&job->control.filling, WP_GATE_OPEN);
    return status;
}

bool wp_job_can_defer_transfers(const wp_save_job *job) {
    for (size_t i = 0; wp_io_can_start(&job->config->io) && i < job->packing.file_count; i++) {
        const wp_packed_file *packed = &job->packing.packed_files[i];
        for (size_t p = 0; packed->staged && p < packed->data->piece_count; p++) {
            if (wp_pick_of(&packed->data->pieces[p].tensor) == WP_PICK_DEFERRED_ON_DEVICE) {
                return true;
            }
        }
    }
    return false;
}

wp_status wp_job_start_transfers(wp_save_job *job, wp_error *error) {
    wp_progress progress = {.io = &job->config->io};
    job->control.transfers_under_way = true;
    WP_TRY(copy_range(&job->packing, 0, UINTPTR_MAX, WP_PICK_IMMEDIATE, &progress, error));
    return copy_range(&job->packing, 0, UINTPTR_MAX, WP_PICK_DEFERRED_ON_DEVICE, &progress, error);
}

void wp_job_finish_transfers(wp_save_job *job) {
    const wp_io *io = &job->config->io;
    wp_job_control *control = &job->control;
    wp_error problem;
    if (!control->transfers_under_way) {
        return;
    }
    control->transfers_under_way = false;
    problem.status = io->finish_transfer(io->context, &problem);
    if (problem.status != WP_OK && control->verdict.status == WP_OK) {
        control->verdict = problem;
    }
    wp_gate_raise(&control->filling, WP_GATE_OPEN);
}

/* Links or writes all that will not be staged. */
wp_status wp_job_store_unstaged(wp_save_job *job, bool blocking, bool peak_known, wp_error *error) {
    for (size_t i = 0; i < job->packing.file_count; i++) {
        wp_packed_file *packed = &job->packing.packed_files[i];
        if (packed->previous && wp_writer_sees_change(packed, &job->folder->parent.files)) {
            packed->previous = NULL;
        }
    }
    if (!blocking) {
        WP_TRY(link_steady(job, false, error));
        assign_staging(job, peak_known);
    }
    return wp_job_store(job, false, error);
}

wp_status wp_job_copy_deferred(wp_save_job *job, wp_error *error) {
    WP_TRY(link_steady(job, true, error));
    return copy_range(&job->packing, 0, UINTPTR_MAX, WP_PICK_DEFERRED, &job->progress, error);
}
