/* A file that is one pickle, of any protocol. MXNet's .states file is one: an optimizer's states,
 * or the tuple (states, optimizer). */
#include "base/error.h"
#include "source/common/sniff.h"
#include "source/pickle/tree.h"

#include <inttypes.h>
#include <string.h>

/* Early releases pickled the optimizer with a copy of every weight and gradient, in `param_dict`.
 * Later ones leave that out, and so does this reader. */
static void drop_parameters(const wp_value *optimizer) {
    wp_value *parameters =
        wp_value_is_mxnet(optimizer) ? wp_value_get(optimizer->object->state, "param_dict") : NULL;
    if (wp_value_is(parameters, WP_VALUE_DICT)) {
        parameters->list.count = 0;
    }
}

static wp_status read_file(wp_foreign *source, const char *path, wp_error *error) {
    WP_TRY(wp_foreign_open_file(source, path, error));
    wp_pickle pickle = {.path = source->file.path, .arena = &source->arena};
    wp_byte_cursor cursor = {source->file, .error = error};
    wp_value *root = NULL;
    WP_TRY(wp_pickle_parse(&pickle, &cursor, &root));
    if (cursor.position < cursor.region.size) {
        return WP_FAIL(error, WP_UNSUPPORTED,
                       "%s is not one pickle: %" PRIu64 " more bytes follow the first.",
                       source->file.path, cursor.region.size - cursor.position);
    }
    source->base.format = pickle.names_mxnet ? "mxnet-states" : "pickle";
    drop_parameters(wp_value_at(root, 1));
    return wp_pickle_to_tree(source, &pickle, root, wp_foreign_new_tree(source), error);
}

static bool recognise(const wp_sample *file) {
    const char *head = file->head;
    if (head[0] == '\x80') {
        return head[1] >= 2 && head[1] <= 5;
    }
    /* Protocols 0 and 1 have no header: look for the start of a container, and for STOP. */
    bool opens = (head[0] == '(' && head[1] && strchr("(dl}]", head[1]) &&
                  (head[2] == 'p' || head[2] == 'q' || head[2] == 'd')) ||
                 ((head[0] == '}' || head[0] == ']') && head[1] == 'q') ||
                 wp_sample_has(file, 0, WP_MAGIC("ccollections\n")) ||
                 wp_sample_has(file, 0, WP_MAGIC("ccopy_reg\n"));
    return opens && file->tail >> 56U == '.';
}

const wp_file_format wp_pickle_format = {"pickle",
                                         .abilities = WP_HOLDS_VALUES,
                                         .endings = {".states"},
                                         .recognise = recognise,
                                         .read = read_file,
                                         .unpickle = wp_convert_standard};
