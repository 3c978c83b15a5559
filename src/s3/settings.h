/* What the environment and the profile files say about reaching S3. */
#ifndef WP_S3_SETTINGS_H
#define WP_S3_SETTINGS_H

#include "os/parallel.h"
#include "s3/address.h"
#include "s3/profile.h"

#include <time.h>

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
    char **environment; /* all of it, for the programs that fetch keys */
    const char *chain;  /* see wp_credentials_set_chain */

    const char *region;
    const char *endpoint_url;
    const char *service; /* how AWS's host names begin: "s3", or such as "s3-fips.dualstack" */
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

#define WP_RENEW_EARLY_SECONDS 300

typedef struct wp_credentials {
    char access_key[256];
    char secret_key[256];
    char session_token[8192]; /* empty if there is none */
    time_t expires;           /* 0 if unknown */
} wp_credentials;

/* From the environment, the profile's keys, its credential_process or the chain. The files are read
 * anew each time, so that rotated keys are picked up. `fresh` is as for wp_chain_ask. */
wp_status wp_credentials_find(const wp_s3_settings *settings, bool fresh, wp_progress *progress,
                              wp_credentials *credentials, wp_error *error);

/* Checks and copies keys. An error names them as `source`. */
wp_status wp_credentials_fill(wp_credentials *credentials, const char *access_key,
                              const char *secret_key, const char *session_token, const char *source,
                              wp_error *error);

/* Reads what a credential_process printed. An error quotes none of it. */
wp_status wp_credentials_parse(const char *text, size_t size, wp_credentials *credentials,
                               wp_error *error);

#endif
