/* Making the values of a pickle, and looking into them. */
#include "source/pickle/build.h"

#include "base/error.h"

#include <string.h>

static wp_status allocate(wp_pickle *pickle, uint64_t size, void *out, wp_error *error) {
    pickle->held_bytes += size;
    if (pickle->held_bytes > WP_PICKLE_MAX_BYTES << pickle->doublings) {
        return WP_FAIL(error, WP_UNSUPPORTED,
                       "%s has a pickle that needs more than the limit of %u GiB of memory.",
                       pickle->path, 1U << pickle->doublings);
    }
    void *memory = wp_arena_allocate(pickle->arena, size, 1);
    memcpy(out, (void *)&memory, sizeof memory);
    return memory ? WP_OK : WP_OUT_OF_MEMORY(error);
}

wp_status wp_value_new(wp_pickle *pickle, wp_value_kind kind, wp_value **out, wp_error *error) {
    WP_TRY(allocate(pickle, sizeof **out, (void *)out, error));
    (*out)->kind = kind;
    return WP_OK;
}

wp_status wp_value_new_string(wp_pickle *pickle, wp_value_kind kind, const void *data, size_t size,
                              wp_value **out, wp_error *error) {
    char *copy = NULL;
    WP_TRY(allocate(pickle, size + 1, (void *)&copy, error));
    WP_TRY(wp_value_new(pickle, kind, out, error));
    (*out)->data = size ? memcpy(copy, data, size) : copy;
    (*out)->size = size;
    return WP_OK;
}

wp_status wp_value_new_stored(wp_pickle *pickle, wp_value_kind kind, const wp_region *stored,
                              wp_value **out, wp_error *error) {
    wp_region *copy = NULL;
    WP_TRY(allocate(pickle, sizeof *copy, (void *)&copy, error));
    WP_TRY(wp_value_new(pickle, kind, out, error));
    *copy = *stored;
    (*out)->stored = copy;
    (*out)->size = stored->size;
    return WP_OK;
}

wp_status wp_value_new_object(wp_pickle *pickle, wp_value *callable, wp_value *args, wp_value **out,
                              wp_error *error) {
    wp_object *object = NULL;
    WP_TRY(allocate(pickle, sizeof *object, (void *)&object, error));
    WP_TRY(wp_value_new(pickle, WP_VALUE_OBJECT, out, error));
    *object = (wp_object){.callable = callable, .args = args};
    (*out)->object = object;
    return WP_OK;
}

wp_status wp_values_extend(wp_pickle *pickle, wp_values *list, wp_value *const *items, size_t count,
                           wp_error *error) {
    if (count == 0) {
        return WP_OK;
    }
    if (count > list->capacity - list->count) {
        uint64_t capacity = wp_max(list->count + count, (uint64_t)list->capacity * 2);
        wp_value **grown = NULL;
        WP_TRY(allocate(pickle, capacity * sizeof *grown, (void *)&grown, error));
        if (list->count) {
            memcpy((void *)grown, (void *)list->items, list->count * sizeof *grown);
        }
        list->items = grown;
        list->capacity = (uint32_t)capacity;
    }
    memcpy((void *)(list->items + list->count), (const void *)items, count * sizeof *items);
    list->count += (uint32_t)count;
    return WP_OK;
}

size_t wp_value_length(const wp_value *sequence) {
    return wp_value_is(sequence, WP_VALUE_LIST) || wp_value_is(sequence, WP_VALUE_TUPLE)
               ? sequence->list.count
               : 0;
}

wp_value *wp_value_at(const wp_value *sequence, size_t index) {
    return index < wp_value_length(sequence) ? sequence->list.items[index] : NULL;
}

const char *wp_value_text(const wp_value *value) {
    bool text = wp_value_is(value, WP_VALUE_TEXT) || wp_value_is(value, WP_VALUE_OLD_STRING);
    return text && value->data && value->size <= WP_PICKLE_SHORT_BYTES ? value->data : "";
}

const char *wp_value_name(const wp_value *value) {
    if (wp_value_is(value, WP_VALUE_OBJECT)) {
        value = value->object->callable;
    }
    return wp_value_is(value, WP_VALUE_GLOBAL) ? value->data : "";
}

const wp_values *wp_value_pairs(const wp_value *value) {
    static const wp_values none;
    if (wp_value_is(value, WP_VALUE_OBJECT)) {
        return &value->object->pairs;
    }
    return wp_value_is(value, WP_VALUE_DICT) ? &value->list : &none;
}

wp_value *wp_value_get(const wp_value *dict, const char *key) {
    const wp_values *pairs = wp_value_pairs(dict);
    for (size_t i = 0; i < pairs->count; i += 2) {
        if (strcmp(wp_value_text(pairs->items[i]), key) == 0) {
            return pairs->items[i + 1];
        }
    }
    return NULL;
}

bool wp_value_size(const wp_value *value, uint64_t *size) {
    if (!wp_value_is(value, WP_VALUE_INTEGER) || value->integer < 0) {
        return false;
    }
    *size = (uint64_t)value->integer;
    return true;
}

bool wp_value_dims(const wp_value *value, int *ndim, int64_t *dims) {
    if (wp_value_is(value, WP_VALUE_OBJECT) && strcmp(wp_value_name(value), "torch.Size") == 0) {
        value = wp_value_at(value->object->args, 0);
    }
    size_t count = wp_value_length(value);
    if ((!count && !wp_value_is(value, WP_VALUE_TUPLE)) || count > WP_MAX_DIMS) {
        return false;
    }
    for (size_t i = 0; i < count; i++) {
        uint64_t size = 0;
        if (!wp_value_size(wp_value_at(value, i), &size)) {
            return false;
        }
        dims[i] = (int64_t)size;
    }
    *ndim = (int)count;
    return true;
}

bool wp_value_region(const wp_pickle *pickle, const wp_value *value, wp_region *region) {
    if (!value || value->kind < WP_VALUE_BIG_INTEGER || value->kind > WP_VALUE_OLD_STRING) {
        return false;
    }
    *region =
        value->data ? wp_region_of_memory(pickle->path, value->data, value->size) : *value->stored;
    return true;
}
