/* Names that differ only in their numbers form a series, such as one matrix of every layer. Whole
 * series are paired by likeness, and their members in the order of their numbers, which copes with
 * layers that are counted differently. Each round is less choosy than the one before. */
#include "base/checked.h"
#include "base/error.h"
#include "names/match.h"
#include "names/pairing.h"

#include <stdlib.h>
#include <string.h>

/* A target series looks at the source series this near to its own rank, and keeps the best few. */
enum { REACH = 64, KEPT = 8, SAME_SHAPE_BONUS = 100, SAME_LAYER_BONUS = 250 };

typedef struct round {
    size_t free_numbers; /* how many numbers, from the left, may differ within a series */
    bool same_length;
    bool same_words;
} round;

static const round ROUNDS[] = {
    {SIZE_MAX, true, true}, {SIZE_MAX, true, false}, {1, true, false},
    {1, false, false},      {0, false, false},
};

typedef struct member {
    wp_loose *loose;
    uint64_t series; /* a hash of the shape and of the name less its free numbers */
} member;

typedef struct series {
    member *members;
    size_t count;
    uint64_t bucket; /* only series of one bucket can pair */
} series;

typedef struct series_list {
    member *members;
    series *series;
    size_t count;
} series_list;

typedef struct offer {
    const series *source;
    const series *target;
    int score;
    size_t distance; /* between their ranks */
} offer;

typedef struct offers {
    offer *items;
    size_t count;
    size_t capacity;
} offers;

uint64_t wp_loose_class(const wp_loose *loose) {
    uint64_t sum = 0;
    for (int d = 0; d < loose->entry->ndim; d++) {
        sum += wp_stir(wp_stir(0, (uint64_t)loose->entry->shape[d]), 0);
    }
    return wp_stir(sum, (uint64_t)wp_dtype_family(loose->entry->dtype));
}

bool wp_loose_axes(const wp_loose *source, const wp_loose *target, uint8_t axes[WP_MAX_DIMS]) {
    const wp_entry *from = source->entry;
    const wp_entry *to = target->entry;
    int n = from->ndim;
    /* A kernel is [..., in, out] and torch's weight [out, in, ...], also where the shapes agree. */
    enum { KEEP, FROM_KERNEL, TO_KERNEL, SWAP, HABITS };
    uint8_t habits[HABITS][WP_MAX_DIMS];
    for (int d = 0; d < n; d++) {
        habits[KEEP][d] = (uint8_t)d;
        habits[FROM_KERNEL][d] = (uint8_t)(d < 2 ? n - 1 - d : d - 2);
        habits[TO_KERNEL][d] = (uint8_t)(d < n - 2 ? d + 2 : n - 1 - d);
        habits[SWAP][d] = (uint8_t)(d < n - 2 || n < 2 ? d : 2 * n - 3 - d);
    }
    int likeliest = KEEP;
    if (source->features.kernel != target->features.kernel &&
        source->features.role == target->features.role) {
        likeliest = source->features.kernel ? FROM_KERNEL : TO_KERNEL;
    }
    for (int i = -1; i < (from->dtype == WP_OPAQUE ? FROM_KERNEL : HABITS); i++) {
        memcpy(axes, habits[i < 0 ? likeliest : i], (size_t)n);
        if (wp_entry_fits(from, axes, to)) {
            return true;
        }
    }
    bool taken[WP_MAX_DIMS] = {0};
    for (int d = 0; n == to->ndim && d < n; d++) {
        int axis = 0;
        while (axis < n - 1 && (taken[axis] || from->shape[axis] != to->shape[d])) {
            axis++;
        }
        if (taken[axis]) {
            return false;
        }
        taken[axis] = true;
        axes[d] = (uint8_t)axis;
    }
    return from->dtype != WP_OPAQUE && wp_entry_fits(from, axes, to);
}

static uint64_t series_of(const wp_loose *loose, size_t free_numbers) {
    uint64_t hash = wp_loose_class(loose);
    for (const char *at = loose->name; *at;) {
        /* A number takes its underscore along, as Keras counts dense, dense_1, dense_2. */
        const char *number = at + (*at == '_');
        size_t digits = free_numbers ? strspn(number, "0123456789") : 0;
        hash = digits ? hash : wp_stir(hash, (uint8_t)*at);
        free_numbers -= digits > 0;
        at = digits ? number + digits : at + 1;
    }
    return hash;
}

static int compare_members(const void *left, const void *right) {
    const member *a = left;
    const member *b = right;
    int order = WP_ORDER(a->series, b->series);
    order = order ? order : wp_numbers_compare(a->loose->name, b->loose->name);
    return order ? order : WP_ORDER(a->loose, b->loose);
}

static int compare_series(const void *left, const void *right) {
    const series *a = left;
    const series *b = right;
    int order = WP_ORDER(a->bucket, b->bucket);
    order = order ? order : wp_numbers_compare(a->members->loose->name, b->members->loose->name);
    return order ? order : WP_ORDER(a->members->loose, b->members->loose);
}

static wp_status gather(wp_loose_list list, const round *r, wp_arena *arena, series_list *out,
                        wp_error *error) {
    WP_TRY(WP_ALLOCATE(arena, out->members, list.count, error));
    WP_TRY(WP_ALLOCATE(arena, out->series, list.count, error));
    size_t count = 0;
    for (size_t i = 0; i < list.count; i++) {
        if (!list.items[i].partner) {
            out->members[count++] =
                (member){&list.items[i], series_of(&list.items[i], r->free_numbers)};
        }
    }
    qsort(out->members, count, sizeof *out->members, compare_members);
    for (size_t i = 0; i < count; i++) {
        if (i == 0 || out->members[i].series != out->members[i - 1].series) {
            out->series[out->count++].members = &out->members[i];
        }
        out->series[out->count - 1].count++;
    }
    for (series *s = out->series; s < out->series + out->count; s++) {
        const wp_loose *first = s->members->loose;
        s->bucket = wp_stir(wp_loose_class(first), r->same_length ? s->count : 0);
        s->bucket = wp_stir(s->bucket, r->same_words ? first->features.words : 0);
    }
    qsort(out->series, out->count, sizeof *out->series, compare_series);
    return WP_OK;
}

static int compare_offers(const void *left, const void *right) {
    const offer *a = left;
    const offer *b = right;
    int order = WP_ORDER(b->score, a->score);
    order = order ? order : WP_ORDER(a->distance, b->distance);
    order = order ? order : WP_ORDER(a->target, b->target);
    return order ? order : WP_ORDER(a->source, b->source);
}

/* A matrix fits its own transposed place no better than its neighbour's, but their biases differ.
 */
static int score(const wp_loose *source, const wp_loose *target) {
    int likeness = wp_likeness(&source->features, &target->features);
    if (likeness < 0) {
        return likeness;
    }
    return likeness + (wp_entry_fits(source->entry, NULL, target->entry) ? SAME_SHAPE_BONUS : 0) +
           (source->layer == target->layer ? SAME_LAYER_BONUS : 0);
}

static wp_status make_offers(const series *sources, size_t source_count, const series *target,
                             size_t rank, offers *out, wp_error *error) {
    WP_TRY(WP_RESERVE(out->items, out->capacity, out->count + KEPT + 1, error));
    offer *best = out->items + out->count;
    size_t kept = 0;
    for (size_t i = rank > REACH ? rank - REACH : 0; i < wp_min(rank + REACH, source_count); i++) {
        offer next = {&sources[i], target, score(sources[i].members->loose, target->members->loose),
                      i > rank ? i - rank : rank - i};
        if (next.score < 0) {
            continue;
        }
        size_t at = kept;
        for (; at > 0 && compare_offers(&next, &best[at - 1]) < 0; at--) {
            best[at] = best[at - 1];
        }
        best[at] = next;
        kept += kept < KEPT;
    }
    out->count += kept;
    return WP_OK;
}

static size_t bucket_end(const series_list *c, size_t first, uint64_t bucket) {
    while (first < c->count && c->series[first].bucket == bucket) {
        first++;
    }
    return first;
}

static void accept(const offer *o) {
    if (o->source->members->loose->partner || o->target->members->loose->partner) {
        return;
    }
    for (size_t i = 0; i < wp_min(o->source->count, o->target->count); i++) {
        o->source->members[i].loose->partner = o->target->members[i].loose;
        o->target->members[i].loose->partner = o->source->members[i].loose;
    }
}

static wp_status play(wp_loose_list source_list, wp_loose_list target_list, const round *r,
                      wp_error *error) {
    series_list sources = {0};
    series_list targets = {0};
    offers made = {0};
    wp_arena arena = {0};
    wp_status status;
    WP_CHECK(gather(source_list, r, &arena, &sources, error));
    WP_CHECK(gather(target_list, r, &arena, &targets, error));
    for (size_t s = 0, t = 0; t < targets.count;) {
        uint64_t bucket = targets.series[t].bucket;
        while (s < sources.count && sources.series[s].bucket < bucket) {
            s++;
        }
        size_t source_count = bucket_end(&sources, s, bucket) - s;
        size_t target_count = bucket_end(&targets, t, bucket) - t;
        for (size_t i = 0; source_count && i < target_count; i++) {
            WP_CHECK(make_offers(&sources.series[s], source_count, &targets.series[t + i],
                                 i * source_count / target_count, &made, error));
        }
        t += target_count;
    }
    if (made.count) {
        qsort(made.items, made.count, sizeof *made.items, compare_offers);
    }
    for (size_t i = 0; i < made.count; i++) {
        accept(&made.items[i]);
    }
done:
    wp_arena_free(&arena);
    free(made.items);
    return status;
}

static size_t layer_bytes(const char *name) {
    size_t size = wp_name_stem_bytes(name);
    while (size && name[size - 1] != '.' && name[size - 1] != '/') {
        size--;
    }
    return size;
}

static wp_status find_layers(wp_loose_list list, wp_error *error) {
    wp_table firsts = {0};
    wp_status status = WP_OK;
    for (size_t i = 0; i < list.count; i++) {
        size_t first;
        WP_CHECK(wp_table_add(&firsts, list.items[i].name, layer_bytes(list.items[i].name), i,
                              &first, error));
        list.items[wp_min(first, i)].layer += wp_loose_class(&list.items[i]);
    }
    for (wp_loose *loose = list.items; loose < list.items + list.count; loose++) {
        loose->layer =
            list.items[wp_table_get(&firsts, loose->name, layer_bytes(loose->name))].layer;
    }
done:
    wp_table_free(&firsts);
    return status;
}

wp_status wp_pair_by_likeness(wp_loose_list sources, wp_loose_list targets, wp_error *error) {
    WP_TRY(find_layers(sources, error));
    WP_TRY(find_layers(targets, error));
    for (size_t i = 0; i < WP_COUNT(ROUNDS); i++) {
        WP_TRY(play(sources, targets, &ROUNDS[i], error));
    }
    return WP_OK;
}
