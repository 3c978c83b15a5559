/* Parses other tools' JSON within limits, because a parsed tree is many times its text's size. */
#include "source/common/foreign.h"

#include "base/error.h"
#include "format/json.h"

static wp_status check_extent(const char *path, const char *text, size_t size, wp_error *error) {
    size_t values = 0;
    int64_t depth = 0;
    bool quoted = false;
    for (size_t i = 0; i < size; i++) {
        char c = text[i];
        if (quoted || c == '"') {
            quoted ^= c == '"';
            i += c == '\\';
            continue;
        }
        bool opens = c == '{' || c == '[';
        depth += opens - (c == '}' || c == ']');
        values += opens || c == ',';
        if (depth > WP_MAX_DEPTH) {
            return WP_FAIL(error, WP_UNSUPPORTED, "%s nests JSON past the limit of %d levels.",
                           path, WP_MAX_DEPTH);
        }
        if (values > WP_FOREIGN_JSON_MAX_VALUES) {
            return WP_FAIL(error, WP_UNSUPPORTED, "%s is over the limit of %d JSON values.", path,
                           WP_FOREIGN_JSON_MAX_VALUES);
        }
    }
    if (depth > 0) {
        return WP_FAIL(error, WP_CORRUPT, "%s is truncated or damaged: its JSON does not end.",
                       path);
    }
    return WP_OK;
}

wp_status wp_foreign_json_parse(const char *path, const char *text, size_t size, json_t **out,
                                wp_error *error) {
    WP_TRY(check_extent(path, text, size, error));
    json_t *root = NULL;
    WP_TRY(wp_json_parse(text, size, path, &root, error));
    if (!json_is_object(root)) {
        json_decref(root);
        return WP_FAIL(error, WP_CORRUPT, "%s is damaged: its JSON is not an object.", path);
    }
    *out = root;
    return WP_OK;
}
