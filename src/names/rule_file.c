/* Reads rule files. Each line is empty, a # comment, or one of:
 *
 *     subtree PATH
 *     only PATTERN...
 *     skip PATTERN...
 *     FROM [-> TO] [transpose | permute 3,2,0,1] [cast [DTYPE]]
 *
 * "=" and "=>" serve as the arrow too. A word in double quotes may hold anything, with "" for a
 * quote. In $"...", a backslash starts an escape. People write these files in any editor, so
 * encodings and kinds of space are forgiven. */
#include "base/checked.h"
#include "base/error.h"
#include "base/utf8.h"
#include "names/rules.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

/* Tab, no-break space, the typographic spaces, zero-width space, ideographic space, and a
 * byte-order mark, which also turns up within files that were joined. */
static size_t space_bytes(const char *at) {
    static const char *const spaces[] = {" ",      "\t",     "\f",     "\v",     "\x1a",
                                         "\u00a0", "\u2002", "\u2003", "\u2007", "\u2009",
                                         "\u200b", "\u202f", "\u3000", "\ufeff"};
    for (size_t i = 0; i < WP_COUNT(spaces); i++) {
        if (*at == *spaces[i] && strncmp(at, spaces[i], strlen(spaces[i])) == 0) {
            return strlen(spaces[i]);
        }
    }
    return 0;
}

static size_t arrow_bytes(const char *at) {
    if (strncmp(at, "->", 2) == 0 || strncmp(at, "=>", 2) == 0) {
        return 2;
    }
    return strncmp(at, "\u2192", 3) == 0 ? 3 : *at == '=';
}

/* Windows PowerShell writes UTF-16 when it redirects output. A file with no mark gives itself away
 * by the zero byte of its first character. */
static bool decode(const uint8_t *data, size_t size, wp_buffer *out) {
    bool little = size >= 2 && ((data[0] == 0xff && data[1] == 0xfe) || (data[0] && !data[1]));
    bool big = size >= 2 && ((data[0] == 0xfe && data[1] == 0xff) || (!data[0] && data[1]));
    if (!little && !big) {
        wp_buffer_add(out, data, size);
        return true;
    }
    uint32_t high = 0;
    for (size_t i = 0; i + 1 < size; i += 2) {
        uint32_t unit = (uint32_t)data[i + little] << 8U | data[i + big];
        if ((high != 0) != (unit >> 10U == 0x37)) {
            return false;
        }
        if (unit >> 10U == 0x36) {
            high = unit;
        } else {
            wp_code_point_write(out,
                                high ? 0x10000 + ((high & 0x3ffU) << 10U) + (unit & 0x3ffU) : unit);
            high = 0;
        }
    }
    return size % 2 == 0 && !high;
}

typedef struct word {
    const char *text;
    bool quoted;
    bool arrow;
} word;

typedef struct line {
    word *words;
    size_t count;
    size_t capacity;
    wp_arena arena;
} line;

/* Within the brackets of a regular expression, spaces and arrows belong to it, as in (?=x). */
static size_t bare_word_bytes(const char *start) {
    bool regex = strncmp(start, WP_REGEX_PREFIX, strlen(WP_REGEX_PREFIX)) == 0;
    bool in_class = false;
    size_t depth = 0;
    const char *at = start;
    for (; *at && (depth || in_class || !(space_bytes(at) || arrow_bytes(at))); at++) {
        if (!regex) {
            continue;
        }
        if (*at == '\\' && at[1]) {
            at++;
        } else if (in_class || *at == '[') {
            in_class = *at != ']';
        } else if (*at == '(') {
            depth++;
        } else if (*at == ')' && depth) {
            depth--;
        }
    }
    return (size_t)(at - start);
}

/* Unquotes in place. Returns the end of the word, or NULL if the quote is not closed. */
static char *unquote(char *start, size_t *size) {
    *size = 0;
    for (char *at = start + 1; *at; at++) {
        if (*at == '"' && *++at != '"') {
            return at;
        }
        start[(*size)++] = *at;
    }
    return NULL;
}

/* Reads what follows a backslash. Returns its end, or NULL if it is no escape. */
static const char *read_escape(const char *at, wp_buffer *out) {
    static const char letters[] = "\\\"nrt";
    static const char meanings[] = "\\\"\n\r\t";
    const char *letter = *at ? strchr(letters, *at) : NULL;
    if (letter) {
        wp_buffer_add(out, &meanings[letter - letters], 1);
        return at + 1;
    }
    char digits[5] = "";
    size_t count = *at == 'x' ? 2 : *at == 'u' ? 4 : 0;
    if (!count || strspn(at + 1, "0123456789abcdefABCDEF") < count) {
        return NULL;
    }
    uint32_t code = (uint32_t)strtoul(memcpy(digits, at + 1, count), NULL, 16);
    if (*at == 'x') {
        wp_buffer_add(out, &(uint8_t){(uint8_t)code}, 1);
    } else {
        wp_code_point_write(out, code);
    }
    return code ? at + 1 + count : NULL;
}

/* As unquote, for $"...". No escape is shorter than what it stands for. */
static wp_status unescape(char *start, size_t *size, char **end, wp_error *error) {
    wp_buffer text = {0};
    const char *at = start + 2;
    while (at && *at && *at != '"') {
        size_t plain = strcspn(at, "\\\"");
        wp_buffer_add(&text, at, plain);
        at = at[plain] == '\\' ? read_escape(at + plain + 1, &text) : at + plain;
    }
    *end = at && *at ? start + (at - start) + 1 : NULL;
    *size = text.size;
    memcpy(start, wp_buffer_string(&text), text.size);
    wp_status status = at ? wp_buffer_check(&text, error)
                          : WP_FAIL(error, WP_INVALID,
                                    "In $\"...\", a backslash starts \\\\, \\\", \\n, \\r, \\t, "
                                    "\\xNN or \\uNNNN, and no name holds \\x00.");
    wp_buffer_free(&text);
    return status;
}

static wp_status split(char *at, line *out, wp_error *error) {
    for (;;) {
        while (space_bytes(at)) {
            at += space_bytes(at);
        }
        if (!*at || *at == '#') {
            return WP_OK;
        }
        bool escaped = strncmp(at, "$\"", 2) == 0;
        word next = {.quoted = escaped || *at == '"', .arrow = arrow_bytes(at) > 0};
        size_t size = next.arrow ? arrow_bytes(at) : next.quoted ? 0 : bare_word_bytes(at);
        char *end = *at == '"' ? unquote(at, &size) : at + size;
        WP_TRY(escaped ? unescape(at, &size, &end, error) : WP_OK);
        if (!end) {
            return WP_FAIL(error, WP_INVALID, "A quote is not closed.");
        }
        next.text = wp_arena_copy(&out->arena, at, size);
        if (!next.text) {
            return WP_OUT_OF_MEMORY(error);
        }
        WP_TRY(WP_RESERVE(out->words, out->capacity, out->count + 1, error));
        out->words[out->count++] = next;
        at = end;
    }
}

static bool is_keyword(const word *candidate, const char *keyword) {
    size_t size = strlen(keyword);
    return !candidate->quoted && strncasecmp(candidate->text, keyword, size) == 0 &&
           (!candidate->text[size] || strcmp(candidate->text + size, ":") == 0);
}

static bool is_option(const word *candidate) {
    return is_keyword(candidate, "transpose") || is_keyword(candidate, "permute") ||
           is_keyword(candidate, "cast");
}

/* Takes "3,2,0,1", "3, 2, 0, 1" and "(3 2 0 1)". wp_rules_add judges the numbers. */
static const word *read_axes(const word *at, const word *end, wp_rule *rule, uint8_t *axes) {
    rule->axes = axes;
    rule->axis_count = 0;
    for (; at < end && !at->text[strspn(at->text, "0123456789,()[]")]; at++) {
        for (const char *c = at->text; *(c += strspn(c, ",()[]"));) {
            char *after;
            uint64_t axis = strtoull(c, &after, 10);
            if (rule->axis_count <= WP_MAX_DIMS) {
                axes[rule->axis_count++] = (uint8_t)wp_min(axis, UINT8_MAX);
            }
            c = after;
        }
    }
    return at;
}

static wp_status refuse_word(const word *stray, wp_error *error) {
    static const char *const keywords[] = {"transpose", "permute", "cast"};
    const char *likely = wp_word_suggest(stray->text, keywords, WP_COUNT(keywords));
    if (likely) {
        return WP_FAIL(error, WP_INVALID, "Did not expect \"%.300s\". Did you mean \"%s\"?",
                       stray->text, likely);
    }
    return WP_FAIL(
        error, WP_INVALID,
        "Did not expect \"%.300s\". Write FROM -> TO, or start the line with subtree, only "
        "or skip. Put a name with spaces in double quotes.",
        stray->text);
}

static wp_status add_rule(wp_rules *rules, const word *at, const word *end, wp_error *error) {
    uint8_t axes[WP_MAX_DIMS + 1];
    wp_rule rule = {.struct_size = sizeof rule, .from = at->text};
    if (at++->arrow) {
        return WP_FAIL(error, WP_INVALID, "No name comes before the arrow.");
    }
    if (at < end && at->arrow) {
        if (++at == end || at->arrow) {
            return WP_FAIL(error, WP_INVALID, "No name comes after the arrow.");
        }
        rule.to = at++->text;
    }
    while (at < end) {
        const word *option = at++;
        if (is_keyword(option, "transpose")) {
            rule.transpose = true;
        } else if (is_keyword(option, "permute")) {
            at = read_axes(at + (at < end && at->arrow), end, &rule, axes);
        } else if (is_keyword(option, "cast")) {
            rule.cast = true;
            at += at < end && at->arrow;
            if (at < end && !is_option(at) && !(rule.dtype = wp_dtype_from_name(at++->text))) {
                return WP_FAIL(error, WP_INVALID,
                               "\"%.300s\" is no dtype. Write a name such as float32 or bfloat16.",
                               at[-1].text);
            }
        } else {
            return refuse_word(option, error);
        }
    }
    return wp_rules_add(rules, &rule, error);
}

static wp_status add_line(wp_rules *rules, const word *words, size_t count, wp_error *error) {
    static const char *const filters[] = {
        [WP_SUBTREE] = "subtree", [WP_ONLY] = "only", [WP_SKIP] = "skip"};
    wp_filter filter = 0;
    while (filter < WP_COUNT(filters) && !is_keyword(words, filters[filter])) {
        filter++;
    }
    if (filter == WP_COUNT(filters)) {
        return add_rule(rules, words, words + count, error);
    }
    size_t first = 1 + (count > 1 && strcmp(words[1].text, "=") == 0 && words[1].arrow);
    if (count == first || (filter == WP_SUBTREE && count > first + 1)) {
        return WP_FAIL(error, WP_INVALID, "\"%s\" takes %s.", filters[filter],
                       filter == WP_SUBTREE ? "one path" : "a pattern");
    }
    if (filter == WP_SUBTREE && rules->subtree && strcmp(rules->subtree, words[first].text) != 0) {
        return WP_FAIL(error, WP_INVALID, "The subtree is already %.300s.", rules->subtree);
    }
    for (size_t i = first; i < count; i++) {
        if (words[i].arrow) {
            return WP_FAIL(error, WP_INVALID,
                           "\"%s\" takes no arrow. Put a tensor of that name in double quotes.",
                           filters[filter]);
        }
        WP_TRY(wp_rules_filter(rules, filter, words[i].text, error));
    }
    return WP_OK;
}

static wp_status parse_line(wp_rules *rules, char *text, wp_error *error) {
    line parsed = {0};
    wp_status status = split(text, &parsed, error);
    if (status == WP_OK && parsed.count) {
        status = add_line(rules, parsed.words, parsed.count, error);
    }
    free(parsed.words);
    wp_arena_free(&parsed.arena);
    return status;
}

wp_status wp_rules_parse(wp_rules *rules, const void *data, size_t size_bytes, const char *label,
                         wp_error *error) {
    wp_buffer text = {0};
    wp_buffer origin = {0};
    wp_status status;
    bool decoded = decode(data, size_bytes, &text);
    WP_CHECK(wp_buffer_check(&text, error));
    if (!decoded || strlen(wp_buffer_string(&text)) != text.size) {
        WP_CHECK(WP_FAIL(error, WP_INVALID,
                         "%s is no rule file: it is not text in UTF-8 or UTF-16.", label));
    }
    size_t number = 1;
    for (char *at = text.data; at && *at; number++) {
        char *end = at + strcspn(at, "\r\n");
        char *next = end + (end[0] == '\r' && end[1] == '\n') + (*end != '\0');
        *end = '\0';
        wp_buffer_truncate(&origin, 0);
        wp_buffer_printf(&origin, "%s, line %zu: ", label, number);
        WP_CHECK(wp_buffer_check(&origin, error));
        rules->origin = origin.data;
        status = parse_line(rules, at, error);
        if (status != WP_OK) {
            wp_error_prepend(error, "%s", origin.data);
            break;
        }
        at = next;
    }
done:
    rules->origin = NULL;
    wp_buffer_free(&origin);
    wp_buffer_free(&text);
    return status;
}
