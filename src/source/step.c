#include "source/step.h"

#include "base/checked.h"
#include "source/reader.h"

#include <stdlib.h>
#include <string.h>

static int64_t number_in(wp_reader *reader, const wp_node *node) {
    const wp_entry *entry =
        wp_node_kind(node) == WP_TENSOR ? wp_reader_entry(reader, wp_node_entry(node)) : NULL;
    int64_t stored = 0;
    int64_t number = 0;
    if (!entry) {
        return wp_node_integer(node);
    }
    bool is_number = entry->dtype != WP_OPAQUE && entry->size_bytes <= sizeof stored &&
                     entry->size_bytes == wp_dtype_bytes(entry->dtype) &&
                     wp_reader_read_bytes(reader, wp_node_entry(node), 0, &stored,
                                          entry->size_bytes, NULL) == WP_OK;
    if (is_number && (entry->dtype == WP_INT64 || entry->dtype == WP_INT32)) {
        return entry->dtype == WP_INT32 ? (int32_t)stored : stored;
    }
    double real = 0;
    if (is_number && wp_dtype_convert(entry->dtype, &stored, WP_FLOAT64, &real, 1, NULL) == WP_OK &&
        real > 0 && real < 1e18) {
        number = (int64_t)real;
    }
    return number;
}

static int64_t step_in(wp_reader *reader, const wp_node *branch) {
    static const char *const names[] = {"global_step", "step"};
    for (size_t i = 0; i < WP_COUNT(names); i++) {
        const wp_node *node = wp_node_find(branch, names[i]);
        int64_t step = node ? number_in(reader, node) : 0;
        if (step > 0) {
            return step;
        }
    }
    return 0;
}

/* As in "step-500" and "global_step_500". */
static int64_t step_in_name(const char *name) {
    const char *word = strstr(name, "step");
    const char *digits = word ? word + strlen("step") : "";
    digits += strspn(digits, "-_=");
    size_t length = strspn(digits, "0123456789");
    return length <= 18 && !digits[length] ? strtoll(digits, NULL, 10) : 0;
}

int64_t wp_reader_step(wp_reader *reader) {
    const wp_checkpoint *about = wp_reader_checkpoint(reader);
    const wp_node *root = wp_reader_tree(reader);
    int64_t step = about ? about->step : step_in(reader, root);
    if (step || strcmp(wp_reader_format(reader), wp_dcp_format.name) != 0) {
        return step;
    }
    /* There, a counter is mostly within a Stateful object, or only in the folder's name. */
    bool agree = true;
    for (size_t i = 0; i < wp_node_count(root); i++) {
        int64_t own = step_in(reader, wp_node_child(root, i));
        agree = agree && (!own || !step || own == step);
        step = own > step ? own : step;
    }
    int64_t named = step_in_name(wp_path_name(wp_reader_path(reader)));
    /* Another object's counter, such as an average's, starts later or moves more slowly. */
    return named && !(step && agree) ? named : step;
}
