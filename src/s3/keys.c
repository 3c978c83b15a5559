/* Keys from text that another party wrote. No I/O. */
#include "s3/settings.h"

#include "base/error.h"

#include <jansson.h>
#include <string.h>

/* The values go into HTTP headers, where a line break would start another one. */
static bool copy_value(char *field, size_t capacity, const char *value) {
    size_t size = strlen(value);
    while (size && strchr(" \r\n", value[size - 1])) {
        size--;
    }
    for (size_t i = 0; i < size; i++) {
        if ((unsigned char)value[i] < ' ') {
            return false;
        }
    }
    if (size >= capacity) {
        return false;
    }
    memcpy(field, value, size);
    field[size] = '\0';
    return true;
}

wp_status wp_credentials_fill(wp_credentials *credentials, const char *access_key,
                              const char *secret_key, const char *session_token, const char *source,
                              wp_error *error) {
    *credentials = (wp_credentials){0};
    if (!access_key || !secret_key) {
        return WP_FAIL(error, WP_INVALID, "%s has no %s.", source,
                       access_key ? "secret access key" : "access key ID");
    }
    if (!copy_value(credentials->access_key, sizeof credentials->access_key, access_key) ||
        !copy_value(credentials->secret_key, sizeof credentials->secret_key, secret_key) ||
        !copy_value(credentials->session_token, sizeof credentials->session_token,
                    session_token ? session_token : "")) {
        return WP_FAIL(error, WP_INVALID,
                       "%s has a key or token that is too long or holds a control character.",
                       source);
    }
    return WP_OK;
}

/* RFC 3339, such as "2030-01-02T03:04:05.678+01:00". With no zone, it is UTC. */
static bool parse_time(const char *text, time_t *seconds) {
    struct tm parts = {0};
    const char *rest = strptime(text, "%Y-%m-%dT%H:%M:%S", &parts);
    if (rest && *rest == '.') {
        rest += 1 + strspn(rest + 1, "0123456789");
    }
    if (rest && *rest) {
        rest = strptime(rest, "%z", &parts);
    }
    if (!rest || *rest) {
        return false;
    }
    long offset = parts.tm_gmtoff;
    *seconds = timegm(&parts) - offset;
    return true;
}

static const char *member(const json_t *object, const char *name) {
    return json_string_value(json_object_get(object, name));
}

wp_status wp_credentials_parse(const char *text, size_t size, wp_credentials *credentials,
                               wp_error *error) {
    wp_status status = WP_OK;
    json_t *reply = json_loadb(text, size, 0, NULL);
    if (json_integer_value(json_object_get(reply, "Version")) != 1) {
        WP_CHECK(WP_FAIL(error, WP_INVALID, "Its output is not JSON with \"Version\": 1."));
    }
    WP_CHECK(wp_credentials_fill(credentials, member(reply, "AccessKeyId"),
                                 member(reply, "SecretAccessKey"), member(reply, "SessionToken"),
                                 "Its output", error));
    const char *expiration = member(reply, "Expiration");
    if (expiration && !parse_time(expiration, &credentials->expires)) {
        WP_CHECK(WP_FAIL(error, WP_INVALID, "Its \"Expiration\" is not an RFC 3339 time."));
    }
done:
    json_decref(reply);
    return status;
}
