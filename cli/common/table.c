/* Text in aligned columns. */
#include "common/frame.h"

#include <stdlib.h>
#include <string.h>

/* One very long name must not push every other row off the screen, so it overflows instead. */
enum { WIDEST_COLUMN = 90, GAP = 2 };

typedef struct cli_cell {
    char *text; /* NULL ends a row */
    size_t width;
    cli_style style;
    bool right;
} cli_cell;

static void add(cli_table *table, cli_cell cell) {
    table->cells = cli_grow(table->cells, table->count, sizeof cell);
    table->cells[table->count++] = cell;
}

static void add_text(cli_table *table, cli_style style, bool right, const char *format,
                     va_list arguments) {
    char *raw = cli_format_list(format, arguments);
    char *text = cli_escape(raw, strlen(raw), true);
    free(raw);
    add(table, (cli_cell){.text = text, .width = cli_width(text), .style = style, .right = right});
}

void cli_table_left(cli_table *table, cli_style style, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    add_text(table, style, false, format, arguments);
    va_end(arguments);
}

void cli_table_right(cli_table *table, cli_style style, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    add_text(table, style, true, format, arguments);
    va_end(arguments);
}

void cli_table_row(cli_table *table) {
    add(table, (cli_cell){0});
}

static size_t *measure(const cli_table *table) {
    size_t *widths = cli_allocate(table->count, sizeof *widths);
    size_t column = 0;
    for (size_t i = 0; i < table->count; i++) {
        const cli_cell *cell = &table->cells[i];
        if (cell->text == NULL) {
            column = 0;
            continue;
        }
        /* A row's last cell may run on under the columns of longer rows. */
        bool runs_on = !cell->right && i + 1 < table->count && cell[1].text == NULL;
        size_t width =
            cell->width > WIDEST_COLUMN || (runs_on && cell->width > 0) ? 1 : cell->width;
        widths[column] = width > widths[column] ? width : widths[column];
        column++;
    }
    return widths;
}

void cli_table_print(cli_table *table) {
    size_t *widths = measure(table);
    size_t column = 0;
    size_t owed = (size_t)table->indent; /* spaces, printed only if text follows them */
    cli_progress_erase();
    for (size_t i = 0; i < table->count; i++) {
        const cli_cell *cell = &table->cells[i];
        if (cell->text == NULL) {
            cli_newline();
            column = 0;
            owed = (size_t)table->indent;
            continue;
        }
        size_t width = widths[column++];
        size_t padding = width > cell->width ? width - cell->width : 0;
        owed += cell->right ? padding : 0;
        if (cell->text[0] != '\0') {
            printf("%*s", (int)owed, "");
            cli_put(cell->style, cell->text);
            owed = 0;
        }
        owed += (cell->right ? 0 : padding) + (width > 0 ? GAP : 0);
        free(cell->text);
    }
    free(widths);
    free(table->cells);
    *table = (cli_table){0};
}
