/* Proposes rules: pairs the leftover names, sums the pairs up as rules, and then matches again, so
 * that only rules that are known to load more are ever shown. */
#include "base/error.h"
#include "names/pairing.h"

#include <string.h>

/* Stands for a slot, whose shape is unknown: only its name can pair it. */
static const wp_entry SHAPELESS = {.dtype = WP_OPAQUE};

typedef struct proposal {
    const wp_match *match;
    wp_loose_list sources;
    wp_loose_list targets;
    wp_wish *wishes; /* those of the loose sources first, in their order */
    size_t wish_count;
    wp_table
        places; /* each name of the target, with its index among the loose ones or their count */
    wp_arena arena;
    wp_error *error;
} proposal;

static void add_loose(wp_loose_list *list, const char *name, const wp_entry *entry) {
    wp_loose *loose = &list->items[list->count++];
    *loose = (wp_loose){.name = name, .entry = entry ? entry : &SHAPELESS};
    wp_features_of(name, &loose->features);
}

static wp_wish as_it_is(const wp_move *move, const char *name) {
    wp_wish wish = {.move = move, .name = name, .dtype = move->pair.dtype};
    wp_rule_axes(&(wp_rule){.axes = move->pair.axes}, move->pair.ndim, wish.axes);
    return wish;
}

static wp_status sort_moves(proposal *p) {
    const wp_match *match = p->match;
    WP_TRY(WP_ALLOCATE(&p->arena, p->sources.items, match->count, p->error));
    WP_TRY(WP_ALLOCATE(&p->arena, p->targets.items, match->count, p->error));
    WP_TRY(WP_ALLOCATE(&p->arena, p->wishes, match->count, p->error));
    for (size_t i = 0; i < match->count; i++) {
        const wp_move *move = &match->moves[i];
        wp_outcome outcome = move->pair.outcome;
        const char *name = move->pair.target_name;
        if (move->from && (outcome == WP_UNUSED || outcome == WP_MISMATCHED)) {
            add_loose(&p->sources, name, move->from);
            p->wishes[p->wish_count++] = as_it_is(move, NULL);
        }
        if (move->pair.target) {
            bool loose = outcome != WP_LOADED || !move->pair.source;
            size_t index = loose ? p->targets.count : match->count;
            WP_TRY(wp_table_add(&p->places, name, strlen(name), index, NULL, p->error));
            if (loose) {
                add_loose(&p->targets, name, move->to);
            }
        }
    }
    for (size_t i = 0; i < match->count; i++) {
        const wp_move *move = &match->moves[i];
        if (move->pair.source && move->pair.outcome == WP_LOADED) {
            p->wishes[p->wish_count++] = as_it_is(move, move->pair.target_name);
        }
    }
    return WP_OK;
}

/* A tied target needs no guess once one of its names has a source, and one guess is enough.
 * The others become their own partners, which keeps them out of the pairing. */
static wp_status retire_tied(proposal *p) {
    const wp_match *match = p->match;
    bool *filled;
    WP_TRY(WP_ALLOCATE(&p->arena, filled, match->target.count, p->error));
    for (size_t i = 0; i < match->count; i++) {
        if (match->moves[i].to && match->moves[i].pair.outcome == WP_LOADED) {
            filled[match->moves[i].to->stored_as] = true;
        }
    }
    for (int pass = 0; pass < 2; pass++) {
        for (wp_loose *target = p->targets.items; target < p->targets.items + p->targets.count;
             target++) {
            if (target->entry != &SHAPELESS && (target->partner != NULL) == (pass == 0)) {
                bool *group = &filled[target->entry->stored_as];
                target->partner = pass && *group ? target : target->partner;
                *group = true;
            }
        }
    }
    return WP_OK;
}

static bool any_paired(const proposal *p) {
    for (size_t i = 0; i < p->sources.count; i++) {
        if (p->sources.items[i].partner) {
            return true;
        }
    }
    return false;
}

/* The branch that holds all the paired sources and is no part of the targets' names, or nothing. */
static void find_subtree(const proposal *p, wp_buffer *subtree) {
    const wp_rules *rules = p->match->rules;
    if (rules->subtree || rules->only.count || rules->skip.count || rules->changes.count ||
        p->match->tally[WP_LOADED]) {
        return;
    }
    const char *first = NULL;
    size_t size = 0;
    for (const wp_loose *source = p->sources.items; source < p->sources.items + p->sources.count;
         source++) {
        if (!source->partner) {
            continue;
        }
        first = first ? first : source->name;
        size_t own = strlen(source->name);
        for (size_t other = strlen(source->partner->name);
             own && other && source->name[own - 1] == source->partner->name[other - 1]; other--) {
            own--;
        }
        size_t same = 0;
        while (same < own && (first == source->name || same < size) &&
               first[same] == source->name[same]) {
            same++;
        }
        size = same;
    }
    const char *slash = first ? memrchr(first, '/', size) : NULL;
    if (slash && slash != first) {
        wp_buffer_add(subtree, first, (size_t)(slash - first));
        if (!wp_node_find(p->match->source.tree, wp_buffer_string(subtree))) {
            wp_buffer_truncate(subtree, 0);
        }
    }
}

static wp_status copy_filters(const wp_rules *from, wp_rules *to, wp_error *error) {
    if (from->subtree) {
        WP_TRY(wp_rules_filter(to, WP_SUBTREE, from->subtree, error));
    }
    for (size_t i = 0; i < from->only.count; i++) {
        WP_TRY(wp_rules_filter(to, WP_ONLY, from->only.items[i].rule.from, error));
    }
    for (size_t i = 0; i < from->skip.count; i++) {
        WP_TRY(wp_rules_filter(to, WP_SKIP, from->skip.items[i].rule.from, error));
    }
    return WP_OK;
}

/* Copies all changes if `used` is NULL. */
static wp_status copy_changes(const wp_rules *from, const bool *used, wp_rules *to,
                              wp_error *error) {
    for (size_t i = 0; i < from->changes.count; i++) {
        if (!used || used[i]) {
            WP_TRY(wp_rules_add(to, &from->changes.items[i].rule, error));
        }
    }
    return WP_OK;
}

/* A source that has no partner, but whose name another is to get, has to make way. */
static wp_status make_way(const proposal *p, const wp_wish *wish, wp_rules *rules) {
    const wp_pair *pair = &wish->move->pair;
    size_t place = wp_table_get(&p->places, pair->target_name, strlen(pair->target_name));
    if (place >= p->targets.count || !p->targets.items[place].partner) {
        return WP_OK;
    }
    wp_buffer pattern = {0};
    wp_pattern_escape(&pattern, pair->source_name, strlen(pair->source_name));
    wp_status status = pattern.failed
                           ? WP_OUT_OF_MEMORY(p->error)
                           : wp_rules_filter(rules, WP_SKIP, wp_buffer_string(&pattern), p->error);
    wp_buffer_free(&pattern);
    return status;
}

static wp_status draft_rules(proposal *p, wp_rules *rules) {
    WP_TRY(copy_filters(p->match->rules, rules, p->error));
    for (size_t i = 0; i < p->sources.count; i++) {
        const wp_loose *source = &p->sources.items[i];
        const wp_loose *target = source->partner;
        wp_wish *wish = &p->wishes[i];
        uint8_t axes[WP_MAX_DIMS];
        if (!target) {
            WP_TRY(make_way(p, wish, rules));
            continue;
        }
        wish->name = target->name;
        bool permuted =
            wish->move->pair.axes && wp_entry_fits(source->entry, wish->axes, target->entry);
        if (target->entry->dtype != WP_OPAQUE && source->entry->dtype != WP_OPAQUE &&
            wp_loose_axes(source, target, axes)) {
            if (!permuted) {
                memcpy(wish->axes, axes, (size_t)source->entry->ndim);
            }
            if (wp_dtype_convert(source->entry->dtype, NULL, target->entry->dtype, NULL, 0, NULL) ==
                WP_OK) {
                wish->dtype = target->entry->dtype;
            }
        }
    }
    WP_TRY(wp_wishes_grant(p->wishes, p->wish_count, &p->places, rules, p->error));
    return copy_changes(p->match->rules, NULL, rules, p->error);
}

/* Keeps the draft, less the rules that no longer act, if it loads more or at least finds more. */
static wp_status confirm(const wp_match *match, const wp_rules *draft, wp_rules **out,
                         wp_error *error) {
    wp_match mended = {0};
    wp_status status;
    WP_CHECK(wp_match_build(&mended, &match->source, &match->target, draft, error));
    const size_t *before = match->tally;
    const size_t *after = mended.tally;
    if (after[WP_LOADED] > before[WP_LOADED] ||
        (after[WP_LOADED] == before[WP_LOADED] && after[WP_MISSING] < before[WP_MISSING])) {
        WP_CHECK(wp_rules_new(out, error));
        WP_CHECK(copy_filters(draft, *out, error));
        WP_CHECK(copy_changes(draft, mended.resolver.change_used, *out, error));
    }
done:
    wp_match_clear(&mended);
    return status;
}

static wp_status propose_within(const wp_match *match, wp_rules *draft, const char *subtree,
                                wp_rules **out, wp_error *error) {
    wp_match inner = {0};
    wp_status status;
    WP_CHECK(wp_rules_filter(draft, WP_SUBTREE, subtree, error));
    WP_CHECK(wp_match_build(&inner, &match->source, &match->target, draft, error));
    WP_CHECK(wp_match_propose(&inner, out, error));
    if (!*out) {
        status = confirm(match, draft, out, error);
    }
done:
    wp_match_clear(&inner);
    return status;
}

wp_status wp_match_propose(const wp_match *match, wp_rules **out, wp_error *error) {
    proposal p = {.match = match, .error = error};
    wp_rules *draft = NULL;
    wp_buffer subtree = {0};
    wp_status status;
    *out = NULL;
    WP_CHECK(wp_rules_new(&draft, error));
    WP_CHECK(sort_moves(&p));
    WP_CHECK(wp_pair_by_prefix(p.sources, p.targets, error));
    find_subtree(&p, &subtree);
    if (!subtree.size) {
        bool by_prefix = any_paired(&p);
        WP_CHECK(retire_tied(&p));
        WP_CHECK(wp_pair_by_likeness(p.sources, p.targets, error));
        if (!by_prefix) {
            find_subtree(&p, &subtree);
        }
    }
    WP_CHECK(wp_buffer_check(&subtree, error));
    if (subtree.size) {
        WP_CHECK(propose_within(match, draft, subtree.data, out, error));
    } else if (any_paired(&p)) {
        WP_CHECK(draft_rules(&p, draft));
        WP_CHECK(confirm(match, draft, out, error));
    }
done:
    if (status != WP_OK) {
        wp_rules_free(*out);
        *out = NULL;
    }
    wp_buffer_free(&subtree);
    wp_rules_free(draft);
    wp_arena_free(&p.arena);
    wp_table_free(&p.places);
    /* A guess that does not hold up is no proposal, and no failure either. */
    return status == WP_NO_MEMORY ? status : WP_OK;
}
