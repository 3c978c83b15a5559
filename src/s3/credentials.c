/* Finding the keys that sign requests. Only another program asks the network for them. */
#include "s3/settings.h"

#include "base/error.h"
#include "s3/chain.h"
#include "s3/process.h"

#include <string.h>

#define RECIPE "credential_process = env -u AWS_PROFILE aws configure export-credentials"

static wp_status run_process(const wp_s3_settings *settings, const char *command,
                             wp_progress *progress, wp_credentials *credentials, wp_error *error) {
    wp_status status = WP_OK;
    wp_buffer output = {0};
    int exit_status = 0;
    WP_CHECK(
        wp_process_run(command, settings->environment, progress, &output, &exit_status, error));
    if (exit_status != 0) {
        WP_CHECK(WP_FAIL(error, WP_STORAGE, "It ended with status %d. Run it by hand to see why.",
                         exit_status));
    }
    WP_CHECK(wp_credentials_parse(wp_buffer_string(&output), output.size, credentials, error));
done:
    if (status != WP_OK && status != WP_CANCELLED) {
        wp_error_prepend(error, "The credential_process of the AWS profile \"%s\" failed. ",
                         settings->profile);
    }
    wp_buffer_free(&output);
    return status;
}

/* Given a profile by name, the AWS command line passes over a web identity, and so would sign as
 * the machine and not as the job. It also demands that the profile exist. */
static wp_status check_export(const wp_s3_settings *settings, const wp_profiles *profiles,
                              const char *command, wp_error *error) {
    if (strcmp(command, "aws configure export-credentials --profile default") != 0 ||
        (!settings->has_web_identity && wp_profiles_has(profiles, "default"))) {
        return WP_OK;
    }
    return WP_FAIL(error, WP_INVALID,
                   "The credential_process of the AWS profile \"%s\" has \"--profile default\", "
                   "which %s. Write \"" RECIPE "\".",
                   settings->profile,
                   settings->has_web_identity ? "would pass over the role in AWS_ROLE_ARN"
                                              : "does not exist");
}

static wp_status advise(const wp_s3_settings *settings, bool has_role, wp_error *error) {
    wp_error_set(error, WP_INVALID,
                 has_role ? "The AWS profile \"%s\" needs a role or a sign-on."
                          : "No AWS credentials were found for the profile \"%s\".",
                 settings->profile);
    if (!has_role) {
        wp_error_append(error,
                        " Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or give it keys in %s.",
                        settings->credentials_path);
    }
    if (!settings->chain) {
        wp_error_append(error,
                        " For a role, add a profile with \"" RECIPE "%s%s\" to %s, and set "
                        "AWS_PROFILE to it. From Python, installing botocore is enough.",
                        settings->profile_named ? " --profile " : "",
                        settings->profile_named ? settings->profile : "", settings->config_path);
    }
    return WP_INVALID;
}

static bool signs_on(const wp_profiles *profiles, const char *name) {
    return wp_profiles_get(profiles, "profile", name, "sso_account_id") ||
           wp_profiles_get(profiles, "profile", name, "login_session");
}

static wp_status from_profile(const wp_s3_settings *settings, const wp_profiles *profiles,
                              bool fresh, wp_progress *progress, wp_credentials *credentials,
                              wp_error *error) {
    const char *name = settings->profile;
    const char *access_key = wp_profiles_get(profiles, "profile", name, "aws_access_key_id");
    const char *secret_key = wp_profiles_get(profiles, "profile", name, "aws_secret_access_key");
    const char *command = wp_profiles_get(profiles, "profile", name, "credential_process");
    bool has_keys = access_key || secret_key;
    /* Keys beside a role are only the means to assume it, so they must not sign in its place. */
    bool assumes = wp_profiles_get(profiles, "profile", name, "role_arn") != NULL;
    bool has_role = assumes || settings->has_web_identity || signs_on(profiles, name);
    /* Unless keys or a process are the only source, the chain knows which comes first. */
    if (settings->chain && (has_role || has_keys == (command != NULL))) {
        wp_status status = wp_chain_ask(settings, profiles, fresh, progress, credentials, error);
        return status == WP_NOT_FOUND ? advise(settings, false, error) : status;
    }
    if (!assumes && has_keys) {
        return wp_credentials_fill(credentials, access_key, secret_key,
                                   wp_profiles_get(profiles, "profile", name, "aws_session_token"),
                                   "The AWS profile", error);
    }
    if (!assumes && command) {
        WP_TRY(check_export(settings, profiles, command, error));
        return run_process(settings, command, progress, credentials, error);
    }
    return advise(settings, has_role, error);
}

wp_status wp_credentials_find(const wp_s3_settings *settings, bool fresh, wp_progress *progress,
                              wp_credentials *credentials, wp_error *error) {
    if (settings->access_key || settings->secret_key) {
        return wp_credentials_fill(
            credentials, settings->access_key, settings->secret_key, settings->session_token,
            "The environment (AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY)", error);
    }
    wp_profiles profiles = {0};
    wp_status status = wp_s3_settings_profiles(settings, &profiles, error);
    if (status == WP_OK) {
        status = from_profile(settings, &profiles, fresh, progress, credentials, error);
    }
    wp_profiles_free(&profiles);
    return status;
}
