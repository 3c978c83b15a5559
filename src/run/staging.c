#include "run/staging.h"

#include "base/checked.h"
#include "os/limits.h"

#include <sys/mman.h>

#define HUGE_PAGE_BYTES (2 * WP_MIB)
#define PAGE_BYTES (4 * WP_KIB)
/* For the writer's buffers. Its threads' stacks and heaps take more address space than pages. */
#define RESIDENT_RESERVE_BYTES (32 * WP_MIB)
#define MAPPED_RESERVE_BYTES (128 * WP_MIB)

/* Half is left for peaks to come, such as the first evaluation's. */
enum { SHARE = 2, BLIND_SHARE = 8 };

static void stop_warming(wp_staging *staging) {
    if (staging->warming) {
        staging->stop_warming = true;
        pthread_join(staging->warmer, NULL);
        staging->warming = false;
        staging->stop_warming = false;
    }
}

static void unpin(wp_staging *staging) {
    const wp_state *state = staging->pinned_by;
    if (state) {
        state->pin(state->context, staging->area, staging->size_bytes, false);
    }
    staging->pinned_by = NULL;
}

bool wp_staging_is_lent_out(const wp_staging *staging) {
    return staging->tight && staging->area && !staging->pinned_by;
}

/* What would be free at training's peak with no staging area. */
static uint64_t headroom(wp_peak *peak, wp_memory_use use, uint64_t area_bytes, bool area_is_free,
                         int sharers) {
    if (use.peak_bytes > peak->seen_bytes) {
        peak->seen_bytes = use.peak_bytes;
        peak->own_bytes = wp_max(peak->own_bytes, wp_less(use.peak_bytes, area_bytes));
    }
    uint64_t transient = wp_less(peak->own_bytes, wp_less(use.now_bytes, area_bytes));
    return wp_less(wp_min(use.free_bytes / (uint64_t)sharers, INT64_MAX) +
                       (area_is_free ? 0 : area_bytes),
                   transient);
}

uint64_t wp_staging_allowance(wp_staging *staging, uint64_t needed_bytes, int ranks,
                              bool peak_known) {
    uint64_t limit = staging->limit_bytes ? staging->limit_bytes : UINT64_MAX;
    if (needed_bytes <= HUGE_PAGE_BYTES) {
        return wp_min(limit, HUGE_PAGE_BYTES);
    }
    stop_warming(staging);
    wp_memory now = wp_memory_measure();
    uint64_t mapped = headroom(&staging->mapped, now.mapped, staging->size_bytes, false, 1);
    uint64_t resident = headroom(&staging->resident, now.resident, staging->size_bytes,
                                 wp_staging_is_lent_out(staging), ranks);
    uint64_t room =
        wp_min(wp_less(mapped, MAPPED_RESERVE_BYTES), wp_less(resident, RESIDENT_RESERVE_BYTES));
    uint64_t allowance = wp_round_down(room / (peak_known ? SHARE : BLIND_SHARE), HUGE_PAGE_BYTES);
    staging->tight = needed_bytes > room / BLIND_SHARE;
    if (staging->size_bytes > allowance) {
        wp_staging_free(staging);
    }
    return wp_min(limit, allowance);
}

bool wp_staging_allows_thread(wp_staging *staging, bool peak_known) {
    if (!wp_memory_limits_mapping()) {
        return true;
    }
    uint64_t room =
        headroom(&staging->mapped, wp_memory_measure().mapped, staging->size_bytes, false, 1);
    return room / (peak_known ? SHARE : BLIND_SHARE) >= MAPPED_RESERVE_BYTES;
}

void wp_staging_rest(const wp_staging *staging) {
    if (wp_staging_is_lent_out(staging)) {
        (void)madvise(staging->area, staging->size_bytes, MADV_FREE);
    }
}

void wp_staging_fit(wp_staging *staging, uint64_t size_bytes, bool may_shrink) {
    size_t size = wp_round_up(wp_max(size_bytes, 1), HUGE_PAGE_BYTES);
    stop_warming(staging);
    if (size <= staging->size_bytes && (!may_shrink || size > staging->size_bytes / 2)) {
        return;
    }
    unpin(staging);
    char *area = staging->area
                     ? mremap(staging->area, staging->size_bytes, size, MREMAP_MAYMOVE)
                     : mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (area == MAP_FAILED) {
        return;
    }
    staging->area = area;
    staging->size_bytes = size;
    (void)madvise(area, size, MADV_HUGEPAGE);
    /* Data workers fork at each epoch, which would make every page here copy-on-write. */
    (void)madvise(area, size, MADV_DONTFORK);
    (void)madvise(area, size, MADV_DONTDUMP);
}

static void *touch_pages(void *argument) {
    wp_staging *staging = argument;
    for (size_t at = 0; at < staging->size_bytes && !staging->stop_warming; at += PAGE_BYTES) {
        ((volatile char *)staging->area)[at] = 0;
    }
    wp_staging_rest(staging);
    return NULL;
}

void wp_staging_warm(wp_staging *staging) {
    stop_warming(staging);
    staging->warming = staging->area && wp_thread_start(&staging->warmer, touch_pages, staging);
}

void wp_staging_pin(wp_staging *staging, const wp_state *state) {
    if (staging->area && !staging->pinned_by && state->pin) {
        state->pin(state->context, staging->area, staging->size_bytes, true);
        staging->pinned_by = state;
    }
}

void wp_staging_drop(const wp_staging *staging, char *start, uint64_t size_bytes) {
    uint64_t offset = (uint64_t)(start - staging->area);
    uint64_t begin = wp_round_up(offset, HUGE_PAGE_BYTES);
    uint64_t end = wp_round_down(offset + size_bytes, HUGE_PAGE_BYTES);
    /* A driver would go on writing to the pages that it pinned. */
    if (begin < end && !staging->pinned_by) {
        (void)madvise(staging->area + begin, end - begin, MADV_DONTNEED);
    }
}

void wp_staging_free(wp_staging *staging) {
    stop_warming(staging);
    unpin(staging);
    if (staging->area) {
        munmap(staging->area, staging->size_bytes);
    }
    staging->area = NULL;
    staging->size_bytes = 0;
}
