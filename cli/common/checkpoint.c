/* The facts about a checkpoint that need no tensor to be read. */
#include "common/contents.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

char *cli_run_path(const cli_call *call) {
    const char *given = cli_text(call, "RUN");
    char *found = wp_run_locate(given);
    if (found != NULL && strcmp(found, given) != 0) {
        cli_note("The run is in %s.", found);
    }
    return found != NULL ? found : cli_format("%s", given);
}

json_t *cli_checkpoint_json(const wp_checkpoint *checkpoint) {
    json_t *object = json_object();
    cli_json_add(object, "path", cli_json_text(checkpoint->path));
    cli_json_add(object, "step", json_integer(checkpoint->step));
    cli_json_add(object, "commit", cli_json_count(checkpoint->commit));
    cli_json_add(object, "parent_commit", cli_json_count(checkpoint->parent_commit));
    cli_json_add(object, "time_ns", json_integer(checkpoint->time_ns));
    cli_json_add(object, "world_size", json_integer(checkpoint->world_size));
    cli_json_add(object, "tensor_count", cli_json_count(checkpoint->tensor_count));
    cli_json_add(object, "size_bytes", cli_json_count(checkpoint->size_bytes));
    cli_json_add(object, "new_bytes", cli_json_count(checkpoint->new_bytes));
    json_t *metrics = cli_json_add(object, "metrics", json_object());
    for (size_t i = 0; i < checkpoint->metric_count; i++) {
        const wp_metric *metric = &checkpoint->metrics[i];
        cli_json_add(metrics, metric->name, cli_json_real(metric->value));
    }
    cli_json_add(object, "pinned", json_boolean(checkpoint->pinned));
    cli_json_add(object, "damage", cli_json_text(checkpoint->damage));
    return object;
}

const wp_metric *cli_checkpoint_metric(const wp_checkpoint *checkpoint, const char *name) {
    for (size_t i = 0; i < checkpoint->metric_count; i++) {
        if (strcmp(checkpoint->metrics[i].name, name) == 0) {
            return &checkpoint->metrics[i];
        }
    }
    return NULL;
}

const char *cli_checkpoint_age(const wp_checkpoint *checkpoint, char text[32]) {
    static const struct {
        int64_t seconds;
        int64_t from; /* "90m" says more than "1h" */
        char letter;
    } units[] = {{86400, 2, 'd'}, {3600, 2, 'h'}, {60, 2, 'm'}, {1, 0, 's'}};
    int64_t seconds = (int64_t)time(NULL) - checkpoint->time_ns / 1000000000;
    seconds = seconds > 0 ? seconds : 0;
    size_t unit = 0;
    while (seconds < units[unit].seconds * units[unit].from) {
        unit++;
    }
    snprintf(text, 32, "%" PRId64 "%c", seconds / units[unit].seconds, units[unit].letter);
    return text;
}

const char *cli_metric_format(double value, char text[32]) {
    if (isnan(value)) {
        return "NaN";
    }
    snprintf(text, 32, fabs(value) >= 1e5 && fabs(value) < 1e12 ? "%.0f" : "%.5g", value);
    return text;
}

json_t *cli_metric_names(const wp_listing *listing) {
    json_t *names = json_object();
    for (size_t i = 0; i < wp_listing_count(listing); i++) {
        const wp_checkpoint *checkpoint = wp_listing_get(listing, i);
        for (size_t j = 0; j < checkpoint->metric_count; j++) {
            /* Unchecked, since a name that was mended would no longer find its metric. */
            json_object_set_new_nocheck(names, checkpoint->metrics[j].name, json_null());
        }
    }
    return names;
}
