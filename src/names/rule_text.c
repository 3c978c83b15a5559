/* Writes rules out again, as a rule file or as Python. */
#include "base/checked.h"
#include "base/error.h"
#include "base/utf8.h"
#include "names/rules.h"

#include <string.h>
#include <strings.h>

void wp_name_write(wp_buffer *out, const char *name) {
    wp_utf8_write(out, name, strlen(name), "");
}

/* As Python spells it, and a rule file after a $. */
static void write_literal(wp_buffer *out, const char *text) {
    wp_buffer_text(out, "\"");
    wp_utf8_write(out, text, strlen(text), "\"\\");
    wp_buffer_text(out, "\"");
}

static bool needs_escapes(wp_buffer *scratch, const char *text) {
    size_t before = scratch->size;
    wp_name_write(scratch, text);
    bool grew = scratch->size - before > strlen(text);
    wp_buffer_truncate(scratch, before);
    return grew;
}

static bool needs_quotes(const char *text) {
    static const char *const keywords[] = {"subtree", "only", "skip"};
    for (size_t i = 0; i < WP_COUNT(keywords); i++) {
        size_t size = strlen(keywords[i]);
        if (strncasecmp(text, keywords[i], size) == 0 && (!text[size] || text[size] == ':')) {
            return true;
        }
    }
    for (const char *at = text; *at; at++) {
        if ((uint8_t)*at <= ' ' || (uint8_t)*at > '~' || strchr("\"#=>", *at)) {
            return true;
        }
    }
    return !*text || strncmp(text, WP_REGEX_PREFIX, strlen(WP_REGEX_PREFIX)) == 0;
}

static void write_word(wp_buffer *out, const char *text) {
    if (needs_escapes(out, text)) {
        wp_buffer_text(out, "$");
        write_literal(out, text);
        return;
    }
    const char *quote = needs_quotes(text) ? "\"" : "";
    wp_buffer_text(out, quote);
    for (const char *at = text; *at; at++) {
        wp_buffer_add(out, at, 1);
        wp_buffer_text(out, *at == '"' ? "\"" : "");
    }
    wp_buffer_text(out, quote);
}

static void write_axes(wp_buffer *out, const wp_rule *rule, const char *separator) {
    for (int i = 0; rule->axes && i < rule->axis_count; i++) {
        wp_buffer_printf(out, "%s%d", i ? separator : "", rule->axes[i]);
    }
}

void wp_rule_write(wp_buffer *out, const wp_rule *rule) {
    write_word(out, rule->from);
    if (rule->to) {
        wp_buffer_text(out, " -> ");
        write_word(out, rule->to);
    }
    wp_buffer_text(out, rule->transpose ? " transpose" : rule->axes ? " permute " : "");
    write_axes(out, rule, ",");
    wp_buffer_text(out, rule->cast ? " cast" : "");
    if (rule->dtype) {
        wp_buffer_printf(out, " %s", wp_dtype_name(rule->dtype));
    }
}

static void write_filter_lines(wp_buffer *out, const char *keyword, const wp_clauses *clauses) {
    for (size_t i = 0; i < clauses->count; i++) {
        wp_buffer_text(out, keyword);
        write_word(out, clauses->items[i].rule.from);
        wp_buffer_text(out, "\n");
    }
}

static void write_file(wp_buffer *out, const wp_rules *rules) {
    if (rules->subtree) {
        wp_buffer_text(out, "subtree ");
        write_word(out, rules->subtree);
        wp_buffer_text(out, "\n");
    }
    write_filter_lines(out, "only ", &rules->only);
    write_filter_lines(out, "skip ", &rules->skip);
    for (size_t i = 0; i < rules->changes.count; i++) {
        wp_rule_write(out, &rules->changes.items[i].rule);
        wp_buffer_text(out, "\n");
    }
}

static void write_python_rule(wp_buffer *out, const wp_rule *rule) {
    bool plain = !rule->transpose && !rule->axes && !rule->cast;
    const char *comma = rule->to ? ", " : "";
    wp_buffer_text(out, plain ? "" : "waypost.Rule(");
    if (rule->to) {
        write_literal(out, rule->to);
    }
    if (rule->transpose || rule->axes) {
        wp_buffer_printf(out, "%s%s", comma, rule->axes ? "permute=[" : "transpose=True");
        write_axes(out, rule, ", ");
        wp_buffer_text(out, rule->axes ? "]" : "");
        comma = ", ";
    }
    if (rule->dtype) {
        wp_buffer_printf(out, "%scast=\"%s\"", comma, wp_dtype_name(rule->dtype));
    } else if (rule->cast) {
        wp_buffer_printf(out, "%scast=True", comma);
    }
    wp_buffer_text(out, plain ? "" : ")");
}

static void write_python_filter(wp_buffer *out, const char *keyword, const wp_clauses *clauses) {
    for (size_t i = 0; i < clauses->count; i++) {
        wp_buffer_printf(out, "%s%s", out->size ? ", " : "", i ? "" : keyword);
        write_literal(out, clauses->items[i].rule.from);
    }
    wp_buffer_text(out, clauses->count ? "]" : "");
}

static wp_status has_repeated_pattern(const wp_clauses *clauses, bool *repeated, wp_error *error) {
    wp_table seen = {0};
    wp_status status = WP_OK;
    for (size_t i = 0; status == WP_OK && i < clauses->count; i++) {
        const char *from = clauses->items[i].rule.from;
        status = wp_table_add(&seen, from, strlen(from), i, NULL, error);
    }
    *repeated = seen.count < clauses->count;
    wp_table_free(&seen);
    return status;
}

static wp_status write_python(wp_buffer *out, const wp_rules *rules, wp_error *error) {
    if (rules->subtree) {
        wp_buffer_text(out, "subtree=");
        write_literal(out, rules->subtree);
    }
    write_python_filter(out, "only=[", &rules->only);
    write_python_filter(out, "skip=[", &rules->skip);
    const wp_clauses *changes = &rules->changes;
    if (!changes->count) {
        return WP_OK;
    }
    bool as_pairs;
    WP_TRY(has_repeated_pattern(changes, &as_pairs, error));
    bool tall = changes->count > 2;
    wp_buffer_printf(out, "%srename=%s", out->size ? ", " : "", as_pairs ? "[" : "{");
    for (size_t i = 0; i < changes->count; i++) {
        wp_buffer_printf(out, "%s%s", tall ? "\n    " : i ? ", " : "", as_pairs ? "(" : "");
        write_literal(out, changes->items[i].rule.from);
        wp_buffer_text(out, as_pairs ? ", " : ": ");
        write_python_rule(out, &changes->items[i].rule);
        wp_buffer_printf(out, "%s%s", as_pairs ? ")" : "", tall ? "," : "");
    }
    wp_buffer_printf(out, "%s%s", tall ? "\n" : "", as_pairs ? "]" : "}");
    return WP_OK;
}

wp_status wp_rules_format(const wp_rules *rules, wp_syntax syntax, char **out, wp_error *error) {
    wp_buffer text = {0};
    wp_status status;
    *out = NULL;
    if (syntax == WP_SYNTAX_PYTHON) {
        WP_CHECK(write_python(&text, rules, error));
    } else {
        write_file(&text, rules);
    }
    WP_CHECK(wp_buffer_check(&text, error));
    *out = strdup(wp_buffer_string(&text));
    status = *out ? WP_OK : WP_OUT_OF_MEMORY(error);
done:
    wp_buffer_free(&text);
    return status;
}
