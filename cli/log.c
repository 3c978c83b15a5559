/* waypost log: a run's journal. */
#include "common/contents.h"
#include "common/frame.h"
#include "common/plot.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

static const char *const event_names[] = {"",       "start", "resume", "rollback",
                                          "change", "save",  "stop",   "end"};

/* The step has its own column. */
static cli_series_list series_of(const wp_history *history) {
    cli_series_list all = {0};
    for (size_t i = 0; i < wp_history_count(history); i++) {
        const wp_history_step *step = wp_history_get(history, i);
        for (const wp_metric *one = step->metrics; one < step->metrics + step->metric_count;
             one++) {
            if (strcmp(one->name, "step") != 0) {
                cli_series_add(cli_series_named(&all, one->name), step->step, one->value);
            }
        }
    }
    return all;
}

/* ---- For programs ---------------------------------------------------------------------------- */

/* A spreadsheet would run a name such as "=x" or "-loss", and turn "1e3" or "1/2" into a number or
 * a date. An apostrophe keeps it text. */
static void print_csv_name(const char *name) {
    bool guarded = strchr("=+-@'.( \t\r\n0123456789", name[0]) != NULL;
    bool quoted = guarded || strpbrk(name, ",;\"\r\n\t ") != NULL;
    char *shown = wp_text_escape(name, strlen(name), true);
    printf(",%s%s", quoted ? "\"" : "", guarded ? "'" : "");
    for (const char *at = shown != NULL ? shown : ""; *at != '\0'; at++) {
        printf(*at == '"' ? "%c\"" : "%c", *at);
    }
    printf("%s", quoted ? "\"" : "");
    free(shown);
}

static void print_csv_value(double value) {
    char text[32] = "";
    for (int digits = 15; digits <= 17; digits++) {
        snprintf(text, sizeof text, isnan(value) ? "nan" : "%.*g", digits, value);
        digits = strtod(text, NULL) == value ? 17 : digits;
    }
    printf("%s", text);
}

static void print_csv(const wp_history *history, const cli_series_list *all) {
    size_t *printed = cli_allocate(all->count, sizeof *printed);
    printf("step");
    for (size_t k = 0; k < all->count; k++) {
        print_csv_name(all->items[k].name);
    }
    for (size_t i = 0; i < wp_history_count(history); i++) {
        int64_t step = wp_history_get(history, i)->step;
        printf("\n%" PRId64, step);
        for (size_t k = 0; k < all->count; k++) {
            const cli_series *series = &all->items[k];
            printf(",");
            if (printed[k] < series->count && series->steps[printed[k]] == step) {
                print_csv_value(series->values[printed[k]++]);
            }
        }
    }
    printf("\n");
    free(printed);
}

static json_t *event_json(const wp_event *event) {
    json_t *object = json_object();
    cli_json_add(object, "event", json_string(event_names[event->kind]));
    cli_json_add(object, "step", json_integer(event->step));
    cli_json_add(object, "time_ns", json_integer(event->time_ns));
    cli_json_add(object, "text", cli_json_text(event->text));
    if (event->kind == WP_EVENT_RESUME || event->kind == WP_EVENT_ROLLBACK) {
        cli_json_add(object, "commit", cli_json_count(event->commit));
        cli_json_add(object, "last_step", json_integer(event->last_step));
    }
    if (event->kind == WP_EVENT_RESUME) {
        cli_json_add(object, "verdict", json_string(wp_verdict_name(event->verdict)));
        cli_json_add(object, "compared_steps", json_integer(event->compared_steps));
    }
    if (event->kind == WP_EVENT_SAVE) {
        cli_json_add(object, "commit", cli_json_count(event->commit));
        cli_json_add(object, "pause_ns", json_integer(event->pause_ns));
        cli_json_add(object, "duration_ns", json_integer(event->duration_ns));
    }
    return object;
}

static void print_json(const char *path, const wp_history *history) {
    json_t *root = json_object();
    cli_json_add(root, "path", cli_json_text(path));
    json_t *steps = cli_json_add(root, "steps", json_array());
    json_t *events = cli_json_add(root, "events", json_array());
    for (size_t i = 0; i < wp_history_count(history); i++) {
        const wp_history_step *step = wp_history_get(history, i);
        json_t *object = cli_json_add(steps, NULL, json_object());
        cli_json_add(object, "step", json_integer(step->step));
        cli_json_add(object, "time_ns", json_integer(step->time_ns));
        json_t *metrics = cli_json_add(object, "metrics", json_object());
        for (size_t k = 0; k < step->metric_count; k++) {
            cli_json_add(metrics, step->metrics[k].name, cli_json_real(step->metrics[k].value));
        }
    }
    for (size_t i = 0; wp_history_event(history, i) != NULL; i++) {
        cli_json_add(events, NULL, event_json(wp_history_event(history, i)));
    }
    cli_json_print(root);
}

/* ---- For people ------------------------------------------------------------------------------ */

static void begin_event(cli_style style, const wp_event *event) {
    time_t seconds = event->time_ns / 1000000000;
    struct tm local;
    char text[32] = "";
    if (localtime_r(&seconds, &local) != NULL) {
        strftime(text, sizeof text, "%b %d %H:%M:%S", &local);
    }
    cli_write(CLI_DIM, "%s  ", text);
    cli_write(style, "%-8s  ", event_names[event->kind]);
}

static void print_resume(const wp_event *event, bool after_kill) {
    static const cli_style styles[] = {CLI_PLAIN, CLI_GOOD, CLI_PLAIN, CLI_BAD};
    cli_write(CLI_PLAIN, "from step %" PRId64, event->step);
    if (after_kill) {
        cli_write(CLI_PLAIN, ", after a kill at about step %" PRId64, event->last_step);
    }
    cli_write(CLI_PLAIN, ": ");
    cli_write(styles[event->verdict], "%s", wp_verdict_name(event->verdict));
    if (event->verdict == WP_EXACT || event->verdict == WP_CLOSE) {
        cli_write(CLI_PLAIN, " over %" PRId64 " repeated step%s", event->compared_steps,
                  cli_plural((uint64_t)event->compared_steps));
    }
    cli_line(CLI_PLAIN, ".%s%s", *event->text != '\0' ? " " : "", event->text);
}

/* Saves in a row share a line. Returns the index of the event after them. */
static size_t print_saves(const wp_history *history, size_t index, const wp_event *first) {
    const wp_event *last = first;
    size_t count = 0;
    double pause_ns = 0;
    double duration_ns = 0;
    for (const wp_event *one = wp_history_event(history, index);
         one != NULL && one->kind == WP_EVENT_SAVE && one->commit != 0;
         one = wp_history_event(history, index + ++count)) {
        last = one;
        pause_ns = fmax(pause_ns, (double)one->pause_ns);
        duration_ns = fmax(duration_ns, (double)one->duration_ns);
    }
    begin_event(count ? CLI_PLAIN : CLI_WARN, last);
    if (count == 0) {
        cli_line(CLI_WARN, "step %" PRId64 " was not seen to end (%s)", first->step, first->text);
        return index + 1;
    }
    if (count == 1) {
        cli_write(CLI_PLAIN, "step %" PRId64 " (%s): ", first->step, first->text);
    } else {
        cli_write(CLI_PLAIN, "%zu times, steps %" PRId64 " to %" PRId64 ": at most ", count,
                  first->step, last->step);
    }
    cli_line(CLI_PLAIN, "%.1f ms of pause, and %.3g s until durable", pause_ns / 1e6,
             duration_ns / 1e9);
    return index + count;
}

static void print_events(const wp_history *history) {
    bool is_open = false;
    for (size_t i = 0; wp_history_event(history, i) != NULL;) {
        const wp_event *event = wp_history_event(history, i);
        if (event->kind == WP_EVENT_SAVE) {
            i = print_saves(history, i, event);
            continue;
        }
        begin_event(event->kind == WP_EVENT_ROLLBACK ? CLI_WARN : CLI_BOLD, event);
        const char *space = *event->text != '\0' ? " " : "";
        if (event->kind == WP_EVENT_RESUME) {
            print_resume(event, is_open);
        } else if (event->kind == WP_EVENT_ROLLBACK) {
            cli_line(CLI_PLAIN, "from step %" PRId64 " to step %" PRId64 ".%s%s", event->last_step,
                     event->step, space, event->text);
        } else if (event->kind == WP_EVENT_START || event->kind == WP_EVENT_STOP) {
            cli_line(CLI_PLAIN, "at step %" PRId64 "%s%s%s.", event->step,
                     *space && event->kind == WP_EVENT_START ? ", from"
                     : *space                                ? ","
                                                             : "",
                     space, event->text);
        } else {
            cli_line(CLI_PLAIN, "at step %" PRId64 ".%s%s", event->step, space, event->text);
        }
        is_open = event->kind == WP_EVENT_START || event->kind == WP_EVENT_RESUME ||
                  (is_open && event->kind != WP_EVENT_END);
        i++;
    }
}

static void print_text(const char *path, const wp_history *history, const cli_series_list *all) {
    cli_table sparks = {0};
    if (wp_history_event(history, 0) == NULL && wp_history_count(history) == 0) {
        cli_line(CLI_PLAIN, "%s has no journal.", path);
        return;
    }
    print_events(history);
    for (size_t i = 0; i < all->count; i++) {
        cli_spark_add_row(&sparks, &all->items[i]);
    }
    if (all->count > 0) {
        const cli_series *loss = cli_series_find(all, "loss");
        cli_newline();
        cli_table_print(&sparks);
        cli_newline();
        cli_plot(loss != NULL ? loss : all->items);
    }
}

static cli_exit refuse_metric(const char *path, const char *wanted, const cli_series_list *all) {
    size_t size = 1;
    for (size_t i = 0; i < all->count; i++) {
        size += strlen(", ") + strlen(all->items[i].name);
    }
    char *list = cli_allocate(size, 1);
    char *end = list;
    for (size_t i = 0; i < all->count; i++) {
        end = stpcpy(stpcpy(end, i > 0 ? ", " : ""), all->items[i].name);
    }
    cli_exit status = cli_refuse(CLI_USAGE, "%s has no metric %s. It has %s.", path, wanted,
                                 *list != '\0' ? list : "none");
    free(list);
    return status;
}

static cli_exit report(const cli_call *call, const char *path, const wp_history *history) {
    const char *plotted = cli_text(call, "--plot");
    cli_series_list all = series_of(history);
    const cli_series *series = plotted != NULL ? cli_series_find(&all, plotted) : NULL;
    cli_exit status = CLI_FINE;
    if (cli_has(call, "--json")) {
        print_json(path, history);
    } else if (cli_has(call, "--csv")) {
        print_csv(history, &all);
    } else if (plotted == NULL) {
        print_text(path, history, &all);
    } else if (series != NULL) {
        cli_plot(series);
    } else {
        status = refuse_metric(path, plotted, &all);
    }
    if (wp_history_unreadable_bytes(history) > 0) {
        cli_note("%" PRIu64 " bytes of the journal are torn or damaged, and were passed over.",
                 wp_history_unreadable_bytes(history));
    }
    cli_series_list_free(&all);
    return status;
}

static cli_exit run(const cli_call *call) {
    wp_history *history = NULL;
    wp_error error;
    if (cli_has(call, "--json") + cli_has(call, "--csv") + cli_has(call, "--plot") > 1) {
        return cli_usage(call->command, "Give only one of --json, --csv and --plot.");
    }
    char *path = cli_run_path(call);
    cli_exit status = wp_history_open(path, &history, &error) == WP_OK ? report(call, path, history)
                                                                       : cli_fail(&error);
    wp_history_free(history);
    free(path);
    return status;
}

const cli_command cli_log_command = {
    .name = "log",
    .summary = "Show a run's metrics, restarts and rollbacks",
    .description = "Reads the run's journal, also while its job trains. It shows each start, "
                   "resume, rollback and stop, with the verdict on each resume, and draws the "
                   "metrics. Steps that were repeated or rolled back count once, as they are on "
                   "the live line.",
    .parameters =
        (const cli_parameter[]){
            CLI_RUN_ARGUMENT,
            {.name = "--plot",
             .type = CLI_TEXT,
             .value = "METRIC",
             .help = "Draw only this metric."},
            {.name = "--csv", .type = CLI_SWITCH, .help = "Print a row for each step."},
            CLI_JSON_OPTION,
            {0}},
    .examples = (const cli_example[]){{"See the night at a glance", "waypost log runs/digits"},
                                      {"Draw one metric", "waypost log runs/digits --plot loss"},
                                      {0}},
    .run = run,
};
