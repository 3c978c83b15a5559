/* A checkpoint of so many ranks that each parses only a few parts of its manifest. */
#include "checkpoint/opened.h"
#include "source/reader.h"
#include "support/outside.h"

#include <pthread.h>
#include <string.h>

/* Each box of the shard has two writers, whose copies differ. */
enum { RANKS = 140, BOXES = RANKS / 2, WIDTH = 3 };

typedef struct rank_state {
    const void *offer;
    int rank;
    int32_t shard[WIDTH];
    int32_t common;
    int32_t own;
    wp_error error;
} rank_state;

static rank_state ranks[RANKS];
static pthread_barrier_t barrier;
static bool resuming;

static wp_status all_gather(void *context, const void *mine, void *all, size_t size,
                            wp_error *error) {
    (void)error;
    ((rank_state *)context)->offer = mine;
    pthread_barrier_wait(&barrier);
    for (size_t rank = 0; rank < RANKS; rank++) {
        memcpy((char *)all + rank * size, ranks[rank].offer, size);
    }
    pthread_barrier_wait(&barrier);
    return WP_OK;
}

static wp_status save_or_resume(rank_state *self, wp_run **run, wp_error *error) {
    wp_io io = {sizeof io, .threads = 1};
    wp_group group = {sizeof group, self->rank, RANKS, self, .all_gather = all_gather};
    wp_run_options options = {sizeof options, .every_steps = 1, .staging_limit_bytes = 1, .io = &io,
                              .group = &group};
    wp_tensor shard = {WP_INT32,
                       2,
                       (int64_t[]){1, WIDTH},
                       self->shard,
                       .placement = WP_SHARDED,
                       .full_shape = (int64_t[]){BOXES, WIDTH},
                       .start = (int64_t[]){self->rank % BOXES, 0}};
    wp_tensor common = {WP_INT32, .data = &self->common};
    wp_tensor own = {WP_INT32, .data = &self->own, .placement = WP_OWN};
    WP_TRY(wp_run_open("run", &options, run, error));
    WP_TRY(wp_run_add_tensor(*run, "shard", &shard, error));
    WP_TRY(wp_run_add_tensor(*run, "\"common\"", &common, error));
    WP_TRY(wp_run_add_tensor(*run, "own", &own, error));
    WP_TRY(wp_run_resume(*run, error));
    WP_TRY(resuming ? WP_OK : wp_run_advance(*run, error));
    return wp_run_wait(*run, error);
}

static void *rank_main(void *argument) {
    rank_state *self = argument;
    wp_run *run = NULL;
    self->error.status = save_or_resume(self, &run, &self->error);
    (void)wp_run_abandon(run, NULL);
    return NULL;
}

static void run_ranks(bool resume) {
    pthread_t threads[RANKS];
    resuming = resume;
    pthread_barrier_init(&barrier, NULL, RANKS);
    for (int r = 0; r < RANKS; r++) {
        ranks[r] = resume ? (rank_state){.rank = r}
                          : (rank_state){.rank = r, .shard = {r, r, r}, .common = 7, .own = -r};
    }
    for (int r = 0; r < RANKS; r++) {
        assert_int_equal(pthread_create(&threads[r], NULL, rank_main, &ranks[r]), 0);
    }
    for (int r = 0; r < RANKS; r++) {
        pthread_join(threads[r], NULL);
    }
    pthread_barrier_destroy(&barrier);
    for (int r = 0; r < RANKS; r++) {
        test_error = ranks[r].error;
        assert_ok(test_error.status);
    }
}

static size_t parsed_files(const wp_opened_checkpoint *opened) {
    size_t count = 0;
    for (size_t i = 0; i < opened->manifest.file_count; i++) {
        count += opened->manifest.files[i].piece_count > 0;
    }
    return count;
}

static void read_rows(wp_reader *reader, int64_t first, int64_t count, int32_t *target) {
    wp_read read = {
        0, (int64_t[]){first, 0}, {WP_INT32, 2, (int64_t[]){count, WIDTH}, .data = target}};
    assert_ok(wp_reader_read(reader, &read, 1, NULL, &test_error));
}

static void a_rank_parses_other_parts_only_to_read_from_them(void **state) {
    (void)state;
    wp_opened_checkpoint *opened = NULL;
    wp_reader *reader = NULL;
    int32_t rows[BOXES][WIDTH] = {0};
    int32_t common = 0;
    run_ranks(false);
    assert_ok(wp_checkpoint_open("run/000001-step-1", 100, &opened, &test_error));
    assert_ok(wp_reader_of_checkpoint(opened, NULL, &reader, &test_error));
    read_rows(reader, 100 % BOXES, 1, *rows);
    assert_ok(wp_reader_read_bytes(reader, 1, 0, &common, sizeof common, &test_error));
    assert_int_equal(rows[0][2], 100);
    assert_int_equal(common, 7);
    assert_int_equal(parsed_files(opened), 2);

    read_rows(reader, 0, BOXES, *rows);
    for (int box = 0; box < BOXES; box++) {
        assert_int_equal(rows[box][0], BOXES + box);
    }
    assert_int_equal(parsed_files(opened), RANKS);
    wp_reader_close(reader);
}

static void every_rank_resumes_its_own_values(void **state) {
    (void)state;
    run_ranks(false);
    run_ranks(true);
    for (int r = 0; r < RANKS; r++) {
        assert_int_equal(ranks[r].shard[1], r);
        assert_int_equal(ranks[r].common, 7);
        assert_int_equal(ranks[r].own, -r);
    }
}

static void verifying_finds_damage_in_a_part_that_was_not_parsed(void **state) {
    (void)state;
    static const off_t header_and_data[] = {20, -1};
    run_ranks(false);
    for (size_t i = 0; i < 2; i++) {
        wp_reader *reader = NULL;
        flip_bits("run/000001-step-1/data-00033-00001.safetensors", header_and_data[i], 1);
        assert_ok(wp_reader_open("run", NULL, &reader, &test_error));
        assert_fails(wp_reader_verify(reader, NULL, &test_error), WP_CORRUPT, "data-00033");
        wp_reader_close(reader);
        flip_bits("run/000001-step-1/data-00033-00001.safetensors", header_and_data[i], 1);
    }
}

#define in_memory(test) cmocka_unit_test_setup_teardown(test, scratch_enter_memory, scratch_leave)

int main(void) {
    const struct CMUnitTest tests[] = {
        in_memory(a_rank_parses_other_parts_only_to_read_from_them),
        in_memory(every_rank_resumes_its_own_values),
        in_memory(verifying_finds_damage_in_a_part_that_was_not_parsed),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
