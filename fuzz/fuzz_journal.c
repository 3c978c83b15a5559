/* The input is the records of a journal, whose checksums are mended here. */
#include "format/history.h"
#include "policy/proof.h"
#include "support.h"

#include <stdlib.h>
#include <string.h>

static void mend(uint8_t *bytes, size_t size) {
    for (size_t at = 0; at + 7 <= size;) {
        size_t checked = 3 + bytes[at + 1] + 256 * (size_t)bytes[at + 2];
        if (at + checked + 4 > size) {
            return;
        }
        memcpy(bytes + at + checked, wp_hash_bytes(bytes + at, checked).bytes, 4);
        at += checked + 4;
    }
}

/* Its steps serve as the first time, and then as the second. */
static void compare(const wp_buffer *journal) {
    wp_journal_cursor *cursor = malloc(sizeof *cursor);
    wp_comparison comparison = {.rounding = WP_ROUNDING};
    wp_record record;
    FUZZ_REQUIRE(cursor);
    for (int turn = 0; turn < 2; turn++) {
        wp_journal_cursor_init(cursor, journal->data, journal->size);
        while (wp_journal_cursor_next(cursor, &record)) {
            if (record.kind == WP_RECORD_STEP && turn == 0) {
                FUZZ_REQUIRE(wp_comparison_expect(&comparison, &record, &(bool){0}, NULL) == WP_OK);
            } else if (record.kind == WP_RECORD_STEP) {
                wp_comparison_repeat(&comparison, record.step, record.values, record.value_count,
                                     true);
            }
        }
        if (turn == 0) {
            wp_comparison_begin(&comparison);
        }
    }
    wp_comparison_free(&comparison);
    free(cursor);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    wp_error error = {0};
    wp_buffer journal = {0};
    wp_history *history = NULL;
    wp_buffer_add(&journal, data, size);
    mend((uint8_t *)journal.data, journal.size);
    compare(&journal);
    fuzz_check_error(wp_history_parse(&journal, "journal", &history, &error), &error);
    for (size_t i = 1; history && i < wp_history_count(history); i++) {
        FUZZ_REQUIRE(wp_history_get(history, i - 1)->step < wp_history_get(history, i)->step);
    }
    wp_history_free(history);
    return 0;
}
