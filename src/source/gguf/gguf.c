/* A GGUF model, in one file or split into several. */
#include "base/checked.h"
#include "base/error.h"
#include "format/tree.h"
#include "source/common/sniff.h"
#include "source/gguf/file.h"

#include <inttypes.h>
#include <string.h>

/* Takes over `metadata`. Its key is "metadata" with as many underscores as it takes to stay clear
 * of the tensors' paths. */
static wp_status attach_metadata(wp_foreign *source, wp_node *metadata, wp_status status,
                                 wp_error *error) {
    static const char word[] = "metadata";
    const wp_node *tree = source->base.tree;
    size_t underscores = 0;
    for (size_t i = 0; i < wp_node_count(tree); i++) {
        const char *name = wp_node_data(wp_node_key(tree, i), NULL);
        if (strncmp(name, word, strlen(word)) == 0) {
            const char *rest = name + strlen(word);
            size_t count = strspn(rest, "_");
            if (rest[count] == '\0' || rest[count] == '/') {
                underscores = wp_max(underscores, count + 1);
            }
        }
    }
    wp_buffer key = {0};
    wp_buffer_text(&key, word);
    while (underscores--) {
        wp_buffer_text(&key, "_");
    }
    wp_node *name = key.failed ? NULL : wp_node_new_text(key.data);
    wp_buffer_free(&key);
    return wp_node_add(source->base.tree, name, metadata, status, error);
}

static wp_status name_part(wp_path *path, const char *stem, unsigned part, unsigned count,
                           wp_error *error) {
    return wp_path_format(path, error, "%s-%05u-of-%05u.gguf", stem, part + 1, count);
}

/* Names the missing parts together, so that one more download is enough. */
static wp_status check_present(const char *stem, unsigned count, wp_error *error) {
    wp_error names = {0};
    size_t missing = 0;
    for (unsigned part = 0; part < count; part++) {
        wp_path path;
        wp_path_facts facts;
        WP_TRY(name_part(&path, stem, part, count, error));
        WP_TRY(wp_path_inspect(path.text, &facts, error));
        if (facts.kind == WP_PATH_MISSING) {
            wp_sniff_list(&names, missing++, wp_path_name(path.text));
        }
    }
    if (missing) {
        return WP_FAIL(error, WP_CORRUPT,
                       "%s is split into %u parts, and %s %s missing. Copy or download all of "
                       "them into one folder.",
                       stem, count, names.message, missing == 1 ? "is" : "are");
    }
    return WP_OK;
}

static wp_status add_part(wp_foreign *source, const char *stem, unsigned part, unsigned count,
                          wp_node **metadata, wp_error *error) {
    wp_path path;
    const wp_file_format *format = NULL;
    WP_TRY(name_part(&path, stem, part, count, error));
    WP_TRY(wp_sniff(source->formats, path.text, &format, error));
    WP_TRY(format ? wp_gguf_add_file(source, path.text, true, metadata, error)
                  : wp_sniff_explain(source->formats, path.text, error));
    if (wp_gguf_integer(*metadata, "split.no", part) != part ||
        wp_gguf_integer(*metadata, "split.count", count) != count) {
        return WP_FAIL(error, WP_CORRUPT, "%s is not the part that its name says.", path.text);
    }
    return WP_OK;
}

/* `path` is named as a part is, and need not exist. */
static wp_status read_split(wp_foreign *source, const char *path, wp_error *error) {
    wp_node *metadata = NULL;
    unsigned count = 0;
    wp_path start;
    const char *stem = start.text;
    WP_TRY(wp_path_format(&start, error, "%.*s", (int)wp_sniff_part(path, "-", ".gguf", &count),
                          path));
    WP_TRY(check_present(stem, count, error));
    wp_status status = add_part(source, stem, 0, count, &metadata, error);
    for (unsigned part = 1; status == WP_OK && part < count; part++) {
        wp_node *own = NULL;
        status = add_part(source, stem, part, count, &own, error);
        wp_node_free(own);
    }
    int64_t found = (int64_t)source->names.count;
    if (status == WP_OK && wp_gguf_integer(metadata, "split.tensors.count", found) != found) {
        status = WP_FAIL(error, WP_CORRUPT,
                         "The parts of %s hold %" PRId64 " tensors, which is not what the first "
                         "one announces. They may come from different models.",
                         stem, found);
    }
    return attach_metadata(source, metadata, status, error);
}

/* A part of a split model stands for all of them. */
static wp_status read_model(wp_foreign *source, const char *path, wp_error *error) {
    wp_node *metadata = NULL;
    unsigned named = 0;
    wp_status status = wp_gguf_add_file(source, path, false, &metadata, error);
    int64_t count = status == WP_OK ? wp_gguf_integer(metadata, "split.count", 1) : 1;
    if (count <= 1) {
        return attach_metadata(source, metadata, status, error);
    }
    wp_node_free(metadata);
    if (!wp_sniff_part(path, "-", ".gguf", &named) || named != count) {
        return WP_FAIL(error, WP_CORRUPT,
                       "%s is one of the %" PRId64 " parts of a split model, and its name does not "
                       "lead to the others. Put them all in one folder, named as in "
                       "model-00001-of-%05" PRId64 ".gguf.",
                       path, count, count);
    }
    return read_split(source, path, error);
}

const wp_file_format wp_gguf_format = {"gguf", "GGUF", .endings = {".gguf"},
                                       .magics = {{WP_MAGIC("GGUF")}}, .read = read_model};
const wp_file_format wp_split_gguf_format = {"gguf", .read = read_split};
