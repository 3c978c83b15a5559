/* What a user should hear of without having asked. */
#include "policy/words.h"
#include "run/run.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>

#define DAY_NS (24.0 * 3600 * (double)WP_SECOND_NS)

/* A validation loss may be NaN for "none yet". */
static const wp_metric *nan_metric(const wp_checkpoint *checkpoint) {
    for (size_t i = 0; i < checkpoint->metric_count; i++) {
        if (isnan(checkpoint->metrics[i].value) &&
            strcasestr(checkpoint->metrics[i].name, "loss") &&
            !wp_name_has_word(checkpoint->metrics[i].name,
                              " best dev eval test val valid validation ")) {
            return &checkpoint->metrics[i];
        }
    }
    return NULL;
}

static const wp_poison *first_nan(const wp_checkpoint *checkpoint) {
    const wp_poison *first = NULL;
    for (size_t i = 0; i < checkpoint->poison_count; i++) {
        const wp_poison *one = &checkpoint->poisons[i];
        first = one->nan && (!first || one->healthy_commit < first->healthy_commit) ? one : first;
    }
    return first;
}

/* -1 if none is left. */
static int64_t last_healthy_step(wp_run *run, const wp_checkpoint *restored) {
    wp_catalog catalog = {0};
    int64_t step = -1;
    bool listed = wp_run_folder_list(run->folder, &catalog, NULL) == WP_OK &&
                  wp_line_mark(catalog.items, catalog.count, restored->commit, NULL) == WP_OK;
    for (size_t i = 0; listed && i < catalog.count; i++) {
        const wp_checkpoint *one = catalog.items[i];
        bool sick = restored->poisoned ? one->poisoned : nan_metric(one) != NULL;
        step = one->abandoned || one->damage || sick ? step : one->step;
    }
    wp_catalog_free(&catalog);
    return step;
}

static void add_shell_word(wp_buffer *text, const char *word) {
    static const char plain[] =
        "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789/._-";
    const char *quote = word[strspn(word, plain)] ? "'" : "";
    wp_buffer_text(text, quote);
    for (; *word; word++) {
        wp_buffer_add(text, *word == '\'' ? "'\\''" : word, *word == '\'' ? 4 : 1);
    }
    wp_buffer_text(text, quote);
}

/* Checkpoints of the first release have no marks on their tensors, so a loss counts too. */
void wp_run_remark_on_nan(wp_run *run) {
    const wp_checkpoint *restored = wp_run_restored(run);
    const wp_poison *poison = first_nan(restored);
    const wp_metric *metric = nan_metric(restored);
    if (!poison && !metric) {
        return;
    }
    wp_buffer text = {0};
    int64_t healthy = last_healthy_step(run, restored);
    wp_buffer_printf(&text, "The checkpoint of step %" PRId64 " holds NaN in %s%s. ",
                     restored->step, poison ? "" : "its metric ",
                     poison ? poison->tensor : metric->name);
    if (healthy < 0) {
        wp_buffer_text(&text, "No checkpoint from before that is left.");
    } else {
        wp_buffer_printf(&text,
                         "The last healthy one is of step %" PRId64 ". To go back to it, stop the "
                         "job and run: waypost rollback ",
                         healthy);
        add_shell_word(&text, run->config.directory);
        wp_buffer_printf(&text, " --to %" PRId64, healthy);
    }
    wp_inbox_post(&run->inbox, WP_WARNING, "%s", wp_buffer_string(&text));
    wp_buffer_free(&text);
}

void wp_run_remark_on_disk(wp_run *run, uint64_t size_bytes, int64_t step_ns) {
    double period_ns = wp_schedule_period_ns(&run->schedule, (double)step_ns);
    double day_bytes = fmin((double)size_bytes * DAY_NS / fmax(period_ns, 1), 0x1p63);
    char each[32];
    char day[32];
    wp_inbox_post(&run->inbox, WP_NOTICE,
                  "%s keeps every checkpoint: %s each, and up to %s a day at this pace. To keep "
                  "fewer, set a rule such as keep_last.",
                  run->config.directory, wp_size_format(size_bytes, each),
                  wp_size_format((uint64_t)day_bytes, day));
}
