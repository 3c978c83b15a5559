/* What the environment and the profile files say about reaching S3. */
#ifndef WP_S3_SETTINGS_H
#define WP_S3_SETTINGS_H

#include "s3/address.h"
#include "s3/profile.h"

/* A copy, taken once, because background threads must not read an environment that the program may
 * be changing. What is not set is NULL. */
typedef struct wp_s3_settings {
    const char *profile;
    bool profile_named; /* by a variable, so that it has to exist */
    const char *config_path;
    const char *credentials_path;

    const char *access_key; /* these three from the environment */
    const char *secret_key;
    const char *session_token;
    bool has_web_identity;

    const char *region;
    const char *endpoint_url;
    wp_addressing addressing;
    const char *ca_bundle;
    int attempts;
    int connections;
    int64_t timeout_ns; /* how long a request may go without moving a byte */

    wp_arena arena;
} wp_s3_settings;

/* Free `settings` whatever the result. */
wp_status wp_s3_settings_load(wp_s3_settings *settings, wp_error *error);
void wp_s3_settings_free(wp_s3_settings *settings);

/* Reads both files as they are now. Free `profiles` whatever the result. */
wp_status wp_s3_settings_profiles(const wp_s3_settings *settings, wp_profiles *profiles,
                                  wp_error *error);

#endif
