#include "run/registry.h"

#include "base/error.h"
#include "format/json.h"
#include "format/tree.h"
#include "names/rules.h"

#include <stdlib.h>

enum { LARGEST_CLUE_BYTES = 8192 };

typedef struct wp_registered {
    const char *name;
    wp_kind kind;
    wp_node *tensor;
    void *data;
    size_t size_bytes;
    /* During a restore. */
    const wp_node *stored;
    bool kept;
} registered;

static wp_status add(wp_registry *registry, const char *name, registered item, wp_error *error) {
    if (!name || !*name || !wp_utf8_is_valid(name, strlen(name)) ||
        strcmp(name, "__metadata__") == 0) {
        return WP_FAIL(error, WP_INVALID, "State needs a name in UTF-8, other than __metadata__.");
    }
    if (wp_table_get(&registry->by_name, name, strlen(name)) != WP_ABSENT) {
        return WP_FAIL(error, WP_INVALID, "%s is registered twice.", name);
    }
    item.name = wp_arena_text(&registry->arena, name);
    WP_TRY(item.name ? WP_OK : WP_OUT_OF_MEMORY(error));
    WP_TRY(WP_RESERVE(registry->items, registry->capacity, registry->count + 1, error));
    WP_TRY(wp_table_add(&registry->by_name, item.name, strlen(name), registry->count, NULL, error));
    wp_clue clue = item.kind == WP_TENSOR ? WP_CLUE_NONE : wp_clue_of(name);
    /* Any other real may carry rounding noise. */
    bool repeats = item.kind == WP_REAL ? clue == WP_CLUE_RATE
                                        : clue != WP_CLUE_NONE && clue != WP_CLUE_MEASUREMENT;
    if (repeats && item.size_bytes <= LARGEST_CLUE_BYTES &&
        registry->clue_count < WP_REGISTERED_CLUES) {
        registry->clues[registry->clue_count++] = registry->count;
    }
    registry->items[registry->count++] = item;
    return WP_OK;
}

wp_status wp_registry_add_tensor(wp_registry *registry, const char *name, const wp_tensor *tensor,
                                 wp_error *error) {
    wp_node *node = NULL;
    wp_status status = wp_node_new_tensor(tensor, &node, error);
    if (status != WP_OK) {
        wp_error_prepend(error, "%s: ", name ? name : "");
        return status;
    }
    status = add(registry, name, (registered){.kind = WP_TENSOR, .tensor = node}, error);
    if (status != WP_OK) {
        wp_node_free(node);
    }
    return status;
}

wp_status wp_registry_add_value(wp_registry *registry, const char *name, wp_kind kind, void *data,
                                size_t size_bytes, wp_error *error) {
    if (!data) {
        return WP_FAIL(error, WP_INVALID, "The address of %s is NULL.", name ? name : "a value");
    }
    return add(registry, name, (registered){.kind = kind, .data = data, .size_bytes = size_bytes},
               error);
}

static wp_status capture_one(const registered *item, wp_node *root, wp_error *error) {
    wp_node *node = NULL;
    if (item->kind == WP_TENSOR) {
        WP_TRY(wp_node_copy(item->tensor, &node, error));
    } else if (item->kind == WP_INTEGER) {
        node = wp_node_new_integer(*(const int64_t *)item->data);
    } else if (item->kind == WP_REAL) {
        node = wp_node_new_real(*(const double *)item->data);
    } else {
        node = wp_node_new_data(WP_BYTES, item->data, item->size_bytes);
    }
    return wp_node_put(root, item->name, node, error);
}

wp_status wp_registry_capture(void *context, wp_node **tree, wp_error *error) {
    const wp_registry *registry = context;
    *tree = wp_node_new(WP_DICT);
    wp_status status = *tree ? WP_OK : WP_OUT_OF_MEMORY(error);
    for (size_t i = 0; status == WP_OK && i < registry->count; i++) {
        status = capture_one(&registry->items[i], *tree, error);
    }
    return status;
}

size_t wp_registry_fingerprint(const wp_registry *registry, wp_metric out[WP_REGISTERED_CLUES]) {
    for (size_t i = 0; i < registry->clue_count; i++) {
        const registered *item = &registry->items[registry->clues[i]];
        uint32_t hash = 0;
        memcpy(&hash, wp_hash_bytes(item->data, item->size_bytes).bytes, sizeof hash);
        out[i] =
            (wp_metric){item->name, item->kind == WP_REAL ? *(const double *)item->data : hash};
    }
    return registry->clue_count;
}

wp_status wp_registry_keep(wp_registry *registry, const wp_rollback *rollback, wp_error *error) {
    for (size_t i = 0; i < registry->count; i++) {
        registry->items[i].kept = false;
    }
    for (size_t k = 0; registry->count && k < rollback->keep_count; k++) {
        bool any = false;
        for (size_t i = 0; i < registry->count; i++) {
            bool takes = false;
            WP_TRY(wp_pattern_takes(rollback->keep[k], registry->items[i].name, &takes, error));
            registry->items[i].kept |= takes;
            any |= takes;
        }
        WP_TRY(any ? WP_OK
                   : WP_FAIL(error, WP_INVALID, "%s cannot be kept: no such name is registered.",
                             rollback->keep[k]));
    }
    return WP_OK;
}

typedef struct matching {
    wp_registry *registry;
    wp_reader *reader;
    wp_buffer path;
    wp_buffer problems;
    size_t problem_count;
} matching;

static void note(matching *job, const char *name, const char *problem) {
    enum { SHOWN = 10 };
    if (job->problem_count++ < SHOWN) {
        wp_buffer_printf(&job->problems, "\n  %s %s", name, problem);
    }
}

static void match_below(matching *job, const wp_node *node) {
    wp_registry *registry = job->registry;
    if (wp_node_is_container(node)) {
        for (size_t i = 0; i < node->count; i++) {
            match_below(job, node->items[i].value);
        }
        return;
    }
    wp_buffer_truncate(&job->path, 0);
    wp_node_write_path(node, &job->path);
    const char *name = node->kind == WP_TENSOR ? wp_reader_entry(job->reader, node->entry)->name
                                               : wp_buffer_string(&job->path);
    size_t at = wp_table_get(&registry->by_name, name, strlen(name));
    if (at != WP_ABSENT) {
        registry->items[at].stored = node;
    } else if (!registry->extras_allowed) {
        note(job, name, "is in the checkpoint, but is not registered");
    }
}

static wp_status match(matching *job, wp_error *error) {
    wp_registry *registry = job->registry;
    for (size_t i = 0; i < registry->count; i++) {
        registry->items[i].stored = NULL;
    }
    match_below(job, wp_reader_tree(job->reader));
    WP_TRY(wp_buffer_check(&job->path, error));
    for (size_t i = 0; i < registry->count; i++) {
        const registered *item = &registry->items[i];
        if (!item->stored) {
            note(job, item->name, "is registered, but is not in the checkpoint");
        } else if (item->stored->kind != item->kind ||
                   (item->kind == WP_BYTES && item->stored->size != item->size_bytes)) {
            note(job, item->name, "has another type or size in the checkpoint");
        }
    }
    if (job->problem_count == 0) {
        return WP_OK;
    }
    return WP_FAIL(error, WP_MISMATCH,
                   "%s does not fit this program's state in %zu name%s, so nothing was restored:%s",
                   wp_reader_path(job->reader), job->problem_count,
                   job->problem_count == 1 ? "" : "s", wp_buffer_string(&job->problems));
}

wp_status wp_registry_restore(void *context, wp_reader *reader, wp_error *error) {
    wp_status status = WP_OK;
    wp_registry *registry = context;
    matching job = {registry, reader, .problem_count = 0};
    size_t count = 0;
    wp_read *reads = calloc(registry->count + 1, sizeof *reads);
    WP_CHECK(reads ? match(&job, error) : WP_OUT_OF_MEMORY(error));
    for (size_t i = 0; i < registry->count; i++) {
        const registered *item = &registry->items[i];
        if (item->kind == WP_TENSOR && !item->kept) {
            reads[count++] = (wp_read){item->stored->entry, NULL, *item->tensor->tensor};
        }
    }
    WP_CHECK(wp_reader_read(reader, reads, count, registry->io, error));
    for (size_t i = 0; i < registry->count; i++) {
        const registered *item = &registry->items[i];
        if (item->kind != WP_TENSOR && !item->kept) {
            const void *value = &item->stored->integer; /* the bits of either scalar */
            memcpy(item->data, item->kind == WP_BYTES ? item->stored->data : value,
                   item->size_bytes);
        }
    }
done:
    free(reads);
    wp_buffer_free(&job.path);
    wp_buffer_free(&job.problems);
    return status;
}

void wp_registry_free(wp_registry *registry) {
    for (size_t i = 0; i < registry->count; i++) {
        wp_node_free(registry->items[i].tensor);
    }
    free(registry->items);
    wp_table_free(&registry->by_name);
    wp_arena_free(&registry->arena);
}
