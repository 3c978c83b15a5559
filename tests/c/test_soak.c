/* A training job that is killed at random moments, over and over, ends as if it never was.
 * `make soak` sets WAYPOST_SOAK_KILLS for a long run. */
#include "support/job.h"

#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum { WEIGHTS = 1 << 16, SAMPLES = 1000, BATCH = 7, SAVE_STEPS = 3 };

typedef struct model {
    float weights[WEIGHTS];
    float momentum[WEIGHTS];
    wp_random noise;
    wp_cursor cursor;
} model;

static model trained;

/* What outlives each trainer. */
static struct report {
    _Atomic int64_t committed_step;
    _Atomic int64_t step;
} * report;

static void start_model(model *one) {
    memset(one, 0, sizeof *one);
    wp_random_seed(&one->noise, 1);
    for (size_t i = 0; i < JOB_FROZEN_BYTES; i++) {
        job.frozen[i] = (uint8_t)(i % 253);
    }
}

static void train_step(model *one) {
    wp_order order = {sizeof order, .count = SAMPLES, .batch_size = BATCH, .shuffle = true};
    uint64_t batch[BATCH];
    size_t count = wp_order_next(&order, &one->cursor, batch, NULL);
    for (size_t i = 0; i < count * 64; i++) {
        size_t at = wp_random_below(&one->noise, WEIGHTS);
        float target = job.frozen[batch[i % count] * 1000 + i];
        one->momentum[at] = 0.9F * one->momentum[at] + one->weights[at] - target;
        one->weights[at] -= 0.01F * one->momentum[at];
    }
}

static wp_status note_commit(void *context, const wp_checkpoint *checkpoint, wp_error *error) {
    (void)context, (void)error;
    report->committed_step = checkpoint->step;
    return WP_OK;
}

static void open_run(void) {
    const int64_t shape[] = {JOB_FROZEN_BYTES};
    const wp_tensor frozen = {WP_UINT8, 1, shape, job.frozen, .flags = WP_FROZEN};
    wp_error *error = &test_error;
    start_model(&trained);
    assert_ok(wp_run_open("run", &job.options, &job.run, error));
    assert_ok(wp_run_add_tensor(job.run, "frozen", &frozen, error));
    assert_ok(wp_run_add_array(job.run, "weights", WP_FLOAT32, trained.weights, WEIGHTS, error));
    assert_ok(wp_run_add_array(job.run, "momentum", WP_FLOAT32, trained.momentum, WEIGHTS, error));
    assert_ok(wp_run_add_bytes(job.run, "noise", &trained.noise, sizeof trained.noise, error));
    assert_ok(wp_run_add_bytes(job.run, "data", &trained.cursor, sizeof trained.cursor, error));
    assert_ok(wp_run_resume(job.run, error));
    assert_int_equal(job.damage_reports, 0);
    assert_true(wp_run_step(job.run) >= report->committed_step);
}

static void train_to(int64_t step) {
    while (wp_run_step(job.run) < step) {
        train_step(&trained);
        report->step = wp_run_step(job.run) + 1;
        assert_ok(wp_run_advance(job.run, &test_error));
    }
}

static void train_for_ever(void) {
    open_run();
    train_to(INT64_MAX);
}

/* Sanitizers hold freed memory back, so there the measure is what is allocated. */
size_t __sanitizer_get_current_allocated_bytes(void) __attribute__((weak)); /* NOLINT */

static long memory_in_use(void) {
    char sizes[128] = "";
    assert_ok(wp_run_wait(job.run, &test_error));
    if (__sanitizer_get_current_allocated_bytes) {
        return (long)__sanitizer_get_current_allocated_bytes();
    }
    FILE *file = fopen("/proc/self/statm", "r");
    assert_true(file && fgets(sizes, sizeof sizes, file) && fclose(file) == 0);
    return strtol(sizes + strcspn(sizes, " "), NULL, 10) * sysconf(_SC_PAGESIZE);
}

static double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

/* How long a trainer takes to resume and save three times. Kills are spread over that span, so
 * they reach every phase on a machine of any speed. */
static double measure_life(void) {
    double start = seconds_now();
    open_run();
    train_to(wp_run_step(job.run) + 3 * SAVE_STEPS);
    assert_ok(job_close());
    return seconds_now() - start;
}

static void kill_repeatedly(long kills) {
    wp_random random;
    long in_a_save = 0;
    double life = 0;
    wp_random_seed(&random, (uint64_t)kills);
    for (long i = 0; i < kills; i++) {
        life = i % 20 == 0 ? measure_life() : life;
        pid_t trainer = child_start(train_for_ever);
        usleep((useconds_t)(wp_random_uniform(&random) * life * 1.5e6));
        assert_int_equal(kill(trainer, SIGKILL), 0);
        assert_int_equal(child_wait(trainer), 128 + SIGKILL);
        in_a_save += job_litter() > 0;
        assert_ok(job_verify_all());
    }
    print_message("%ld kills in %" PRIi64 " steps; %ld left a save or a deletion unfinished.\n",
                  kills, (int64_t)report->step, in_a_save);
}

static void a_job_that_is_killed_again_and_again_ends_bit_identical(void **state) {
    (void)state;
    static model unbroken;
    const char *asked = getenv("WAYPOST_SOAK_KILLS");
    long kills = asked ? strtol(asked, NULL, 10) : 40;
    report = mmap(NULL, sizeof *report, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    assert_true(report != MAP_FAILED && kills > 0);
    job.keep.last = 2;
    job.options.every_steps = SAVE_STEPS;
    job.options.on_commit = note_commit;
    kill_repeatedly(kills);

    /* One last life, long enough for a leak to show. */
    open_run();
    train_to(wp_run_step(job.run) + 30 * SAVE_STEPS);
    long early_bytes = memory_in_use();
    size_t early_files = count_matches("/proc/self/fd/*");
    int64_t end = wp_run_step(job.run) + 2 * kills * SAVE_STEPS;
    train_to(end);
    long growth_bytes = memory_in_use() - early_bytes;
    print_message("Memory grew by %ld bytes in %ld more saves.\n", growth_bytes, 2 * kills);
    assert_true(growth_bytes < 1 << 20);
    assert_int_equal(count_matches("/proc/self/fd/*"), early_files);
    assert_ok(job_close());
    assert_int_equal(count_matches("run/*"), 2);
    assert_int_equal(job_litter(), 0);

    start_model(&unbroken);
    for (int64_t step = 0; step < end; step++) {
        train_step(&unbroken);
    }
    open_run();
    assert_int_equal(wp_run_step(job.run), end);
    assert_true(memcmp((char *)&trained, (char *)&unbroken, sizeof trained) == 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        job_test_on_disk(a_job_that_is_killed_again_and_again_ends_bit_identical),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
