/* A training job on a team of ranks, each of which has its run in the folder that a test gives it.
 * All of its state follows from the step, so each rank checks what a resume has given it. */
#ifndef WP_TESTS_CLUSTER_H
#define WP_TESTS_CLUSTER_H

#include "base/buffer.h"
#include "support/disk.h"
#include "support/team.h"
#include "support/test.h"

#include <stdatomic.h>

/* Each row of the sharded table is one chunk. */
enum { CLUSTER_ROWS = 4, CLUSTER_ROW_BYTES = 1 << 20, CLUSTER_LAYERS = 4, CLUSTER_WIDTH = 100 };

typedef struct cluster_rank {
    int rank;
    wp_run *run;
    wp_error *error;
    int64_t resumed_step; /* -1 if the state was not that step's */
    wp_buffer log;

    int size;
    int saved_by;
    int64_t first_row;
    int64_t rows;
    int32_t layers[CLUSTER_LAYERS][CLUSTER_WIDTH]; /* equal on all ranks */
    int32_t own;
    uint8_t table[CLUSTER_ROWS * CLUSTER_ROW_BYTES];
    uint8_t frozen[CLUSTER_ROW_BYTES];
} cluster_rank;

typedef struct test_cluster {
    wp_run_options options; /* saves at every step and keeps all, until a test changes it */
    wp_keep keep;
    int64_t timeout_ns;
    bool has_frozen;
    bool lacks_votes;
    const char *mirror_of_last_rank;
    /* Each may end the rank's job by a failure. The first runs before the run opens. */
    wp_status (*before_open)(cluster_rank *self);
    wp_status (*after_advance)(cluster_rank *self, int64_t step);
    wp_status (*before_close)(cluster_rank *self);
    cluster_rank ranks[TEAM_MAX];
} test_cluster;

extern test_cluster cluster;

#define cluster_test(test) cmocka_unit_test_setup_teardown(test, cluster_enter, cluster_leave)
int cluster_enter(void **state);
int cluster_leave(void **state);

/* Runs one rank for each letter, in the folder of that name, until `steps`. */
void cluster_run(const char *folders, int64_t steps);
/* The same, and every rank must end with that status and those words. */
void cluster_expect(const char *folders, int64_t steps, wp_status status, const char *words);
/* The same with no failure, and every rank must have resumed the whole state of `resumed_step`. */
void cluster_train(const char *folders, int64_t resumed_step, int64_t steps);
bool cluster_holds(const cluster_rank *self, int64_t step);

/* The steps of the checkpoints in a folder or a mirror, such as "1 2 3". */
const char *cluster_steps(const char *path);
/* Reads every byte of all of them. */
wp_status cluster_verify(const char *path);

#endif
