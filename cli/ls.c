/* waypost ls: the checkpoints of a run. */
#include "common/contents.h"
#include "common/plot.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { METRIC_COLUMNS = 6 };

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
    cli_style style = checkpoint->damage != NULL                       ? CLI_BAD
                      : checkpoint->poisoned                           ? CLI_WARN
                      : checkpoint->keep == 0 || checkpoint->abandoned ? CLI_DIM
                                                                       : CLI_PLAIN;
    /* With no manifest to read, only what the folder's name says is known. */
    bool known = (checkpoint->damage == NULL && !checkpoint->archived) || checkpoint->time_ns != 0;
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
    cli_table_left(table, style, "%s%s%s%s%s%s", checkpoint->reason,
                   checkpoint->trimmed_to != NULL ? " (cut down: only " : "",
                   checkpoint->trimmed_to != NULL ? checkpoint->trimmed_to : "",
                   checkpoint->trimmed_to != NULL ? ")" : "",
                   checkpoint->abandoned ? " (abandoned)" : "",
                   checkpoint->poisoned ? " (poisoned: NaN)" : "");
    cli_table_row(table);
}

static cli_series_list series_of(const wp_listing *listing) {
    cli_series_list all = {0};
    for (size_t i = 0; i < wp_listing_count(listing); i++) {
        const wp_checkpoint *checkpoint = wp_listing_get(listing, i);
        for (size_t k = 0; k < checkpoint->metric_count; k++) {
            cli_series *series = cli_series_named(&all, checkpoint->metrics[k].name);
            if (!checkpoint->abandoned) {
                cli_series_add(series, checkpoint->step, checkpoint->metrics[k].value);
            }
        }
    }
    return all;
}

static void print_part(const wp_listing *listing) {
    for (size_t i = 0; i < wp_listing_count(listing); i++) {
        if (wp_listing_get(listing, i)->files_elsewhere > 0) {
            cli_newline();
            cli_line(CLI_WARN,
                     "This folder holds only this node's part of the run. The sizes above "
                     "are those of all nodes together.");
            return;
        }
    }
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

static bool decides_best(const wp_listing *listing, const char *name) {
    const wp_keep *keep = wp_listing_keep(listing);
    for (size_t i = 0; i < keep->best_count; i++) {
        if (strcmp(keep->best[i].metric, name) == 0) {
            return true;
        }
    }
    return false;
}

static void print_total(const wp_listing *listing, const wp_holder *holder) {
    static const char *const states[][2] = {
        [WP_HOLDER_NONE] = {"No job is live", ""},
        [WP_HOLDER_KILLED] = {"No job is live: the last, ", ", did not close the run"},
        [WP_HOLDER_UNSURE] = {"No lock shows here, but ", " has not closed the run"},
        [WP_HOLDER_LIVE] = {"A job is live: ", ""}};
    size_t count = wp_listing_count(listing);
    char size[32];
    if (count > 0) {
        cli_newline();
        cli_write(CLI_PLAIN, "%zu checkpoint%s, %s on disk.%s", count, cli_plural(count),
                  wp_size_format(wp_listing_disk_bytes(listing), size), holder != NULL ? " " : "");
    }
    if (holder != NULL) {
        cli_write(holder->state == WP_HOLDER_LIVE ? CLI_GOOD : CLI_PLAIN, "%s%s%s.",
                  states[holder->state][0], holder->state != WP_HOLDER_NONE ? holder->name : "",
                  states[holder->state][1]);
    }
    cli_newline();
}

static void print_text(const wp_listing *listing, const wp_holder *holder) {
    cli_series_list all = series_of(listing);
    size_t reserved = 0;
    for (size_t i = 0; i < all.count; i++) {
        reserved += decides_best(listing, all.items[i].name);
    }
    const char *columns[METRIC_COLUMNS];
    size_t column_count = 0;
    cli_table sparks = {0};
    for (size_t i = 0; i < all.count; i++) {
        bool decides = decides_best(listing, all.items[i].name);
        reserved -= decides;
        if (column_count < METRIC_COLUMNS &&
            (column_count + reserved < METRIC_COLUMNS || decides)) {
            columns[column_count++] = all.items[i].name;
        }
        cli_spark_add_row(&sparks, &all.items[i]);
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
    cli_series_list_free(&all);

    print_total(listing, holder);
    print_poison(listing);
    print_part(listing);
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

static void print_json(const char *path, const wp_listing *listing, const wp_holder *holder) {
    json_t *root = json_object();
    cli_json_add(root, "path", cli_json_text(path));
    bool is_known = holder != NULL && holder->state != WP_HOLDER_UNSURE;
    cli_json_add(root, "live",
                 is_known ? json_boolean(holder->state == WP_HOLDER_LIVE) : json_null());
    cli_json_add(root, "disk_bytes", cli_json_count(wp_listing_disk_bytes(listing)));
    json_t *list = cli_json_add(root, "checkpoints", json_array());
    for (size_t i = 0; i < wp_listing_count(listing); i++) {
        const wp_checkpoint *checkpoint = wp_listing_get(listing, i);
        json_t *object = cli_json_add(list, NULL, cli_checkpoint_json(checkpoint));
        cli_json_add(object, "run", cli_json_text(checkpoint->run_id));
        cli_json_add(object, "poisoned", json_boolean(checkpoint->poisoned));
        cli_json_add(object, "abandoned", json_boolean(checkpoint->abandoned));
        cli_json_add(object, "trimmed", json_boolean(checkpoint->trimmed_to != NULL));
        cli_json_add(object, "kept", json_boolean(checkpoint->keep != 0));
        cli_json_add(object, "reason", cli_json_text(checkpoint->reason));
    }
    cli_json_print(root);
}

static cli_exit list(const cli_call *call, const char *path) {
    wp_listing *listing = NULL;
    wp_holder found;
    wp_error error;
    if (wp_listing_open(path, NULL, &listing, &error) != WP_OK) {
        return cli_fail(&error);
    }
    const wp_holder *holder = wp_holder_find(path, &found, NULL) == WP_OK ? &found : NULL;
    if (cli_has(call, "--json")) {
        print_json(path, listing, holder);
    } else if (wp_listing_count(listing) > 0) {
        print_text(listing, holder);
    } else {
        cli_line(CLI_PLAIN, "%s holds no checkpoints.", path);
        if (holder != NULL && holder->state != WP_HOLDER_NONE) {
            print_total(listing, holder);
        }
    }
    cli_exit status = mixes_runs(listing) ? CLI_FINDING : CLI_FINE;
    for (size_t i = 0; i < wp_listing_count(listing); i++) {
        status = wp_listing_get(listing, i)->damage != NULL ? CLI_FINDING : status;
    }
    wp_listing_free(listing);
    return status;
}

static cli_exit run(const cli_call *call) {
    char *path = cli_run_path(call);
    cli_exit status = list(call, path);
    free(path);
    return status;
}

const cli_command cli_ls_command = {
    .name = "ls",
    .summary = "List the checkpoints of a run",
    .description = "Lists checkpoints, oldest first, with step, age, size, metrics and the rule "
                   "that keeps each, and draws each metric over the run. NEW leaves out the files "
                   "that are shared with an earlier checkpoint. One in which a tensor has gained a "
                   "NaN is marked as poisoned, and one that a rollback left behind as abandoned. "
                   "One that was cut down names the entries that it has left. "
                   "The last line gives the disk that all take, and whether a job is live.\n"
                   "It reads no tensors, so it sees only some damage. `waypost verify` sees all.",
    .parameters = (const cli_parameter[]){{.name = "RUN",
                                           .type = CLI_PATH,
                                           .help = "A run's folder, a checkpoint or an s3:// URL."},
                                          CLI_JSON_OPTION,
                                          {0}},
    .examples = (const cli_example[]){{"See how a run is going", "waypost ls runs/digits"}, {0}},
    .run = run,
};
