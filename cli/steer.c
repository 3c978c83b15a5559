/* waypost save, waypost stop and waypost rollback. */
#include "common/contents.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static void print_json(const char *path, const wp_answer *answer) {
    json_t *root = json_object();
    char *checkpoint = cli_format("%s/%s", path, answer->name);
    cli_json_add(root, "path", answer->step < 0 ? json_null() : cli_json_text(checkpoint));
    cli_json_add(root, "step", answer->step < 0 ? json_null() : json_integer(answer->step));
    cli_json_print(root);
    free(checkpoint);
}

static cli_exit ask(const cli_call *call, bool stop) {
    char *path = cli_run_path(call);
    wp_ask_options options = {sizeof options, stop, cli_number(call, "--timeout", 0),
                              cli_progress_begin("Waiting for the job of %s", path)};
    wp_answer answer;
    wp_error error;
    wp_status status = wp_ask(path, &options, &answer, &error);
    cli_progress_end();
    if (status == WP_OK && cli_has(call, "--json")) {
        print_json(path, &answer);
    } else if (status == WP_OK && answer.step < 0) {
        cli_line(CLI_PLAIN, "The job has ended, with nothing to save.");
    } else if (status == WP_OK) {
        cli_line(CLI_PLAIN, "Saved step %" PRId64 " to %s/%s.%s", answer.step, path, answer.name,
                 stop ? " The job has stopped." : "");
    }
    free(path);
    return status == WP_OK ? CLI_FINE : cli_fail(&error);
}

static cli_exit run_save(const cli_call *call) {
    return ask(call, false);
}

static cli_exit run_stop(const cli_call *call) {
    return ask(call, true);
}

static cli_exit run_rollback(const cli_call *call) {
    if (!cli_has(call, "--to")) {
        return cli_usage(call->command, "Give the step to go back to, with --to.");
    }
    char *path = cli_run_path(call);
    const char **keep = (const char **)cli_allocate(call->count, sizeof *keep);
    wp_rollback rollback = {sizeof rollback, true, cli_number(call, "--to", 0), .keep = keep};
    for (size_t i = 0; i < call->count; i++) {
        if (strcmp(call->values[i].name, "--keep") == 0) {
            keep[rollback.keep_count++] = call->values[i].text;
        }
    }
    wp_answer answer;
    wp_error error;
    wp_status status =
        wp_roll_back(path, &rollback, cli_progress_begin("Rolling %s back", path), &answer, &error);
    cli_progress_end();
    if (status == WP_OK && cli_has(call, "--json")) {
        print_json(path, &answer);
    } else if (status == WP_OK) {
        cli_line(CLI_PLAIN, "The next job resumes from step %" PRId64 " (%s/%s).", answer.step,
                 path, answer.name);
    }
    cli_exit outcome = status == WP_OK ? CLI_FINE : cli_fail(&error);
    if (status == WP_LOCKED) {
        cli_note("End the job first, with `waypost stop`.");
    }
    free((void *)keep);
    free(path);
    return outcome;
}

static const cli_parameter asking[] = {
    CLI_RUN_ARGUMENT,
    {.name = "--timeout",
     .type = CLI_DURATION,
     .value = "TIME",
     .help = "Give up after so long. Without it, wait as long as the job lives."},
    CLI_JSON_OPTION,
    {0}};

const cli_command cli_save_command = {
    .name = "save",
    .summary = "Ask the live job to save",
    .description = "The job saves when its step ends, and this waits for the commit. The request "
                   "goes through the run's folder, so it works from any machine that can write "
                   "there. It fails if no job is live.",
    .parameters = asking,
    .examples = (const cli_example[]){{"Get a checkpoint now", "waypost save runs/digits"}, {0}},
    .run = run_save,
};

const cli_command cli_stop_command = {
    .name = "stop",
    .summary = "Ask the live job to save and exit",
    .description = "As `waypost save`, but the job then exits as it would on SIGTERM. This returns "
                   "once the job has let go of the run.",
    .parameters = asking,
    .examples =
        (const cli_example[]){{"End a job and lose no step", "waypost stop runs/digits"}, {0}},
    .run = run_stop,
};

const cli_command cli_rollback_command = {
    .name = "rollback",
    .summary = "Make an earlier step the newest of a stopped run",
    .description = "Commits a verified copy of that step, from which the next job resumes. It "
                   "deletes nothing: the later checkpoints become abandoned, and you can go back "
                   "to one in the same way while the rules keep it.",
    .parameters =
        (const cli_parameter[]){
            CLI_RUN_ARGUMENT,
            {.name = "--to", .type = CLI_INDEX, .value = "STEP", .help = "The step to go back to."},
            {.name = "--keep",
             .type = CLI_TEXT,
             .value = "ENTRY",
             .repeats = true,
             .help = "Take this top-level entry from the checkpoint that was newest. May repeat."},
            CLI_JSON_OPTION,
            {0}},
    .examples = (const cli_example[]){{"Go back, and skip the batches since",
                                       "waypost rollback runs/digits --to 1100 --keep data"},
                                      {0}},
    .run = run_rollback,
};
