/* Patterns that match whole names, and templates that build a new name from a match. */
#ifndef WP_NAMES_PATTERN_H
#define WP_NAMES_PATTERN_H

#include "base/buffer.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#define WP_REGEX_PREFIX "re:"

typedef struct wp_pattern {
    const char *text;
    const char *exact; /* the one name that it matches, or NULL */
    pcre2_code *code;  /* NULL if exact */
    const char *kinds; /* '*' or '?' for each group of a wildcard; NULL for an expression */
    /* Plain text at the ends of a wildcard, which turns most names away at little cost. */
    size_t head_bytes;
    const char *tail;
    size_t tail_bytes;
} wp_pattern;

/* Text, then a group unless that is negative. */
typedef struct wp_fragment {
    const char *text;
    int group;
} wp_fragment;

typedef struct wp_template {
    wp_fragment *pieces; /* the last one has no group */
    size_t count;
} wp_template;

/* Starts as {0}. Holds the groups of the latest match. */
typedef struct wp_matcher {
    pcre2_match_data *data;
    pcre2_match_context *context;
} wp_matcher;

wp_status wp_pattern_compile(wp_pattern *pattern, const char *text, wp_arena *arena,
                             wp_error *error);
void wp_pattern_free(wp_pattern *pattern);
wp_status wp_pattern_match(const wp_pattern *pattern, wp_matcher *matcher, const char *name,
                           size_t size, bool *matched, wp_error *error);
void wp_matcher_free(wp_matcher *matcher);

/* Appends text so that, as a pattern or a template, it stands for itself. */
void wp_pattern_escape(wp_buffer *out, const char *text, size_t size);

wp_status wp_template_compile(wp_template *template, const char *text, const wp_pattern *pattern,
                              wp_arena *arena, wp_error *error);
/* Replaces the content of `out`. `name` is what the matcher last matched. */
void wp_template_expand(const wp_template *template, const wp_matcher *matcher, const char *name,
                        wp_buffer *out);

#endif
