/* Each source whose name ends like a target's votes for swapping the one prefix for the other. */
#include "base/checked.h"
#include "base/error.h"
#include "names/match.h"
#include "names/pairing.h"

#include <stdlib.h>
#include <string.h>

/* An ending that more targets share than this says nothing. */
enum { MOST_OWNERS = 4 };

typedef struct ending {
    size_t count;
    wp_loose *owners[MOST_OWNERS];
} ending;

typedef struct candidate {
    wp_loose *source;
    wp_loose *target;
    size_t source_prefix_bytes;
    size_t target_prefix_bytes;
    size_t swap; /* its index among the swaps */
    size_t votes;
} candidate;

/* Counts how often each key was added. */
typedef struct counter {
    wp_table index;
    size_t *counts;
    size_t capacity;
} counter;

typedef struct vote_count {
    wp_table ending_index;
    ending *endings;
    size_t ending_capacity;
    candidate *candidates;
    size_t candidate_count;
    size_t candidate_capacity;
    counter swaps;
    counter source_prefixes;
    counter target_prefixes;
    wp_arena arena;
} vote_count;

static wp_status counter_add(counter *c, const char *key, size_t size, size_t *index,
                             wp_error *error) {
    size_t next = c->index.count;
    WP_TRY(WP_RESERVE(c->counts, c->capacity, next + 1, error));
    c->counts[next] = 0;
    WP_TRY(wp_table_add(&c->index, key, size, next, index, error));
    *index = *index == WP_ABSENT ? next : *index;
    c->counts[*index]++;
    return WP_OK;
}

static size_t counter_get(const counter *c, const char *key, size_t size) {
    size_t index = wp_table_get(&c->index, key, size);
    return index == WP_ABSENT ? 0 : c->counts[index];
}

static void counter_free(counter *c) {
    wp_table_free(&c->index);
    free(c->counts);
}

static const char *next_part(const char *at) {
    at = strpbrk(at, "./");
    return at ? at + 1 : NULL;
}

static wp_status enrol_target(vote_count *e, wp_loose *target, wp_error *error) {
    for (const char *at = target->name; at; at = next_part(at)) {
        size_t index;
        WP_TRY(counter_add(&e->target_prefixes, target->name, (size_t)(at - target->name), &index,
                           error));
        size_t next = e->ending_index.count;
        WP_TRY(WP_RESERVE(e->endings, e->ending_capacity, next + 1, error));
        e->endings[next].count = 0;
        WP_TRY(wp_table_add(&e->ending_index, at, strlen(at), next, &index, error));
        ending *shared = &e->endings[index == WP_ABSENT ? next : index];
        if (shared->count++ < MOST_OWNERS) {
            shared->owners[shared->count - 1] = target;
        }
    }
    return WP_OK;
}

static wp_status vote(vote_count *e, wp_loose *source, wp_loose *target, const char *end,
                      wp_error *error) {
    candidate made = {.source = source,
                      .target = target,
                      .source_prefix_bytes = (size_t)(end - source->name),
                      .target_prefix_bytes = strlen(target->name) - strlen(end)};
    /* A swap needs more evidence than a prefix that was only added or dropped: "weight" alone ends
     * half of all names. */
    if (made.source_prefix_bytes && made.target_prefix_bytes &&
        (!next_part(end) || wp_loose_class(source) != wp_loose_class(target))) {
        return WP_OK;
    }
    size_t size = made.source_prefix_bytes + 1 + made.target_prefix_bytes;
    char *key;
    WP_TRY(WP_ALLOCATE(&e->arena, key, size, error));
    memcpy(key, source->name, made.source_prefix_bytes);
    memcpy(key + made.source_prefix_bytes + 1, target->name, made.target_prefix_bytes);
    WP_TRY(counter_add(&e->swaps, key, size, &made.swap, error));
    WP_TRY(WP_RESERVE(e->candidates, e->candidate_capacity, e->candidate_count + 1, error));
    e->candidates[e->candidate_count++] = made;
    return WP_OK;
}

static wp_status enrol_source(vote_count *e, wp_loose *source, wp_error *error) {
    bool voted = false;
    for (const char *at = source->name; at; at = next_part(at)) {
        size_t index;
        WP_TRY(counter_add(&e->source_prefixes, source->name, (size_t)(at - source->name), &index,
                           error));
        index = voted ? WP_ABSENT : wp_table_get(&e->ending_index, at, strlen(at));
        if (index == WP_ABSENT) {
            continue;
        }
        voted = true;
        const ending *shared = &e->endings[index];
        for (size_t i = 0; shared->count <= MOST_OWNERS && i < shared->count; i++) {
            WP_TRY(vote(e, source, shared->owners[i], at, error));
        }
    }
    return WP_OK;
}

static int compare_candidates(const void *left, const void *right) {
    const candidate *a = left;
    const candidate *b = right;
    if (a->votes != b->votes) {
        return a->votes > b->votes ? -1 : 1;
    }
    /* Keeps each swap together, so that a model and its average are not mixed. */
    return a->swap != b->swap ? WP_ORDER(a->swap, b->swap) : WP_ORDER(a->source, b->source);
}

/* Layers numbered 0, 2, 4 and 0, 1, 2 share some endings by chance, but not most. */
static bool is_accepted(const vote_count *e, const candidate *b) {
    size_t sources = counter_get(&e->source_prefixes, b->source->name, b->source_prefix_bytes);
    size_t targets = counter_get(&e->target_prefixes, b->target->name, b->target_prefix_bytes);
    if (!b->source_prefix_bytes && !b->target_prefix_bytes) {
        return wp_loose_class(b->source) == wp_loose_class(b->target);
    }
    return b->votes * 4 >= (sources < targets ? sources : targets) * 3;
}

wp_status wp_pair_by_prefix(wp_loose_list sources, wp_loose_list targets, wp_error *error) {
    vote_count e = {0};
    wp_status status = WP_OK;
    for (size_t i = 0; i < targets.count; i++) {
        WP_CHECK(enrol_target(&e, &targets.items[i], error));
    }
    for (size_t i = 0; targets.count && i < sources.count; i++) {
        WP_CHECK(enrol_source(&e, &sources.items[i], error));
    }
    for (size_t i = 0; i < e.candidate_count; i++) {
        e.candidates[i].votes = e.swaps.counts[e.candidates[i].swap];
    }
    if (e.candidate_count) {
        qsort(e.candidates, e.candidate_count, sizeof *e.candidates, compare_candidates);
    }
    for (size_t i = 0; i < e.candidate_count; i++) {
        const candidate *b = &e.candidates[i];
        if (!b->source->partner && !b->target->partner && is_accepted(&e, b)) {
            b->source->partner = b->target;
            b->target->partner = b->source;
        }
    }
done:
    wp_table_free(&e.ending_index);
    free(e.endings);
    free(e.candidates);
    counter_free(&e.swaps);
    counter_free(&e.source_prefixes);
    counter_free(&e.target_prefixes);
    wp_arena_free(&e.arena);
    return status;
}
