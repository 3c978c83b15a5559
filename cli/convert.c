/* waypost convert: any readable format to Waypost, safetensors or npz. */
#include "common/rules.h"
#include "common/writing.h"

static cli_exit run(const cli_call *call) {
    wp_error error;
    wp_reader *source = NULL;
    const char *path = cli_text(call, "DST");
    json_t *root = cli_writing_begin(call, path);
    wp_status status = cli_source_open(call, &source, &error);
    if (status == WP_OK) {
        wp_convert_options options = {.struct_size = sizeof options,
                                      .format = cli_text(call, "--format"),
                                      .rules = call->rules,
                                      .shard_bytes = (uint64_t)cli_number(call, "--shard-size", 0),
                                      .overwrite = cli_has(call, "--force"),
                                      .io = cli_progress_begin("Writing %s", path),
                                      .context = root,
                                      .on_message = cli_writing_message};
        status = wp_convert(source, path, &options, &error);
        cli_progress_end();
    }
    wp_reader_close(source);
    return cli_writing_end(root, status, &error);
}

const cli_command cli_convert_command = {
    .name = "convert",
    .summary = "Convert a checkpoint to Waypost, safetensors or npz",
    .description =
        "Reads a run, a checkpoint or another tool's file, and writes it in the format that DST's "
        "ending names: .safetensors, .npz, or otherwise a Waypost checkpoint folder. DST appears "
        "whole or not at all. What the format cannot hold is refused or reported. For a "
        "folder that from_pretrained opens, use 'waypost export'.\n"
        "A pattern is a name, a wildcard with *, ? and [a-z], or re: and a regular expression. "
        "It matches a whole name, and a plain name also takes its branch. Patterns see the names "
        "of SRC within the subtree. One that matches nothing is an error.",
    .parameters =
        (const cli_parameter[]){
            {.name = "SRC",
             .type = CLI_PATH,
             .help = "A run or a checkpoint, also at an s3:// URL, or another tool's file."},
            {.name = "DST", .type = CLI_PATH, .help = "The file or folder to write."},
            CLI_RULE_OPTIONS,
            {.name = "--format",
             .type = CLI_TEXT,
             .value = "FORMAT",
             .help = "Write waypost, safetensors or npz, whatever DST's ending.",
             .choices = (const char *const[]){"waypost", "safetensors", "npz", NULL}},
            {.name = "--shard-size",
             .type = CLI_SIZE,
             .value = "SIZE",
             .help = "Make DST a folder of safetensors files of this size, such as 5GB, with the "
                     "index that transformers reads."},
            {.name = "--force", .type = CLI_SWITCH, .help = "Replace DST if it exists."},
            CLI_JSON_OPTION,
            {0}},
    .examples =
        (const cli_example[]){
            {"Export the newest weights of a run",
             "waypost convert runs/digits model.safetensors --subtree model"},
            {"Drop a prefix and halve the size",
             "waypost convert best.pt best.safetensors --rename 'module.*=*' --cast bfloat16"},
            {"Write shards for transformers",
             "waypost convert pytorch_model.bin out --shard-size 5GB"},
            {0}},
    .run = run,
};
