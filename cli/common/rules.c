#include "common/rules.h"

#include "common/contents.h"

#include <stdlib.h>
#include <string.h>

static bool is(const cli_value *value, const char *name) {
    return strcmp(value->name, name) == 0;
}

static bool read_axes(const char *text, uint8_t *axes, int *count) {
    for (char *end; *count < WP_MAX_DIMS; text = end + 1) {
        long axis = strtol(text, &end, 10);
        if (end == text || axis < 0 || axis >= WP_MAX_DIMS || (*end && *end != ',')) {
            return false;
        }
        axes[(*count)++] = (uint8_t)axis;
        if (!*end) {
            return true;
        }
    }
    return false;
}

/* For the options that take PATTERN=VALUE. A pattern may hold "=" itself, as in (?=x). */
static wp_status add_assignment(wp_rules *rules, const cli_value *value, wp_error *error) {
    uint8_t axes[WP_MAX_DIMS];
    const char *equals = strrchr(value->text, '=');
    const char *right = equals ? equals + 1 : value->text;
    wp_rule rule = {.struct_size = sizeof rule};
    const char *form = NULL;
    if (is(value, "--rename")) {
        rule.to = right;
        form = equals ? NULL : "FROM=TO, such as 'module.*=*'";
    } else if (is(value, "--permute")) {
        rule.axes = axes;
        form = equals && read_axes(right, axes, &rule.axis_count)
                   ? NULL
                   : "PATTERN=AXES, such as '*/kernel=3,2,0,1'";
    } else {
        rule.dtype = wp_dtype_from_name(right);
        form = rule.dtype ? NULL : "a dtype such as float32 or bfloat16, or PATTERN=DTYPE";
    }
    if (form) {
        return wp_error_set(error, WP_INVALID, "%s takes %s, not \"%s\".", value->name, form,
                            value->text);
    }
    char *from =
        equals ? cli_format("%.*s", (int)(equals - value->text), value->text) : cli_format("*");
    rule.from = from;
    wp_status status = wp_rules_add(rules, &rule, error);
    free(from);
    return status;
}

static wp_status add_option(wp_rules *rules, const cli_value *value, wp_error *error) {
    if (is(value, "--rename") || is(value, "--permute") || is(value, "--cast")) {
        return add_assignment(rules, value, error);
    }
    if (is(value, "--transpose")) {
        wp_rule rule = {.struct_size = sizeof rule, .from = value->text, .transpose = true};
        return wp_rules_add(rules, &rule, error);
    }
    return is(value, "--rules") ? wp_rules_load(rules, value->text, error) : WP_OK;
}

wp_status cli_source_open(const cli_call *call, wp_reader **source, wp_error *error) {
    wp_status status = WP_OK;
    for (size_t i = 0; status == WP_OK && i < call->count; i++) {
        status = add_option(call->rules, &call->values[i], error);
    }
    /* Last, so that it replaces a rule file's wherever it was typed. */
    if (status == WP_OK && cli_has(call, "--subtree")) {
        status = wp_rules_filter(call->rules, WP_SUBTREE, cli_text(call, "--subtree"), error);
    }
    return status == WP_OK ? cli_open(call, "SRC", "--step", 0, source, error) : status;
}
