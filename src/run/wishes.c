#include "run/wishes.h"

#include "base/error.h"

/* Every node can tell by itself when these reasons lapse. */
#define PASSING_REASONS (WP_KEEP_NO_RULE | WP_KEEP_NEWEST | WP_KEEP_LAST)

const wp_wish *wp_wish_find(const wp_buffer *wishes, uint64_t commit) {
    const wp_wish *items = (const wp_wish *)(const void *)wishes->data;
    for (size_t i = 0; i < wishes->size / sizeof *items; i++) {
        if (items[i].commit == commit) {
            return &items[i];
        }
    }
    return NULL;
}

wp_status wp_wishes_join(const wp_texts *all, const wp_catalog *catalog, wp_buffer *joint,
                         wp_error *error) {
    wp_buffer heeded = {0};
    for (size_t i = 0; i < catalog->count; i++) {
        const wp_checkpoint *own = catalog->items[i];
        wp_wish sum = {.commit = own->commit};
        for (size_t rank = 0; rank < all->count; rank++) {
            const wp_wish *wish = wp_wish_find(&all->items[rank], own->commit);
            sum.keep |= wish ? wish->keep : 0;
            sum.is_for_mirror |= wish && wish->is_for_mirror;
        }
        if (sum.is_for_mirror || (sum.keep & ~(uint32_t)(own->keep ? PASSING_REASONS : 0))) {
            wp_buffer_add(&heeded, &sum, sizeof sum);
        }
    }
    wp_status status = wp_buffer_check(&heeded, error);
    wp_buffer_free(status == WP_OK ? joint : &heeded);
    *joint = status == WP_OK ? heeded : *joint;
    return status;
}
