/* Finding the journal of a run, to read all of it. */
#include "format/history.h"
#include "base/error.h"
#include "checkpoint/catalog.h"
#include "format/journal.h"
#include "os/file.h"

static wp_status load(const char *directory, wp_path *path, wp_buffer *journal, wp_error *error) {
    WP_TRY(wp_place_require_run(directory, error));
    WP_TRY(wp_path_join(path, directory, WP_JOURNAL_NAME, error));
    wp_status status = wp_file_load(path->text, SIZE_MAX / 2, journal, error);
    return status == WP_NOT_FOUND ? WP_OK : status;
}

wp_status wp_history_open(const char *directory, wp_history **out, wp_error *error) {
    wp_buffer journal = {0};
    wp_path clean;
    wp_path path;
    *out = NULL;
    WP_TRY(wp_path_clean(&clean, directory, error));
    wp_status status = load(clean.text, &path, &journal, error);
    if (status != WP_OK) {
        wp_buffer_free(&journal);
        return status;
    }
    return wp_history_parse(&journal, path.text, out, error);
}
