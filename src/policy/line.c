#include "policy/line.h"

#include "base/error.h"

#include <stdlib.h>

static bool covers(const wp_abandoned *list, wp_commit_range range) {
    for (size_t i = 0; i < list->count; i++) {
        if (list->items[i].first <= range.first && range.last <= list->items[i].last) {
            return true;
        }
    }
    return false;
}

static wp_status add_range(wp_abandoned *list, wp_commit_range range, wp_error *error) {
    if (range.first <= range.last && !covers(list, range)) {
        WP_TRY(WP_RESERVE(list->items, list->capacity, list->count + 1, error));
        list->items[list->count++] = range;
    }
    return WP_OK;
}

wp_status wp_abandoned_add(wp_abandoned *list, const wp_checkpoint *checkpoint, wp_error *error) {
    for (size_t i = 0; i < checkpoint->abandon_count; i++) {
        WP_TRY(add_range(list, checkpoint->abandons[i], error));
    }
    wp_commit_range gap = {checkpoint->parent_commit + 1, checkpoint->commit - 1};
    return checkpoint->parent_commit && checkpoint->commit ? add_range(list, gap, error) : WP_OK;
}

bool wp_abandoned_has(const wp_abandoned *list, uint64_t commit) {
    return covers(list, (wp_commit_range){commit, commit});
}

void wp_abandoned_free(wp_abandoned *list) {
    free(list->items);
    *list = (wp_abandoned){0};
}

wp_status wp_abandoned_add_after(wp_abandoned *list, uint64_t tip, wp_error *error) {
    return tip ? add_range(list, (wp_commit_range){tip + 1, UINT64_MAX}, error) : WP_OK;
}

wp_status wp_line_mark(wp_checkpoint *const *checkpoints, size_t count, uint64_t tip,
                       wp_error *error) {
    wp_abandoned list = {0};
    wp_status status = wp_abandoned_add_after(&list, tip, error);
    bool has_list = false;
    for (size_t i = count; status == WP_OK && i-- > 0;) {
        wp_checkpoint *one = checkpoints[i];
        one->abandoned = wp_abandoned_has(&list, one->commit);
        /* The first list has all that the older checkpoints' do. */
        wp_checkpoint gap = {.commit = one->commit, .parent_commit = one->parent_commit};
        status = one->abandoned ? WP_OK : wp_abandoned_add(&list, has_list ? &gap : one, error);
        has_list = has_list || (!one->abandoned && one->abandon_count);
    }
    wp_abandoned_free(&list);
    return status;
}
