/* A run among other processes: kills, second writers, readers and signals. */
#include "support/job.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum { KILLED = 128 + SIGKILL };

/* ---- Kills ----------------------------------------------------------------------------------- */

static long chosen_call;

static int die_at_chosen_call(disk_call *call) {
    if (call->number == chosen_call) {
        kill(getpid(), SIGKILL);
    }
    return 0;
}

static void save_and_die(void) {
    disk_set_rule(die_at_chosen_call);
    job_train_to(2);
}

static void a_kill_at_any_call_leaves_the_old_or_the_new_checkpoint(void **state) {
    (void)state;
    int outcomes[3] = {0};
    job.keep.last = 1;
    job.has_frozen = true;
    for (int status = KILLED; status != 0; chosen_call++) {
        remove_tree("run");
        job_train_to(1);
        status = child_run(save_and_die);
        assert_true(status == KILLED || status == 0);
        assert_ok(job_verify_all());

        int64_t step = job_resumed_step();
        assert_in_range(step, status == 0 ? 2 : 1, 2);
        assert_int_equal(job.damage_reports, 0);
        assert_int_equal(job_litter(), 0);
        outcomes[step]++;
        job_train_to(3);
        assert_string_equal(job_steps(), "3");
    }
    assert_true(outcomes[1] > 1 && outcomes[2] > 1);
    print_message("Killed at each of %ld calls.\n", chosen_call - 1);
}

static void replace_and_die(void) {
    disk_set_rule(die_at_chosen_call);
    assert_ok(job_save_to("best", 2));
}

static void a_kill_in_a_one_shot_save_leaves_the_old_or_the_new_checkpoint(void **state) {
    (void)state;
    chosen_call = 0;
    for (int status = KILLED; status != 0; chosen_call++) {
        int64_t version = 0;
        assert_ok(job_save_to("best", 1));
        assert_int_equal(count_matches("*") + count_matches(".[!.]*"), 1);
        status = child_run(replace_and_die);
        assert_true(status == KILLED || status == 0);
        assert_ok(job_load_from("best", &version));
        assert_in_range(version, status == 0 ? 2 : 1, 2);
    }
}

/* ---- The lock -------------------------------------------------------------------------------- */

static void stop_until_continued(void) {
    assert_int_equal(raise(SIGSTOP), 0);
}

static void wait_until_stopped(pid_t child) {
    int status = 0;
    assert_int_equal(waitpid(child, &status, WUNTRACED), child);
    assert_true(WIFSTOPPED(status));
}

static void hold_the_run(void) {
    assert_ok(job_open());
    assert_ok(job_step());
    assert_ok(wp_run_wait(job.run, &test_error));
    stop_until_continued();
    assert_ok(job_close());
}

static void a_second_writer_is_refused_and_told_who_holds_the_run(void **state) {
    (void)state;
    char host[256] = "";
    wp_listing *listing = NULL;
    pid_t holder = child_start(hold_the_run);
    wait_until_stopped(holder);

    assert_fails(job_open(), WP_LOCKED, text_of("%d", holder));
    assert_int_equal(gethostname(host, sizeof host - 1), 0);
    assert_contains(test_error.message, host);
    job.keep.last = 1;
    assert_fails(wp_prune("run", &job.keep, false, NULL, &listing, &test_error), WP_LOCKED, "run");
    assert_ok(job_verify("run"));
    assert_ok(wp_checkpoint_pin("run", true, &test_error));

    kill(holder, SIGCONT);
    assert_int_equal(child_wait(holder), 0);
    assert_int_equal(job_resumed_step(), 1);
}

static void a_second_writer_in_the_same_process_is_refused(void **state) {
    (void)state;
    wp_run *second = NULL;
    assert_ok(job_open());
    for (int attempt = 0; attempt < 2; attempt++) {
        assert_fails(wp_run_open("./run/", NULL, &second, &test_error), WP_LOCKED, "run");
    }
}

/* The worker lives until the test closes its end of this pipe. */
static int lifeline[2];

static void outlive_the_trainer(void) {
    char byte = 0;
    prctl(PR_SET_PDEATHSIG, 0);
    close(lifeline[1]);
    kill(getppid(), SIGKILL);
    _exit((int)read(lifeline[0], &byte, 1));
}

static void train_with_a_worker(void) {
    assert_ok(job_open());
    assert_ok(job_step());
    assert_ok(wp_run_wait(job.run, &test_error));
    child_run(outlive_the_trainer);
}

static void a_restart_is_not_refused_while_orphaned_workers_live(void **state) {
    (void)state;
    assert_int_equal(pipe(lifeline), 0);
    pid_t trainer = child_start(train_with_a_worker);
    close(lifeline[0]);
    assert_int_equal(child_wait(trainer), KILLED);
    assert_int_equal(job_resumed_step(), 1);
    assert_int_equal(write(lifeline[1], "x", 1), 1);
    close(lifeline[1]);
}

/* TSan aborts a child that starts a thread, if it was forked beside one of an open run's. */
#ifndef __SANITIZE_THREAD__
static void train_another_run(void) {
    job.folder = "other";
    job_train_to(2);
    job.folder = "run";
    assert_fails(job_open(), WP_LOCKED, "run");
}

static void a_forked_child_can_have_a_run_of_its_own(void **state) {
    (void)state;
    assert_ok(job_open());
    assert_ok(job_step());
    assert_ok(wp_run_wait(job.run, &test_error));
    assert_int_equal(child_run(train_another_run), 0);
    assert_ok(job_step());
    assert_ok(job_close());
    assert_int_equal(job_resumed_step(), 2);
    job.folder = "other";
    assert_int_equal(job_resumed_step(), 2);
}
#endif

/* ---- Readers --------------------------------------------------------------------------------- */

static bool pruned;

static void save_one_more(void) {
    disk_reset();
    job_train_to(2);
}

static int prune_at_chosen_call(disk_call *call) {
    if (call->number == chosen_call) {
        pruned = child_run(save_one_more) == 0;
    }
    return 0;
}

static wp_status read_whole(const char *path) {
    wp_reader *reader = NULL;
    size_t entry = 0;
    uint32_t weights[JOB_ELEMENTS];
    wp_status status = wp_reader_open(path, NULL, &reader, &test_error);
    if (status == WP_OK) {
        assert_ok(wp_reader_find(reader, "model/w", &entry, &test_error));
        status = wp_reader_read_bytes(reader, entry, 0, weights, sizeof weights, &test_error);
    }
    if (status == WP_OK) {
        job_set(wp_reader_checkpoint(reader)->step);
        assert_memory_equal(weights, job.state.weights, sizeof weights);
    }
    wp_reader_close(reader);
    return status;
}

static void read_while_pruned_at_each_call(const char *path, bool may_be_gone) {
    job.keep.last = 1;
    chosen_call = 0;
    do {
        remove_tree("run");
        job_train_to(1);
        pruned = false;
        disk_set_rule(prune_at_chosen_call);
        wp_status status = read_whole(path);
        disk_reset();
        assert_fails(status, may_be_gone && status != WP_OK ? WP_NOT_FOUND : WP_OK, "step-1");
        chosen_call++;
    } while (pruned);
    assert_true(chosen_call > 5);
}

static void the_newest_can_be_read_whenever_retention_strikes(void **state) {
    (void)state;
    read_while_pruned_at_each_call("run", false);
}

static void a_checkpoint_that_is_being_deleted_is_whole_or_gone_but_not_damaged(void **state) {
    (void)state;
    read_while_pruned_at_each_call("run/000001-step-1", true);
}

/* ---- Signals --------------------------------------------------------------------------------- */

static int chosen_signal;
static volatile sig_atomic_t earlier_handler_calls;

static void earlier_handler(int number) {
    earlier_handler_calls += number == chosen_signal;
}

static void open_with_signals(void) {
    job.options.every_steps = 100;
    job.options.handle_signals = true;
    assert_ok(job_open());
    assert_ok(job_step());
}

static void signal_in_a_step(void) {
    assert_true(signal(chosen_signal, earlier_handler) != SIG_ERR);
    open_with_signals();
    assert_int_equal(wp_signal_received(), 0);
    assert_int_equal(raise(chosen_signal), 0);
    assert_int_equal(earlier_handler_calls, 0);

    assert_fails(job_step(), WP_STOPPED, "");
    assert_int_equal(earlier_handler_calls, 1);
    _exit(128 + wp_signal_received());
}

static void a_signal_gives_one_durable_checkpoint_at_the_end_of_the_step(void **state) {
    (void)state;
    static const int signals[] = {SIGTERM, SIGUSR1};
    for (int i = 0; i < 2; i++) {
        remove_tree("run");
        chosen_signal = signals[i];
        assert_int_equal(child_run(signal_in_a_step), 128 + chosen_signal);
        assert_string_equal(job_steps(), "2");
        assert_int_equal(job_resumed_step(), 2);
    }
}

static void signal_in_a_save(void) {
    open_with_signals();
    disk_hold(DISK_SYNC);
    assert_ok(wp_run_save(job.run, &test_error));
    disk_wait_until_held();
    assert_int_equal(raise(SIGTERM), 0);
    disk_release();
    assert_fails(job_step(), WP_STOPPED, "");
    assert_ok(job_close());
}

static void a_signal_in_a_save_spoils_neither_it_nor_the_next(void **state) {
    (void)state;
    assert_int_equal(child_run(signal_in_a_save), 0);
    assert_string_equal(job_steps(), "1 2");
    assert_ok(job_verify_all());
}

static void signal_after_the_last_step(void) {
    open_with_signals();
    assert_int_equal(raise(SIGUSR1), 0);
    assert_fails(job_close(), WP_STOPPED, "");
}

static void a_signal_after_the_last_step_is_answered_by_closing(void **state) {
    (void)state;
    assert_int_equal(child_run(signal_after_the_last_step), 0);
    assert_int_equal(job_resumed_step(), 1);
}

static void signal_after_closing(void) {
    open_with_signals();
    assert_ok(job_close());
    (void)raise(SIGTERM);
}

static void signal_unasked(void) {
    assert_ok(job_open());
    (void)raise(SIGTERM);
}

static void signals_are_left_alone_unless_an_open_run_asks(void **state) {
    (void)state;
    assert_int_equal(child_run(signal_after_closing), 128 + SIGTERM);
    assert_int_equal(child_run(signal_unasked), 128 + SIGTERM);
}

/* Each stop tells the trainer that the worker has come this far alive. */
static void shielded_worker(void) {
    wp_signal_shield();
    stop_until_continued();
    stop_until_continued();
    for (;;) {
        usleep(1000); /* not pause, during which TSan can hold a signal back for ever */
    }
}

static void signal_own_group(void) {
    assert_true(signal(chosen_signal, SIG_IGN) != SIG_ERR);
    assert_int_equal(kill(0, chosen_signal), 0);
}

static void train_while_the_group_is_signalled(void) {
    assert_int_equal(setpgid(0, 0), 0);
#ifdef __SANITIZE_THREAD__
    /* TSan never delivers a signal to a child that was forked beside a run's threads. */
    pid_t worker = child_start(shielded_worker);
    open_with_signals();
#else
    open_with_signals();
    pid_t worker = child_start(shielded_worker);
#endif
    wait_until_stopped(worker);
    assert_int_equal(child_run(signal_own_group), 0);
    kill(worker, SIGCONT);
    wait_until_stopped(worker);
    assert_fails(job_step(), WP_STOPPED, "");

    kill(worker, SIGCONT);
    kill(worker, SIGTERM);
    assert_int_not_equal(child_wait(worker), 128 + SIGABRT);
}

static void a_signal_to_the_group_spares_workers_until_the_trainer_ends_them(void **state) {
    (void)state;
    static const int signals[] = {SIGTERM, SIGUSR1};
    for (int i = 0; i < 2; i++) {
        remove_tree("run");
        chosen_signal = signals[i];
        assert_int_equal(child_run(train_while_the_group_is_signalled), 0);
        assert_string_equal(job_steps(), "2");
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        job_test(a_kill_at_any_call_leaves_the_old_or_the_new_checkpoint),
        job_test(a_kill_in_a_one_shot_save_leaves_the_old_or_the_new_checkpoint),
        job_test(a_second_writer_is_refused_and_told_who_holds_the_run),
        job_test(a_second_writer_in_the_same_process_is_refused),
        job_test(a_restart_is_not_refused_while_orphaned_workers_live),
#ifndef __SANITIZE_THREAD__
        job_test(a_forked_child_can_have_a_run_of_its_own),
#endif
        job_test(the_newest_can_be_read_whenever_retention_strikes),
        job_test(a_checkpoint_that_is_being_deleted_is_whole_or_gone_but_not_damaged),
        job_test(a_signal_gives_one_durable_checkpoint_at_the_end_of_the_step),
        job_test(a_signal_in_a_save_spoils_neither_it_nor_the_next),
        job_test(a_signal_after_the_last_step_is_answered_by_closing),
        job_test(signals_are_left_alone_unless_an_open_run_asks),
        job_test(a_signal_to_the_group_spares_workers_until_the_trainer_ends_them),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
