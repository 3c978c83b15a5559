/* waypost prune: retention by hand. */
#include "common/contents.h"

#include <stdlib.h>
#include <string.h>

/* Reads METRIC[:N][:min|max] from the right, so that a metric's name may hold colons. */
static cli_exit read_best(const cli_call *call, const char *text, wp_best *best) {
    char *metric = cli_format("%s", text);
    *best = (wp_best){.metric = metric, .count = 1};
    char *colon = strrchr(metric, ':');
    bool has_mode = colon != NULL && (strcmp(colon, ":min") == 0 || strcmp(colon, ":max") == 0);
    if (has_mode) {
        best->highest = strcmp(colon, ":max") == 0;
        *colon = '\0';
        colon = strrchr(metric, ':');
    }
    if (colon != NULL && colon[1 + strspn(colon + 1, "0123456789")] == '\0') {
        best->count = strtoull(colon + 1, NULL, 10);
        *colon = '\0';
    }
    if (metric[0] == '\0' || best->count == 0) {
        return cli_usage(call->command,
                         "--keep-best takes METRIC[:N][:min|max] with N from 1, such as "
                         "val_loss:3 or accuracy:max, not \"%s\".",
                         text);
    }
    if (!has_mode && wp_metric_prefers_high(metric)) {
        return cli_usage(call->command,
                         "Higher seems better for \"%s\", but --keep-best would keep the lowest. "
                         "Write %s:max, or %s:min.",
                         metric, text, text);
    }
    return CLI_FINE;
}

/* A mistyped metric would keep nothing, and so delete the very checkpoints that it was to save. */
static cli_exit check_metric(const char *path, const wp_listing *listing, const wp_best *best) {
    if (wp_listing_best(listing, best) != NULL) {
        return CLI_FINE;
    }
    json_t *names = cli_metric_names(listing);
    const char **known = cli_allocate(json_object_size(names), sizeof *known);
    size_t count = 0;
    for (void *at = json_object_iter(names); at != NULL; at = json_object_iter_next(names, at)) {
        known[count++] = json_object_iter_key(at);
    }
    bool present = json_object_get(names, best->metric) != NULL;
    const char *likely = present ? NULL : wp_word_suggest(best->metric, known, count);
    cli_refuse(CLI_USAGE, "No checkpoint in %s has a %s \"%s\", so nothing was deleted.%s%s%s",
               path, present ? "finite value for" : "metric", best->metric,
               likely != NULL ? " Did you mean \"" : "", likely != NULL ? likely : "",
               likely != NULL ? "\"?" : "");
    free(known);
    json_decref(names);
    return CLI_USAGE;
}

static cli_exit check_run(const char *path, const wp_keep *keep) {
    wp_listing *listing = NULL;
    wp_error error;
    if (wp_listing_open(path, keep, &listing, &error) != WP_OK) {
        return cli_fail(&error);
    }
    cli_exit status = wp_listing_count(listing) > 0
                          ? CLI_FINE
                          : cli_refuse(CLI_FAILED, "%s holds no checkpoints.", path);
    for (size_t i = 0; i < keep->best_count && status == CLI_FINE; i++) {
        status = check_metric(path, listing, &keep->best[i]);
    }
    wp_listing_free(listing);
    return status;
}

static bool is_cut_down(const wp_checkpoint *checkpoint, bool dry_run) {
    return checkpoint->keep & WP_KEEP_PART && !(checkpoint->keep & WP_KEEP_FOLLOWED) &&
           (dry_run || checkpoint->trimmed_to != NULL);
}

static void print_json(const wp_listing *listing, bool dry_run) {
    json_t *root = json_object();
    cli_json_add(root, "dry_run", json_boolean(dry_run));
    json_t *deleted = cli_json_add(root, "deleted", json_array());
    json_t *kept = cli_json_add(root, "kept", json_array());
    for (size_t i = 0; i < wp_listing_count(listing); i++) {
        const wp_checkpoint *checkpoint = wp_listing_get(listing, i);
        json_t *object = cli_json_add(checkpoint->keep != 0 ? kept : deleted, NULL,
                                      cli_checkpoint_json(checkpoint));
        cli_json_add(
            object, "trimmed",
            json_boolean(checkpoint->trimmed_to != NULL || is_cut_down(checkpoint, dry_run)));
        cli_json_add(object, "reason", cli_json_text(checkpoint->reason));
    }
    cli_json_print(root);
}

static void print_text(const wp_listing *listing, bool dry_run) {
    cli_table table = {0};
    size_t count = wp_listing_count(listing);
    size_t deleted = 0;
    for (size_t i = 0; i < count; i++) {
        const wp_checkpoint *checkpoint = wp_listing_get(listing, i);
        char size[32];
        if (is_cut_down(checkpoint, dry_run)) {
            cli_table_left(&table, CLI_WARN, "%s", dry_run ? "would cut down" : "cut down");
        } else if (checkpoint->keep != 0) {
            cli_table_left(&table, CLI_GOOD, "%s", dry_run ? "would keep" : "kept");
        } else {
            cli_table_left(&table, CLI_WARN, "%s", dry_run ? "would delete" : "deleted");
            deleted++;
        }
        cli_table_left(&table, CLI_PLAIN, "%s", basename(checkpoint->path));
        cli_table_right(&table, CLI_PLAIN, "%s", wp_size_format(checkpoint->size_bytes, size));
        cli_table_left(&table, CLI_DIM, "%s", checkpoint->reason);
        cli_table_row(&table);
    }
    cli_table_print(&table);
    cli_newline();
    cli_line(CLI_PLAIN, "%s %zu of %zu checkpoint%s.%s", dry_run ? "Would delete" : "Deleted",
             deleted, count, cli_plural(count), dry_run ? " Nothing was changed." : "");
}

static cli_exit prune(const cli_call *call, const wp_keep *keep) {
    const char *path = cli_text(call, "RUN");
    bool dry_run = cli_has(call, "--dry-run");
    wp_listing *listing = NULL;
    wp_error error;
    const wp_io *io = cli_progress_begin("Verifying what stays");
    wp_status result = wp_prune(path, keep, dry_run, io, &listing, &error);
    cli_progress_end();
    if (result != WP_OK) {
        return cli_fail(&error);
    }
    if (cli_has(call, "--json")) {
        print_json(listing, dry_run);
    } else {
        print_text(listing, dry_run);
    }
    cli_exit status = CLI_FINE;
    for (size_t i = 0; i < wp_listing_count(listing); i++) {
        const char *damage = wp_listing_get(listing, i)->damage;
        status = damage != NULL ? cli_refuse(CLI_FINDING, "%s", damage) : status;
    }
    wp_listing_free(listing);
    return status;
}

static cli_exit run(const cli_call *call) {
    wp_best *best = cli_allocate(call->count, sizeof *best);
    const char **only = cli_allocate(call->count, sizeof *only);
    wp_keep keep = {.struct_size = sizeof keep,
                    .last = (size_t)cli_number(call, "--keep-last", 0),
                    .every_ns = cli_number(call, "--keep-every", 0),
                    .every_steps = cli_number(call, "--keep-every-steps", 0),
                    .best = best,
                    .only = only};
    cli_exit status = CLI_FINE;
    for (size_t i = 0; i < call->count && status == CLI_FINE; i++) {
        if (strcmp(call->values[i].name, "--keep-best") == 0) {
            status = read_best(call, call->values[i].text, &best[keep.best_count++]);
        } else if (strcmp(call->values[i].name, "--keep-only") == 0) {
            only[keep.only_count++] = call->values[i].text;
        }
    }
    if (keep.last == 0 && keep.every_ns == 0 && keep.every_steps == 0 && keep.best_count == 0) {
        status = cli_usage(call->command, "Say what to keep, with --keep-last, --keep-every, "
                                          "--keep-every-steps or --keep-best.");
    }
    status = status == CLI_FINE ? check_run(cli_text(call, "RUN"), &keep) : status;
    status = status == CLI_FINE ? prune(call, &keep) : status;
    for (size_t i = 0; i < keep.best_count; i++) {
        free((char *)best[i].metric);
    }
    free(best);
    free((void *)only);
    return status;
}

static const cli_parameter parameters[] = {
    {.name = "RUN", .type = CLI_PATH, .help = "A run's folder, which no job is writing."},
    {.name = "--keep-last", .type = CLI_COUNT, .value = "N", .help = "Keep the newest N."},
    {.name = "--keep-every",
     .type = CLI_DURATION,
     .value = "DURATION",
     .help = "Keep one for each stretch of this length, such as 90s, 10m, 2h or 1h30m."},
    {.name = "--keep-every-steps",
     .type = CLI_COUNT,
     .value = "N",
     .help = "Keep one for every N steps."},
    {.name = "--keep-best",
     .type = CLI_TEXT,
     .value = "METRIC[:N][:min|max]",
     .repeats = true,
     .help = "Keep the N best by a metric. The default is the one lowest. May repeat."},
    {.name = "--keep-only",
     .type = CLI_TEXT,
     .value = "ENTRY",
     .repeats = true,
     .help = "Cut all but the last N, the two newest and the pinned down to this. May repeat."},
    {.name = "--dry-run", .type = CLI_SWITCH, .help = "Say what would go, and delete nothing."},
    CLI_JSON_OPTION,
    {0}};

const cli_command cli_prune_command = {
    .name = "prune",
    .summary = "Delete the checkpoints that no rule keeps",
    .description = "A checkpoint stays if any of the rules keeps it, and at least one rule is "
                   "needed. The newest, the pinned and the damaged always stay, and so do your own "
                   "files and what a follower waits for. The survivors are verified first, so that "
                   "a damaged checkpoint cannot "
                   "push out a good one.",
    .parameters = parameters,
    .examples =
        (const cli_example[]){
            {"See what would go",
             "waypost prune runs/digits --keep-last 3 --keep-every 2h --dry-run"},
            {"Keep the two most accurate", "waypost prune runs/digits --keep-best accuracy:2:max"},
            {0}},
    .run = run,
};
