/* Loading checkpoints under other names, and converting them. */
#ifndef WAYPOST_NAMES_H
#define WAYPOST_NAMES_H

#include "waypost.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Rules ----------------------------------------------------------------------------------- */

/* A pattern matches a whole name. It is a name, a wildcard with *, ? and [a-z], or "re:" and then a
 * PCRE2 regular expression. A backslash makes a wildcard character literal.
 *
 * Rules see a name within the subtree, after the filters, and never see each other's results. A
 * tensor's new name, axes and dtype each come from the first rule that matches and sets them, where
 * exact names go before patterns. */
typedef struct wp_rules wp_rules;

typedef struct wp_rule {
    size_t struct_size;
    const char *from;
    /* NULL keeps the name. * and ? repeat what they matched, in order; \1 and \g<name> are groups.
     */
    const char *to;
    bool transpose; /* swap the last two dimensions */
    /* Dimension i of the result is dimension axes[i]. A pattern passes over other ranks. */
    const uint8_t *axes;
    int axis_count;
    /* Cast to `dtype`, or if that is 0 to the target's. A pattern with a dtype passes over tensors
     * of another kind, so that "*" to bfloat16 leaves integers alone. */
    bool cast;
    wp_dtype dtype;
} wp_rule;

typedef enum wp_filter {
    WP_SUBTREE, /* a path, not a pattern; a later one replaces it */
    WP_ONLY,
    WP_SKIP
} wp_filter;

/* How rules are written out: as a rule file, or as the arguments of Python's load_into. */
typedef enum wp_syntax { WP_SYNTAX_FILE, WP_SYNTAX_PYTHON } wp_syntax;

WP_API wp_status wp_rules_new(wp_rules **out, wp_error *error);
WP_API void wp_rules_free(wp_rules *rules);
WP_API wp_status wp_rules_add(wp_rules *rules, const wp_rule *rule, wp_error *error);
WP_API wp_status wp_rules_filter(wp_rules *rules, wp_filter filter, const char *pattern,
                                 wp_error *error);
/* Adds the rules of a rule file. After a failure, those of the earlier lines have been added. */
WP_API wp_status wp_rules_load(wp_rules *rules, const char *path, wp_error *error);
/* The same from memory. `label` stands for the path in messages. */
WP_API wp_status wp_rules_parse(wp_rules *rules, const void *text, size_t size_bytes,
                                const char *label, wp_error *error);
/* The text is the caller's to free(). */
WP_API wp_status wp_rules_format(const wp_rules *rules, wp_syntax syntax, char **out,
                                 wp_error *error);

/* ---- Matching -------------------------------------------------------------------------------- */

/* The plan of a load: what would go where, worked out before any tensor changes. */
typedef struct wp_match wp_match;

/* A node of the target with this tag takes whatever has its name: a value, a tensor or a branch.
 * The caller fills it. The target's other values are ignored. */
#define WP_SLOT_TAG "slot"

typedef enum wp_outcome {
    WP_LOADED,    /* with no source if the target is tied to one that loads */
    WP_SKIPPED,   /* a tensor that the filters took out */
    WP_UNUSED,    /* a tensor with no place in the target */
    WP_MISSING,   /* a name of the target that nothing fills */
    WP_MISMATCHED /* the names meet, but the shapes or dtypes differ */
} wp_outcome;

/* Always handled by pointer, so that it can grow. */
typedef struct wp_pair {
    wp_outcome outcome;
    const char *source_name; /* within the subtree; NULL with no source */
    const char *target_name; /* what the rules made of it; NULL if skipped */
    const wp_node *source;
    const wp_node *target;
    /* A source tensor as the rules leave it; `dtype` is 0 for anything else. */
    wp_dtype dtype;
    int ndim;
    const int64_t *shape;
    const uint8_t *axes; /* NULL if they keep their order */
} wp_pair;

/* The plan borrows the readers and the rules, which may be NULL. Live tensors become a target
 * through wp_reader_wrap; with no target, every name loads. A run's global generators are left out.
 * A rule or filter that matches nothing, or two names for one target, give WP_MISMATCH. */
WP_API wp_status wp_match_new(wp_reader *source, const wp_reader *target, const wp_rules *rules,
                              wp_match **out, wp_error *error);
WP_API void wp_match_free(wp_match *plan);
WP_API size_t wp_match_count(const wp_match *plan);
WP_API const wp_pair *wp_match_pair(const wp_match *plan, size_t index);
/* A summary and a table. The text is the caller's to free(). */
WP_API wp_status wp_match_format(const wp_match *plan, char **out, wp_error *error);

/* WP_MISMATCH if nothing would load or, with `strict`, if anything is unused, missing or
 * mismatched. The message proposes rules in `syntax`. */
WP_API wp_status wp_match_check(const wp_match *plan, bool strict, wp_syntax syntax,
                                wp_error *error);

/* Guesses, from prefixes, likeness and shapes, rules to use in place of the plan's. `out` gets NULL
 * if it finds none that load more. */
WP_API wp_status wp_match_propose(const wp_match *plan, wp_rules **out, wp_error *error);

/* Fills the target's tensors that are WP_LOADED. Tied targets whose sources differ give WP_MISMATCH
 * before anything is written. After other failures, the target is partly overwritten. */
WP_API wp_status wp_match_load(const wp_match *plan, const wp_io *io, wp_error *error);

/* ---- Converting ------------------------------------------------------------------------------ */

typedef struct wp_convert_options {
    size_t struct_size;
    /* "waypost", "safetensors" or "npz". NULL goes by `shard_bytes` and the path's ending. */
    const char *format;
    const wp_rules *rules;
    /* Write a folder of safetensors files of about this size, with an index. */
    uint64_t shard_bytes;
    /* Replace a file, a checkpoint or a folder of nothing but shards. Else these give WP_EXISTS. */
    bool overwrite;
    const wp_io *io; /* for its threads and progress */
    void *context;
    /* Told what was written, and as a warning of whatever the format could not hold. */
    void (*on_message)(void *context, wp_level level, const char *message);
} wp_convert_options;

/* Writes what `source` holds to `path`, atomically and durably, in bounded memory. */
WP_API wp_status wp_convert(wp_reader *source, const char *path, const wp_convert_options *options,
                            wp_error *error);

#ifdef __cplusplus
}
#endif

#endif
