/* A folder of torch.distributed.checkpoint.
 *
 * ".metadata" is a pickle that lists the flat names, each tensor's chunks, and where in the
 * "*.distcp" files each chunk or value lies. Each such item is a whole torch.save archive, or a
 * tensor of a safetensors file that starts at the item's offset. */
#ifndef WP_SOURCE_DCP_DCP_H
#define WP_SOURCE_DCP_DCP_H

#include "source/common/foreign.h"
#include "source/pickle/pickle.h"

#define WP_DCP_METADATA_NAME ".metadata"

typedef struct wp_dcp_item {
    const char *name;
    wp_region file;
    uint64_t offset;
    uint64_t size_bytes;
    bool checked;
} wp_dcp_item;

typedef struct wp_dcp_chunk {
    wp_dcp_item *item;
    const int64_t *start;
    const int64_t *shape;
} wp_dcp_chunk;

/* A job of many ranks leaves a million items, so only the latest that was read stays open. */
typedef struct wp_dcp {
    wp_foreign *source;
    const char *path; /* of the metadata */
    wp_dcp_item *items;
    size_t item_count;
    wp_foreign *open;
    const wp_dcp_item *open_item;
} wp_dcp;

/* ---- items.c --------------------------------------------------------------------------------- */

/* A source of its own for the item, whose tree is its content. */
wp_status wp_dcp_item_open(const wp_dcp *folder, const wp_dcp_item *item, wp_foreign **out,
                           wp_error *error);
/* Checks the items that no read has checked. */
wp_status wp_dcp_verify(wp_dcp *folder, wp_error *error);

/* Makes the node of a tensor with the dtype and shape of `whole`. The chunks, none of them empty,
 * must lie in the source's arena. They are sorted, and checked to fill the tensor exactly. */
wp_status wp_dcp_tensor_new(wp_dcp *folder, const char *name, const wp_tensor *whole,
                            wp_dcp_chunk *chunks, size_t count, wp_node **out, wp_error *error);

/* ---- nesting.c: from the flat names back to the dicts and lists that were saved -------------- */

/* Starts as {.path = ...}. */
typedef struct wp_dcp_nesting {
    const char *path;
    wp_arena arena;
    wp_table by_key;
    struct wp_dcp_branch *branches;
    size_t count;
    size_t capacity;
    uint64_t gap_count;
} wp_dcp_nesting;

/* Puts `node` where the keys lead, which are texts and list positions. Takes it over. */
wp_status wp_dcp_nest(wp_dcp_nesting *nesting, wp_value *const *keys, size_t key_count,
                      wp_node *node, wp_error *error);
wp_status wp_dcp_nesting_finish(wp_dcp_nesting *nesting, wp_node **out, wp_error *error);
void wp_dcp_nesting_free(wp_dcp_nesting *nesting);

#endif
