#include "common/copy.h"

static cli_exit run(const cli_call *call) {
    return cli_copy(call, wp_mirror_pull, cli_text(call, "URL"), cli_text(call, "RUN"));
}

const cli_command cli_pull_command = {
    .name = "pull",
    .summary = "Copy a run from object storage",
    .description =
        "Downloads the checkpoints that the folder lacks, and verifies each before it commits it. "
        "It deletes no checkpoint, and needs the run's lock.\n"
        "Credentials, region and endpoint come from the AWS_* variables and profile files.",
    .parameters =
        (const cli_parameter[]){
            {.name = "URL",
             .type = CLI_TEXT,
             .help = "A mirror, s3://bucket/prefix, or one checkpoint in it."},
            {.name = "RUN",
             .type = CLI_PATH,
             .help = "The run's folder, which is created if need be."},
            CLI_NEWEST_OPTION,
            CLI_ONLY_STEP_OPTION,
            CLI_JSON_OPTION,
            {0},
        },
    .examples =
        (const cli_example[]){
            {"Fetch the latest weights to another machine",
             "waypost pull s3://my-bucket/digits runs/digits --newest"},
            {0},
        },
    .run = run,
};
