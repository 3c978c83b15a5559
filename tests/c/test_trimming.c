/* Cutting checkpoints down: through power cuts, failing calls, readers and several ranks. */
#include "base/error.h"
#include "support/job.h"
#include "support/power.h"
#include "support/team.h"

#include <errno.h>
#include <string.h>

static const char *const only_weights[] = {"model"};

static void keep_only_weights(void) {
    job.keep.every_steps = 1;
    job.keep.only = only_weights;
    job.keep.only_count = 1;
    job.options.blocking = true;
    job.options.no_journal = true;
}

/* Whether it is trimmed. Either way it must be intact, with the weights of that step. */
static bool check_step(int64_t step) {
    wp_reader *reader = NULL;
    uint32_t weights[JOB_ELEMENTS];
    size_t entry = 0;
    assert_ok(wp_reader_open(job_checkpoint(step), NULL, &reader, &test_error));
    assert_ok(wp_reader_verify(reader, NULL, &test_error));
    assert_ok(wp_reader_find(reader, "model/w", &entry, &test_error));
    assert_ok(wp_reader_read_bytes(reader, entry, 0, weights, sizeof weights, &test_error));
    job_set(step);
    assert_memory_equal(weights, job.state.weights, sizeof weights);
    bool is_trimmed = wp_reader_checkpoint(reader)->trimmed_to;
    assert_int_equal(wp_reader_find(reader, "adam/m", &entry, NULL) != WP_OK, is_trimmed);
    wp_reader_close(reader);
    return is_trimmed;
}

static bool is_sound(int64_t acknowledged) {
    job.folder = "cut/run";
    if (job_open() != WP_OK) {
        return false;
    }
    int64_t step = wp_run_step(job.run);
    assert_ok(job_close());
    if (job_verify_all() != WP_OK) {
        return false;
    }
    bool is_trimmed = step > 0 && check_step(1);
    wp_error_set(&test_error, WP_CORRUPT, "A change is lost, or files are left.");
    return step >= acknowledged && (is_trimmed || acknowledged < 3) && job_litter() == 0 &&
           count_matches("cut/run/*/data-*") == (size_t)step;
}

static void a_power_cut_leaves_a_checkpoint_whole_or_trimmed(void **state) {
    (void)state;
    keep_only_weights();
    job.folder = "live/run";
    power_record("live");
    job_train_to(3);
    power_acknowledge(3);
    power_stop();
    power_result result = power_cut_everywhere("cut", is_sound, POWER_ALL_SYNCS);
    if (!result.survived) {
        run_shell("find cut -printf '%p %s\\n'");
        fail_msg("Cut %zu: %s", result.cuts, test_error.message);
    }
    print_message("%zu cuts, %zu states of the disk.\n", result.cuts, result.states);
}

static long calls_left;

static int fail_one_call(disk_call *call) {
    return strstr(call->path, "-step-1") && call->kind != DISK_CLOSE && calls_left-- == 0 ? EIO : 0;
}

static void a_failed_call_harms_nothing_and_the_next_save_tries_again(void **state) {
    (void)state;
    keep_only_weights();
    for (long failing = 0; calls_left <= 0; failing++) {
        remove_tree("run");
        job_train_to(2);
        assert_ok(job_open());
        calls_left = failing;
        disk_set_rule(fail_one_call);
        assert_ok(job_step());
        disk_set_rule(NULL);
        assert_ok(job_step());
        assert_ok(job_close());
        assert_true(check_step(1));
        assert_int_equal(job_litter(), 0);
        assert_int_equal(count_matches("run/*/data-*"), 4);
        calls_left += calls_left == 0;
    }
}

static void with_no_room_to_copy_a_checkpoint_stays_whole(void **state) {
    (void)state;
    keep_only_weights();
    assert_ok(job_open());
    disk_fail(DISK_WRITE, "-step-1/data", ENOSPC);
    for (int step = 1; step <= 3; step++) {
        assert_ok(job_step());
    }
    assert_ok(job_close());
    assert_contains(job.log, "was not cut down");
    assert_false(check_step(1));
    assert_int_equal(job_litter(), 0);
}

static int pin_during_the_copy(disk_call *call) {
    if (call->kind == DISK_CREATE && strstr(call->path, "-step-1/data")) {
        assert_ok(wp_checkpoint_pin("run/000001-step-1", true, &test_error));
    }
    return 0;
}

static void a_pin_that_comes_during_the_copy_keeps_it_whole(void **state) {
    (void)state;
    keep_only_weights();
    disk_set_rule(pin_during_the_copy);
    job_train_to(3);
    disk_set_rule(NULL);
    assert_false(check_step(1));
    assert_int_equal(count_matches("run/*/data-*"), 3);
}

static int trim_before_the_data_is_seen(disk_call *call) {
    wp_listing *listing = NULL;
    if (strstr(call->path, "-step-1/data") && calls_left-- == 0) {
        assert_ok(wp_prune("run", &job.keep, false, NULL, &listing, &test_error));
        wp_listing_free(listing);
    }
    return 0;
}

static void a_reader_that_is_overtaken_sees_no_damage(void **state) {
    (void)state;
    for (int lists = 0; lists < 2; lists++) {
        wp_listing *listing = NULL;
        remove_tree("run");
        job_reset();
        job_train_to(3);
        keep_only_weights();
        calls_left = 0;
        disk_set_rule(trim_before_the_data_is_seen);
        if (lists) {
            assert_ok(wp_listing_open("run", NULL, &listing, &test_error));
            assert_null(wp_listing_get(listing, 0)->damage);
            wp_listing_free(listing);
        } else {
            assert_ok(job_verify("run/000001-step-1"));
        }
        disk_set_rule(NULL);
        assert_true(check_step(1));
    }
}

enum { RANKS = 3, WIDTH = 4 };

static const char *const nodes[RANKS] = {"a", "b", "c"};

static const char *only[1];
static wp_run_options given;
static wp_keep given_keep;

static wp_status train_rank(team_member *self) {
    wp_run_options options = given;
    options.group = &self->group;
    const int64_t shape[] = {WIDTH};
    const int64_t whole[] = {(int64_t)RANKS * WIDTH};
    const int64_t start[] = {(int64_t)self->rank * WIDTH};
    int32_t values[2][WIDTH] = {{0}};
    int64_t count = 0;
    wp_error *error = &self->error;
    wp_run *run = NULL;
    WP_TRY(wp_run_open(given.unshared ? nodes[self->rank] : "run", &options, &run, error));
    for (int i = 0; i < 2; i++) {
        const wp_tensor shard = {
            WP_INT32,      1, shape, values[i], .placement = WP_SHARDED, .full_shape = whole,
            .start = start};
        WP_TRY(wp_run_add_tensor(run, i ? "model" : "moments", &shard, error));
    }
    WP_TRY(wp_run_add_integer(run, "model_count", &count, error));
    WP_TRY(wp_run_resume(run, error));
    for (int step = 1; step <= 3; step++) {
        for (int i = 0; i < WIDTH; i++) {
            values[1][i] = step * 100 + self->rank * WIDTH + i;
        }
        count = self->rank + 7;
        WP_TRY(wp_run_advance(run, error));
    }
    return wp_run_close(run, error);
}

static void prepare_ranks(const char *pattern) {
    only[0] = pattern;
    given_keep = (wp_keep){sizeof given_keep, .every_steps = 1, .only = only, .only_count = 1};
    given = (wp_run_options){sizeof given, .every_steps = 1, .keep = &given_keep};
}

static void ranks_upload_one_in_which_most_have_no_file(void **state) {
    (void)state;
    prepare_ranks("model_count");
    team_run(RANKS, train_rank);
    assert_ok(wp_checkpoint_pin("run/000001-step-1", true, &test_error));
    given.mirror = "mirror";
    team_run(RANKS, train_rank);
    assert_int_equal(team[0].status, WP_OK);
    assert_ok(job_verify("mirror/000001-step-1"));
    assert_int_equal(count_matches("mirror/000001-step-1/data-*"), 1);
}

static void nodes_that_share_no_folder_refuse_trimming_and_following(void **state) {
    wp_follower *follower = NULL;
    (void)state;
    prepare_ranks("model");
    given.unshared = true;
    team_run(RANKS, train_rank);
    assert_contains(team[1].error.message, "keep_only needs a folder that all ranks share");
    given_keep.only_count = 0;
    team_run(RANKS, train_rank);
    assert_fails(wp_follower_open("a", NULL, &follower, &test_error), WP_UNSUPPORTED,
                 "Follow the run's mirror");
}

static void all_ranks_keep_their_shards_and_their_own_values(void **state) {
    (void)state;
    prepare_ranks("model*");
    team_run(RANKS, train_rank);
    for (int rank = 0; rank < RANKS; rank++) {
        const wp_reader_options options = {sizeof options, .has_step = true, .step = 1,
                                           .rank = rank};
        wp_reader *reader = NULL;
        int32_t model[RANKS * WIDTH];
        assert_int_equal(team[rank].status, WP_OK);
        assert_ok(wp_reader_open("run", &options, &reader, &test_error));
        assert_string_equal(wp_reader_checkpoint(reader)->trimmed_to, "model, model_count");
        assert_int_equal(wp_reader_count(reader), 1);
        assert_ok(wp_reader_verify(reader, NULL, &test_error));
        assert_ok(wp_reader_read_bytes(reader, 0, 0, model, sizeof model, &test_error));
        for (int i = 0; i < RANKS * WIDTH; i++) {
            assert_int_equal(model[i], 100 + i);
        }
        assert_int_equal(wp_node_integer(wp_node_find(wp_reader_tree(reader), "model_count")),
                         rank + 7);
        wp_reader_close(reader);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        job_test(a_power_cut_leaves_a_checkpoint_whole_or_trimmed),
        job_test(a_failed_call_harms_nothing_and_the_next_save_tries_again),
        job_test(with_no_room_to_copy_a_checkpoint_stays_whole),
        job_test(a_pin_that_comes_during_the_copy_keeps_it_whole),
        job_test(a_reader_that_is_overtaken_sees_no_damage),
        job_test(all_ranks_keep_their_shards_and_their_own_values),
        job_test(ranks_upload_one_in_which_most_have_no_file),
        job_test(nodes_that_share_no_folder_refuse_trimming_and_following),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
