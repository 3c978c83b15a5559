/* A prefix in S3 as a bucket. */
#include "store/bucket.h"

#include "base/error.h"

static wp_status list(void *s3, const char *start, wp_progress *progress, wp_objects *objects,
                      wp_error *error) {
    return wp_s3_list(s3, start, progress, objects, error);
}

static wp_status get(void *s3, const char *name, wp_progress *progress, wp_buffer *out,
                     wp_error *error) {
    return wp_s3_get(s3, name, progress, out, error);
}

static wp_status read_range(void *s3, const wp_object *object, uint64_t offset, void *data,
                            size_t size, wp_progress *progress, wp_error *error) {
    return wp_s3_read(s3, object, offset, data, size, progress, error);
}

static wp_status put(void *s3, const char *name, const wp_buffer *content, bool only_new,
                     wp_progress *progress, wp_error *error) {
    return wp_s3_put(s3, name, content, only_new, progress, error);
}

static wp_status upload(void *s3, const char *from, const char *to, const wp_upload *files,
                        size_t count, wp_progress *progress, uint64_t *sent_bytes,
                        wp_error *error) {
    return wp_s3_upload(s3, &(wp_upload_set){from, to, WP_MANIFEST_NAME, files, count}, progress,
                        sent_bytes, error);
}

static wp_status remove_object(void *s3, const char *name, wp_progress *progress, wp_error *error) {
    return wp_s3_delete(s3, name, NULL, progress, error);
}

/* Aborts unfinished uploads. Those of a later commit may be a live writer's. */
static wp_status sweep(void *s3, uint64_t up_to, wp_progress *progress, wp_error *error) {
    wp_objects uploads = {0};
    wp_status status = wp_s3_list_uploads(s3, progress, &uploads, error);
    for (size_t i = 0; status == WP_OK && i < uploads.count; i++) {
        const wp_object *begun = &uploads.items[i];
        wp_run_entry entry;
        if (wp_bucket_parse_name(begun->name, &entry) && entry.commit <= up_to) {
            status = wp_s3_delete(s3, begun->name, begun->tag, progress, error);
        }
    }
    wp_objects_free(&uploads);
    return status;
}

static void close_client(void *s3) {
    wp_s3_close(s3);
}

wp_status wp_s3_store_open(const char *url, wp_say_fn say, void *context, wp_store_folder *run,
                           wp_error *error) {
    static const wp_bucket_calls calls = {list,   get,           read_range, put,
                                          upload, remove_object, sweep,      close_client};
    wp_s3 *s3 = NULL;
    WP_TRY(wp_s3_open(url, say, context, &s3, error));
    return wp_bucket_open(&calls, s3, wp_s3_location(s3)->url, wp_s3_connections(s3), run, error);
}
