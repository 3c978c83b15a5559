#include "support/test.h"

#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

wp_error test_error;

static char scratch[4096];

void test_expect(wp_status got, wp_status expected, const char *words, const char *file, int line) {
    if (got != expected || (got != WP_OK && !strstr(test_error.message, words))) {
        print_error("Expected status %d with \"%s\", got %d: %s\n", expected, words, got,
                    got == WP_OK ? "" : test_error.message);
        _fail(file, line);
    }
}

static int enter_under(const char *base) {
    (void)snprintf(scratch, sizeof scratch, "%s/waypost-test-XXXXXX", base);
    return mkdtemp(scratch) ? chdir(scratch) : -1;
}

int scratch_enter(void **state) {
    (void)state;
    const char *base = getenv("TMPDIR");
    return enter_under(base ? base : "/tmp");
}

int scratch_enter_memory(void **state) {
    return enter_under("/dev/shm") == 0 ? 0 : scratch_enter(state);
}

static int remove_one(const char *path, const struct stat *facts, int kind, struct FTW *walk) {
    (void)facts;
    (void)kind;
    (void)walk;
    return remove(path);
}

void remove_tree(const char *path) {
    (void)nftw(path, remove_one, 16, FTW_DEPTH | FTW_PHYS);
}

int scratch_leave(void **state) {
    (void)state;
    remove_tree(scratch);
    return chdir("/");
}
