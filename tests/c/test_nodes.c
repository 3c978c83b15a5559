/* Runs whose ranks do not share a folder. Each letter is a node's folder. */
#include "support/cluster.h"
#include "support/outside.h"

#include <errno.h>
#include <string.h>
#include <unistd.h>

static int enter(void **state) {
    int result = cluster_enter(state);
    cluster.options.unshared = true;
    return result;
}

#define node_test(test) cmocka_unit_test_setup_teardown(test, enter, cluster_leave)

static const char *log_of(int rank) {
    return wp_buffer_string(&cluster.ranks[rank].log);
}

static void each_node_holds_its_ranks_files_and_the_same_manifest(void **state) {
    (void)state;
    cluster_train("aabb", 0, 2);
    assert_int_equal(count_matches("a/000002-step-2/data-0000[01]-*"),
                     count_matches("a/000002-step-2/data-*"));
    assert_int_equal(count_matches("b/000002-step-2/data-0000[23]-*"),
                     count_matches("b/000002-step-2/data-*"));
    run_shell("cmp a/000002-step-2/manifest.json b/000002-step-2/manifest.json");
    assert_string_equal(cluster_steps("b"), "1 2");
    assert_int_equal(count_matches("[ab]/*.unfinished") + count_matches("[ab]/.waypost.copy*"), 0);
    cluster_train("aabb", 2, 3);
}

static void a_part_says_what_it_is_and_the_parts_together_are_whole(void **state) {
    (void)state;
    cluster_train("ab", 0, 1);
    assert_fails(cluster_verify("a"), WP_UNSUPPORTED, "only this node's part");
    assert_contains(test_error.message, "data-00001-00001.safetensors");
    run_shell("mkdir whole && cp -r a/0* whole && cp -r b/0* whole");
    assert_ok(cluster_verify("whole"));
    flip_bits("b/000001-step-1/data-00001-00001.safetensors", -1, 1);
    assert_fails(cluster_verify("b"), WP_CORRUPT, "is damaged");
    cluster.options.unshared = false;
    cluster_expect("a", 1, WP_UNSUPPORTED, "shared=False");
}

static void ranks_that_turn_out_to_share_a_folder_write_whole_checkpoints(void **state) {
    (void)state;
    cluster_train("aa", 0, 1);
    assert_false(path_exists("a/.waypost.node"));
    assert_ok(cluster_verify("a"));
    cluster_train("ba", 1, 2);
    cluster_train("ab", 2, 2);
}

static void ranks_may_change_nodes_and_number_with_no_mirror(void **state) {
    (void)state;
    wp_history *history = NULL;
    cluster.has_frozen = true;
    cluster_train("aabb", 0, 2);
    cluster_train("bbaa", 2, 3);
    cluster_train("abab", 3, 4);
    cluster_train("cba", 4, 5);
    assert_ok(wp_history_open("c", &history, &test_error));
    assert_int_equal(wp_history_count(history), 5);
    wp_history_free(history);
    assert_null(strstr(log_of(0), "damaged"));
}

static void a_lost_node_with_no_mirror_is_refused_by_name(void **state) {
    (void)state;
    cluster_train("ab", 0, 2);
    run_shell("mv a away");
    for (int start = 0; start < 2; start++) {
        cluster_expect("ab", 3, WP_CORRUPT, "data-00000-00001.safetensors of rank 0");
    }
    cluster.options.resume = WP_RESUME_NEVER;
    cluster_expect("cb", 3, WP_EXISTS, "already holds checkpoints");
    cluster.options.resume = WP_RESUME_NEWEST;
    cluster_expect("b", 3, WP_CORRUPT, "copy them to any of its nodes");
    run_shell("cp -r away/0* b");
    cluster_train("ab", 2, 3);
}

static void
a_lost_node_does_not_send_the_job_back_to_a_copy_that_happens_to_be_whole(void **state) {
    (void)state;
    cluster_train("ab", 0, 1);
    cluster_train("ba", 1, 3);
    remove_tree("a");
    cluster_expect("ba", 4, WP_CORRUPT, "ask for its step");
    cluster.options.resume = WP_RESUME_STEP;
    cluster.options.resume_step = 1;
    cluster_train("ba", 1, 2);
}

static void a_checkpoint_that_one_node_lacks_is_passed_over(void **state) {
    (void)state;
    cluster.keep.last = 2;
    cluster_train("ab", 0, 3);
    remove_tree("b/000003-step-3");
    cluster_train("ab", 2, 6);
    assert_contains(log_of(0), "000003-step-3 has lost a part");
    assert_string_equal(cluster_steps("a"), "5 6");
    assert_string_equal(cluster_steps("b"), "5 6");
}

static void any_lost_node_is_made_good_from_the_mirror(void **state) {
    (void)state;
    wp_history *history = NULL;
    cluster.options.mirror = "mirror";
    cluster_train("aabb", 0, 1);
    assert_ok(cluster_verify("mirror"));
    remove_tree("b");
    cluster_train("aabb", 1, 2);
    assert_true(path_exists("b/000001-step-1/data-00003-00001.safetensors"));
    remove_tree("a");
    cluster_train("aabb", 2, 3);
    assert_ok(wp_history_open("a", &history, &test_error));
    assert_int_equal(wp_history_count(history), 3);
    wp_history_free(history);
    run_shell("rm -r a b");
    cluster_train("aabb", 3, 4);
    remove_tree("a");
    cluster_train("bbc", 4, 5);
    cluster_train("b", 5, 6);
    assert_string_equal(cluster_steps("mirror"), "1 2 3 4 5 6");
    assert_ok(cluster_verify("mirror"));
}

static atomic_long mirror_bytes;

static int count_mirror_reads(disk_call *call) {
    if (call->kind == DISK_READ && strstr(call->path, "/mirror/") && strstr(call->path, "data-")) {
        mirror_bytes += (long)call->size;
    }
    return 0;
}

static void a_restart_reads_from_the_mirror_only_the_slices_that_it_must(void **state) {
    (void)state;
    cluster.options.mirror = "mirror";
    cluster_train("ab", 0, 1);
    mirror_bytes = 0;
    disk_set_rule(count_mirror_reads);
    cluster_train("ba", 1, 1);
    assert_int_equal(mirror_bytes, 0);
    cluster_train("cdef", 1, 1);
    assert_in_range(mirror_bytes, CLUSTER_ROWS * CLUSTER_ROW_BYTES,
                    CLUSTER_ROWS * CLUSTER_ROW_BYTES + 10000);
}

static void many_ranks_that_have_changed_nodes_each_download_their_own_files(void **state) {
    (void)state;
    cluster.options.mirror = "mirror";
    cluster_train("aaaabbbb", 0, 1);
    mirror_bytes = 0;
    disk_set_rule(count_mirror_reads);
    cluster_train("bbbbaaaa", 1, 1);
    assert_in_range(mirror_bytes, CLUSTER_ROWS * CLUSTER_ROW_BYTES,
                    CLUSTER_ROWS * CLUSTER_ROW_BYTES + 100000);
}

static void a_lost_node_goes_back_to_what_the_mirror_has(void **state) {
    (void)state;
    cluster.options.mirror = "mirror";
    cluster_train("ab", 0, 2);
    cluster_train("ab", 2, 3);
    run_shell("rm -r a mirror/000003-step-3");
    cluster_train("ab", 2, 3);
    assert_contains(log_of(0), "the mirror has no copy");
    assert_string_equal(strchr(cluster_steps("mirror"), '2'), "2 3");
    run_shell("rm -r b mirror/0*");
    cluster_expect("ab", 4, WP_CORRUPT, "of rank 1");
}

static void damage_on_a_node_is_mended_from_the_mirror_or_passed_over(void **state) {
    (void)state;
    cluster.options.mirror = "mirror";
    cluster_train("ab", 0, 2);
    flip_bits("b/000002-step-2/data-00001-00001.safetensors", -1, 1);
    cluster_train("ab", 2, 3);
    cluster.options.mirror = NULL;
    flip_bits("b/000003-step-3/data-00001-00001.safetensors", -1, 1);
    cluster_train("ab", 2, 2);
    flip_bits("a/000002-step-2/manifest.json", 200, 1);
    cluster_train("ab", 2, 2);
}

static void a_commit_that_one_node_has_made_is_finished_on_the_others(void **state) {
    (void)state;
    cluster_train("abc", 0, 1);
    run_shell("rm a/000001-step-1/manifest.json && mv a/000001-step-1 a/000001.unfinished && "
              "mv c/000001-step-1/manifest.json c/000001-step-1/manifest.json.unfinished");
    cluster_train("abc", 1, 2);
    assert_string_equal(cluster_steps("a"), "1 2");
    assert_string_equal(cluster_steps("c"), "1 2");
}

static long failing_call;
static atomic_long calls_of_b;

/* As if the node had lost its power there. */
static int fail_b_from_a_call_on(disk_call *call) {
    bool counts = disk_call_writes(call) && strstr(call->path, "/b/0");
    return counts && calls_of_b++ >= failing_call ? EIO : 0;
}

static void the_nodes_keep_a_checkpoint_in_common_wherever_one_fails(void **state) {
    (void)state;
    cluster.keep.last = 1;
    int64_t step = 1;
    cluster_train("ab", 0, step);
    for (failing_call = 0; failing_call == 0 || calls_of_b >= failing_call; failing_call++) {
        calls_of_b = 0;
        disk_set_rule(fail_b_from_a_call_on);
        cluster_run("ab", step + 1);
        disk_reset();
        bool committed = team[0].status == WP_OK;
        assert_int_equal(team[0].status, team[1].status);
        cluster_expect("ab", 0, WP_OK, "");
        int64_t resumed = cluster.ranks[0].resumed_step;
        assert_int_equal(cluster.ranks[1].resumed_step, resumed);
        assert_in_range(resumed, step + committed, step + 1);
        step = resumed;
    }
    assert_true(failing_call > 8);
}

static wp_status pin_on_b(cluster_rank *self, int64_t step) {
    WP_TRY(wp_run_wait(self->run, self->error));
    return step == 1 && self->rank == 1 ? wp_checkpoint_pin("b/000001-step-1", true, self->error)
                                        : WP_OK;
}

static void retention_deletes_only_what_no_node_keeps(void **state) {
    (void)state;
    cluster.keep.last = 1;
    cluster.after_advance = pin_on_b;
    cluster_train("ab", 0, 4);
    assert_string_equal(cluster_steps("a"), "1 4");
    assert_string_equal(cluster_steps("b"), "1 4");
}

static atomic_int refusals_left;

static int refuse_b_its_quota(disk_call *call) {
    bool creates = call->kind == DISK_CREATE && strstr(call->path, "unfinished/data-00001");
    return creates && refusals_left-- > 0 ? EDQUOT : 0;
}

static wp_status pin_on_a(cluster_rank *self, int64_t step) {
    WP_TRY(wp_run_wait(self->run, self->error));
    refusals_left = step == 2;
    return step == 1 && self->rank == 0 ? wp_checkpoint_pin("a/000001-step-1", true, self->error)
                                        : WP_OK;
}

static void a_node_that_lacks_room_spares_what_another_has_pinned(void **state) {
    (void)state;
    cluster.keep.last = 2;
    cluster.after_advance = pin_on_a;
    disk_set_rule(refuse_b_its_quota);
    cluster_train("ab", 0, 3);
    assert_string_equal(cluster_steps("b"), "1 2 3");

    /* A new job has had no round of retention yet. What nobody has pinned still gives way. */
    cluster.after_advance = NULL;
    disk_pretend_free_bytes(CLUSTER_ROW_BYTES);
    cluster_expect("ab", 4, WP_STORAGE, "Free some space");
    assert_string_equal(cluster_steps("a"), "1 3");
    assert_string_equal(cluster_steps("b"), "1 3");
}

static void pins_and_scores_follow_rank_0_to_its_new_node(void **state) {
    (void)state;
    wp_listing *listing = NULL;
    cluster_train("ab", 0, 2);
    assert_ok(wp_checkpoint_pin("a/000001-step-1", true, &test_error));
    assert_ok(wp_checkpoint_annotate("a/000001-step-1", &(wp_metric){"loss", 0.5}, 1, &test_error));
    cluster_train("ba", 2, 2);
    assert_ok(wp_listing_open("b", NULL, &listing, &test_error));
    assert_true(wp_listing_get(listing, 0)->pinned);
    assert_int_equal(wp_listing_get(listing, 0)->metric_count, 1);
    wp_listing_free(listing);
}

static void pruning_a_node_by_hand_deletes_nothing(void **state) {
    (void)state;
    wp_listing *listing = NULL;
    cluster.keep.last = 3;
    cluster_train("ab", 0, 3);
    run_shell("rm b/000003-step-3/manifest.json && mv b/000003-step-3 b/000003.unfinished");
    assert_fails(
        wp_prune("b", &(wp_keep){sizeof(wp_keep), .last = 1}, false, NULL, &listing, &test_error),
        WP_UNSUPPORTED, "other nodes");
    cluster_train("ab", 3, 3);
    assert_string_equal(cluster_steps("b"), "1 2 3");
}

static wp_status train_until_committed(cluster_rank *self, int64_t step) {
    WP_TRY(step == 1 ? wp_run_save(self->run, self->error) : WP_OK);
    usleep(1000);
    return self->rank == 0 && strstr(wp_buffer_string(&self->log), "Saved step 1")
               ? wp_error_set(self->error, WP_CANCELLED, "Seen.")
               : WP_OK;
}

static void a_save_commits_between_steps_with_or_without_votes(void **state) {
    (void)state;
    cluster.options.every_steps = 1000000;
    for (int round = 0; round < 2; round++) {
        cluster.lacks_votes = round;
        cluster.after_advance = train_until_committed;
        cluster_run("ab", 100000);
        assert_int_equal(team[0].status, WP_CANCELLED);
        assert_string_equal(cluster_steps("b"), "1");
        run_shell("rm -r a b");
    }
}

static atomic_bool b_may_sync;

static int hold_b_until_released(disk_call *call) {
    while (call->kind == DISK_SYNC && strstr(call->path, "/b/0") && !b_may_sync) {
        usleep(1000);
    }
    return 0;
}

static wp_status release_b_at_step_50(cluster_rank *self, int64_t step) {
    if (step == 50 && self->rank == 0) {
        self->resumed_step = count_matches("[ab]/*-step-*") ? -1 : 0;
        b_may_sync = true;
    }
    return step == 1 ? wp_run_save(self->run, self->error) : WP_OK;
}

static void no_step_waits_for_a_slow_node(void **state) {
    (void)state;
    cluster.options.every_steps = 1000;
    cluster.after_advance = release_b_at_step_50;
    disk_set_rule(hold_b_until_released);
    cluster_train("ab", 0, 60);
    assert_string_equal(cluster_steps("b"), "1 60");
}

static wp_status roll_back_once(cluster_rank *self) {
    WP_TRY(wp_run_restore(self->run, &(int64_t){1}, self->error));
    self->resumed_step = cluster_holds(self, 1) ? self->resumed_step : -1;
    return WP_OK;
}

static void nodes_roll_back_together(void **state) {
    (void)state;
    cluster_train("ab", 0, 2);
    cluster.before_close = roll_back_once;
    cluster_train("ba", 2, 3);
    cluster.before_close = NULL;
    cluster_train("ab", 1, 1);
}

static wp_status gather_the_first(cluster_rank *self) {
    return wp_run_gather(self->run, self->rank ? NULL : "a/000001-step-1", self->error);
}

static void a_checkpoint_can_be_gathered_on_every_node(void **state) {
    (void)state;
    cluster.before_close = gather_the_first;
    cluster_train("abb", 0, 1);
    assert_ok(cluster_verify("a"));
    assert_ok(cluster_verify("b"));
}

static void a_checkpoint_that_was_chosen_before_the_last_commit_may_be_gone(void **state) {
    (void)state;
    cluster.keep.last = 1;
    cluster.before_close = gather_the_first;
    cluster_expect("ab", 2, WP_NOT_FOUND, "Call `wait` before you choose");
}

static void nodes_of_two_runs_are_refused(void **state) {
    (void)state;
    cluster_train("ab", 0, 1);
    cluster_train("cd", 0, 2);
    cluster_expect("ad", 3, WP_EXISTS, "two runs");
    assert_string_equal(cluster_steps("a"), "1");
}

static void a_rank_that_cannot_upload_is_named_and_the_next_job_makes_up_for_it(void **state) {
    (void)state;
    cluster.options.mirror = "mirror";
    disk_fail(DISK_OPEN, "b/000001-step-1/data-00001", EIO);
    cluster_run("ab", 1);
    test_error = team[0].error;
    assert_fails(team[0].status, WP_STORAGE, "Rank 1 could not upload");
    assert_false(path_exists("mirror/000001-step-1/manifest.json"));
    disk_reset();
    cluster_train("bca", 1, 1);
    assert_string_equal(cluster_steps("mirror"), "1");
    assert_ok(cluster_verify("mirror"));
}

static void a_pin_that_has_lost_a_part_keeps_no_other_from_the_mirror(void **state) {
    (void)state;
    cluster_train("ab", 0, 3);
    assert_ok(wp_checkpoint_pin("a/000001-step-1", true, &test_error));
    assert_ok(wp_checkpoint_pin("a/000002-step-2", true, &test_error));
    run_shell("rm b/000001-step-1/data-*");
    cluster.options.mirror = "mirror";
    cluster_train("ab", 3, 3);
    assert_string_equal(cluster_steps("mirror"), "2 3");
    assert_contains(log_of(0), "no node has");
}

static void damage_in_the_mirror_is_noted_there(void **state) {
    (void)state;
    cluster.options.mirror = "mirror";
    for (int step = 1; step <= 3; step++) {
        cluster_train("ab", step - 1, step);
    }
    flip_bits("mirror/000003-step-3/data-00001-00001.safetensors", -1, 1);
    remove_tree("b");
    cluster_train("ab", 2, 2);
    assert_string_equal(cluster_steps("mirror"), "1 2 3!");
    flip_bits("mirror/000002-step-2/data-00001-00001.safetensors", -1, 1);
    remove_tree("b");
    cluster_train("abc", 1, 1);
    assert_string_equal(cluster_steps("mirror"), "1 2! 3!");
}

static void the_only_whole_copy_survives_being_uploaded_again(void **state) {
    (void)state;
    const char *file = "mirror/000001-step-1/data-00001-00001.safetensors";
    cluster.options.mirror = "mirror";
    cluster_train("ab", 0, 1);
    flip_bits(file, -1, 1);
    cluster_expect("c", 1, WP_CORRUPT, "is damaged");
    assert_string_equal(cluster_steps("mirror"), "1!");
    flip_bits(file, -1, 1);
    cluster_train("cde", 1, 1);
    assert_string_equal(cluster_steps("mirror"), "1");
    assert_ok(cluster_verify("mirror"));
}

static _Thread_local bool has_listed;

/* An NFS client that has once missed a name goes on missing it until it lists the folder. */
static int remember_missing_names(disk_call *call) {
    has_listed = has_listed || call->kind == DISK_LIST;
    if (call->kind != DISK_OPEN || !strstr(call->path, "mirror/.waypost.upload")) {
        return 0;
    }
    bool is_fresh = has_listed;
    has_listed = false;
    return is_fresh ? 0 : ENOENT;
}

static void uploaders_hear_each_other_through_a_mirror_that_caches_missing_names(void **state) {
    (void)state;
    cluster.options.mirror = "mirror";
    disk_set_rule(remember_missing_names);
    cluster_train("ab", 0, 1);
    assert_string_equal(cluster_steps("mirror"), "1");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        node_test(each_node_holds_its_ranks_files_and_the_same_manifest),
        node_test(a_part_says_what_it_is_and_the_parts_together_are_whole),
        node_test(ranks_that_turn_out_to_share_a_folder_write_whole_checkpoints),
        node_test(ranks_may_change_nodes_and_number_with_no_mirror),
        node_test(a_lost_node_with_no_mirror_is_refused_by_name),
        node_test(a_lost_node_does_not_send_the_job_back_to_a_copy_that_happens_to_be_whole),
        node_test(a_checkpoint_that_one_node_lacks_is_passed_over),
        node_test(any_lost_node_is_made_good_from_the_mirror),
        node_test(a_restart_reads_from_the_mirror_only_the_slices_that_it_must),
        node_test(many_ranks_that_have_changed_nodes_each_download_their_own_files),
        node_test(a_lost_node_goes_back_to_what_the_mirror_has),
        node_test(damage_on_a_node_is_mended_from_the_mirror_or_passed_over),
        node_test(a_commit_that_one_node_has_made_is_finished_on_the_others),
        node_test(the_nodes_keep_a_checkpoint_in_common_wherever_one_fails),
        node_test(retention_deletes_only_what_no_node_keeps),
        node_test(a_node_that_lacks_room_spares_what_another_has_pinned),
        node_test(pins_and_scores_follow_rank_0_to_its_new_node),
        node_test(pruning_a_node_by_hand_deletes_nothing),
        node_test(a_save_commits_between_steps_with_or_without_votes),
        node_test(no_step_waits_for_a_slow_node),
        node_test(nodes_roll_back_together),
        node_test(a_checkpoint_can_be_gathered_on_every_node),
        node_test(a_checkpoint_that_was_chosen_before_the_last_commit_may_be_gone),
        node_test(nodes_of_two_runs_are_refused),
        node_test(a_rank_that_cannot_upload_is_named_and_the_next_job_makes_up_for_it),
        node_test(a_pin_that_has_lost_a_part_keeps_no_other_from_the_mirror),
        node_test(damage_in_the_mirror_is_noted_there),
        node_test(the_only_whole_copy_survives_being_uploaded_again),
        node_test(uploaders_hear_each_other_through_a_mirror_that_caches_missing_names),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
