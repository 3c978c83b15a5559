/* Carrying the list of poisoned tensors from one checkpoint to the next. */
#ifndef WP_POLICY_POISON_H
#define WP_POLICY_POISON_H

#include "base/buffer.h"
#include "base/table.h"

/* Starts as {0}. */
typedef struct wp_poisons {
    wp_poison *items;
    size_t count;
    size_t capacity;
    wp_table by_tensor[2]; /* of infinities, and of NaN */
    wp_arena arena;
} wp_poisons;

/* Copies it, unless the list has that kind for that tensor. */
wp_status wp_poisons_add(wp_poisons *list, const wp_poison *poison, wp_error *error);

/* A tensor that is not finite keeps what `parent` lists for it. If it has `worsened` since, that
 * checkpoint is its healthy one. One that was so from the start, such as a mask, is not listed. */
wp_status wp_poisons_note(wp_poisons *list, const wp_poisons *parent, uint64_t parent_commit,
                          const char *tensor, bool nan, bool worsened, wp_error *error);

void wp_poisons_free(wp_poisons *list);

#endif
