#include "format/splice.h"

#include "base/error.h"
#include "format/manifest.h"

#include <string.h>

typedef struct splicing {
    wp_takes_fn takes;
    void *context;
    json_t *const *tensors;
    bool numbers_objects[2]; /* each save numbers them in its own way */
    bool out_of_memory;
} splicing;

/* The [key, value] pairs of a dict, tagged or not. */
static json_t *pairs_of(const json_t *node) {
    const json_t *value = json_object_get(node, "value");
    return json_object_get(value ? value : node, "dict");
}

static const char *key_of(const json_t *pair) {
    const char *key = json_string_value(json_array_get(pair, 0));
    return key ? key : "";
}

static json_t *find(const json_t *pairs, const char *key) {
    for (size_t i = 0; i < json_array_size(pairs); i++) {
        if (strcmp(key_of(json_array_get(pairs, i)), key) == 0) {
            return json_array_get(pairs, i);
        }
    }
    return NULL;
}

/* `names` may be NULL, and then `failed` too. */
static size_t list_tensors(const json_t *node, json_t *names, bool *failed) {
    const char *name = json_string_value(json_object_get(node, "tensor"));
    const char *key = NULL;
    json_t *member = NULL;
    size_t count = name != NULL;
    if (name && names) {
        *failed |= json_object_set_new_nocheck(names, name, json_null()) != 0;
    }
    json_object_foreach((json_t *)node, key, member) {
        count += list_tensors(member, names, failed);
    }
    for (size_t i = 0; i < json_array_size(node); i++) {
        count += list_tensors(json_array_get(node, i), names, failed);
    }
    return count;
}

size_t wp_tree_count_tensors(const json_t *tree) {
    return list_tensors(tree, NULL, NULL);
}

static void note(splicing *job, const json_t *pair, int side, bool is_record) {
    const json_t *record = json_array_get(pair, 1);
    list_tensors(record, job->tensors[side], &job->out_of_memory);
    job->numbers_objects[side] |=
        is_record && (find(pairs_of(record), "made") ||
                      find(pairs_of(json_object_get(record, "detail")), "marks"));
}

static wp_status splice_pairs(splicing *job, json_t *pairs, const json_t *others, bool are_records,
                              wp_error *error) {
    for (size_t i = json_array_size(pairs); i-- > 0;) {
        const json_t *pair = json_array_get(pairs, i);
        bool takes = false;
        if (are_records || strcmp(key_of(pair), WP_ATTRIBUTES_KEY) != 0) {
            WP_TRY(job->takes(job->context, key_of(pair), &takes, error));
            takes ? (void)json_array_remove(pairs, i) : note(job, pair, 0, are_records);
        }
    }
    for (size_t i = 0; i < json_array_size(others); i++) {
        json_t *pair = json_array_get(others, i);
        bool takes = false;
        if (are_records || strcmp(key_of(pair), WP_ATTRIBUTES_KEY) != 0) {
            WP_TRY(job->takes(job->context, key_of(pair), &takes, error));
        }
        if (takes) {
            note(job, pair, 1, are_records);
            WP_TRY(json_array_append(pairs, pair) == 0 ? WP_OK : WP_OUT_OF_MEMORY(error));
        }
    }
    return WP_OK;
}

wp_status wp_tree_splice(json_t *tree, json_t *other, wp_takes_fn takes, void *context,
                         json_t *const tensors[2], wp_error *error) {
    splicing job = {takes, context, .tensors = tensors};
    json_t *pairs = pairs_of(tree);
    const json_t *other_records = find(pairs_of(other), WP_ATTRIBUTES_KEY);
    if (!pairs || !pairs_of(other)) {
        return WP_FAIL(error, WP_UNSUPPORTED, "The state is no dict of entries.");
    }
    WP_TRY(splice_pairs(&job, pairs, pairs_of(other), false, error));
    if (other_records && !find(pairs, WP_ATTRIBUTES_KEY) &&
        json_array_append_new(pairs, json_pack("[s{s[]}]", WP_ATTRIBUTES_KEY, "dict")) != 0) {
        return WP_OUT_OF_MEMORY(error);
    }
    WP_TRY(splice_pairs(&job, pairs_of(json_array_get(find(pairs, WP_ATTRIBUTES_KEY), 1)),
                        pairs_of(json_array_get(other_records, 1)), true, error));
    WP_TRY(job.out_of_memory ? WP_OUT_OF_MEMORY(error) : WP_OK);
    const char *name = NULL;
    json_t *unused = NULL;
    json_object_foreach(tensors[1], name, unused) {
        if (json_object_get(tensors[0], name)) {
            return WP_FAIL(error, WP_UNSUPPORTED,
                           "%s belongs both to an entry that is kept and to one that is not. Keep "
                           "both entries, or neither.",
                           name);
        }
    }
    return job.numbers_objects[0] && job.numbers_objects[1]
               ? WP_FAIL(error, WP_UNSUPPORTED,
                         "The kept entries may share objects with the others, which only the job "
                         "can tell. Roll back in the job, with run.restore(step, keep=...).")
               : WP_OK;
}

static wp_status trim_pairs(json_t *pairs, wp_takes_fn takes, void *context, wp_error *error) {
    for (size_t i = 0; i < json_array_size(pairs);) {
        const char *key = key_of(json_array_get(pairs, i));
        bool stays = strcmp(key, WP_ATTRIBUTES_KEY) == 0 || strcmp(key, WP_RECIPES_KEY) == 0;
        WP_TRY(stays ? WP_OK : takes(context, key, &stays, error));
        stays ? (void)i++ : (void)json_array_remove(pairs, i);
    }
    return WP_OK;
}

wp_status wp_tree_trim(json_t *tree, wp_takes_fn takes, void *context, json_t *tensors,
                       wp_error *error) {
    json_t *pairs = pairs_of(tree);
    bool failed = false;
    if (!pairs) {
        return WP_FAIL(error, WP_UNSUPPORTED, "The state is no dict of entries.");
    }
    WP_TRY(trim_pairs(pairs, takes, context, error));
    WP_TRY(trim_pairs(pairs_of(json_array_get(find(pairs, WP_ATTRIBUTES_KEY), 1)), takes, context,
                      error));
    list_tensors(tree, tensors, &failed);
    failed = failed || json_array_append_new(pairs, json_pack("[sb]", WP_TRIMMED_KEY, 1)) != 0;
    return failed ? WP_OUT_OF_MEMORY(error) : WP_OK;
}

void wp_tree_unmark_trimmed(json_t *tree) {
    json_t *pairs = pairs_of(tree);
    size_t last = json_array_size(pairs) - 1;
    if (strcmp(key_of(json_array_get(pairs, last)), WP_TRIMMED_KEY) == 0) {
        (void)json_array_remove(pairs, last);
    }
}
