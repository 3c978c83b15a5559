/* The list of commands, and the way into and out of each. */
#include "common/frame.h"

#include <errno.h>
#include <locale.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

extern const cli_command cli_ls_command, cli_log_command, cli_save_command, cli_stop_command,
    cli_rollback_command, cli_show_command, cli_verify_command, cli_diff_command, cli_prune_command,
    cli_pin_command, cli_unpin_command, cli_convert_command, cli_export_command, cli_match_command,
    cli_check_command, cli_push_command, cli_pull_command, cli_help_command, cli_manual_command,
    cli_completion_command;

static const cli_command *const commands[] = {
    &cli_ls_command,     &cli_log_command,        &cli_show_command,
    &cli_verify_command, &cli_diff_command,       &cli_prune_command,
    &cli_pin_command,    &cli_unpin_command,      &cli_save_command,
    &cli_stop_command,   &cli_rollback_command,   &cli_convert_command,
    &cli_export_command, &cli_match_command,      &cli_check_command,
    &cli_push_command,   &cli_pull_command,       &cli_help_command,
    &cli_manual_command, &cli_completion_command, NULL};

static cli_exit run_command(const cli_command *command, char *const *words, size_t count) {
    if (cli_parse_mentions(command, words, count, "--help") ||
        cli_parse_mentions(command, words, count, "-h")) {
        cli_help_explain(command);
        return CLI_FINE;
    }
    cli_call call = {.commands = commands, .command = command};
    cli_exit status = cli_parse(&call, words, count);
    if (status == CLI_FINE) {
        status = command->run(&call);
    }
    for (size_t i = 0; i < call.count; i++) {
        free(call.values[i].expanded);
    }
    free(call.values);
    wp_rules_free(call.rules);
    cli_progress_end();
    if (cli_last_failure() != NULL && !cli_json_was_printed() &&
        cli_parse_mentions(command, words, count, "--json")) {
        json_t *root = json_object();
        cli_json_add(root, "error", cli_json_text(cli_last_failure()));
        cli_json_print(root);
    }
    return status;
}

static cli_exit dispatch(int count, char **words) {
    if (count < 2) {
        cli_help_overview(commands);
        return CLI_USAGE;
    }
    if (strcmp(words[1], "--help") == 0 || strcmp(words[1], "-h") == 0) {
        return run_command(&cli_help_command, words + 2, (size_t)count - 2);
    }
    if (strcmp(words[1], "--version") == 0 || strcmp(words[1], "-V") == 0) {
        cli_line(CLI_PLAIN, "waypost %s", wp_version());
        return CLI_FINE;
    }
    const cli_command *command = cli_command_find(commands, words[1]);
    return command != NULL ? run_command(command, words + 2, (size_t)count - 2)
                           : cli_command_unknown(commands, words[1]);
}

int main(int count, char **words) {
    /* Names are UTF-8 whatever the user's locale, and tables need their widths. */
    setlocale(LC_CTYPE, "C.UTF-8");
    /* `waypost show x | head` ends quietly, even if the parent ignores this signal. */
    signal(SIGPIPE, SIG_DFL);
    cli_exit status = dispatch(count, words);
    if (fflush(stdout) != 0) {
        status = cli_refuse(CLI_FAILED, "Could not write the output: %s.", strerror(errno));
    } else if (ferror(stdout)) {
        status = cli_refuse(CLI_FAILED, "Could not write the output.");
    }
    if (cli_interruption() != 0) {
        /* A shell stops its script only if the command died by the signal. */
        signal(cli_interruption(), SIG_DFL);
        raise(cli_interruption());
    }
    return (int)status;
}
