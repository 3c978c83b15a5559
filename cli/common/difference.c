/* Differences as text and as JSON. */
#include "common/compare.h"

#include <inttypes.h>
#include <stdio.h>

static const char *distance_text(const cli_distance *distance, char text[192]) {
    if (distance->differing_count == 0) {
        return distance->count > 0 ? "the same numbers" : "";
    }
    char *end =
        text + sprintf(text, "%" PRIu64 " of %" PRIu64 " %s%s differ%s", distance->differing_count,
                       distance->count, distance->numeric ? "element" : "byte",
                       cli_plural(distance->count), distance->differing_count == 1 ? "s" : "");
    if (distance->max_absolute > 0) {
        end += sprintf(end, ", by up to %.3g (relative %.3g)", distance->max_absolute,
                       distance->max_relative);
    }
    if (distance->nan_count > 0) {
        sprintf(end, ", %" PRIu64 " with a NaN", distance->nan_count);
    } else if (distance->numeric && distance->max_absolute == 0) {
        sprintf(end, ", only in the sign of zero");
    }
    return text;
}

void cli_difference_add_row(cli_table *table, const cli_comparison *comparison, size_t index,
                            const char *const sides[2]) {
    const cli_difference *difference = &comparison->items[index];
    char buffer[192];
    const char *distance = distance_text(&difference->distance, buffer);
    cli_table_left(table, CLI_PLAIN, "%s", difference->name);
    if (difference->rank > 0) {
        cli_table_left(table, CLI_DIM, "rank %d", difference->rank);
    } else {
        cli_table_left(table, CLI_DIM, "%s", "");
    }
    if (difference->a == NULL || difference->b == NULL) {
        cli_table_left(table, CLI_WARN, "only in %s: %s", sides[difference->a == NULL],
                       difference->a != NULL ? difference->a : difference->b);
    } else if (difference->change == CLI_CHANGED_DATA) {
        cli_table_left(table, CLI_WARN, "%s", distance[0] != '\0' ? distance : "sizes differ");
    } else {
        cli_table_left(table, CLI_WARN, "%s -> %s%s%s", difference->a, difference->b,
                       distance[0] != '\0' ? ", " : "", distance);
    }
    cli_table_row(table);
}

json_t *cli_comparison_json(const cli_comparison *comparison) {
    static const char *const changes[] = {
        [CLI_ONLY_IN_A] = "only_in_a", [CLI_ONLY_IN_B] = "only_in_b", [CLI_CHANGED_VALUE] = "value",
        [CLI_CHANGED_SHAPE] = "shape", [CLI_CHANGED_DTYPE] = "dtype", [CLI_CHANGED_DATA] = "data"};
    json_t *list = json_array();
    for (size_t i = 0; i < comparison->count; i++) {
        const cli_difference *difference = &comparison->items[i];
        const cli_distance *distance = &difference->distance;
        json_t *object = cli_json_add(list, NULL, json_object());
        cli_json_add(object, "name", cli_json_text(difference->name));
        cli_json_add(object, "rank", json_integer(difference->rank));
        cli_json_add(object, "change", json_string(changes[difference->change]));
        cli_json_add(object, "a", cli_json_text(difference->a));
        cli_json_add(object, "b", cli_json_text(difference->b));
        if (distance->count > 0) {
            cli_json_add(object, "count", cli_json_count(distance->count));
            cli_json_add(object, "differing_count", cli_json_count(distance->differing_count));
        }
        if (distance->count > 0 && distance->numeric) {
            cli_json_add(object, "nan_count", cli_json_count(distance->nan_count));
            cli_json_add(object, "max_absolute", cli_json_real(distance->max_absolute));
            cli_json_add(object, "max_relative", cli_json_real(distance->max_relative));
        }
    }
    return list;
}
