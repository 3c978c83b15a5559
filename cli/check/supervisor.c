/* The process between the command and the job.
 *
 * Launchers such as torchrun move their workers out of the process group, so killing the group is
 * not enough. As a subreaper, the supervisor inherits every orphan of the job, and it has no other
 * children: whatever it kills, the check started. It also cleans up if the command is killed. */
#include "check/job.h"

#include <dirent.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

static int spawn(char *const *words, int output, pid_t *pid) {
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO);
    posix_spawn_file_actions_adddup2(&actions, output, STDERR_FILENO);
    posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);

    posix_spawnattr_t attributes;
    sigset_t signals;
    posix_spawnattr_init(&attributes);
    sigemptyset(&signals);
    posix_spawnattr_setsigmask(&attributes, &signals);
    sigaddset(&signals, SIGPIPE);
    posix_spawnattr_setsigdefault(&attributes, &signals);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK |
                                              POSIX_SPAWN_SETSIGDEF);
    return posix_spawnp(pid, words[0], &actions, &attributes, words, environ);
}

static pid_t parent_of(pid_t pid) {
    char text[512];
    snprintf(text, sizeof text, "/proc/%d/stat", pid);
    int fd = open(text, O_RDONLY | O_CLOEXEC);
    if (fd < 0) {
        return 0;
    }
    ssize_t size = read(fd, text, sizeof text - 1);
    close(fd);
    text[size > 0 ? size : 0] = '\0';
    /* "PID (NAME) STATE PARENT ...", where the name may hold anything. */
    const char *name_end = strrchr(text, ')');
    return name_end != NULL && strlen(name_end) > 4 ? (pid_t)strtol(name_end + 4, NULL, 10) : 0;
}

/* A child's id cannot pass to another process before we reap it, so this cannot miss. */
static void kill_children(void) {
    DIR *processes = opendir("/proc");
    if (processes == NULL) {
        return;
    }
    for (struct dirent *entry = readdir(processes); entry != NULL; entry = readdir(processes)) {
        pid_t pid = (pid_t)strtol(entry->d_name, NULL, 10);
        if (pid > 0 && parent_of(pid) == getpid()) {
            kill(pid, SIGKILL);
        }
    }
    closedir(processes);
}

static void wake(int number) {
    (void)number;
}

static int await_end(pid_t job, int link, const sigset_t *unblocked) {
    struct pollfd watch = {.fd = link, .events = POLLIN};
    do {
        int status = 0;
        for (pid_t ended; (ended = waitpid(-1, &status, WNOHANG)) > 0;) {
            if (ended == job) {
                return status;
            }
        }
    } while (ppoll(&watch, 1, NULL, unblocked) <= 0);
    /* The whole group at once, so that no process of it reacts to another's death. */
    kill(-job, SIGKILL);
    return 0;
}

_Noreturn void supervisor_run(char *const *words, int output, int link) {
    /* Out of the way of Ctrl-C, which is the command's to answer. */
    setsid();
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGCHLD);
    sigprocmask(SIG_BLOCK, &signals, NULL);
    sigaction(SIGCHLD, &(struct sigaction){.sa_handler = wake}, NULL);
    sigemptyset(&signals);

    pid_t job = 0;
    job_result result = {.start_error = spawn(words, output, &job)};
    if (result.start_error == 0) {
        result.status = await_end(job, link, &signals);
    }
    do {
        kill_children();
    } while (waitpid(-1, NULL, 0) > 0);
    send(link, &result, sizeof result, MSG_NOSIGNAL);
    _exit(0);
}
