/* A metric over the steps, drawn with text. */
#ifndef WP_CLI_PLOT_H
#define WP_CLI_PLOT_H

#include "cli.h"

typedef struct cli_series {
    const char *name;
    double *values;
    int64_t *steps; /* ascending, for a plot */
    size_t count;
} cli_series;

/* A series for each name, in order of appearance. Starts as {0}, and borrows the names. */
typedef struct cli_series_list {
    cli_series *items;
    size_t count;
    json_t *places;
} cli_series_list;

/* Adds the name if it is new. The result lasts until the next call. */
cli_series *cli_series_named(cli_series_list *list, const char *name);
/* NULL if there is none. */
const cli_series *cli_series_find(const cli_series_list *list, const char *name);
void cli_series_add(cli_series *series, int64_t step, double value);
void cli_series_list_free(cli_series_list *list);

/* The name, one line of bars, and the last, lowest and highest value. */
void cli_spark_add_row(cli_table *table, const cli_series *series);
/* Each column spans all its values, so that a spike of one step shows. It needs a value. */
void cli_plot(const cli_series *series);

#endif
