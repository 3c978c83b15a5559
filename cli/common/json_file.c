/* A JSON file beside a model, such as the Trainer's state, as a reader of its values. */
#include "common/folder.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>

enum { MAX_BYTES = 256 << 20, MAX_VALUES = 10000000, LONGEST_INTEGER = 18 };

static wp_status load(const char *path, char **text, size_t *size, wp_error *error) {
    struct stat facts;
    bool exists = stat(path, &facts) == 0;
    if (exists && (!S_ISREG(facts.st_mode) || facts.st_size > MAX_BYTES)) {
        return wp_error_set(error, WP_UNSUPPORTED,
                            "%s is not a plain file within the limit of 256 MiB for JSON.", path);
    }
    FILE *file = exists ? fopen(path, "rb") : NULL;
    if (file != NULL) {
        *text = cli_allocate((size_t)facts.st_size + 1, 1);
        *size = fread(*text, 1, (size_t)facts.st_size, file);
    }
    wp_status status =
        file != NULL && !ferror(file)
            ? WP_OK
            : wp_error_set(error, WP_STORAGE, "Could not read %s: %s.", path, strerror(errno));
    if (file != NULL) {
        fclose(file);
    }
    return status;
}

/* Copies a string. An escape that jansson may refuse, a NUL or a surrogate, is kept as its text. */
static const char *copy_string(const char *at, char **out) {
    do {
        if (*at == '\\' && at[1] != '\0') {
            bool is_surrogate = strncasecmp(at, "\\ud", 3) == 0 && at[3] >= '8';
            if (is_surrogate || strncmp(at, "\\u0000", 6) == 0) {
                *(*out)++ = '\\';
            }
            *(*out)++ = *at++;
        }
        *(*out)++ = *at++;
    } while (*at != '\0' && *at != '"');
    if (*at == '"') {
        *(*out)++ = *at++;
    }
    return at;
}

static bool needs_quotes(const char *word, size_t length) {
    size_t sign = *word == '-';
    if (strspn(word + sign, "0123456789") == length - sign) {
        return length - sign > LONGEST_INTEGER;
    }
    return (length == 3 && strncmp(word, "NaN", 3) == 0) ||
           (length - sign == 8 && strncmp(word + sign, "Infinity", 8) == 0);
}

/* Rewrites Python's dialect as strict JSON, which is at most twice as long. A NUL ends it. */
static char *make_strict(const char *at, size_t size, size_t *value_count) {
    char *strict = cli_allocate(2 * size + 1, 1);
    char *out = strict;
    at += strncmp(at, "\xef\xbb\xbf", 3) == 0 ? 3 : 0;
    while (*at != '\0') {
        size_t length = strcspn(at, "\"[]{},: \t\r\n");
        if (*at == '"') {
            at = copy_string(at, &out);
        } else if (length > 0) {
            const char *quote = needs_quotes(at, length) ? "\"" : "";
            out += sprintf(out, "%s%.*s%s", quote, (int)length, at, quote);
            at += length;
        } else {
            *value_count += *at == ',' || *at == '[' || *at == '{';
            *out++ = *at++;
        }
    }
    return strict;
}

static wp_node *new_node(const json_t *value) {
    switch (json_typeof(value)) {
    case JSON_OBJECT:
        return wp_node_new(WP_DICT);
    case JSON_ARRAY:
        return wp_node_new(WP_LIST);
    case JSON_STRING:
        return wp_node_new_text(json_string_value(value));
    case JSON_INTEGER:
        return wp_node_new_integer(json_integer_value(value));
    case JSON_REAL:
        return wp_node_new_real(json_real_value(value));
    case JSON_NULL:
        return wp_node_new(WP_NONE);
    default:
        return wp_node_new_flag(json_is_true(value));
    }
}

/* NULL after a failure. */
static wp_node *convert(json_t *value, wp_error *error) {
    wp_node *node = new_node(value);
    bool good = node != NULL;
    for (size_t i = 0; good && i < json_array_size(value); i++) {
        wp_node *child = convert(json_array_get(value, i), error);
        good = child != NULL && wp_node_append(node, child, error) == WP_OK;
    }
    for (void *at = json_object_iter(value); good && at; at = json_object_iter_next(value, at)) {
        wp_node *child = convert(json_object_iter_value(at), error);
        good = child != NULL && wp_node_put(node, json_object_iter_key(at), child, error) == WP_OK;
    }
    if (!good) {
        wp_node_free(node);
    }
    return good ? node : NULL;
}

/* A log of metrics often has a value on each line. Those become a list. */
static json_t *load_values(const char *text, json_error_t *problem) {
    json_t *root = json_loads(text, JSON_DECODE_ANY, problem);
    if (root != NULL || json_error_code(problem) != json_error_end_of_input_expected) {
        return root;
    }
    root = json_array();
    for (text += strspn(text, " \t\r\n"); *text != '\0'; text += strspn(text, " \t\r\n")) {
        size_t length = strcspn(text, "\n");
        if (json_array_append_new(root, json_loadb(text, length, 0, problem)) != 0) {
            json_decref(root);
            return NULL;
        }
        text += length;
    }
    return root;
}

static wp_status parse(const char *path, const char *text, size_t size, json_t **out,
                       wp_error *error) {
    size_t value_count = 0;
    json_error_t problem;
    char *strict = make_strict(text, size, &value_count);
    *out = value_count <= MAX_VALUES ? load_values(strict, &problem) : NULL;
    free(strict);
    if (value_count > MAX_VALUES) {
        return wp_error_set(error, WP_UNSUPPORTED, "%s is over the limit of %d JSON values.", path,
                            MAX_VALUES);
    }
    if (*out == NULL || strlen(text) < size) {
        return wp_error_set(error, WP_CORRUPT, "%s is truncated or damaged: it is not JSON (%s).",
                            path, *out == NULL ? problem.text : "it holds a zero byte");
    }
    return WP_OK;
}

wp_status cli_json_file_open(const char *path, wp_reader **out, wp_error *error) {
    char *text = NULL;
    size_t size = 0;
    json_t *root = NULL;
    wp_status status = load(path, &text, &size, error);
    if (status == WP_OK && text != NULL) {
        status = parse(path, text, size, &root, error);
    }
    free(text);
    if (status == WP_OK && root != NULL) {
        wp_error_set(error, WP_STORAGE, "Out of memory while reading %s.", path);
        wp_node *tree = convert(root, error);
        status = tree != NULL ? wp_reader_wrap(tree, path, out, error) : error->status;
    }
    json_decref(root);
    return status;
}
