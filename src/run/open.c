/* Opening a run, registering its state, and freeing it. */
#include "base/error.h"
#include "checkpoint/destination.h"
#include "checkpoint/retire.h"
#include "run/run.h"
#include "store/commit.h"

#include <stdlib.h>
#include <unistd.h>

static wp_status keep_text(wp_run *run, const char **text, wp_error *error) {
    return !*text || (*text = wp_arena_text(&run->arena, *text)) ? WP_OK : WP_OUT_OF_MEMORY(error);
}

static wp_status check_options(const wp_run *run, wp_error *error) {
    const wp_run_options *options = &run->options;
    if ((unsigned)options->resume > WP_RESUME_NEVER || options->resume_step < 0) {
        return WP_FAIL(error, WP_INVALID, "There is no such step or way to resume.");
    }
    if (!run->state.capture || !run->state.restore) {
        return WP_FAIL(error, WP_INVALID, "A wp_state needs both capture and restore.");
    }
    if (run->ranks.group.world_size > 1 && !run->ranks.group.vote_start &&
        (options->handle_signals || wp_schedule_uses_time(&run->schedule))) {
        return WP_FAIL(error, WP_INVALID,
                       "To save by time or on a signal, a group needs vote_start and vote_finish.");
    }
    return WP_OK;
}

static wp_status take_options(wp_run *run, const char *directory, wp_error *error) {
    wp_run_options *options = &run->options;
    wp_path path;
    if (directory && strstr(directory, "://")) {
        return WP_FAIL(error, WP_INVALID,
                       "%s is a URL. A run lives in a folder; give the URL as its mirror.",
                       directory);
    }
    WP_TRY(wp_path_absolute(&path, directory, error));
    run->directory = wp_arena_text(&run->arena, path.text);
    WP_TRY(run->directory ? WP_OK : WP_OUT_OF_MEMORY(error));
    WP_TRY(wp_probe_open(run->directory, options, &run->probe, error));
    WP_TRY(keep_text(run, &options->start_from, error));
    WP_TRY(keep_text(run, &options->mirror, error));
    WP_TRY(wp_keep_copy(options->keep, &run->arena, &run->keep, error));
    run->scores = wp_arena_allocate(&run->arena, run->keep.best_count, sizeof *run->scores);
    WP_TRY(run->scores ? WP_OK : WP_OUT_OF_MEMORY(error));
    WP_TRY(wp_options_copy(&run->io, sizeof run->io, options->io, "wp_io", error));
    WP_TRY(wp_options_copy(&run->state, sizeof run->state, options->state, "wp_state", error));
    if (!options->state) {
        run->registry.io = &run->io;
        run->state.context = &run->registry;
        run->state.capture = wp_registry_capture;
        run->state.restore = wp_registry_restore;
    }
    WP_TRY(wp_schedule_init(&run->schedule, options->every_steps, options->every_ns,
                            options->max_overhead, error));
    WP_TRY(wp_signals_choose(options, &run->signals, error));
    return check_options(run, error);
}

static void relay(void *context, wp_level level, const char *message) {
    wp_inbox_post(context, level, "%s", message);
}

static wp_status take_folder(wp_run *run, wp_error *error) {
    wp_place place = WP_PLACE_OTHER;
    wp_run_entries entries;
    size_t swept = 0;
    WP_TRY(wp_place_identify(run->directory, &place, error));
    if (place == WP_PLACE_CHECKPOINT) {
        return WP_FAIL(error, WP_INVALID,
                       "%s is one checkpoint, not a run. Open the folder above it and ask for its "
                       "step, or start a new run from it.",
                       run->directory);
    }
    WP_TRY(wp_destination_check_folder(run->directory, error));
    WP_TRY(wp_folder_ensure(run->directory, error));
    WP_TRY(wp_lock_run(run->directory, &run->lock, error));
    if (!wp_lock_is_real(run->lock)) {
        wp_inbox_post(
            &run->inbox, WP_WARNING,
            "The file system of %s has no locks. A second writer would take over from this one, "
            "and what a killed one leaves behind is not removed.",
            run->directory);
    } else if (wp_commit_sweep(run->directory, &swept, error) != WP_OK) {
        wp_inbox_post(&run->inbox, WP_WARNING,
                      "%s It is no checkpoint, and you can delete it by hand.", error->message);
    }
    if (swept) {
        wp_inbox_post(&run->inbox, WP_INFO, "Removed %zu unfinished folder%s from %s.", swept,
                      swept == 1 ? "" : "s", run->directory);
    }
    wp_status status = wp_run_entries_list(run->directory, &entries, error);
    run->last_commit = entries.last_commit;
    wp_run_entries_free(&entries);
    if (status == WP_OK && run->options.mirror && !run->probe) {
        wp_mirror_wait_state wait = wp_mirror_wait_begin(run);
        const wp_io io = {sizeof io, .context = &wait, .progress = wp_mirror_wait_poll};
        WP_TRY(wp_mirror_open(run->options.mirror, run->directory, &run->keep, &io, relay,
                              &run->inbox, &run->mirror, error));
        if (run->ranks.group.world_size > 1) {
            wp_mirror_publish_state(run->mirror);
        }
        run->last_commit = wp_max(run->last_commit, wp_mirror_last_commit(run->mirror));
    }
    return status;
}

/* It only has to differ between runs, and must draw on no generator of the program's. */
static wp_hash new_identity(const wp_run *run) {
    struct {
        int64_t wall_ns, steady_ns, process, address;
        char host[64];
    } facts = {wp_clock_wall_ns(), wp_clock_steady_ns(), getpid(), (intptr_t)run, ""};
    (void)gethostname(facts.host, sizeof facts.host - 1);
    return wp_hash_bytes(&facts, sizeof facts);
}

wp_status wp_run_open(const char *directory, const wp_run_options *options, wp_run **out,
                      wp_error *error) {
    wp_status status = WP_OK;
    wp_error spare;
    error = error ? error : &spare;
    *out = NULL;
    wp_run *run = malloc(sizeof *run);
    if (!run) {
        return WP_OUT_OF_MEMORY(error);
    }
    *run = (wp_run){.inbox.mutex = PTHREAD_MUTEX_INITIALIZER,
                    .fork_depth = wp_fork_depth(),
                    .saved_step = -1,
                    .retention_owed = true};
    run->identity = new_identity(run);
    WP_CHECK(wp_options_copy(&run->options, sizeof run->options, options, "wp_run_options", error));
    WP_CHECK(wp_ranks_init(&run->ranks, run->options.group, error));
    status = take_options(run, directory, error);
    if (status == WP_OK && wp_ranks_lead(&run->ranks)) {
        status = take_folder(run, error);
    }
    WP_CHECK(wp_ranks_meet(&run->ranks, run->directory, status, error));
    wp_signals_acquire(&run->signals);
    wp_inbox_deliver(&run->inbox, run->options.on_message, run->options.context);
    *out = run;
    return WP_OK;
done:
    wp_run_free(run);
    return status;
}

void wp_run_free(wp_run *run) {
    if (run->mirror) {
        wp_mirror_close(run->mirror);
    }
    wp_inbox_deliver(&run->inbox, run->options.on_message, run->options.context);
    wp_staging_free(&run->staging);
    wp_lock_release(run->lock);
    wp_signals_release(&run->signals);
    for (size_t i = 0; i < run->metric_count; i++) {
        free(run->metrics[i].name);
    }
    free(run->metrics);
    wp_probe_free(run->probe);
    wp_ranks_free(&run->ranks);
    wp_registry_free(&run->registry);
    wp_samples_free(&run->samples);
    wp_previous_files_free(&run->previous_files);
    wp_previous_files_free(&run->initial);
    wp_poisons_free(&run->poisons);
    wp_catalog_free(&run->restored);
    wp_catalog_free(&run->found_damaged);
    wp_arena_free(&run->arena);
    free(run);
}

static wp_status check_registering(const wp_run *run, const char *name, wp_error *error) {
    if (!run || run->resumed || run->state.context != &run->registry) {
        return WP_FAIL(error, WP_INVALID,
                       "%s cannot be registered: that is for an open run with no wp_state, before "
                       "wp_run_resume.",
                       name ? name : "State");
    }
    return WP_OK;
}

wp_status wp_run_add_tensor(wp_run *run, const char *name, const wp_tensor *tensor,
                            wp_error *error) {
    WP_TRY(check_registering(run, name, error));
    return wp_registry_add_tensor(&run->registry, name, tensor, error);
}

wp_status wp_run_add_array(wp_run *run, const char *name, wp_dtype dtype, void *data, size_t count,
                           wp_error *error) {
    int64_t shape[] = {(int64_t)count};
    return wp_run_add_tensor(run, name, &(wp_tensor){dtype, 1, shape, .data = data}, error);
}

wp_status wp_run_add_integer(wp_run *run, const char *name, int64_t *value, wp_error *error) {
    WP_TRY(check_registering(run, name, error));
    return wp_registry_add_value(&run->registry, name, WP_INTEGER, value, sizeof *value, error);
}

wp_status wp_run_add_real(wp_run *run, const char *name, double *value, wp_error *error) {
    WP_TRY(check_registering(run, name, error));
    return wp_registry_add_value(&run->registry, name, WP_REAL, value, sizeof *value, error);
}

wp_status wp_run_add_bytes(wp_run *run, const char *name, void *data, size_t size_bytes,
                           wp_error *error) {
    WP_TRY(check_registering(run, name, error));
    return wp_registry_add_value(&run->registry, name, WP_BYTES, data, size_bytes, error);
}
