/* The options from which convert and match build their rules. */
#ifndef WP_CLI_RULES_H
#define WP_CLI_RULES_H

#include "cli.h"

/* clang-format off */
#define CLI_RULE_OPTIONS                                                                           \
    {.name = "--subtree", .type = CLI_TEXT, .value = "PATH",                                       \
     .help = "Take only this branch, and drop its path from the names."},                          \
    CLI_ONLY_OPTION,                                                                               \
    CLI_SKIP_OPTION,                                                                               \
    {.name = "--rename", .type = CLI_TEXT, .value = "FROM=TO", .repeats = true,                    \
     .help = "Rename what matches. Each * in TO repeats what a * in FROM matched."},               \
    {.name = "--transpose", .type = CLI_TEXT, .value = "PATTERN", .repeats = true,                 \
     .help = "Swap the last two dimensions of what matches."},                                     \
    {.name = "--permute", .type = CLI_TEXT, .value = "PATTERN=AXES", .repeats = true,              \
     .help = "Reorder the dimensions of what matches, as in '*/kernel=3,2,0,1'."},                 \
    {.name = "--cast", .type = CLI_TEXT, .value = "[PATTERN=]DTYPE", .repeats = true,              \
     .help = "Cast what matches, or all tensors of that kind: bfloat16 leaves integers alone."},   \
    {.name = "--rules", .type = CLI_PATH, .value = "FILE", .repeats = true,                        \
     .help = "Read rules from a file, such as one that 'waypost match' printed."},                 \
    {.name = "--step", .type = CLI_INTEGER, .value = "N",                                          \
     .help = "If SRC is a run, read this step and not the newest checkpoint."}
/* clang-format on */

/* Adds to the call's rules in the order typed, and opens SRC. */
wp_status cli_source_open(const cli_call *call, wp_reader **source, wp_error *error);

#endif
