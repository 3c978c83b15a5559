/* Ranks in a shared folder, each of which moves its own files, and a mirror that takes only some
 * commits. */
#include "base/checked.h"
#include "support/cluster.h"
#include "support/outside.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static int enter(void **state) {
    int result = cluster_enter(state);
    cluster.options.mirror = "mirror";
    return result;
}

#define mirror_test(test) cmocka_unit_test_setup_teardown(test, enter, cluster_leave)

static atomic_int rank_0_transfers;

/* The last rank reaches the mirror by a path of its own, which tells its transfers from rank 0's.
 */
static int count_rank_0(disk_call *call) {
    bool moves = call->kind == DISK_OPEN || call->kind == DISK_CREATE;
    rank_0_transfers += moves && strstr(call->path, "mirror/") && strstr(call->path, "data-00001");
    return 0;
}

static void every_rank_moves_its_own_files_up_and_down(void **state) {
    (void)state;
    run_shell("mkdir mirror && ln -s mirror other");
    cluster.mirror_of_last_rank = "other";
    cluster.has_frozen = true;
    disk_set_rule(count_rank_0);
    cluster_train("aa", 0, 1);
    remove_tree("a");
    cluster_train("aa", 1, 2);
    assert_int_equal(rank_0_transfers, 0);
    assert_int_equal(count_matches("a/.waypost.[cu]*") + count_matches("mirror/.waypost.u*"), 0);
    assert_ok(cluster_verify("a"));
    assert_ok(cluster_verify("mirror"));
    assert_true(rank_0_transfers > 0);
}

static void rank_0_moves_the_files_of_a_rank_that_cannot_reach_the_mirror(void **state) {
    (void)state;
    cluster.mirror_of_last_rank = "unknown://mirror";
    cluster_train("aaa", 0, 1);
    assert_contains(wp_buffer_string(&cluster.ranks[0].log), "Rank 0 sends them instead");
    remove_tree("a");
    cluster_train("aaa", 1, 1);
    remove_tree("a");
    cluster_train("aa", 1, 1);
    assert_ok(cluster_verify("a"));
}

static void damage_in_one_ranks_file_in_the_mirror_sends_all_back(void **state) {
    (void)state;
    cluster_train("aa", 0, 1);
    cluster_train("aa", 1, 2);
    remove_tree("a");
    flip_bits("mirror/000002-step-2/data-00001-00001.safetensors", -1, 1);
    cluster_train("aa", 1, 1);
    assert_contains(wp_buffer_string(&cluster.ranks[0].log),
                    "is damaged (data-00001-00001.safetensors");
    assert_string_equal(cluster_steps("a"), "1");
}

/* So that no commit is skipped for the mirror being behind. */
static wp_status await_upload_of(cluster_rank *self, int64_t step, bool is_due) {
    WP_TRY(wp_run_wait(self->run, self->error));
    char path[64];
    (void)snprintf(path, sizeof path, "mirror/%06d-step-%d/manifest.json", (int)step, (int)step);
    for (int i = 0; is_due && i < 60000 && !path_exists(path); i++) {
        usleep(1000);
    }
    return WP_OK;
}

static wp_status await_each_upload(cluster_rank *self, int64_t step) {
    return await_upload_of(self, step, true);
}

static void a_mirror_on_the_disk_of_rank_0_gets_every_file(void **state) {
    (void)state;
    cluster.mirror_of_last_rank = "same-path-on-another-machine";
    cluster.after_advance = await_each_upload;
    cluster_train("aaa", 0, 2);
    assert_string_equal(cluster_steps("mirror"), "1 2");
    assert_ok(cluster_verify("mirror"));
    assert_contains(wp_buffer_string(&cluster.ranks[0].log), "see another mirror");
    assert_int_equal(count_matches("same-path-on-another-machine/000002*"), 0);
}

static wp_status await_every_third(cluster_rank *self, int64_t step) {
    return await_upload_of(self, step, step % 3 == 0);
}

static void a_mirror_takes_every_nth_commit_and_the_last(void **state) {
    (void)state;
    cluster.options.mirror_every_commits = 3;
    cluster.after_advance = await_every_third;
    cluster_train("a", 0, 4);
    assert_string_equal(cluster_steps("mirror"), "3 4");
    cluster.options.unshared = true;
    cluster_train("ab", 4, 8);
    assert_string_equal(cluster_steps("mirror"), "3 4 6 8");
}

static int64_t twenty_minutes_a_step(void *context) {
    const cluster_rank *self = context;
    return self->run ? wp_run_step(self->run) * 1200 * WP_SECOND_NS : 0;
}

static void a_mirror_takes_a_commit_after_so_long(void **state) {
    (void)state;
    cluster.options.mirror_every_ns = 3600 * WP_SECOND_NS;
    cluster.options.clock_ns = twenty_minutes_a_step;
    cluster.after_advance = await_every_third;
    cluster_train("a", 0, 7);
    assert_string_equal(cluster_steps("mirror"), "3 6 7");
}

static wp_status pin_and_score(cluster_rank *self, int64_t step) {
    WP_TRY(wp_run_wait(self->run, self->error));
    if (self->rank == 0 && step == 2) {
        WP_TRY(wp_checkpoint_pin("a/000002-step-2", true, self->error));
    }
    return wp_run_metric(self->run, "loss", step == 3 ? 0.5 : (double)step, self->error);
}

static void thinning_loses_no_pinned_or_best_checkpoint(void **state) {
    (void)state;
    cluster.options.mirror_every_commits = 100;
    cluster.options.unshared = true;
    cluster.keep =
        (wp_keep){sizeof cluster.keep, 1, .best = &(wp_best){.metric = "loss"}, .best_count = 1};
    cluster.after_advance = pin_and_score;
    cluster_train("ab", 0, 6);
    assert_string_equal(cluster_steps("mirror"), "2 4 6");
    assert_ok(cluster_verify("mirror"));
}

static wp_status fail_after_waiting(cluster_rank *self) {
    WP_TRY(wp_run_wait(self->run, self->error));
    return wp_error_set(self->error, WP_INVALID, "The step failed.");
}

static void a_job_that_fails_still_mirrors_its_last_commit(void **state) {
    (void)state;
    cluster.options.mirror_every_commits = 100;
    cluster.options.unshared = true;
    cluster.before_close = fail_after_waiting;
    cluster_expect("ab", 2, WP_INVALID, "The step failed.");
    assert_string_equal(cluster_steps("mirror"), "2");
}

static void thinning_that_cannot_work_is_refused(void **state) {
    (void)state;
    cluster.options.mirror_every_commits = -1;
    cluster_expect("a", 1, WP_INVALID, "negative");
    cluster.options.mirror_every_commits = 2;
    cluster.options.mirror = NULL;
    cluster_expect("a", 1, WP_INVALID, "needs a mirror");
}

static atomic_int looks;

/* A client that remembers for its first 40 looks, which is past the notice, that nothing is there.
 */
static int hide_from_the_second_rank(disk_call *call) {
    return call->kind == DISK_STAT && strstr(call->path, "/b/.waypost") && looks++ < 80 ? ENOENT
                                                                                        : 0;
}

static void a_folder_that_shows_late_is_waited_for(void **state) {
    (void)state;
    cluster.options.mirror = NULL;
    run_shell("ln -s a b");
    disk_set_rule(hide_from_the_second_rank);
    cluster_train("ab", 0, 1);
    assert_contains(wp_buffer_string(&cluster.ranks[0].log), "Not every rank sees");
    assert_ok(cluster_verify("a"));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        mirror_test(every_rank_moves_its_own_files_up_and_down),
        mirror_test(rank_0_moves_the_files_of_a_rank_that_cannot_reach_the_mirror),
        mirror_test(damage_in_one_ranks_file_in_the_mirror_sends_all_back),
        mirror_test(a_mirror_on_the_disk_of_rank_0_gets_every_file),
        mirror_test(a_mirror_takes_every_nth_commit_and_the_last),
        mirror_test(a_mirror_takes_a_commit_after_so_long),
        mirror_test(thinning_loses_no_pinned_or_best_checkpoint),
        mirror_test(a_job_that_fails_still_mirrors_its_last_commit),
        mirror_test(thinning_that_cannot_work_is_refused),
        mirror_test(a_folder_that_shows_late_is_waited_for),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
