/* Finding the keys that sign requests. No network address is ever asked for them. */
#include "s3/settings.h"

#include "base/checked.h"
#include "base/error.h"

#include <errno.h>
#include <fcntl.h>
#include <jansson.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define PROCESS_TIMEOUT_NS (120 * WP_SECOND_NS)
#define MAX_OUTPUT_BYTES (64 * WP_KIB)

/* The values go into HTTP headers, where a line break would start another one. */
static bool copy_value(char *field, size_t capacity, const char *value) {
    size_t size = strlen(value);
    while (size && strchr(" \r\n", value[size - 1])) {
        size--;
    }
    for (size_t i = 0; i < size; i++) {
        if ((unsigned char)value[i] < ' ') {
            return false;
        }
    }
    if (size >= capacity) {
        return false;
    }
    memcpy(field, value, size);
    field[size] = '\0';
    return true;
}

static wp_status fill(wp_credentials *credentials, const char *access_key, const char *secret_key,
                      const char *session_token, const char *source, wp_error *error) {
    *credentials = (wp_credentials){0};
    if (!access_key || !secret_key) {
        return WP_FAIL(error, WP_INVALID, "%s has no %s.", source,
                       access_key ? "secret access key" : "access key ID");
    }
    if (!copy_value(credentials->access_key, sizeof credentials->access_key, access_key) ||
        !copy_value(credentials->secret_key, sizeof credentials->secret_key, secret_key) ||
        !copy_value(credentials->session_token, sizeof credentials->session_token,
                    session_token ? session_token : "")) {
        return WP_FAIL(error, WP_INVALID,
                       "%s has a key or token that is too long or holds a control character.",
                       source);
    }
    return WP_OK;
}

/* RFC 3339, such as "2030-01-02T03:04:05.678+01:00". With no zone, it is UTC. */
static bool parse_time(const char *text, time_t *seconds) {
    struct tm parts = {0};
    const char *rest = strptime(text, "%Y-%m-%dT%H:%M:%S", &parts);
    if (rest && *rest == '.') {
        rest += 1 + strspn(rest + 1, "0123456789");
    }
    if (rest && *rest) {
        rest = strptime(rest, "%z", &parts);
    }
    if (!rest || *rest) {
        return false;
    }
    long offset = parts.tm_gmtoff;
    *seconds = timegm(&parts) - offset;
    return true;
}

static const char *member(const json_t *object, const char *name) {
    return json_string_value(json_object_get(object, name));
}

wp_status wp_credentials_parse(const char *text, size_t size, wp_credentials *credentials,
                               wp_error *error) {
    wp_status status = WP_OK;
    json_t *reply = json_loadb(text, size, 0, NULL);
    if (json_integer_value(json_object_get(reply, "Version")) != 1) {
        WP_CHECK(WP_FAIL(error, WP_INVALID, "Its output is not JSON with \"Version\": 1."));
    }
    WP_CHECK(fill(credentials, member(reply, "AccessKeyId"), member(reply, "SecretAccessKey"),
                  member(reply, "SessionToken"), "Its output", error));
    const char *expiration = member(reply, "Expiration");
    if (expiration && !parse_time(expiration, &credentials->expires)) {
        WP_CHECK(WP_FAIL(error, WP_INVALID, "Its \"Expiration\" is not an RFC 3339 time."));
    }
done:
    json_decref(reply);
    return status;
}

/* Returns an errno. Standard error is dropped, because it would end up in the training log. */
static int spawn(const char *command, int output, pid_t *child) {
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
        failure = posix_spawn(child, "/bin/sh", &actions, &attributes, arguments, environ);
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

static wp_status run_process(const char *command, wp_progress *progress,
                             wp_credentials *credentials, wp_error *error) {
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) != 0) {
        return WP_FAIL_SYSTEM(error, errno, "create", "a pipe");
    }
    wp_status status = WP_OK;
    wp_buffer output = {0};
    pid_t child = 0;
    int exit_state = 0;
    int failure = spawn(command, ends[1], &child);
    close(ends[1]);
    if (failure) {
        WP_CHECK(WP_FAIL_SYSTEM(error, failure, "start", "/bin/sh"));
    }
    WP_CHECK(collect(child, ends[0], progress, &output, &exit_state, error));
    if (exit_state != 0) {
        WP_CHECK(
            WP_FAIL(error, WP_STORAGE, "It ended with status %d. Run it by hand to see why.",
                    WIFEXITED(exit_state) ? WEXITSTATUS(exit_state) : 128 + WTERMSIG(exit_state)));
    }
    WP_CHECK(wp_credentials_parse(wp_buffer_string(&output), output.size, credentials, error));
done:
    close(ends[0]);
    wp_buffer_free(&output);
    return status;
}

static wp_status from_profile(const wp_s3_settings *settings, const wp_profiles *profiles,
                              wp_progress *progress, wp_credentials *credentials, wp_error *error) {
    const char *name = settings->profile;
    const char *access_key = wp_profiles_get(profiles, "profile", name, "aws_access_key_id");
    const char *secret_key = wp_profiles_get(profiles, "profile", name, "aws_secret_access_key");
    const char *command = wp_profiles_get(profiles, "profile", name, "credential_process");
    /* Keys beside a role are only the means to assume it, so they must not sign in its place. */
    bool has_role = wp_profiles_get(profiles, "profile", name, "role_arn") != NULL;
    if (!has_role && (access_key || secret_key)) {
        return fill(credentials, access_key, secret_key,
                    wp_profiles_get(profiles, "profile", name, "aws_session_token"),
                    "The AWS profile", error);
    }
    if (!has_role && command) {
        wp_status status = run_process(command, progress, credentials, error);
        if (status != WP_OK && status != WP_CANCELLED) {
            wp_error_prepend(error, "The credential_process of the AWS profile \"%s\" failed. ",
                             name);
        }
        return status;
    }
    if (has_role || settings->has_web_identity ||
        wp_profiles_get(profiles, "profile", name, "sso_account_id")) {
        return WP_FAIL(error, WP_INVALID,
                       "Waypost does not assume roles or sign on by itself, as the AWS profile "
                       "\"%s\" would need. Choose another profile that has \"credential_process = "
                       "aws configure export-credentials --profile %s\".",
                       name, name);
    }
    return WP_FAIL(error, WP_INVALID,
                   "No AWS credentials were found. Set AWS_ACCESS_KEY_ID and "
                   "AWS_SECRET_ACCESS_KEY, or give the profile \"%s\" keys in %s or a "
                   "credential_process in %s. Waypost does not ask the instance metadata service.",
                   name, settings->credentials_path, settings->config_path);
}

wp_status wp_credentials_find(const wp_s3_settings *settings, wp_progress *progress,
                              wp_credentials *credentials, wp_error *error) {
    if (settings->access_key || settings->secret_key) {
        return fill(credentials, settings->access_key, settings->secret_key,
                    settings->session_token,
                    "The environment (AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY)", error);
    }
    wp_profiles profiles = {0};
    wp_status status = wp_s3_settings_profiles(settings, &profiles, error);
    if (status == WP_OK) {
        status = from_profile(settings, &profiles, progress, credentials, error);
    }
    wp_profiles_free(&profiles);
    return status;
}
