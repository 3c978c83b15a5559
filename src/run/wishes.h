/* What the nodes want kept. They have the same manifests, but a pin or a score may be on one node
 * only, and only rank 0 knows what the mirror needs. A list of wishes is a wp_buffer. */
#ifndef WP_RUN_WISHES_H
#define WP_RUN_WISHES_H

#include "checkpoint/catalog.h"
#include "ranks/passing.h"

typedef struct wp_wish {
    uint64_t commit;
    uint32_t keep;          /* WP_KEEP_ bits */
    uint32_t is_for_mirror; /* it is queued or uploading */
} wp_wish;

const wp_wish *wp_wish_find(const wp_buffer *wishes, uint64_t commit);

/* Replaces `joint` with those of all nodes' wishes that this one must heed: for what its decided
 * `catalog` lets go, and for what may not go early to make room. A failure leaves it as it was. */
wp_status wp_wishes_join(const wp_texts *all, const wp_catalog *catalog, wp_buffer *joint,
                         wp_error *error);

#endif
