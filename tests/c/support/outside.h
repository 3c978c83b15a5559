/* What the world does to a run behind the library's back: to its files and to its processes. */
#ifndef WP_TESTS_OUTSIDE_H
#define WP_TESTS_OUTSIDE_H

#include "support/test.h"

#include <sys/stat.h>
#include <sys/types.h>

/* Formats into one of a few buffers that are reused in turn. */
const char *text_of(const char *format, ...) __attribute__((format(printf, 1, 2)));

#define assert_contains(text, part) test_expect_part(text, part, __FILE__, __LINE__)
void test_expect_part(const char *text, const char *part, const char *file, int line);

bool path_exists(const char *path);
struct stat path_facts(const char *path);
size_t count_matches(const char *pattern);
void put_text_file(const char *path, const char *text);
/* A negative offset counts from the end. Flipping again undoes it. */
void flip_bits(const char *path, off_t offset, unsigned mask);
/* Fails the test unless the command succeeds. */
void run_shell(const char *command);

/* Runs `body` in a forked child, where a failed assertion aborts. It dies with the test. */
pid_t child_start(void (*body)(void));
/* The exit status, or 128 plus the signal that ended it. */
int child_wait(pid_t child);
int child_run(void (*body)(void));

#endif
