#include "check/job.h"

#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

enum { TAIL_BYTES = 4096, TAIL_LINES = 20, LOOK_UP_MS = 200 };

static wp_status fail(wp_error *error, const char *action, const char *subject) {
    wp_error_set(error, WP_STORAGE, "Could not %s %s: %s.", action, subject, strerror(errno));
    return WP_STORAGE;
}

static const char *in_home(const check_job *job, const char *name, char path[PATH_MAX]) {
    snprintf(path, PATH_MAX, "%s/%s", job->home, name);
    return path;
}

static int remove_one(const char *path, const struct stat *facts, int type, struct FTW *walk) {
    (void)facts;
    (void)type;
    (void)walk;
    return remove(path);
}

/* Never follows a link that the job made. */
static wp_status remove_tree(const char *path, wp_error *error) {
    bool removed = nftw(path, remove_one, 16, FTW_DEPTH | FTW_PHYS) == 0 || errno == ENOENT;
    return removed ? WP_OK : fail(error, "remove", path);
}

static char *substitute(const char *word, const char *folder) {
    char *done = cli_format("%s", "");
    for (const char *mark; (mark = strstr(word, "{}")) != NULL; word = mark + 2) {
        char *longer = cli_format("%s%.*s%s", done, (int)(mark - word), word, folder);
        free(done);
        done = longer;
    }
    char *whole = cli_format("%s%s", done, word);
    free(done);
    return whole;
}

/* Held open for both reading and writing, so that neither end blocks or sees the other vanish. */
static wp_status make_pipe(const check_job *job, const char *name, int *fd, wp_error *error) {
    char path[PATH_MAX];
    if (mkfifo(in_home(job, name, path), 0600) == 0) {
        *fd = open(path, O_RDWR | O_NONBLOCK | O_CLOEXEC);
    }
    return *fd >= 0 ? WP_OK : fail(error, "create", path);
}

wp_status job_create(check_job *job, const cli_call *call, wp_error *error) {
    *job = (check_job){
        .verbose = cli_has(call, "--verbose"), .reports = -1, .answers = -1, .link = -1};
    const char *parent = getenv("TMPDIR");
    parent = parent != NULL && parent[0] != '\0' ? parent : "/tmp";
    /* With no links in it, the path reads the same after a job has resolved it. */
    char resolved[PATH_MAX];
    if (realpath(parent, resolved) == NULL) {
        return fail(error, "use the temporary folder", parent);
    }
    char *home = cli_format("%s/waypost-check-XXXXXX", strcmp(resolved, "/") != 0 ? resolved : "");
    if (mkdtemp(home) == NULL) {
        fail(error, "create a folder in", parent);
        free(home);
        return WP_STORAGE;
    }
    job->home = home;
    job->folder = cli_format("%s/run", home);
    job->words = cli_allocate(call->count + 1, sizeof *job->words);
    for (size_t i = 0, count = 0; i < call->count; i++) {
        if (strcmp(call->values[i].name, "COMMAND") == 0) {
            job->words[count++] = substitute(call->values[i].text, job->folder);
        }
    }
    wp_status status = make_pipe(job, "reports", &job->reports, error);
    return status == WP_OK ? make_pipe(job, "answers", &job->answers, error) : status;
}

void job_destroy(check_job *job, bool keep_folder) {
    job_stop(job);
    const int pipes[] = {job->reports, job->answers};
    for (size_t i = 0; i < CLI_COUNT_OF(pipes); i++) {
        if (pipes[i] >= 0) {
            close(pipes[i]);
        }
    }
    wp_error error;
    char path[PATH_MAX];
    if (job->home != NULL && keep_folder) {
        unlink(in_home(job, "reports", path));
        unlink(in_home(job, "answers", path));
        cli_note("The last runs and the job's output are in %s.", job->home);
    } else if (job->home != NULL && remove_tree(job->home, &error) != WP_OK) {
        cli_note("%s", error.message);
    }
    for (size_t i = 0; job->words != NULL && job->words[i] != NULL; i++) {
        free(job->words[i]);
    }
    free(job->words);
    free(job->folder);
    free(job->home);
}

static wp_status start_supervisor(check_job *job, int output, wp_error *error) {
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0) {
        return fail(error, "start", job->words[0]);
    }
    fflush(stdout);
    job->supervisor = fork();
    if (job->supervisor == 0) {
        close(ends[0]);
        close(job->reports);
        close(job->answers);
        supervisor_run(job->words, output, ends[1]);
    }
    wp_status status = job->supervisor > 0 ? WP_OK : fail(error, "start", job->words[0]);
    close(ends[1]);
    if (status == WP_OK) {
        job->link = ends[0];
    } else {
        close(ends[0]);
    }
    return status;
}

wp_status job_start(check_job *job, const char *steps, wp_error *error) {
    if (setenv("WAYPOST_CHECK", job->home, 1) != 0 ||
        setenv("WAYPOST_CHECK_STEPS", steps, 1) != 0) {
        return fail(error, "start", job->words[0]);
    }
    if (job->verbose) {
        return start_supervisor(job, STDERR_FILENO, error);
    }
    char path[PATH_MAX];
    int output = open(in_home(job, "output", path), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    if (output < 0) {
        return fail(error, "create", path);
    }
    wp_status status = start_supervisor(job, output, error);
    close(output);
    return status;
}

void job_stop(check_job *job) {
    if (job->link < 0) {
        return;
    }
    close(job->link);
    job->link = -1;
    TEMP_FAILURE_RETRY(waitpid(job->supervisor, NULL, 0));
    /* What the dead job left in the pipes is not for the next. */
    while (read(job->reports, job->pending, sizeof job->pending) > 0 ||
           read(job->answers, job->pending, sizeof job->pending) > 0) {
    }
    job->pending_bytes = 0;
}

static wp_status read_report(char *text, job_event *event, wp_error *error) {
    static const char *const words[] = {[JOB_OPENED] = "open ",
                                        [JOB_OUTSIDE] = "outside ",
                                        [JOB_BEGAN] = "begin ",
                                        [JOB_COMMITTED] = "commit "};
    for (size_t kind = 0; kind < CLI_COUNT_OF(words); kind++) {
        if (strncmp(text, words[kind], strlen(words[kind])) != 0) {
            continue;
        }
        text += strlen(words[kind]);
        event->kind = (job_event_kind)kind;
        event->number = kind == JOB_OPENED || kind == JOB_BEGAN ? strtoll(text, &text, 10) : 0;
        event->any_step = kind == JOB_OPENED && strtol(text, &text, 10) != 0;
        snprintf(event->path, sizeof event->path, "%s", text + (*text == ' '));
        return WP_OK;
    }
    return wp_error_set(error, WP_TOO_NEW,
                        "The job uses another release of Waypost than this command (%s). "
                        "Check it with the command that came with its library.",
                        wp_version());
}

static wp_status read_end(check_job *job, job_event *event, wp_error *error) {
    job_result result = {0};
    bool heard = recv(job->link, &result, sizeof result, MSG_WAITALL) == sizeof result;
    job_stop(job);
    if (!heard || result.start_error != 0) {
        errno = heard ? result.start_error : ECHILD;
        return fail(error, "run", job->words[0]);
    }
    event->kind = JOB_ENDED;
    event->number = result.status;
    return WP_OK;
}

wp_status job_next(check_job *job, job_event *event, wp_error *error) {
    while (cli_interruption() == 0) {
        const char *end = memchr(job->pending, '\0', job->pending_bytes);
        if (end != NULL) {
            wp_status status = read_report(job->pending, event, error);
            job->pending_bytes -= (size_t)(end + 1 - job->pending);
            memmove(job->pending, end + 1, job->pending_bytes);
            return status;
        }
        struct pollfd watched[] = {{.fd = job->link, .events = POLLIN},
                                   {.fd = job->reports, .events = POLLIN}};
        poll(watched, CLI_COUNT_OF(watched), LOOK_UP_MS);
        /* Reports come first: a job's last ones are in the pipe before its end is known. */
        ssize_t size = read(job->reports, job->pending + job->pending_bytes,
                            sizeof job->pending - job->pending_bytes);
        if (size > 0) {
            job->pending_bytes += (size_t)size;
        } else if (watched[0].revents != 0) {
            return read_end(job, event, error);
        }
    }
    return wp_error_set(error, WP_CANCELLED, "Interrupted.");
}

wp_status job_continue(check_job *job, wp_error *error) {
    return write(job->answers, "", 1) == 1 ? WP_OK : fail(error, "answer", job->words[0]);
}

wp_status job_reset(check_job *job, wp_error *error) {
    if (remove_tree(job->folder, error) != WP_OK) {
        return WP_STORAGE;
    }
    return mkdir(job->folder, 0777) == 0 ? WP_OK : fail(error, "create", job->folder);
}

wp_status job_set_aside(check_job *job, const char *name, char **path, wp_error *error) {
    char aside[PATH_MAX];
    if (remove_tree(in_home(job, name, aside), error) != WP_OK) {
        return WP_STORAGE;
    }
    if (rename(job->folder, aside) != 0) {
        return fail(error, "move", job->folder);
    }
    if (*path != NULL && strncmp(*path, job->folder, strlen(job->folder)) == 0) {
        char *moved = cli_format("%s%s", aside, *path + strlen(job->folder));
        free(*path);
        *path = moved;
    }
    return WP_OK;
}

static const char *read_tail(const check_job *job, char tail[TAIL_BYTES + 1]) {
    char path[PATH_MAX];
    int fd = open(in_home(job, "output", path), O_RDONLY | O_CLOEXEC);
    if (fd < 0) {
        return "";
    }
    off_t file_bytes = lseek(fd, 0, SEEK_END);
    ssize_t size =
        pread(fd, tail, TAIL_BYTES, file_bytes > TAIL_BYTES ? file_bytes - TAIL_BYTES : 0);
    close(fd);
    size = size > 0 ? size : 0;
    while (size > 0 && tail[size - 1] == '\n') {
        size--;
    }
    tail[size] = '\0';
    for (int lines = 0; size > 0; size--) {
        char *byte = &tail[size - 1];
        if (*byte == '\r' || *byte == '\0') {
            *byte = '\n';
        }
        if (*byte == '\n' && ++lines == TAIL_LINES) {
            break;
        }
    }
    return tail + size;
}

char *job_explain_end(const check_job *job, int status) {
    char buffer[TAIL_BYTES + 1];
    const char *tail = read_tail(job, buffer);
    const char *heading = tail[0] != '\0' ? " Its last output:\n\n" : "";
    if (WIFSIGNALED(status)) {
        return cli_format("It was ended by signal %d (%s).%s%s", WTERMSIG(status),
                          strsignal(WTERMSIG(status)), heading, tail);
    }
    return cli_format("It exited with status %d.%s%s", WEXITSTATUS(status), heading, tail);
}
