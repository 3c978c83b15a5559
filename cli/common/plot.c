#include "common/plot.h"

#include "common/contents.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SPARK_COLUMNS = 40, PLOT_COLUMNS = 66, PLOT_ROWS = 12, LABEL_COLUMNS = 11 };

const cli_series *cli_series_find(const cli_series_list *list, const char *name) {
    const json_t *place = json_object_get(list->places, name);
    return place != NULL ? &list->items[json_integer_value(place)] : NULL;
}

cli_series *cli_series_named(cli_series_list *list, const char *name) {
    const json_t *place = json_object_get(list->places, name);
    if (place != NULL) {
        return &list->items[json_integer_value(place)];
    }
    list->places = list->places != NULL ? list->places : json_object();
    /* Unchecked, since a name that was mended would not be found again. */
    json_object_set_new_nocheck(list->places, name, json_integer((json_int_t)list->count));
    list->items = cli_grow(list->items, list->count, sizeof *list->items);
    list->items[list->count] = (cli_series){.name = name};
    return &list->items[list->count++];
}

void cli_series_add(cli_series *series, int64_t step, double value) {
    series->steps = cli_grow(series->steps, series->count, sizeof *series->steps);
    series->values = cli_grow(series->values, series->count, sizeof *series->values);
    series->steps[series->count] = step;
    series->values[series->count++] = value;
}

void cli_series_list_free(cli_series_list *list) {
    for (size_t i = 0; i < list->count; i++) {
        free(list->items[i].values);
        free(list->items[i].steps);
    }
    free(list->items);
    json_decref(list->places);
}

/* Each column shows the mean of its share of the values, or "!" if one of them is not finite. */
static void draw_spark(const double *values, size_t count, char text[3 * SPARK_COLUMNS + 1]) {
    static const char *const bars[] = {"▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"};
    size_t columns = count < SPARK_COLUMNS ? count : SPARK_COLUMNS;
    double means[SPARK_COLUMNS] = {0};
    double low = INFINITY;
    double high = -INFINITY;
    for (size_t column = 0; column < columns; column++) {
        size_t first = column * count / columns;
        size_t end = (column + 1) * count / columns;
        long double sum = 0;
        for (size_t i = first; i < end; i++) {
            sum += values[i];
        }
        /* Halved, so that the widest range of doubles has a finite width. */
        means[column] = (double)(sum / (end - first)) / 2;
        if (isfinite(means[column])) {
            low = fmin(low, means[column]);
            high = fmax(high, means[column]);
        }
    }
    *text = '\0';
    for (size_t column = 0; column < columns; column++) {
        double share = high > low ? (means[column] - low) / (high - low) : 0.4;
        text = stpcpy(text, isfinite(means[column]) ? bars[lround(share * 7)] : "!");
    }
}

void cli_spark_add_row(cli_table *table, const cli_series *series) {
    double low = NAN;
    double high = NAN;
    for (size_t i = 0; i < series->count; i++) {
        low = fmin(low, series->values[i]);
        high = fmax(high, series->values[i]);
    }
    char spark[3 * SPARK_COLUMNS + 1];
    char text[32];
    draw_spark(series->values, series->count, spark);
    cli_table_left(table, CLI_PLAIN, "%s", series->name);
    cli_table_left(table, CLI_GOOD, "%s", spark);
    cli_table_left(
        table, CLI_PLAIN, "last %s",
        cli_metric_format(series->count > 0 ? series->values[series->count - 1] : NAN, text));
    cli_table_left(table, CLI_DIM, "min %s", cli_metric_format(low, text));
    cli_table_left(table, CLI_DIM, "max %s", cli_metric_format(high, text));
    cli_table_row(table);
}

typedef struct span {
    double low; /* above `high` if there is no finite value */
    double high;
    bool has_other;
} span;

static void widen(span *range, double value) {
    range->has_other |= !isfinite(value);
    range->low = isfinite(value) ? fmin(range->low, value) : range->low;
    range->high = isfinite(value) ? fmax(range->high, value) : range->high;
}

/* In half rows from the bottom. */
static int level_of(const span *all, double value) {
    double share =
        all->high > all->low ? (value / 2 - all->low / 2) / (all->high / 2 - all->low / 2) : 0.5;
    return (int)lround(share * (2 * PLOT_ROWS - 1));
}

static const char *cell_of(const span *all, const span *column, int row) {
    static const char *const halves[] = {" ", "▄", "▀", "█"};
    if (column->has_other && row == PLOT_ROWS - 1) {
        return "!";
    }
    unsigned filled = 0;
    for (int half = 0; half < 2 && column->low <= column->high; half++) {
        bool covers = level_of(all, column->low) <= 2 * row + half &&
                      2 * row + half <= level_of(all, column->high);
        filled |= (unsigned)covers << (unsigned)half;
    }
    return halves[filled];
}

void cli_plot(const cli_series *series) {
    const span empty = {INFINITY, -INFINITY, false};
    int64_t first = series->steps[0];
    int64_t last = series->steps[series->count - 1];
    span all = empty;
    span columns[PLOT_COLUMNS];
    char text[32];
    for (size_t i = 0; i < PLOT_COLUMNS; i++) {
        columns[i] = empty;
    }
    for (size_t i = 0; i < series->count; i++) {
        double share =
            last > first ? (double)(series->steps[i] - first) / (double)(last - first) : 0;
        widen(&columns[lround(share * (PLOT_COLUMNS - 1))], series->values[i]);
        widen(&all, series->values[i]);
    }
    cli_line(CLI_BOLD, "%s%s", series->name, all.has_other ? "  (! is NaN or infinite)" : "");
    for (int row = PLOT_ROWS - 1; row >= 0; row--) {
        bool labelled = all.low <= all.high && (row == 0 || row == PLOT_ROWS - 1);
        char line[3 * PLOT_COLUMNS + 1];
        char *end = line;
        for (size_t i = 0; i < PLOT_COLUMNS; i++) {
            end = stpcpy(end, cell_of(&all, &columns[i], row));
        }
        while (end > line && end[-1] == ' ') {
            *--end = '\0';
        }
        cli_write(CLI_DIM, "%*s │", LABEL_COLUMNS,
                  labelled ? cli_metric_format(row == 0 ? all.low : all.high, text) : "");
        cli_line(CLI_GOOD, "%s", line);
    }
    int width = snprintf(text, sizeof text, "step %" PRId64, first);
    cli_line(CLI_DIM, "%*s  %s%*" PRId64, LABEL_COLUMNS, "", text, PLOT_COLUMNS - width, last);
}
