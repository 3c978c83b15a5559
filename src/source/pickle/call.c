/* Older protocols write sets, bytes and new objects as calls. Undoing that here lets the rest of
 * the reader see one form whatever the protocol. */
#include "source/pickle/build.h"

#include "base/error.h"

#include <string.h>

/* Each leaves `out` NULL if the arguments are not those that a pickler writes. */
typedef wp_status call_fn(wp_pickle *pickle, wp_value *callable, wp_value *args, wp_value **out,
                          wp_error *error);

static bool is_latin1(const wp_value *codec) {
    return strcmp(wp_value_text(codec), "latin1") == 0 ||
           strcmp(wp_value_text(codec), "latin-1") == 0;
}

/* bytes(), bytearray(b"...") and encode("...", "latin1"). */
static wp_status call_bytes(wp_pickle *pickle, wp_value *callable, wp_value *args, wp_value **out,
                            wp_error *error) {
    (void)callable;
    wp_value *first = wp_value_at(args, 0);
    if (!first) {
        return wp_value_new_string(pickle, WP_VALUE_BYTES, "", 0, out, error);
    }
    wp_region text;
    if (first->kind == WP_VALUE_BYTES) {
        *out = first;
    } else if (first->kind == WP_VALUE_TEXT && is_latin1(wp_value_at(args, 1)) &&
               wp_value_region(pickle, first, &text)) {
        *out = first->meaning;
        if (!*out) {
            wp_region bytes;
            WP_TRY(wp_region_latin1(&text, pickle->arena, &bytes, error));
            WP_TRY(wp_value_new_stored(pickle, WP_VALUE_BYTES, &bytes, out, error));
            first->meaning = *out;
        }
    }
    return WP_OK;
}

static wp_status call_sequence(wp_pickle *pickle, wp_value *callable, wp_value *args,
                               wp_value **out, wp_error *error) {
    const wp_value *items = wp_value_at(args, 0);
    if (items && items->kind != WP_VALUE_LIST && items->kind != WP_VALUE_TUPLE) {
        return WP_OK;
    }
    bool frozen = strcmp(callable->data, "builtins.frozenset") == 0;
    WP_TRY(wp_value_new(pickle, frozen ? WP_VALUE_FROZENSET : WP_VALUE_SET, out, error));
    return items ? wp_values_extend(pickle, &(*out)->list, items->list.items, items->list.count,
                                    error)
                 : WP_OK;
}

/* An instance of `type` whose contents, if it has any, come as a dict, as a list of pairs or, for
 * the subclass of another type, as that type's value. */
static wp_status new_filled(wp_pickle *pickle, wp_value *type, wp_value *contents, bool of_pairs,
                            wp_value **out, wp_error *error) {
    wp_value *args = NULL;
    WP_TRY(wp_value_new(pickle, WP_VALUE_TUPLE, &args, error));
    WP_TRY(wp_value_new_object(pickle, type, args, out, error));
    wp_object *object = (*out)->object;
    if (!contents || contents->kind == WP_VALUE_NONE) {
        return WP_OK;
    }
    if (contents->kind == WP_VALUE_DICT || (contents->kind == WP_VALUE_LIST && !of_pairs)) {
        return wp_values_extend(pickle,
                                contents->kind == WP_VALUE_DICT ? &object->pairs : &object->items,
                                contents->list.items, contents->list.count, error);
    }
    if (contents->kind != WP_VALUE_LIST) {
        return wp_values_extend(pickle, &args->list, &contents, 1, error);
    }
    for (size_t i = 0; i < contents->list.count; i++) {
        const wp_value *pair = contents->list.items[i];
        if (wp_value_length(pair) != 2) {
            return WP_PICKLE_MALFORMED(pickle, "a dict", error);
        }
        WP_TRY(wp_values_extend(pickle, &object->pairs, pair->list.items, 2, error));
    }
    return WP_OK;
}

static wp_status call_mapping(wp_pickle *pickle, wp_value *callable, wp_value *args, wp_value **out,
                              wp_error *error) {
    return new_filled(pickle, callable, wp_value_at(args, 0), true, out, error);
}

/* _reconstructor(type, base, contents), for protocols 0 and 1. */
static wp_status call_reconstructor(wp_pickle *pickle, wp_value *callable, wp_value *args,
                                    wp_value **out, wp_error *error) {
    (void)callable;
    if (args->list.count != 3) {
        return WP_OK;
    }
    return new_filled(pickle, args->list.items[0], args->list.items[2], false, out, error);
}

/* __newobj__(type, *args), likewise. */
static wp_status call_newobj(wp_pickle *pickle, wp_value *callable, wp_value *args, wp_value **out,
                             wp_error *error) {
    (void)callable;
    if (args->list.count == 0) {
        return WP_OK;
    }
    wp_value *rest = NULL;
    WP_TRY(wp_value_new(pickle, WP_VALUE_TUPLE, &rest, error));
    WP_TRY(
        wp_values_extend(pickle, &rest->list, args->list.items + 1, args->list.count - 1, error));
    return wp_value_new_object(pickle, args->list.items[0], rest, out, error);
}

wp_status wp_pickle_call(wp_pickle *pickle, wp_value *callable, wp_value *args, wp_value **out,
                         wp_error *error) {
    static const struct {
        const char *name;
        call_fn *call;
    } calls[] = {
        {"collections.OrderedDict", call_mapping},
        {"collections.Counter", call_mapping},
        {"_codecs.encode", call_bytes},
        {"builtins.bytes", call_bytes},
        {"builtins.bytearray", call_bytes},
        {"builtins.set", call_sequence},
        {"builtins.frozenset", call_sequence},
        {"copyreg._reconstructor", call_reconstructor},
        {"copyreg.__newobj__", call_newobj},
    };
    *out = NULL;
    for (size_t i = 0; callable->kind == WP_VALUE_GLOBAL && i < WP_COUNT(calls); i++) {
        if (strcmp(callable->data, calls[i].name) == 0) {
            WP_TRY(calls[i].call(pickle, callable, args, out, error));
        }
    }
    return *out ? WP_OK : wp_value_new_object(pickle, callable, args, out, error);
}
