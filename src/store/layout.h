/* The names in a run folder, and what state they say a checkpoint is in. */
#ifndef WP_STORE_LAYOUT_H
#define WP_STORE_LAYOUT_H

#include "base/kernels.h"
#include "os/lock.h"
#include "os/path.h"

#define WP_MANIFEST_NAME "manifest.json"
#define WP_NOTES_NAME "notes.json"
#define WP_DAMAGE_MARK_NAME ".waypost.damaged"
#define WP_COPY_PREFIX ".waypost.copy-"          /* a data file on its way into a checkpoint */
#define WP_PASSING_PREFIX WP_COPY_PREFIX "rank-" /* a file on its way between ranks */
#define WP_UPLOAD_NAME ".waypost.upload"
#define WP_PRUNING_MARK_NAME ".waypost.pruning"
#define WP_UNFINISHED ".unfinished"
#define WP_DELETING ".deleting"
#define WP_MAX_COMMIT UINT64_C(999999999999999)

typedef struct wp_name {
    char text[64];
} wp_name;

/* "000012-step-1200" */
wp_name wp_name_checkpoint(uint64_t commit, int64_t step);
bool wp_name_parse(const char *name, uint64_t *commit, int64_t *step);
/* Whether a path ends in such a name. */
bool wp_has_checkpoint_name(const char *path);
/* "000012.unfinished" */
wp_name wp_name_unfinished(uint64_t commit);
/* "data-00001.safetensors", or "data-00003-00001.safetensors" for rank 3 of several. */
wp_name wp_name_data_file(int rank, int world_size, size_t index);
/* "part-00003.unfinished": a rank's report to rank 0, which is gone by the commit. */
wp_name wp_name_part(int rank);
/* A run's journal lies in a mirror in segments, all of which but the last are full. */
#define WP_JOURNAL_SEGMENT_BYTES WP_MIB
wp_name wp_name_journal_segment(uint64_t index);
/* Whether Waypost writes a file of this name into a checkpoint. It removes no other. */
bool wp_name_is_ours(const char *name);

typedef enum wp_run_entry_kind {
    WP_ENTRY_NAMED,
    WP_ENTRY_UNFINISHED,
    WP_ENTRY_DELETING
} wp_run_entry_kind;

/* An entry of a run folder that has one of Waypost's names. */
typedef struct wp_run_entry {
    wp_name name;
    wp_run_entry_kind kind;
    uint64_t commit;
    int64_t step;
    /* From a store whose listing names the files too. The version changes with any of them. */
    const struct wp_object *objects;
    size_t object_count;
    wp_hash version;
} wp_run_entry;

/* For qsort: by commit, then by step. */
int wp_run_entry_compare(const void *left, const void *right);

typedef struct wp_run_entries {
    wp_run_entry *items; /* by commit */
    size_t count;
    uint64_t last_commit; /* the highest number in use, or 0 */
    bool is_run;          /* it has an entry or a lock file */
    bool is_checkpoint;   /* it has a data file of Waypost's */
    bool has_manifest;
    wp_arena arena;
} wp_run_entries;

/* One listing of the folder, and no other I/O. Free `out` whatever the result. */
wp_status wp_run_entries_list(const char *directory, wp_run_entries *out, wp_error *error);
/* The same as if the folder held only the entries from `commit` on. */
wp_status wp_run_entries_list_from(const char *directory, uint64_t commit, wp_run_entries *out,
                                   wp_error *error);
/* Sorts the items, and sets `last_commit`. */
void wp_run_entries_sort(wp_run_entries *entries);
void wp_run_entries_free(wp_run_entries *entries);

typedef enum wp_commit_state {
    WP_STATE_GONE,        /* or not a folder */
    WP_STATE_UNFINISHED,  /* its manifest still has its temporary name */
    WP_STATE_NO_MANIFEST, /* no manifest, and no mark of Waypost's: damage */
    WP_STATE_COMMITTED
} wp_commit_state;

/* Gives a true answer even while the writer commits or deletes the checkpoint. */
wp_status wp_commit_state_find(const char *folder, wp_commit_state *out, wp_error *error);

#endif
