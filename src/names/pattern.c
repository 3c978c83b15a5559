#include "names/pattern.h"

#include "base/error.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_GROUPS = 99, MAX_MATCH_STEPS = 1000000 };

static const char SPECIALS[] = "*?[\\";
static const char DIGITS[] = "0123456789";

static bool is_escape(const char *at) {
    return at[0] == '\\' && at[1] && strchr(SPECIALS, at[1]);
}

void wp_pattern_escape(wp_buffer *out, const char *text, size_t size) {
    for (size_t i = 0; i < size; i++) {
        if (strchr(SPECIALS, text[i])) {
            wp_buffer_text(out, "\\");
        }
        wp_buffer_add(out, text + i, 1);
    }
}

static void add_literal(wp_buffer *expression, const char *text, size_t size) {
    for (size_t i = 0; i < size; i++) {
        if (strchr("\\^$.[]|()?*+{}", text[i])) {
            wp_buffer_text(expression, "\\");
        }
        wp_buffer_add(expression, text + i, 1);
    }
}

/* The closing bracket of a class that starts here, or NULL. */
static const char *class_end(const char *at) {
    if (*at != '[') {
        return NULL;
    }
    const char *first = at + 1 + (at[1] == '!');
    const char *end = strchr(first, ']');
    for (const char *c = first; end && c < end; c++) {
        if (*c == '-' && c > first && c + 1 < end && (uint8_t)c[-1] > (uint8_t)c[1]) {
            return NULL;
        }
    }
    /* Nobody needs a set of one letter or digit, so "w[0]" is an index and does not match "w0". */
    bool is_index = end == at + 2 && !strchr(SPECIALS, at[1]);
    return end == first || is_index ? NULL : end;
}

/* Names such as "vars[10]" are common, so a class also matches its own spelling. */
static void add_class(wp_buffer *expression, const char *at, const char *end) {
    bool negated = at[1] == '!';
    const char *first = at + 1 + negated;
    wp_buffer_text(expression, "(");
    add_literal(expression, at, (size_t)(end - at) + 1);
    wp_buffer_text(expression, negated ? "|[^" : "|[");
    for (const char *c = first; c < end; c++) {
        if (*c == '-' && c > first && c + 1 < end) {
            wp_buffer_text(expression, "-");
        } else {
            wp_buffer_printf(expression, "\\x%02x", (unsigned)(uint8_t)*c);
        }
    }
    wp_buffer_text(expression, "])");
}

/* Wildcards work on bytes, so that names need not be valid UTF-8. */
static void translate(const char *at, wp_buffer *expression, char *kinds, char *exact) {
    for (; *at; at++) {
        const char *end = class_end(at);
        if (*at == '*') {
            wp_buffer_text(expression, "(.*?)");
            *kinds++ = '*';
        } else if (*at == '?') {
            wp_buffer_text(expression, "([^\\x80-\\xbf][\\x80-\\xbf]*+)");
            *kinds++ = '?';
        } else if (end) {
            add_class(expression, at, end);
            *kinds++ = '?';
            at = end;
        } else {
            at += is_escape(at);
            add_literal(expression, at, 1);
            *exact++ = *at;
        }
    }
}

static uint32_t group_count(const wp_pattern *pattern) {
    uint32_t count = 0;
    if (pattern->code) {
        pcre2_pattern_info(pattern->code, PCRE2_INFO_CAPTURECOUNT, &count);
    }
    return count;
}

static wp_status compile(wp_pattern *pattern, const char *expression, uint32_t options,
                         wp_error *error) {
    int problem = 0;
    PCRE2_SIZE offset = 0;
    options |= PCRE2_ANCHORED | PCRE2_ENDANCHORED | PCRE2_DOTALL;
    pattern->code = pcre2_compile((PCRE2_SPTR)expression, PCRE2_ZERO_TERMINATED, options, &problem,
                                  &offset, NULL);
    if (!pattern->code) {
        PCRE2_UCHAR words[160];
        pcre2_get_error_message(problem, words, sizeof words);
        return problem == PCRE2_ERROR_HEAP_FAILED
                   ? WP_OUT_OF_MEMORY(error)
                   : WP_FAIL(error, WP_INVALID,
                             "The pattern %.300s is wrong after %zu characters: %s.", pattern->text,
                             offset, (const char *)words);
    }
    if (group_count(pattern) > MAX_GROUPS) {
        wp_pattern_free(pattern);
        return WP_FAIL(error, WP_INVALID, "The pattern %.300s has more than %d groups.",
                       pattern->text, MAX_GROUPS);
    }
    return WP_OK;
}

wp_status wp_pattern_compile(wp_pattern *pattern, const char *text, wp_arena *arena,
                             wp_error *error) {
    /* An empty one is allowed: it is the name of a tensor that is a whole file. */
    if (!text) {
        return WP_FAIL(error, WP_INVALID, "A pattern is missing.");
    }
    size_t size = strlen(text);
    *pattern = (wp_pattern){.text = wp_arena_text(arena, text), .tail = ""};
    char *kinds = wp_arena_allocate(arena, size + 1, 1);
    char *exact = wp_arena_allocate(arena, size + 1, 1);
    if (!pattern->text || !kinds || !exact) {
        return WP_OUT_OF_MEMORY(error);
    }
    if (strncmp(text, WP_REGEX_PREFIX, strlen(WP_REGEX_PREFIX)) == 0) {
        return compile(pattern, text + strlen(WP_REGEX_PREFIX),
                       PCRE2_UTF | PCRE2_MATCH_INVALID_UTF | PCRE2_NEVER_BACKSLASH_C, error);
    }
    wp_buffer expression = {0};
    translate(text, &expression, kinds, exact);
    pattern->kinds = kinds;
    pattern->head_bytes = strcspn(text, SPECIALS);
    while (pattern->tail_bytes < size && !strchr("*?[]\\", text[size - 1 - pattern->tail_bytes])) {
        pattern->tail_bytes++;
    }
    pattern->tail = pattern->text + size - pattern->tail_bytes;
    wp_status status = wp_buffer_check(&expression, error);
    if (status == WP_OK && *kinds) {
        status = compile(pattern, expression.data, 0, error);
    } else {
        pattern->exact = exact;
    }
    wp_buffer_free(&expression);
    return status;
}

void wp_pattern_free(wp_pattern *pattern) {
    pcre2_code_free(pattern->code);
    pattern->code = NULL;
}

void wp_matcher_free(wp_matcher *matcher) {
    pcre2_match_data_free(matcher->data);
    pcre2_match_context_free(matcher->context);
    *matcher = (wp_matcher){0};
}

static wp_status matcher_prepare(wp_matcher *matcher, wp_error *error) {
    if (matcher->data) {
        return WP_OK;
    }
    matcher->data = pcre2_match_data_create(MAX_GROUPS + 1, NULL);
    matcher->context = pcre2_match_context_create(NULL);
    if (!matcher->data || !matcher->context) {
        wp_matcher_free(matcher);
        return WP_OUT_OF_MEMORY(error);
    }
    pcre2_set_match_limit(matcher->context, MAX_MATCH_STEPS);
    pcre2_set_heap_limit(matcher->context, 16 * 1024 /* KiB */);
    return WP_OK;
}

wp_status wp_pattern_match(const wp_pattern *pattern, wp_matcher *matcher, const char *name,
                           size_t size, bool *matched, wp_error *error) {
    *matched = pattern->exact && strncmp(pattern->exact, name, size) == 0 && !pattern->exact[size];
    if (pattern->exact || size < pattern->head_bytes + pattern->tail_bytes ||
        memcmp(name, pattern->text, pattern->head_bytes) != 0 ||
        memcmp(name + size - pattern->tail_bytes, pattern->tail, pattern->tail_bytes) != 0) {
        return WP_OK;
    }
    WP_TRY(matcher_prepare(matcher, error));
    int result =
        pcre2_match(pattern->code, (PCRE2_SPTR)name, size, 0, 0, matcher->data, matcher->context);
    if (result == PCRE2_ERROR_NOMEMORY) {
        return WP_OUT_OF_MEMORY(error);
    }
    if (result < 0 && result != PCRE2_ERROR_NOMATCH) {
        return WP_FAIL(error, WP_INVALID,
                       "The pattern %.300s takes too long on %.300s. Simplify it.", pattern->text,
                       name);
    }
    *matched = result >= 0;
    return WP_OK;
}

/* Reads \1 or \g<name>, and returns its length or 0. An unknown name gives a negative group. */
static size_t read_reference(const char *at, const wp_pattern *pattern, int *group) {
    char name[64] = {0};
    size_t length = 0;
    if (at[0] == '\\' && strspn(at + 1, DIGITS)) {
        length = strspn(at + 1, DIGITS) > 1 ? 3 : 2;
        memcpy(name, at + 1, length - 1);
    } else if (strncmp(at, "\\g<", 3) == 0 && strchr(at, '>')) {
        length = (size_t)(strchr(at, '>') - at) + 1;
        memcpy(name, at + 3, length - 4 < sizeof name ? length - 4 : 0);
    } else {
        return 0;
    }
    if (*name && strlen(name) <= 2 && strspn(name, DIGITS) == strlen(name)) {
        *group = (int)strtol(name, NULL, 10);
    } else {
        *group =
            pattern->code ? pcre2_substring_number_from_name(pattern->code, (PCRE2_SPTR)name) : -1;
    }
    return length;
}

static size_t count_of(const char *text, char wanted) {
    size_t count = 0;
    for (; *text; text++) {
        if (is_escape(text)) {
            text++;
        } else {
            count += *text == wanted;
        }
    }
    return count;
}

static wp_status check_wildcards(const char *text, const wp_pattern *pattern, wp_error *error) {
    const char *kinds = pattern->kinds ? pattern->kinds : "";
    for (const char *kind = "*?"; *kind; kind++) {
        size_t used = count_of(text, *kind);
        if (used && used != count_of(kinds, *kind)) {
            return WP_FAIL(
                error, WP_INVALID,
                "The new name %.300s has %zu of \"%c\", but %.300s has %zu such wildcards. "
                "Match them in number, or pick groups with \\1, \\2 and so on.",
                text, used, *kind, pattern->text, count_of(kinds, *kind));
        }
    }
    return WP_OK;
}

wp_status wp_template_compile(wp_template *template, const char *text, const wp_pattern *pattern,
                              wp_arena *arena, wp_error *error) {
    if (!*text) {
        return WP_FAIL(error, WP_INVALID, "The new name for %.300s is empty.", pattern->text);
    }
    WP_TRY(check_wildcards(text, pattern, error));
    size_t most = 1 + count_of(text, '*') + count_of(text, '?') + count_of(text, '\\');
    wp_fragment *piece = wp_arena_allocate(arena, most, sizeof *piece);
    char *literal = wp_arena_allocate(arena, strlen(text) + 1, 1);
    if (!piece || !literal) {
        return WP_OUT_OF_MEMORY(error);
    }
    *template = (wp_template){piece, 1};
    *piece = (wp_fragment){literal, -1};
    const char *kinds = pattern->kinds ? pattern->kinds : "";
    const char *next_of_kind[2] = {kinds, kinds};
    for (const char *at = text; *at;) {
        size_t length = read_reference(at, pattern, &piece->group);
        if (*at == '*' || *at == '?') {
            const char **next = &next_of_kind[*at == '?'];
            *next = strchr(*next, *at) + 1;
            piece->group = (int)(*next - kinds);
            length = 1;
        } else if (!length) {
            at += is_escape(at);
            *literal++ = *at++;
            continue;
        }
        if (piece->group < 1 || piece->group > (int)group_count(pattern)) {
            return WP_FAIL(error, WP_INVALID,
                           "The new name %.300s uses %.*s, but %.300s has no such group.", text,
                           (int)length, at, pattern->text);
        }
        at += length;
        *++piece = (wp_fragment){++literal, -1};
        template->count++;
    }
    return WP_OK;
}

void wp_template_expand(const wp_template *template, const wp_matcher *matcher, const char *name,
                        wp_buffer *out) {
    wp_buffer_truncate(out, 0);
    for (size_t i = 0; i < template->count; i++) {
        const wp_fragment *piece = &template->pieces[i];
        wp_buffer_text(out, piece->text);
        if (piece->group > 0) {
            const PCRE2_SIZE *span = pcre2_get_ovector_pointer(matcher->data) + 2 * piece->group;
            if (span[0] < span[1]) {
                wp_buffer_add(out, name + span[0], span[1] - span[0]);
            }
        }
    }
}
