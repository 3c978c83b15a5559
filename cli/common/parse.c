/* Reading a command line against a command's description. */
#include "common/frame.h"

#include <errno.h>
#include <pwd.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MOST_NAMES = 64 };

const cli_command *cli_command_find(const cli_command *const *commands, const char *name) {
    for (const cli_command *const *command = commands; *command != NULL; command++) {
        if (strcmp((*command)->name, name) == 0) {
            return *command;
        }
    }
    return NULL;
}

/* What other tools call the same job. No spelling distance finds these. */
static const char *synonym(const char *name) {
    static const char *const pairs[][2] = {
        {"list", "ls"},     {"log", "ls"},        {"info", "show"},      {"inspect", "show"},
        {"cat", "show"},    {"compare", "diff"},  {"rm", "prune"},       {"gc", "prune"},
        {"clean", "prune"}, {"delete", "prune"},  {"export", "convert"}, {"fsck", "verify"},
        {"upload", "push"}, {"download", "pull"}, {"man", "manual"},     {"version", "--version"}};
    for (size_t i = 0; i < CLI_COUNT_OF(pairs); i++) {
        if (strcmp(pairs[i][0], name) == 0) {
            return pairs[i][1];
        }
    }
    return NULL;
}

cli_exit cli_command_unknown(const cli_command *const *commands, const char *name) {
    const char *names[MOST_NAMES] = {"--help", "--version"};
    size_t count = 2;
    for (const cli_command *const *command = commands; *command != NULL; command++) {
        names[count++] = (*command)->name;
    }
    const char *likely = synonym(name);
    likely = likely != NULL ? likely : wp_word_suggest(name, names, count);
    if (likely != NULL) {
        return cli_usage(NULL, "There is no command \"%s\". Did you mean \"%s\"?", name, likely);
    }
    if (name[0] == '-') {
        return cli_usage(NULL, "A command must come first, before %s.", name);
    }
    return cli_usage(NULL, "There is no command \"%s\".", name);
}

static const cli_value *find_value(const cli_call *call, const char *name) {
    for (size_t i = 0; i < call->count; i++) {
        if (strcmp(call->values[i].name, name) == 0) {
            return &call->values[i];
        }
    }
    return NULL;
}

bool cli_has(const cli_call *call, const char *name) {
    return find_value(call, name) != NULL;
}

const char *cli_text(const cli_call *call, const char *name) {
    const cli_value *value = find_value(call, name);
    return value != NULL ? value->text : NULL;
}

int64_t cli_number(const cli_call *call, const char *name, int64_t fallback) {
    const cli_value *value = find_value(call, name);
    return value != NULL ? value->number : fallback;
}

static cli_exit read_integer(const cli_command *command, cli_value *value, int64_t lowest) {
    char *end = NULL;
    errno = 0;
    value->number = strtoll(value->text, &end, 10);
    if (end == value->text || *end != '\0') {
        return cli_usage(command, "%s takes a whole number, not \"%s\".", value->name, value->text);
    }
    if (errno != 0) {
        return cli_usage(command, "%s is out of range for %s.", value->text, value->name);
    }
    if (value->number < lowest) {
        return cli_usage(command, "%s must be %d or more, not %s.", value->name, (int)lowest,
                         value->text);
    }
    return CLI_FINE;
}

static cli_exit read_quantity(const cli_command *command, cli_value *value, cli_type type) {
    wp_error error;
    uint64_t size_bytes = 0;
    wp_status status = type == CLI_SIZE ? wp_size_parse(value->text, &size_bytes, &error)
                                        : wp_duration_parse(value->text, &value->number, &error);
    if (status != WP_OK) {
        return cli_usage(command, "%s: %s", value->name, error.message);
    }
    if (type == CLI_SIZE) {
        value->number = size_bytes < INT64_MAX ? (int64_t)size_bytes : INT64_MAX;
    }
    return value->number > 0 ? CLI_FINE : cli_usage(command, "%s must be above zero.", value->name);
}

static cli_exit read_filter(cli_call *call, const cli_value *value) {
    wp_error error;
    wp_filter filter = strcmp(value->name, "--only") == 0 ? WP_ONLY : WP_SKIP;
    return wp_rules_filter(call->rules, filter, value->text, &error) == WP_OK ? CLI_FINE
                                                                              : cli_fail(&error);
}

static cli_exit read_choice(const cli_command *command, const cli_value *value,
                            const char *const *choices) {
    char list[1024] = "";
    for (size_t i = 0; choices[i] != NULL; i++) {
        if (strcmp(choices[i], value->text) == 0) {
            return CLI_FINE;
        }
        const char *joint = i == 0 ? "" : choices[i + 1] == NULL ? " or " : ", ";
        snprintf(list + strlen(list), sizeof list - strlen(list), "%s%s", joint, choices[i]);
    }
    return cli_usage(command, "%s must be %s, not \"%s\".", value->name, list, value->text);
}

/* A shell leaves the ~ in --rules=~/x and in quotes. As there, an unknown ~user stays. */
static void expand_home(cli_value *value) {
    if (value->text[0] != '~') {
        return;
    }
    char *user = cli_format("%.*s", (int)strcspn(value->text + 1, "/"), value->text + 1);
    const char *home = user[0] == '\0' ? getenv("HOME") : NULL;
    if (home == NULL) {
        const struct passwd *account = user[0] == '\0' ? getpwuid(getuid()) : getpwnam(user);
        home = account != NULL ? account->pw_dir : NULL;
    }
    if (home != NULL) {
        value->text = value->expanded = cli_format("%s%s", home, value->text + 1 + strlen(user));
    }
    free(user);
}

static cli_exit accept(cli_call *call, const cli_parameter *parameter, const char *text) {
    const cli_command *command = call->command;
    bool once = !parameter->repeats && parameter->type != CLI_SWITCH;
    if (cli_is_option(parameter) && once && cli_has(call, parameter->name)) {
        return cli_usage(command, "%s was given twice.", parameter->name);
    }
    if (text[0] == '\0' && parameter->type != CLI_SWITCH && parameter->type != CLI_PROGRAM) {
        return cli_usage(command, "%s is empty.", parameter->name);
    }
    cli_value *value = &call->values[call->count++];
    *value = (cli_value){.name = parameter->name, .text = text};
    switch (parameter->type) {
    case CLI_PATH:
        expand_home(value);
        return CLI_FINE;
    case CLI_FILTER:
        return read_filter(call, value);
    case CLI_INTEGER:
        return read_integer(command, value, INT64_MIN);
    case CLI_INDEX:
        return read_integer(command, value, 0);
    case CLI_COUNT:
        return read_integer(command, value, 1);
    case CLI_DURATION:
    case CLI_SIZE:
        return read_quantity(command, value, parameter->type);
    default:
        return parameter->choices != NULL ? read_choice(command, value, parameter->choices)
                                          : CLI_FINE;
    }
}

static bool looks_like_option(const char *word) {
    return word[0] == '-' && word[1] != '\0';
}

/* Takes "--name" or "--name=value". */
static const cli_parameter *find_option(const cli_command *command, const char *word) {
    size_t length = strcspn(word, "=");
    CLI_EACH_PARAMETER(option, command) {
        if (strlen(option->name) == length && strncmp(option->name, word, length) == 0) {
            return option;
        }
    }
    return NULL;
}

static cli_exit unknown_option(const cli_command *command, const char *word) {
    char *typed = cli_format("%.*s", (int)strcspn(word, "="), word);
    const char *bare = typed + strspn(typed, "-");
    /* Names are compared without their dashes, which would make all of them look alike. */
    const char *names[MOST_NAMES] = {"help"};
    size_t count = 1;
    const char *completed = NULL;
    CLI_EACH_PARAMETER(option, command) {
        if (cli_is_option(option)) {
            names[count++] = option->name + 2;
            if (completed == NULL && strncmp(option->name + 2, bare, strlen(bare)) == 0) {
                completed = option->name + 2;
            }
        }
    }
    const char *likely = completed != NULL ? completed : wp_word_suggest(bare, names, count);
    if (likely != NULL) {
        cli_usage(command, "%s has no option %s. Did you mean --%s?", command->name, typed, likely);
    } else {
        cli_usage(command, "%s has no option %s.", command->name, typed);
    }
    free(typed);
    return CLI_USAGE;
}

/* Reads the option at `*at`, and moves past its value if that is a word of its own. */
static cli_exit read_option(cli_call *call, char *const *words, size_t count, size_t *at) {
    const cli_parameter *option = find_option(call->command, words[*at]);
    if (option == NULL) {
        return unknown_option(call->command, words[*at]);
    }
    const char *equals = strchr(words[*at], '=');
    if (option->type == CLI_SWITCH) {
        return equals == NULL ? accept(call, option, "")
                              : cli_usage(call->command, "%s takes no value.", option->name);
    }
    if (equals != NULL) {
        return accept(call, option, equals + 1);
    }
    if (*at + 1 == count || strncmp(words[*at + 1], "--", 2) == 0) {
        return cli_usage(call->command, "%s needs a value: %s %s.", option->name, option->name,
                         option->value);
    }
    return accept(call, option, words[++*at]);
}

static bool takes_many(const cli_parameter *argument) {
    return argument->repeats || argument->type == CLI_PROGRAM;
}

static const cli_parameter *next_argument(const cli_call *call) {
    CLI_EACH_PARAMETER(argument, call->command) {
        if (!cli_is_option(argument) && (takes_many(argument) || !cli_has(call, argument->name))) {
            return argument;
        }
    }
    return NULL;
}

char *cli_synopsis(const cli_command *command) {
    bool has_options = false;
    CLI_EACH_PARAMETER(option, command) {
        has_options = has_options || cli_is_option(option);
    }
    char *text = cli_format("%s", has_options ? "[OPTION]..." : "");
    CLI_EACH_PARAMETER(argument, command) {
        if (!cli_is_option(argument)) {
            const char *opening = argument->type == CLI_PROGRAM ? "-- "
                                  : argument->optional          ? "["
                                                                : "";
            char *longer = cli_format("%s%s%s%s%s%s", text, text[0] != '\0' ? " " : "", opening,
                                      argument->name, argument->optional ? "]" : "",
                                      takes_many(argument) ? "..." : "");
            free(text);
            text = longer;
        }
    }
    return text;
}

static cli_exit check_complete(const cli_call *call) {
    const cli_command *command = call->command;
    CLI_EACH_PARAMETER(argument, command) {
        if (!cli_is_option(argument) && !argument->optional && !cli_has(call, argument->name)) {
            char *synopsis = cli_synopsis(command);
            cli_usage(command, "%s is missing.\nUsage: waypost %s %s", argument->name,
                      command->name, synopsis);
            free(synopsis);
            return CLI_USAGE;
        }
    }
    return CLI_FINE;
}

cli_exit cli_parse(cli_call *call, char *const *words, size_t count) {
    const cli_command *command = call->command;
    call->values = cli_allocate(count, sizeof *call->values);
    if (wp_rules_new(&call->rules, NULL) != WP_OK) {
        cli_out_of_memory();
    }
    bool options_ended = false;
    cli_exit status = CLI_FINE;
    for (size_t at = 0; at < count && status == CLI_FINE; at++) {
        const cli_parameter *argument = next_argument(call);
        if (!options_ended && strcmp(words[at], "--") == 0) {
            options_ended = true;
        } else if (!options_ended && looks_like_option(words[at])) {
            status = read_option(call, words, count, &at);
        } else if (argument == NULL) {
            status = cli_usage(command, "\"%s\" is one argument too many for %s.", words[at],
                               command->name);
        } else {
            options_ended = options_ended || argument->type == CLI_PROGRAM;
            status = accept(call, argument, words[at]);
        }
    }
    return status == CLI_FINE ? check_complete(call) : status;
}

bool cli_parse_mentions(const cli_command *command, char *const *words, size_t count,
                        const char *option) {
    const cli_parameter *first = next_argument(&(cli_call){.command = command});
    for (size_t at = 0; at < count && strcmp(words[at], "--") != 0; at++) {
        if (strcmp(words[at], option) == 0) {
            return true;
        }
        if (!looks_like_option(words[at])) {
            const cli_parameter *before = at > 0 ? find_option(command, words[at - 1]) : NULL;
            bool is_value =
                before != NULL && before->type != CLI_SWITCH && strchr(words[at - 1], '=') == NULL;
            if (!is_value && first != NULL && first->type == CLI_PROGRAM) {
                break;
            }
        }
    }
    return false;
}
