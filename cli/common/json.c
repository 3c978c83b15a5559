/* Jansson values for what JSON itself cannot hold: NaN, and text that is not UTF-8. */
#include "common/frame.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

static bool printed;

json_t *cli_json_add(json_t *parent, const char *key, json_t *value) {
    int result = 0;
    if (key == NULL) {
        result = json_array_append_new(parent, value);
    } else {
        char *mended = cli_escape(key, strlen(key), false);
        result = json_object_set_new_nocheck(parent, mended, value);
        free(mended);
    }
    if (result != 0) {
        cli_out_of_memory();
    }
    return value;
}

json_t *cli_json_data(const char *text, size_t size_bytes) {
    json_t *value = json_stringn(text, size_bytes);
    if (value == NULL) {
        char *mended = cli_escape(text, size_bytes, false);
        value = json_string_nocheck(mended);
        free(mended);
    }
    return value;
}

json_t *cli_json_text(const char *text) {
    return text == NULL ? json_null() : cli_json_data(text, strlen(text));
}

json_t *cli_json_real(double value) {
    if (isfinite(value)) {
        return json_real(value);
    }
    return json_string(isnan(value) ? "NaN" : value > 0 ? "Infinity" : "-Infinity");
}

json_t *cli_json_count(uint64_t value) {
    return value <= INT64_MAX ? json_integer((json_int_t)value) : json_real((double)value);
}

json_t *cli_json_shape(const int64_t *shape, int ndim) {
    json_t *list = json_array();
    for (int i = 0; i < ndim; i++) {
        cli_json_add(list, NULL, json_integer(shape[i]));
    }
    return list;
}

void cli_json_print(json_t *root) {
    cli_progress_erase();
    /* As ASCII, because JSON lets C1 controls through and terminals obey them. */
    if (json_dumpf(root, stdout, JSON_INDENT(2) | JSON_ENSURE_ASCII) != 0 && !ferror(stdout)) {
        cli_out_of_memory();
    }
    putchar('\n');
    json_decref(root);
    printed = true;
}

bool cli_json_was_printed(void) {
    return printed;
}
