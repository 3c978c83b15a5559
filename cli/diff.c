/* waypost diff: where two checkpoints differ, and by how much. */
#include "common/compare.h"

struct verdict {
    const char *paths[2];
    cli_comparison comparison;
    json_t *passed_over; /* the names of a folder's files that were not compared */
};

static void print_json(const struct verdict *verdict) {
    const cli_comparison *comparison = &verdict->comparison;
    json_t *root = json_object();
    cli_json_add(root, "a", cli_json_text(verdict->paths[0]));
    cli_json_add(root, "b", cli_json_text(verdict->paths[1]));
    cli_json_add(root, "identical", json_boolean(comparison->count == 0));
    cli_json_add(root, "tensor_count", cli_json_count(comparison->tensor_count));
    cli_json_add(root, "value_count", cli_json_count(comparison->value_count));
    cli_json_add(root, "ignored_count", cli_json_count(comparison->ignored_count));
    cli_json_add(root, "differences", cli_comparison_json(comparison));
    if (json_array_size(verdict->passed_over) > 0) {
        cli_json_add(root, "not_compared", json_incref(verdict->passed_over));
    }
    cli_json_print(root);
}

static bool only_generators_differ(const cli_comparison *comparison) {
    bool only = comparison->count > 0;
    for (size_t i = 0; i < comparison->count; i++) {
        only = only && cli_name_matches(comparison->items[i].name, WP_GENERATORS_KEY);
    }
    return only;
}

static void print_text(const struct verdict *verdict) {
    const cli_comparison *comparison = &verdict->comparison;
    static const char *const sides[] = {"A", "B"};
    for (size_t side = 0; side < 2; side++) {
        cli_write(CLI_BOLD, "%s", sides[side]);
        cli_line(CLI_PLAIN, "  %s", verdict->paths[side]);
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
    cli_names_print("Not compared", verdict->passed_over);
}

static cli_exit report(const cli_call *call, const struct verdict *verdict) {
    const cli_comparison *comparison = &verdict->comparison;
    if (comparison->count + comparison->tensor_count + comparison->value_count == 0) {
        bool filtered = cli_has(call, "--only") || cli_has(call, "--skip");
        return cli_refuse(filtered ? CLI_USAGE : CLI_FAILED, "There is nothing to compare: %s.",
                          filtered ? "no name passes --only and --skip" : "both are empty");
    }
    if (cli_has(call, "--json")) {
        print_json(verdict);
    } else {
        print_text(verdict);
    }
    return comparison->count > 0 ? CLI_FINDING : CLI_FINE;
}

/* One side is a single checkpoint, so a folder on the other stands for its model. */
static wp_status compare_readers(const cli_call *call, const cli_folder folders[2],
                                 wp_reader *readers[2], struct verdict *out, wp_error *error) {
    wp_status status = cli_open(call, "A", "--step-a", 0, &readers[0], error);
    if (status == WP_OK) {
        status = cli_open(call, "B", "--step-b", 0, &readers[1], error);
    }
    for (size_t side = 0; side < 2 && status == WP_OK; side++) {
        out->paths[side] = wp_reader_path(readers[side]);
        for (size_t i = 1; i < folders[side].count; i++) {
            cli_json_add(out->passed_over, NULL, cli_json_text(folders[side].parts[i].name));
        }
    }
    return status == WP_OK ? cli_compare(readers[0], readers[1], call, &out->comparison, error)
                           : status;
}

static cli_exit run(const cli_call *call) {
    static const char *const steps[] = {"--step-a", "--step-b"};
    wp_reader *readers[2] = {NULL, NULL};
    cli_folder folders[2] = {0};
    struct verdict verdict = {{cli_text(call, "A"), cli_text(call, "B")},
                              .passed_over = json_array()};
    wp_error error;
    wp_status status = WP_OK;
    for (size_t side = 0; side < 2 && status == WP_OK; side++) {
        if (!cli_has(call, steps[side])) {
            status = cli_folder_list(verdict.paths[side], &folders[side], &error);
        }
    }
    if (status == WP_OK) {
        cli_progress_begin("Comparing");
        status = folders[0].count > 0 && folders[1].count > 0
                     ? cli_compare_folders(folders, call, &verdict.comparison, verdict.passed_over,
                                           &error)
                     : compare_readers(call, folders, readers, &verdict, &error);
        cli_progress_end();
    }
    cli_exit result = status == WP_OK ? report(call, &verdict) : cli_fail(&error);
    cli_comparison_free(&verdict.comparison);
    json_decref(verdict.passed_over);
    for (size_t side = 0; side < 2; side++) {
        wp_reader_close(readers[side]);
        cli_folder_free(&folders[side]);
    }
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
                   "Steps, times, metrics and pins are not compared. Of two folders that another "
                   "tool wrote, every checkpoint file is compared, and the names in all but the "
                   "model start with their file's.\n"
                   "Exits with 0 if A and B are identical, and with 1 if they are not.",
    .parameters = parameters,
    .examples =
        (const cli_example[]){{"Did two runs end the same?", "waypost diff runs/a runs/b"},
                              {"Which weights moved between two steps?",
                               "waypost diff runs/a runs/a --step-a 100 --step-b 200 --only model"},
                              {0}},
    .run = run,
};
