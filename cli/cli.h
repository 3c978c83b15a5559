/* What the commands share.
 *
 * A command is one file that defines `const cli_command cli_NAME_command`, listed in main.c.
 * Parsing, --help, the man page and shell completion all come from that description.
 *
 * Names and paths come from files that anyone may have written, so commands print only through the
 * functions here, which escape control characters. Running out of memory ends the process. */
#ifndef WP_CLI_H
#define WP_CLI_H

#include "waypost.h"

#include <jansson.h>

#define CLI_FORMAT(index) __attribute__((format(printf, index, (index) + 1)))
#define CLI_COUNT_OF(array) (sizeof(array) / sizeof *(array))

typedef enum cli_exit {
    CLI_FINE = 0,
    CLI_FINDING = 1, /* damage or a difference */
    CLI_USAGE = 2,
    CLI_FAILED = 3
} cli_exit;

/* ---- Describing a command -------------------------------------------------------------------- */

typedef enum cli_type {
    CLI_SWITCH, /* an option with no value */
    CLI_TEXT,
    CLI_PATH,
    CLI_FILTER, /* --only or --skip, which goes into the call's rules */
    CLI_INTEGER,
    CLI_INDEX,    /* 0 or more */
    CLI_COUNT,    /* 1 or more */
    CLI_DURATION, /* above zero, in nanoseconds */
    CLI_SIZE,     /* above zero, in bytes */
    CLI_COMMAND,  /* the name of one of Waypost's commands */
    CLI_PROGRAM   /* a last argument that takes all the remaining words, options too */
} cli_type;

/* An argument ("RUN") or an option ("--keep-last"). A list of them ends with {0}. */
typedef struct cli_parameter {
    const char *name;
    const char *value; /* options only: what stands for the value in help, such as "N" */
    const char *help;
    const char *const *choices; /* NULL, or the allowed values and then NULL */
    cli_type type;
    bool repeats;
    bool optional; /* arguments only */
} cli_parameter;

/* A list of them ends with {0}. */
typedef struct cli_example {
    const char *purpose;
    const char *line;
} cli_example;

typedef struct cli_call cli_call;

typedef struct cli_command {
    const char *name;
    const char *summary;             /* a few words, with no full stop */
    const char *description;         /* not wrapped; "\n" parts paragraphs */
    const cli_parameter *parameters; /* arguments in their order, and options */
    const cli_example *examples;
    cli_exit (*run)(const cli_call *call);
} cli_command;

#define CLI_JSON_OPTION                                                                            \
    { .name = "--json", .type = CLI_SWITCH, .help = "Print one JSON object in place of text." }
#define CLI_STEP_OPTION(option, text)                                                              \
    { .name = (option), .type = CLI_INTEGER, .value = "STEP", .help = (text) }
#define CLI_RUN_ARGUMENT                                                                           \
    { .name = "RUN", .type = CLI_PATH, .help = "A run's folder." }
#define CLI_ONLY_OPTION                                                                            \
    {                                                                                              \
        .name = "--only", .type = CLI_FILTER, .value = "PATTERN", .repeats = true,                 \
        .help = "Take only the names that match, or lie in a branch that does. May repeat."        \
    }
#define CLI_SKIP_OPTION                                                                            \
    {                                                                                              \
        .name = "--skip", .type = CLI_FILTER, .value = "PATTERN", .repeats = true,                 \
        .help = "Leave out the names that match, or lie in a branch that does. May repeat."        \
    }

/* ---- Reading the command line ---------------------------------------------------------------- */

typedef struct cli_value {
    const char *name; /* its parameter's */
    const char *text;
    char *expanded; /* holds the text of a path that started with ~ */
    int64_t number; /* for the numeric types, already checked */
} cli_value;

struct cli_call {
    const cli_command *const *commands; /* all of them, and then NULL */
    const cli_command *command;
    cli_value *values; /* in the order typed; walk them for a parameter that repeats */
    size_t count;
    wp_rules *rules;
};

/* `name` is as in the description: "RUN" or "--step". */
bool cli_has(const cli_call *call, const char *name);
const char *cli_text(const cli_call *call, const char *name); /* NULL if absent */
int64_t cli_number(const cli_call *call, const char *name, int64_t fallback);

/* ---- Failing --------------------------------------------------------------------------------- */

/* Each prints to stderr and returns the status to exit with. Under --json, a command that printed
 * no object of its own gets {"error": message} on stdout. */

/* Damage is a finding, WP_INVALID is wrong usage, and the rest are failures. */
cli_exit cli_fail(const wp_error *error);
cli_exit cli_refuse(cli_exit status, const char *format, ...) CLI_FORMAT(2);
/* Also points to --help. `command` may be NULL. */
cli_exit cli_usage(const cli_command *command, const char *format, ...) CLI_FORMAT(2);
/* A remark on stderr. */
void cli_note(const char *format, ...) CLI_FORMAT(1);

/* ---- Text ------------------------------------------------------------------------------------ */

/* Styles show only on a terminal, and only if NO_COLOR is unset or empty. */
typedef enum cli_style { CLI_PLAIN, CLI_BOLD, CLI_DIM, CLI_GOOD, CLI_WARN, CLI_BAD } cli_style;

/* These two escape newlines too. cli_line ends the line. */
void cli_write(cli_style style, const char *format, ...) CLI_FORMAT(2);
void cli_line(cli_style style, const char *format, ...) CLI_FORMAT(2);
void cli_newline(void);
/* Prints the lines of a message or report from the library, each indented. */
void cli_lines(cli_style style, int indent, const char *text);

/* "s" unless `count` is 1. */
const char *cli_plural(uint64_t count);

/* Zeroed memory, resized memory and formatted text, all for free(). Never NULL. */
void *cli_allocate(size_t count, size_t item_bytes) __attribute__((returns_nonnull));
void *cli_resize(void *items, size_t count, size_t item_bytes) __attribute__((returns_nonnull));
/* Makes room for one more item, in a list that has grown only by this call. */
void *cli_grow(void *items, size_t count, size_t item_bytes) __attribute__((returns_nonnull));
char *cli_format(const char *format, ...) CLI_FORMAT(1) __attribute__((returns_nonnull));

/* Starts as {0}. Columns are as wide as their widest cell, and empty ones vanish. */
typedef struct cli_table {
    struct cli_cell *cells;
    size_t count;
    int indent;
} cli_table;

void cli_table_left(cli_table *table, cli_style style, const char *format, ...) CLI_FORMAT(3);
void cli_table_right(cli_table *table, cli_style style, const char *format, ...) CLI_FORMAT(3);
/* Ends the row, which may be shorter than others. */
void cli_table_row(cli_table *table);
/* Prints the table and frees its cells. */
void cli_table_print(cli_table *table);

/* ---- JSON ------------------------------------------------------------------------------------ */

/* Adds `value` to an object, or with a NULL key to an array. Returns `value`, which the parent now
 * owns: `json_t *list = cli_json_add(root, "tensors", json_array())`. */
json_t *cli_json_add(json_t *parent, const char *key, json_t *value);
/* NULL gives null. A byte that is not UTF-8 becomes the text \xNN. */
json_t *cli_json_text(const char *text);
json_t *cli_json_data(const char *text, size_t size_bytes);
/* What JSON has no number for becomes "NaN", "Infinity" or "-Infinity". */
json_t *cli_json_real(double value);
json_t *cli_json_count(uint64_t value);
json_t *cli_json_shape(const int64_t *shape, int ndim);
/* Prints `root` and frees it. */
void cli_json_print(json_t *root);

/* ---- Long work ------------------------------------------------------------------------------- */

/* Starts a progress line, drawn only if stderr is a terminal, and returns the wp_io that moves it.
 * Until cli_progress_end, Ctrl-C cancels the work, so that it can clean up after itself. Printing
 * in between is fine. */
const wp_io *cli_progress_begin(const char *format, ...) CLI_FORMAT(1);
/* For work that the command does itself. Returns false when it is time to stop. */
bool cli_progress(uint64_t done_bytes, uint64_t total_bytes);
void cli_progress_end(void);
/* The signal that cancelled the work, or 0. The process ends by it once the command returns. */
int cli_interruption(void);

#endif
