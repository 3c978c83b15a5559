/* Appending to a run's journal. Only the holder of the run's lock does.
 *
 * Any thread may append, and that only fills a buffer. A thread of the journal's own empties it,
 * and ends when nothing comes for a second. A failure to write becomes one warning: the bytes wait
 * for the disk to recover, and past a limit new steps are dropped. NULL is a journal that is off.
 */
#ifndef WP_RUN_JOURNAL_H
#define WP_RUN_JOURNAL_H

#include "format/manifest.h"
#include "run/inbox.h"
#include "run/journal_tail.h"

typedef struct wp_journal wp_journal;

/* It goes on from `end`. `inbox` may be NULL. */
wp_status wp_journal_open(const char *path, const wp_journal_end *end, wp_inbox *inbox,
                          bool may_use_thread, wp_journal **out, wp_error *error);

/* With `at_once`, as for an event, the caller writes it itself if the file system is quick. */
void wp_journal_values(wp_journal *journal, wp_record_kind kind, int64_t step, int64_t time_ns,
                       const wp_step_value *values, size_t count, bool at_once);
/* The time is filled in. */
void wp_journal_event(wp_journal *journal, const wp_event *event);

/* Hands all that was appended to the file system, on this thread. */
void wp_journal_flush(wp_journal *journal);
/* Flushes, syncs and frees it. */
void wp_journal_close(wp_journal *journal);

/* An event about that checkpoint. */
wp_event wp_event_at(wp_event_kind kind, const wp_summary *checkpoint, const char *text);

typedef struct wp_words {
    char text[256];
} wp_words;

/* For its event: "Kept data, ema.", or nothing. */
wp_words wp_rollback_words(const wp_rollback *rollback);

/* For a run that no job has open. One with no journal gets none. */
void wp_journal_note_rollback(const char *directory, const wp_summary *target, const char *text);

#endif
