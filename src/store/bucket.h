/* A store made of named objects, which commits by its manifest alone and renames no folder. This
 * table is what differs between S3, a mounted folder and the caller's own file system. Names are
 * relative to the run, as in "000012-step-1200/manifest.json". */
#ifndef WP_STORE_BUCKET_H
#define WP_STORE_BUCKET_H

#include "s3/objects.h"
#include "store/store.h"

/* Each call does as its namesake in s3/objects.h. */
typedef struct wp_bucket_calls {
    /* `start` is empty, or a checkpoint's name and a slash. */
    wp_status (*list)(void *client, const char *start, wp_progress *progress, wp_objects *objects,
                      wp_error *error);
    wp_status (*get)(void *client, const char *name, wp_progress *progress, wp_buffer *out,
                     wp_error *error);
    wp_status (*read)(void *client, const wp_object *object, uint64_t offset, void *data,
                      size_t size, wp_progress *progress, wp_error *error);
    wp_status (*put)(void *client, const char *name, const wp_buffer *content, bool only_new,
                     wp_progress *progress, wp_error *error);
    /* It deals with the files that are in its way, and checks that what arrived is its own. */
    wp_status (*upload)(void *client, const char *from, const char *to, const wp_upload *files,
                        size_t count, wp_progress *progress, uint64_t *sent_bytes, wp_error *error);
    wp_status (*remove)(void *client, const char *name, wp_progress *progress, wp_error *error);
    /* As in wp_store. */
    wp_status (*sweep)(void *client, uint64_t commit, wp_progress *progress, wp_error *error);
    void (*close)(void *client);
} wp_bucket_calls;

/* Takes over the client, whatever the result. `url` lasts as long as the client. */
wp_status wp_bucket_open(const wp_bucket_calls *calls, void *client, const char *url,
                         int connections, wp_store_folder *run, wp_error *error);

/* Whether an object has a name that Waypost writes into a checkpoint. */
bool wp_bucket_parse_name(const char *name, wp_run_entry *entry);

__typeof__(wp_store_open) wp_s3_store_open;

/* The run at `url` in a file system, which must last for good. */
wp_status wp_file_system_open(const wp_file_system *system, const char *url, wp_say_fn say,
                              void *context, wp_store_folder *run, wp_error *error);

/* Folders of this machine, given by absolute paths. */
extern const wp_file_system wp_mounted_file_system;

#endif
