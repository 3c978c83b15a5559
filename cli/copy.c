/* waypost push and waypost pull. */
#include "cli.h"

#include <inttypes.h>

typedef struct tally {
    json_t *list; /* NULL unless the report is JSON */
    uint64_t copied;
    uint64_t present;
    uint64_t damaged;
    uint64_t moved_bytes;
} tally;

static void add_json(json_t *list, const wp_mirrored *checkpoint, const char *result) {
    json_t *item = cli_json_add(list, NULL, json_object());
    cli_json_add(item, "name", cli_json_text(checkpoint->name));
    cli_json_add(item, "step", json_integer(checkpoint->step));
    cli_json_add(item, "result", cli_json_text(result));
    cli_json_add(item, "size_bytes", cli_json_count(checkpoint->size_bytes));
    cli_json_add(item, "moved_bytes", cli_json_count(checkpoint->moved_bytes));
    cli_json_add(item, "damage", cli_json_text(checkpoint->damage));
}

static void report(void *context, const wp_mirrored *checkpoint) {
    tally *sums = context;
    bool copied = !checkpoint->damage && !checkpoint->was_present;
    sums->copied += copied;
    sums->present += checkpoint->was_present;
    sums->damaged += checkpoint->damage != NULL;
    sums->moved_bytes += checkpoint->moved_bytes;
    char size[32];
    char moved[32];
    if (sums->list) {
        add_json(sums->list, checkpoint,
                 copied               ? "copied"
                 : checkpoint->damage ? "damaged"
                                      : "present");
    } else if (checkpoint->damage) {
        cli_line(CLI_BAD, "%s  not copied", checkpoint->name);
        cli_lines(CLI_PLAIN, 2, checkpoint->damage);
    } else if (copied) {
        cli_line(CLI_PLAIN, "%s  %s, of which %s over the network", checkpoint->name,
                 wp_size_format(checkpoint->size_bytes, size),
                 wp_size_format(checkpoint->moved_bytes, moved));
    }
}

static void remark(void *context, wp_level level, const char *message) {
    (void)context;
    (void)level;
    cli_note("%s", message);
}

static void summarize(const tally *sums, const char *to) {
    cli_write(CLI_PLAIN, "Copied %" PRIu64 " checkpoint%s to %s.", sums->copied,
              cli_plural(sums->copied), to);
    if (sums->present) {
        cli_write(CLI_PLAIN, " %" PRIu64 " %s there already.", sums->present,
                  sums->present == 1 ? "was" : "were");
    }
    if (sums->damaged) {
        cli_write(CLI_BAD, " %" PRIu64 " %s damaged.", sums->damaged,
                  sums->damaged == 1 ? "is" : "are");
    }
    cli_newline();
}

static cli_exit run(const cli_call *call, bool pushing) {
    const char *from = cli_text(call, pushing ? "RUN" : "URL");
    const char *to = cli_text(call, pushing ? "URL" : "RUN");
    if (cli_has(call, "--newest") && cli_has(call, "--step")) {
        return cli_usage(call->command, "Give --newest or --step, not both.");
    }
    json_t *root = cli_has(call, "--json") ? json_object() : NULL;
    tally sums = {.list = root ? cli_json_add(root, "checkpoints", json_array()) : NULL};
    const wp_mirror_options options = {.struct_size = sizeof options,
                                       .newest = cli_has(call, "--newest"),
                                       .has_step = cli_has(call, "--step"),
                                       .step = cli_number(call, "--step", 0),
                                       .io = cli_progress_begin("Copying"),
                                       .context = &sums,
                                       .on_checkpoint = report,
                                       .on_message = remark};
    wp_error error;
    wp_status status = (pushing ? wp_mirror_push : wp_mirror_pull)(from, to, &options, &error);
    cli_progress_end();
    if (status != WP_OK && !(status == WP_CORRUPT && sums.damaged)) {
        json_decref(root);
        return cli_fail(&error);
    }
    if (root) {
        cli_json_add(root, "moved_bytes", cli_json_count(sums.moved_bytes));
        cli_json_print(root);
    } else {
        summarize(&sums, to);
    }
    return sums.damaged ? CLI_FINDING : CLI_FINE;
}

static cli_exit run_push(const cli_call *call) {
    return run(call, true);
}

static cli_exit run_pull(const cli_call *call) {
    return run(call, false);
}

/* clang-format off */
#define COPY_OPTIONS \
    {.name = "--newest", .type = CLI_SWITCH, \
     .help = "Copy only the newest checkpoint that is free of damage."}, \
    {.name = "--step", .type = CLI_INTEGER, .value = "N", \
     .help = "Copy only the latest commit of this step."}, \
    CLI_JSON_OPTION
/* clang-format on */

const cli_command cli_push_command = {
    .name = "push",
    .summary = "Copy a run to object storage",
    .description =
        "Verifies and uploads the checkpoints that the bucket lacks, and brings its pins and later "
        "metrics up to date. Files that did not change between checkpoints are copied on the "
        "server. It deletes no checkpoint, and works while the run is training.\n"
        "Credentials, region and endpoint come from the AWS_* variables and profile files.",
    .parameters =
        (const cli_parameter[]){
            {.name = "RUN", .type = CLI_PATH, .help = "A run, or one checkpoint in a run."},
            {.name = "URL",
             .type = CLI_TEXT,
             .help = "The mirror: s3://bucket/prefix or a folder."},
            COPY_OPTIONS,
            {0}},
    .examples =
        (const cli_example[]){{"Back a run up", "waypost push runs/digits s3://my-bucket/digits"},
                              {0}},
    .run = run_push,
};

const cli_command cli_pull_command = {
    .name = "pull",
    .summary = "Copy a run from object storage",
    .description =
        "Downloads the checkpoints that the folder lacks, and verifies each before it commits it. "
        "It deletes no checkpoint, and needs the run's lock.\n"
        "Credentials, region and endpoint come from the AWS_* variables and profile files.",
    .parameters =
        (const cli_parameter[]){{.name = "URL",
                                 .type = CLI_TEXT,
                                 .help = "A mirror's URL or folder, or one checkpoint in it."},
                                {.name = "RUN",
                                 .type = CLI_PATH,
                                 .help = "The run's folder, which is created if need be."},
                                COPY_OPTIONS,
                                {0}},
    .examples = (const cli_example[]){{"Fetch the latest weights to another machine",
                                       "waypost pull s3://my-bucket/digits runs/digits --newest"},
                                      {0}},
    .run = run_pull,
};
