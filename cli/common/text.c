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

size_t cli_decode(const char *text, size_t size_bytes, uint32_t *code) {
    static const uint32_t lowest[] = {0, 0, 0x80, 0x800, 0x10000};
    const unsigned char *bytes = (const unsigned char *)text;
    *code = bytes[0];
    if (bytes[0] < 0x80) {
        return 1;
    }
    size_t length = bytes[0] >= 0xf0 ? 4 : bytes[0] >= 0xe0 ? 3 : 2;
    if (bytes[0] < 0xc0 || bytes[0] > 0xf4 || length > size_bytes) {
        return 0;
    }
    *code = bytes[0] & (0x7fU >> length);
    for (size_t i = 1; i < length; i++) {
        if ((bytes[i] & 0xc0U) != 0x80) {
            return 0;
        }
        *code = *code << 6U | (bytes[i] & 0x3fU);
    }
    bool surrogate = *code >= 0xd800 && *code <= 0xdfff;
    return *code < lowest[length] || *code > 0x10ffff || surrogate ? 0 : length;
}

/* C1 controls, line separators, and the marks that make a line read in another order. */
static bool is_wide_control(uint32_t code) {
    return (code >= 0x80 && code <= 0x9f) || (code >= 0x2028 && code <= 0x202e) ||
           (code >= 0x2066 && code <= 0x2069);
}

char *cli_escape(const char *text, size_t size_bytes) {
    char *escaped = cli_allocate(size_bytes + 1, 4);
    char *end = escaped;
    for (size_t at = 0; at < size_bytes;) {
        uint32_t code = 0;
        size_t length = cli_decode(text + at, size_bytes - at, &code);
        if (length == 0) {
            end += sprintf(end, "\\x%02x", (unsigned char)text[at]);
            length = 1;
        } else if (code == '\n' || code == '\t') {
            end = stpcpy(end, code == '\n' ? "\\n" : "\\t");
        } else if (code < 0x20 || code == 0x7f) {
            end += sprintf(end, "\\x%02x", code);
        } else if (is_wide_control(code)) {
            end += sprintf(end, "\\u%04x", code);
        } else {
            end = mempcpy(end, text + at, length);
        }
        at += length;
    }
    return escaped;
}

size_t cli_width(const char *text) {
    size_t width = 0;
    for (size_t left = strlen(text); left > 0;) {
        uint32_t code = 0;
        size_t length = cli_decode(text, left, &code);
        int columns = length > 1 ? wcwidth((wchar_t)code) : 1;
        width += columns < 0 ? 1 : (size_t)columns;
        length = length > 0 ? length : 1;
        text += length;
        left -= length;
    }
    return width;
}
