/* What is learned about a checkpoint after its commit: a pin, later metrics, damage. */
#ifndef WP_FORMAT_NOTES_H
#define WP_FORMAT_NOTES_H

#include "base/buffer.h"

#define WP_NOTES_LIMIT_BYTES (UINT64_C(16) << 20U)

typedef struct wp_notes {
    bool sets_pin;
    bool pinned;
    const wp_metric *metrics;
    size_t metric_count;
    const char *damage; /* as a change, "" withdraws an earlier finding */
} wp_notes;

wp_status wp_notes_read(const char *text, size_t size, const char *label, wp_arena *arena,
                        wp_notes *out, wp_error *error);
wp_status wp_notes_write(const wp_notes *notes, wp_buffer *out, wp_error *error);

/* Both borrow strings from their second argument. */
wp_status wp_notes_merge(wp_notes *notes, const wp_notes *change, wp_arena *arena, wp_error *error);
wp_status wp_notes_apply(wp_checkpoint *checkpoint, const wp_notes *notes, wp_arena *arena,
                         wp_error *error);

/* NULL if none has that name. */
const wp_metric *wp_metric_find(const wp_metric *metrics, size_t count, const char *name);
/* Leaves each name once, in its first place and with its last value. */
wp_status wp_metrics_fold(wp_metric *metrics, size_t *count, wp_error *error);
/* Adds `later` to a list of metrics. On equal names the later value wins. */
wp_status wp_metrics_merge(const wp_metric **metrics, size_t *count, const wp_metric *later,
                           size_t later_count, wp_arena *arena, wp_error *error);
/* Refuses a name that is missing, empty or not UTF-8. */
wp_status wp_metrics_check(const wp_metric *metrics, size_t count, wp_error *error);

#endif
