/* The input is a manifest, read as each of two ranks would. */
#include "format/stored.h"
#include "support.h"

static void show(const wp_node *node) {
    char text[64];
    wp_node_path(node, text, sizeof text);
    wp_node_format(node, text, sizeof text);
    for (size_t i = 0; wp_node_kind(node) >= WP_LIST && i < wp_node_count(node); i++) {
        show(wp_node_child(node, i));
    }
}

static wp_status read_as(const wp_buffer *text, int rank, size_t most_files) {
    wp_error error = {0};
    wp_manifest manifest = {0};
    wp_stored_index index = {0};
    wp_node *tree = NULL;
    wp_node *copy = NULL;
    wp_status status = wp_manifest_read_for_rank(wp_buffer_string(text), text->size, "manifest",
                                                 rank, most_files, &manifest, &error);
    if (status == WP_OK) {
        status = wp_stored_index_build(&manifest, rank, "manifest", &index, &error);
    }
    if (status == WP_OK) {
        status = wp_stored_tree(&manifest, &index, "manifest", &tree, &error);
    }
    fuzz_check_error(status, &error);
    if (status == WP_OK) {
        show(tree);
        FUZZ_REQUIRE(wp_node_copy(tree, &copy, NULL) == WP_OK && wp_node_equal(tree, copy));
    }
    wp_node_free(copy);
    wp_node_free(tree);
    wp_stored_index_free(&index);
    wp_manifest_free(&manifest);
    return status;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    wp_buffer text = {0};
    fuzz_seal(data, size, &text);
    if (read_as(&text, 0, SIZE_MAX) == WP_OK) {
        read_as(&text, 1, SIZE_MAX);
    }
    read_as(&text, 1, 0);
    wp_buffer_free(&text);
    return 0;
}
