/* The command of wp_credentials_set_chain, which knows the sources that Waypost does not. */
#ifndef WP_S3_CHAIN_H
#define WP_S3_CHAIN_H

#include "s3/settings.h"

/* WP_NOT_FOUND if it finds no keys. Unless `fresh`, it may give keys that it found earlier in this
 * process under the same settings, so that a listing in a loop does not assume a role each time. */
wp_status wp_chain_ask(const wp_s3_settings *settings, const wp_profiles *profiles, bool fresh,
                       wp_progress *progress, wp_credentials *credentials, wp_error *error);

#endif
