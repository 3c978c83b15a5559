#include "names/rules.h"

#include "base/error.h"

#include <stdlib.h>
#include <string.h>

wp_status wp_rules_new(wp_rules **out, wp_error *error) {
    *out = calloc(1, sizeof **out);
    return *out ? WP_OK : WP_OUT_OF_MEMORY(error);
}

static void clauses_free(wp_clauses *clauses) {
    for (size_t i = 0; i < clauses->count; i++) {
        wp_pattern_free(&clauses->items[i].pattern);
    }
    free(clauses->items);
    free(clauses->patterns);
    wp_table_free(&clauses->exact);
}

void wp_rules_free(wp_rules *rules) {
    if (rules) {
        clauses_free(&rules->only);
        clauses_free(&rules->skip);
        clauses_free(&rules->changes);
        wp_arena_free(&rules->arena);
        free(rules);
    }
}

static wp_status clauses_index(wp_clauses *clauses, const char *exact, wp_error *error) {
    if (!exact) {
        WP_TRY(WP_RESERVE(clauses->patterns, clauses->pattern_capacity, clauses->pattern_count + 1,
                          error));
        clauses->patterns[clauses->pattern_count++] = clauses->count;
        return WP_OK;
    }
    size_t last;
    WP_TRY(wp_table_add(&clauses->exact, exact, strlen(exact), clauses->count, &last, error));
    if (last != WP_ABSENT) {
        while (clauses->items[last].next_exact != WP_ABSENT) {
            last = clauses->items[last].next_exact;
        }
        clauses->items[last].next_exact = clauses->count;
    }
    return WP_OK;
}

static const char *rule_problem(const wp_rule *rule) {
    if ((rule->axes || rule->axis_count) && !wp_axes_are_valid(rule->axes, rule->axis_count)) {
        return "must list each axis once, counting from 0, as in 3,2,0,1";
    }
    if (rule->axes && rule->transpose) {
        return "both transposes and permutes; keep one";
    }
    if (rule->dtype >= WP_OPAQUE) {
        return "casts to a dtype that Waypost cannot compute";
    }
    if (!rule->to && !rule->transpose && !rule->axes && !rule->cast) {
        return "does nothing; give it a new name, a transposition or a cast";
    }
    return NULL;
}

static wp_status clauses_add(wp_rules *rules, wp_clauses *clauses, const wp_rule *rule,
                             wp_error *error) {
    wp_arena *arena = &rules->arena;
    wp_clause clause = {.rule = *rule, .next_exact = WP_ABSENT};
    wp_status status;
    WP_CHECK(wp_pattern_compile(&clause.pattern, rule->from, arena, error));
    const char *problem = clauses == &rules->changes ? rule_problem(rule) : NULL;
    if (problem) {
        WP_CHECK(WP_FAIL(error, WP_INVALID, "The rule for %.300s %s.", rule->from, problem));
    }
    clause.rule.from = clause.pattern.text;
    clause.rule.to = rule->to ? wp_arena_text(arena, rule->to) : NULL;
    clause.rule.axes = rule->axes ? wp_arena_copy(arena, rule->axes, rule->axis_count) : NULL;
    clause.origin = rules->origin ? wp_arena_text(arena, rules->origin) : "";
    if (!clause.origin || (rule->to && !clause.rule.to) || (rule->axes && !clause.rule.axes)) {
        WP_CHECK(WP_OUT_OF_MEMORY(error));
    }
    if (rule->to) {
        WP_CHECK(wp_template_compile(&clause.template, rule->to, &clause.pattern, arena, error));
    }
    WP_CHECK(WP_RESERVE(clauses->items, clauses->capacity, clauses->count + 1, error));
    WP_CHECK(clauses_index(clauses, clause.pattern.exact, error));
    clauses->items[clauses->count++] = clause;
    return WP_OK;
done:
    wp_pattern_free(&clause.pattern);
    return status;
}

wp_status wp_rules_add(wp_rules *rules, const wp_rule *given, wp_error *error) {
    wp_rule rule = {0};
    WP_TRY(wp_options_copy(&rule, sizeof rule, given, "wp_rule", error));
    rule.cast = rule.cast || rule.dtype;
    return clauses_add(rules, &rules->changes, &rule, error);
}

wp_status wp_rules_filter(wp_rules *rules, wp_filter filter, const char *pattern, wp_error *error) {
    if (filter != WP_SUBTREE) {
        wp_clauses *clauses = filter == WP_ONLY ? &rules->only : &rules->skip;
        return clauses_add(rules, clauses, &(wp_rule){.from = pattern}, error);
    }
    size_t size = pattern ? strlen(pattern) : 0;
    while (size && pattern[size - 1] == '/') {
        size--;
    }
    if (!size) {
        return WP_FAIL(error, WP_INVALID,
                       "The subtree is empty. Name a branch, such as \"model\".");
    }
    const char *copy = wp_arena_copy(&rules->arena, pattern, size);
    if (!copy) {
        return WP_OUT_OF_MEMORY(error);
    }
    rules->subtree = copy;
    return WP_OK;
}

void wp_rules_match_endings(wp_rules *rules) {
    rules->endings = true;
}

const wp_rule *wp_rules_rule(const wp_rules *rules, size_t index) {
    return index < rules->changes.count ? &rules->changes.items[index].rule : NULL;
}

const char *wp_rules_pattern(const wp_rules *rules, wp_filter filter, size_t index) {
    const wp_clauses *clauses = filter == WP_ONLY ? &rules->only : &rules->skip;
    if (filter == WP_SUBTREE) {
        return index ? NULL : rules->subtree;
    }
    return index < clauses->count ? clauses->items[index].rule.from : NULL;
}

int wp_dtype_family(wp_dtype dtype) {
    if (dtype == WP_BOOL || dtype == WP_OPAQUE) {
        return (int)dtype;
    }
    if (dtype >= WP_COMPLEX32 && dtype <= WP_COMPLEX128) {
        return WP_COMPLEX64;
    }
    return dtype <= WP_INT64 ? WP_INT64 : WP_FLOAT32;
}

bool wp_clause_affects(const wp_clause *clause, wp_effect effect, const char *name,
                       const wp_entry *entry) {
    const wp_rule *rule = &clause->rule;
    if (effect == WP_RENAME) {
        return rule->to != NULL;
    }
    if (!entry || entry->dtype == WP_OPAQUE) {
        return false;
    }
    if (effect == WP_PERMUTE) {
        return rule->transpose ? entry->ndim >= 2 : rule->axes && rule->axis_count == entry->ndim;
    }
    bool named = clause->pattern.exact && strcmp(clause->pattern.exact, name) == 0;
    return rule->cast &&
           (!rule->dtype || named || wp_dtype_family(rule->dtype) == wp_dtype_family(entry->dtype));
}

void wp_rule_axes(const wp_rule *rule, int ndim, uint8_t axes[WP_MAX_DIMS]) {
    for (int i = 0; i < ndim; i++) {
        axes[i] = rule && rule->axes ? rule->axes[i] : (uint8_t)i;
    }
    if (rule && rule->transpose) {
        axes[ndim - 2] = (uint8_t)(ndim - 1);
        axes[ndim - 1] = (uint8_t)(ndim - 2);
    }
}

wp_status wp_resolver_open(wp_resolver *resolver, const wp_rules *rules, wp_error *error) {
    bool *used = calloc(rules->only.count + rules->skip.count + 2 * rules->changes.count + 1, 1);
    *resolver = (wp_resolver){.rules = rules, .only_used = used};
    if (!used) {
        return WP_OUT_OF_MEMORY(error);
    }
    resolver->skip_used = used + rules->only.count;
    resolver->change_used = resolver->skip_used + rules->skip.count;
    resolver->names_tensor = resolver->change_used + rules->changes.count;
    return WP_OK;
}

void wp_resolver_note(wp_resolver *resolver, const char *name) {
    size_t index = wp_table_get(&resolver->rules->changes.exact, name, strlen(name));
    if (index != WP_ABSENT) {
        resolver->names_tensor[index] = true;
    }
}

void wp_resolver_free(wp_resolver *resolver) {
    wp_matcher_free(&resolver->matcher);
    wp_buffer_free(&resolver->name);
    free(resolver->only_used);
    *resolver = (wp_resolver){0};
}

/* Whether the name's first `size` bytes are a branch that holds it, with or without the slash. */
static bool is_branch_of(const char *name, size_t size) {
    return size && name[size] && (name[size] == '/' || name[size - 1] == '/');
}

/* Filters may overlap, so all of them are tried. An expression takes no branch, as one that says
 * what a name must not hold would then take nearly everything. */
static wp_status filter_match(const wp_clauses *clauses, wp_matcher *matcher, const char *name,
                              bool *used, bool *any, wp_error *error) {
    *any = false;
    for (size_t size = 0, whole = strlen(name); clauses->count && size <= whole; size++) {
        if (size < whole && !is_branch_of(name, size)) {
            continue;
        }
        size_t index = wp_table_get(&clauses->exact, name, size);
        *any = *any || index != WP_ABSENT;
        for (; used && index != WP_ABSENT; index = clauses->items[index].next_exact) {
            used[index] = true;
        }
        for (size_t i = 0; i < clauses->pattern_count; i++) {
            const wp_pattern *pattern = &clauses->items[clauses->patterns[i]].pattern;
            bool matched = false;
            if (size == whole || pattern->kinds) {
                WP_TRY(wp_pattern_match(pattern, matcher, name, size, &matched, error));
            }
            *any = *any || matched;
            if (used && matched) {
                used[clauses->patterns[i]] = true;
            }
        }
    }
    return WP_OK;
}

/* The clause is tried on the name's first `size` bytes, and a new name keeps the rest. */
static wp_status consult(wp_resolver *resolver, const wp_clause *clause, const char *name,
                         size_t size, const wp_entry *entry, wp_decision *decision,
                         wp_error *error) {
    bool open[WP_EFFECTS];
    for (wp_effect effect = 0; effect < WP_EFFECTS; effect++) {
        open[effect] = !decision->by[effect] && wp_clause_affects(clause, effect, name, entry);
    }
    bool matched = false;
    if (open[WP_RENAME] || open[WP_PERMUTE] || open[WP_CAST]) {
        WP_TRY(wp_pattern_match(&clause->pattern, &resolver->matcher, name, size, &matched, error));
    }
    for (wp_effect effect = 0; matched && effect < WP_EFFECTS; effect++) {
        if (open[effect]) {
            decision->by[effect] = clause;
        }
    }
    if (matched && open[WP_RENAME]) {
        wp_template_expand(&clause->template, &resolver->matcher, name, &resolver->name);
        wp_buffer_text(&resolver->name, name + size);
        decision->name = wp_buffer_string(&resolver->name);
    }
    return wp_buffer_check(&resolver->name, error);
}

wp_status wp_resolver_filter(wp_resolver *resolver, const char *name, bool trial,
                             wp_filtered *filtered, wp_error *error) {
    const wp_rules *rules = resolver->rules;
    WP_TRY(filter_match(&rules->only, &resolver->matcher, name, trial ? NULL : resolver->only_used,
                        &filtered->wanted, error));
    filtered->wanted = filtered->wanted || !rules->only.count;
    return filter_match(&rules->skip, &resolver->matcher, name, trial ? NULL : resolver->skip_used,
                        &filtered->unwanted, error);
}

wp_status wp_rules_select(const wp_rules *rules, const char *name, bool *selected,
                          wp_error *error) {
    wp_resolver resolver = {.rules = rules};
    wp_filtered filtered = {0};
    wp_status status = wp_resolver_filter(&resolver, name, true, &filtered, error);
    *selected = filtered.wanted && !filtered.unwanted;
    wp_resolver_free(&resolver);
    return status;
}

wp_status wp_resolver_decide(wp_resolver *resolver, const char *name, const wp_entry *entry,
                             bool trial, wp_decision *decision, wp_error *error) {
    wp_filtered filtered;
    WP_TRY(wp_resolver_filter(resolver, name, trial, &filtered, error));
    if (filtered.unwanted || !filtered.wanted) {
        *decision = (wp_decision){.skipped = true, .name = name};
        return WP_OK;
    }
    return wp_resolver_change(resolver, name, entry, trial, decision, error);
}

wp_status wp_resolver_change(wp_resolver *resolver, const char *name, const wp_entry *entry,
                             bool trial, wp_decision *decision, wp_error *error) {
    const wp_clauses *changes = &resolver->rules->changes;
    *decision = (wp_decision){.name = name};
    size_t whole = strlen(name);
    for (size_t size = whole + 1; changes->exact.count && size--;) {
        bool branch = !resolver->rules->endings && is_branch_of(name, size);
        size_t i = branch || size == whole ? wp_table_get(&changes->exact, name, size) : WP_ABSENT;
        for (; i != WP_ABSENT && !(branch && resolver->names_tensor[i]);
             i = changes->items[i].next_exact) {
            WP_TRY(consult(resolver, &changes->items[i], name, size, entry, decision, error));
        }
    }
    for (size_t i = 0; i < changes->pattern_count; i++) {
        const wp_clause *clause = &changes->items[changes->patterns[i]];
        WP_TRY(consult(resolver, clause, name, whole, entry, decision, error));
    }
    for (wp_effect effect = 0; !trial && effect < WP_EFFECTS; effect++) {
        if (decision->by[effect]) {
            resolver->change_used[decision->by[effect] - changes->items] = true;
        }
    }
    return WP_OK;
}

wp_status wp_pattern_takes(const char *pattern, const char *name, bool *takes, wp_error *error) {
    wp_rules *rules = NULL;
    WP_TRY(wp_rules_new(&rules, error));
    wp_status status = wp_rules_filter(rules, WP_ONLY, pattern, error);
    status = status == WP_OK ? wp_rules_select(rules, name, takes, error) : status;
    wp_rules_free(rules);
    return status;
}
