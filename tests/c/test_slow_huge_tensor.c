/* One tensor with more than 2^32 elements, in one file of more than 4 GiB. It takes that much disk
 * space, and twice as much memory. */
#include "support/job.h"

#include <string.h>
#include <sys/mman.h>

static const uint64_t SIZE = (UINT64_C(1) << 32U) + (5 << 20) + 8;
static const uint64_t ODD = UINT64_C(0x9E3779B97F4A7C15);

static uint64_t *words;

static void open_run(void) {
    assert_ok(wp_run_open("run", &job.options, &job.run, &test_error));
    assert_ok(wp_run_add_array(job.run, "huge", WP_UINT8, words, SIZE, &test_error));
    assert_ok(wp_run_resume(job.run, &test_error));
}

static void a_tensor_over_four_gibibytes_is_saved_restored_and_checked(void **state) {
    (void)state;
    words = mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    assert_true(words != MAP_FAILED);
    for (uint64_t i = 0; i < SIZE / 8; i++) {
        words[i] = i * ODD;
    }
    open_run();
    assert_ok(wp_run_advance(job.run, &test_error));
    memset(words, 0, SIZE);
    assert_ok(job_abandon());
    assert_true((uint64_t)path_facts(job_file(1, JOB_DATA)).st_size > SIZE);

    job.options.blocking = true;
    open_run();
    uint64_t wrong = 0;
    for (uint64_t i = 0; i < SIZE / 8; i++) {
        wrong += words[i] != i * ODD;
    }
    assert_int_equal(wrong, 0);
    assert_ok(job_close());
    munmap(words, SIZE);

    wp_reader *reader = NULL;
    uint64_t across[2];
    const uint64_t before = (UINT64_C(1) << 29U) - 1;
    assert_ok(wp_reader_open("run", NULL, &reader, &test_error));
    assert_ok(wp_reader_read_bytes(reader, 0, before * 8, across, 16, &test_error));
    assert_true(across[0] == before * ODD && across[1] == (before + 1) * ODD);
    flip_bits(job_file(1, JOB_DATA), -1, 1);
    assert_fails(wp_reader_read_bytes(reader, 0, SIZE - 8, across, 8, &test_error), WP_CORRUPT,
                 "huge");
    wp_reader_close(reader);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        job_test_on_disk(a_tensor_over_four_gibibytes_is_saved_restored_and_checked),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
