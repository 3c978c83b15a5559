/* A set of rules, and what it decides about one name. */
#ifndef WP_NAMES_RULES_H
#define WP_NAMES_RULES_H

#include "base/table.h"
#include "format/tensor.h"
#include "names/pattern.h"

/* What a rule can set. Each is decided apart from the others. */
typedef enum wp_effect { WP_RENAME, WP_PERMUTE, WP_CAST, WP_EFFECTS } wp_effect;

/* A rule, or a filter, which has only a pattern. */
typedef struct wp_clause {
    wp_rule rule;
    wp_pattern pattern;
    wp_template template;
    const char *origin; /* "rules.txt, line 3: ", or empty */
    size_t next_exact;  /* the next clause for the same exact name, or WP_ABSENT */
} wp_clause;

/* Exact names are hashed, so that one clause for each tensor of a large model stays cheap. */
typedef struct wp_clauses {
    wp_clause *items;
    size_t count;
    size_t capacity;
    wp_table exact;
    size_t *patterns;
    size_t pattern_count;
    size_t pattern_capacity;
} wp_clauses;

struct wp_rules {
    const char *subtree; /* or NULL */
    wp_clauses only;
    wp_clauses skip;
    wp_clauses changes;
    bool endings;       /* as wp_rules_match_endings says */
    const char *origin; /* for the clauses added next, or NULL */
    wp_arena arena;
};

/* Applies rules to names, and remembers which clauses came into play. */
typedef struct wp_resolver {
    const wp_rules *rules;
    wp_matcher matcher;
    wp_buffer name;
    bool *only_used;
    bool *skip_used;
    bool *change_used;
    bool *names_tensor; /* for the first change with each plain name: it then takes no branch */
} wp_resolver;

typedef struct wp_decision {
    bool skipped;
    const char *name;                /* valid until the next decision */
    const wp_clause *by[WP_EFFECTS]; /* NULL where no rule speaks */
} wp_decision;

typedef struct wp_filtered {
    bool wanted;   /* by "only", or for want of one */
    bool unwanted; /* by "skip" */
} wp_filtered;

/* Free the resolver whatever the result. */
wp_status wp_resolver_open(wp_resolver *resolver, const wp_rules *rules, wp_error *error);
void wp_resolver_free(wp_resolver *resolver);
/* Tells it of a tensor, before any decision. */
void wp_resolver_note(wp_resolver *resolver, const char *name);
/* `entry` is NULL for a value. A `trial` leaves no mark on the clauses. */
wp_status wp_resolver_decide(wp_resolver *resolver, const char *name, const wp_entry *entry,
                             bool trial, wp_decision *decision, wp_error *error);
/* The two halves of a decision. */
wp_status wp_resolver_filter(wp_resolver *resolver, const char *name, bool trial,
                             wp_filtered *filtered, wp_error *error);
wp_status wp_resolver_change(wp_resolver *resolver, const char *name, const wp_entry *entry,
                             bool trial, wp_decision *decision, wp_error *error);

/* Whether a rule has this effect on a tensor, or on a value, that it matches. */
bool wp_clause_affects(const wp_clause *clause, wp_effect effect, const char *name,
                       const wp_entry *entry);
/* The order in which a rule, or NULL, puts `ndim` axes. */
void wp_rule_axes(const wp_rule *rule, int ndim, uint8_t axes[WP_MAX_DIMS]);
/* Booleans, integers, floats, complex numbers and opaque bytes each have one value. */
int wp_dtype_family(wp_dtype dtype);

/* Appends a rule as a line of a rule file, with no line end. */
void wp_rule_write(wp_buffer *out, const wp_rule *rule);
/* Appends a name with its control characters escaped. */
void wp_name_write(wp_buffer *out, const char *name);

/* Whether a pattern, as a filter, takes the name. */
wp_status wp_pattern_takes(const char *pattern, const char *name, bool *takes, wp_error *error);

#endif
