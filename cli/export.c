/* waypost export: a checkpoint as its framework's own loader opens it. */
#include "common/writing.h"

static cli_exit run(const cli_call *call) {
    wp_error error;
    const char *path = cli_text(call, "DST");
    json_t *root = cli_writing_begin(call, path);
    wp_export_options options = {.struct_size = sizeof options,
                                 .has_step = cli_has(call, "--step"),
                                 .step = cli_number(call, "--step", 0),
                                 .best = cli_has(call, "--best"),
                                 .entry = cli_text(call, "--entry"),
                                 .shard_bytes = (uint64_t)cli_number(call, "--shard-size", 0),
                                 .io = cli_progress_begin("Writing %s", path),
                                 .context = root,
                                 .on_message = cli_writing_message};
    wp_status status = wp_export(cli_text(call, "RUN"), path, &options, &error);
    cli_progress_end();
    return cli_writing_end(root, status, &error);
}

const cli_command cli_export_command = {
    .name = "export",
    .summary = "Write a model for from_pretrained or load_from_checkpoint",
    .description =
        "Writes a checkpoint's model so that its framework opens it with no Waypost installed. A "
        "Hugging Face model or a PEFT adapter becomes a folder, with its config and tokenizer. A "
        "LightningModule becomes a .ckpt file, with its hyperparameters.\n"
        "DST must be new, or an empty folder. The job may be running, or may have been killed.",
    .parameters =
        (const cli_parameter[]){
            {.name = "RUN", .type = CLI_PATH, .help = "A run or a checkpoint, or its URL."},
            {.name = "DST", .type = CLI_PATH, .help = "The folder or .ckpt file to write."},
            {.name = "--step",
             .type = CLI_INDEX,
             .value = "N",
             .help = "Take this step, and not the newest checkpoint."},
            {.name = "--best",
             .type = CLI_SWITCH,
             .help = "Take the best checkpoint by the run's first keep_best rule."},
            {.name = "--entry",
             .type = CLI_TEXT,
             .value = "NAME",
             .help = "Take this model, where the run holds several."},
            {.name = "--shard-size",
             .type = CLI_SIZE,
             .value = "SIZE",
             .help = "Divide a full model's weights into files of this size, not of 50GB."},
            CLI_JSON_OPTION,
            {0}},
    .examples =
        (const cli_example[]){
            {"Export the best model of a Trainer", "waypost export runs/sft my-model --best"},
            {"Export a step for Lightning", "waypost export runs/a model.ckpt --step 1200"},
            {0}},
    .run = run,
};
