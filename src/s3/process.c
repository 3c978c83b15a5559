#include "s3/process.h"

#include "base/checked.h"
#include "base/error.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#define PROCESS_TIMEOUT_NS (120 * WP_SECOND_NS)
#define MAX_OUTPUT_BYTES (64 * WP_KIB)

/* Returns an errno. Standard error is dropped, because it would end up in the training log. */
static int spawn(const char *command, char *const *environment, int output, pid_t *child) {
    posix_spawn_file_actions_t actions;
    posix_spawnattr_t attributes;
    sigset_t none;
    sigemptyset(&none);
    posix_spawn_file_actions_init(&actions);
    posix_spawnattr_init(&attributes);
    /* It would otherwise inherit a background thread's mask, which blocks every signal. */
    posix_spawnattr_setsigmask(&attributes, &none);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);
    char *arguments[] = {"sh", "-c", (char *)command, NULL};
    int failure = ENOMEM;
    if (posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO) == 0 &&
        posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0) == 0 &&
        posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, "/dev/null", O_WRONLY, 0) == 0) {
        failure = posix_spawn(child, "/bin/sh", &actions, &attributes, arguments, environment);
    }
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&actions);
    return failure;
}

/* Waits for the child's exit, not for the pipe's end: a process forked meanwhile, such as a data
 * worker, may hold the pipe open. */
static wp_status collect(pid_t child, int input, wp_progress *progress, wp_buffer *output,
                         int *exit_state, wp_error *error) {
    int64_t deadline_ns = wp_clock_steady_ns() + PROCESS_TIMEOUT_NS;
    for (;;) {
        bool exited = waitpid(child, exit_state, WNOHANG) != 0;
        char chunk[4096];
        ssize_t got = 0;
        while (output->size < MAX_OUTPUT_BYTES && !output->failed &&
               poll(&(struct pollfd){.fd = input, .events = POLLIN}, 1, 0) > 0 &&
               (got = read(input, chunk, sizeof chunk)) > 0) {
            wp_buffer_add(output, chunk, (size_t)got);
        }
        if (exited) {
            return wp_buffer_check(output, error);
        }
        wp_status status = wp_progress_sleep(progress, WP_SECOND_NS / 100, error);
        if (status == WP_OK && output->size >= MAX_OUTPUT_BYTES) {
            status = WP_FAIL(error, WP_INVALID, "It printed far more than credentials.");
        }
        if (status == WP_OK && wp_clock_steady_ns() > deadline_ns) {
            status = WP_FAIL(error, WP_STORAGE, "It did not finish in two minutes.");
        }
        if (status != WP_OK) {
            kill(child, SIGKILL);
            while (waitpid(child, NULL, 0) < 0 && errno == EINTR) {
            }
            return status;
        }
    }
}

wp_status wp_process_run(const char *command, char *const *environment, wp_progress *progress,
                         wp_buffer *output, int *exit_status, wp_error *error) {
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) != 0) {
        return WP_FAIL_SYSTEM(error, errno, "create", "a pipe");
    }
    pid_t child = 0;
    int state = 0;
    int failure = spawn(command, environment, ends[1], &child);
    close(ends[1]);
    wp_status status = failure ? WP_FAIL_SYSTEM(error, failure, "start", "/bin/sh")
                               : collect(child, ends[0], progress, output, &state, error);
    close(ends[0]);
    *exit_status = WIFEXITED(state) ? WEXITSTATUS(state) : 128 + WTERMSIG(state);
    return status;
}
