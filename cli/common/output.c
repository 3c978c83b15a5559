/* Styled text on stdout, and failures on stderr. */
#include "common/frame.h"

#include <stdlib.h>
#include <string.h>

static char *last_failure;

static bool has_colour(FILE *stream) {
    if (!cli_is_terminal(stream)) {
        return false;
    }
    const char *refusal = getenv("NO_COLOR");
    return refusal == NULL || refusal[0] == '\0';
}

static void put(FILE *stream, cli_style style, const char *text) {
    static const char *const codes[] = {
        [CLI_BOLD] = "1", [CLI_DIM] = "2", [CLI_GOOD] = "32", [CLI_WARN] = "33", [CLI_BAD] = "31"};
    cli_progress_erase();
    if (style != CLI_PLAIN && text[0] != '\0' && has_colour(stream)) {
        fprintf(stream, "\033[%sm%s\033[0m", codes[style], text);
    } else {
        fputs(text, stream);
    }
}

static void put_escaped(FILE *stream, cli_style style, const char *text, size_t size_bytes) {
    char *escaped = cli_escape(text, size_bytes, true);
    put(stream, style, escaped);
    free(escaped);
}

static void put_lines(FILE *stream, cli_style style, int indent, const char *text) {
    cli_progress_erase();
    do {
        size_t length = strcspn(text, "\n");
        fprintf(stream, "%*s", length > 0 ? indent : 0, "");
        put_escaped(stream, style, text, length);
        fputc('\n', stream);
        text += length + (text[length] == '\n');
    } while (*text != '\0');
}

static void put_formatted(cli_style style, const char *format, va_list arguments) {
    char *text = cli_format_list(format, arguments);
    put_escaped(stdout, style, text, strlen(text));
    free(text);
}

void cli_put(cli_style style, const char *text) {
    put(stdout, style, text);
}

void cli_write(cli_style style, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    put_formatted(style, format, arguments);
    va_end(arguments);
}

void cli_line(cli_style style, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    put_formatted(style, format, arguments);
    va_end(arguments);
    cli_newline();
}

void cli_newline(void) {
    put(stdout, CLI_PLAIN, "\n");
}

void cli_lines(cli_style style, int indent, const char *text) {
    put_lines(stdout, style, indent, text);
}

static void complain(cli_style style, const char *message) {
    /* Keeps the two streams in order when they go to one file. */
    fflush(stdout);
    put(stderr, style, "waypost: ");
    put_lines(stderr, CLI_PLAIN, 0, message);
}

static void fail(const char *format, va_list arguments) {
    free(last_failure);
    last_failure = cli_format_list(format, arguments);
    complain(CLI_BAD, last_failure);
}

void cli_note(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    char *message = cli_format_list(format, arguments);
    va_end(arguments);
    complain(CLI_WARN, message);
    free(message);
}

cli_exit cli_refuse(cli_exit status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fail(format, arguments);
    va_end(arguments);
    return status;
}

cli_exit cli_usage(const cli_command *command, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fail(format, arguments);
    va_end(arguments);
    fprintf(stderr, "See `waypost %s%s--help`.\n", command != NULL ? command->name : "",
            command != NULL ? " " : "");
    return CLI_USAGE;
}

cli_exit cli_fail(const wp_error *error) {
    cli_exit status = error->status == WP_CORRUPT   ? CLI_FINDING
                      : error->status == WP_INVALID ? CLI_USAGE
                                                    : CLI_FAILED;
    return cli_refuse(status, "%s", cli_interruption() != 0 ? "Interrupted." : error->message);
}

const char *cli_last_failure(void) {
    return last_failure;
}
