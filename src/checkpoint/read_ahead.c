#include "checkpoint/read_ahead.h"

#include "base/error.h"

#include <stdlib.h>

typedef enum chunk_state {
    AWAITED,
    HELD,
    IN_USE, /* held, and on the list of used chunks: the next read may need the rest of it */
    PASSED
} chunk_state;

typedef struct place {
    uint64_t file;
    uint64_t at;
} place;

typedef struct wp_expected_chunk {
    place where;
    const wp_piece *piece;
    uint64_t size_bytes;
    chunk_state state;
    char *bytes;
    bool needed_now;
    struct wp_expected_chunk *next_used;
} chunk;

void wp_read_ahead_free(wp_read_ahead *ahead) {
    for (size_t i = 0; i < ahead->count; i++) {
        free(ahead->chunks[i].bytes);
    }
    free(ahead->chunks);
    wp_table_free(&ahead->by_place);
    *ahead = (wp_read_ahead){0};
}

/* Where a chunk begins along the whole tensor's first dimension. */
static uint64_t first_row(const wp_need *need) {
    const wp_piece *piece = need->piece;
    const wp_tensor *tensor = &piece->tensor;
    if (tensor->placement != WP_SHARDED || tensor->ndim == 0) {
        return 0;
    }
    return (uint64_t)tensor->start[0] +
           (need->at - piece->offset) / wp_max(piece->size_bytes / (uint64_t)tensor->shape[0], 1);
}

/* A tensor is read in C order, across its shards. */
static int compare_by_use(const void *left, const void *right) {
    const wp_need *a = left;
    const wp_need *b = right;
    int order = WP_ORDER(a->request, b->request);
    order = order ? order : WP_ORDER(first_row(a), first_row(b));
    return order ? order : WP_ORDER(a->at, b->at);
}

wp_status wp_read_ahead_expect(wp_read_ahead *ahead, wp_needs *needs, wp_error *error) {
    wp_read_ahead_free(ahead);
    if (!needs->count) {
        return WP_OK;
    }
    ahead->chunks = calloc(needs->count, sizeof *ahead->chunks);
    WP_TRY(ahead->chunks ? WP_OK : WP_OUT_OF_MEMORY(error));
    qsort(needs->items, needs->count, sizeof *needs->items, compare_by_use);
    for (const wp_need *need = needs->items; need < needs->items + needs->count; need++) {
        chunk *added = &ahead->chunks[ahead->count];
        size_t known = WP_ABSENT;
        *added = (chunk){
            {need->file, need->at}, need->piece, .size_bytes = wp_need_end(needs, need) - need->at};
        WP_TRY(wp_table_add(&ahead->by_place, &added->where, sizeof(place), ahead->count, &known,
                            error));
        ahead->count += known == WP_ABSENT;
    }
    return WP_OK;
}

static chunk *find(const wp_read_ahead *ahead, const wp_need *need) {
    size_t at = wp_table_get(&ahead->by_place, &(place){need->file, need->at}, sizeof(place));
    return at == WP_ABSENT ? NULL : &ahead->chunks[at];
}

static void use(wp_read_ahead *ahead, chunk *found) {
    if (found->state == HELD) {
        found->state = IN_USE;
        found->next_used = ahead->used;
        ahead->used = found;
    }
}

/* Lets go of the chunks that were used, but for those that this read used again. */
static void release_used(wp_read_ahead *ahead) {
    for (chunk **link = &ahead->used; *link;) {
        chunk *old = *link;
        if (old->needed_now) {
            old->needed_now = false;
            link = &old->next_used;
            continue;
        }
        *link = old->next_used;
        ahead->held_bytes -= old->size_bytes;
        free(old->bytes);
        *old = (chunk){old->where, .state = PASSED};
    }
}

/* Leaves the needs that must be fetched, and gives the first of their chunks that is awaited. */
static size_t serve_held(wp_read_ahead *ahead, wp_needs *needs, wp_progress *progress) {
    size_t first = ahead->count;
    size_t left = 0;
    for (size_t i = 0; i < needs->count; i++) {
        const wp_need need = needs->items[i];
        chunk *found = find(ahead, &need);
        if (found && found->bytes) {
            wp_need_fill(needs, &need, found->bytes);
            progress->done_bytes += found->size_bytes;
            use(ahead, found);
            found->needed_now = true;
            continue;
        }
        needs->items[left++] = need;
        if (found && found->state == AWAITED) {
            first = wp_min(first, (size_t)(found - ahead->chunks));
        }
    }
    needs->count = left;
    return first;
}

static wp_status add_next(wp_read_ahead *ahead, size_t first, wp_needs *needs, wp_error *error) {
    for (size_t i = first; i < ahead->count && ahead->held_bytes < WP_READ_AHEAD_BYTES; i++) {
        chunk *next = &ahead->chunks[i];
        if (next->state != AWAITED) {
            continue;
        }
        WP_TRY((next->bytes = malloc(next->size_bytes)) ? WP_OK : WP_OUT_OF_MEMORY(error));
        next->state = HELD;
        ahead->held_bytes += next->size_bytes;
        WP_TRY(wp_needs_add(
            needs, (wp_need){next->where.file, next->where.at, next->piece, NULL, next->bytes},
            error));
    }
    return WP_OK;
}

wp_status wp_read_ahead_fetch(wp_read_ahead *ahead, const wp_store_folder *folder, wp_needs *needs,
                              wp_progress *progress, wp_error *error) {
    wp_status status = WP_OK;
    if (!ahead->chunks) {
        return wp_fetch(folder, needs, progress, error);
    }
    size_t first = serve_held(ahead, needs, progress);
    size_t missing = needs->count;
    release_used(ahead);
    WP_CHECK(add_next(ahead, first, needs, error));
    for (size_t i = 0; i < missing; i++) {
        chunk *found = find(ahead, &needs->items[i]);
        if (found) {
            use(ahead, found);
            found->state = found->bytes ? IN_USE : PASSED;
        }
    }
    WP_CHECK(wp_fetch(folder, needs, progress, error));
    return WP_OK;
done:
    /* Not all that is held has arrived. */
    wp_read_ahead_free(ahead);
    return status;
}
