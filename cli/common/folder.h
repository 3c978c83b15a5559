/* The checkpoint files in another tool's folder, for the commands whose verdict covers them all. */
#ifndef WP_CLI_FOLDER_H
#define WP_CLI_FOLDER_H

#include "cli.h"

typedef enum cli_part_kind {
    CLI_PART_MODEL, /* what the folder as a whole stands for */
    CLI_PART_STATE, /* any other checkpoint file, with its shards; or a folder that is one */
    CLI_PART_JSON,
    CLI_PART_OTHER /* by neither its content nor its name a checkpoint file */
} cli_part_kind;

typedef struct cli_part {
    cli_part_kind kind;
    char *path;
    const char *name; /* the end of `path`, from the folder on */
} cli_part;

typedef struct cli_folder {
    cli_part *parts; /* the model first, and then by name */
    size_t count;
} cli_folder;

/* Lists the folder and those in it. It stays empty for a path that is one thing, such as a file or
 * a run, and where there is no checkpoint file of another tool. Free `out` whatever the result. */
wp_status cli_folder_list(const char *path, cli_folder *out, wp_error *error);
void cli_folder_free(cli_folder *folder);

wp_status cli_part_open(const cli_part *part, wp_reader **out, wp_error *error);

/* Prints "<lead>: a, b and 3 more." if the JSON array holds a name. */
void cli_names_print(const char *lead, const json_t *names);

/* json_file.c. As Python writes it: NaN, Infinity and integers of any size become text. */
wp_status cli_json_file_open(const char *path, wp_reader **out, wp_error *error);

#endif
