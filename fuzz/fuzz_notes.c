/* The input is a notes.json. What is accepted must survive being written and read again. */
#include "format/notes.h"
#include "support.h"

#include <string.h>

static wp_status rewrite(const wp_buffer *text, wp_buffer *out) {
    wp_error error = {0};
    wp_arena arena = {0};
    wp_notes notes = {0};
    wp_status status =
        wp_notes_read(wp_buffer_string(text), text->size, "notes", &arena, &notes, &error);
    fuzz_check_error(status, &error);
    if (status == WP_OK) {
        const wp_metric loss = {"loss", 1};
        wp_checkpoint checkpoint = {.metrics = &loss, .metric_count = 1};
        FUZZ_REQUIRE(wp_notes_apply(&checkpoint, &notes, &arena, NULL) == WP_OK);
        FUZZ_REQUIRE(wp_notes_write(&notes, out, NULL) == WP_OK);
    }
    wp_arena_free(&arena);
    return status;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    wp_buffer given = {0};
    wp_buffer once = {0};
    wp_buffer twice = {0};
    fuzz_seal(data, size, &given);
    if (rewrite(&given, &once) == WP_OK) {
        FUZZ_REQUIRE(rewrite(&once, &twice) == WP_OK && strcmp(once.data, twice.data) == 0);
    }
    wp_buffer_free(&given);
    wp_buffer_free(&once);
    wp_buffer_free(&twice);
    return 0;
}
