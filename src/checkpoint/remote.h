/* The checkpoints under a prefix, as last listed. Objects are named as a run's files are, so other
 * tools can copy a mirror too. Keys that Waypost would not have written are ignored. */
#ifndef WP_CHECKPOINT_REMOTE_H
#define WP_CHECKPOINT_REMOTE_H

#include "checkpoint/catalog.h"
#include "run/mirror.h"
#include "s3/objects.h"

/* What a folder's manifest and notes say. It is kept for as long as no object there changes. */
typedef struct wp_remote_facts {
    wp_arena arena;
    wp_summary summary; /* with no files if the manifest cannot be read */
    wp_notes notes;
    bool notes_unreadable;
    wp_status status;   /* WP_OK, WP_CORRUPT or WP_TOO_NEW */
    const char *damage; /* why, unless it is WP_OK */
} wp_remote_facts;

typedef struct wp_remote_folder {
    wp_name name;
    uint64_t commit;
    int64_t step;
    const wp_object *objects; /* by name */
    size_t object_count;
    const wp_object *manifest; /* NULL if it is unfinished or half deleted */
    wp_hash fingerprint;
    wp_remote_facts *facts; /* NULL until it is described */
} wp_remote_folder;

/* Starts with its first three fields set. Only those may be used by several threads. */
typedef struct wp_remote {
    wp_s3 *s3;
    wp_mirror_say say; /* may be NULL */
    void *context;
    wp_objects objects;
    wp_remote_folder *folders; /* by commit */
    size_t count;
} wp_remote;

/* Lists the bucket again. On success, pointers to the earlier folders are no longer valid. */
wp_status wp_remote_refresh(wp_remote *remote, const wp_watch *watch, wp_error *error);
/* Leaves the client open. */
void wp_remote_free(wp_remote *remote);

void wp_remote_say(const wp_remote *remote, wp_level level, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
const char *wp_remote_url(const wp_remote *remote);

/* If `url` names one checkpoint, takes that name off it. Otherwise `only` is empty. */
wp_status wp_remote_split(const char *url, wp_path *run, wp_name *only, wp_error *error);

/* An object's name below the prefix. `file` is one of Waypost's, so it fits. */
typedef struct wp_object_name {
    char text[160];
} wp_object_name;

wp_object_name wp_remote_name(const char *folder, const char *file);

/* Each gives NULL if there is none. The newest is the newest that has a manifest. */
wp_remote_folder *wp_remote_find(const wp_remote *remote, const char *name);
wp_remote_folder *wp_remote_newest(const wp_remote *remote);
const wp_object *wp_remote_object(const wp_remote_folder *folder, const char *file);

/* Fills in `facts`, unless the folder has no manifest, or has lost it since the listing. Damage is
 * a fact, not an error. */
wp_status wp_remote_describe(const wp_remote *remote, wp_remote_folder *folder,
                             const wp_watch *watch, wp_error *error);
/* Describes the checkpoints of `step`, or all if that is NULL, and appends them to `catalog`. */
wp_status wp_remote_catalog(wp_remote *remote, const int64_t *step, wp_watch *watch,
                            wp_catalog *catalog, wp_error *error);

/* Downloads and parses a whole manifest. Free `text` and `manifest` whatever the result. */
wp_status wp_remote_manifest(const wp_remote *remote, const wp_remote_folder *folder,
                             const wp_watch *watch, wp_buffer *text, wp_manifest *manifest,
                             wp_error *error);

/* Records damage that only reading the data could show. */
wp_status wp_remote_set_damage(wp_remote_folder *folder, const wp_error *damage, wp_error *error);

/* WP_EXISTS if the bucket's newest readable checkpoint belongs to another run than `run`, which is
 * the one in `directory`. */
wp_status wp_remote_check_run(wp_remote *remote, wp_hash run, const char *directory,
                              const wp_watch *watch, wp_error *error);

/* The run of the newest readable checkpoint in a catalog, or zero. */
wp_hash wp_catalog_run(const wp_catalog *catalog);

/* Whether `directory` holds the very checkpoint that a described folder does. */
bool wp_remote_has_twin(const wp_remote_folder *folder, const char *directory);

#endif
