/* waypost show: what one checkpoint or file holds. */
#include "common/contents.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { VALUE_BYTES = 72 };

/* The range and mean are of the finite elements, and of complex ones' magnitudes. */
struct statistics {
    bool known;
    uint64_t finite_count;
    uint64_t nan_count;
    uint64_t infinite_count;
    double low;
    double high;
    long double sum;
};

struct view {
    wp_reader *reader;
    cli_leaves leaves;
    struct statistics *statistics; /* one for each leaf, or NULL */
};

static void tally(struct statistics *stats, const cli_batch *batch, size_t count) {
    for (size_t i = 0; i < count; i++) {
        double value = batch->is_complex ? hypot(batch->parts[2 * i], batch->parts[2 * i + 1])
                                         : batch->parts[i];
        if (isfinite(value)) {
            stats->finite_count++;
            stats->low = value < stats->low ? value : stats->low;
            stats->high = value > stats->high ? value : stats->high;
            stats->sum += value;
        } else if (isnan(value)) {
            stats->nan_count++;
        } else {
            stats->infinite_count++;
        }
    }
}

static wp_status measure_tensor(wp_reader *reader, const cli_leaf *leaf, char *piece,
                                cli_meter *meter, struct statistics *stats, wp_error *error) {
    const wp_entry *entry = leaf->entry;
    size_t width = wp_dtype_bytes(entry->dtype);
    cli_batch batch = {.is_complex = cli_is_complex(entry->dtype)};
    *stats = (struct statistics){.known = true, .low = INFINITY, .high = -INFINITY};
    wp_status status = WP_OK;
    for (uint64_t at = 0; at < entry->size_bytes && status == WP_OK; at += CLI_PIECE_BYTES) {
        uint64_t left = entry->size_bytes - at;
        size_t size_bytes = left < CLI_PIECE_BYTES ? left : CLI_PIECE_BYTES;
        status = cli_read_piece(reader, leaf->index, at, piece, size_bytes, meter, error);
        for (size_t i = 0; i < size_bytes / width && status == WP_OK; i += CLI_BATCH) {
            size_t count = size_bytes / width - i < CLI_BATCH ? size_bytes / width - i : CLI_BATCH;
            status = cli_batch_fill(&batch, entry->dtype, piece + i * width, count, error);
            tally(stats, &batch, count);
        }
    }
    return status;
}

static bool has_numbers(const cli_leaf *leaf) {
    return leaf->entry != NULL && leaf->entry->dtype != WP_OPAQUE;
}

static wp_status measure(struct view *view, wp_error *error) {
    const cli_leaves *leaves = &view->leaves;
    cli_meter meter = {0};
    size_t *entries = cli_allocate(leaves->count, sizeof *entries);
    size_t count = 0;
    for (size_t i = 0; i < leaves->count; i++) {
        if (has_numbers(&leaves->items[i])) {
            meter.total_bytes += leaves->items[i].entry->size_bytes;
            entries[count++] = leaves->items[i].index;
        }
    }
    view->statistics = cli_allocate(leaves->count, sizeof *view->statistics);
    char *piece = cli_allocate(CLI_PIECE_BYTES, 1);
    wp_status status = wp_reader_expect(view->reader, entries, count, error);
    free(entries);
    cli_progress_begin("Reading %s", wp_reader_path(view->reader));
    for (size_t i = 0; i < leaves->count && status == WP_OK; i++) {
        if (has_numbers(&leaves->items[i])) {
            status = measure_tensor(view->reader, &leaves->items[i], piece, &meter,
                                    &view->statistics[i], error);
        }
    }
    cli_progress_end();
    free(piece);
    return status;
}

static double mean_of(const struct statistics *stats) {
    return (double)(stats->sum / stats->finite_count);
}

static const char *tied_name(const struct view *view, const cli_leaf *leaf) {
    size_t first = leaf->entry->stored_as;
    return first != leaf->index ? wp_reader_entry(view->reader, first)->name : NULL;
}

static const char *placement_name(const struct view *view, const wp_entry *entry) {
    if (cli_world_size(view->reader) == 1) {
        return NULL;
    }
    return entry->placement == WP_SHARDED ? "sharded"
           : entry->placement == WP_OWN   ? "per rank"
                                          : "replicated";
}

/* ---- As JSON --------------------------------------------------------------------------------- */

static json_t *statistics_json(const struct statistics *stats) {
    if (!stats->known) {
        return json_null();
    }
    bool any = stats->finite_count > 0;
    json_t *object = json_object();
    cli_json_add(object, "min", any ? cli_json_real(stats->low) : json_null());
    cli_json_add(object, "max", any ? cli_json_real(stats->high) : json_null());
    cli_json_add(object, "mean", any ? cli_json_real(mean_of(stats)) : json_null());
    cli_json_add(object, "nan_count", cli_json_count(stats->nan_count));
    cli_json_add(object, "infinite_count", cli_json_count(stats->infinite_count));
    return object;
}

static void print_json(const struct view *view) {
    const wp_checkpoint *checkpoint = wp_reader_checkpoint(view->reader);
    json_t *root = json_object();
    cli_json_add(root, "path", cli_json_text(wp_reader_path(view->reader)));
    cli_json_add(root, "format", cli_json_text(wp_reader_format(view->reader)));
    cli_json_add(root, "checkpoint",
                 checkpoint != NULL ? cli_checkpoint_json(checkpoint) : json_null());
    json_t *tensors = cli_json_add(root, "tensors", json_array());
    json_t *values = cli_json_add(root, "values", json_array());
    for (size_t i = 0; i < view->leaves.count; i++) {
        const cli_leaf *leaf = &view->leaves.items[i];
        const wp_entry *entry = leaf->entry;
        json_t *object = cli_json_add(entry != NULL ? tensors : values, NULL, json_object());
        cli_json_add(object, "name", cli_json_text(leaf->name));
        if (entry == NULL) {
            cli_json_add(object, "value", cli_value_json(leaf->node));
            continue;
        }
        cli_json_add(object, "dtype", cli_json_text(entry->dtype_name));
        cli_json_add(object, "shape", cli_json_shape(entry->shape, entry->ndim));
        cli_json_add(object, "size_bytes", cli_json_count(entry->size_bytes));
        cli_json_add(object, "tied_to", cli_json_text(tied_name(view, leaf)));
        cli_json_add(object, "placement", cli_json_text(placement_name(view, entry)));
        if (view->statistics != NULL) {
            cli_json_add(object, "stats", statistics_json(&view->statistics[i]));
        }
    }
    cli_json_print(root);
}

/* ---- As text --------------------------------------------------------------------------------- */

static void print_checkpoint(const wp_checkpoint *checkpoint) {
    char text[64] = "";
    time_t seconds = (time_t)(checkpoint->time_ns / 1000000000);
    struct tm local;
    if (localtime_r(&seconds, &local) != NULL) {
        strftime(text, sizeof text, "%Y-%m-%d %H:%M:%S %Z", &local);
    }
    cli_write(CLI_PLAIN, "step %" PRId64 ", saved %s", checkpoint->step, text);
    cli_write(CLI_PLAIN, " (%s ago)", cli_checkpoint_age(checkpoint, text));
    if (checkpoint->world_size > 1) {
        cli_write(CLI_PLAIN, " by %d ranks", checkpoint->world_size);
    }
    cli_line(CLI_PLAIN, "%s", checkpoint->pinned ? ", pinned" : "");
    for (size_t i = 0; i < checkpoint->metric_count; i++) {
        const wp_metric *metric = &checkpoint->metrics[i];
        cli_write(CLI_PLAIN, "%s%s %s", i > 0 ? ", " : "", metric->name,
                  cli_metric_format(metric->value, text));
    }
    if (checkpoint->metric_count > 0) {
        cli_newline();
    }
}

/* Tied tensors count once toward elements and bytes. */
static void print_totals(const cli_leaf *leaves, size_t count) {
    size_t tensor_count = 0;
    uint64_t element_count = 0;
    uint64_t size_bytes = 0;
    for (size_t i = 0; i < count; i++) {
        const wp_entry *entry = leaves[i].entry;
        tensor_count += entry != NULL;
        if (entry != NULL && entry->stored_as == leaves[i].index) {
            element_count += cli_element_count(entry);
            size_bytes += entry->size_bytes;
        }
    }
    char text[32];
    if (tensor_count > 0 || count == 0) {
        cli_write(CLI_DIM, "%zu tensor%s, %" PRIu64 " element%s, %s%s", tensor_count,
                  cli_plural(tensor_count), element_count, cli_plural(element_count),
                  wp_size_format(size_bytes, text), count > tensor_count ? ", " : "");
    }
    if (count > tensor_count) {
        cli_write(CLI_DIM, "%zu value%s", count - tensor_count, cli_plural(count - tensor_count));
    }
    cli_newline();
}

static void add_statistics(cli_table *table, const struct statistics *stats) {
    const char *const labels[] = {"min ", "max ", "mean "};
    bool any = stats->finite_count > 0;
    const double numbers[] = {stats->low, stats->high, any ? mean_of(stats) : 0};
    char text[32];
    for (size_t i = 0; i < CLI_COUNT_OF(labels); i++) {
        cli_table_left(table, CLI_PLAIN, "%s%s", any ? labels[i] : "",
                       any ? cli_metric_format(numbers[i], text) : "");
    }
    const uint64_t counts[] = {stats->nan_count, stats->infinite_count};
    for (size_t i = 0; i < CLI_COUNT_OF(counts); i++) {
        if (counts[i] > 0) {
            cli_table_left(table, CLI_BAD, "%" PRIu64 " %s", counts[i], i == 0 ? "NaN" : "inf");
        } else {
            cli_table_left(table, CLI_PLAIN, "%s", "");
        }
    }
}

static void add_leaf(cli_table *table, const struct view *view, size_t index) {
    const cli_leaf *leaf = &view->leaves.items[index];
    const wp_entry *entry = leaf->entry;
    char *text = entry != NULL ? cli_shape_text(entry) : cli_value_text(leaf->node, VALUE_BYTES);
    cli_table_left(table, CLI_PLAIN, "%s", leaf->name);
    if (entry == NULL) {
        cli_table_left(table, CLI_PLAIN, "%s", text);
    } else {
        char size[32];
        const char *tie = tied_name(view, leaf);
        const char *placement = placement_name(view, entry);
        cli_table_left(table, CLI_PLAIN, "%s", entry->dtype_name);
        cli_table_left(table, CLI_PLAIN, "%s", text);
        cli_table_right(table, CLI_DIM, "%s", wp_size_format(entry->size_bytes, size));
        if (view->statistics != NULL) {
            add_statistics(table, &view->statistics[index]);
        }
        cli_table_left(table, CLI_DIM, "%s", placement != NULL ? placement : "");
        cli_table_left(table, CLI_DIM, "%s%s", tie != NULL ? "tied to " : "",
                       tie != NULL ? tie : "");
    }
    cli_table_row(table);
    free(text);
}

/* The length of a name's first part with its slash, or 0 at the top of the tree. */
static size_t branch_length(const char *name) {
    const char *slash = strchr(name, '/');
    return slash != NULL ? (size_t)(slash - name) + 1 : 0;
}

/* Names are printed whole under their branch, so that they can be copied into a rule. */
static void print_text(const struct view *view) {
    const cli_leaf *leaves = view->leaves.items;
    const wp_checkpoint *checkpoint = wp_reader_checkpoint(view->reader);
    cli_write(CLI_BOLD, "%s", wp_reader_path(view->reader));
    cli_line(CLI_PLAIN, " (%s)", wp_reader_format(view->reader));
    if (checkpoint != NULL) {
        print_checkpoint(checkpoint);
    }
    print_totals(leaves, view->leaves.count);
    for (size_t first = 0, end = 0; first < view->leaves.count; first = end) {
        size_t length = branch_length(leaves[first].name);
        cli_table table = {.indent = length > 0 ? 2 : 0};
        while (end < view->leaves.count && branch_length(leaves[end].name) == length &&
               strncmp(leaves[end].name, leaves[first].name, length) == 0) {
            add_leaf(&table, view, end++);
        }
        cli_newline();
        if (length > 0) {
            cli_write(CLI_BOLD, "%.*s  ", (int)length - 1, leaves[first].name);
            print_totals(leaves + first, end - first);
        }
        cli_table_print(&table);
    }
}

static cli_exit show(const cli_call *call, struct view *view, int64_t rank) {
    const char *path = wp_reader_path(view->reader);
    int world_size = cli_world_size(view->reader);
    if (rank >= world_size) {
        return cli_refuse(CLI_USAGE, "%s has no rank %" PRId64 ": it was saved by %d rank%s.", path,
                          rank, world_size, cli_plural((uint64_t)world_size));
    }
    wp_error error;
    if (cli_leaves_collect(view->reader, call, &view->leaves, &error) != WP_OK) {
        return cli_fail(&error);
    }
    if (view->leaves.count == 0 && (cli_has(call, "--only") || cli_has(call, "--skip"))) {
        return cli_refuse(CLI_USAGE, "No name in %s passes --only and --skip.", path);
    }
    if (cli_has(call, "--stats") && measure(view, &error) != WP_OK) {
        return cli_fail(&error);
    }
    if (cli_has(call, "--json")) {
        print_json(view);
    } else {
        print_text(view);
    }
    const wp_checkpoint *checkpoint = wp_reader_checkpoint(view->reader);
    bool damaged = checkpoint != NULL && checkpoint->damage != NULL;
    return damaged ? cli_refuse(CLI_FINDING, "%s", checkpoint->damage) : CLI_FINE;
}

static cli_exit run(const cli_call *call) {
    int64_t rank = cli_number(call, "--rank", 0);
    struct view view = {0};
    wp_error error;
    if (cli_open(call, "PATH", "--step", (int)(rank % INT32_MAX), &view.reader, &error) != WP_OK) {
        return cli_fail(&error);
    }
    cli_exit status = show(call, &view, rank);
    free(view.statistics);
    cli_leaves_free(&view.leaves);
    wp_reader_close(view.reader);
    return status;
}

static const cli_parameter parameters[] = {
    {.name = "PATH",
     .type = CLI_PATH,
     .help = "A run or a checkpoint, also at an s3:// URL, or another tool's file."},
    {.name = "--stats",
     .type = CLI_SWITCH,
     .help = "Read the tensors, and add each one's range, mean and count of NaNs and infinities."},
    CLI_STEP_OPTION("--step", "Take this step of a run, not its newest checkpoint."),
    {.name = "--rank",
     .type = CLI_INDEX,
     .value = "RANK",
     .help = "Show this rank's own tensors and values, not those of rank 0."},
    CLI_ONLY_OPTION,
    CLI_SKIP_OPTION,
    CLI_JSON_OPTION,
    {0}};

const cli_command cli_show_command = {
    .name = "show",
    .summary = "Show the tensors and values in a checkpoint",
    .description = "Shows each tensor's name, dtype and shape, and each value, branch by branch. "
                   "Without --stats it reads no tensor data, so it is quick on files of any size.",
    .parameters = parameters,
    .examples =
        (const cli_example[]){{"See the names in a file from torch", "waypost show best.pt"},
                              {"Look for NaNs in the weights at step 1200",
                               "waypost show runs/digits --step 1200 --only model --stats"},
                              {0}},
    .run = run,
};
