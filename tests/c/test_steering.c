/* Rollbacks and the live line, time limits, and requests through the folder. */
#include "support/job.h"

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <unistd.h>

static void step_to(int64_t last) {
    while (wp_run_step(job.run) < last) {
        assert_ok(job_step_and_wait());
    }
}

static wp_status go_before(int64_t step) {
    wp_rollback rollback = {sizeof rollback, true, step, .before = true};
    return wp_run_roll_back(job.run, &rollback, &test_error);
}

/* Such as "..x.", with an x for each that is abandoned. */
static const char *abandoned(void) {
    char marks[64] = "";
    wp_listing *listing = NULL;
    assert_ok(wp_listing_open("run", NULL, &listing, &test_error));
    for (size_t i = 0; i < wp_listing_count(listing); i++) {
        marks[i] = wp_listing_get(listing, i)->abandoned ? 'x' : '.';
    }
    wp_listing_free(listing);
    return text_of("%s", marks);
}

/* Leaves 2, 4, 6 and 8, and then 3 after a rollback to 2. */
static void roll_back_once(void) {
    job.options.every_steps = 2;
    assert_ok(job_open());
    step_to(8);
    assert_ok(go_before(4));
    step_to(3);
    assert_ok(wp_run_save(job.run, &test_error));
    assert_ok(wp_run_wait(job.run, &test_error));
}

static void before_stays_on_the_live_line(void **state) {
    (void)state;
    roll_back_once();
    assert_string_equal(abandoned(), ".xxx.");
    assert_ok(go_before(7));
    assert_true(job_holds(3));
    assert_ok(go_before(3));
    assert_ok(go_before(9));
    assert_true(job_holds(2));
    assert_fails(go_before(2), WP_NOT_FOUND, "from before step 2");
}

static void abandoned_checkpoints_go_once_the_run_is_back_at_their_step(void **state) {
    (void)state;
    job.keep = (wp_keep){sizeof job.keep, .last = 3, .every_steps = 2};
    roll_back_once();
    assert_string_equal(job_steps(), "2 4 6 8 3");
    step_to(6);
    assert_string_equal(job_steps(), "2 8 3 4 6");
    step_to(8);
    assert_string_equal(job_steps(), "2 4 6 8");
    assert_string_equal(abandoned(), "....");
}

static void a_pinned_one_stays_abandoned_when_its_neighbours_are_gone(void **state) {
    (void)state;
    roll_back_once();
    assert_ok(wp_checkpoint_pin(job_checkpoint(6), true, &test_error));
    assert_ok(job_close());
    job.keep.last = 1;
    job_train_to(12);
    assert_string_equal(job_steps(), "6 12");
    assert_string_equal(abandoned(), "x.");
}

static void a_fall_back_prefers_the_live_line(void **state) {
    (void)state;
    roll_back_once();
    assert_ok(job_close());
    flip_bits(job_file(3, JOB_DATA), -1, 1);
    assert_int_equal(job_resumed_step(), 2);
    flip_bits(job_file(2, JOB_DATA), -1, 1);
    assert_int_equal(job_resumed_step(), 8);
}

static void expect_weights_of_1_and_moments_of_3(void) {
    job_state mixed = job.state;
    job_set(3);
    assert_memory_equal(mixed.moments, job.state.moments, sizeof mixed.moments);
    assert_memory_equal(&mixed.random, &job.state.random, sizeof mixed.random);
    job_set(1);
    assert_memory_equal(mixed.weights, job.state.weights, sizeof mixed.weights);
    assert_int_equal(mixed.version, 1);
    job.state = mixed;
}

static void kept_entries_are_the_same_from_inside_and_from_outside(void **state) {
    static const char *const keep[] = {"adam", "ran*", "none"};
    wp_rollback rollback = {sizeof rollback, true, 1, .keep = keep, 3};
    wp_answer answer;
    (void)state;
    job.has_frozen = true;
    job_train_to(3);
    assert_fails(wp_roll_back("run", &rollback, NULL, &answer, &test_error), WP_INVALID, "none");
    assert_ok(job_open());
    assert_fails(wp_run_roll_back(job.run, &rollback, &test_error), WP_INVALID, "none");
    rollback.keep_count = 2;
    assert_fails(wp_roll_back("run", &rollback, NULL, &answer, &test_error), WP_LOCKED, "");
    assert_ok(wp_run_roll_back(job.run, &rollback, &test_error));
    expect_weights_of_1_and_moments_of_3();
    assert_ok(job_abandon());

    assert_ok(wp_roll_back("run", &rollback, NULL, &answer, &test_error));
    assert_string_equal(answer.name, "000004-step-1");
    assert_ok(job_verify_all());
    assert_ok(job_open());
    expect_weights_of_1_and_moments_of_3();
}

static void a_rollback_to_damage_commits_nothing(void **state) {
    wp_rollback rollback = {sizeof rollback, true, .step = 1};
    (void)state;
    job_train_to(2);
    flip_bits(job_file(1, JOB_DATA), -1, 1);
    assert_fails(wp_roll_back("run", &rollback, NULL, &(wp_answer){0}, &test_error), WP_CORRUPT,
                 "000001-step-1");
    assert_string_equal(job_steps(), "1 2");
    assert_int_equal(job_litter(), 0);
}

static int64_t save_s;

static wp_status take_time(void *context, const wp_checkpoint *checkpoint, wp_error *error) {
    (void)context;
    (void)checkpoint;
    (void)error;
    job.now_ns += save_s * JOB_SECOND_NS;
    return WP_OK;
}

static void a_job_is_gone_by_its_limit_and_not_long_before(void **state) {
    static const int64_t cases[][2] = {{1, 1}, {200, 1}, {1, 150}, {60, 60}};
    (void)state;
    job.options.every_steps = 1000000;
    job.options.blocking = true;
    job.options.on_commit = take_time;
    job.options.stop_after_ns = JOB_HOUR_NS;
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        int64_t began_ns = job.now_ns;
        wp_status status = job_open();
        assert_false(path_exists("run/.waypost.requeue"));
        for (save_s = cases[i][1]; status == WP_OK; status = job_step()) {
            job.now_ns += cases[i][0] * JOB_SECOND_NS;
        }
        int64_t step = wp_run_step(job.run);
        assert_fails(status, WP_STOPPED, "time limit");
        assert_int_equal(wp_exit_status(), 75);
        assert_ok(job_abandon());
        assert_in_range((job.now_ns - began_ns) / JOB_SECOND_NS, 3200, 3599);
        assert_true(path_exists("run/.waypost.requeue"));
        assert_int_equal(job_resumed_step(), step);
    }
}

static struct {
    wp_ask_options options;
    wp_answer answer;
    wp_error error;
    atomic_bool done;
} asker;

static void *ask(void *unused) {
    asker.error.status = wp_ask("run", &asker.options, &asker.answer, &asker.error);
    asker.done = true;
    return unused;
}

static wp_status train_while_asked(bool stop) {
    pthread_t thread;
    wp_status status = WP_OK;
    asker.options = (wp_ask_options){sizeof asker.options, .stop = stop};
    asker.done = false;
    assert_int_equal(pthread_create(&thread, NULL, ask, NULL), 0);
    while (!asker.done && (status = job_step()) == WP_OK) {
        usleep(2000);
    }
    assert_ok(status == WP_STOPPED ? job_abandon() : WP_OK);
    pthread_join(thread, NULL);
    return status;
}

static void a_live_job_saves_and_stops_on_request(void **state) {
    (void)state;
    job.options.every_steps = 1000000;
    assert_ok(job_open());
    assert_ok(train_while_asked(false));
    assert_int_equal(asker.error.status, WP_OK);
    assert_string_equal(job_steps(), text_of("%d", (int)asker.answer.step));
    assert_int_equal(train_while_asked(true), WP_STOPPED);
    assert_int_equal(wp_exit_status(), 128 + SIGTERM);
    assert_int_equal(job_resumed_step(), asker.answer.step);
    assert_int_equal(job_litter(), 0);
    assert_fails(wp_ask("run", NULL, &asker.answer, &test_error), WP_NOT_FOUND, "no live job");
}

static void the_asker_hears_of_a_save_that_fails(void **state) {
    (void)state;
    job.options.every_steps = 1000000;
    assert_ok(job_open());
    disk_pretend_free_bytes(1);
    (void)train_while_asked(false);
    assert_int_equal(asker.error.status, WP_STORAGE);
    assert_contains(asker.error.message, "No space left");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        job_test(before_stays_on_the_live_line),
        job_test(abandoned_checkpoints_go_once_the_run_is_back_at_their_step),
        job_test(a_pinned_one_stays_abandoned_when_its_neighbours_are_gone),
        job_test(a_fall_back_prefers_the_live_line),
        job_test(kept_entries_are_the_same_from_inside_and_from_outside),
        job_test(a_rollback_to_damage_commits_nothing),
        job_test(a_job_is_gone_by_its_limit_and_not_long_before),
        job_test(a_live_job_saves_and_stops_on_request),
        job_test(the_asker_hears_of_a_save_that_fails),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
