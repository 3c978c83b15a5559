#include "common/copy.h"

static cli_exit run(const cli_call *call) {
    return cli_copy(call, wp_mirror_push, cli_text(call, "RUN"), cli_text(call, "URL"));
}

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
            {.name = "URL", .type = CLI_TEXT, .help = "The run's mirror: s3://bucket/prefix."},
            CLI_NEWEST_OPTION,
            CLI_ONLY_STEP_OPTION,
            CLI_JSON_OPTION,
            {0},
        },
    .examples =
        (const cli_example[]){
            {"Back a run up", "waypost push runs/digits s3://my-bucket/digits"},
            {0},
        },
    .run = run,
};
