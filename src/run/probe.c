#include "run/probe.h"

#include "base/error.h"
#include "os/path.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct wp_probe {
    wp_path reports;
    wp_path answers;
    wp_keep keep;
    int64_t *steps;
    size_t step_count;
    size_t step_capacity;
    bool begun;
};

static wp_status fail_unheard(wp_error *error) {
    return WP_FAIL(error, WP_CANCELLED,
                   "WAYPOST_CHECK is set, but the `waypost check` that set it has ended.");
}

/* Up to PIPE_BUF bytes arrive in one piece, also when several ranks write at once. */
__attribute__((format(printf, 3, 4))) static wp_status
report(const wp_probe *probe, wp_error *error, const char *format, ...) {
    char text[PIPE_BUF];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);

    /* Opened without blocking, so that it fails at once if nobody reads. */
    int fd = open(probe->reports.text, O_WRONLY | O_NONBLOCK | O_CLOEXEC);
    if (fd < 0) {
        return fail_unheard(error);
    }
    bool sent =
        fcntl(fd, F_SETFL, 0) == 0 && TEMP_FAILURE_RETRY(write(fd, text, strlen(text) + 1)) > 0;
    close(fd);
    return sent ? WP_OK : fail_unheard(error);
}

static wp_status read_steps(wp_probe *probe, wp_error *error) {
    const char *text = getenv("WAYPOST_CHECK_STEPS");
    while (text != NULL && *text != '\0') {
        char *end = NULL;
        int64_t step = strtoll(text, &end, 10);
        if (end == text) {
            return WP_FAIL(error, WP_INVALID, "WAYPOST_CHECK_STEPS is not a list of steps.");
        }
        WP_TRY(WP_RESERVE(probe->steps, probe->step_capacity, probe->step_count + 1, error));
        probe->steps[probe->step_count++] = step;
        text = end + (*end == ',');
    }
    return WP_OK;
}

static bool is_within(const char *path, const char *folder) {
    size_t length = strlen(folder);
    return strncmp(path, folder, length) == 0 && (path[length] == '\0' || path[length] == '/') &&
           strstr(path + length, "/..") == NULL;
}

static wp_status start(wp_probe *probe, const char *home, const char *directory,
                       wp_run_options *options, wp_error *error) {
    wp_path allowed;
    wp_path absolute;
    WP_TRY(wp_path_join(&probe->reports, home, "reports", error));
    WP_TRY(wp_path_join(&probe->answers, home, "answers", error));
    WP_TRY(wp_path_join(&allowed, home, "run", error));
    WP_TRY(wp_path_absolute(&absolute, directory, error));
    /* A check starts its job many times and prunes hard. Neither may reach a real run. */
    if (!is_within(absolute.text, allowed.text)) {
        WP_TRY(report(probe, error, "outside %s", absolute.text));
        return WP_FAIL(error, WP_INVALID,
                       "Under `waypost check`, a run must be in the folder that {} stands for, "
                       "and %s is not.",
                       absolute.text);
    }
    WP_TRY(read_steps(probe, error));
    WP_TRY(wp_options_copy(&probe->keep, sizeof probe->keep, options->keep, "wp_keep", error));
    bool any_step = options->every_steps == 0 || options->every_ns != 0 ||
                    options->max_overhead != 0 || options->handle_signals;
    WP_TRY(report(probe, error, "open %" PRId64 " %d %s", options->every_steps, any_step,
                  absolute.text));

    /* The best ones stay, because a job may load them when it has finished training. */
    probe->keep = (wp_keep){.struct_size = sizeof probe->keep,
                            .last = 1,
                            .best = probe->keep.best,
                            .best_count = probe->keep.best_count};
    options->keep = &probe->keep;
    options->every_ns = 0;
    options->max_overhead = 0;
    if (options->every_steps == 0) {
        /* With no rule at all, the ten-minute default would apply. */
        options->every_steps = INT64_C(1) << 62U;
    }
    return WP_OK;
}

wp_status wp_probe_open(const char *directory, wp_run_options *options, wp_probe **out,
                        wp_error *error) {
    *out = NULL;
    const char *home = getenv("WAYPOST_CHECK");
    if (home == NULL || home[0] == '\0') {
        return WP_OK;
    }
    wp_probe *probe = calloc(1, sizeof *probe);
    if (probe == NULL) {
        return WP_OUT_OF_MEMORY(error);
    }
    wp_status status = start(probe, home, directory, options, error);
    if (status != WP_OK) {
        wp_probe_free(probe);
        return status;
    }
    *out = probe;
    return WP_OK;
}

static int compare_steps(const void *a, const void *b) {
    int64_t left = *(const int64_t *)a;
    int64_t right = *(const int64_t *)b;
    return (left > right) - (left < right);
}

bool wp_probe_requests_save(wp_probe *probe, int64_t step) {
    if (probe == NULL) {
        return false;
    }
    if (!probe->begun) {
        probe->begun = true;
        /* If nobody listens, the next commit fails and says so. */
        (void)report(probe, NULL, "begin %" PRId64, step - 1);
    }
    return probe->step_count > 0 &&
           bsearch(&step, probe->steps, probe->step_count, sizeof step, compare_steps) != NULL;
}

wp_status wp_probe_committed(const wp_probe *probe, const char *path, wp_error *error) {
    if (probe == NULL) {
        return WP_OK;
    }
    int fd = open(probe->answers.text, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    if (fd < 0) {
        return fail_unheard(error);
    }
    char answer = 0;
    bool answered = fcntl(fd, F_SETFL, 0) == 0 &&
                    report(probe, error, "commit %s", path) == WP_OK &&
                    TEMP_FAILURE_RETRY(read(fd, &answer, 1)) == 1;
    close(fd);
    return answered ? WP_OK : fail_unheard(error);
}

void wp_probe_free(wp_probe *probe) {
    if (probe != NULL) {
        free(probe->steps);
        free(probe);
    }
}
