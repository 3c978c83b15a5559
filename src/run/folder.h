/* A run's folder, as its writer knows it. It has one owner at a time: the run lends it to each save
 * job, and has none until that job is collected. Only its keeper changes it on disk. */
#ifndef WP_RUN_FOLDER_H
#define WP_RUN_FOLDER_H

#include "checkpoint/catalog.h"
#include "checkpoint/previous_files.h"
#include "os/lock.h"
#include "policy/line.h"
#include "policy/poison.h"
#include "ranks/passing.h"
#include "run/config.h"

/* The checkpoint that the live state continues from. Starts as {0}, which is none. */
typedef struct wp_parent {
    uint64_t commit;
    int64_t step;
    wp_previous_files files;
    /* Only rank 0 carries these on. */
    wp_poisons poisons;
    wp_abandoned abandoned;
} wp_parent;

void wp_parent_free(wp_parent *parent);

typedef struct wp_run_folder {
    const wp_config *config;
    wp_lock *lock;
    wp_hash identity;
    uint64_t last_commit; /* the highest number known to be taken */
    size_t commits;       /* since the run was opened */
    wp_parent parent;
    wp_previous_files initial; /* see wp_run_survey */

    wp_catalog found_damaged;  /* by a resume; the next commit writes it into their notes */
    bool retention_owed;       /* an earlier round, or process, may have left something to delete */
    bool retention_put_off;    /* by wp_run_folder_prune_when_due */
    uint64_t reads_to_earn;    /* before the next round is due */
    uint64_t unsupplied_links; /* of the last commit; see wp_summary */
    const char *unseen_metric; /* of a best rule that no checkpoint has a score for */
    wp_buffer wished;          /* what the nodes last wanted kept; see wp_wishes_join */
    int64_t allowance;         /* for followers; see wp_spare_for */
    size_t followers;          /* at the last round */
    wp_buffer untrimmable;     /* the seals of checkpoints that have to stay whole */
    wp_hash last_warning;
    bool warned_space;
    bool warned_followers;
    bool warned_metrics;
} wp_run_folder;

/* Refuses a place that cannot be a run's folder, and creates one that is missing. */
wp_status wp_run_folder_create(const char *directory, wp_error *error);
/* On a keeper it also does that, and locks the folder. Free `*out` whatever the result. */
wp_status wp_run_folder_open(const wp_config *config, wp_run_folder **out, wp_error *error);
/* Removes what killed writers left. It does nothing on a rank that is no keeper. */
wp_status wp_run_folder_sweep(wp_run_folder *folder, wp_error *error);
void wp_run_folder_free(wp_run_folder *folder);

/* Takes `parent` over, and leaves it empty. */
void wp_run_folder_adopt(wp_run_folder *folder, wp_parent *parent);

/* Call it before each change. WP_LOCKED if the folder is no longer this writer's. */
wp_status wp_run_folder_confirm(wp_run_folder *folder, wp_error *error);

/* ---- Retention, in prune.c ------------------------------------------------------------------- */

/* The checkpoints, less any of another run. Free `catalog` whatever the result. */
wp_status wp_run_folder_list(wp_run_folder *folder, wp_catalog *catalog, wp_error *error);
/* Applies the rules after a commit. A failure becomes a warning. */
void wp_run_folder_prune(wp_run_folder *folder);
/* The same in two halves, between which the nodes exchange their wishes. */
wp_status wp_run_folder_wish(wp_run_folder *folder, wp_catalog *catalog, wp_buffer *wishes,
                             wp_error *error);
void wp_run_folder_grant(wp_run_folder *folder, wp_catalog *catalog, const wp_texts *wishes,
                         wp_status status, wp_error *error);
/* The wishes alone, with no round of retention. */
wp_status wp_run_folder_wish_before_save(wp_run_folder *folder, wp_catalog *catalog,
                                         wp_buffer *wishes, wp_error *error);
/* Once the mirror needs no more, deletes what stayed only for its sake. */
void wp_run_folder_prune_at_close(wp_run_folder *folder);
/* wp_run_folder_prune after a commit that wrote so much, unless a long run has had a round too
 * recently. */
void wp_run_folder_prune_when_due(wp_run_folder *folder, uint64_t new_bytes);
/* The same before a save of `step` that lacks so much room. The newest good checkpoint stays. */
void wp_run_folder_make_room(wp_run_folder *folder, int64_t step, uint64_t lacking_bytes);
/* On any rank: makes room if need be and allowed, and fails if there still is none. */
wp_status wp_run_folder_ensure_room(wp_run_folder *folder, int64_t step, uint64_t size_bytes,
                                    wp_error *error);
/* Each warns once. */
void wp_run_folder_check_space(wp_run_folder *folder, uint64_t size_bytes);
void wp_run_folder_warn_unseen_metric(wp_run_folder *folder);

/* ---- keep_only, in trimming.c ---------------------------------------------------------------- */

wp_status wp_run_check_trimming(const wp_config *config, const wp_node *state, wp_error *error);
/* Trims those that are due. It goes on past a failure, and returns the first. */
wp_status wp_run_folder_trim(wp_run_folder *folder, wp_catalog *catalog, wp_error *error);

#endif
