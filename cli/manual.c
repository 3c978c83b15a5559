/* waypost manual: the man page, in roff. */
#include "common/frame.h"

#include <limits.h>
#include <stdlib.h>

/* Prints text so that roff shows it as it is and what is copied from the page still runs. */
static void put_roff(const char *text) {
    static const char *const spellings[UCHAR_MAX + 1] = {
        ['\\'] = "\\e",  ['-'] = "\\-",   ['\''] = "\\(aq", ['"'] = "\\(dq",
        ['`'] = "\\(ga", ['^'] = "\\(ha", ['~'] = "\\(ti",  ['\n'] = "\n.PP\n"};
    for (const char *at = text; *at != '\0'; at++) {
        const char *spelling = spellings[(unsigned char)*at];
        bool would_be_request = *at == '.' && (at == text || at[-1] == '\n');
        printf("%s%s", would_be_request ? "\\&" : "",
               spelling != NULL ? spelling : (char[]){*at, '\0'});
    }
}

static void put_between(const char *before, const char *text, const char *after) {
    fputs(before, stdout);
    put_roff(text);
    fputs(after, stdout);
}

static void put_synopsis(const cli_command *command) {
    char *synopsis = cli_synopsis(command);
    put_between("\\fBwaypost ", command->name, "\\fR");
    put_between(synopsis[0] != '\0' ? " " : "", synopsis, "\n");
    free(synopsis);
}

static void put_command(const cli_command *command) {
    put_between(".SS ", command->name, "\n");
    put_synopsis(command);
    put_between(".PP\n", command->description, "\n");
    CLI_EACH_PARAMETER(parameter, command) {
        put_between(cli_is_option(parameter) ? ".TP\n\\fB" : ".TP\n\\fI", parameter->name, "\\fR");
        if (parameter->value != NULL) {
            put_between(" \\fI", parameter->value, "\\fR");
        }
        put_between("\n", parameter->help, "\n");
    }
    for (const cli_example *example = command->examples; example->line != NULL; example++) {
        put_between(".PP\n", example->purpose, ":\n");
        put_between(".RS 4\n.EX\n", example->line, "\n.EE\n.RE\n");
    }
}

static const char introduction[] =
    ".SH DESCRIPTION\n"
    "A run is a folder of checkpoints, and a checkpoint is one self-contained folder. Wherever a\n"
    "command reads a PATH, that may be a run (its newest checkpoint), one checkpoint, or a file\n"
    "that another tool wrote.\n"
    ".PP\n"
    "An option's value follows a space or an equals sign, and \\fB\\-\\-\\fR ends the options.\n"
    "Every command takes \\fB\\-\\-help\\fR. \\fBwaypost \\-\\-version\\fR prints the version.\n"
    ".SH COMMANDS\n";

static const char ending[] = ".SH EXIT STATUS\n"
                             ".TP\n0\nAll is fine.\n"
                             ".TP\n1\nA finding: damage or a difference.\n"
                             ".TP\n2\nWrong usage.\n"
                             ".TP\n3\nThe work could not be done.\n"
                             ".SH ENVIRONMENT\n"
                             ".TP\n.B NO_COLOR\nIf set and not empty, turns colour off.\n"
                             ".TP\n.B TMPDIR\nWhere \\fBwaypost check\\fR puts its runs.\n";

static cli_exit run(const cli_call *call) {
    printf(".TH WAYPOST 1 \"\" \"Waypost %s\" \"User Commands\"\n.nh\n.ad l\n", wp_version());
    fputs(".SH NAME\nwaypost \\- " CLI_PURPOSE "\n.SH SYNOPSIS\n.nf\n", stdout);
    for (const cli_command *const *command = call->commands; *command != NULL; command++) {
        put_synopsis(*command);
    }
    fputs(".fi\n", stdout);
    fputs(introduction, stdout);
    for (const cli_command *const *command = call->commands; *command != NULL; command++) {
        put_command(*command);
    }
    fputs(ending, stdout);
    return CLI_FINE;
}

const cli_command cli_manual_command = {
    .name = "manual",
    .summary = "Print the man page",
    .description = "Prints the man page in roff.",
    .examples = (const cli_example[]){{"Read it", "waypost manual | man -l -"}, {0}},
    .run = run,
};
