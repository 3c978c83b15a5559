/* Runs of several ranks, through the public wp_group. */
#include "base/buffer.h"
#include "base/checked.h"
#include "base/error.h"
#include "support/disk.h"
#include "support/outside.h"
#include "support/team.h"

#include <errno.h>
#include <string.h>

#define SECOND_NS INT64_C(1000000000)

/* Five rows over four ranks are shards of 2, 2, 1 and 0. */
enum { ROWS = 5, COLUMNS = 3, LAYERS = 4, WIDTH = 1000, FROZEN_BYTES = 1 << 20 };

/* Every value follows from the step, so a test can tell which save a resume gave. */
typedef struct model {
    int32_t layers[LAYERS][WIDTH]; /* equal on all ranks */
    int32_t shard[ROWS * COLUMNS];
    int32_t own[2];
    int32_t differing; /* not declared to be the rank's own */
    int64_t counter;
} model;

typedef struct trainer {
    team_member *member;
    wp_run *run;
    int64_t first_row;
    int64_t rows;
    model state;
    model resumed;
    int64_t resumed_step;
    int64_t last_step;
    uint8_t frozen[FROZEN_BYTES];
    wp_buffer log;
} trainer;

static trainer trainers[TEAM_MAX];

/* What a test sets before it starts the ranks. */
static struct {
    wp_run_options options;
    int64_t steps;
    int64_t timeout_ns;
    bool has_frozen;
    int64_t last_rank_shift; /* moves that rank's shard */
    const char *last_rank_folder;
    wp_status (*before_advance)(trainer *self, int64_t step);
} job;

static int enter(void **state) {
    memset(&job, 0, sizeof job);
    job.options = (wp_run_options){sizeof job.options, .every_steps = 1};
    job.steps = 2;
    return scratch_enter_memory(state);
}

static int leave(void **state) {
    disk_reset();
    for (int rank = 0; rank < TEAM_MAX; rank++) {
        wp_buffer_free(&trainers[rank].log);
    }
    return scratch_leave(state);
}

static void fill(model *state, const trainer *self, int64_t step, int owner) {
    memset(state, 0, sizeof *state);
    for (int i = 0; i < LAYERS * WIDTH; i++) {
        state->layers[i / WIDTH][i % WIDTH] = (int32_t)step * 10000 + i;
    }
    for (int i = 0; i < self->rows * COLUMNS; i++) {
        state->shard[i] = (int32_t)(step * 100 + self->first_row * COLUMNS + i);
    }
    state->own[0] = state->own[1] = state->differing = (int32_t)step * 100 + owner;
    state->counter = step * 1000 + owner;
}

static void keep_message(void *context, wp_level level, const char *message) {
    (void)level;
    wp_buffer_printf(&((trainer *)context)->log, "%s\n", message);
}

static wp_status add_state(trainer *self, wp_error *error) {
    static const char *const names[LAYERS] = {"layer/0", "layer/1", "layer/2", "layer/3"};
    model *state = &self->state;
    bool last = self->member->rank == self->member->size - 1;
    const int64_t width[] = {WIDTH};
    const int64_t pair[] = {2};
    const int64_t frozen_bytes[] = {FROZEN_BYTES};
    const int64_t whole[] = {ROWS, COLUMNS};
    const int64_t shape[] = {self->rows, COLUMNS};
    const int64_t start[] = {self->first_row + (last ? job.last_rank_shift : 0), 0};
    wp_tensor shard = {
        WP_INT32,      2, shape, state->shard, .placement = WP_SHARDED, .full_shape = whole,
        .start = start};
    wp_tensor own = {WP_INT32, 1, pair, state->own, .placement = WP_OWN};
    wp_tensor frozen = {WP_UINT8,           1, frozen_bytes, self->frozen, .flags = WP_FROZEN,
                        .placement = WP_OWN};
    for (int i = 0; i < LAYERS; i++) {
        wp_tensor layer = {WP_INT32, 1, width, state->layers[i],
                           .placement = i < 2 ? WP_REPLICATED : WP_AUTO};
        WP_TRY(wp_run_add_tensor(self->run, names[i], &layer, error));
    }
    WP_TRY(wp_run_add_tensor(self->run, "table", &shard, error));
    WP_TRY(wp_run_add_array(self->run, "differing", WP_INT32, &state->differing, 1, error));
    WP_TRY(wp_run_add_tensor(self->run, "own", &own, error));
    WP_TRY(job.has_frozen ? wp_run_add_tensor(self->run, "frozen", &frozen, error) : WP_OK);
    return wp_run_add_integer(self->run, "counter", &state->counter, error);
}

static wp_status open_run(trainer *self, wp_error *error) {
    team_member *member = self->member;
    bool elsewhere = job.last_rank_folder && member->rank == member->size - 1;
    int64_t chunk = (ROWS + member->size - 1) / member->size;
    wp_run_options options = job.options;
    options.group = &member->group;
    options.context = self;
    options.on_message = keep_message;
    member->group.timeout_ns = job.timeout_ns;
    self->first_row = (int64_t)wp_min(member->rank * chunk, ROWS);
    self->rows = (int64_t)wp_min(chunk, ROWS - self->first_row);
    fill(&self->state, self, 0, member->rank);
    memset(self->frozen, member->rank, sizeof self->frozen);
    WP_TRY(wp_run_open(elsewhere ? job.last_rank_folder : "run", &options, &self->run, error));
    WP_TRY(add_state(self, error));
    WP_TRY(wp_run_resume(self->run, error));
    memcpy(&self->resumed, &self->state, sizeof self->state);
    self->resumed_step = wp_run_step(self->run);
    return WP_OK;
}

static wp_status train(team_member *member) {
    trainer *self = &trainers[member->rank];
    wp_error *error = &member->error;
    self->member = member;
    self->run = NULL;
    wp_status status = open_run(self, error);
    while (status == WP_OK && wp_run_step(self->run) < job.steps) {
        self->last_step = wp_run_step(self->run) + 1;
        fill(&self->state, self, self->last_step, member->rank);
        status = job.before_advance ? job.before_advance(self, self->last_step) : WP_OK;
        status = status == WP_OK ? wp_run_advance(self->run, error) : status;
    }
    if (status == WP_OK) {
        return wp_run_close(self->run, error);
    }
    (void)wp_run_abandon(self->run, NULL);
    return status;
}

static void expect_rank(int rank, wp_status status, const char *words) {
    test_error = team[rank].error;
    assert_fails(team[rank].status, status, words);
}

static void train_on(int size, wp_status status, const char *words) {
    team_run(size, train);
    for (int rank = 0; rank < size; rank++) {
        expect_rank(rank, status, words);
    }
}

/* Resumes on `size` ranks, takes no step, and checks all that each rank got. */
static void expect_resume(int size, int saved_by, int64_t step) {
    model expected;
    job.steps = 0;
    train_on(size, WP_OK, "");
    for (int rank = 0; rank < size; rank++) {
        fill(&expected, &trainers[rank], step, rank % saved_by);
        assert_int_equal(trainers[rank].resumed_step, step);
        assert_memory_equal(&trainers[rank].resumed, &expected, sizeof expected);
    }
}

static void expect_steps(const char *expected) {
    wp_listing *listing = NULL;
    wp_buffer steps = {0};
    assert_ok(wp_listing_open("run", NULL, &listing, &test_error));
    for (size_t i = 0; i < wp_listing_count(listing); i++) {
        wp_buffer_printf(&steps, "%s%d", i ? " " : "", (int)wp_listing_get(listing, i)->step);
    }
    assert_string_equal(wp_buffer_string(&steps), expected);
    assert_int_equal(count_matches("run/*"), wp_listing_count(listing));
    wp_buffer_free(&steps);
    wp_listing_free(listing);
}

static const char *file_of(int step, int rank) {
    return text_of("run/%06d-step-%d/data-%05d-00001.safetensors", step, step, rank);
}

static void each_rank_gets_its_own_state_back(void **state) {
    (void)state;
    train_on(4, WP_OK, "");
    expect_steps("1 2");
    assert_int_equal(count_matches("run/000002-step-2/*"), 4 + 1);
    expect_resume(4, 4, 2);
    job.options.blocking = true;
    job.steps = 3;
    train_on(4, WP_OK, "");
    expect_resume(4, 4, 3);
}

static void equal_tensors_are_written_once_and_spread(void **state) {
    (void)state;
    train_on(2, WP_OK, "");
    for (int rank = 0; rank < 2; rank++) {
        size_t half = sizeof(int32_t) * WIDTH * LAYERS / 2;
        assert_in_range(path_facts(file_of(2, rank)).st_size - 4096, half, half + 100);
    }
}

static void any_number_of_ranks_resumes(void **state) {
    (void)state;
    train_on(4, WP_OK, "");
    for (int size = 1; size <= 7; size++) {
        expect_resume(size, 4, 2);
    }
    assert_contains(trainers[0].log.data, "saved by 4 ranks and is restored by 3");
}

static void shards_that_overlap_are_refused(void **state) {
    (void)state;
    job.last_rank_shift = -1;
    train_on(2, WP_INVALID, "the shards of table overlap or leave a gap");
    assert_int_equal(count_matches("run/*"), 0);
}

static void a_failure_on_one_rank_reaches_all(void **state) {
    (void)state;
    train_on(3, WP_OK, "");
    job.steps = 3;
    for (int rank = 0; rank < 3; rank++) {
        disk_fail(DISK_SYNC, text_of("data-%05d-", rank), ENOSPC);
        train_on(3, WP_STORAGE, "No space left");
        assert_contains(team[(rank + 1) % 3].error.message, text_of("On rank %d: ", rank));
        assert_int_equal(team[(rank + 1) % 3].error.system_error, ENOSPC);
        expect_steps("1 2");
    }
    disk_reset();
    expect_resume(3, 3, 2);
}

/* Rank 1 can neither post its part nor say so, which to rank 0's writer is the same as death. */
static void a_silent_rank_is_named_and_nothing_is_committed(void **state) {
    (void)state;
    train_on(3, WP_OK, "");
    disk_fail(DISK_CREATE, "part-00001", EIO);
    job.steps = 3;
    job.timeout_ns = SECOND_NS;
    train_on(3, WP_TIMEOUT, "no part came from rank 1 ");
    expect_steps("1 2");
}

static wp_status rank_one_quits_at_step_two(trainer *self, int64_t step) {
    return self->member->rank == 1 && step == 2 ? WP_CANCELLED : WP_OK;
}

static void a_rank_that_hangs_up_cuts_the_wait_for_its_part_short(void **state) {
    (void)state;
    disk_fail(DISK_CREATE, "part-00001", EIO);
    job.timeout_ns = 15 * SECOND_NS;
    job.before_advance = rank_one_quits_at_step_two;
    team_run(2, train);
    expect_rank(0, WP_TIMEOUT, "no part came from rank 1 ");
    assert_null(strstr(team[0].error.message, "within 15s"));
    assert_int_equal(count_matches("run/*"), 0);
}

static void damage_to_one_part_sends_all_ranks_back(void **state) {
    (void)state;
    train_on(3, WP_OK, "");
    /* The last bytes are that rank's own, so no other rank reads them. */
    flip_bits(file_of(2, 2), -1, 1);
    expect_resume(3, 3, 1);
    assert_contains(trainers[0].log.data, "own is damaged");
    expect_resume(2, 3, 1);
    expect_resume(1, 3, 1);
    flip_bits(file_of(1, 1), -1, 1);
    train_on(3, WP_CORRUPT, "is usable");
}

static void every_rank_links_its_unchanged_files(void **state) {
    (void)state;
    job.has_frozen = true;
    train_on(3, WP_OK, "");
    job.steps = 3;
    train_on(3, WP_OK, "");
    for (int rank = 0; rank < 3; rank++) {
        assert_int_equal(path_facts(file_of(3, rank)).st_nlink, 3);
    }
    expect_resume(3, 3, 3);
}

/* Rank 0 takes a second for each step. The others' clocks race, and start far ahead. */
static int64_t skewed_clock(void *context) {
    const trainer *self = context;
    int64_t rank = self->member->rank;
    return (rank * 5000 + self->state.counter / 1000 * (1 + 100 * rank)) * SECOND_NS;
}

static void only_rank_zero_keeps_the_time(void **state) {
    (void)state;
    job.options = (wp_run_options){sizeof job.options, .every_ns = 5 * SECOND_NS, .blocking = true,
                                   .clock_ns = skewed_clock};
    job.steps = 14;
    train_on(3, WP_OK, "");
    expect_steps("6 12 14");
}

static wp_status rank_two_asks_at_step_three(trainer *self, int64_t step) {
    if (self->member->rank == 2 && step == 3) {
        wp_run_request_save(self->run);
    }
    return WP_OK;
}

static void one_rank_can_ask_all_to_save(void **state) {
    (void)state;
    job.options.every_steps = 1000;
    job.steps = 8;
    job.before_advance = rank_two_asks_at_step_three;
    train_on(3, WP_OK, "");
    expect_steps("4 8");
}

static void steps_with_no_save_make_no_blocking_collective(void **state) {
    (void)state;
    job.options.every_steps = 1000;
    train_on(2, WP_OK, "");
    long gathers = team[0].gathers;
    remove_tree("run");
    job.steps = 200;
    train_on(2, WP_OK, "");
    assert_int_equal(team[0].gathers, gathers);
}

static wp_status rank_one_saves_alone(trainer *self, int64_t step) {
    bool alone = self->member->rank == 1 && step == 2;
    return alone ? wp_run_save(self->run, &self->member->error) : WP_OK;
}

static void a_call_that_one_rank_makes_alone_is_explained(void **state) {
    (void)state;
    job.before_advance = rank_one_saves_alone;
    train_on(2, WP_INVALID, "rank 0 called advance at step 2, and rank 1 called save at step 1");
    expect_steps("1");
}

static wp_status roll_back_once(trainer *self, int64_t step) {
    const int64_t first = 1;
    if (step < 3 || self->resumed_step) {
        return WP_OK;
    }
    WP_TRY(wp_run_restore(self->run, &first, &self->member->error));
    memcpy(&self->resumed, &self->state, sizeof self->state);
    self->resumed_step = wp_run_step(self->run);
    return WP_OK;
}

static void ranks_roll_back_together(void **state) {
    model expected;
    (void)state;
    job.steps = 3;
    job.before_advance = roll_back_once;
    train_on(3, WP_OK, "");
    for (int rank = 0; rank < 3; rank++) {
        fill(&expected, &trainers[rank], 1, rank);
        assert_memory_equal(&trainers[rank].resumed, &expected, sizeof expected);
    }
}

static void a_folder_that_is_not_shared_is_found_at_open(void **state) {
    (void)state;
    job.last_rank_folder = "local";
    job.timeout_ns = SECOND_NS / 5;
    train_on(3, WP_STORAGE, "is not shared: rank 2");
    expect_rank(0, WP_STORAGE, "pass shared=False");
}

static void a_group_that_cannot_work_is_refused(void **state) {
    wp_run *run = NULL;
    wp_group group = {sizeof group, .rank = 2, .world_size = 2};
    wp_run_options options = {sizeof options, .group = &group};
    (void)state;
    assert_fails(wp_run_open("run", &options, &run, &test_error), WP_INVALID, "no rank 2");
    group.rank = 1;
    assert_fails(wp_run_open("run", &options, &run, &test_error), WP_INVALID, "all_gather");
}

#define team_test(test) cmocka_unit_test_setup_teardown(test, enter, leave)

int main(void) {
    const struct CMUnitTest tests[] = {
        team_test(each_rank_gets_its_own_state_back),
        team_test(equal_tensors_are_written_once_and_spread),
        team_test(any_number_of_ranks_resumes),
        team_test(shards_that_overlap_are_refused),
        team_test(a_failure_on_one_rank_reaches_all),
        team_test(a_silent_rank_is_named_and_nothing_is_committed),
        team_test(a_rank_that_hangs_up_cuts_the_wait_for_its_part_short),
        team_test(damage_to_one_part_sends_all_ranks_back),
        team_test(every_rank_links_its_unchanged_files),
        team_test(only_rank_zero_keeps_the_time),
        team_test(one_rank_can_ask_all_to_save),
        team_test(steps_with_no_save_make_no_blocking_collective),
        team_test(a_call_that_one_rank_makes_alone_is_explained),
        team_test(ranks_roll_back_together),
        team_test(a_folder_that_is_not_shared_is_found_at_open),
        team_test(a_group_that_cannot_work_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
