/* What a store holds, read with no lock while a writer may commit and delete. A function that takes
 * a path is for this machine's folders. */
#ifndef WP_CHECKPOINT_CATALOG_H
#define WP_CHECKPOINT_CATALOG_H

#include "format/manifest.h"
#include "format/notes.h"
#include "store/store.h"

/* What a checkpoint's manifest, notes and file sizes say. */
typedef struct wp_description {
    wp_summary summary; /* with no files if the manifest cannot be read */
    wp_status status;   /* WP_OK, or WP_CORRUPT or WP_TOO_NEW with the cause as its damage */
    wp_notes notes;
    bool notes_unreadable;
} wp_description;

/* WP_NOT_FOUND if the checkpoint is unfinished or gone. Damage is a finding, not an error. */
wp_status wp_describe(const wp_store_folder *folder, wp_arena *arena, wp_description *out,
                      wp_error *error);
wp_status wp_description_set_damage(wp_description *found, const wp_error *damage, wp_arena *arena,
                                    wp_error *error);

/* Starts as {0}. Each item is the `about` of a wp_summary in the arena. */
typedef struct wp_catalog {
    wp_checkpoint **items; /* by commit */
    size_t count;
    size_t capacity;
    wp_arena arena;
} wp_catalog;

static inline wp_summary *wp_catalog_summary(const wp_catalog *catalog, size_t index) {
    return (wp_summary *)catalog->items[index];
}

/* Appends a zeroed summary for the caller to fill. */
wp_status wp_catalog_append(wp_catalog *catalog, wp_summary **out, wp_error *error);
/* Appends a copy, which borrows what the summary points to. */
wp_status wp_catalog_add(wp_catalog *catalog, const wp_summary *summary, wp_error *error);

/* Appends a run's checkpoints. Those whose manifest or file sizes are wrong are listed as damaged;
 * a failed read is an error. Free `catalog` whatever the result. */
wp_status wp_catalog_add_run(wp_catalog *catalog, const char *directory, wp_error *error);
/* Appends one checkpoint, unless it is unfinished or gone. */
wp_status wp_catalog_add_checkpoint(wp_catalog *catalog, const char *folder, wp_error *error);
/* WP_EXISTS if the checkpoints come from more than one run. */
wp_status wp_catalog_check_one_run(const wp_catalog *catalog, const char *directory,
                                   wp_error *error);
void wp_catalog_free(wp_catalog *catalog);

typedef enum wp_place {
    WP_PLACE_OTHER, /* nothing of Waypost's, or nothing at all */
    WP_PLACE_RUN,
    WP_PLACE_CHECKPOINT /* whole or damaged */
} wp_place;

wp_status wp_place_identify(const char *path, wp_place *out, wp_error *error);
/* Says what else it is. */
wp_status wp_place_require_run(const char *directory, wp_error *error);

/* For a file or folder that is to be created or replaced. WP_EXISTS if it lies within a checkpoint,
 * by whatever links, or if it has the name of a checkpoint in a run. `as_folder` is for one that is
 * to get files, and so must not be a checkpoint itself either. `path` has no trailing slash. */
wp_status wp_destination_check(const char *path, bool as_folder, wp_error *error);

/* The folder of a run's newest checkpoint, or of the latest commit of `step` unless that is NULL.
 */
wp_status wp_run_find(const char *directory, const int64_t *step, wp_path *out, wp_error *error);
/* WP_NOT_FOUND, for a run with these entries that has no such checkpoint. */
wp_status wp_run_explain_absence(const char *directory, const wp_run_entries *entries,
                                 const int64_t *step, wp_error *error);

/* Reads a checkpoint's manifest into an empty buffer and gives its path. A missing one is
 * WP_CORRUPT, or WP_NOT_FOUND if the checkpoint is unfinished or gone. */
wp_status wp_manifest_load(const wp_store_folder *folder, wp_path *path, wp_buffer *out,
                           wp_error *error);
/* The same, parsed as `rank` sees it. Free `out` whatever the result. */
wp_status wp_manifest_open(const char *folder, int rank, wp_manifest *out, wp_error *error);

/* Whether a local checkpoint was trimmed since it had that seal. Files that it then lacks are no
 * damage. */
bool wp_checkpoint_was_revised(const wp_store_folder *folder, wp_hash seal);

/* For a data file that is not there: WP_CORRUPT, or WP_NOT_FOUND if the checkpoint is gone. */
wp_status wp_checkpoint_lacks(const wp_store_folder *folder, const char *name, wp_error *error);
wp_status wp_checkpoint_check_size(const char *folder, const char *name, uint64_t size_bytes,
                                   uint64_t expected_bytes, wp_error *error);

/* Absent notes are empty ones. */
wp_status wp_notes_load(const wp_store_folder *folder, wp_arena *arena, wp_notes *out,
                        wp_error *error);
/* Merges a change in, atomically and durably, and where there are locks against other processes
 * too. */
wp_status wp_notes_update(const wp_store_folder *folder, const wp_notes *change, wp_error *error);
wp_status wp_notes_would_change(const wp_description *found, const wp_notes *change, bool *differ,
                                wp_error *error);

/* Whoever finds a large file of a run's checkpoint damaged leaves a mark in the run's folder, as
 * far as the disk allows. The writer takes it before it links anything. */
void wp_damage_mark(const char *checkpoint);
bool wp_damage_take_mark(const char *directory);

/* Completes a summary that was just read: its path, the commit in its name, and its notes. */
wp_status wp_checkpoint_complete(wp_checkpoint *checkpoint, const wp_store_folder *folder,
                                 wp_arena *arena, wp_error *error);

/* Copies a caller's rules, names included, and checks them. */
wp_status wp_keep_copy(const wp_keep *given, wp_arena *arena, wp_keep *out, wp_error *error);

/* Deletes a checkpoint that the rules let go, unless it was pinned or scored since it was listed:
 * then it sets its `keep`. `leftover` is as for wp_commit_delete. */
wp_status wp_retire(const wp_store_folder *folder, wp_summary *summary, wp_path *leftover,
                    wp_error *error);

#endif
