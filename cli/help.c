/* waypost help, and every command's --help. */
#include "common/frame.h"

#include <stdlib.h>
#include <string.h>

enum { PAGE_COLUMNS = 80, HELP_COLUMN = 26 };

void cli_wrap(const char *text, size_t column, size_t indent) {
    while (*text != '\0') {
        size_t length = strcspn(text, " \n");
        if (column > indent && column + 1 + length > PAGE_COLUMNS) {
            cli_newline();
            column = 0;
        }
        size_t spaces = column < indent ? indent - column : column > indent;
        cli_write(CLI_PLAIN, "%*s%.*s", (int)spaces, "", (int)length, text);
        column += spaces + length;
        text += length;
        if (*text == '\n') {
            cli_put(CLI_PLAIN, "\n\n");
            column = 0;
        }
        text += strspn(text, " \n");
    }
    cli_newline();
}

static void print_heading(const char *heading) {
    cli_newline();
    cli_line(CLI_BOLD, "%s:", heading);
}

static void print_parameters(const cli_command *command, bool options) {
    bool first = true;
    CLI_EACH_PARAMETER(parameter, command) {
        if (cli_is_option(parameter) != options) {
            continue;
        }
        if (first) {
            print_heading(options ? "Options" : "Arguments");
            first = false;
        }
        const char *value = parameter->value != NULL ? parameter->value : "";
        char *label = cli_format("  %s%s%s", parameter->name, value[0] != '\0' ? " " : "", value);
        size_t column = strlen(label);
        cli_write(CLI_PLAIN, "%s", label);
        free(label);
        if (column + 2 > HELP_COLUMN) {
            cli_newline();
            column = 0;
        }
        cli_wrap(parameter->help, column, HELP_COLUMN);
    }
}

void cli_help_explain(const cli_command *command) {
    char *synopsis = cli_synopsis(command);
    cli_write(CLI_BOLD, "Usage:");
    cli_line(CLI_PLAIN, " waypost %s%s%s", command->name, synopsis[0] != '\0' ? " " : "", synopsis);
    free(synopsis);
    cli_newline();
    cli_wrap(command->description, 0, 0);
    print_parameters(command, false);
    print_parameters(command, true);
    print_heading(command->examples[1].line != NULL ? "Examples" : "Example");
    for (const cli_example *example = command->examples; example->line != NULL; example++) {
        cli_line(CLI_DIM, "  # %s", example->purpose);
        cli_line(CLI_PLAIN, "  %s", example->line);
    }
}

void cli_help_overview(const cli_command *const *commands) {
    cli_line(CLI_PLAIN, "Waypost: " CLI_PURPOSE ".");
    cli_newline();
    cli_write(CLI_BOLD, "Usage:");
    cli_line(CLI_PLAIN, " waypost COMMAND [OPTION]... [ARGUMENT]...");
    print_heading("Commands");
    cli_table table = {.indent = 2};
    for (const cli_command *const *command = commands; *command != NULL; command++) {
        cli_table_left(&table, CLI_PLAIN, "%s", (*command)->name);
        cli_table_left(&table, CLI_PLAIN, "%s", (*command)->summary);
        cli_table_row(&table);
    }
    cli_table_print(&table);
    cli_newline();
    cli_wrap("`waypost COMMAND --help` gives options and examples, and `waypost --version` the "
             "version. The exit status is 0 if all is fine, 1 for a finding such as damage or a "
             "difference, 2 for wrong usage and 3 if the work could not be done.",
             0, 0);
}

static cli_exit run(const cli_call *call) {
    const char *name = cli_text(call, "COMMAND");
    if (name == NULL) {
        cli_help_overview(call->commands);
        return CLI_FINE;
    }
    const cli_command *command = cli_command_find(call->commands, name);
    if (command == NULL) {
        return cli_command_unknown(call->commands, name);
    }
    cli_help_explain(command);
    return CLI_FINE;
}

const cli_command cli_help_command = {
    .name = "help",
    .summary = "Explain a command",
    .description = "Lists the commands, or explains one as its --help does.",
    .parameters = (const cli_parameter[]){{.name = "COMMAND",
                                           .type = CLI_COMMAND,
                                           .help = "The command to explain.",
                                           .optional = true},
                                          {0}},
    .examples = (const cli_example[]){{"See the options of prune", "waypost help prune"}, {0}},
    .run = run,
};
