/* A .states file: one pickle, of an optimizer's states or of the tuple (states, optimizer). */
#include "source/mxnet.h"

#include "base/error.h"
#include "source/mxnet_array.h"
#include "source/pickle_tree.h"

#include <inttypes.h>
#include <string.h>

static bool is_mxnet_object(const wp_value *value) {
    return wp_value_is(value, WP_VALUE_OBJECT) &&
           strncmp(wp_value_name(value), "mxnet.", strlen("mxnet.")) == 0;
}

/* Every class of array has the state {"handle": the array's record}. */
wp_status wp_convert_mxnet(wp_walk *walk, wp_value *value, wp_node **out) {
    if (!is_mxnet_object(value) || wp_value_pairs(value->object->state)->count != 2) {
        return WP_OK;
    }
    const wp_value *handle = wp_value_get(value->object->state, "handle");
    wp_scanner scanner = {0};
    if (!wp_value_is(handle, WP_VALUE_BYTES) ||
        !wp_value_region(walk->pickle, handle, &scanner.region)) {
        return WP_OK;
    }
    /* Reading the header costs as much as many plain values, and a sparse array is many nodes. */
    WP_TRY(wp_walk_spend(walk, 8, 0));
    return wp_mxnet_array_read(walk->source, &scanner, out, walk->error);
}

/* Early releases pickled the optimizer with a copy of every weight and gradient, in `param_dict`.
 * Later ones leave that out, and so does this reader. */
static void drop_parameters(const wp_value *optimizer) {
    wp_value *parameters =
        is_mxnet_object(optimizer) ? wp_value_get(optimizer->object->state, "param_dict") : NULL;
    if (wp_value_is(parameters, WP_VALUE_DICT)) {
        parameters->list.count = 0;
    }
}

static wp_status parse(wp_strided_source *source, wp_error *error) {
    wp_pickle pickle = {.path = source->path, .arena = &source->arena};
    wp_scanner scanner = {.region = wp_region_of_file(&source->file)};
    wp_value *root = NULL;
    WP_TRY(wp_pickle_parse(&pickle, &scanner, &root, error));
    if (scanner.position < scanner.region.size) {
        return WP_FAIL(error, WP_UNSUPPORTED,
                       "%s is not one pickle: %" PRIu64 " more bytes follow the first.",
                       source->path, scanner.region.size - scanner.position);
    }
    source->base.format = pickle.names_mxnet ? "mxnet-states" : "pickle";
    drop_parameters(wp_value_at(root, 1));
    return wp_pickle_to_tree(source, &pickle, root, error);
}

wp_status wp_mxnet_states_open(const char *path, wp_source **out, wp_error *error) {
    return wp_strided_source_open(path, "pickle", parse, out, error);
}
