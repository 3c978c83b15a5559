/* No byte of a checkpoint can change unnoticed. */
#include "support/job.h"

#include <glob.h>
#include <string.h>
#include <unistd.h>

/* Sanitizers are slow, and one bit of each byte takes the parser through the same code. */
#ifdef __SANITIZE_ADDRESS__
enum { EVERY_BIT = false };
#else
enum { EVERY_BIT = true };
#endif

static bool is_notes(const char *path) {
    return strstr(path, "notes.json") != NULL;
}

/* Resuming may mark the checkpoint as damaged, and the mark would give away every later flip. */
static void put_back(void) {
    remove_tree("run/000001-step-1/notes.json");
    assert_int_equal(link("notes.json", "run/000001-step-1/notes.json"), 0);
}

static void expect_noticed(const char *path, off_t offset, unsigned mask) {
    flip_bits(path, offset, mask);
    if (job_verify("run") != WP_CORRUPT || !strstr(test_error.message, strrchr(path, '/') + 1)) {
        fail_msg("Verifying missed or misnamed byte %ld of %s.", (long)offset, path);
    }
    if (!is_notes(path) && job_open() != WP_CORRUPT) {
        fail_msg("Resuming missed byte %ld of %s.", (long)offset, path);
    }
    put_back();
    flip_bits(path, offset, mask);
}

static void a_flip_in_any_byte_is_found_by_verifying_and_by_resuming(void **state) {
    (void)state;
    glob_t files = {0};
    long bytes = 0;
    job.options.blocking = true;
    job.io.threads = 1;
    job_train_to(1);
    assert_ok(wp_checkpoint_annotate("run", &(wp_metric){"loss", 0.25}, 1, &test_error));
    assert_int_equal(link(job_file(1, "notes.json"), "notes.json"), 0);
    assert_int_equal(glob("run/000001-step-1/*", 0, NULL, &files), 0);
    assert_int_equal(files.gl_pathc, 3);

    for (char **path = files.gl_pathv; *path; path++) {
        off_t size = path_facts(*path).st_size;
        for (off_t offset = 0; offset < size; offset++, bytes++) {
            /* In JSON, one bit may give another digit, another case or other white space. */
            for (int bit = 0; bit < 8; bit++) {
                if ((EVERY_BIT && strstr(*path, ".json")) || bit == offset % 8) {
                    expect_noticed(*path, offset, 1U << bit);
                }
            }
        }
        assert_ok(job_verify("run"));
        assert_int_equal(job_resumed_step(), 1);
    }
    globfree(&files);
    print_message("Flipped each of %ld bytes.\n", bytes);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        job_test(a_flip_in_any_byte_is_found_by_verifying_and_by_resuming),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
