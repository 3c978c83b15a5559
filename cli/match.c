/* waypost match: proposes the rules that give one checkpoint the names of another. */
#include "common/rules.h"

#include <stdlib.h>
#include <string.h>

static const char *const OUTCOMES[] = {[WP_LOADED] = "loaded",
                                       [WP_SKIPPED] = "skipped",
                                       [WP_UNUSED] = "unused",
                                       [WP_MISSING] = "missing",
                                       [WP_MISMATCHED] = "mismatched"};

static wp_status print_json(const wp_match *match, const wp_rules *rules, wp_error *error) {
    char *file = NULL;
    char *python = NULL;
    wp_status status = wp_rules_format(rules, WP_SYNTAX_FILE, &file, error);
    if (status == WP_OK) {
        status = wp_rules_format(rules, WP_SYNTAX_PYTHON, &python, error);
    }
    if (status == WP_OK) {
        json_t *root = json_object();
        cli_json_add(root, "rules", cli_json_text(file));
        cli_json_add(root, "python", cli_json_text(python));
        json_t *pairs = cli_json_add(root, "pairs", json_array());
        for (size_t i = 0; i < wp_match_count(match); i++) {
            const wp_pair *pair = wp_match_pair(match, i);
            json_t *item = cli_json_add(pairs, NULL, json_object());
            cli_json_add(item, "result", cli_json_text(OUTCOMES[pair->outcome]));
            cli_json_add(item, "source", cli_json_text(pair->source_name));
            cli_json_add(item, "target", cli_json_text(pair->target ? pair->target_name : NULL));
        }
        cli_json_print(root);
    }
    free(file);
    free(python);
    return status;
}

/* The table goes into comments, so that the whole output is a rule file. */
static void print_table(char *table, bool all_rows) {
    char *rest;
    size_t number = 0;
    const char *heading = NULL;
    for (char *line = strtok_r(table, "\n", &rest); line;
         line = strtok_r(NULL, "\n", &rest), number++) {
        bool loaded = strncmp(line, OUTCOMES[WP_LOADED], strlen(OUTCOMES[WP_LOADED])) == 0;
        if (number == 1) {
            heading = line;
        } else if (number == 0 || all_rows || !loaded) {
            if (heading) {
                cli_line(CLI_DIM, "# %s", heading);
            }
            heading = NULL;
            cli_line(CLI_DIM, "# %s", line);
        }
    }
}

static wp_status print_text(const cli_call *call, const wp_match *match, const wp_rules *rules,
                            bool guessed, wp_error *error) {
    char *text = NULL;
    char *table = NULL;
    wp_status status = wp_rules_format(
        rules, cli_has(call, "--python") ? WP_SYNTAX_PYTHON : WP_SYNTAX_FILE, &text, error);
    if (status == WP_OK) {
        status = wp_match_format(match, &table, error);
    }
    if (status == WP_OK) {
        if (guessed) {
            cli_line(CLI_DIM, "# A guess from names and shapes. Check it, and whether square "
                              "matrices need transposing.");
        } else if (wp_match_check(match, true, WP_SYNTAX_FILE, NULL) == WP_OK) {
            cli_line(CLI_DIM, "# Everything fits already.");
        } else {
            cli_line(CLI_DIM, "# Found no rule that would match more.");
        }
        if (*text) {
            cli_lines(CLI_PLAIN, 0, text);
        }
        print_table(table, cli_has(call, "--all"));
    }
    free(text);
    free(table);
    return status;
}

static cli_exit run(const cli_call *call) {
    wp_error error;
    wp_rules *proposed = NULL;
    wp_reader *source = NULL;
    wp_reader *target = NULL;
    wp_match *match = NULL;
    bool fine = cli_source_open(call, &source, &error) == WP_OK &&
                wp_reader_open(cli_text(call, "TARGET"), NULL, &target, &error) == WP_OK &&
                wp_match_new(source, target, call->rules, &match, &error) == WP_OK &&
                wp_match_propose(match, &proposed, &error) == WP_OK;
    if (fine && proposed) {
        wp_match_free(match);
        fine = wp_match_new(source, target, proposed, &match, &error) == WP_OK;
    }
    const wp_rules *rules = proposed ? proposed : call->rules;
    fine = fine &&
           (cli_has(call, "--json") ? print_json(match, rules, &error)
                                    : print_text(call, match, rules, proposed, &error)) == WP_OK;
    bool matched = fine && wp_match_check(match, false, WP_SYNTAX_FILE, NULL) == WP_OK;
    wp_match_free(match);
    wp_reader_close(target);
    wp_reader_close(source);
    wp_rules_free(proposed);
    return !fine ? cli_fail(&error) : matched ? CLI_FINE : CLI_FINDING;
}

const cli_command cli_match_command = {
    .name = "match",
    .summary = "Propose rules that give one checkpoint the names of another",
    .description =
        "Compares the names, shapes and dtypes of SRC with those of TARGET, and prints a rule file "
        "for 'waypost convert --rules' or for load_into. Comments at its end list what would still "
        "be unused, missing or mismatched. No tensor is read, and nothing is changed.\n"
        "Rules that are given serve as the starting point. The exit status is 1 if no tensor can "
        "be matched.",
    .parameters =
        (const cli_parameter[]){
            {.name = "SRC",
             .type = CLI_PATH,
             .help = "The checkpoint to be loaded, in any format."},
            {.name = "TARGET",
             .type = CLI_PATH,
             .help = "A checkpoint with the names that are wanted, such as one of the untrained "
                     "model."},
            CLI_RULE_OPTIONS,
            {.name = "--all", .type = CLI_SWITCH, .help = "List the tensors that match, too."},
            {.name = "--python",
             .type = CLI_SWITCH,
             .help = "Print the rules as arguments for load_into."},
            CLI_JSON_OPTION,
            {0}},
    .examples =
        (const cli_example[]){
            {"Write a rule file to review",
             "waypost match pretrained.pt fresh.safetensors > rules.txt"},
            {"See where each tensor would go",
             "waypost match pretrained.pt fresh.safetensors --rules rules.txt --all"},
            {0}},
    .run = run,
};
