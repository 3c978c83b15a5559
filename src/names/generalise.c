/* Every tensor that is not as wished nominates patterns that would mend it. The most popular are
 * tried against all names, and kept if they save exact rules. Exact rules mend the rest. */
#include "names/pairing.h"

#include "base/checked.h"
#include "base/error.h"

#include <stdlib.h>
#include <string.h>

/* Trying a pattern visits every name, so a large model gets fewer tries. */
enum { MOST_VISITS = 10000000, LEAST_TRIES = 32 };

static const char DIGITS[] = "0123456789";

typedef struct nominee {
    wp_rule rule;
    size_t votes;
    size_t example; /* the wish that nominated it first */
    size_t order;
    bool plain; /* adds or drops a prefix, which is worth saying even for one tensor */
} nominee;

typedef struct wish_state {
    bool unmet;
    bool touched; /* by a new rule */
    bool hit;     /* by the nominee on trial */
    bool pleased; /* by the nominee on trial */
} wish_state;

typedef struct grant {
    const wp_wish *wishes;
    size_t count;
    const wp_table *places;
    wp_effect effect;
    wish_state *wish_states;
    wp_table nominee_by_text;
    nominee *nominees;
    size_t nominee_count;
    size_t nominee_capacity;
    wp_table chosen_by_pattern;
    wp_rule *chosen;
    size_t chosen_count;
    size_t chosen_capacity;
    wp_buffer from;
    wp_buffer to;
    wp_matcher matcher;
    wp_arena arena;
    wp_error *error;
} grant;

/* Whether a rule, or the lack of one, does as wished. For a rename, `name` is its result. */
static bool pleases(const grant *g, const wp_wish *wish, const wp_rule *rule, const char *name) {
    const wp_entry *from = wish->move->from;
    if (g->effect == WP_RENAME) {
        return wish->name ? strcmp(name, wish->name) == 0
                          : wp_table_get(g->places, name, strlen(name)) == WP_ABSENT;
    }
    if (!wish->name || !from) {
        return true;
    }
    if (g->effect == WP_CAST) {
        return rule ? !rule->dtype || rule->dtype == wish->dtype : from->dtype == wish->dtype;
    }
    uint8_t axes[WP_MAX_DIMS];
    wp_rule_axes(rule, from->ndim, axes);
    return memcmp(axes, wish->axes, (size_t)from->ndim) == 0;
}

/* Makes a rule of the two buffers, and empties them. */
static wp_status draft(grant *g, const wp_wish *wish, wp_rule *rule) {
    *rule = (wp_rule){.struct_size = sizeof *rule,
                      .from = wp_arena_text(&g->arena, wp_buffer_string(&g->from))};
    if (g->effect == WP_RENAME) {
        rule->to = wp_arena_text(&g->arena, wp_buffer_string(&g->to));
    } else if (g->effect == WP_CAST) {
        rule->cast = true;
        rule->dtype = wish->dtype;
    } else if (wish->move->from->ndim == 2 && wish->axes[0] == 1) {
        rule->transpose = true;
    } else {
        rule->axes = wish->axes;
        rule->axis_count = wish->move->from->ndim;
    }
    wp_buffer_truncate(&g->from, 0);
    wp_buffer_truncate(&g->to, 0);
    bool failed =
        g->from.failed || g->to.failed || !rule->from || (g->effect == WP_RENAME && !rule->to);
    return failed ? WP_OUT_OF_MEMORY(g->error) : WP_OK;
}

static wp_status nominate(grant *g, size_t wish, bool plain) {
    nominee next = {.votes = 1, .example = wish, .order = g->nominee_count, .plain = plain};
    WP_TRY(draft(g, &g->wishes[wish], &next.rule));
    wp_rule_write(&g->from, &next.rule);
    size_t known;
    WP_TRY(WP_RESERVE(g->nominees, g->nominee_capacity, g->nominee_count + 1, g->error));
    WP_TRY(wp_table_add_copy(&g->nominee_by_text, g->from.data, g->from.size, g->nominee_count,
                             &known, g->error));
    wp_buffer_truncate(&g->from, 0);
    if (known == WP_ABSENT) {
        g->nominees[g->nominee_count++] = next;
    } else {
        g->nominees[known].votes++;
    }
    return WP_OK;
}

static bool starts_part(const char *name, size_t at) {
    return at == 0 || name[at - 1] == '.' || name[at - 1] == '/';
}

/* The length of the whole parts with which both names end. */
static size_t shared_end(const char *a, size_t a_size, const char *b, size_t b_size) {
    size_t shared = 0;
    for (size_t n = 1; n <= a_size && n <= b_size && a[a_size - n] == b[b_size - n]; n++) {
        if (starts_part(a, a_size - n) && starts_part(b, b_size - n)) {
            shared = n;
        }
    }
    return shared;
}

static void write_around(wp_buffer *out, const char *name, size_t star, size_t star_end) {
    wp_pattern_escape(out, name, star);
    wp_buffer_text(out, "*");
    wp_pattern_escape(out, name + star_end, strlen(name + star_end));
}

/* Puts a star for each of the first `most` numbers, and returns how many there were. */
static size_t write_numbers_as_stars(wp_buffer *out, const char *name, size_t size, size_t most) {
    size_t count = 0;
    for (size_t at = 0; at < size;) {
        size_t digits = count < most ? strspn(name + at, DIGITS) : 0;
        if (digits) {
            wp_buffer_text(out, "*");
            count++;
        } else {
            wp_pattern_escape(out, name + at, 1);
        }
        at += digits ? digits : 1;
    }
    return count;
}

static size_t equal_numbers(const char *a, const char *b) {
    for (size_t count = 0;; count++) {
        a += strcspn(a, DIGITS);
        b += strcspn(b, DIGITS);
        size_t size = strspn(a, DIGITS);
        if (!size || size != strspn(b, DIGITS) || memcmp(a, b, size) != 0) {
            return count;
        }
        a += size;
        b += size;
    }
}

/* "h.*.mlp.*" with `kept` bytes of a shared ending, or "h.*.mlp.kernel" with none. */
static wp_status nominate_numbers(grant *g, size_t wish, const char *a, const char *b,
                                  size_t kept) {
    size_t most = equal_numbers(a, b);
    size_t stars = write_numbers_as_stars(&g->from, a, strlen(a) - kept, most);
    if (stars != write_numbers_as_stars(&g->to, b, strlen(b) - kept, most) || !stars) {
        wp_buffer_truncate(&g->from, 0);
        wp_buffer_truncate(&g->to, 0);
        return WP_OK;
    }
    wp_buffer_text(&g->from, kept ? "*" : "");
    wp_buffer_text(&g->to, kept ? "*" : "");
    return nominate(g, wish, false);
}

/* Where the separator before the last part within `size` bytes is, or 0. */
static size_t last_separator(const char *name, size_t size) {
    while (size && !starts_part(name, size)) {
        size--;
    }
    return size ? size - 1 : 0;
}

/* One star, for the parts that agree once the last few parts of each name are set aside. */
static wp_status nominate_middle(grant *g, size_t wish, const char *a, const char *b) {
    enum { MOST_PARTS = 3 };
    size_t a_end = strlen(a);
    for (int i = 0; a_end && i <= MOST_PARTS; i++, a_end = last_separator(a, a_end)) {
        size_t b_end = strlen(b);
        for (int j = 0; b_end && j <= MOST_PARTS; j++, b_end = last_separator(b, b_end)) {
            size_t shared = i || j ? shared_end(a, a_end, b, b_end) : 0;
            if (shared) {
                write_around(&g->from, a, a_end - shared, a_end);
                write_around(&g->to, b, b_end - shared, b_end);
                return nominate(g, wish, false);
            }
        }
    }
    return WP_OK;
}

static wp_status nominate_renames(grant *g, size_t wish) {
    const char *a = g->wishes[wish].move->pair.source_name;
    const char *b = g->wishes[wish].name;
    size_t a_size = strlen(a);
    size_t b_size = strlen(b);
    size_t ending = shared_end(a, a_size, b, b_size);
    if (ending) {
        write_around(&g->from, a, a_size - ending, a_size);
        write_around(&g->to, b, b_size - ending, b_size);
        WP_TRY(nominate(g, wish, ending == wp_min(a_size, b_size)));
        WP_TRY(nominate_numbers(g, wish, a, b, ending));
    }
    WP_TRY(nominate_middle(g, wish, a, b));
    return nominate_numbers(g, wish, a, b, 0);
}

static wp_status nominate_changes(grant *g, size_t wish) {
    const char *name = g->wishes[wish].move->pair.source_name;
    size_t end = strlen(name);
    for (int parts = 0; parts < 4 && end; parts++, end = last_separator(name, end - 1)) {
        write_around(&g->from, name, 0, end);
        WP_TRY(nominate(g, wish, false));
    }
    write_numbers_as_stars(&g->from, name, strlen(name), SIZE_MAX);
    return nominate(g, wish, false);
}

/* A transposition or cast joins the rule that has its pattern, as their order never matters. */
static wp_status choose(grant *g, const wp_rule *rule, bool first) {
    size_t known = wp_table_get(&g->chosen_by_pattern, rule->from, strlen(rule->from));
    wp_rule *host = known == WP_ABSENT ? NULL : &g->chosen[known];
    if (host && rule->cast && !host->cast) {
        host->cast = true;
        host->dtype = rule->dtype;
    } else if (host && g->effect == WP_PERMUTE && !host->transpose && !host->axes) {
        host->transpose = rule->transpose;
        host->axes = rule->axes;
        host->axis_count = rule->axis_count;
    } else {
        WP_TRY(WP_RESERVE(g->chosen, g->chosen_capacity, g->chosen_count + 1, g->error));
        if (first) {
            memmove(g->chosen + 1, g->chosen, g->chosen_count * sizeof *g->chosen);
        }
        g->chosen[first ? 0 : g->chosen_count] = *rule;
        g->chosen_count++;
    }
    return WP_OK;
}

typedef struct verdict {
    size_t gains;
    size_t harms;
    size_t misses; /* tensors that it matches and does not please */
    bool overlaps; /* an earlier new rule, ahead of which it must go */
    bool vetoed;   /* it moves a tensor that has no place onto a name of the target */
} verdict;

static wp_status weigh(grant *g, const wp_clause *clause, verdict *out) {
    for (size_t i = 0; i < g->count; i++) {
        const wp_wish *wish = &g->wishes[i];
        const char *name = wish->move->pair.source_name;
        const wp_clause *old = wish->move->by[g->effect];
        wish_state *s = &g->wish_states[i];
        s->hit = false;
        if (!(old && old->pattern.exact) &&
            wp_clause_affects(clause, g->effect, name, wish->move->from)) {
            WP_TRY(wp_pattern_match(&clause->pattern, &g->matcher, name, strlen(name), &s->hit,
                                    g->error));
        }
        if (s->hit) {
            wp_template_expand(&clause->template, &g->matcher, name, &g->to);
            s->pleased = pleases(g, wish, &clause->rule, wp_buffer_string(&g->to));
            out->gains += s->pleased && s->unmet;
            out->harms += !s->pleased && !s->unmet;
            out->misses += !s->pleased;
            out->overlaps = out->overlaps || s->touched;
            out->vetoed = out->vetoed || (!s->pleased && !wish->name);
        }
    }
    wp_buffer_truncate(&g->to, 0);
    return wp_buffer_check(&g->to, g->error);
}

static wp_status try_nominee(grant *g, const nominee *candidate) {
    wp_rules *trial = NULL;
    verdict found = {0};
    wp_status status;
    WP_CHECK(wp_rules_new(&trial, g->error));
    WP_CHECK(wp_rules_add(trial, &candidate->rule, g->error));
    WP_CHECK(weigh(g, &trial->changes.items[0], &found));
    if (!found.vetoed &&
        found.gains >= 2 * found.harms + (candidate->plain && !found.misses ? 1 : 2) &&
        (g->effect == WP_RENAME || !found.misses)) {
        for (wish_state *s = g->wish_states; s < g->wish_states + g->count; s++) {
            s->unmet = s->hit ? !s->pleased : s->unmet;
            s->touched = s->touched || s->hit;
        }
        status = choose(g, &candidate->rule, g->effect == WP_RENAME && found.overlaps);
    }
done:
    wp_rules_free(trial);
    /* A pattern past the matcher's limits is merely no candidate. */
    return status == WP_INVALID ? WP_OK : status;
}

static int compare_nominees(const void *left, const void *right) {
    const nominee *a = left;
    const nominee *b = right;
    return a->votes != b->votes ? WP_ORDER(b->votes, a->votes) : WP_ORDER(a->order, b->order);
}

static wp_status grant_effect(grant *g) {
    for (size_t i = 0; i < g->count; i++) {
        const wp_wish *wish = &g->wishes[i];
        const wp_clause *old = wish->move->by[g->effect];
        bool met =
            !wish->name || pleases(g, wish, old ? &old->rule : NULL, wish->move->pair.target_name);
        g->wish_states[i] = (wish_state){.unmet = !met};
        if (!met) {
            WP_TRY(g->effect == WP_RENAME ? nominate_renames(g, i) : nominate_changes(g, i));
        }
    }
    if (g->nominee_count) {
        qsort(g->nominees, g->nominee_count, sizeof *g->nominees, compare_nominees);
    }
    size_t tries = LEAST_TRIES + MOST_VISITS / (g->count + 1);
    for (size_t i = 0; tries && i < g->nominee_count; i++) {
        const nominee *candidate = &g->nominees[i];
        if (g->wish_states[candidate->example].unmet &&
            (candidate->votes > 1 || candidate->plain)) {
            WP_TRY(try_nominee(g, candidate));
            tries--;
        }
    }
    for (size_t i = 0; i < g->count; i++) {
        const wp_wish *wish = &g->wishes[i];
        if (wish->name && g->wish_states[i].unmet) {
            wp_rule exact;
            const char *name = wish->move->pair.source_name;
            wp_pattern_escape(&g->from, name, strlen(name));
            wp_pattern_escape(&g->to, wish->name, strlen(wish->name));
            WP_TRY(draft(g, wish, &exact));
            WP_TRY(choose(g, &exact, false));
        }
    }
    return WP_OK;
}

wp_status wp_wishes_grant(const wp_wish *wishes, size_t count, const wp_table *places,
                          wp_rules *rules, wp_error *error) {
    grant g = {.wishes = wishes, .count = count, .places = places, .error = error};
    g.wish_states = calloc(count + 1, sizeof *g.wish_states);
    wp_status status = g.wish_states ? WP_OK : WP_OUT_OF_MEMORY(error);
    for (; status == WP_OK && g.effect < WP_EFFECTS; g.effect++) {
        WP_CHECK(grant_effect(&g));
        wp_table_free(&g.nominee_by_text);
        g.nominee_count = 0;
        for (size_t i = 0; i < g.chosen_count; i++) {
            const char *from = g.chosen[i].from;
            WP_CHECK(wp_table_add(&g.chosen_by_pattern, from, strlen(from), i, NULL, error));
        }
    }
    for (size_t i = 0; status == WP_OK && i < g.chosen_count; i++) {
        status = wp_rules_add(rules, &g.chosen[i], error);
    }
done:
    free(g.wish_states);
    free(g.nominees);
    free(g.chosen);
    wp_table_free(&g.nominee_by_text);
    wp_table_free(&g.chosen_by_pattern);
    wp_buffer_free(&g.from);
    wp_buffer_free(&g.to);
    wp_matcher_free(&g.matcher);
    wp_arena_free(&g.arena);
    return status;
}
