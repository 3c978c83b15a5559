/* What push and pull share: their options and their report. */
#ifndef WP_CLI_COPY_H
#define WP_CLI_COPY_H

#include "cli.h"

#define CLI_NEWEST_OPTION                                                                          \
    {                                                                                              \
        .name = "--newest", .type = CLI_SWITCH,                                                    \
        .help = "Copy only the newest checkpoint that is free of damage."                          \
    }
#define CLI_ONLY_STEP_OPTION                                                                       \
    {                                                                                              \
        .name = "--step", .type = CLI_INTEGER, .value = "N",                                       \
        .help = "Copy only the latest commit of this step."                                        \
    }

typedef wp_status (*cli_copy_fn)(const char *from, const char *to, const wp_mirror_options *options,
                                 wp_error *error);

cli_exit cli_copy(const cli_call *call, cli_copy_fn copy, const char *from, const char *to);

#endif
