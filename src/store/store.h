/* The one table behind which checkpoints are kept. Catalog, notes, retention and copying are
 * written above it, in src/checkpoint. Every store passes tests/c/test_stores.c.
 *
 * Invariants:
 *  1. A checkpoint is whole exactly when it has a manifest, which comes last and goes first.
 *  2. A commit never overwrites a manifest.
 *  3. Only files with Waypost's own names are listed or removed.
 *  4. Any number of threads may share a store. */
#ifndef WP_STORE_STORE_H
#define WP_STORE_STORE_H

#include "format/manifest.h"
#include "os/parallel.h"
#include "store/layout.h"

typedef struct wp_store wp_store;

/* Takes a message, on any thread. */
typedef void (*wp_say_fn)(void *context, wp_level level, const char *message);

/* A run's or a checkpoint's folder in a store. */
typedef struct wp_store_folder {
    const wp_store *store;
    const char *path;           /* or URL */
    wp_progress *progress;      /* may be NULL, except to put */
    const wp_run_entry *listed; /* a store that is not local knows only of the files in this */
} wp_store_folder;

typedef struct wp_file_copy {
    const char *name;
    uint64_t size_bytes;
    const char *equal; /* NULL, or a file of `earlier` that has the same bytes */
} wp_file_copy;

typedef struct wp_file_copies {
    const wp_store_folder *from;    /* in any store, if the one that takes them is local */
    const wp_store_folder *earlier; /* in the store that takes them, or NULL */
    const wp_file_copy *files;
    size_t count;
    bool is_share; /* other ranks put the rest, so what is there stays; not for a local store */
} wp_file_copies;

/* Appends a file's new content to `out`. */
typedef wp_status (*wp_compose_fn)(const void *context, wp_buffer *out, wp_error *error);

struct wp_store {
    bool is_local;   /* its paths are this machine's, so reading all of its data is cheap */
    int connections; /* how many calls are worth making at once */

    /* Free `out` whatever the result. */
    wp_status (*list)(const wp_store_folder *run, wp_run_entries *out, wp_error *error);
    /* The same for the one folder `name`, which may be any name. It gives one entry, with no commit
     * or step, or none if that folder has no file of Waypost's. NULL for a local store. */
    wp_status (*list_one)(const wp_store_folder *run, const char *name, wp_run_entries *out,
                          wp_error *error);
    wp_status (*state)(const wp_store_folder *folder, wp_commit_state *out, wp_error *error);
    /* These three do as wp_path_inspect, wp_file_load and wp_file_read. */
    wp_status (*inspect)(const wp_store_folder *folder, const char *name, wp_path_facts *out,
                         wp_error *error);
    wp_status (*load)(const wp_store_folder *folder, const char *name, uint64_t limit_bytes,
                      wp_buffer *out, wp_error *error);
    wp_status (*read)(const wp_store_folder *folder, const char *name, uint64_t offset, void *data,
                      size_t size, wp_error *error);
    /* Replaces a small file atomically. Where there are locks, one is held during `compose`. */
    wp_status (*replace)(const wp_store_folder *folder, const char *name, wp_compose_fn compose,
                         const void *context, wp_error *error);

    /* Small files of the run itself, which no listing shows. NULL where the run's own folder is
     * the only one. A missing file gives WP_NOT_FOUND. */
    wp_status (*put_small)(const wp_store_folder *run, const char *name, const wp_buffer *content,
                           wp_error *error);
    wp_status (*get_small)(const wp_store_folder *run, const char *name, wp_buffer *out,
                           wp_error *error);

    /* Begins the checkpoint `to` with its data files, and counts them as progress. `moved_bytes`
     * leaves out what the store copied from `earlier` by itself. Once it has set `draft`, even if
     * it then fails, that is to be committed or discarded. */
    wp_status (*put)(const wp_store_folder *to, const wp_file_copies *copies, wp_path *draft,
                     uint64_t *moved_bytes, wp_error *error);
    /* What had that name is gone, or was kept under the name that is written to `aside`. */
    wp_status (*commit)(const wp_store_folder *to, const char *draft, const wp_buffer *manifest,
                        wp_path *aside, wp_error *error);
    void (*discard)(const char *draft); /* NULL if a sweep is soon enough */

    /* As wp_commit_delete. */
    wp_status (*remove)(const wp_store_folder *folder, const wp_summary *summary, wp_path *leftover,
                        wp_error *error);
    /* Removes what killed writers left and no listing shows, at least up to that commit. */
    wp_status (*sweep)(const wp_store_folder *run, uint64_t commit, wp_error *error);
    void (*close)(const wp_store *store); /* may be NULL */
};

/* This machine's file system. Only the holder of a run's lock may put or sweep there. */
extern const wp_store wp_folder_store;
#define WP_LOCAL(folder) (&(const wp_store_folder){&wp_folder_store, .path = (folder)})

/* Opens the store that holds the run at `url`, with no request. `say` may be NULL. A folder's path
 * gives a store that is not local: it takes no lock, and commits by the manifest alone. */
wp_status wp_store_open(const char *url, wp_say_fn say, void *context, wp_store_folder *run,
                        wp_error *error);
/* Refuses a mirror that is the run's own folder under any name. */
wp_status wp_store_check_apart(const wp_store_folder *mirror, const char *directory,
                               wp_error *error);
void wp_store_close(const wp_store *store);

/* If `url` names one checkpoint, takes that name off it. Otherwise `only` is empty. */
wp_status wp_url_split(const char *url, wp_path *run, wp_name *only, wp_error *error);

#endif
