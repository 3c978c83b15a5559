#include "s3/settings.h"

#include "base/checked.h"
#include "base/error.h"
#include "os/file.h"

#include <pwd.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#define DEFAULT_ATTEMPTS 8
#define DEFAULT_CONNECTIONS 8
#define DEFAULT_TIMEOUT_NS (60 * WP_SECOND_NS)
#define MAX_PROFILE_FILE_BYTES (16 * WP_MIB)

static const char *_Atomic chain_command;

void wp_credentials_set_chain(const char *command) {
    chain_command = command;
}

static const char *variable(const char *name) {
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

static const char *either(const char *first, const char *second) {
    return first ? first : second;
}

static wp_status keep_path(wp_s3_settings *settings, const char **field, const char *value,
                           wp_error *error) {
    if (!value) {
        return WP_OK;
    }
    wp_path path;
    if (strncmp(value, "~/", 2) != 0) {
        WP_TRY(wp_path_absolute(&path, value, error));
        return wp_arena_keep(&settings->arena, path.text, field, error);
    }
    const char *home = variable("HOME");
    char room[4096];
    struct passwd entry;
    struct passwd *user = NULL;
    if (!home && getpwuid_r(getuid(), &entry, room, sizeof room, &user) == 0 && user) {
        home = user->pw_dir;
    }
    WP_TRY(wp_path_join(&path, either(home, "~"), value + 2, error));
    return wp_arena_keep(&settings->arena, path.text, field, error);
}

static wp_status read_file(const char *path, bool is_config, wp_profiles *profiles,
                           wp_error *error) {
    /* Pointing a variable at /dev/null is the usual way to have a file ignored. */
    if (!wp_path_is_file(path)) {
        return WP_OK;
    }
    wp_buffer text = {0};
    wp_status status = wp_file_load(path, MAX_PROFILE_FILE_BYTES, &text, error);
    if (status == WP_OK) {
        status =
            wp_profiles_parse(profiles, wp_buffer_string(&text), text.size, is_config, path, error);
    }
    wp_buffer_free(&text);
    return status;
}

wp_status wp_s3_settings_profiles(const wp_s3_settings *settings, wp_profiles *profiles,
                                  wp_error *error) {
    WP_TRY(read_file(settings->config_path, true, profiles, error));
    WP_TRY(read_file(settings->credentials_path, false, profiles, error));
    if (settings->profile_named && !wp_profiles_has(profiles, settings->profile)) {
        return WP_FAIL(error, WP_INVALID, "The AWS profile \"%s\" is in neither %s nor %s.",
                       settings->profile, settings->config_path, settings->credentials_path);
    }
    return WP_OK;
}

static wp_status copy_environment(wp_s3_settings *settings, wp_error *error) {
    size_t count = 0;
    while (environ && environ[count]) {
        count++;
    }
    char **copy = wp_arena_allocate(&settings->arena, count + 1, sizeof *copy);
    WP_TRY(copy ? WP_OK : WP_OUT_OF_MEMORY(error));
    for (size_t i = 0; i < count; i++) {
        copy[i] = wp_arena_text(&settings->arena, environ[i]);
        WP_TRY(copy[i] ? WP_OK : WP_OUT_OF_MEMORY(error));
    }
    settings->environment = copy;
    return WP_OK;
}

static wp_status read_environment(wp_s3_settings *settings, wp_error *error) {
    WP_TRY(copy_environment(settings, error));
    WP_TRY(wp_arena_keep(&settings->arena, chain_command, &settings->chain, error));
    const char *profile = either(variable("AWS_PROFILE"), variable("AWS_DEFAULT_PROFILE"));
    settings->profile_named = profile && strcmp(profile, "default") != 0;
    settings->has_web_identity = variable("AWS_WEB_IDENTITY_TOKEN_FILE") != NULL;
    WP_TRY(wp_arena_keep(&settings->arena, either(profile, "default"), &settings->profile, error));
    WP_TRY(keep_path(settings, &settings->config_path,
                     either(variable("AWS_CONFIG_FILE"), "~/.aws/config"), error));
    WP_TRY(keep_path(settings, &settings->credentials_path,
                     either(variable("AWS_SHARED_CREDENTIALS_FILE"), "~/.aws/credentials"), error));
    WP_TRY(wp_arena_keep(&settings->arena, variable("AWS_ACCESS_KEY_ID"), &settings->access_key,
                         error));
    WP_TRY(wp_arena_keep(&settings->arena, variable("AWS_SECRET_ACCESS_KEY"), &settings->secret_key,
                         error));
    return wp_arena_keep(&settings->arena, variable("AWS_SESSION_TOKEN"), &settings->session_token,
                         error);
}

static const char *setting(const wp_s3_settings *settings, const wp_profiles *profiles,
                           const char *name) {
    return wp_profiles_get(profiles, "profile", settings->profile, name);
}

static bool is_true(const char *text) {
    return text && strcasecmp(text, "true") == 0;
}

static const char *find_service(const wp_s3_settings *settings, const wp_profiles *profiles) {
    const char *fips =
        either(variable("AWS_USE_FIPS_ENDPOINT"), setting(settings, profiles, "use_fips_endpoint"));
    const char *dual = either(setting(settings, profiles, "s3.use_dualstack_endpoint"),
                              either(variable("AWS_USE_DUALSTACK_ENDPOINT"),
                                     setting(settings, profiles, "use_dualstack_endpoint")));
    static const char *const names[2][2] = {{"s3", "s3.dualstack"},
                                            {"s3-fips", "s3-fips.dualstack"}};
    return names[is_true(fips)][is_true(dual)];
}

static const char *find_endpoint(const wp_s3_settings *settings, const wp_profiles *profiles) {
    if (is_true(either(variable("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS"),
                       setting(settings, profiles, "ignore_configured_endpoint_urls")))) {
        return NULL;
    }
    const char *url = either(variable("AWS_ENDPOINT_URL_S3"), variable("AWS_ENDPOINT_URL"));
    const char *services = setting(settings, profiles, "services");
    if (!url && services) {
        url = wp_profiles_get(profiles, "services", services, "s3.endpoint_url");
    }
    return either(url, setting(settings, profiles, "endpoint_url"));
}

static wp_status read_count(const char *text, const char *name, int *count, wp_error *error) {
    if (!text) {
        return WP_OK;
    }
    char *end = NULL;
    long value = strtol(text, &end, 10);
    if (*end || value < 1 || value > 1000) {
        return WP_FAIL(error, WP_INVALID, "%s is \"%s\", but must be a number from 1 to 1000.",
                       name, text);
    }
    *count = (int)value;
    return WP_OK;
}

static wp_status read_addressing(const char *text, wp_addressing *addressing, wp_error *error) {
    static const char *const names[] = {[WP_ADDRESSING_AUTO] = "auto",
                                        [WP_ADDRESSING_PATH] = "path",
                                        [WP_ADDRESSING_VIRTUAL] = "virtual"};
    for (size_t i = 0; i < WP_COUNT(names); i++) {
        if (strcmp(either(text, "auto"), names[i]) == 0) {
            *addressing = (wp_addressing)i;
            return WP_OK;
        }
    }
    return WP_FAIL(error, WP_INVALID,
                   "The profile's addressing_style is \"%s\", but must be auto, path or virtual.",
                   text);
}

static wp_status read_timeout(const char *text, int64_t *timeout_ns, wp_error *error) {
    if (text && (wp_duration_parse(text, timeout_ns, NULL) != WP_OK || *timeout_ns <= 0)) {
        return WP_FAIL(error, WP_INVALID,
                       "WAYPOST_S3_TIMEOUT is \"%s\", but must be a duration such as 90s.", text);
    }
    return WP_OK;
}

static wp_status resolve(wp_s3_settings *settings, const wp_profiles *profiles, wp_error *error) {
    const char *region = either(variable("AWS_REGION"), variable("AWS_DEFAULT_REGION"));
    region = either(region, either(setting(settings, profiles, "region"), "us-east-1"));
    WP_TRY(wp_arena_keep(&settings->arena, region, &settings->region, error));
    WP_TRY(wp_arena_keep(&settings->arena, find_endpoint(settings, profiles),
                         &settings->endpoint_url, error));
    settings->service = find_service(settings, profiles);
    const char *bundle =
        either(variable("AWS_CA_BUNDLE"), setting(settings, profiles, "ca_bundle"));
    WP_TRY(keep_path(settings, &settings->ca_bundle, either(bundle, variable("SSL_CERT_FILE")),
                     error));
    WP_TRY(read_addressing(setting(settings, profiles, "s3.addressing_style"),
                           &settings->addressing, error));
    WP_TRY(read_count(setting(settings, profiles, "s3.max_concurrent_requests"),
                      "The profile's max_concurrent_requests", &settings->connections, error));
    WP_TRY(read_count(setting(settings, profiles, "max_attempts"), "The profile's max_attempts",
                      &settings->attempts, error));
    WP_TRY(
        read_count(variable("AWS_MAX_ATTEMPTS"), "AWS_MAX_ATTEMPTS", &settings->attempts, error));
    return read_timeout(variable("WAYPOST_S3_TIMEOUT"), &settings->timeout_ns, error);
}

wp_status wp_s3_settings_load(wp_s3_settings *settings, wp_error *error) {
    *settings = (wp_s3_settings){.attempts = DEFAULT_ATTEMPTS,
                                 .connections = DEFAULT_CONNECTIONS,
                                 .timeout_ns = DEFAULT_TIMEOUT_NS};
    WP_TRY(read_environment(settings, error));
    wp_profiles profiles = {0};
    wp_status status = wp_s3_settings_profiles(settings, &profiles, error);
    if (status == WP_OK) {
        status = resolve(settings, &profiles, error);
    }
    wp_profiles_free(&profiles);
    return status;
}

void wp_s3_settings_free(wp_s3_settings *settings) {
    wp_arena_free(&settings->arena);
}
