#include "source/step.h"

#include "base/checked.h"
#include "os/path.h"
#include "source/reader.h"

#include <ctype.h>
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

/* The number that ends a name, or that only an extension follows. */
static int64_t last_number(const char *text) {
    text += strspn(text, "-_=");
    size_t length = strspn(text, "0123456789");
    bool ends = !text[length] || (text[length] == '.' && isalpha((unsigned char)text[length + 1]));
    return length <= 18 && ends ? strtoll(text, NULL, 10) : 0;
}

/* As in "step-500", "global_step_500" and "epoch=0-step=500.ckpt". */
static int64_t stated_step(const char *name) {
    int64_t step = 0;
    for (const char *at = strstr(name, "step"); at; at = strstr(at + 1, "step")) {
        step = last_number(at + strlen("step"));
    }
    return step;
}

/* As in "checkpoint-500" and "500". The number in "epoch_3" or "run_2" is no step. */
static int64_t likely_step(const char *name) {
    static const char *const leads[] = {"", "checkpoint", "ckpt", "iter"};
    int64_t step = 0;
    for (size_t i = 0; !step && i < WP_COUNT(leads); i++) {
        size_t length = strlen(leads[i]);
        step = strncmp(name, leads[i], length) == 0 ? last_number(name + length) : 0;
    }
    return step;
}

/* The path may be that of a file in the folder, or a link such as "latest". */
static int64_t step_in_path(const char *path, int64_t (*step_in_name)(const char *)) {
    wp_path folder;
    wp_path real;
    if (wp_path_is_file(path)) {
        wp_path_parent(&folder, path);
        path = folder.text;
    }
    int64_t step = step_in_name(wp_path_name(path));
    return !step && realpath(path, real.text) ? step_in_name(wp_path_name(real.text)) : step;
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
    int64_t named = step_in_path(wp_reader_path(reader), stated_step);
    /* Another object's counter, such as an average's, starts later or moves more slowly. */
    step = named && !(step && agree) ? named : step;
    return step ? step : step_in_path(wp_reader_path(reader), likely_step);
}
