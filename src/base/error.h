/* Building wp_error values. Every function accepts a NULL error. */
#ifndef WP_BASE_ERROR_H
#define WP_BASE_ERROR_H

#include "waypost.h"

#include <errno.h>

/* For functions with nothing to clean up. */
#define WP_TRY(call)                                                                               \
    do {                                                                                           \
        wp_status wp_try_status = (call);                                                          \
        if (wp_try_status != WP_OK) {                                                              \
            return wp_try_status;                                                                  \
        }                                                                                          \
    } while (0)

/* For functions with a `status` variable and a `done` label. */
#define WP_CHECK(call)                                                                             \
    do {                                                                                           \
        status = (call);                                                                           \
        if (status != WP_OK) {                                                                     \
            goto done;                                                                             \
        }                                                                                          \
    } while (0)

/* A macro, so that static analysis sees that the result is never WP_OK. */
#define WP_FAIL(error, status, ...) (wp_error_set(error, status, __VA_ARGS__), (status))

#define WP_OUT_OF_MEMORY(error) WP_FAIL(error, WP_NO_MEMORY, "Out of memory.")

/* "Could not <action> <path>: <cause>." ENOENT and ENOTDIR give WP_NOT_FOUND, the rest WP_STORAGE.
 */
#define WP_FAIL_SYSTEM(error, number, action, path)                                                \
    (wp_error_system(error, number, action, path) == WP_NOT_FOUND ? WP_NOT_FOUND : WP_STORAGE)

wp_status wp_error_system(wp_error *error, int number, const char *action, const char *path);

/* Whether what was to be read is in cold storage, and has to be restored first. */
static inline bool wp_error_is_archived(const wp_error *error) {
    return error && error->status == WP_STORAGE && error->system_error == ENOMEDIUM;
}

/* Whether the store works but will not do this to this file, as under a lock or a policy. */
static inline bool wp_error_is_refusal(const wp_error *error) {
    return wp_error_is_archived(error) ||
           (error && error->status == WP_STORAGE &&
            (error->system_error == EPERM || error->system_error == EACCES));
}

/* Add words around a message that is already set. */
void wp_error_prepend(wp_error *error, const char *format, ...)
    __attribute__((format(printf, 2, 3)));
void wp_error_append(wp_error *error, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* Copies `from` and returns its status. */
wp_status wp_error_copy(wp_error *error, const wp_error *from);

/* Copies a caller's option struct over `known_bytes` of zeros, so that a caller built against an
 * older header gets defaults. Fields that only a newer library knows must be zero. */
wp_status wp_options_copy(void *known, size_t known_bytes, const void *given, const char *type,
                          wp_error *error);

#endif
