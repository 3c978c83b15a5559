#include "run/journal_tail.h"

#include "base/checked.h"
#include "base/error.h"
#include "os/file.h"

#include <stdlib.h>

typedef struct pages {
    wp_file file;
    uint64_t count;
    wp_journal_cursor cursor;
    uint8_t bytes[WP_PAGE_BYTES];
} pages;

/* Close `*out` whatever the result. */
static wp_status open_pages(const char *path, pages **out, wp_error *error) {
    pages *journal = *out = calloc(1, sizeof *journal);
    WP_TRY(journal ? WP_OK : WP_OUT_OF_MEMORY(error));
    wp_status status = wp_file_open(&journal->file, path, error);
    journal->count = (journal->file.size_bytes + WP_PAGE_BYTES - 1) / WP_PAGE_BYTES;
    return status == WP_NOT_FOUND ? WP_OK : status;
}

static void close_pages(pages *journal) {
    if (journal) {
        wp_file_close(&journal->file);
        free(journal);
    }
}

static wp_status read_page(pages *journal, uint64_t page, size_t limit_bytes, wp_error *error) {
    size_t size = wp_min(journal->file.size_bytes - page * WP_PAGE_BYTES, limit_bytes);
    wp_journal_cursor_init(&journal->cursor, journal->bytes, size);
    return wp_file_read(&journal->file, page * WP_PAGE_BYTES, journal->bytes, size, error);
}

/* The last page that comes before all events of that commit, or else the first. */
static wp_status find_page(pages *journal, uint64_t commit, uint64_t *page, wp_error *error) {
    for (*page = journal->count; *page > 0;) {
        wp_page_header header;
        WP_TRY(read_page(journal, --*page, WP_PAGE_HEADER_BYTES, error));
        if (wp_page_header_read(journal->bytes, journal->cursor.size, &header) &&
            header.begun_commit < commit) {
            break;
        }
    }
    return WP_OK;
}

wp_status wp_journal_find_end(const char *path, wp_journal_end *end, wp_error *error) {
    wp_status status = WP_OK;
    pages *journal = NULL;
    uint64_t page = 0;
    wp_record record;
    *end = (wp_journal_end){0};
    WP_CHECK(open_pages(path, &journal, error));
    WP_CHECK(find_page(journal, UINT64_MAX, &page, error));
    for (; page < journal->count; page++) {
        WP_CHECK(read_page(journal, page, WP_PAGE_BYTES, error));
        while (wp_journal_cursor_next(&journal->cursor, &record)) {
            if (record.kind == WP_RECORD_PAGE) {
                end->header = record.header;
            } else if (record.kind == WP_RECORD_EVENT) {
                wp_page_header_follow(&end->header, &record.event);
            }
        }
    }
    end->size_bytes = journal->file.size_bytes;
    end->name_count = journal->cursor.name_count;
done:
    close_pages(journal);
    return status;
}

typedef struct search {
    const wp_event *checkpoint;
    wp_comparison *comparison;
    bool follows; /* the records in hand go on from the checkpoint, with nothing changed */
    bool done;
} search;

static wp_status take_record(search *job, const wp_record *record, wp_error *error) {
    const wp_event *event = &record->event;
    if (record->kind != WP_RECORD_EVENT) {
        return job->follows && record->kind != WP_RECORD_PAGE
                   ? wp_comparison_expect(job->comparison, record, &job->done, error)
                   : WP_OK;
    }
    if (wp_event_moves(event) || event->kind == WP_EVENT_CHANGE) {
        job->follows = false;
        job->done = job->comparison->step_count > 0;
    }
    if ((event->kind == WP_EVENT_SAVE || event->kind == WP_EVENT_RESUME) && !job->done &&
        wp_event_same_checkpoint(event, job->checkpoint)) {
        job->follows = true;
        job->comparison->repeats_resume = event->kind == WP_EVENT_RESUME;
    }
    return WP_OK;
}

wp_status wp_journal_find_repeats(const char *path, const wp_event *checkpoint,
                                  wp_comparison *comparison, wp_error *error) {
    wp_status status = WP_OK;
    search job = {checkpoint, .comparison = comparison};
    pages *journal = NULL;
    uint64_t page = 0;
    wp_record record;
    WP_CHECK(open_pages(path, &journal, error));
    WP_CHECK(find_page(journal, checkpoint->commit, &page, error));
    for (; page < journal->count && !job.done; page++) {
        WP_CHECK(read_page(journal, page, WP_PAGE_BYTES, error));
        while (!job.done && wp_journal_cursor_next(&journal->cursor, &record)) {
            WP_CHECK(take_record(&job, &record, error));
        }
    }
done:
    close_pages(journal);
    return status;
}
