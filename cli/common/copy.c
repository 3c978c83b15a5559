#include "common/copy.h"

#include <inttypes.h>

typedef struct tally {
    json_t *list; /* NULL unless the report is JSON */
    uint64_t copied;
    uint64_t present;
    uint64_t damaged;
    uint64_t moved_bytes;
} tally;

static void add_json(json_t *list, const wp_mirrored *checkpoint, const char *result) {
    json_t *item = cli_json_add(list, NULL, json_object());
    cli_json_add(item, "name", cli_json_text(checkpoint->name));
    cli_json_add(item, "step", json_integer(checkpoint->step));
    cli_json_add(item, "result", cli_json_text(result));
    cli_json_add(item, "size_bytes", cli_json_count(checkpoint->size_bytes));
    cli_json_add(item, "moved_bytes", cli_json_count(checkpoint->moved_bytes));
    cli_json_add(item, "damage", cli_json_text(checkpoint->damage));
}

static void report(void *context, const wp_mirrored *checkpoint) {
    tally *sums = context;
    bool copied = !checkpoint->damage && !checkpoint->was_present;
    sums->copied += copied;
    sums->present += checkpoint->was_present;
    sums->damaged += checkpoint->damage != NULL;
    sums->moved_bytes += checkpoint->moved_bytes;
    char size[32];
    char moved[32];
    if (sums->list) {
        add_json(sums->list, checkpoint,
                 copied               ? "copied"
                 : checkpoint->damage ? "damaged"
                                      : "present");
    } else if (checkpoint->damage) {
        cli_line(CLI_BAD, "%s  not copied", checkpoint->name);
        cli_lines(CLI_PLAIN, 2, checkpoint->damage);
    } else if (copied) {
        cli_line(CLI_PLAIN, "%s  %s, of which %s over the network", checkpoint->name,
                 wp_size_format(checkpoint->size_bytes, size),
                 wp_size_format(checkpoint->moved_bytes, moved));
    }
}

static void remark(void *context, wp_level level, const char *message) {
    (void)context;
    (void)level;
    cli_note("%s", message);
}

static void summarize(const tally *sums, const char *to) {
    cli_write(CLI_PLAIN, "Copied %" PRIu64 " checkpoint%s to %s.", sums->copied,
              cli_plural(sums->copied), to);
    if (sums->present) {
        cli_write(CLI_PLAIN, " %" PRIu64 " %s there already.", sums->present,
                  sums->present == 1 ? "was" : "were");
    }
    if (sums->damaged) {
        cli_write(CLI_BAD, " %" PRIu64 " %s damaged.", sums->damaged,
                  sums->damaged == 1 ? "is" : "are");
    }
    cli_newline();
}

cli_exit cli_copy(const cli_call *call, cli_copy_fn copy, const char *from, const char *to) {
    if (cli_has(call, "--newest") && cli_has(call, "--step")) {
        return cli_usage(call->command, "Give --newest or --step, not both.");
    }
    json_t *root = cli_has(call, "--json") ? json_object() : NULL;
    tally sums = {.list = root ? cli_json_add(root, "checkpoints", json_array()) : NULL};
    const wp_mirror_options options = {.struct_size = sizeof options,
                                       .newest = cli_has(call, "--newest"),
                                       .has_step = cli_has(call, "--step"),
                                       .step = cli_number(call, "--step", 0),
                                       .io = cli_progress_begin("Copying"),
                                       .context = &sums,
                                       .on_checkpoint = report,
                                       .on_message = remark};
    wp_error error;
    wp_status status = copy(from, to, &options, &error);
    cli_progress_end();
    if (status != WP_OK && !(status == WP_CORRUPT && sums.damaged)) {
        json_decref(root);
        return cli_fail(&error);
    }
    if (root) {
        cli_json_add(root, "moved_bytes", cli_json_count(sums.moved_bytes));
        cli_json_print(root);
    } else {
        summarize(&sums, to);
    }
    return sums.damaged ? CLI_FINDING : CLI_FINE;
}
