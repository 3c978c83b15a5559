/* Finding the keys that sign requests. No network address is ever asked for them. */
#ifndef WP_S3_CREDENTIALS_H
#define WP_S3_CREDENTIALS_H

#include "os/parallel.h"
#include "s3/settings.h"

#include <time.h>

typedef struct wp_credentials {
    char access_key[256];
    char secret_key[256];
    char session_token[8192]; /* empty if there is none */
    time_t expires;           /* 0 if unknown */
} wp_credentials;

/* From the environment, else the profile's keys, else the profile's credential_process. The files
 * are read anew each time, so that keys which another program rotates are picked up. */
wp_status wp_credentials_find(const wp_s3_settings *settings, wp_progress *progress,
                              wp_credentials *credentials, wp_error *error);

/* Reads what a credential_process printed. An error quotes none of it. */
wp_status wp_credentials_parse(const char *text, size_t size, wp_credentials *credentials,
                               wp_error *error);

#endif
