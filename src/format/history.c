/* A journal falls into stretches, each from one start, resume or rollback to the next. A stretch
 * goes on from the one that saved its checkpoint. The live line is the last stretch and those that
 * it goes on from, each cut at the step where the next took over. */
#include "format/history.h"

#include "base/error.h"
#include "format/journal.h"
#include "format/notes.h"

#include <stdlib.h>

typedef struct stretch {
    size_t from;       /* the offset after which its records end */
    size_t parent;     /* WP_ABSENT after a fresh start */
    int64_t base_step; /* its first step is the one after */
    int64_t live_to;   /* -1 off the live line */
} stretch;

typedef struct noted_event {
    wp_event event;  /* as it is shown */
    uint64_t commit; /* of a save, also if it was never confirmed */
    size_t stretch;
} noted_event;

struct wp_history {
    wp_buffer journal; /* holds all the text */
    stretch *stretches;
    size_t stretch_count;
    size_t stretch_capacity;
    noted_event *events;
    size_t event_count;
    size_t event_capacity;
    wp_history_step *steps;
    size_t step_count;
    size_t step_capacity;
    wp_metric *metrics;
    uint64_t unreadable_bytes;
    wp_journal_cursor cursor;
};

/* ---- Events and stretches -------------------------------------------------------------------- */

static wp_status add_stretch(wp_history *history, size_t from, size_t parent, int64_t base_step,
                             wp_error *error) {
    WP_TRY(WP_RESERVE(history->stretches, history->stretch_capacity, history->stretch_count + 1,
                      error));
    history->stretches[history->stretch_count++] = (stretch){from, parent, base_step, -1};
    return WP_OK;
}

/* A checkpoint that the journal did not see saved is taken to lie on the line so far. */
static size_t find_parent(const wp_history *history, const wp_event *move) {
    if (move->kind == WP_EVENT_START) {
        return WP_ABSENT;
    }
    for (size_t i = history->event_count; i > 0; i--) {
        wp_event save = history->events[i - 1].event;
        save.commit = history->events[i - 1].commit;
        if (save.kind == WP_EVENT_SAVE && wp_event_same_checkpoint(&save, move)) {
            return history->events[i - 1].stretch;
        }
    }
    return history->stretch_count - 1;
}

/* The last event of a kind in the stretch in progress, or NULL. */
static wp_event *last_event(const wp_history *history, wp_event_kind kind) {
    for (size_t i = history->event_count;
         i > 0 && history->events[i - 1].stretch == history->stretch_count - 1; i--) {
        if (history->events[i - 1].event.kind == kind) {
            return &history->events[i - 1].event;
        }
    }
    return NULL;
}

static void complete_event(const wp_history *history, const wp_event *news) {
    wp_event *event =
        last_event(history, news->kind == WP_EVENT_VERDICT ? WP_EVENT_RESUME : WP_EVENT_SAVE);
    if (event && news->kind == WP_EVENT_VERDICT) {
        event->verdict = news->verdict;
        event->compared_steps = news->compared_steps;
        event->text = news->text;
    } else if (event && event->step == news->step && news->kind == WP_EVENT_COMMITTED) {
        event->commit = news->commit;
        event->duration_ns = news->duration_ns;
    } else if (event && event->step == news->step) {
        event->pause_ns = news->pause_ns;
        event->text = *news->text ? news->text : event->text;
    }
}

static wp_status add_event(wp_history *history, const wp_event *event, size_t from,
                           int64_t last_step, wp_error *error) {
    if (event->kind >= WP_EVENT_COMMITTED && event->kind <= WP_EVENT_VERDICT) {
        complete_event(history, event);
    }
    if (event->kind < WP_EVENT_START || event->kind > WP_EVENT_END) {
        return WP_OK;
    }
    if (wp_event_moves(event)) {
        WP_TRY(add_stretch(history, from, find_parent(history, event), event->step, error));
    }
    WP_TRY(WP_RESERVE(history->events, history->event_capacity, history->event_count + 1, error));
    noted_event *noted = &history->events[history->event_count++];
    *noted = (noted_event){*event, event->commit, history->stretch_count - 1};
    noted->event.last_step = last_step;
    noted->event.commit = event->kind == WP_EVENT_SAVE ? 0 : event->commit;
    return WP_OK;
}

static wp_status find_stretches(wp_history *history, const char *label, wp_error *error) {
    wp_journal_cursor *cursor = &history->cursor;
    wp_record record;
    int64_t step = 0;
    WP_TRY(add_stretch(history, 0, WP_ABSENT, 0, error));
    wp_journal_cursor_init(cursor, history->journal.data, history->journal.size);
    for (size_t from = 0; wp_journal_cursor_next(cursor, &record); from = cursor->at) {
        if (record.kind == WP_RECORD_PAGE && record.header.version > WP_JOURNAL_VERSION) {
            return WP_FAIL(error, WP_TOO_NEW, "A later release of Waypost wrote %s.", label);
        }
        if (record.kind == WP_RECORD_EVENT) {
            WP_TRY(add_event(history, &record.event, from, step, error));
            step = wp_event_moves(&record.event) ? record.event.step : step;
        } else if (record.kind == WP_RECORD_STEP) {
            /* The event that went back was lost. */
            WP_TRY(record.step > step ? WP_OK
                                      : add_stretch(history, from, history->stretch_count - 1,
                                                    record.step - 1, error));
            step = record.step;
        }
    }
    history->unreadable_bytes = cursor->unreadable_bytes;
    step = INT64_MAX;
    for (size_t i = history->stretch_count - 1; i != WP_ABSENT; i = history->stretches[i].parent) {
        history->stretches[i].live_to = step;
        step = history->stretches[i].base_step < step ? history->stretches[i].base_step : step;
    }
    return WP_OK;
}

/* ---- Steps ----------------------------------------------------------------------------------- */

/* `*at` is the stretch that the cursor is in. */
static bool next_live(wp_history *history, size_t *at, wp_record *record) {
    while (wp_journal_cursor_next(&history->cursor, record)) {
        while (*at + 1 < history->stretch_count &&
               history->stretches[*at + 1].from < history->cursor.at) {
            ++*at;
        }
        if ((record->kind == WP_RECORD_STEP || record->kind == WP_RECORD_VALUES_OF_STEP) &&
            record->step <= history->stretches[*at].live_to) {
            return true;
        }
    }
    return false;
}

static int compare_steps(const void *key, const void *item) {
    int64_t left = *(const int64_t *)key;
    int64_t right = ((const wp_history_step *)item)->step;
    return (left > right) - (left < right);
}

static wp_history_step *find_step(const wp_history *history, int64_t step, size_t guess) {
    if (guess < history->step_count && history->steps[guess].step == step) {
        return &history->steps[guess];
    }
    return history->step_count ? bsearch(&step, history->steps, history->step_count,
                                         sizeof *history->steps, compare_steps)
                               : NULL;
}

static wp_status count_steps(wp_history *history, size_t *total, wp_error *error) {
    wp_record record;
    wp_journal_cursor_init(&history->cursor, history->journal.data, history->journal.size);
    for (size_t at = 0; next_live(history, &at, &record);) {
        size_t count = history->step_count;
        if (!count || history->steps[count - 1].step < record.step) {
            WP_TRY(WP_RESERVE(history->steps, history->step_capacity, count + 1, error));
            history->steps[history->step_count++] =
                (wp_history_step){record.step, .time_ns = record.time_ns};
        }
        wp_history_step *step = find_step(history, record.step, history->step_count - 1);
        for (size_t i = 0; step && i < record.value_count; i++) {
            step->metric_count += !record.values[i].is_fingerprint;
            *total += !record.values[i].is_fingerprint;
        }
    }
    return WP_OK;
}

static wp_status fill_steps(wp_history *history, size_t total, wp_error *error) {
    wp_record record;
    wp_metric *next = history->metrics = calloc(total + 1, sizeof *next);
    WP_TRY(next ? WP_OK : WP_OUT_OF_MEMORY(error));
    for (size_t i = 0; i < history->step_count; i++) {
        history->steps[i].metrics = next;
        next += history->steps[i].metric_count;
        history->steps[i].metric_count = 0;
    }
    wp_journal_cursor_init(&history->cursor, history->journal.data, history->journal.size);
    for (size_t at = 0, guess = 0; next_live(history, &at, &record);) {
        wp_history_step *step = find_step(history, record.step, guess);
        guess = step ? (size_t)(step - history->steps) + 1 : guess;
        for (size_t i = 0; step && i < record.value_count; i++) {
            const wp_step_value *value = &record.values[i];
            if (!value->is_fingerprint) {
                history->metrics[step->metrics - history->metrics + step->metric_count++] =
                    (wp_metric){value->name, value->value};
            }
        }
    }
    for (size_t i = 0; i < history->step_count; i++) {
        wp_history_step *step = &history->steps[i];
        WP_TRY(wp_metrics_fold(history->metrics + (step->metrics - history->metrics),
                               &step->metric_count, error));
    }
    return WP_OK;
}

wp_status wp_history_parse(wp_buffer *journal, const char *label, wp_history **out,
                           wp_error *error) {
    wp_status status = WP_OK;
    size_t total = 0;
    wp_history *history = *out = calloc(1, sizeof *history);
    if (!history) {
        wp_buffer_free(journal);
        return WP_OUT_OF_MEMORY(error);
    }
    history->journal = *journal;
    *journal = (wp_buffer){0};
    WP_CHECK(find_stretches(history, label, error));
    WP_CHECK(count_steps(history, &total, error));
    WP_CHECK(fill_steps(history, total, error));
    return WP_OK;
done:
    wp_history_free(history);
    *out = NULL;
    return status;
}

const wp_history_step *wp_history_get(const wp_history *history, size_t index) {
    return index < history->step_count ? &history->steps[index] : NULL;
}

size_t wp_history_count(const wp_history *history) {
    return history->step_count;
}

const wp_event *wp_history_event(const wp_history *history, size_t index) {
    return index < history->event_count ? &history->events[index].event : NULL;
}

uint64_t wp_history_unreadable_bytes(const wp_history *history) {
    return history->unreadable_bytes;
}

void wp_history_free(wp_history *history) {
    if (history) {
        wp_buffer_free(&history->journal);
        free(history->stretches);
        free(history->events);
        free(history->steps);
        free(history->metrics);
        free(history);
    }
}
