#include "base/error.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

const char *wp_version(void) {
    return WP_VERSION;
}

/* A message may quote a URL: the user's, or one from a store's own error. */
static void hide_secrets(char *message) {
    for (char *host = message; (host = strstr(host, "://"));) {
        host += strlen("://");
        char *end = host + strcspn(host, " '\"");
        char *colon = host + strcspn(host, ":/ ");
        char *at = memrchr(host, '@', strcspn(host, "/ "));
        char *query = memchr(host, '?', (size_t)(end - host));
        if (at && colon < at) {
            memset(colon + 1, '*', (size_t)(at - colon - 1));
        }
        if (query && memchr(query, '=', (size_t)(end - query))) {
            memset(query + 1, '*', (size_t)(end - query - 1));
        }
    }
}

wp_status wp_error_set(wp_error *error, wp_status status, const char *format, ...) {
    if (error) {
        va_list arguments;
        va_start(arguments, format);
        (void)vsnprintf(error->message, sizeof error->message, format, arguments);
        va_end(arguments);
        hide_secrets(error->message);
        error->status = status;
        error->system_error = 0;
    }
    return status;
}

wp_status wp_error_system(wp_error *error, int number, const char *action, const char *path) {
    wp_status status = number == ENOENT || number == ENOTDIR ? WP_NOT_FOUND : WP_STORAGE;
    if (error) {
        char cause[128];
        wp_error_set(error, status, "Could not %s %s: %s.", action, path,
                     strerror_r(number, cause, sizeof cause));
        error->system_error = number;
    }
    return status;
}

void wp_error_prepend(wp_error *error, const char *format, ...) {
    if (!error) {
        return;
    }
    char rest[sizeof error->message];
    memcpy(rest, error->message, sizeof rest);
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(error->message, sizeof error->message, format, arguments);
    va_end(arguments);
    wp_error_append(error, "%s", rest);
}

void wp_error_append(wp_error *error, const char *format, ...) {
    if (!error) {
        return;
    }
    size_t used = strlen(error->message);
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(error->message + used, sizeof error->message - used, format, arguments);
    va_end(arguments);
}

wp_status wp_error_copy(wp_error *error, const wp_error *from) {
    if (error && error != from) {
        *error = *from;
    }
    return from->status;
}

wp_status wp_options_copy(void *known, size_t known_bytes, const void *given, const char *type,
                          wp_error *error) {
    memset(known, 0, known_bytes);
    if (given) {
        size_t given_bytes = *(const size_t *)given;
        if (given_bytes < sizeof(size_t)) {
            return WP_FAIL(error, WP_INVALID, "Set struct_size to sizeof(%s).", type);
        }
        for (size_t i = known_bytes; i < given_bytes; i++) {
            if (((const unsigned char *)given)[i]) {
                return WP_FAIL(error, WP_INVALID,
                               "This %s sets an option that Waypost %s does not have. Upgrade it.",
                               type, WP_VERSION);
            }
        }
        memcpy(known, given, given_bytes < known_bytes ? given_bytes : known_bytes);
    }
    *(size_t *)known = known_bytes;
    return WP_OK;
}
