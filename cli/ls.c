/* waypost ls: the checkpoints of a run. */
#include "common/contents.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { METRIC_COLUMNS = 6, SPARK_COLUMNS = 40 };

static bool mixes_runs(const wp_listing *listing) {
    const char *last = "";
    for (size_t i = 0; i < wp_listing_count(listing); i++) {
        const char *id = wp_listing_get(listing, i)->run_id;
        if (*id != '\0' && *last != '\0' && strcmp(id, last) != 0) {
            return true;
        }
        last = *id != '\0' ? id : last;
    }
    return false;
}

static void add_heading(cli_table *table, bool mixed, const char *const *metrics,
                        size_t metric_count) {
    static const char *const titles[] = {"COMMIT", "STEP", "AGE", "SIZE", "NEW"};
    if (mixed) {
        cli_table_left(table, CLI_BOLD, "RUN");
    }
    for (size_t i = 0; i < CLI_COUNT_OF(titles); i++) {
        cli_table_right(table, CLI_BOLD, "%s", titles[i]);
    }
    for (size_t i = 0; i < metric_count; i++) {
        cli_table_right(table, CLI_BOLD, "%s", metrics[i]);
    }
    cli_table_left(table, CLI_BOLD, "KEPT BY");
    cli_table_row(table);
}

static void add_row(cli_table *table, const wp_checkpoint *checkpoint, bool mixed,
                    const char *const *metrics, size_t metric_count) {
    cli_style style = checkpoint->damage != NULL ? CLI_BAD
                      : checkpoint->poisoned     ? CLI_WARN
                      : checkpoint->keep == 0    ? CLI_DIM
                                                 : CLI_PLAIN;
    /* With no manifest to read, only what the folder's name says is known. */
    bool known = checkpoint->damage == NULL || checkpoint->time_ns != 0;
    char text[32];
    if (mixed) {
        cli_table_left(table, style, "%.8s", checkpoint->run_id);
    }
    cli_table_right(table, style, "%" PRIu64, checkpoint->commit);
    cli_table_right(table, style, "%" PRId64, checkpoint->step);
    cli_table_right(table, style, "%s", known ? cli_checkpoint_age(checkpoint, text) : "?");
    cli_table_right(table, style, "%s", known ? wp_size_format(checkpoint->size_bytes, text) : "?");
    cli_table_right(table, style, "%s", known ? wp_size_format(checkpoint->new_bytes, text) : "?");
    for (size_t i = 0; i < metric_count; i++) {
        const wp_metric *metric = cli_checkpoint_metric(checkpoint, metrics[i]);
        cli_table_right(table, metric != NULL && !isfinite(metric->value) ? CLI_WARN : style, "%s",
                        metric != NULL ? cli_metric_format(metric->value, text) : "-");
    }
    cli_table_left(table, style, "%s%s", checkpoint->reason,
                   checkpoint->poisoned ? " (poisoned: NaN)" : "");
    cli_table_row(table);
}

/* Each column shows the mean of its share of the values, or "!" if one of them is not finite. */
static void draw_spark(const double *values, size_t count, char text[3 * SPARK_COLUMNS + 1]) {
    static const char *const bars[] = {"▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"};
    size_t columns = count < SPARK_COLUMNS ? count : SPARK_COLUMNS;
    double means[SPARK_COLUMNS] = {0};
    double low = INFINITY;
    double high = -INFINITY;
    for (size_t column = 0; column < columns; column++) {
        size_t first = column * count / columns;
        size_t end = (column + 1) * count / columns;
        long double sum = 0;
        for (size_t i = first; i < end; i++) {
            sum += values[i];
        }
        /* Halved, so that the widest range of doubles has a finite width. */
        means[column] = (double)(sum / (end - first)) / 2;
        if (isfinite(means[column])) {
            low = fmin(low, means[column]);
            high = fmax(high, means[column]);
        }
    }
    *text = '\0';
    for (size_t column = 0; column < columns; column++) {
        double share = high > low ? (means[column] - low) / (high - low) : 0.4;
        text = stpcpy(text, isfinite(means[column]) ? bars[lround(share * 7)] : "!");
    }
}

static void add_spark(cli_table *table, const wp_listing *listing, const char *name) {
    double *values = cli_allocate(wp_listing_count(listing), sizeof *values);
    size_t count = 0;
    double low = NAN;
    double high = NAN;
    for (size_t i = 0; i < wp_listing_count(listing); i++) {
        const wp_metric *metric = cli_checkpoint_metric(wp_listing_get(listing, i), name);
        if (metric != NULL) {
            values[count++] = metric->value;
            low = fmin(low, metric->value);
            high = fmax(high, metric->value);
        }
    }
    char spark[3 * SPARK_COLUMNS + 1];
    char text[32];
    draw_spark(values, count, spark);
    cli_table_left(table, CLI_PLAIN, "%s", name);
    cli_table_left(table, CLI_GOOD, "%s", spark);
    cli_table_left(table, CLI_PLAIN, "last %s",
                   cli_metric_format(count > 0 ? values[count - 1] : NAN, text));
    cli_table_left(table, CLI_DIM, "min %s", cli_metric_format(low, text));
    cli_table_left(table, CLI_DIM, "max %s", cli_metric_format(high, text));
    cli_table_row(table);
    free(values);
}

/* Names the tensor that went first, in the newest checkpoint that is poisoned. */
static void print_poison(const wp_listing *listing) {
    for (size_t i = wp_listing_count(listing); i-- > 0;) {
        const wp_checkpoint *checkpoint = wp_listing_get(listing, i);
        const wp_poison *first = NULL;
        size_t count = 0;
        for (size_t k = 0; k < checkpoint->poison_count; k++) {
            const wp_poison *poison = &checkpoint->poisons[k];
            count += poison->nan;
            first = poison->nan && (first == NULL || poison->healthy_commit < first->healthy_commit)
                        ? poison
                        : first;
        }
        if (first != NULL) {
            cli_newline();
            cli_write(CLI_WARN, "By step %" PRId64 ", %zu tensor%s gained NaN, first %s",
                      checkpoint->step, count, count == 1 ? " has" : "s have", first->tensor);
            cli_line(CLI_WARN,
                     first->healthy_commit ? ". Commit %" PRIu64 " is the last from before."
                                           : ", before the first save.",
                     first->healthy_commit);
            return;
        }
    }
}

static void print_text(const wp_listing *listing) {
    json_t *names = cli_metric_names(listing);
    const char *columns[METRIC_COLUMNS];
    size_t column_count = 0;
    cli_table sparks = {0};
    for (void *at = json_object_iter(names); at != NULL; at = json_object_iter_next(names, at)) {
        if (column_count < METRIC_COLUMNS) {
            columns[column_count++] = json_object_iter_key(at);
        }
        add_spark(&sparks, listing, json_object_iter_key(at));
    }

    cli_table table = {0};
    bool mixed = mixes_runs(listing);
    size_t count = wp_listing_count(listing);
    add_heading(&table, mixed, columns, column_count);
    for (size_t i = 0; i < count; i++) {
        add_row(&table, wp_listing_get(listing, i), mixed, columns, column_count);
    }
    cli_table_print(&table);
    if (column_count > 0) {
        cli_newline();
    }
    cli_table_print(&sparks);
    json_decref(names);

    print_poison(listing);
    if (mixed) {
        cli_newline();
        cli_line(CLI_BAD, "These checkpoints come from two runs or more, so no job will open this "
                          "folder. Move those of the other runs elsewhere.");
    }

    bool first = true;
    for (size_t i = 0; i < count; i++) {
        const char *damage = wp_listing_get(listing, i)->damage;
        if (damage != NULL) {
            if (first) {
                cli_newline();
            }
            cli_lines(CLI_BAD, 0, damage);
            first = false;
        }
    }
}

static void print_json(const char *path, const wp_listing *listing) {
    json_t *root = json_object();
    cli_json_add(root, "path", cli_json_text(path));
    json_t *list = cli_json_add(root, "checkpoints", json_array());
    for (size_t i = 0; i < wp_listing_count(listing); i++) {
        const wp_checkpoint *checkpoint = wp_listing_get(listing, i);
        json_t *object = cli_json_add(list, NULL, cli_checkpoint_json(checkpoint));
        cli_json_add(object, "run", cli_json_text(checkpoint->run_id));
        cli_json_add(object, "poisoned", json_boolean(checkpoint->poisoned));
        cli_json_add(object, "kept", json_boolean(checkpoint->keep != 0));
        cli_json_add(object, "reason", cli_json_text(checkpoint->reason));
    }
    cli_json_print(root);
}

static cli_exit run(const cli_call *call) {
    const char *path = cli_text(call, "RUN");
    wp_listing *listing = NULL;
    wp_error error;
    if (wp_listing_open(path, NULL, &listing, &error) != WP_OK) {
        return cli_fail(&error);
    }
    if (cli_has(call, "--json")) {
        print_json(path, listing);
    } else if (wp_listing_count(listing) == 0) {
        cli_line(CLI_PLAIN, "%s holds no checkpoints.", path);
    } else {
        print_text(listing);
    }
    cli_exit status = mixes_runs(listing) ? CLI_FINDING : CLI_FINE;
    for (size_t i = 0; i < wp_listing_count(listing); i++) {
        status = wp_listing_get(listing, i)->damage != NULL ? CLI_FINDING : status;
    }
    wp_listing_free(listing);
    return status;
}

const cli_command cli_ls_command = {
    .name = "ls",
    .summary = "List the checkpoints of a run",
    .description = "Lists checkpoints, oldest first, with step, age, size, metrics and the rule "
                   "that keeps each, and draws each metric over the run. NEW leaves out the files "
                   "that are shared with an earlier checkpoint. One in which a tensor has gained a "
                   "NaN is marked as poisoned.\n"
                   "It reads no tensors, so it sees only some damage. `waypost verify` sees all.",
    .parameters = (const cli_parameter[]){{.name = "RUN",
                                           .type = CLI_PATH,
                                           .help = "A run's folder, a checkpoint or an s3:// URL."},
                                          CLI_JSON_OPTION,
                                          {0}},
    .examples = (const cli_example[]){{"See how a run is going", "waypost ls runs/digits"}, {0}},
    .run = run,
};
