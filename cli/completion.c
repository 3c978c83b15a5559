/* waypost completion: scripts for bash and zsh. */
#include "common/frame.h"

#include <string.h>

static bool has_words(const cli_parameter *parameter) {
    return parameter->choices != NULL || parameter->type == CLI_COMMAND;
}

static void put_command_names(const cli_call *call) {
    for (const cli_command *const *command = call->commands; *command != NULL; command++) {
        printf("%s%s", command == call->commands ? "" : " ", (*command)->name);
    }
}

static void put_words(const cli_call *call, const cli_parameter *parameter) {
    if (parameter->type == CLI_COMMAND) {
        put_command_names(call);
    }
    for (size_t i = 0; parameter->choices != NULL && parameter->choices[i] != NULL; i++) {
        printf("%s%s", i == 0 ? "" : " ", parameter->choices[i]);
    }
}

/* Bash splits "--name=value" into three words. An empty reply falls back to file names only where
 * `compopt -o default` has asked for that. */
static const char bash_opening[] =
    "_waypost() {\n"
    "    local word=${COMP_WORDS[COMP_CWORD]} before=${COMP_WORDS[COMP_CWORD-1]}\n"
    "    local offer= options=--help\n"
    "    if [[ $word == = ]]; then\n"
    "        word=\n"
    "    elif [[ $before == = ]]; then\n"
    "        before=${COMP_WORDS[COMP_CWORD-2]}\n"
    "    fi\n"
    "    if ((COMP_CWORD == 1)); then\n"
    "        options='--help --version'\n"
    "        offer='";

static const char bash_closing[] =
    "        esac\n"
    "    fi\n"
    "    if [[ $word == -* && \" ${COMP_WORDS[*]:0:COMP_CWORD} \" != *' -- '* ]]; then\n"
    "        offer=$options\n"
    "    fi\n"
    "    COMPREPLY=()\n"
    "    if [[ $offer == / ]]; then\n"
    "        compopt -o default\n"
    "    else\n"
    "        mapfile -t COMPREPLY < <(compgen -W \"$offer\" -- \"$word\")\n"
    "    fi\n"
    "}\n"
    "complete -F _waypost waypost\n";

/* "/" stands for file names. */
static void put_bash_offer(const cli_call *call, const char *pattern,
                           const cli_parameter *parameter) {
    printf("            %s) offer='", pattern);
    put_words(call, parameter);
    printf("%s' ;;\n", parameter->type == CLI_PATH || parameter->type == CLI_PROGRAM ? "/" : "");
}

static void put_bash_command(const cli_call *call, const cli_command *command) {
    printf("        %s)\n            options='", command->name);
    CLI_EACH_PARAMETER(option, command) {
        if (cli_is_option(option)) {
            printf("%s ", option->name);
        }
    }
    printf("--help'\n            case $before in\n");
    const cli_parameter *offered = NULL;
    CLI_EACH_PARAMETER(parameter, command) {
        if (cli_is_option(parameter) && parameter->type != CLI_SWITCH) {
            put_bash_offer(call, parameter->name, parameter);
        } else if (!cli_is_option(parameter) && (offered == NULL || parameter->type == CLI_PATH)) {
            offered = parameter;
        }
    }
    if (offered != NULL) {
        put_bash_offer(call, "*", offered);
    }
    printf("            esac\n            ;;\n");
}

static void put_bash(const cli_call *call) {
    fputs(bash_opening, stdout);
    put_command_names(call);
    fputs("'\n    else\n        case ${COMP_WORDS[1]} in\n", stdout);
    for (const cli_command *const *command = call->commands; *command != NULL; command++) {
        put_bash_command(call, *command);
    }
    fputs(bash_closing, stdout);
}

/* Prints the first sentence, for use inside single quotes and a specification of _arguments. */
static void put_zsh_text(const char *text) {
    for (; *text != '\0' && !(text[0] == '.' && (text[1] == ' ' || text[1] == '\0')); text++) {
        if (*text == '\'') {
            fputs("'\\''", stdout);
        } else {
            printf("%s%c", strchr("[]:\\", *text) != NULL ? "\\" : "", *text);
        }
    }
}

static void put_zsh_action(const cli_call *call, const cli_parameter *parameter,
                           const char *label) {
    putchar(':');
    put_zsh_text(label);
    if (has_words(parameter)) {
        fputs(":(", stdout);
        put_words(call, parameter);
        putchar(')');
    } else {
        fputs(parameter->type == CLI_PATH      ? ":_files"
              : parameter->type == CLI_PROGRAM ? ":_normal"
                                               : ": ",
              stdout);
    }
}

static void put_zsh_parameter(const cli_call *call, const cli_parameter *parameter) {
    printf(" \\\n            '%s", parameter->repeats ? "*" : "");
    if (!cli_is_option(parameter)) {
        fputs(parameter->type == CLI_PROGRAM ? "(-)*::" : parameter->optional ? ":" : "", stdout);
        put_zsh_action(call, parameter, parameter->name);
    } else {
        printf("%s%s[", parameter->name, parameter->type != CLI_SWITCH ? "=" : "");
        put_zsh_text(parameter->help);
        putchar(']');
        if (parameter->type != CLI_SWITCH) {
            put_zsh_action(call, parameter, parameter->value);
        }
    }
    putchar('\'');
}

static const char zsh_middle[] = "        )\n"
                                 "        _describe command commands\n"
                                 "        [[ $PREFIX == -* ]] && compadd -- --help --version\n"
                                 "        return 0\n"
                                 "    fi\n"
                                 "    shift words\n"
                                 "    ((CURRENT--))\n"
                                 "    case $words[1] in\n";

/* The script works both as a file in $fpath and when it is sourced. */
static const char zsh_closing[] = "    esac\n"
                                  "}\n"
                                  "if [[ $funcstack[1] == _waypost ]]; then\n"
                                  "    _waypost \"$@\"\n"
                                  "else\n"
                                  "    compdef _waypost waypost\n"
                                  "fi\n";

static void put_zsh(const cli_call *call) {
    fputs("#compdef waypost\n_waypost() {\n    if ((CURRENT == 2)); then\n"
          "        local -a commands=(\n",
          stdout);
    for (const cli_command *const *command = call->commands; *command != NULL; command++) {
        printf("            '%s:", (*command)->name);
        put_zsh_text((*command)->summary);
        puts("'");
    }
    fputs(zsh_middle, stdout);
    for (const cli_command *const *command = call->commands; *command != NULL; command++) {
        printf("    %s)\n        _arguments -S '--help[Explain this command]'", (*command)->name);
        CLI_EACH_PARAMETER(parameter, *command) {
            put_zsh_parameter(call, parameter);
        }
        fputs("\n        ;;\n", stdout);
    }
    fputs(zsh_closing, stdout);
}

static cli_exit run(const cli_call *call) {
    if (strcmp(cli_text(call, "SHELL"), "bash") == 0) {
        put_bash(call);
    } else {
        put_zsh(call);
    }
    return CLI_FINE;
}

const cli_command cli_completion_command = {
    .name = "completion",
    .summary = "Print a completion script for bash or zsh",
    .description = "Prints a script that completes commands, options and paths.",
    .parameters = (const cli_parameter[]){{.name = "SHELL",
                                           .type = CLI_TEXT,
                                           .help = "bash or zsh.",
                                           .choices = (const char *const[]){"bash", "zsh", NULL}},
                                          {0}},
    .examples =
        (const cli_example[]){{"In ~/.bashrc", "source <(waypost completion bash)"},
                              {"In ~/.zshrc, after compinit", "source <(waypost completion zsh)"},
                              {0}},
    .run = run,
};
