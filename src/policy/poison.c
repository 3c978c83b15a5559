#include "policy/poison.h"

#include "base/error.h"

#include <stdlib.h>
#include <string.h>

static const wp_poison *find(const wp_poisons *list, const char *tensor, bool nan) {
    size_t at = wp_table_get(&list->by_tensor[nan], tensor, strlen(tensor));
    return at == WP_ABSENT ? NULL : &list->items[at];
}

wp_status wp_poisons_add(wp_poisons *list, const wp_poison *poison, wp_error *error) {
    if (find(list, poison->tensor, poison->nan)) {
        return WP_OK;
    }
    const char *tensor = wp_arena_text(&list->arena, poison->tensor);
    WP_TRY(tensor ? WP_OK : WP_OUT_OF_MEMORY(error));
    WP_TRY(WP_RESERVE(list->items, list->capacity, list->count + 1, error));
    list->items[list->count] = (wp_poison){tensor, poison->nan, poison->healthy_commit};
    return wp_table_add(&list->by_tensor[poison->nan], tensor, strlen(tensor), list->count++, NULL,
                        error);
}

wp_status wp_poisons_note(wp_poisons *list, const wp_poisons *parent, uint64_t parent_commit,
                          const char *tensor, bool nan, bool worsened, wp_error *error) {
    const wp_poison *same = find(parent, tensor, nan);
    /* Weights that overflow are of no more use than the NaN that follows. */
    const wp_poison *overflow = nan ? find(parent, tensor, false) : NULL;
    WP_TRY(overflow ? wp_poisons_add(list, overflow, error) : WP_OK);
    if (same || worsened) {
        return wp_poisons_add(list, same ? same : &(wp_poison){tensor, nan, parent_commit}, error);
    }
    return WP_OK;
}

void wp_poisons_free(wp_poisons *list) {
    free(list->items);
    wp_table_free(&list->by_tensor[0]);
    wp_table_free(&list->by_tensor[1]);
    wp_arena_free(&list->arena);
    *list = (wp_poisons){0};
}
