#include "support/outside.h"

#include <fcntl.h>
#include <glob.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

const char *text_of(const char *format, ...) {
    enum { BUFFERS = 8 };
    static char buffers[BUFFERS][4096];
    static int next;
    char *text = buffers[next++ % BUFFERS];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(text, sizeof buffers[0], format, arguments);
    va_end(arguments);
    return text;
}

void test_expect_part(const char *text, const char *part, const char *file, int line) {
    if (!text || !strstr(text, part)) {
        print_error("Expected \"%s\" in: %s\n", part, text ? text : "NULL");
        _fail(file, line);
    }
}

bool path_exists(const char *path) {
    return access(path, F_OK) == 0;
}

struct stat path_facts(const char *path) {
    struct stat facts = {0};
    assert_return_code(stat(path, &facts), 0);
    return facts;
}

size_t count_matches(const char *pattern) {
    glob_t found = {0};
    size_t count = glob(pattern, GLOB_NOSORT, NULL, &found) == 0 ? found.gl_pathc : 0;
    globfree(&found);
    return count;
}

void put_text_file(const char *path, const char *text) {
    FILE *file = fopen(path, "w");
    assert_true(file && fputs(text, file) >= 0 && fclose(file) == 0);
}

void flip_bits(const char *path, off_t offset, unsigned mask) {
    unsigned char byte = 0;
    int fd = open(path, O_RDWR);
    offset += offset < 0 ? path_facts(path).st_size : 0;
    assert_int_equal(pread(fd, &byte, 1, offset), 1);
    byte ^= mask;
    assert_int_equal(pwrite(fd, &byte, 1, offset), 1);
    close(fd);
}

void run_shell(const char *command) {
    assert_int_equal(system(command), 0);
}

pid_t child_start(void (*body)(void)) {
    (void)fflush(NULL);
    pid_t child = fork();
    assert_return_code(child, 0);
    if (child == 0) {
        /* Otherwise cmocka would go on to the next test, in the child. */
        setenv("CMOCKA_TEST_ABORT", "1", 1);
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        body();
        (void)fflush(NULL);
        _exit(0);
    }
    return child;
}

int child_wait(pid_t child) {
    int status = 0;
    assert_int_equal(waitpid(child, &status, 0), child);
    return WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
}

int child_run(void (*body)(void)) {
    return child_wait(child_start(body));
}
