/* Explains why a rule or a filter came to nothing. */
#include "base/error.h"
#include "names/match.h"

#include <stdlib.h>
#include <string.h>

typedef struct explanation {
    wp_match *match;
    const wp_clause *clause;
    wp_buffer text;
    wp_error *error;
} explanation;

static bool matches(explanation *q, const char *name) {
    const char *exact = q->clause->pattern.exact;
    size_t size = exact ? strlen(exact) : 0;
    bool matched = false;
    if (name && exact && strncmp(name, exact, size) == 0 && name[size] == '/') {
        return true;
    }
    /* A match that fails costs only a hint. */
    return name &&
           wp_pattern_match(&q->clause->pattern, &q->match->resolver.matcher, name, strlen(name),
                            &matched, NULL) == WP_OK &&
           matched;
}

static void say(explanation *q, const char *before, const char *name, const char *after) {
    wp_buffer_text(&q->text, before);
    wp_name_write(&q->text, name);
    wp_buffer_text(&q->text, after);
}

/* The rule matches this name, yet did not act on it. */
static wp_status explain_match(explanation *q, const wp_move *move) {
    wp_decision decision;
    const char *name = move->pair.source_name;
    WP_TRY(wp_resolver_decide(&q->match->resolver, name, move->from, true, &decision, q->error));
    if (decision.skipped) {
        say(q, "has no effect: the filters leave out ", name, ".");
        return WP_OK;
    }
    for (wp_effect effect = 0; effect < WP_EFFECTS; effect++) {
        if (decision.by[effect] && wp_clause_affects(q->clause, effect, name, move->from)) {
            say(q, "has no effect: ", name, " is already taken by the rule ");
            wp_rule_write(&q->text, &decision.by[effect]->rule);
            wp_buffer_text(&q->text, ". The first match wins, so put the narrower rule first.");
            return WP_OK;
        }
    }
    char type[256];
    wp_node_format(move->pair.source, type, sizeof type);
    say(q, "has no effect: it does not apply to ", name, ", which is ");
    say(q, "", type, ".");
    return WP_OK;
}

static bool explain_other_names(explanation *q) {
    const wp_match *match = q->match;
    for (size_t i = 0; i < match->count; i++) {
        const wp_move *move = &match->moves[i];
        if (move->from && match->prefix_bytes && matches(q, move->from->name)) {
            say(q, " Rules see names within the subtree, such as ", move->pair.source_name, ".");
            return true;
        }
        if (move->by[WP_RENAME] && matches(q, move->pair.target_name)) {
            say(q, " Rules see the checkpoint's own names, such as ", move->pair.source_name,
                ", and not each other's results.");
            return true;
        }
        if (!move->pair.source && matches(q, move->pair.target_name)) {
            say(q, " ", move->pair.target_name,
                " is a name of the target, but a pattern is for the checkpoint's names.");
            return true;
        }
    }
    return false;
}

static bool explain_partial_match(explanation *q) {
    for (size_t i = 0; i < q->match->count; i++) {
        const char *name = q->match->moves[i].pair.source_name;
        for (const char *at = name; at && (at = strpbrk(at, "./"));) {
            if (matches(q, ++at)) {
                say(q, " A pattern must match a whole name, and it matches only the end of ", name,
                    ".");
                return true;
            }
        }
        const char *exact = q->clause->pattern.exact;
        if (name && exact && strncmp(name, exact, strlen(exact)) == 0) {
            say(q, " A pattern must match a branch or a whole name, such as ", name,
                "; * stands for the rest.");
            return true;
        }
    }
    return false;
}

static wp_status explain_no_match(explanation *q) {
    enum { SHOWN = 3 };
    const wp_match *match = q->match;
    say(q, "matches nothing in ", match->source.label, ".");
    if (explain_other_names(q) || explain_partial_match(q)) {
        return WP_OK;
    }
    const char **names = calloc(match->count + 1, sizeof *names);
    if (!names) {
        return WP_OUT_OF_MEMORY(q->error);
    }
    size_t count = 0;
    for (size_t i = 0; i < match->count; i++) {
        names[count] = match->moves[i].pair.source_name;
        count += names[count] != NULL;
    }
    const char *likely = wp_word_suggest(q->clause->rule.from, names, count);
    if (likely) {
        say(q, " Did you mean ", likely, "?");
    }
    for (size_t i = 0; !likely && i < count && i < SHOWN; i++) {
        say(q, i ? ", " : " Its names include ", names[i],
            i + 1 == count || i + 1 == SHOWN ? "." : "");
    }
    free((void *)names);
    return WP_OK;
}

static wp_status refuse(wp_match *match, const wp_clause *clause, const char *kind,
                        wp_error *error) {
    explanation q = {.match = match, .clause = clause, .error = error};
    wp_buffer_printf(&q.text, "%sThe %s ", clause->origin, kind);
    wp_rule_write(&q.text, &clause->rule);
    wp_buffer_text(&q.text, " ");
    size_t i = 0;
    while (i < match->count && !matches(&q, match->moves[i].pair.source_name)) {
        i++;
    }
    wp_status status =
        i < match->count ? explain_match(&q, &match->moves[i]) : explain_no_match(&q);
    if (status == WP_OK) {
        status = q.text.failed ? WP_OUT_OF_MEMORY(error)
                               : WP_FAIL(error, WP_MISMATCH, "%s", q.text.data);
    }
    wp_buffer_free(&q.text);
    return status;
}

static wp_status check(wp_match *match, const wp_clauses *clauses, const bool *used,
                       const char *kind, wp_error *error) {
    for (size_t i = 0; i < clauses->count; i++) {
        if (!used[i]) {
            return refuse(match, &clauses->items[i], kind, error);
        }
    }
    return WP_OK;
}

wp_status wp_match_check_rules(wp_match *match, wp_error *error) {
    const wp_rules *rules = match->rules;
    WP_TRY(check(match, &rules->only, match->resolver.only_used, "\"only\" pattern", error));
    WP_TRY(check(match, &rules->skip, match->resolver.skip_used, "\"skip\" pattern", error));
    return check(match, &rules->changes, match->resolver.change_used, "rule", error);
}
