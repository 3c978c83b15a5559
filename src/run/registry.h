/* The state of a run that is a fixed set of named tensors and values. */
#ifndef WP_RUN_REGISTRY_H
#define WP_RUN_REGISTRY_H

#include "base/buffer.h"
#include "base/table.h"

enum { WP_REGISTERED_CLUES = 8 };

/* Starts as {0}. */
typedef struct wp_registry {
    struct wp_registered *items;
    size_t count;
    size_t capacity;
    wp_table by_name;
    wp_arena arena;
    const wp_io *io;
    size_t clues[WP_REGISTERED_CLUES]; /* the items that make up a step's fingerprint */
    size_t clue_count;
    bool extras_allowed; /* a checkpoint may hold more than is registered */
} wp_registry;

wp_status wp_registry_add_tensor(wp_registry *registry, const char *name, const wp_tensor *tensor,
                                 wp_error *error);
/* `kind` is WP_INTEGER, WP_REAL or WP_BYTES. */
wp_status wp_registry_add_value(wp_registry *registry, const char *name, wp_kind kind, void *data,
                                size_t size_bytes, wp_error *error);

size_t wp_registry_fingerprint(const wp_registry *registry, wp_metric out[WP_REGISTERED_CLUES]);
/* Marks what the next restore leaves alone. */
wp_status wp_registry_keep(wp_registry *registry, const wp_rollback *rollback, wp_error *error);

/* The callbacks of a wp_state whose context is the registry. */
wp_status wp_registry_capture(void *context, wp_node **tree, wp_error *error);
wp_status wp_registry_restore(void *context, wp_reader *reader, wp_error *error);

void wp_registry_free(wp_registry *registry);

#endif
