/* Deciding which rank writes which tensor. */
#include "base/error.h"
#include "format/tensor.h"
#include "os/parallel.h"
#include "ranks/agreement.h"

#include <stdlib.h>

/* The tensors of one placement that may be equal on all ranks. */
typedef struct candidates {
    const wp_packing *packing;
    size_t *leaves;
    uint64_t *prints;
    uint64_t *all_prints;
    size_t count;
    uint64_t layout;
} candidates;

static const wp_tensor *tensor_at(const candidates *set, size_t index) {
    return set->packing->leaves.items[set->leaves[index]].node->tensor;
}

static uint64_t fold(uint64_t so_far, const void *data, size_t size) {
    struct {
        uint64_t so_far;
        wp_hash next;
    } both = {so_far, wp_hash_bytes(data, size)};
    return wp_hash_word(wp_hash_bytes(&both, sizeof both));
}

static wp_status print_one(void *context, size_t index, void *scratch, wp_error *error) {
    const candidates *set = context;
    const wp_tensor *tensor = tensor_at(set, index);
    (void)error;
    if (tensor->flags & WP_INDIRECT) {
        return WP_OK;
    }
    if (tensor->placement == WP_REPLICATED) {
        set->prints[index] = wp_tensor_sample(tensor);
        return WP_OK;
    }
    for (uint64_t at = 0, size = wp_tensor_bytes(tensor); at < size; at += WP_CHUNK_BYTES) {
        uint64_t step = wp_min(WP_CHUNK_BYTES, size - at);
        const void *bytes = (const char *)tensor->data + at;
        if (!wp_tensor_is_contiguous(tensor)) {
            wp_tensor_gather(tensor, at, step, scratch);
            bytes = scratch;
        }
        set->prints[index] = fold(set->prints[index], bytes, step);
    }
    return WP_OK;
}

/* A device's tensor cannot be compared cheaply, so it is shared only if it is declared to be. */
static wp_status collect(wp_packing *packing, wp_placement placement, int world_size,
                         const wp_io *io, candidates *set, wp_error *error) {
    set->packing = packing;
    WP_TRY(WP_ALLOCATE(&packing->arena, set->leaves, packing->leaves.count, error));
    for (size_t i = 0; i < packing->leaves.count; i++) {
        const wp_leaf *leaf = &packing->leaves.items[i];
        const wp_tensor *tensor = leaf->node->tensor;
        if (packing->shares[i] == WP_OWN && tensor->placement == placement &&
            (placement == WP_REPLICATED || !(tensor->flags & WP_INDIRECT))) {
            uint64_t facts[] = {tensor->dtype, wp_tensor_bytes(tensor), tensor->flags & WP_FROZEN};
            set->leaves[set->count++] = i;
            set->layout = fold(set->layout, leaf->name, strlen(leaf->name));
            set->layout = fold(set->layout, tensor->shape, (size_t)tensor->ndim * sizeof(int64_t));
            set->layout = fold(set->layout, facts, sizeof facts);
        }
    }
    set->prints = wp_arena_allocate(&packing->arena, set->count, sizeof *set->prints);
    set->all_prints = calloc(set->count + 1, (size_t)world_size * sizeof *set->all_prints);
    WP_TRY(set->prints && set->all_prints ? WP_OK : WP_OUT_OF_MEMORY(error));
    bool sampled = placement == WP_REPLICATED;
    wp_work work = {print_one,
                    set,
                    set->count,
                    sampled ? 1 : wp_threads_for_memory(io),
                    sampled ? 0 : WP_CHUNK_BYTES,
                    NULL};
    return wp_parallel(&work, error);
}

static wp_status mark_equal(wp_ranks *ranks, wp_packing *packing, const candidates *set,
                            wp_error *error) {
    if (set->count == 0) {
        return WP_OK;
    }
    WP_TRY(wp_ranks_gather(ranks, set->prints, set->all_prints, set->count * sizeof *set->prints,
                           error));
    for (size_t i = 0; i < set->count; i++) {
        bool equal = true;
        for (size_t rank = 0; equal && rank < (size_t)ranks->group.world_size; rank++) {
            equal = set->all_prints[rank * set->count + i] == set->prints[i];
        }
        packing->shares[set->leaves[i]] = equal ? WP_REPLICATED : WP_OWN;
    }
    return WP_OK;
}

/* Each rank takes an equal stretch of the bytes, and the same one at every save. */
static void spread(wp_packing *packing, const candidates *set, uint32_t frozen,
                   const wp_group *group) {
    uint64_t total = 0;
    uint64_t before = 0;
    for (int pass = 0; pass < 2; pass++) {
        for (size_t i = 0; i < set->count; i++) {
            wp_placement *share = &packing->shares[set->leaves[i]];
            const wp_tensor *tensor = tensor_at(set, i);
            if (*share != WP_REPLICATED || (tensor->flags & WP_FROZEN) != frozen) {
                continue;
            }
            uint64_t size = wp_tensor_bytes(tensor);
            if (pass == 0) {
                total += size;
                continue;
            }
            uint64_t owner = (before + size / 2) / (total / (uint64_t)group->world_size + 1);
            *share = owner == (uint64_t)group->rank ? WP_REPLICATED : WP_AUTO;
            before += size;
        }
    }
}

wp_status wp_ranks_share(wp_ranks *ranks, wp_call call, int64_t step, wp_status status,
                         wp_packing *packing, const wp_io *io, wp_error *error) {
    static const wp_placement placements[] = {WP_REPLICATED, WP_AUTO};
    candidates sets[WP_COUNT(placements)] = {0};
    wp_agreement agreement = {0};
    if (ranks->group.world_size == 1) {
        return status;
    }
    for (size_t i = 0; status == WP_OK && i < packing->leaves.count; i++) {
        packing->shares[i] = packing->shares[i] == WP_REPLICATED ? WP_OWN : packing->shares[i];
    }
    for (size_t i = 0; status == WP_OK && i < WP_COUNT(sets); i++) {
        status = collect(packing, placements[i], ranks->group.world_size, io, &sets[i], error);
        agreement.shared[i] = sets[i].layout;
    }
    status = wp_ranks_agree(ranks, call, step, status, &agreement, error);
    /* Where the ranks hold different tensors, as in a pipeline, each keeps its own. */
    for (size_t i = 0; i < WP_COUNT(sets); i++) {
        if (status == WP_OK && agreement.shared[i]) {
            status = mark_equal(ranks, packing, &sets[i], error);
            spread(packing, &sets[i], 0, &ranks->group);
            spread(packing, &sets[i], WP_FROZEN, &ranks->group);
        }
        free(sets[i].all_prints);
    }
    return status;
}
