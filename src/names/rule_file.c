/* Reads rule files. Each line is empty, a # comment, or one of:
 *
 *     subtree PATH
 *     only PATTERN...
 *     skip PATTERN...
 *     FROM [-> TO] [transpose | permute 3,2,0,1] [cast [DTYPE]]
 *
 * "=" serves as the arrow too. A word in double quotes may hold anything, with "" for a
 * quote. In $"...", a backslash starts an escape. */
#include "base/checked.h"
#include "base/error.h"
#include "base/utf8.h"
#include "names/rules.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

static const char SPACES[] = " \t";

static size_t arrow_bytes(const char *at) {
    return strncmp(at, "->", 2) == 0 ? 2 : *at == '=';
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
    for (; *at && (depth || in_class || !(strchr(SPACES, *at) || arrow_bytes(at))); at++) {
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

/* What looks like a space, a quote or an arrow and is none would silently become part of a name. */
static wp_status check_bare_word(const char *at, const char *end, wp_error *error) {
    for (const char *start = at; at < end;) {
        uint32_t code;
        bool first = at == start;
        at += wp_utf8_read(at, (size_t)(end - at), &code);
        if ((code < ' ' && code != '\t') || code == 0xa0 || (code >= 0x2000 && code <= 0x21ff) ||
            code == 0x3000 || code == 0xfeff || (first && code == '>')) {
            return WP_FAIL(error, WP_INVALID,
                           "Did not expect the character U+%04X. Write plain spaces and quotes, "
                           "and -> for the arrow. Put a name that holds it in double quotes.",
                           code);
        }
    }
    return WP_OK;
}

static wp_status split(char *at, line *out, wp_error *error) {
    for (;;) {
        at += strspn(at, SPACES);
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
        WP_TRY(next.quoted ? WP_OK : check_bare_word(at, end, error));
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
    return !candidate->quoted && strcasecmp(candidate->text, keyword) == 0;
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
            at = read_axes(at, end, &rule, axes);
        } else if (is_keyword(option, "cast")) {
            rule.cast = true;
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
    if (count == 1 || (filter == WP_SUBTREE && count > 2)) {
        return WP_FAIL(error, WP_INVALID, "\"%s\" takes %s.", filters[filter],
                       filter == WP_SUBTREE ? "one path" : "a pattern");
    }
    if (filter == WP_SUBTREE && rules->subtree && strcmp(rules->subtree, words[1].text) != 0) {
        return WP_FAIL(error, WP_INVALID, "The subtree is already %.300s.", rules->subtree);
    }
    for (size_t i = 1; i < count; i++) {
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
    if (!wp_utf8_is_valid(data, size_bytes)) {
        return WP_FAIL(error, WP_INVALID,
                       "%s is no rule file: it is not text in UTF-8. If it is in UTF-16 or another "
                       "encoding, save it as UTF-8.",
                       label);
    }
    wp_buffer_add(&text, data, size_bytes);
    WP_CHECK(wp_buffer_check(&text, error));
    size_t number = 1;
    for (char *at = text.data + wp_utf8_byte_order_mark(data, size_bytes); *at; number++) {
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
