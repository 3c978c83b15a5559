#include "store/node.h"

#include "base/error.h"
#include "os/file.h"
#include "store/layout.h"

wp_status wp_node_mark(const char *directory, wp_error *error) {
    static const char words[] = "This folder holds one node's part of each checkpoint.\n";
    wp_path path;
    if (wp_node_is_marked(directory)) {
        return WP_OK;
    }
    WP_TRY(wp_path_join(&path, directory, WP_NODE_MARK_NAME, error));
    WP_TRY(wp_file_store(path.text, words, sizeof words - 1, error));
    return wp_folder_sync(directory, error);
}

static bool has(const char *folder, const char *name) {
    wp_path path;
    return wp_path_join(&path, folder, name, NULL) == WP_OK && wp_path_is_file(path.text);
}

bool wp_node_is_marked(const char *directory) {
    return has(directory, WP_NODE_MARK_NAME);
}

bool wp_is_on_another_node(const char *checkpoint, const char *name) {
    wp_path_facts facts;
    wp_path directory;
    wp_path_parent(&directory, checkpoint);
    return wp_node_is_marked(directory.text) &&
           wp_path_inspect_in(checkpoint, name, &facts, NULL) == WP_OK &&
           facts.kind == WP_PATH_MISSING && has(checkpoint, WP_MANIFEST_NAME);
}

wp_status wp_explain_other_node(const char *checkpoint, const char *name, wp_error *error) {
    return WP_FAIL(
        error, WP_UNSUPPORTED,
        "%s holds only this node's part of the checkpoint, and %s is not in it. Read it "
        "from the run's mirror, or copy every node's folder of that name into one. A job "
        "resumes from it with shared=False.",
        checkpoint, name);
}

const char *wp_later_sender(const char *directory) {
    return wp_node_is_marked(directory) ? "a restart on the same nodes" : "`waypost push`";
}
