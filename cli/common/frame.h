/* The parts of the shared machinery that ordinary commands do not call. */
#ifndef WP_CLI_FRAME_H
#define WP_CLI_FRAME_H

#include "cli.h"

#include <stdarg.h>
#include <stdio.h>

#define CLI_PURPOSE "checkpoints that resume a training run bit for bit"

#define CLI_EACH_PARAMETER(parameter, command)                                                     \
    for (const cli_parameter *(parameter) = (command)->parameters;                                 \
         (parameter) != NULL && (parameter)->name != NULL; (parameter)++)

static inline bool cli_is_option(const cli_parameter *parameter) {
    return parameter->name[0] == '-';
}

/* parse.c */
const cli_command *cli_command_find(const cli_command *const *commands, const char *name);
cli_exit cli_command_unknown(const cli_command *const *commands, const char *name);
/* Free `call->values` and `call->rules` whatever the result. */
cli_exit cli_parse(cli_call *call, char *const *words, size_t count);
/* Whether `option` is among the words, before those that are not ours to read. */
bool cli_parse_mentions(const cli_command *command, char *const *words, size_t count,
                        const char *option);
/* Such as "RUN [OPTION]...", for free(). */
char *cli_synopsis(const cli_command *command);

/* help.c */
/* Prints paragraphs. Goes on from `column`, and starts further lines at `indent`. */
void cli_wrap(const char *text, size_t column, size_t indent);
void cli_help_overview(const cli_command *const *commands);
void cli_help_explain(const cli_command *command);

/* text.c */
bool cli_is_terminal(FILE *stream);
_Noreturn void cli_out_of_memory(void);
char *cli_format_list(const char *format, va_list arguments) __attribute__((returns_nonnull));
/* wp_text_escape, never NULL. */
char *cli_escape(const char *text, size_t size_bytes, bool for_terminal)
    __attribute__((returns_nonnull));
/* The columns that escaped text takes. */
size_t cli_width(const char *text);

/* output.c */
/* Prints text that is already escaped. */
void cli_put(cli_style style, const char *text);
/* The last failure that was printed, or NULL. */
const char *cli_last_failure(void);

/* json.c */
bool cli_json_was_printed(void);

/* progress.c */
void cli_progress_erase(void);
/* Puts text after the label in place of a bar, for work that is not counted in bytes. */
void cli_progress_say(const char *text);

#endif
