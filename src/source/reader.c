/* Opening readers, and what they tell without reading a tensor. */
#include "source/reader.h"

#include "base/error.h"
#include "checkpoint/catalog.h"

#include <stdlib.h>

/* Moves a run's recipes to the end of its tree, and returns them. */
static const wp_node *put_recipes_last(const wp_source *source) {
    wp_node *root = source->tree;
    const wp_node *found = NULL;
    bool is_runs = source->about && source->about->commit && root->kind == WP_DICT;
    for (size_t i = 0; is_runs && i < root->count; i++) {
        wp_item item = root->items[i];
        if (found) {
            root->items[i] = root->items[i - 1];
            root->items[i - 1] = item;
            item.value->index = i - 1;
            root->items[i].value->index = i;
        } else if (item.key->kind == WP_TEXT && strcmp(item.key->data, WP_RECIPES_KEY) == 0) {
            found = item.value;
        }
    }
    return found;
}

static size_t count_tensors(const wp_node *node) {
    size_t count = node->kind == WP_TENSOR;
    for (size_t i = 0; i < wp_node_count(node); i++) {
        count += count_tensors(node->items[i].value);
    }
    return count;
}

/* They are no state, so nothing that restores, compares or converts should meet them. */
static void hide_recipes(wp_reader *reader, const wp_node *recipes) {
    reader->hidden_recipes = recipes;
    reader->hidden_count = count_tensors(recipes);
    reader->leaves.count -= reader->hidden_count;
    reader->source->tree->count--;
}

const wp_node *wp_reader_show_recipes(wp_reader *reader) {
    const wp_node *recipes = reader->hidden_recipes;
    if (recipes) {
        reader->hidden_recipes = NULL;
        reader->leaves.count += reader->hidden_count;
        reader->source->tree->count++;
    }
    return recipes;
}

void wp_reader_close(wp_reader *reader) {
    if (reader) {
        wp_reader_show_recipes(reader);
        reader->source->close(reader->source);
        wp_leaves_free(&reader->leaves);
        wp_arena_free(&reader->arena);
        free(reader);
    }
}

static wp_status list_entries(wp_reader *reader, wp_error *error) {
    const wp_source *source = reader->source;
    const wp_node *recipes = put_recipes_last(source);
    WP_TRY(wp_leaves_collect(source->tree, &reader->leaves, error));
    WP_TRY(WP_ALLOCATE(&reader->arena, reader->entries, reader->leaves.count, error));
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
                            .placement = wp_source_describe(source, tensor).placement,
                            .node = leaf->node};
        if (wp_tensor_order(tensor, order)) {
            entry->order = wp_arena_copy(&reader->arena, order, (size_t)tensor->ndim);
            WP_TRY(entry->order ? WP_OK : WP_OUT_OF_MEMORY(error));
        }
    }
    if (recipes) {
        hide_recipes(reader, recipes);
    }
    return WP_OK;
}

/* Takes over `source`, even when it fails. */
static wp_status new_reader(wp_source *source, const char *path, wp_reader **out, wp_error *error) {
    wp_reader *reader = calloc(1, sizeof *reader);
    if (!reader) {
        source->close(source);
        return WP_OUT_OF_MEMORY(error);
    }
    reader->source = source;
    reader->path = wp_arena_text(&reader->arena, path);
    wp_status status = reader->path ? list_entries(reader, error) : WP_OUT_OF_MEMORY(error);
    if (status == WP_OK) {
        *out = reader;
    } else {
        wp_reader_close(reader);
    }
    return status;
}

wp_status wp_reader_of_checkpoint(wp_opened_checkpoint *checkpoint, bool *overwrote,
                                  wp_reader **out, wp_error *error) {
    wp_source *source = NULL;
    WP_TRY(wp_checkpoint_source(checkpoint, &source, error));
    WP_TRY(new_reader(source, checkpoint->path, out, error));
    (*out)->overwrote = overwrote;
    return WP_OK;
}

static wp_status open_and_hold(const char *folder, int rank, wp_reader **out, wp_error *error) {
    wp_opened_checkpoint *checkpoint = NULL;
    WP_TRY(wp_checkpoint_open(folder, rank, &checkpoint, error));
    wp_status status = wp_checkpoint_hold_files(checkpoint, error);
    if (status != WP_OK) {
        wp_checkpoint_close(checkpoint);
        return status;
    }
    return wp_reader_of_checkpoint(checkpoint, NULL, out, error);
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

typedef struct opening {
    wp_path path;
    wp_reader_options options;
    wp_reader *reader;
} opening;

static wp_status check_step(const opening *job, wp_error *error) {
    const wp_checkpoint *about = wp_reader_checkpoint(job->reader);
    if (job->options.has_step && (!about || about->step != job->options.step)) {
        return WP_FAIL(error, WP_NOT_FOUND, "%s is not a run, nor a checkpoint of step %lld.",
                       job->reader->path, (long long)job->options.step);
    }
    return WP_OK;
}

static wp_status open_url(opening *job, const char *url, wp_error *error) {
    const wp_reader_options *options = &job->options;
    wp_opened_checkpoint *checkpoint = NULL;
    wp_io io;
    WP_TRY(wp_options_copy(&io, sizeof io, options->io, "wp_io", error));
    wp_status status = wp_checkpoint_open_url(url, options->has_step ? &options->step : NULL,
                                              options->rank, &io, &checkpoint, error);
    if (status == WP_NOT_FOUND && wp_sniff_promises_weights(wp_formats, wp_path_name(url))) {
        return WP_FAIL(error, WP_UNSUPPORTED,
                       "%s is named like another tool's file. At a URL, Waypost reads only its own "
                       "runs and checkpoints. Download the file first.",
                       url);
    }
    WP_TRY(status);
    WP_TRY(wp_reader_of_checkpoint(checkpoint, NULL, &job->reader, error));
    return check_step(job, error);
}

static wp_status open_once(void *context, wp_error *error) {
    opening *job = context;
    const wp_reader_options *options = &job->options;
    wp_path folder;
    wp_place place = WP_PLACE_OTHER;
    wp_reader_close(job->reader);
    job->reader = NULL;
    WP_TRY(wp_source_place(job->path.text, &folder, &place, error));
    if (place == WP_PLACE_RUN) {
        return open_run(folder.text, options, &job->reader, error);
    }
    if (place == WP_PLACE_CHECKPOINT) {
        WP_TRY(open_and_hold(folder.text, options->rank, &job->reader, error));
    } else {
        wp_source *source = NULL;
        WP_TRY(wp_source_open(job->path.text, NULL, &source, error));
        WP_TRY(new_reader(source, job->path.text, &job->reader, error));
    }
    return check_step(job, error);
}

wp_status wp_reader_open(const char *path, const wp_reader_options *options, wp_reader **out,
                         wp_error *error) {
    opening job = {0};
    *out = NULL;
    WP_TRY(wp_options_copy(&job.options, sizeof job.options, options, "wp_reader_options", error));
    if (job.options.rank < 0) {
        return WP_FAIL(error, WP_INVALID, "A rank cannot be negative.");
    }
    const char *local = wp_path_unless_url(path);
    WP_TRY(local ? wp_path_clean(&job.path, local, error) : WP_OK);
    wp_status status =
        local ? wp_anchor_read(job.path.text, open_once, &job, error) : open_url(&job, path, error);
    if (status == WP_OK) {
        *out = job.reader;
    } else {
        wp_reader_close(job.reader);
    }
    return status;
}

wp_status wp_reader_wrap(wp_node *tree, const char *label, wp_reader **out, wp_error *error) {
    *out = NULL;
    wp_source *source = NULL;
    label = label ? label : "";
    WP_TRY(wp_memory_source(tree, label, &source, error));
    return new_reader(source, label, out, error);
}

const char *wp_reader_path(const wp_reader *reader) {
    return reader->path;
}

const char *wp_reader_format(const wp_reader *reader) {
    return reader->source->format;
}

unsigned wp_reader_abilities(const wp_reader *reader) {
    return reader->source->abilities;
}

const wp_checkpoint *wp_reader_checkpoint(const wp_reader *reader) {
    return reader->source->about;
}

const wp_node *wp_reader_tree(const wp_reader *reader) {
    return reader->source->tree;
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
    if (*index != WP_ABSENT && *index < reader->leaves.count) {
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
