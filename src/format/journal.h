/* The bytes of a run's journal, which docs/format.md describes.
 *
 * Invariants:
 *  1. Bytes are only ever appended.
 *  2. Each record has its own checksum, and a reader passes over whatever is not a record.
 *  3. A page can be read alone: no record crosses its end, and it declares the names that it uses.
 */
#ifndef WP_FORMAT_JOURNAL_H
#define WP_FORMAT_JOURNAL_H

#include "base/buffer.h"
#include "base/kernels.h"
#include "base/table.h"

#define WP_JOURNAL_NAME ".waypost.journal"

enum {
    WP_JOURNAL_VERSION = 1,
    WP_PAGE_BYTES = 65536,
    WP_PAGE_NAMES = 2048,
    WP_RECORD_BYTES = 4096,
    WP_RECORD_VALUES = WP_RECORD_BYTES / 5,
    WP_PAGE_HEADER_BYTES = 64 /* at most */
};

typedef enum wp_record_kind {
    WP_RECORD_PAGE = 0xf1,
    WP_RECORD_NAME,
    WP_RECORD_STEP,
    WP_RECORD_VALUES_OF_STEP, /* more of them, for a step that has its record */
    WP_RECORD_EVENT
} wp_record_kind;

/* Events that complete an earlier one. A history folds them into it. */
#define WP_EVENT_COMMITTED ((wp_event_kind)13)
#define WP_EVENT_COLLECTED ((wp_event_kind)14)
#define WP_EVENT_VERDICT ((wp_event_kind)15)

/* What came before a page. */
typedef struct wp_page_header {
    uint64_t version;
    wp_hash run;
    uint64_t begun_commit; /* the highest that any event has named */
    uint64_t known_commit; /* the highest that is known to have been committed */
} wp_page_header;

void wp_page_header_follow(wp_page_header *header, const wp_event *event);

typedef struct wp_step_value {
    const char *name;
    double value;
    bool is_fingerprint;
} wp_step_value;

/* ---- Writing --------------------------------------------------------------------------------- */

/* Set the first three fields, and zero the rest. */
typedef struct wp_journal_encoder {
    wp_page_header header;
    uint64_t offset;   /* in the file, of the next byte */
    size_t name_count; /* declared in this page, by any process */
    wp_table names;
    wp_arena arena;
} wp_journal_encoder;

/* Each appends to `out`, and marks it as failed if memory runs out. Text is cut to fit a record,
 * and a value with a name that cannot fit is left out. */
void wp_journal_encode_values(wp_journal_encoder *encoder, wp_record_kind kind, int64_t step,
                              int64_t time_ns, const wp_step_value *values, size_t count,
                              wp_buffer *out);
void wp_journal_encode_event(wp_journal_encoder *encoder, const wp_event *event, wp_buffer *out);
void wp_journal_encoder_free(wp_journal_encoder *encoder);

/* ---- Reading --------------------------------------------------------------------------------- */

/* Its text is borrowed from the bytes, and its values last until the next record. */
typedef struct wp_record {
    wp_record_kind kind; /* never WP_RECORD_NAME */
    wp_page_header header;
    wp_event event;
    int64_t step;
    int64_t time_ns;
    const wp_step_value *values;
    size_t value_count;
} wp_record;

typedef struct wp_journal_cursor {
    const uint8_t *data;
    size_t size;
    size_t at;
    size_t page;
    uint64_t unreadable_bytes; /* passed over, padding aside */
    size_t name_count;
    const char *names[WP_PAGE_NAMES];
    wp_step_value values[WP_RECORD_VALUES];
} wp_journal_cursor;

/* `data` begins at the start of a page. */
void wp_journal_cursor_init(wp_journal_cursor *cursor, const void *data, size_t size);
/* False at the end. */
bool wp_journal_cursor_next(wp_journal_cursor *cursor, wp_record *record);
/* Whether a page begins with a header that is intact. */
bool wp_page_header_read(const void *data, size_t size, wp_page_header *header);

/* Whether training goes on from somewhere else after this event. */
static inline bool wp_event_moves(const wp_event *event) {
    return event->kind == WP_EVENT_START || event->kind == WP_EVENT_RESUME ||
           event->kind == WP_EVENT_ROLLBACK;
}

static inline bool wp_event_same_checkpoint(const wp_event *a, const wp_event *b) {
    return a->commit == b->commit && a->step == b->step &&
           a->checkpoint_time_ns == b->checkpoint_time_ns;
}

#endif
