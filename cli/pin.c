/* waypost pin and waypost unpin. */
#include "common/contents.h"

/* The step's latest commit, or the newest checkpoint. A listing has damaged ones too. */
static const wp_checkpoint *choose(const cli_call *call, const wp_listing *listing) {
    for (size_t i = wp_listing_count(listing); i-- > 0;) {
        const wp_checkpoint *checkpoint = wp_listing_get(listing, i);
        if (checkpoint->step == cli_number(call, "--step", checkpoint->step)) {
            return checkpoint;
        }
    }
    return NULL;
}

static cli_exit refuse(const cli_call *call, const wp_listing *listing) {
    const char *path = cli_text(call, "PATH");
    if (wp_listing_count(listing) == 0) {
        return cli_refuse(CLI_FAILED, "%s holds no checkpoints.", path);
    }
    return cli_refuse(CLI_FAILED,
                      "%s has no checkpoint at step %s. `waypost ls` lists those that it has.",
                      path, cli_text(call, "--step"));
}

static cli_exit change(const cli_call *call, const wp_checkpoint *checkpoint, bool pinned) {
    wp_error error;
    if (wp_checkpoint_pin(checkpoint->path, pinned, &error) != WP_OK) {
        return cli_fail(&error);
    }
    bool changed = checkpoint->pinned != pinned;
    if (cli_has(call, "--json")) {
        json_t *root = json_object();
        cli_json_add(root, "path", cli_json_text(checkpoint->path));
        cli_json_add(root, "step", json_integer(checkpoint->step));
        cli_json_add(root, "pinned", json_boolean(pinned));
        cli_json_add(root, "changed", json_boolean(changed));
        cli_json_print(root);
    } else if (changed) {
        cli_line(CLI_PLAIN, "%s %s.", pinned ? "Pinned" : "Unpinned", checkpoint->path);
    } else {
        cli_line(CLI_PLAIN, "%s was %s pinned.", checkpoint->path, pinned ? "already" : "not");
    }
    return CLI_FINE;
}

static cli_exit run(const cli_call *call, bool pinned) {
    wp_listing *listing = NULL;
    wp_error error;
    if (wp_listing_open(cli_text(call, "PATH"), NULL, &listing, &error) != WP_OK) {
        return cli_fail(&error);
    }
    const wp_checkpoint *checkpoint = choose(call, listing);
    cli_exit status = checkpoint != NULL ? change(call, checkpoint, pinned) : refuse(call, listing);
    wp_listing_free(listing);
    return status;
}

static cli_exit run_pin(const cli_call *call) {
    return run(call, true);
}

static cli_exit run_unpin(const cli_call *call) {
    return run(call, false);
}

static const cli_parameter parameters[] = {
    {.name = "PATH", .type = CLI_PATH, .help = "A checkpoint, or a run."},
    CLI_STEP_OPTION("--step", "Take this step of a run, not its newest checkpoint."),
    CLI_JSON_OPTION,
    {0}};

const cli_command cli_pin_command = {
    .name = "pin",
    .summary = "Keep a checkpoint whatever the rules say",
    .description = "A pinned checkpoint is never pruned, and counts toward no limit. It can be "
                   "pinned while its job is training.",
    .parameters = parameters,
    .examples =
        (const cli_example[]){{"Keep step 1200", "waypost pin runs/digits --step 1200"}, {0}},
    .run = run_pin,
};

const cli_command cli_unpin_command = {
    .name = "unpin",
    .summary = "Hand a checkpoint back to the rules",
    .description = "Removes a pin. The checkpoint stays until the run is next pruned.",
    .parameters = parameters,
    .examples =
        (const cli_example[]){{"Let it go again", "waypost unpin runs/digits/000012-step-1200"},
                              {0}},
    .run = run_unpin,
};
