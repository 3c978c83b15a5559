/* Followers, where they race with retention and where the file system does not help. */
#include "os/parallel.h"
#include "support/job.h"

#include <errno.h>
#include <string.h>

static wp_follower *follower;
static int warnings;

static void count_warning(void *context, const char *message) {
    (void)context;
    warnings += strstr(message, "may delete a checkpoint under it") != NULL;
}

static void begin(size_t backlog) {
    const wp_follow_options options = {sizeof options, true, backlog, .on_warning = count_warning};
    job.keep.last = 1;
    job.options.blocking = true;
    warnings = 0;
    assert_ok(wp_follower_open("run", &options, &follower, &test_error));
}

/* 0 for none, and -1 for a failure. */
static int64_t next_step(void) {
    const wp_checkpoint *checkpoint = NULL;
    return wp_follower_next(follower, 0, &checkpoint, NULL) != WP_OK ? -1
           : checkpoint                                              ? checkpoint->step
                                                                     : 0;
}

static pthread_t thread;
static atomic_int looks_at_mark;
static _Atomic int64_t taken_step;

static void *take(void *unused) {
    taken_step = next_step();
    return unused;
}

/* Retention has read the leases and is about to delete step 1 when the follower comes for it. */
static int come_too_late(disk_call *call) {
    looks_at_mark += call->kind == DISK_STAT && strstr(call->path, ".pruning");
    if (call->kind == DISK_RENAME && strstr(call->to, "-step-1.deleting")) {
        looks_at_mark = 0;
        assert_int_equal(pthread_create(&thread, NULL, take, NULL), 0);
        while (looks_at_mark < 3 && !taken_step) {
            wp_clock_sleep(JOB_SECOND_NS / 1000);
        }
    }
    return 0;
}

static void a_follower_never_gets_a_checkpoint_that_is_about_to_go(void **state) {
    (void)state;
    begin(0);
    disk_set_rule(come_too_late);
    job_train_to(2);
    pthread_join(thread, NULL);
    assert_int_equal(taken_step, 2);
    wp_follower_close(follower);
}

static int score_and_move_on(disk_call *call) {
    static bool is_done;
    if (call->kind == DISK_LIST && path_exists("run/000003-step-3/manifest.json") && !is_done) {
        static int listings;
        is_done = ++listings == 3; /* after the two calls that list the checkpoints */
        if (is_done) {
            assert_ok(wp_checkpoint_annotate("run/000001-step-1", &(wp_metric){"loss", 1}, 1,
                                             &test_error));
            assert_int_equal(next_step(), 2);
        }
    }
    return 0;
}

static void a_score_that_comes_during_a_round_counts(void **state) {
    (void)state;
    begin(8);
    job.keep.best = &(wp_best){.metric = "loss"};
    job.keep.best_count = 1;
    job_train_to(2);
    assert_int_equal(next_step(), 1);
    disk_set_rule(score_and_move_on);
    job_train_to(3);
    disk_set_rule(NULL);
    assert_int_equal(next_step(), 3);
    wp_follower_close(follower);
    assert_string_equal(job_steps(), "1 3");
}

static void take_one_and_die(void) {
    begin(8);
    assert_int_equal(next_step(), 1);
}

static void without_locks_a_lease_holds_for_a_minute(void **state) {
    (void)state;
    job.keep.last = 1;
    job_train_to(1);
    disk_fail(DISK_LOCK, "follower", ENOLCK);
    assert_int_equal(child_run(take_one_and_die), 0);
    job_train_to(3);
    assert_string_equal(job_steps(), "1 2 3");
    run_shell("touch -d '-61 seconds' run/.waypost.follower-*");
    job_train_to(4);
    assert_string_equal(job_steps(), "4");
    assert_int_equal(job_litter(), 0);
}

static void a_follower_that_was_taken_for_dead_comes_back(void **state) {
    (void)state;
    begin(8);
    run_shell("rm run/.waypost.follower-*");
    assert_int_equal(next_step(), 0);
    job_train_to(2);
    assert_string_equal(job_steps(), "1 2");
    wp_follower_close(follower);
}

static int refuse_writing(disk_call *call) {
    return disk_call_writes(call) ? EACCES : 0;
}

static void a_follower_with_no_right_to_write_follows_with_one_warning(void **state) {
    (void)state;
    job_train_to(2);
    disk_set_rule(refuse_writing);
    begin(8);
    for (int step = 1; step <= 3; step++) {
        assert_int_equal(next_step(), step % 3);
    }
    wp_follower_close(follower);
    assert_int_equal(warnings, 1);
}

/* The disk has room for three checkpoints. */
static int count_room(disk_call *call) {
    if (call->kind == DISK_SPACE) {
        disk_pretend_free_bytes(count_matches("run/*-step-*") < 3 ? UINT64_C(1) << 30U : 4096);
    }
    return 0;
}

static void on_a_full_disk_the_backlog_gives_way_first(void **state) {
    (void)state;
    begin(8);
    job_train_to(1);
    assert_int_equal(next_step(), 1);
    disk_set_rule(count_room);
    job_train_to(6);
    assert_string_equal(job_steps(), "1 5 6");
    assert_contains(job.log, "give way to the next save");
    wp_follower_close(follower);
}

static void *open_the_run(void *unused) {
    taken_step = job_open() == WP_OK ? wp_run_step(job.run) : -1;
    return unused;
}

/* Longer than a writer waits for another writer. */
static int start_writer_during_pruning(disk_call *call) {
    static atomic_int tries;
    tries += call->kind == DISK_LOCK;
    if (call->kind == DISK_RENAME && strstr(call->to, "-step-1.deleting")) {
        assert_int_equal(pthread_create(&thread, NULL, open_the_run, NULL), 0);
        while (tries < 60 && !taken_step) {
            wp_clock_sleep(JOB_SECOND_NS / 1000);
        }
    }
    return 0;
}

static void a_writer_waits_for_a_follower_that_is_pruning(void **state) {
    (void)state;
    begin(8);
    job_train_to(2);
    taken_step = 0;
    disk_set_rule(start_writer_during_pruning);
    wp_follower_close(follower);
    pthread_join(thread, NULL);
    assert_int_equal(taken_step, 2);
    assert_ok(job_close());
}

int main(void) {
    const struct CMUnitTest tests[] = {
        job_test(a_follower_never_gets_a_checkpoint_that_is_about_to_go),
        job_test(a_score_that_comes_during_a_round_counts),
        job_test(without_locks_a_lease_holds_for_a_minute),
        job_test(a_follower_that_was_taken_for_dead_comes_back),
        job_test(a_follower_with_no_right_to_write_follows_with_one_warning),
        job_test(on_a_full_disk_the_backlog_gives_way_first),
        job_test(a_writer_waits_for_a_follower_that_is_pruning),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
