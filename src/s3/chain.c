#include "s3/chain.h"

#include "base/error.h"
#include "s3/process.h"

#include <string.h>

/* The lock is only ever tried, so a fork while it is held costs the child no more than the reuse.
 */
static struct {
    pthread_mutex_t lock;
    wp_hash settings;
    wp_credentials credentials;
} last = {.lock = PTHREAD_MUTEX_INITIALIZER};

static bool recall(wp_hash settings, wp_credentials *credentials) {
    if (pthread_mutex_trylock(&last.lock) != 0) {
        return false;
    }
    bool usable = wp_hash_equal(settings, last.settings) &&
                  time(NULL) + WP_RENEW_EARLY_SECONDS < last.credentials.expires;
    if (usable) {
        *credentials = last.credentials;
    }
    pthread_mutex_unlock(&last.lock);
    return usable;
}

static void remember(wp_hash settings, const wp_credentials *credentials) {
    if (pthread_mutex_trylock(&last.lock) == 0) {
        last.settings = settings;
        last.credentials = *credentials;
        pthread_mutex_unlock(&last.lock);
    }
}

static void add_variable(wp_buffer *script, const char *name, const char *value) {
    wp_buffer_printf(script, "export %s='", name);
    for (; *value; value++) {
        wp_buffer_printf(script, *value == '\'' ? "'\\'%c" : "%c", *value);
    }
    wp_buffer_text(script, "'\n");
}

/* The keys must come from the profile that gave the endpoint, wherever the program has moved. */
static void write_script(const wp_s3_settings *settings, wp_buffer *script) {
    wp_buffer_text(script, "unset AWS_PROFILE AWS_DEFAULT_PROFILE\n");
    if (settings->profile_named) {
        add_variable(script, "AWS_PROFILE", settings->profile);
    }
    add_variable(script, "AWS_CONFIG_FILE", settings->config_path);
    add_variable(script, "AWS_SHARED_CREDENTIALS_FILE", settings->credentials_path);
    wp_buffer_text(script, settings->chain);
}

static wp_hash extend(wp_hash hash, const char *text) {
    const wp_hash parts[] = {hash, wp_hash_bytes(text, strlen(text))};
    return wp_hash_bytes(parts, sizeof parts);
}

static wp_status run(const char *script, char *const *environment, wp_progress *progress,
                     wp_credentials *credentials, wp_error *error) {
    wp_status status = WP_OK;
    wp_buffer output = {0};
    int exit_status = 0;
    WP_CHECK(wp_process_run(script, environment, progress, &output, &exit_status, error));
    const char *text = wp_buffer_string(&output);
    if (exit_status == 0) {
        status = output.size ? wp_credentials_parse(text, output.size, credentials, error)
                             : WP_FAIL(error, WP_NOT_FOUND, "It found none.");
    } else if (exit_status == 1 && output.size) {
        status = WP_FAIL(error, WP_STORAGE, "%.*s", (int)strcspn(text, "\n"), text);
    } else {
        status = WP_FAIL(error, WP_STORAGE, "The search ended with status %d.", exit_status);
    }
done:
    wp_buffer_free(&output);
    return status;
}

wp_status wp_chain_ask(const wp_s3_settings *settings, const wp_profiles *profiles, bool fresh,
                       wp_progress *progress, wp_credentials *credentials, wp_error *error) {
    wp_status status = WP_OK;
    wp_buffer script = {0};
    write_script(settings, &script);
    WP_CHECK(wp_buffer_check(&script, error));
    wp_hash inputs = extend(profiles->text_hash, script.data);
    for (char *const *variable = settings->environment; *variable; variable++) {
        inputs = extend(inputs, *variable);
    }
    if (fresh || !recall(inputs, credentials)) {
        WP_CHECK(run(script.data, settings->environment, progress, credentials, error));
        remember(inputs, credentials);
    }
done:
    if (status != WP_OK && status != WP_CANCELLED) {
        wp_error_prepend(error, "No AWS credentials could be had. ");
    }
    wp_buffer_free(&script);
    return status;
}
