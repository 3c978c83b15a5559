/* Opening a run, registering its state, and freeing it. */
#include "base/error.h"
#include "checkpoint/catalog.h"
#include "ranks/meeting.h"
#include "run/mirror_wait.h"
#include "run/run.h"
#include "store/node.h"

#include <stdlib.h>

static wp_status keep_text(wp_run *run, const char **text, wp_error *error) {
    return !*text || (*text = wp_arena_text(&run->arena, *text)) ? WP_OK : WP_OUT_OF_MEMORY(error);
}

static wp_status check_options(const wp_run *run, wp_error *error) {
    const wp_run_options *options = &run->config.options;
    if ((unsigned)options->resume > WP_RESUME_NEVER || options->resume_step < 0) {
        return WP_FAIL(error, WP_INVALID, "There is no such step or way to resume.");
    }
    if (options->stop_after_ns < 0) {
        return WP_FAIL(error, WP_INVALID, "The time to stop after is negative.");
    }
    if (options->mirror_every_commits < 0 || options->mirror_every_ns < 0) {
        return WP_FAIL(error, WP_INVALID,
                       "The interval between uploads to the mirror is negative.");
    }
    if ((options->mirror_every_commits || options->mirror_every_ns) && !options->mirror) {
        return WP_FAIL(error, WP_INVALID, "mirror_every needs a mirror, and the run has none.");
    }
    if (!run->config.state.capture || !run->config.state.restore) {
        return WP_FAIL(error, WP_INVALID, "A wp_state needs both capture and restore.");
    }
    if (run->ranks.group.world_size > 1 && !run->ranks.group.vote_start &&
        (options->handle_signals || options->stop_after_ns ||
         wp_schedule_uses_time(&run->schedule))) {
        return WP_FAIL(error, WP_INVALID,
                       "To save by time or on a signal, a group needs vote_start and vote_finish.");
    }
    return WP_OK;
}

static wp_status take_options(wp_run *run, const char *directory, wp_error *error) {
    wp_run_options *options = &run->config.options;
    wp_path path;
    if (directory && strstr(directory, "://")) {
        return WP_FAIL(error, WP_INVALID,
                       "%s is a URL. A run lives in a folder; give the URL as its mirror.",
                       directory);
    }
    WP_TRY(wp_path_absolute(&path, directory, error));
    run->config.directory = wp_arena_text(&run->arena, path.text);
    WP_TRY(run->config.directory ? WP_OK : WP_OUT_OF_MEMORY(error));
    WP_TRY(wp_probe_open(run->config.directory, options, &run->config.probe, error));
    WP_TRY(keep_text(run, &options->start_from, error));
    WP_TRY(keep_text(run, &options->mirror, error));
    WP_TRY(wp_keep_copy(options->keep, &run->arena, &run->config.keep, error));
    WP_TRY(wp_step_metrics_init(&run->metrics, &run->config.keep, error));
    run->staging.limit_bytes = options->staging_limit_bytes;
    WP_TRY(wp_options_copy(&run->config.io, sizeof run->config.io, options->io, "wp_io", error));
    WP_TRY(wp_options_copy(&run->config.state, sizeof run->config.state, options->state, "wp_state",
                           error));
    if (!options->state) {
        run->registry.io = &run->config.io;
        run->config.state.context = &run->registry;
        run->config.state.capture = wp_registry_capture;
        run->config.state.restore = wp_registry_restore;
    }
    WP_TRY(wp_schedule_init(&run->schedule, options->every_steps, options->every_ns,
                            options->max_overhead, error));
    if (options->stop_after_ns > 0 && !run->config.probe) {
        int64_t now_ns = wp_config_steady_ns(&run->config);
        run->deadline = (wp_deadline){true, now_ns, options->stop_after_ns,
                                      .steps_ahead = run->ranks.group.world_size > 1 ? 2 : 1};
    }
    WP_TRY(wp_signals_choose(options, &run->signals, error));
    return check_options(run, error);
}

static void relay(void *context, wp_level level, const char *message) {
    wp_inbox_post(context, level, "%s", message);
}

/* Its place is left out where it is the mirror. */
static wp_board board_of(const wp_run *run) {
    const wp_config *config = &run->config;
    return (wp_board){{config->is_spread ? NULL : &wp_folder_store, .path = config->directory},
                      run->ranks.token,
                      config->group.rank,
                      config->group.world_size,
                      run->ranks.keepers};
}

static wp_status open_mirror(wp_run *run, wp_error *error) {
    wp_config *config = &run->config;
    const wp_run_options *options = &config->options;
    wp_mirror_wait_state wait = wp_mirror_wait_begin(config);
    const wp_io io = {sizeof io, .context = &wait, .progress = wp_mirror_wait_poll};
    WP_TRY(wp_mirror_open(options->mirror, config->directory, &config->keep, &io, relay,
                          &run->inbox, &config->mirror, error));
    if (config->group.world_size > 1) {
        wp_mirror_lead(config->mirror, board_of(run));
    }
    run->folder->last_commit =
        wp_max(run->folder->last_commit, wp_mirror_last_commit(config->mirror));
    bool reads_clock = options->clock_ns && options->mirror_every_ns;
    /* To stop in time, the run must have seen how long an upload takes. */
    wp_mirror_thin(
        config->mirror,
        (wp_thinning){options->mirror_every_commits, options->mirror_every_ns, run->deadline.is_set,
                      run->folder->last_commit,
                      reads_clock ? options->clock_ns(options->context) : wp_clock_wall_ns()});
    return WP_OK;
}

static wp_status join_mirror(wp_run *run, wp_error *error) {
    wp_config *config = &run->config;
    const wp_share_settings settings = {config->options.mirror,
                                        config->directory,
                                        board_of(run),
                                        config->options.never_link,
                                        relay,
                                        &run->inbox};
    return wp_share_uploader_start(&settings, &config->share_uploader, error);
}

static void remark_on_delay(void *context) {
    wp_run *run = context;
    if (wp_ranks_lead(&run->ranks)) {
        wp_inbox_post(&run->inbox, WP_NOTICE,
                      "Not every rank sees %s yet. A network file system can take a minute to show "
                      "it. If each machine has a disk of its own, pass shared=False.",
                      run->config.directory);
        wp_config_deliver(&run->config);
    }
}

/* Ranks that turn out to share a folder that has never been a node's use it as any shared one. */
static wp_status find_nodes(wp_run *run, wp_error *error) {
    wp_config *config = &run->config;
    wp_ranks *ranks = &run->ranks;
    if (config->options.unshared) {
        wp_status status = wp_run_folder_create(config->directory, error);
        wp_agreement marked = {.highest = wp_node_is_marked(config->directory)};
        WP_TRY(wp_ranks_find_nodes(ranks, config->directory, status, error));
        WP_TRY(wp_ranks_agree(ranks, WP_CALL_OPEN, 0, WP_OK, &marked, error));
        config->is_spread = ranks->node_count > 1 || marked.highest;
    }
    if (config->is_spread && config->keep.only_count) {
        return WP_FAIL(error, WP_UNSUPPORTED,
                       "keep_only needs a folder that all ranks share, and with shared=False %s "
                       "holds only one node's part. Leave out keep_only.",
                       config->directory);
    }
    config->keeps_folder = ranks->keepers[config->group.rank] == config->group.rank;
    config->ranks_on_this_machine = ranks->on_this_machine;
    return WP_OK;
}

/* An unfinished save may be one that another node has committed, so the sweep comes after the nodes
 * are level. */
static wp_status open_together(wp_run *run, wp_status status, wp_error *error) {
    wp_config *config = &run->config;
    wp_ranks *ranks = &run->ranks;
    wp_agreement same = {.shared = {config->options.unshared, config->options.mirror != NULL}};
    WP_TRY(wp_ranks_greet(ranks, status, error));
    WP_TRY(wp_ranks_agree(ranks, WP_CALL_OPEN, 0, WP_OK, &same, error));
    if (!same.shared[0] || (config->options.unshared && !same.shared[1])) {
        return WP_FAIL(error, WP_INVALID,
                       "All ranks must be given the same `shared` and `mirror`.");
    }
    WP_TRY(find_nodes(run, error));
    status = wp_run_folder_open(config, &run->folder, error);
    if (config->is_spread) {
        WP_TRY(wp_ranks_agree(ranks, WP_CALL_OPEN, 0, status, NULL, error));
        WP_TRY(wp_run_level_nodes(run, WP_CALL_OPEN, !config->options.no_journal, error));
    }
    status = status == WP_OK ? wp_run_folder_sweep(run->folder, error) : status;
    bool has_mirror = config->options.mirror && !config->probe;
    status =
        status == WP_OK && has_mirror && wp_ranks_lead(ranks) ? open_mirror(run, error) : status;
    WP_TRY(wp_ranks_agree(ranks, WP_CALL_OPEN, 0, status, NULL, error));
    if (config->group.world_size == 1) {
        return WP_OK;
    }
    WP_TRY(config->options.unshared
               ? WP_OK
               : wp_ranks_meet(ranks, config->directory, &config->io, remark_on_delay, run, error));
    status = has_mirror && !wp_ranks_lead(ranks) ? join_mirror(run, error) : WP_OK;
    return wp_ranks_agree(ranks, WP_CALL_OPEN, 0, status, NULL, error);
}

static void start_listening(wp_run *run) {
    bool can_vote = run->ranks.group.world_size == 1 || run->ranks.group.vote_start;
    const char *refusal = !wp_ranks_lead(&run->ranks)
                              ? "Only the folder on the node of rank 0 takes requests."
                          : run->config.probe ? "The job runs under `waypost check`."
                          : can_vote          ? NULL
                                              : "The job's group of ranks has no vote_start.";
    run->config.listener =
        wp_listener_start(run->config.directory, wp_lock_token(run->folder->lock), refusal,
                          wp_staging_allows_thread(&run->staging, false));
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
                    .config.inbox = &run->inbox,
                    .recording.mutex = PTHREAD_MUTEX_INITIALIZER,
                    .training.saved_step = -1};
    WP_CHECK(wp_options_copy(&run->config.options, sizeof run->config.options, options,
                             "wp_run_options", error));
    WP_CHECK(wp_ranks_init(&run->ranks, run->config.options.group, error));
    run->config.group = run->ranks.group;
    WP_CHECK(open_together(run, take_options(run, directory, error), error));
    if (run->config.keeps_folder) {
        start_listening(run);
    }
    wp_signals_acquire(&run->signals);
    wp_config_deliver(&run->config);
    *out = run;
    return WP_OK;
done:
    wp_run_free(run);
    return status;
}

void wp_run_free(wp_run *run) {
    if (run->config.mirror) {
        wp_mirror_close(run->config.mirror);
    }
    wp_share_uploader_close(run->config.share_uploader);
    wp_listener_stop(run->config.listener);
    wp_recording_free(run);
    wp_config_deliver(&run->config);
    wp_staging_free(&run->staging);
    wp_run_folder_free(run->folder);
    wp_signals_release(&run->signals);
    wp_step_metrics_free(&run->metrics);
    wp_probe_free(run->config.probe);
    wp_ranks_free(&run->ranks);
    wp_registry_free(&run->registry);
    wp_table_free(&run->samples);
    wp_catalog_free(&run->restored);
    wp_arena_free(&run->arena);
    free(run);
}

static wp_status check_registering(const wp_run *run, const char *name, wp_error *error) {
    if (!run || run->resumed || run->config.state.context != &run->registry) {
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
