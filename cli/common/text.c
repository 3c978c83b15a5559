/* Memory, and making text from anywhere safe for a terminal. */
#include "common/frame.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <wchar.h>

bool cli_is_terminal(FILE *stream) {
    static int known[2] = {-1, -1};
    int *answer = &known[stream == stderr];
    if (*answer < 0) {
        const char *terminal = getenv("TERM");
        *answer = isatty(fileno(stream)) && (terminal == NULL || strcmp(terminal, "dumb") != 0);
    }
    return *answer != 0;
}

_Noreturn void cli_out_of_memory(void) {
    fputs("waypost: Out of memory.\n", stderr);
    exit(CLI_FAILED);
}

void *cli_allocate(size_t count, size_t item_bytes) {
    void *items = calloc(count > 0 ? count : 1, item_bytes);
    if (items == NULL) {
        cli_out_of_memory();
    }
    return items;
}

void *cli_resize(void *items, size_t count, size_t item_bytes) {
    void *resized = reallocarray(items, count > 0 ? count : 1, item_bytes);
    if (resized == NULL) {
        cli_out_of_memory();
    }
    return resized;
}

void *cli_grow(void *items, size_t count, size_t item_bytes) {
    return count & (count - 1) ? items : cli_resize(items, count * 2, item_bytes);
}

char *cli_format_list(const char *format, va_list arguments) {
    char *text = NULL;
    if (vasprintf(&text, format, arguments) < 0) {
        cli_out_of_memory();
    }
    return text;
}

char *cli_format(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    char *text = cli_format_list(format, arguments);
    va_end(arguments);
    return text;
}

const char *cli_plural(uint64_t count) {
    return count == 1 ? "" : "s";
}

char *cli_escape(const char *text, size_t size_bytes, bool for_terminal) {
    char *escaped = wp_text_escape(text, size_bytes, for_terminal);
    if (escaped == NULL) {
        cli_out_of_memory();
    }
    return escaped;
}

size_t cli_width(const char *text) {
    size_t size = strlen(text) + 1;
    wchar_t *wide = cli_allocate(size, sizeof *wide);
    int width = mbstowcs(wide, text, size) < size ? wcswidth(wide, size) : -1;
    free(wide);
    return width < 0 ? size - 1 : (size_t)width;
}
