/* waypost diff: where two checkpoints differ, and by how much. */
#include "common/compare.h"

static void print_json(wp_reader *const readers[2], const cli_comparison *comparison) {
    json_t *root = json_object();
    cli_json_add(root, "a", cli_json_text(wp_reader_path(readers[0])));
    cli_json_add(root, "b", cli_json_text(wp_reader_path(readers[1])));
    cli_json_add(root, "identical", json_boolean(comparison->count == 0));
    cli_json_add(root, "tensor_count", cli_json_count(comparison->tensor_count));
    cli_json_add(root, "value_count", cli_json_count(comparison->value_count));
    cli_json_add(root, "ignored_count", cli_json_count(comparison->ignored_count));
    cli_json_add(root, "differences", cli_comparison_json(comparison));
    cli_json_print(root);
}

static bool only_generators_differ(const cli_comparison *comparison) {
    bool only = comparison->count > 0;
    for (size_t i = 0; i < comparison->count; i++) {
        only = only && cli_name_matches(comparison->items[i].name, WP_GENERATORS_KEY);
    }
    return only;
}

static void print_text(wp_reader *const readers[2], const cli_comparison *comparison) {
    static const char *const sides[] = {"A", "B"};
    for (size_t side = 0; side < 2; side++) {
        cli_write(CLI_BOLD, "%s", sides[side]);
        cli_line(CLI_PLAIN, "  %s", wp_reader_path(readers[side]));
    }
    cli_newline();
    cli_table table = {0};
    for (size_t i = 0; i < comparison->count; i++) {
        cli_difference_add_row(&table, comparison, i, sides);
    }
    cli_table_print(&table);
    if (comparison->count == 0) {
        cli_write(CLI_GOOD, "A and B are identical, bit for bit:");
    } else {
        cli_newline();
        cli_write(CLI_BAD, "%zu difference%s", comparison->count, cli_plural(comparison->count));
        cli_write(CLI_PLAIN, " in");
    }
    cli_line(CLI_PLAIN, " %zu tensor%s and %zu value%s.", comparison->tensor_count,
             cli_plural(comparison->tensor_count), comparison->value_count,
             cli_plural(comparison->value_count));
    if (only_generators_differ(comparison)) {
        cli_line(CLI_PLAIN,
                 "Only the global generators differ, as unseeded ones do in any two processes.");
        cli_line(CLI_PLAIN,
                 "All else is identical. Leave them out with --skip " WP_GENERATORS_KEY ".");
    }
    if (comparison->ignored_count > 0) {
        cli_line(CLI_DIM, "Left out: %zu value%s that the other side's format cannot hold.",
                 comparison->ignored_count, cli_plural(comparison->ignored_count));
    }
}

static cli_exit report(const cli_call *call, wp_reader *const readers[2],
                       const cli_comparison *comparison) {
    if (comparison->count + comparison->tensor_count + comparison->value_count == 0) {
        bool filtered = cli_has(call, "--only") || cli_has(call, "--skip");
        return cli_refuse(filtered ? CLI_USAGE : CLI_FAILED, "There is nothing to compare: %s.",
                          filtered ? "no name passes --only and --skip" : "both are empty");
    }
    if (cli_has(call, "--json")) {
        print_json(readers, comparison);
    } else {
        print_text(readers, comparison);
    }
    return comparison->count > 0 ? CLI_FINDING : CLI_FINE;
}

static cli_exit run(const cli_call *call) {
    wp_reader *readers[2] = {NULL, NULL};
    cli_comparison comparison = {0};
    wp_error error;
    wp_status status = cli_open(call, "A", "--step-a", 0, &readers[0], &error);
    if (status == WP_OK) {
        status = cli_open(call, "B", "--step-b", 0, &readers[1], &error);
    }
    if (status == WP_OK) {
        cli_progress_begin("Comparing");
        status = cli_compare(readers[0], readers[1], call, &comparison, &error);
        cli_progress_end();
    }
    cli_exit result = status == WP_OK ? report(call, readers, &comparison) : cli_fail(&error);
    cli_comparison_free(&comparison);
    wp_reader_close(readers[0]);
    wp_reader_close(readers[1]);
    return result;
}

static const cli_parameter parameters[] = {
    {.name = "A",
     .type = CLI_PATH,
     .help = "A run or a checkpoint, also at an s3:// URL, or another tool's file."},
    {.name = "B", .type = CLI_PATH, .help = "Another, in any format."},
    CLI_STEP_OPTION("--step-a", "Take this step of the run A, not its newest checkpoint."),
    CLI_STEP_OPTION("--step-b", "The same for B."),
    CLI_ONLY_OPTION,
    CLI_SKIP_OPTION,
    CLI_JSON_OPTION,
    {0}};

const cli_command cli_diff_command = {
    .name = "diff",
    .summary = "Show which tensors and values differ, and by how much",
    .description = "Pairs tensors and values by name, for every rank, and compares their bits. "
                   "Steps, times, metrics and pins are not compared.\n"
                   "Exits with 0 if A and B are identical, and with 1 if they are not.",
    .parameters = parameters,
    .examples =
        (const cli_example[]){{"Did two runs end the same?", "waypost diff runs/a runs/b"},
                              {"Which weights moved between two steps?",
                               "waypost diff runs/a runs/a --step-a 100 --step-b 200 --only model"},
                              {0}},
    .run = run,
};
