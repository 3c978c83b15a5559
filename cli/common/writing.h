/* How convert and export report on what they write. */
#ifndef WP_CLI_WRITING_H
#define WP_CLI_WRITING_H

#include "cli.h"

/* The object that --json prints at the end, or NULL. It is the context for the messages. */
json_t *cli_writing_begin(const cli_call *call, const char *path);
void cli_writing_message(void *context, wp_level level, const char *message);
/* Frees `root`. */
cli_exit cli_writing_end(json_t *root, wp_status status, const wp_error *error);

#endif
