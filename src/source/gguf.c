#include "source/gguf.h"

#include "base/checked.h"
#include "base/error.h"
#include "source/gguf_file.h"
#include "source/locate.h"

#include <inttypes.h>
#include <string.h>

/* Takes over `metadata`. Its key is "metadata" with as many underscores as it takes to stay clear
 * of the tensors' paths. */
static wp_status attach_metadata(wp_flat *flat, wp_node *metadata, wp_error *error) {
    static const char word[] = "metadata";
    const wp_node *tree = flat->source.tree;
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
    char *key = wp_arena_allocate(&flat->arena, sizeof word + underscores, 1);
    if (!key) {
        wp_node_free(metadata);
        return WP_OUT_OF_MEMORY(error);
    }
    memcpy(key, word, sizeof word);
    memset(key + strlen(word), '_', underscores);
    return wp_node_put(flat->source.tree, key, metadata, error);
}

static wp_status finish(wp_flat *flat, wp_status status, wp_node *metadata, wp_source **out,
                        wp_error *error) {
    if (status == WP_OK) {
        status = attach_metadata(flat, metadata, error);
    } else {
        wp_node_free(metadata);
    }
    return wp_flat_finish(flat, status, out);
}

static wp_status open_from_part(const char *path, int64_t count, wp_source **out, wp_error *error) {
    unsigned named = 0;
    wp_path stem;
    size_t stem_bytes = wp_locate_part(path, "-", ".gguf", &named);
    if (!stem_bytes || named != count) {
        return WP_FAIL(error, WP_CORRUPT,
                       "%s is one of the %" PRId64 " parts of a split model, and its name does not "
                       "lead to the others. Put them all in one folder, named as in "
                       "model-00001-of-%05" PRId64 ".gguf.",
                       path, count, count);
    }
    WP_TRY(wp_path_format(&stem, error, "%.*s", (int)stem_bytes, path));
    return wp_gguf_open_split(stem.text, named, out, error);
}

wp_status wp_gguf_open(const char *path, wp_source **out, wp_error *error) {
    wp_flat *flat = NULL;
    wp_node *metadata = NULL;
    WP_TRY(wp_flat_new("gguf", &flat, error));
    wp_status status = wp_gguf_add_file(flat, path, &metadata, error);
    int64_t count = status == WP_OK ? wp_gguf_integer(metadata, "split.count", 1) : 1;
    if (count > 1) {
        wp_node_free(metadata);
        flat->source.close(&flat->source);
        return open_from_part(path, count, out, error);
    }
    return finish(flat, status, metadata, out, error);
}

static wp_status name_part(wp_path *path, const char *stem, unsigned part, unsigned count,
                           wp_error *error) {
    return wp_path_format(path, error, "%s-%05u-of-%05u.gguf", stem, part + 1, count);
}

/* Names the missing parts together, so that one more download is enough. */
static wp_status check_present(const char *stem, unsigned count, wp_error *error) {
    wp_buffer names = {0};
    size_t missing = 0;
    wp_status status = WP_OK;
    for (unsigned part = 0; part < count; part++) {
        wp_path path;
        wp_path_facts facts;
        WP_CHECK(name_part(&path, stem, part, count, error));
        WP_CHECK(wp_path_inspect(path.text, &facts, error));
        if (facts.kind == WP_PATH_MISSING) {
            wp_sniff_list(&names, missing++, wp_path_name(path.text));
        }
    }
    WP_CHECK(wp_buffer_check(&names, error));
    if (missing) {
        status = WP_FAIL(error, WP_CORRUPT,
                         "%s is split into %u parts, and %s %s missing. Copy or download all of "
                         "them into one folder.",
                         stem, count, wp_buffer_string(&names), missing == 1 ? "is" : "are");
    }
done:
    wp_buffer_free(&names);
    return status;
}

static wp_status add_part(wp_flat *flat, const char *stem, unsigned part, unsigned count,
                          wp_node **metadata, wp_error *error) {
    wp_path path;
    wp_sniffed kind = WP_SNIFFED_NOTHING;
    WP_TRY(name_part(&path, stem, part, count, error));
    WP_TRY(wp_sniff(path.text, &kind, error));
    if (kind == WP_SNIFFED_NOTHING) {
        return wp_sniff_explain(path.text, error);
    }
    WP_TRY(wp_gguf_add_file(flat, path.text, metadata, error));
    if (wp_gguf_integer(*metadata, "split.no", part) != part ||
        wp_gguf_integer(*metadata, "split.count", count) != count) {
        return WP_FAIL(error, WP_CORRUPT, "%s is not the part that its name says.", path.text);
    }
    return WP_OK;
}

wp_status wp_gguf_open_split(const char *stem, unsigned count, wp_source **out, wp_error *error) {
    wp_flat *flat = NULL;
    wp_node *metadata = NULL;
    WP_TRY(check_present(stem, count, error));
    WP_TRY(wp_flat_new("gguf", &flat, error));
    wp_status status = add_part(flat, stem, 0, count, &metadata, error);
    for (unsigned part = 1; status == WP_OK && part < count; part++) {
        wp_node *own = NULL;
        status = add_part(flat, stem, part, count, &own, error);
        wp_node_free(own);
    }
    int64_t found = (int64_t)flat->names.count;
    if (status == WP_OK && wp_gguf_integer(metadata, "split.tensors.count", found) != found) {
        status = WP_FAIL(error, WP_CORRUPT,
                         "The parts of %s hold %" PRId64 " tensors, which is not what the first "
                         "one announces. They may come from different models.",
                         stem, found);
    }
    return finish(flat, status, metadata, out, error);
}
