/* AWS's config and credentials files. No I/O. */
#ifndef WP_S3_PROFILE_H
#define WP_S3_PROFILE_H

#include "base/buffer.h"
#include "base/kernels.h"

/* Starts as {0}. */
typedef struct wp_profiles {
    struct wp_profile_entry *entries;
    size_t count;
    size_t capacity;
    wp_hash text_hash; /* of all that was parsed */
    wp_arena arena;
} wp_profiles;

/* Adds a file's settings, which override earlier ones. In a config file a section is "[profile a]"
 * or "[services a]", and in a credentials file it is "[a]". An error gives the line's number, but
 * never its text, which may be a secret. */
wp_status wp_profiles_parse(wp_profiles *profiles, const char *text, size_t size, bool is_config,
                            const char *path, wp_error *error);

/* `kind` is "profile" or "services". A setting indented under "s3 =" is named "s3.name". An empty
 * value gives NULL, as a missing one does. */
const char *wp_profiles_get(const wp_profiles *profiles, const char *kind, const char *section,
                            const char *name);
bool wp_profiles_has(const wp_profiles *profiles, const char *profile);

void wp_profiles_free(wp_profiles *profiles);

#endif
