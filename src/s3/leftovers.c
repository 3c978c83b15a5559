#include "s3/leftovers.h"

#include "base/error.h"

#include <stdlib.h>
#include <string.h>

#define COMPARED_BYTES (4 * WP_MIB)

typedef struct clearing {
    wp_s3 *s3;
    const wp_upload_set *set;
    wp_progress *progress;
    wp_leftover *found;
} clearing;

static wp_status taken(wp_s3 *s3, const char *key, wp_error *error) {
    return WP_FAIL(error, WP_EXISTS, "Another writer has just stored %s/%s.",
                   wp_s3_location(s3)->url, key);
}

/* An ETag would not do: it depends on the parts, and on how the bucket encrypts. */
wp_status wp_leftover_check(wp_s3 *s3, const wp_upload_set *set, const char *name,
                            const wp_object *object, wp_progress *progress, wp_error *error) {
    wp_status status = WP_OK;
    wp_path path;
    wp_file file = {0};
    size_t most = wp_min(COMPARED_BYTES, object->size_bytes);
    char *bytes = malloc(2 * most + 1);
    WP_CHECK(bytes ? WP_OK : WP_OUT_OF_MEMORY(error));
    WP_CHECK(wp_path_join(&path, set->from, name, error));
    WP_CHECK(wp_file_open(&file, path.text, error));
    WP_CHECK(file.size_bytes == object->size_bytes ? WP_OK : taken(s3, object->name, error));
    for (uint64_t at = 0; at < object->size_bytes; at += most) {
        size_t size = wp_min(most, object->size_bytes - at);
        WP_CHECK(wp_file_read(&file, at, bytes, size, error));
        WP_CHECK(wp_s3_read(s3, object, at, bytes + most, size, progress, error));
        WP_CHECK(memcmp(bytes, bytes + most, size) == 0 ? WP_OK : taken(s3, object->name, error));
    }
done:
    wp_file_close(&file);
    free(bytes);
    return status;
}

wp_status wp_leftovers_check_uncommitted(wp_s3 *s3, const wp_upload_set *set, wp_progress *progress,
                                         wp_error *error) {
    wp_path key;
    WP_TRY(wp_path_join(&key, set->to, set->commit_name, error));
    return wp_s3_check_absent(s3, key.text, progress, error);
}

static wp_status clear_one(void *context, size_t index, void *scratch, wp_error *error) {
    (void)scratch;
    const clearing *job = context;
    wp_leftover *one = &job->found[index];
    if (!one->object) {
        return WP_OK;
    }
    wp_status status = wp_leftover_check(job->s3, job->set, job->set->files[index].name,
                                         one->object, job->progress, error);
    one->is_equal = status == WP_OK;
    if (status == WP_OK ||
        (status != WP_EXISTS && status != WP_NOT_FOUND && !wp_error_is_archived(error))) {
        return status;
    }
    WP_TRY(wp_leftovers_check_uncommitted(job->s3, job->set, job->progress, error));
    status = wp_s3_delete(job->s3, one->object->name, NULL, job->progress, error);
    if (status != WP_OK) {
        return wp_error_is_refusal(error) ? WP_OK : status;
    }
    one->object = NULL;
    /* If a commit came in between, a missing file shows in a listing, and other bytes do not. */
    return wp_leftovers_check_uncommitted(job->s3, job->set, job->progress, error);
}

wp_status wp_leftovers_clear(wp_s3 *s3, const wp_upload_set *set, wp_progress *progress,
                             wp_objects *listing, wp_leftover *out, wp_error *error) {
    wp_path key;
    bool any = false;
    WP_TRY(wp_path_format(&key, error, "%s/", set->to));
    WP_TRY(wp_s3_list(s3, key.text, progress, listing, error));
    for (size_t i = 0; i < set->count; i++) {
        WP_TRY(wp_path_join(&key, set->to, set->files[i].name, error));
        out[i].object = wp_objects_find(listing->items, listing->count, key.text);
        any = any || out[i].object;
    }
    return any ? wp_parallel_waiting(&(wp_work){clear_one, &(clearing){s3, set, progress, out},
                                                set->count, wp_s3_connections(s3), 0, progress},
                                     error)
               : WP_OK;
}
