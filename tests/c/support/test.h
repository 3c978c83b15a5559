/* What every C test needs: cmocka, checks on wp_status and a scratch folder. */
#ifndef WP_TESTS_TEST_H
#define WP_TESTS_TEST_H

#include "waypost.h"

#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

/* Pass `&test_error` to the call that these check. */
extern wp_error test_error;

#define assert_ok(call) test_expect(call, WP_OK, "", __FILE__, __LINE__)
#define assert_fails(call, status, words) test_expect(call, status, words, __FILE__, __LINE__)

void test_expect(wp_status got, wp_status expected, const char *words, const char *file, int line);

/* Runs a test with a new, empty working directory, which is removed afterwards. */
#define test_in_scratch(test) cmocka_unit_test_setup_teardown(test, scratch_enter, scratch_leave)

int scratch_enter(void **state);
/* The same in /dev/shm, for tests whose time would otherwise go to fsync. */
int scratch_enter_memory(void **state);
int scratch_leave(void **state);
void remove_tree(const char *path);

#endif
