/* A metric over the steps, drawn with text. */
#ifndef WP_CLI_PLOT_H
#define WP_CLI_PLOT_H

#include "cli.h"

typedef struct cli_series {
    const char *name;
    double *values;
    int64_t *steps; /* ascending; only a plot needs them */
    size_t count;
} cli_series;

void cli_series_free(cli_series *series);
/* The name, one line of bars, and the last, lowest and highest value. */
void cli_spark_add_row(cli_table *table, const cli_series *series);
/* Each column spans all its values, so that a spike of one step shows. It needs a value. */
void cli_plot(const cli_series *series);

#endif
