#include "format/part_search.h"

#include "base/error.h"

static wp_status add_lacking(const json_t *node, const wp_table *held, wp_table *out,
                             wp_error *error) {
    const char *name = json_string_value(json_object_get(node, "tensor"));
    const char *key = NULL;
    json_t *member = NULL;
    if (name && wp_table_get(held, name, strlen(name)) == WP_ABSENT) {
        wp_buffer quoted = {0};
        wp_json_write_string(&quoted, name);
        wp_status status = wp_buffer_check(&quoted, error);
        status = status == WP_OK
                     ? wp_table_add_copy(out, quoted.data + 1, quoted.size - 2, 0, NULL, error)
                     : status;
        wp_buffer_free(&quoted);
        return status;
    }
    json_object_foreach((json_t *)node, key, member) {
        WP_TRY(add_lacking(member, held, out, error));
    }
    for (size_t i = 0; i < json_array_size(node); i++) {
        WP_TRY(add_lacking(json_array_get(node, i), held, out, error));
    }
    return WP_OK;
}

wp_status wp_part_search_begin(const wp_manifest *manifest, wp_table *out, wp_error *error) {
    wp_status status = WP_OK;
    wp_table held = {0};
    *out = (wp_table){0};
    for (size_t f = 0; f < manifest->summary.file_count; f++) {
        for (size_t i = 0; i < manifest->files[f].piece_count; i++) {
            const char *name = manifest->files[f].pieces[i].name;
            WP_CHECK(wp_table_add(&held, name, strlen(name), 0, NULL, error));
        }
    }
    status = add_lacking(manifest->tree, &held, out, error);
done:
    wp_table_free(&held);
    return status;
}

bool wp_part_search_finds(const wp_table *lacking, const char *line, const char *end) {
    static const char opening[] = "{\"name\":\"";
    while (lacking->count &&
           (line = memmem(line, (size_t)(end - line), opening, strlen(opening)))) {
        line += strlen(opening);
        const char *quote = memchr(line, '"', (size_t)(end - line));
        if (quote && wp_table_get(lacking, line, (size_t)(quote - line)) != WP_ABSENT) {
            return true;
        }
    }
    return false;
}
