/* A pickled torch.nn.Module, of any class, becomes the dict that its state_dict() would return. */
#include "source/torch/torch.h"

#include "base/error.h"

#include <string.h>

typedef struct module {
    const wp_value *parameters;
    const wp_value *buffers;
    const wp_value *children;
    const wp_value *transient; /* the names of buffers that are not saved; may be NULL */
} module;

typedef struct flattening {
    wp_walk *walk;
    wp_walk_dict dict;
    wp_buffer name;
} flattening;

/* Leaves `out->children` NULL if the value is not a module. */
static wp_status read_module(wp_walk *walk, const wp_value *value, module *out) {
    const wp_value *state = value->kind == WP_VALUE_OBJECT ? value->object->state : NULL;
    *out = (module){.parameters = wp_value_get(state, "_parameters")};
    out->buffers = out->parameters ? wp_value_get(state, "_buffers") : NULL;
    out->children = out->buffers ? wp_value_get(state, "_modules") : NULL;
    out->transient = out->children ? wp_value_get(state, "_non_persistent_buffers_set") : NULL;
    return wp_walk_spend(walk, wp_value_pairs(state)->count / 8, 0);
}

static wp_status extend_name(flattening *job, size_t prefix_bytes, const wp_value *key) {
    const char *part = wp_value_text(key);
    if (!*part) {
        return WP_PICKLE_MALFORMED(job->walk->pickle, "a module", job->walk->error);
    }
    wp_buffer_truncate(&job->name, prefix_bytes);
    wp_buffer_text(&job->name, part);
    WP_TRY(wp_walk_spend(job->walk, 1, 0));
    return wp_buffer_check(&job->name, job->walk->error);
}

static wp_status put_tensors(flattening *job, size_t prefix_bytes, const wp_value *tensors,
                             const wp_value *left_out) {
    wp_status status = WP_OK;
    wp_table skipped = {0};
    size_t left_out_count = left_out && left_out->kind == WP_VALUE_SET ? left_out->list.count : 0;
    for (size_t i = 0; i < left_out_count; i++) {
        const char *key = wp_value_text(left_out->list.items[i]);
        WP_CHECK(wp_walk_spend(job->walk, 1, 0));
        WP_CHECK(wp_table_add(&skipped, key, strlen(key), i, NULL, job->walk->error));
    }
    const wp_values *pairs = wp_value_pairs(tensors);
    for (size_t i = 0; i < pairs->count; i += 2) {
        const char *key = wp_value_text(pairs->items[i]);
        WP_CHECK(extend_name(job, prefix_bytes, pairs->items[i]));
        if (pairs->items[i + 1]->kind != WP_VALUE_NONE &&
            wp_table_get(&skipped, key, strlen(key)) == WP_ABSENT) {
            WP_CHECK(wp_walk_put(job->walk, &job->dict, job->name.data, pairs->items[i + 1]));
        }
    }
done:
    wp_table_free(&skipped);
    return status;
}

static wp_status flatten(flattening *job, const module *parts) {
    size_t prefix_bytes = job->name.size;
    WP_TRY(put_tensors(job, prefix_bytes, parts->parameters, NULL));
    WP_TRY(put_tensors(job, prefix_bytes, parts->buffers, parts->transient));
    const wp_values *children = wp_value_pairs(parts->children);
    for (size_t i = 0; i < children->count; i += 2) {
        wp_value *child = children->items[i + 1];
        module inner;
        WP_TRY(extend_name(job, prefix_bytes, children->items[i]));
        WP_TRY(read_module(job->walk, child, &inner));
        if (inner.children && !child->entered) {
            wp_buffer_text(&job->name, ".");
            WP_TRY(wp_walk_descend(job->walk));
            child->entered = true;
            WP_TRY(flatten(job, &inner));
            child->entered = false;
            job->walk->depth--;
        } else if (child->kind != WP_VALUE_NONE) {
            /* Some modules, such as the quantised ones, pickle a state of their own making. */
            WP_TRY(wp_walk_put(job->walk, &job->dict, job->name.data, child));
        }
    }
    return WP_OK;
}

wp_status wp_convert_module(wp_walk *walk, wp_value *value, wp_node **out) {
    module parts;
    WP_TRY(read_module(walk, value, &parts));
    if (!parts.children) {
        return WP_OK;
    }
    WP_TRY(wp_walk_tagged(walk, wp_node_new(WP_DICT), "OrderedDict", out));
    flattening job = {.walk = walk, .dict = {.node = *out}};
    wp_status status = flatten(&job, &parts);
    wp_walk_dict_finish(&job.dict);
    wp_buffer_free(&job.name);
    return status;
}
