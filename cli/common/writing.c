#include "common/writing.h"

json_t *cli_writing_begin(const cli_call *call, const char *path) {
    json_t *root = cli_has(call, "--json") ? json_object() : NULL;
    if (root) {
        cli_json_add(root, "path", cli_json_text(path));
        cli_json_add(root, "warnings", json_array());
    }
    return root;
}

void cli_writing_message(void *context, wp_level level, const char *message) {
    json_t *root = context;
    if (root && level == WP_INFO) {
        cli_json_add(root, "summary", cli_json_text(message));
    } else if (root) {
        cli_json_add(json_object_get(root, "warnings"), NULL, cli_json_text(message));
    } else if (level == WP_INFO) {
        cli_line(CLI_PLAIN, "%s", message);
    } else {
        cli_note("%s", message);
    }
}

cli_exit cli_writing_end(json_t *root, wp_status status, const wp_error *error) {
    if (status != WP_OK) {
        json_decref(root);
        return cli_fail(error);
    }
    if (root) {
        cli_json_print(root);
    }
    return CLI_FINE;
}
