#include "names/match.h"

#include "base/error.h"
#include "format/tree.h"

#include <stdlib.h>
#include <string.h>

static const wp_rules NO_RULES = {0};

/* A tensor or a slot of the target. */
typedef struct place {
    const char *name;
    const wp_node *node;
    const wp_entry *entry;
    bool taken;
} place;

typedef struct builder {
    wp_match *match;
    place *places;
    size_t place_count;
    size_t place_capacity;
    wp_table place_by_name;
    bool has_slots;
    wp_table move_by_name;
    wp_buffer prefix; /* the subtree and its separator */
    wp_buffer path;
    wp_error *error;
} builder;

static const wp_entry *entry_of(const wp_side *side, const wp_node *node) {
    return node->kind == WP_TENSOR ? side->entries[node->entry] : NULL;
}

/* A value's name lasts until the next call. */
static const char *name_of(builder *b, const wp_entry *entry, const wp_node *node) {
    if (entry) {
        return entry->name;
    }
    wp_buffer_truncate(&b->path, 0);
    wp_node_write_path(node, &b->path);
    return wp_buffer_string(&b->path);
}

static bool is_branch(const wp_node *node) {
    return wp_node_is_container(node) && node->count &&
           (node->kind != WP_SET || node->holds_tensor);
}

static bool is_omitted(const wp_side *side, const wp_node *node) {
    return node == side->generators || node == side->attributes;
}

static wp_status collect_places(builder *b, const wp_node *node) {
    const wp_entry *entry = entry_of(&b->match->target, node);
    if (is_omitted(&b->match->target, node)) {
        return WP_OK;
    }
    if (!entry && !(node->tag && strcmp(node->tag, WP_SLOT_TAG) == 0)) {
        for (size_t i = 0; i < wp_node_count(node); i++) {
            WP_TRY(collect_places(b, node->items[i].value));
        }
        return WP_OK;
    }
    const char *name = name_of(b, entry, node);
    WP_TRY(entry ? WP_OK : wp_arena_keep(&b->match->arena, name, &name, b->error));
    b->has_slots = b->has_slots || !entry;
    WP_TRY(WP_RESERVE(b->places, b->place_capacity, b->place_count + 1, b->error));
    b->places[b->place_count] = (place){name, node, entry, false};
    return wp_table_add(&b->place_by_name, name, strlen(name), b->place_count++, NULL, b->error);
}

static place *find_place(const builder *b, const char *name) {
    size_t index = wp_table_get(&b->place_by_name, name, strlen(name));
    return index == WP_ABSENT ? NULL : &b->places[index];
}

bool wp_entry_fits(const wp_entry *from, const uint8_t *axes, const wp_entry *to) {
    bool fits = from->ndim == to->ndim;
    for (int d = 0; fits && d < to->ndim; d++) {
        fits = from->shape[axes ? axes[d] : d] == to->shape[d];
    }
    return fits;
}

static wp_status permute(wp_match *match, wp_move *move, const wp_rule *rule, wp_error *error) {
    int ndim = move->from->ndim;
    uint8_t *axes;
    int64_t *shape;
    WP_TRY(WP_ALLOCATE(&match->arena, axes, WP_MAX_DIMS, error));
    WP_TRY(WP_ALLOCATE(&match->arena, shape, (size_t)ndim, error));
    wp_rule_axes(rule, ndim, axes);
    for (int d = 0; d < ndim; d++) {
        shape[d] = move->from->shape[axes[d]];
        move->pair.axes = axes[d] == d ? move->pair.axes : axes;
    }
    move->pair.shape = shape;
    return WP_OK;
}

static wp_status transform(wp_match *match, wp_move *move, wp_error *error) {
    const wp_entry *from = move->from;
    move->pair.dtype = from->dtype;
    move->pair.ndim = from->ndim;
    move->pair.shape = from->shape;
    if (move->by[WP_PERMUTE]) {
        WP_TRY(permute(match, move, &move->by[WP_PERMUTE]->rule, error));
    }
    const wp_clause *cast = move->by[WP_CAST];
    if (!cast) {
        return WP_OK;
    }
    move->pair.cast = true;
    if (cast->rule.dtype) {
        move->pair.dtype = cast->rule.dtype;
    } else if (match->for_writing) {
        return WP_FAIL(error, WP_INVALID,
                       "%sThe cast of %s needs a dtype, as there is no target to take one from.",
                       cast->origin, cast->rule.from);
    } else if (move->to && move->to->dtype != WP_OPAQUE) {
        move->pair.dtype = move->to->dtype;
    }
    wp_status status = from->dtype == move->pair.dtype
                           ? WP_OK
                           : wp_dtype_convert(from->dtype, NULL, move->pair.dtype, NULL, 0, error);
    if (status != WP_OK) {
        wp_error_prepend(error, "%s%s: ", cast->origin, move->pair.source_name);
    }
    return status;
}

static wp_outcome judge(const wp_match *match, const wp_move *move) {
    const wp_entry *from = move->from;
    const wp_entry *to = move->to;
    if (!to) {
        return move->pair.target || !match->target.tree ? WP_LOADED : WP_UNUSED;
    }
    bool fits = from && move->pair.dtype == to->dtype && wp_entry_fits(from, move->pair.axes, to);
    if (fits && to->dtype == WP_OPAQUE) {
        fits = strcmp(from->dtype_name, to->dtype_name) == 0 && from->size_bytes == to->size_bytes;
    }
    return fits ? WP_LOADED : WP_MISMATCHED;
}

static void write_claim(wp_buffer *out, const wp_move *move) {
    wp_name_write(out, move->pair.source_name);
    if (move->by[WP_RENAME]) {
        wp_buffer_printf(out, " (%s", move->by[WP_RENAME]->origin);
        wp_rule_write(out, &move->by[WP_RENAME]->rule);
        wp_buffer_text(out, ")");
    } else {
        wp_buffer_text(out, " (its own name)");
    }
}

static wp_status refuse_collision(const builder *b, const wp_move *first, const wp_move *second) {
    wp_buffer text = {0};
    write_claim(&text, first);
    wp_buffer_text(&text, " and ");
    write_claim(&text, second);
    wp_buffer_text(&text, " would both become ");
    wp_name_write(&text, second->pair.target_name);
    wp_error_set(b->error, WP_MISMATCH, "%s: %s. Skip one of them, or change a rule.",
                 b->match->source.label, wp_buffer_string(&text));
    wp_buffer_free(&text);
    return WP_MISMATCH;
}

/* Values whose paths merely read alike, as those of the keys 0 and "0" do, are no collision. */
static wp_status claim(builder *b, const wp_move *move) {
    const char *name = move->pair.target_name;
    size_t earlier;
    WP_TRY(wp_table_add(&b->move_by_name, name, strlen(name), b->match->count, &earlier, b->error));
    const wp_move *rival = earlier == WP_ABSENT ? NULL : &b->match->moves[earlier];
    bool renamed = rival && (move->by[WP_RENAME] || rival->by[WP_RENAME]);
    if (rival && (move->pair.target || (renamed && b->match->for_writing))) {
        return refuse_collision(b, rival, move);
    }
    return WP_OK;
}

static wp_status append(wp_match *match, const wp_move *move, wp_error *error) {
    WP_TRY(WP_RESERVE(match->moves, match->capacity, match->count + 1, error));
    match->moves[match->count++] = *move;
    return WP_OK;
}

static wp_status add_move(builder *b, const wp_node *node, const wp_entry *entry,
                          const char *name) {
    wp_match *match = b->match;
    wp_decision decision;
    WP_TRY(wp_resolver_decide(&match->resolver, name, entry, false, &decision, b->error));
    /* A branch comes here only to fill a slot, and may have passed the filters by its leaves. */
    if (decision.skipped && is_branch(node)) {
        WP_TRY(wp_resolver_change(&match->resolver, name, NULL, false, &decision, b->error));
    }
    place *found = decision.skipped ? NULL : find_place(b, decision.name);
    if (!entry && (decision.skipped || (match->target.tree && !found))) {
        return WP_OK;
    }
    wp_move move = {.from = entry};
    memcpy((void *)move.by, (const void *)decision.by, sizeof move.by);
    wp_pair *pair = &move.pair;
    pair->outcome = WP_SKIPPED;
    pair->source = node;
    pair->source_name = entry ? name : wp_arena_text(&match->arena, name);
    if (!decision.skipped) {
        pair->target_name =
            move.by[WP_RENAME] ? wp_arena_text(&match->arena, decision.name) : pair->source_name;
    }
    if (!pair->source_name || (!decision.skipped && !pair->target_name)) {
        return WP_OUT_OF_MEMORY(b->error);
    }
    if (found) {
        found->taken = true;
        pair->target = found->node;
        move.to = found->entry;
    }
    if (entry) {
        WP_TRY(transform(match, &move, b->error));
    }
    if (!decision.skipped) {
        pair->outcome = judge(match, &move);
        WP_TRY(claim(b, &move));
    }
    return append(match, &move, b->error);
}

/* Leaves `all` wanted only if every leaf is, and makes it unwanted if any is. */
static wp_status filter_leaves(builder *b, const wp_node *node, wp_filtered *all) {
    if (is_branch(node)) {
        for (size_t i = 0; i < node->count; i++) {
            WP_TRY(filter_leaves(b, node->items[i].value, all));
        }
        return WP_OK;
    }
    const char *name = name_of(b, entry_of(&b->match->source, node), node);
    WP_TRY(wp_buffer_check(&b->path, b->error));
    wp_filtered one;
    WP_TRY(wp_resolver_filter(&b->match->resolver, name + b->prefix.size, false, &one, b->error));
    *all = (wp_filtered){all->wanted && one.wanted, all->unwanted || one.unwanted};
    return WP_OK;
}

/* A slot, such as an optimizer, takes a whole branch or nothing. Users filter by the names that
 * they see, which are those of the branch's leaves. */
static wp_status fills_slot(builder *b, const wp_node *node, const char *name, bool *fills) {
    wp_resolver *resolver = &b->match->resolver;
    wp_decision decision;
    WP_TRY(wp_resolver_change(resolver, name, NULL, true, &decision, b->error));
    const place *found = find_place(b, decision.name);
    *fills = found && !found->entry;
    if (*fills && (resolver->rules->only.count || resolver->rules->skip.count)) {
        wp_filtered own;
        wp_filtered leaves = {.wanted = true};
        WP_TRY(wp_resolver_filter(resolver, name, true, &own, b->error));
        WP_TRY(filter_leaves(b, node, &leaves));
        *fills = (own.wanted || leaves.wanted) && !own.unwanted && !leaves.unwanted;
    }
    return WP_OK;
}

static wp_status walk_source(builder *b, const wp_node *node) {
    wp_match *match = b->match;
    if (is_omitted(&match->source, node)) {
        return WP_OK;
    }
    const wp_entry *entry = entry_of(&match->source, node);
    const char *name = name_of(b, entry, node);
    bool inside = strncmp(name, wp_buffer_string(&b->prefix), b->prefix.size) == 0;
    bool whole = !is_branch(node);
    if (!whole && match->rules->subtree && strcmp(name, match->rules->subtree) == 0) {
        match->branch = node;
    }
    if (!whole && inside && b->has_slots && node->parent) {
        WP_TRY(fills_slot(b, node, name + b->prefix.size, &whole));
        name = name_of(b, entry, node);
        WP_TRY(wp_buffer_check(&b->path, b->error));
    }
    if (whole) {
        return inside ? add_move(b, node, entry, name + b->prefix.size) : WP_OK;
    }
    for (size_t i = 0; i < node->count; i++) {
        WP_TRY(walk_source(b, node->items[i].value));
    }
    return WP_OK;
}

/* Where a key starts in a path, and so where an ending of the path may. */
typedef struct key_start {
    size_t offset;
    const struct key_start *outer;
} key_start;

static wp_status walk_endings(builder *b, const wp_node *branch, const key_start *last) {
    for (size_t i = 0; i < wp_node_count(branch); i++) {
        const wp_node *node = branch->items[i].value;
        const char *path = wp_arena_text(&b->match->arena, name_of(b, NULL, node));
        WP_TRY(path ? wp_buffer_check(&b->path, b->error) : WP_OUT_OF_MEMORY(b->error));
        for (const key_start *key = last; key; key = key->outer) {
            WP_TRY(add_move(b, node, entry_of(&b->match->source, node), path + key->offset));
        }
        WP_TRY(walk_endings(b, node, &(key_start){strlen(path) + 1, last}));
    }
    return WP_OK;
}

static wp_status refuse_subtree(const wp_match *match, wp_error *error) {
    enum { SHOWN = 12 };
    const wp_side *source = &match->source;
    wp_buffer text = {0};
    const char *last = "";
    size_t shown = 0;
    for (size_t i = 0; i < source->count && shown < SHOWN; i++) {
        const char *name = source->entries[i]->name;
        size_t size = strcspn(name, "/");
        if (name[size] && strncmp(name, last, size + 1) != 0) {
            wp_buffer_printf(&text, "%s%.*s", shown++ ? ", " : "", (int)size, name);
            last = name;
        }
    }
    wp_error_set(error, WP_MISMATCH, "%s has no branch \"%s\" with tensors. %s%s.", source->label,
                 match->rules->subtree,
                 shown ? "It has: " : "Its names are flat, so give no subtree",
                 wp_buffer_string(&text));
    wp_buffer_free(&text);
    return WP_MISMATCH;
}

/* A module's branches are parted by dots within one flat dict, so those count too. */
static wp_status choose_prefix(builder *b) {
    wp_match *match = b->match;
    if (!match->rules->subtree) {
        match->branch = match->source.tree;
        return WP_OK;
    }
    for (const char *separator = "/."; *separator; separator++) {
        wp_buffer_truncate(&b->prefix, 0);
        wp_buffer_printf(&b->prefix, "%s%c", match->rules->subtree, *separator);
        WP_TRY(wp_buffer_check(&b->prefix, b->error));
        match->prefix_bytes = b->prefix.size;
        for (size_t i = 0; i < match->source.count; i++) {
            if (strncmp(match->source.entries[i]->name, b->prefix.data, b->prefix.size) == 0) {
                return WP_OK;
            }
        }
    }
    const wp_node *branch = wp_node_find(match->source.tree, match->rules->subtree);
    b->prefix.data[b->prefix.size - 1] = '/';
    return branch && is_branch(branch) ? WP_OK : refuse_subtree(match, b->error);
}

/* Runs when the moves have stopped growing, so that they can point to each other. */
static wp_status join_ties(wp_match *match, wp_error *error) {
    const wp_pair **fillers;
    WP_TRY(WP_ALLOCATE(&match->arena, fillers, match->target.count + 1, error));
    for (wp_move *move = match->moves; move && move < match->moves + match->count; move++) {
        if (move->to && move->pair.outcome != WP_MISMATCHED) {
            move->pair.tied_to = fillers[move->to->stored_as];
            if (move->pair.tied_to) {
                move->pair.outcome = WP_LOADED;
            } else if (move->pair.outcome == WP_LOADED) {
                fillers[move->to->stored_as] = &move->pair;
            }
        }
        match->tally[move->pair.outcome]++;
    }
    return WP_OK;
}

wp_status wp_match_build(wp_match *match, const wp_side *source, const wp_side *target,
                         const wp_rules *rules, wp_error *error) {
    match->source = *source;
    match->target = *target;
    match->rules = rules ? rules : &NO_RULES;
    builder b = {.match = match, .error = error};
    wp_status status;
    WP_CHECK(wp_resolver_open(&match->resolver, match->rules, error));
    WP_CHECK(choose_prefix(&b));
    if (target->tree) {
        WP_CHECK(collect_places(&b, target->tree));
    }
    for (size_t i = 0; i < source->count; i++) {
        const char *name = source->entries[i]->name;
        if (strncmp(name, wp_buffer_string(&b.prefix), b.prefix.size) == 0) {
            wp_resolver_note(&match->resolver, name + b.prefix.size);
        }
    }
    WP_CHECK(match->rules->endings ? walk_endings(&b, source->tree, &(key_start){0})
                                   : walk_source(&b, source->tree));
    WP_CHECK(wp_buffer_check(&b.path, error));
    for (size_t i = 0; i < b.place_count; i++) {
        const place *left = &b.places[i];
        if (!left->taken) {
            wp_pair pair = {.outcome = WP_MISSING, .target_name = left->name, .target = left->node};
            WP_CHECK(append(match, &(wp_move){.pair = pair, .to = left->entry}, error));
        }
    }
    status = join_ties(match, error);
done:
    free(b.places);
    wp_table_free(&b.place_by_name);
    wp_table_free(&b.move_by_name);
    wp_buffer_free(&b.prefix);
    wp_buffer_free(&b.path);
    return status;
}

void wp_match_clear(wp_match *match) {
    wp_resolver_free(&match->resolver);
    free(match->moves);
    wp_arena_free(&match->arena);
    *match = (wp_match){0};
}

void wp_match_free(wp_match *match) {
    if (match) {
        wp_match_clear(match);
        free(match);
    }
}

size_t wp_match_count(const wp_match *match) {
    return match->count;
}

const wp_pair *wp_match_pair(const wp_match *match, size_t index) {
    return index < match->count ? &match->moves[index].pair : NULL;
}
