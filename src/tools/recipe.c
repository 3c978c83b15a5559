#include "tools/recipe.h"

#include "base/error.h"
#include "load/move.h"
#include "source/reader.h"

#include <stdlib.h>
#include <string.h>
#include <zlib.h>

const char *wp_recipe_text(const wp_node *recipe, const char *name) {
    const wp_node *node = wp_node_find(recipe, name);
    return node && wp_node_kind(node) == WP_TEXT ? wp_node_data(node, NULL) : "";
}

bool wp_recipe_is_lightnings(const wp_node *recipe) {
    return strcmp(wp_recipe_text(recipe, "for"), "lightning") == 0;
}

wp_status wp_recipe_malformed(const wp_exporting *job, wp_error *error) {
    return WP_FAIL(error, WP_CORRUPT, "%s has a malformed recipe for its export.",
                   wp_reader_path(job->reader));
}

static wp_status advise_loading(const wp_exporting *job, const char *subtree, wp_error *error) {
    wp_error_append(error,
                    " Build the model in Python, fill it with waypost.load_into(model, \"%s\", "
                    "subtree=\"%s\"), and save it with its framework.",
                    wp_reader_path(job->reader), subtree);
    return WP_UNSUPPORTED;
}

static wp_status refuse_without_recipes(const wp_exporting *job, wp_error *error) {
    const wp_node *tree = wp_reader_tree(job->reader);
    wp_error_set(error, WP_UNSUPPORTED,
                 "Nothing was exported: %s holds no model's config. A run stores that for a "
                 "Hugging Face model and for Lightning, but earlier releases, a single save and a "
                 "conversion do not.",
                 wp_reader_path(job->reader));
    const wp_node *first = wp_node_count(tree) ? wp_node_key(tree, 0) : NULL;
    bool is_other = !wp_node_find(tree, "model") && first && wp_node_kind(first) == WP_TEXT;
    return advise_loading(job, is_other ? wp_node_data(first, NULL) : "model", error);
}

static void list_choices(const wp_node *recipes, wp_error *error) {
    for (size_t i = 0; i < wp_node_count(recipes); i++) {
        const wp_node *recipe = wp_node_child(recipes, i);
        wp_error_append(error, "\n  --entry %s: %s, ", wp_recipe_text(recipe, "entry"),
                        wp_recipe_text(recipe, "class"));
        const char *beside = wp_recipe_text(recipe, "beside");
        wp_error_append(error, "%s%s%s",
                        wp_recipe_is_lightnings(recipe) ? "as a .ckpt file" : "as a folder",
                        *beside ? ", without " : "", beside);
    }
}

static bool names_lightning_file(const char *path) {
    const char *dot = strrchr(wp_path_name(path), '.');
    return dot && strcmp(dot, ".ckpt") == 0;
}

/* Unasked, a model inside another is taken only if it has all that one's weights. */
static bool is_meant(const wp_exporting *job, const wp_node *recipes, const wp_node *recipe) {
    bool wants_file = names_lightning_file(job->path.text);
    bool is_file = wp_recipe_is_lightnings(recipe);
    if (wants_file && !is_file) {
        return false;
    }
    if (job->options.entry) {
        return strcmp(job->options.entry, wp_recipe_text(recipe, "entry")) == 0;
    }
    return is_file ? wants_file || wp_node_count(recipes) == 1 : true;
}

wp_status wp_recipe_choose(wp_exporting *job, wp_error *error) {
    const char *path = wp_reader_path(job->reader);
    const wp_node *recipes = wp_reader_show_recipes(job->reader);
    size_t count = 0;
    if (!recipes || !wp_node_count(recipes)) {
        return refuse_without_recipes(job, error);
    }
    for (size_t i = 0; i < wp_node_count(recipes); i++) {
        if (is_meant(job, recipes, wp_node_child(recipes, i))) {
            job->recipe = wp_node_child(recipes, i);
            count++;
        }
    }
    if (count != 1 || (!job->options.entry && *wp_recipe_text(job->recipe, "beside"))) {
        wp_error_set(error, WP_INVALID, "Nothing was exported: %s %s. Choose from:", path,
                     count > 1    ? "holds several models"
                     : count == 1 ? "has weights that a folder would lack"
                     : names_lightning_file(job->path.text)
                         ? "has no such LightningModule, which a .ckpt file is for"
                         : "has no model in that entry");
        list_choices(recipes, error);
        return WP_INVALID;
    }
    const char *entry = wp_recipe_text(job->recipe, "entry");
    const char *refusal = wp_recipe_text(job->recipe, "refusal");
    if (*refusal) {
        wp_error_set(error, WP_UNSUPPORTED, "Nothing was exported from %s in %s: %s.", entry, path,
                     refusal);
        return advise_loading(job, wp_recipe_text(job->recipe, "entry"), error);
    }
    const char *loader = wp_recipe_text(job->recipe, "for");
    if (!wp_recipe_is_lightnings(job->recipe) && strcmp(loader, "from_pretrained") != 0) {
        return WP_FAIL(error, WP_TOO_NEW, "%s is for \"%s\", which needs a later Waypost.", path,
                       loader);
    }
    return WP_OK;
}

wp_status wp_export_read_bytes(wp_exporting *job, const wp_node *node, wp_buffer *out,
                               wp_error *error) {
    size_t size = 0;
    if (wp_node_kind(node) == WP_BYTES) {
        const char *data = wp_node_data(node, &size);
        wp_buffer_add(out, data, size);
        return wp_buffer_check(out, error);
    }
    WP_TRY(wp_node_kind(node) == WP_TENSOR ? WP_OK : wp_recipe_malformed(job, error));
    size = wp_reader_entry(job->reader, wp_node_entry(node))->size_bytes;
    char *data = malloc(size + 1);
    wp_status status =
        data ? wp_reader_read_bytes(job->reader, wp_node_entry(node), 0, data, size, error)
             : WP_OUT_OF_MEMORY(error);
    if (status == WP_OK) {
        wp_buffer_add(out, data, size);
        status = wp_buffer_check(out, error);
    }
    free(data);
    return status;
}

wp_status wp_export_write(wp_exporting *job, const wp_layout *layout, const wp_file *file,
                          uint64_t offset, uint32_t *crc, wp_error *error) {
    size_t item_bytes = wp_dtype_bytes(layout->dtype);
    /* A transpose reads its source once for each piece. The rest leaves memory to a URL's reader.
     */
    uint64_t most_bytes = layout->reorders ? WP_PIECE_BYTES : WP_PIECE_BYTES / 4;
    job->piece = job->piece ? job->piece : malloc(WP_PIECE_BYTES);
    WP_TRY(job->piece ? WP_OK : WP_OUT_OF_MEMORY(error));
    for (uint64_t done = 0; done < layout->count;) {
        uint64_t count = wp_min(layout->count - done, most_bytes / item_bytes);
        uint64_t size = count * item_bytes;
        WP_TRY(wp_layout_read(layout, job->reader, done, count, job->piece, error));
        WP_TRY(wp_file_write(file, offset + done * item_bytes, job->piece, size, error));
        if (crc) {
            *crc = (uint32_t)crc32_z(*crc, (const Bytef *)job->piece, size);
        }
        done += count;
        job->progress.done_bytes += size;
        WP_TRY(wp_progress_poll(&job->progress, error));
    }
    return WP_OK;
}
