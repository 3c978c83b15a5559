#include "run/journal_copy.h"

#include "base/error.h"
#include "os/file.h"
#include "run/journal_tail.h"

#include <stdlib.h>

static wp_status read_segment(const wp_file *file, uint64_t index, wp_buffer *out,
                              wp_error *error) {
    out->size =
        wp_min(WP_JOURNAL_SEGMENT_BYTES, file->size_bytes - index * WP_JOURNAL_SEGMENT_BYTES);
    return wp_file_read(file, index * WP_JOURNAL_SEGMENT_BYTES, out->data, out->size, error);
}

/* Records have times, so where one full segment is equal, those before it are too. */
static wp_status count_present(const wp_file *file, const wp_store_folder *to, wp_buffer *own,
                               uint64_t *count, wp_error *error) {
    wp_status status = WP_OK;
    wp_buffer theirs = {0};
    for (*count = file->size_bytes / WP_JOURNAL_SEGMENT_BYTES; *count > 0; --*count) {
        WP_CHECK(read_segment(file, *count - 1, own, error));
        status = to->store->get_small(to, wp_name_journal_segment(*count - 1).text, &theirs, error);
        if (status == WP_OK && theirs.size == own->size &&
            memcmp(theirs.data, own->data, own->size) == 0) {
            break;
        }
        WP_CHECK(status == WP_NOT_FOUND || wp_error_is_archived(error) ? WP_OK : status);
    }
done:
    wp_buffer_free(&theirs);
    return status;
}

wp_status wp_journal_upload(const char *directory, const wp_store_folder *to, uint64_t *sent_bytes,
                            wp_error *error) {
    wp_path path;
    wp_file file;
    uint64_t index = *sent_bytes / WP_JOURNAL_SEGMENT_BYTES;
    WP_TRY(wp_path_join(&path, directory, WP_JOURNAL_NAME, error));
    wp_status status = wp_file_open(&file, path.text, error);
    if (status != WP_OK || file.size_bytes == *sent_bytes) {
        wp_file_close(&file);
        return status == WP_NOT_FOUND ? WP_OK : status;
    }
    wp_buffer segment = {.data = malloc(WP_JOURNAL_SEGMENT_BYTES)};
    WP_CHECK(segment.data ? WP_OK : WP_OUT_OF_MEMORY(error));
    WP_CHECK(*sent_bytes > file.size_bytes ? count_present(&file, to, &segment, &index, error)
                                           : WP_OK);
    for (; index <= file.size_bytes / WP_JOURNAL_SEGMENT_BYTES; index++) {
        WP_CHECK(read_segment(&file, index, &segment, error));
        WP_CHECK(to->store->put_small(to, wp_name_journal_segment(index).text, &segment, error));
        *sent_bytes = index * WP_JOURNAL_SEGMENT_BYTES + segment.size;
    }
done:
    wp_buffer_free(&segment);
    wp_file_close(&file);
    return status;
}

static wp_status fetch(const wp_store_folder *from, const char *draft, wp_file *file,
                       wp_error *error) {
    wp_status status = WP_OK;
    wp_buffer segment = {0};
    for (uint64_t index = 0; index == 0 || segment.size == WP_JOURNAL_SEGMENT_BYTES; index++) {
        WP_CHECK(
            from->store->get_small(from, wp_name_journal_segment(index).text, &segment, error));
        WP_CHECK(file->path ? WP_OK : wp_file_create(file, draft, error));
        WP_CHECK(wp_file_write(file, index * WP_JOURNAL_SEGMENT_BYTES, segment.data, segment.size,
                               error));
    }
done:
    wp_buffer_free(&segment);
    return status == WP_NOT_FOUND ? WP_OK : status;
}

wp_status wp_journal_download(const wp_store_folder *from, const char *directory, uint64_t commit,
                              wp_error *error) {
    wp_status status = WP_OK;
    wp_journal_end end;
    wp_path path;
    wp_path draft;
    wp_file file = {0};
    WP_TRY(wp_path_join(&path, directory, WP_JOURNAL_NAME, error));
    WP_TRY(wp_journal_find_end(path.text, &end, error));
    if (end.header.begun_commit >= commit) {
        return WP_OK;
    }
    WP_TRY(wp_path_format(&draft, error, "%s" WP_UNFINISHED, path.text));
    WP_TRY(wp_path_remove(draft.text, error));
    WP_CHECK(fetch(from, draft.text, &file, error));
    if (file.path) {
        WP_CHECK(wp_file_finish(&file, error));
        status = wp_path_rename(draft.text, path.text, error);
    }
done:
    wp_file_close(&file);
    (void)wp_path_remove(draft.text, NULL);
    return status;
}
