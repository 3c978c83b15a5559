#include "format/journal.h"

#include "base/bytes.h"
#include "base/checked.h"
#include "base/utf8.h"

#include <math.h>

enum {
    HEAD_BYTES = 3, /* the kind, and the size of the content */
    CHECK_BYTES = 4,
    TIME_BYTES = 6,
    VALUE_BYTES = 10, /* at most */
    STEP_BYTES = 10 + TIME_BYTES,
    LONGEST_TEXT = 2000,
    MILLISECOND_NS = 1000000,
    /* A value's tag is the number of its name, above these bits. */
    IS_FINGERPRINT = 1,
    IS_WHOLE = 2,
    TAG_BITS = 2
};

void wp_page_header_follow(wp_page_header *header, const wp_event *event) {
    header->begun_commit = wp_max(header->begun_commit, event->commit);
    if (event->kind == WP_EVENT_COMMITTED || wp_event_moves(event)) {
        header->known_commit = wp_max(header->known_commit, event->commit);
    }
}

/* ---- Writing --------------------------------------------------------------------------------- */

typedef struct draft {
    size_t size;
    uint8_t bytes[WP_RECORD_BYTES];
} draft;

static void begin(draft *record, wp_record_kind kind) {
    record->bytes[0] = (uint8_t)kind;
    record->size = HEAD_BYTES;
}

static void put_fixed(draft *record, uint64_t value, size_t size) {
    for (size_t i = 0; i < size; i++) {
        record->bytes[record->size + i] = (uint8_t)(value >> (8 * i));
    }
    record->size += size;
}

static void put_number(draft *record, uint64_t value) {
    for (; value >= 0x80; value >>= 7U) {
        record->bytes[record->size++] = (uint8_t)(value | 0x80U);
    }
    record->bytes[record->size++] = (uint8_t)value;
}

static void put_bytes(draft *record, const void *data, size_t size) {
    memcpy(record->bytes + record->size, data, size);
    record->size += size;
}

static void emit(wp_journal_encoder *encoder, draft *record, wp_buffer *out) {
    record->bytes[1] = (uint8_t)(record->size - HEAD_BYTES);
    record->bytes[2] = (uint8_t)((record->size - HEAD_BYTES) >> 8U);
    put_bytes(record, wp_hash_bytes(record->bytes, record->size).bytes, CHECK_BYTES);
    wp_buffer_add(out, record->bytes, record->size);
    encoder->offset += record->size;
}

/* None at the start of a page, until it has its header. */
static size_t room(const wp_journal_encoder *encoder) {
    return (WP_PAGE_BYTES - encoder->offset % WP_PAGE_BYTES) % WP_PAGE_BYTES;
}

static void turn_page(wp_journal_encoder *encoder, wp_buffer *out) {
    static const uint8_t zeros[WP_RECORD_BYTES];
    draft record;
    while (room(encoder)) {
        size_t size = wp_min(room(encoder), sizeof zeros);
        wp_buffer_add(out, zeros, size);
        encoder->offset += size;
    }
    wp_journal_encoder_free(encoder);
    *encoder = (wp_journal_encoder){encoder->header, .offset = encoder->offset};
    begin(&record, WP_RECORD_PAGE);
    put_number(&record, WP_JOURNAL_VERSION);
    put_bytes(&record, encoder->header.run.bytes, sizeof encoder->header.run.bytes);
    put_number(&record, encoder->header.begun_commit);
    put_number(&record, encoder->header.known_commit);
    emit(encoder, &record, out);
}

static size_t declare(wp_journal_encoder *encoder, const char *name, size_t size, wp_buffer *out) {
    draft record;
    const char *key = wp_arena_text(&encoder->arena, name);
    if (!key ||
        wp_table_add(&encoder->names, key, size, encoder->name_count, NULL, NULL) != WP_OK) {
        out->failed = true;
    }
    begin(&record, WP_RECORD_NAME);
    put_number(&record, encoder->name_count);
    put_bytes(&record, name, size + 1);
    emit(encoder, &record, out);
    return encoder->name_count++;
}

static void put_value(draft *record, size_t name, const wp_step_value *value) {
    double number = value->value;
    bool whole = !signbit(number) && number <= UINT32_MAX && number == (uint32_t)number;
    uint64_t bits = whole ? (uint32_t)number : 0;
    memcpy(&bits, &number, whole ? 0 : sizeof bits);
    put_number(record, name << TAG_BITS | (whole ? IS_WHOLE : 0U) |
                           (value->is_fingerprint ? IS_FINGERPRINT : 0U));
    put_fixed(record, bits, whole ? 4 : 8);
}

/* Returns how many values the record, and the page, had room for. */
static size_t put_values(wp_journal_encoder *encoder, draft *record, const wp_step_value *values,
                         size_t count, wp_buffer *out) {
    for (size_t i = 0; i < count; i++) {
        size_t size = strlen(values[i].name);
        size_t name = wp_table_get(&encoder->names, values[i].name, size);
        size_t whole = record->size + VALUE_BYTES + CHECK_BYTES;
        size_t declaration = name == WP_ABSENT ? HEAD_BYTES + 2 + size + 1 + CHECK_BYTES : 0;
        if (size > LONGEST_TEXT) {
            continue;
        }
        if (whole > WP_RECORD_BYTES || whole + declaration > room(encoder) ||
            (declaration && encoder->name_count >= WP_PAGE_NAMES)) {
            return i;
        }
        put_value(record, declaration ? declare(encoder, values[i].name, size, out) : name,
                  &values[i]);
    }
    return count;
}

void wp_journal_encode_values(wp_journal_encoder *encoder, wp_record_kind kind, int64_t step,
                              int64_t time_ns, const wp_step_value *values, size_t count,
                              wp_buffer *out) {
    draft record;
    size_t done = 0;
    for (bool stuck = false;;) {
        if (stuck || room(encoder) < HEAD_BYTES + STEP_BYTES + CHECK_BYTES) {
            turn_page(encoder, out);
        }
        begin(&record, kind);
        put_number(&record, (uint64_t)step);
        put_fixed(&record, (uint64_t)time_ns / MILLISECOND_NS, TIME_BYTES);
        size_t taken = count ? put_values(encoder, &record, values + done, count - done, out) : 0;
        stuck = count && !taken;
        if (!stuck) {
            emit(encoder, &record, out);
            kind = WP_RECORD_VALUES_OF_STEP;
        }
        done += taken;
        if (done == count) {
            return;
        }
    }
}

void wp_journal_encode_event(wp_journal_encoder *encoder, const wp_event *event, wp_buffer *out) {
    const uint64_t numbers[] = {event->kind,
                                (uint64_t)event->step,
                                event->time_ns,
                                event->commit,
                                event->checkpoint_time_ns,
                                event->pause_ns,
                                event->duration_ns,
                                event->verdict,
                                event->compared_steps};
    const char *text = event->text ? event->text : "";
    draft record;
    begin(&record, WP_RECORD_EVENT);
    for (size_t i = 0; i < WP_COUNT(numbers); i++) {
        put_number(&record, numbers[i]);
    }
    put_bytes(&record, text, strnlen(text, LONGEST_TEXT));
    put_fixed(&record, 0, 1);
    if (room(encoder) < record.size + CHECK_BYTES) {
        turn_page(encoder, out);
    }
    emit(encoder, &record, out);
    wp_page_header_follow(&encoder->header, event);
}

void wp_journal_encoder_free(wp_journal_encoder *encoder) {
    wp_table_free(&encoder->names);
    wp_arena_free(&encoder->arena);
}

/* ---- Reading --------------------------------------------------------------------------------- */

static uint64_t take_number(wp_bytes *bytes) {
    uint64_t value = 0;
    for (unsigned shift = 0; shift < 64; shift += 7) {
        uint64_t byte = wp_bytes_little(bytes, 1);
        value |= (byte & 0x7fU) << shift;
        if (byte < 0x80) {
            return value;
        }
    }
    bytes->overrun = true;
    return 0;
}

/* Steps, times and counts. */
static int64_t take_count(wp_bytes *bytes) {
    return (int64_t)(take_number(bytes) & INT64_MAX);
}

static const char *take_text(wp_bytes *bytes) {
    const char *text = (const char *)bytes->at;
    return wp_bytes_take(bytes, strnlen(text, bytes->left) + 1) ? text : "";
}

/* The content of the record at `data`, if there is one and it is intact. */
static bool take_content(const uint8_t *data, size_t size, wp_bytes *content) {
    wp_bytes bytes = {data, wp_min(size, WP_RECORD_BYTES), false};
    if (wp_bytes_little(&bytes, 1) < WP_RECORD_PAGE) {
        return false;
    }
    size_t content_bytes = wp_bytes_little(&bytes, 2);
    *content = (wp_bytes){wp_bytes_take(&bytes, content_bytes), content_bytes, false};
    const uint8_t *check = wp_bytes_take(&bytes, CHECK_BYTES);
    return check &&
           memcmp(check, wp_hash_bytes(data, HEAD_BYTES + content_bytes).bytes, CHECK_BYTES) == 0;
}

static void take_header(wp_bytes *bytes, wp_page_header *header) {
    header->version = take_number(bytes);
    for (size_t i = 0; i < sizeof header->run.bytes; i++) {
        header->run.bytes[i] = (uint8_t)wp_bytes_little(bytes, 1);
    }
    header->begun_commit = take_number(bytes);
    header->known_commit = take_number(bytes);
}

bool wp_page_header_read(const void *data, size_t size, wp_page_header *header) {
    wp_bytes content;
    if (!take_content(data, size, &content) || *(const uint8_t *)data != WP_RECORD_PAGE) {
        return false;
    }
    take_header(&content, header);
    return true;
}

static void take_name(wp_journal_cursor *cursor, wp_bytes *bytes) {
    uint64_t number = take_number(bytes);
    const char *name = take_text(bytes);
    if (number < WP_PAGE_NAMES && *name && wp_utf8_is_valid(name, strlen(name))) {
        while (cursor->name_count <= number) {
            cursor->names[cursor->name_count++] = NULL;
        }
        cursor->names[number] = name;
    }
}

static void take_values(wp_journal_cursor *cursor, wp_bytes *bytes, wp_record *record) {
    record->step = take_count(bytes);
    record->time_ns =
        (int64_t)wp_min(wp_bytes_little(bytes, TIME_BYTES), INT64_MAX / MILLISECOND_NS) *
        MILLISECOND_NS;
    record->values = cursor->values;
    record->value_count = 0;
    while (bytes->left && record->value_count < WP_RECORD_VALUES) {
        uint64_t tag = take_number(bytes);
        uint64_t bits = wp_bytes_little(bytes, tag & IS_WHOLE ? 4 : 8);
        double value = (double)bits;
        memcpy(&value, &bits, tag & IS_WHOLE ? 0 : sizeof value);
        /* The name's own record may be the one that was damaged. */
        if (tag >> TAG_BITS < cursor->name_count && cursor->names[tag >> TAG_BITS]) {
            cursor->values[record->value_count++] =
                (wp_step_value){cursor->names[tag >> TAG_BITS], value, tag & IS_FINGERPRINT};
        }
    }
}

static void take_event(wp_bytes *bytes, wp_event *event) {
    *event = (wp_event){.kind = (wp_event_kind)wp_min(take_number(bytes), UINT8_MAX)};
    event->step = take_count(bytes);
    event->time_ns = take_count(bytes);
    event->commit = take_number(bytes);
    event->checkpoint_time_ns = (int64_t)take_number(bytes);
    event->pause_ns = take_count(bytes);
    event->duration_ns = take_count(bytes);
    uint64_t verdict = take_number(bytes);
    event->verdict = verdict <= WP_DIVERGED ? (wp_verdict)verdict : WP_UNPROVEN;
    event->compared_steps = take_count(bytes);
    event->text = take_text(bytes);
}

void wp_journal_cursor_init(wp_journal_cursor *cursor, const void *data, size_t size) {
    cursor->data = data;
    cursor->size = size;
    cursor->at = cursor->page = cursor->name_count = 0;
    cursor->unreadable_bytes = 0;
}

bool wp_journal_cursor_next(wp_journal_cursor *cursor, wp_record *record) {
    while (cursor->at < cursor->size) {
        const uint8_t *at = cursor->data + cursor->at;
        wp_bytes content;
        if (cursor->page != cursor->at / WP_PAGE_BYTES) {
            cursor->page = cursor->at / WP_PAGE_BYTES;
            cursor->name_count = 0;
        }
        size_t end = wp_min(cursor->size, (cursor->page + 1) * WP_PAGE_BYTES);
        if (!take_content(at, end - cursor->at, &content)) {
            cursor->unreadable_bytes += *at != 0;
            cursor->at++;
            continue;
        }
        cursor->at += HEAD_BYTES + content.left + CHECK_BYTES;
        record->kind = (wp_record_kind)*at;
        switch (record->kind) {
        case WP_RECORD_PAGE:
            take_header(&content, &record->header);
            return true;
        case WP_RECORD_STEP:
        case WP_RECORD_VALUES_OF_STEP:
            take_values(cursor, &content, record);
            break;
        case WP_RECORD_EVENT:
            take_event(&content, &record->event);
            break;
        case WP_RECORD_NAME:
            take_name(cursor, &content);
            continue;
        default:
            continue;
        }
        if (!content.overrun) {
            return true;
        }
    }
    return false;
}
