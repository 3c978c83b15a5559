/* A wp_file_system as a bucket. */
#include "base/error.h"
#include "base/table.h"
#include "os/file.h"
#include "store/bucket.h"
#include "store/errand.h"

#include <stdlib.h>

#define CONNECTIONS 8
#define COMPARED_BYTES (4 * WP_MIB)

static wp_status list(void *place, const char *start, wp_progress *progress, wp_objects *objects,
                      wp_error *error) {
    wp_errand_result result;
    wp_path folder;
    WP_TRY(wp_path_format(&folder, error, "%.*s", (int)strcspn(start, "/"), start));
    WP_TRY(wp_errand_run(place, &(wp_file_request){WP_FILE_LIST, .name = folder.text}, progress,
                         &result, error));
    wp_buffer_free(&result.bytes);
    *objects = result.files;
    if (objects->count) {
        qsort(objects->items, objects->count, sizeof *objects->items, wp_compare_names);
    }
    return WP_OK;
}

static wp_status fetch(void *place, const char *name, uint64_t offset, uint64_t size,
                       wp_progress *progress, wp_buffer *out, wp_error *error) {
    wp_errand_result result;
    const wp_file_request request = {WP_FILE_READ, name, .offset = offset, .size_bytes = size};
    WP_TRY(wp_errand_run(place, &request, progress, &result, error));
    wp_objects_free(&result.files);
    wp_buffer_free(out);
    *out = result.bytes;
    return WP_OK;
}

static wp_status get(void *place, const char *name, wp_progress *progress, wp_buffer *out,
                     wp_error *error) {
    return fetch(place, name, 0, WP_FILE_WHOLE, progress, out, error);
}

static wp_status read_range(void *place, const wp_object *object, uint64_t offset, void *data,
                            size_t size, wp_progress *progress, wp_error *error) {
    wp_buffer bytes = {0};
    WP_TRY(size ? fetch(place, object->name, offset, size, progress, &bytes, error) : WP_OK);
    bool is_whole = bytes.size == size;
    memcpy(data, wp_buffer_string(&bytes), is_whole ? size : 0);
    wp_buffer_free(&bytes);
    return is_whole ? WP_OK
                    : WP_FAIL(error, WP_STORAGE, "%s/%s changed while it was being read.",
                              wp_file_place_url(place), object->name);
}

static wp_status put(void *place, const char *name, const wp_buffer *content, bool only_new,
                     wp_progress *progress, wp_error *error) {
    const wp_file_request request = {WP_FILE_WRITE, name, .size_bytes = content->size,
                                     .data = wp_buffer_string(content), .only_new = only_new};
    wp_buffer there = {0};
    wp_status status = wp_errand_run(place, &request, progress, NULL, error);
    /* An earlier attempt may have succeeded unheard. */
    if (status == WP_EXISTS && get(place, name, progress, &there, NULL) == WP_OK &&
        there.size == content->size &&
        memcmp(wp_buffer_string(&there), request.data, there.size) == 0) {
        status = WP_OK;
    }
    wp_buffer_free(&there);
    return status;
}

typedef struct uploading {
    wp_file_place *place;
    const char *from;
    const char *to;
    const wp_upload *files;
    wp_progress *progress;
    wp_objects there;  /* the target folder: before the upload, and then after it */
    wp_hash *versions; /* of each file when it was known to be right, or 0 */
    atomic_uint_fast64_t sent_bytes;
} uploading;

static wp_hash version_of(const wp_object *object) {
    return wp_hash_bytes(object->tag, strlen(object->tag));
}

static const wp_object *find(const uploading *job, const char *file) {
    wp_path name;
    return wp_path_join(&name, job->to, file, NULL) == WP_OK
               ? wp_objects_find(job->there.items, job->there.count, name.text)
               : NULL;
}

static wp_status taken(const uploading *job, const wp_object *object, wp_error *error) {
    return WP_FAIL(error, WP_EXISTS, "Another writer has just stored %s/%s.",
                   wp_file_place_url(job->place), object->name);
}

/* WP_EXISTS unless the object has the file's bytes. */
static wp_status compare(const uploading *job, const wp_upload *given, const wp_object *object,
                         wp_error *error) {
    wp_status status = WP_OK;
    wp_path path;
    wp_file file = {0};
    size_t most = wp_min(COMPARED_BYTES, given->size_bytes);
    WP_TRY(object->size_bytes == given->size_bytes ? WP_OK : taken(job, object, error));
    char *bytes = malloc(2 * most + 1);
    WP_CHECK(bytes ? WP_OK : WP_OUT_OF_MEMORY(error));
    WP_CHECK(wp_path_join(&path, job->from, given->name, error));
    WP_CHECK(wp_file_open(&file, path.text, error));
    for (uint64_t at = 0; at < given->size_bytes; at += most) {
        size_t size = wp_min(most, given->size_bytes - at);
        WP_CHECK(wp_file_read(&file, at, bytes, size, error));
        WP_CHECK(read_range(job->place, object, at, bytes + most, size, job->progress, error));
        WP_CHECK(memcmp(bytes, bytes + most, size) == 0 ? WP_OK : taken(job, object, error));
        job->progress->done_bytes += size;
    }
done:
    wp_file_close(&file);
    free(bytes);
    return status;
}

static wp_status send_file(uploading *job, size_t index, bool only_new, wp_error *error) {
    const wp_upload *file = &job->files[index];
    wp_errand_result result;
    wp_path name;
    wp_path path;
    WP_TRY(wp_path_join(&name, job->to, file->name, error));
    WP_TRY(wp_path_join(&path, job->from, file->name, error));
    /* With no time, nothing says that it is still what its manifest describes. */
    bool has_equal =
        file->equal && *file->equal->modified && file->equal->size_bytes == file->size_bytes;
    const wp_file_request request = {
        WP_FILE_UPLOAD,       name.text,         .size_bytes = file->size_bytes,
        .only_new = only_new, .path = path.text, .equal = has_equal ? file->equal->name : NULL};
    WP_TRY(wp_errand_run(job->place, &request, job->progress, &result, error));
    job->progress->done_bytes += file->size_bytes - wp_min(file->size_bytes, result.done_bytes);
    job->sent_bytes += result.sent_bytes;
    job->versions[index] = result.files.count ? version_of(result.files.items) : (wp_hash){0};
    wp_objects_free(&result.files);
    wp_buffer_free(&result.bytes);
    return WP_OK;
}

/* Only a file that was there before, with no manifest, may be a killed job's and is replaced. */
static wp_status upload_file(void *context, size_t index, void *scratch, wp_error *error) {
    (void)scratch;
    uploading *job = context;
    const wp_object *earlier = find(job, job->files[index].name);
    wp_status status = earlier ? compare(job, &job->files[index], earlier, error) : WP_NOT_FOUND;
    if (status == WP_OK) {
        job->versions[index] = version_of(earlier);
    } else if (status != WP_CANCELLED) {
        status = send_file(job, index, !earlier || find(job, WP_MANIFEST_NAME), error);
    }
    /* Its bytes will tell a rival from a push of the same checkpoint. */
    return status == WP_EXISTS ? WP_OK : status;
}

/* Another writer may have taken this one's files for a killed one's. */
static wp_status check_file(void *context, size_t index, void *scratch, wp_error *error) {
    (void)scratch;
    const uploading *job = context;
    const wp_upload *file = &job->files[index];
    const wp_object *object = find(job, file->name);
    if (!object) {
        return WP_FAIL(error, WP_STORAGE,
                       "%s was not uploaded: its %s vanished from %s meanwhile. Another process "
                       "may be uploading there.",
                       job->from, file->name, wp_file_place_url(job->place));
    }
    return *object->tag && wp_hash_equal(version_of(object), job->versions[index])
               ? WP_OK
               : compare(job, file, object, error);
}

static wp_status list_and_do(uploading *job, const wp_work *work, wp_error *error) {
    wp_objects_free(&job->there);
    WP_TRY(list(job->place, job->to, job->progress, &job->there, error));
    return wp_parallel_waiting(work, error);
}

static wp_status upload(void *place, const char *from, const char *to, const wp_upload *files,
                        size_t count, wp_progress *progress, uint64_t *sent_bytes,
                        wp_error *error) {
    wp_status status = WP_OK;
    uploading job = {place, from,     to,
                     files, progress, .versions = calloc(count + 1, sizeof(wp_hash))};
    wp_work work = {upload_file, &job, count, CONNECTIONS, 0, progress};
    WP_CHECK(job.versions ? WP_OK : WP_OUT_OF_MEMORY(error));
    WP_CHECK(list_and_do(&job, &work, error));
    work.task = check_file;
    status = list_and_do(&job, &work, error);
done:
    *sent_bytes = job.sent_bytes;
    wp_objects_free(&job.there);
    free(job.versions);
    return status;
}

static wp_status remove_file(void *place, const char *name, wp_progress *progress,
                             wp_error *error) {
    wp_status status = wp_errand_run(place, &(wp_file_request){WP_FILE_REMOVE, .name = name},
                                     progress, NULL, error);
    return status == WP_NOT_FOUND ? WP_OK : status;
}

static wp_status sweep(void *place, uint64_t commit, wp_progress *progress, wp_error *error) {
    return wp_errand_run(place, &(wp_file_request){WP_FILE_SWEEP, "", .commit = commit}, progress,
                         NULL, error);
}

static void close_place(void *place) {
    wp_file_place_release(place);
}

wp_status wp_file_system_open(const wp_file_system *system, const char *url, wp_say_fn say,
                              void *context, wp_store_folder *run, wp_error *error) {
    static const wp_bucket_calls calls = {.list = list,
                                          .get = get,
                                          .read = read_range,
                                          .put = put,
                                          .upload = upload,
                                          .remove = remove_file,
                                          .sweep = sweep,
                                          .close = close_place};
    wp_file_place *place = NULL;
    WP_TRY(wp_file_place_open(system, url, say, context, &place, error));
    return wp_bucket_open(&calls, place, wp_file_place_url(place), CONNECTIONS, run, error);
}
