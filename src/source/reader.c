/* Opening readers, and what they tell without reading a tensor. */
#include "source/reader.h"

#include "base/error.h"
#include "checkpoint/catalog.h"

#include <stdlib.h>

static wp_status new_reader(const char *path, wp_reader **out, wp_error *error) {
    *out = calloc(1, sizeof **out);
    if (*out) {
        (*out)->path = wp_arena_text(&(*out)->arena, path);
    }
    return *out && (*out)->path ? WP_OK : WP_OUT_OF_MEMORY(error);
}

void wp_reader_close(wp_reader *reader) {
    if (!reader) {
        return;
    }
    for (size_t i = 0; reader->files && i < reader->manifest.file_count; i++) {
        wp_file_close(&reader->files[i]);
    }
    if (reader->source) {
        reader->source->close(reader->source);
    } else {
        wp_node_free(reader->tree);
    }
    wp_anchor_release(&reader->anchor);
    wp_leaves_free(&reader->leaves);
    wp_stored_index_free(&reader->stored);
    wp_manifest_free(&reader->manifest);
    wp_arena_free(&reader->arena);
    free(reader);
}

static wp_status list_entries(wp_reader *reader, wp_error *error) {
    WP_TRY(wp_leaves_collect(reader->tree, &reader->leaves, error));
    reader->entries = wp_arena_allocate(&reader->arena, reader->leaves.count, sizeof(wp_entry));
    if (!reader->entries) {
        return WP_OUT_OF_MEMORY(error);
    }
    for (size_t i = 0; i < reader->leaves.count; i++) {
        const wp_leaf *leaf = &reader->leaves.items[i];
        const wp_tensor *tensor = leaf->node->tensor;
        wp_entry *entry = &reader->entries[i];
        uint8_t order[WP_MAX_DIMS];
        wp_tensor whole = *tensor;
        whole.shape = wp_tensor_whole_shape(tensor);
        *entry = (wp_entry){.name = leaf->name,
                            .dtype = tensor->dtype,
                            .dtype_name = wp_tensor_type(tensor),
                            .ndim = tensor->ndim,
                            .shape = whole.shape,
                            .size_bytes = wp_tensor_bytes(&whole),
                            .stored_as = leaf->tied_to,
                            .placement = tensor->placement,
                            .node = leaf->node};
        if (reader->files) {
            entry->placement = ((const wp_stored *)tensor->data)->shards->piece->tensor.placement;
        }
        if (wp_tensor_order(tensor, order)) {
            entry->order = wp_arena_copy(&reader->arena, order, (size_t)tensor->ndim);
            WP_TRY(entry->order ? WP_OK : WP_OUT_OF_MEMORY(error));
        }
    }
    return WP_OK;
}

/* Ends every way of opening: hands the reader over, or frees it. */
static wp_status finish(wp_status status, wp_reader **reader, wp_error *error) {
    status = status == WP_OK ? list_entries(*reader, error) : status;
    if (status != WP_OK) {
        wp_reader_close(*reader);
        *reader = NULL;
    }
    return status;
}

static wp_status load_checkpoint(wp_reader *reader, int rank, wp_error *error) {
    wp_manifest *manifest = &reader->manifest;
    wp_buffer text = {0};
    wp_path label;
    WP_TRY(wp_anchor_hold(&reader->anchor, reader->path, error));
    wp_status status = wp_manifest_load(reader->path, &label, &text, error);
    if (status == WP_OK) {
        status = wp_manifest_read(text.data, text.size, label.text, rank, manifest, error);
    }
    wp_buffer_free(&text);
    WP_TRY(status);
    reader->files = wp_arena_allocate(&reader->arena, manifest->file_count, sizeof(wp_file));
    WP_TRY(reader->files ? WP_OK : WP_OUT_OF_MEMORY(error));
    for (size_t i = 0; manifest->file_count <= WP_OPEN_FILES && i < manifest->file_count; i++) {
        WP_TRY(wp_data_file_open(reader->path, &manifest->files[i], &reader->files[i], error));
    }
    WP_TRY(wp_checkpoint_complete(&manifest->summary.about, reader->path, &reader->arena, error));
    WP_TRY(wp_stored_index_build(manifest, rank, label.text, &reader->stored, error));
    WP_TRY(wp_stored_tree(manifest, &reader->stored, label.text, &reader->tree, error));
    json_decref(manifest->tree);
    manifest->tree = NULL;
    return WP_OK;
}

wp_status wp_reader_judge(const wp_reader *reader, wp_status status, wp_error *error) {
    return status == WP_CORRUPT && wp_anchor_moved(&reader->anchor, reader->path)
               ? wp_anchor_lost(reader->path, error)
               : status;
}

wp_status wp_reader_open_checkpoint(const char *folder, int rank, wp_reader **out,
                                    wp_error *error) {
    wp_status status = new_reader(folder, out, error);
    return finish(status == WP_OK ? load_checkpoint(*out, rank, error) : status, out, error);
}

/* For a reader that holds no lock. A file that cannot be opened is left for a read to report. */
static wp_status open_and_hold(const char *folder, int rank, wp_reader **out, wp_error *error) {
    WP_TRY(wp_reader_open_checkpoint(folder, rank, out, error));
    wp_reader *reader = *out;
    for (size_t i = 0; i < reader->manifest.file_count && !reader->files[i].path; i++) {
        wp_file *file = &reader->files[i];
        wp_status status = wp_data_file_open(folder, &reader->manifest.files[i], file, error);
        if (status == WP_NOT_FOUND) {
            wp_reader_close(reader);
            *out = NULL;
            return status;
        }
        if (status == WP_OK && !wp_file_may_stay_open(file)) {
            wp_file_close(file);
            break;
        }
    }
    return WP_OK;
}

/* Retention may delete the newest checkpoint between finding and opening it, but only after it has
 * committed a newer one. */
static wp_status open_run(const char *directory, const wp_reader_options *options, wp_reader **out,
                          wp_error *error) {
    wp_path folder = {""};
    wp_path tried;
    wp_status status = WP_OK;
    do {
        tried = folder;
        WP_TRY(wp_run_find(directory, options->has_step ? &options->step : NULL, &folder, error));
        status = open_and_hold(folder.text, options->rank, out, error);
    } while (status == WP_NOT_FOUND && strcmp(tried.text, folder.text) != 0);
    return status;
}

static wp_status open_foreign(const char *path, wp_reader **out, wp_error *error) {
    wp_status status = new_reader(path, out, error);
    if (status == WP_OK) {
        status = wp_source_open(path, &(*out)->source, error);
    }
    if (status == WP_OK) {
        (*out)->tree = (*out)->source->tree;
    }
    return finish(status, out, error);
}

typedef struct opening {
    wp_path path;
    wp_reader_options options;
    wp_reader *reader;
} opening;

static wp_status open_once(void *context, wp_error *error) {
    opening *job = context;
    const wp_reader_options *options = &job->options;
    wp_path folder = job->path;
    wp_place place = WP_PLACE_OTHER;
    wp_reader_close(job->reader);
    job->reader = NULL;
    if (strcmp(wp_path_name(job->path.text), WP_MANIFEST_NAME) == 0) {
        wp_path_parent(&folder, job->path.text);
    }
    WP_TRY(wp_place_identify(folder.text, &place, error));
    if (place == WP_PLACE_RUN) {
        return open_run(folder.text, options, &job->reader, error);
    }
    WP_TRY(place == WP_PLACE_CHECKPOINT
               ? open_and_hold(folder.text, options->rank, &job->reader, error)
               : open_foreign(job->path.text, &job->reader, error));
    const wp_checkpoint *about = wp_reader_checkpoint(job->reader);
    if (options->has_step && (!about || about->step != options->step)) {
        return WP_FAIL(error, WP_NOT_FOUND, "%s is not a run, nor a checkpoint of step %lld.",
                       job->reader->path, (long long)options->step);
    }
    return WP_OK;
}

wp_status wp_reader_open(const char *path, const wp_reader_options *options, wp_reader **out,
                         wp_error *error) {
    opening job = {0};
    *out = NULL;
    WP_TRY(wp_options_copy(&job.options, sizeof job.options, options, "wp_reader_options", error));
    if (job.options.rank < 0) {
        return WP_FAIL(error, WP_INVALID, "A rank cannot be negative.");
    }
    WP_TRY(wp_path_clean(&job.path, path, error));
    wp_status status = wp_anchor_read(job.path.text, open_once, &job, error);
    if (status == WP_OK) {
        *out = job.reader;
    } else {
        wp_reader_close(job.reader);
    }
    return status;
}

wp_status wp_reader_wrap(wp_node *tree, const char *label, wp_reader **out, wp_error *error) {
    *out = NULL;
    wp_status status = tree ? new_reader(label ? label : "", out, error) : WP_OUT_OF_MEMORY(error);
    if (*out) {
        (*out)->tree = tree;
    } else {
        wp_node_free(tree);
    }
    return finish(status, out, error);
}

const char *wp_reader_path(const wp_reader *reader) {
    return reader->path;
}

const char *wp_reader_format(const wp_reader *reader) {
    if (reader->source) {
        return reader->source->format;
    }
    return reader->files ? "waypost" : "memory";
}

const wp_checkpoint *wp_reader_checkpoint(const wp_reader *reader) {
    return reader->files ? &reader->manifest.summary.about : NULL;
}

const wp_node *wp_reader_tree(const wp_reader *reader) {
    return reader->tree;
}

size_t wp_reader_count(const wp_reader *reader) {
    return reader->leaves.count;
}

const wp_entry *wp_reader_entry(const wp_reader *reader, size_t index) {
    return index < reader->leaves.count ? &reader->entries[index] : NULL;
}

wp_status wp_reader_find(const wp_reader *reader, const char *name, size_t *index,
                         wp_error *error) {
    *index = wp_table_get(&reader->leaves.by_name, name, strlen(name));
    if (*index != WP_ABSENT) {
        return WP_OK;
    }
    wp_error_set(error, WP_NOT_FOUND, "%s has no tensor named %s.", reader->path, name);
    const char **names = error ? calloc(reader->leaves.count + 1, sizeof *names) : NULL;
    for (size_t i = 0; names && i < reader->leaves.count; i++) {
        names[i] = reader->entries[i].name;
    }
    const char *likely = names ? wp_word_suggest(name, names, reader->leaves.count) : NULL;
    if (likely) {
        wp_error_append(error, " Did you mean %s?", likely);
    }
    free((void *)names);
    return WP_NOT_FOUND;
}
