/* Finding the journal of a run, to read all of it. */
#include "format/history.h"
#include "base/error.h"
#include "checkpoint/remote.h"
#include "format/journal.h"
#include "os/file.h"

static wp_status load_segments(const wp_store_folder *run, wp_buffer *journal, wp_error *error) {
    wp_status status = WP_OK;
    wp_buffer segment = {0};
    for (uint64_t i = 0; i == 0 || segment.size == WP_JOURNAL_SEGMENT_BYTES; i++) {
        WP_CHECK(run->store->get_small(run, wp_name_journal_segment(i).text, &segment, error));
        wp_buffer_add(journal, wp_buffer_string(&segment), segment.size);
        WP_CHECK(wp_buffer_check(journal, error));
    }
done:
    wp_buffer_free(&segment);
    return status == WP_NOT_FOUND ? WP_OK : status;
}

static wp_status load_mirrored(const char *url, wp_buffer *journal, wp_error *error) {
    wp_remote *remote = NULL;
    WP_TRY(wp_remote_open(url, NULL, &remote, error));
    wp_status status = wp_remote_require_run(remote, error);
    status = status == WP_OK ? load_segments(&remote->inventory.run, journal, error) : status;
    wp_remote_close(remote);
    return status;
}

static wp_status load(const char *run, wp_path *path, wp_buffer *journal, wp_error *error) {
    const char *directory = wp_path_unless_url(run);
    WP_TRY(wp_path_join(path, directory ? directory : run, WP_JOURNAL_NAME, error));
    if (!directory) {
        return load_mirrored(run, journal, error);
    }
    WP_TRY(wp_place_require_run(directory, error));
    wp_status status = wp_file_load(path->text, SIZE_MAX / 2, journal, error);
    wp_path_facts segment = {0};
    if (status == WP_NOT_FOUND) {
        status = wp_path_inspect_in(directory, wp_name_journal_segment(0).text, &segment, error);
    }
    return segment.kind == WP_PATH_FILE ? load_mirrored(directory, journal, error) : status;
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
