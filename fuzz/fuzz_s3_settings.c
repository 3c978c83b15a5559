/* What configures a mirror: profile files, a credential_process's output, and URLs. */
#include "support.h"

#include "s3/settings.h"

#include <string.h>

static void read_profiles(const wp_buffer *text, bool is_config) {
    wp_profiles profiles = {0};
    wp_error error = {0};
    fuzz_check_error(
        wp_profiles_parse(&profiles, text->data, text->size, is_config, "file", &error), &error);
    const char *value = wp_profiles_get(&profiles, "profile", "default", "s3.addressing_style");
    FUZZ_REQUIRE(!value || (wp_profiles_has(&profiles, "default") && strstr(text->data, value)));
    wp_profiles_free(&profiles);
}

static void read_credentials(const wp_buffer *text) {
    wp_credentials found;
    wp_error error = {0};
    wp_status status = wp_credentials_parse(text->data, text->size, &found, &error);
    fuzz_check_error(status, &error);
    FUZZ_REQUIRE(status != WP_OK ||
                 (!strpbrk(found.access_key, "\r\n") && !strpbrk(found.session_token, "\r\n")));
}

static void read_urls(const char *text) {
    wp_location location;
    wp_endpoint endpoint;
    if (wp_location_parse(text, &location, NULL) == WP_OK) {
        FUZZ_REQUIRE(!strstr(location.prefix, "/../") && !strstr(location.prefix, "//"));
    }
    if (wp_endpoint_resolve(text, "s3", "auto", "runs", WP_ADDRESSING_AUTO, &endpoint, NULL) ==
        WP_OK) {
        FUZZ_REQUIRE(!strpbrk(endpoint.host, "/@?#\r\n") && strstr(endpoint.path, "/runs"));
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    wp_buffer text = {0};
    wp_buffer_add(&text, data, size);
    FUZZ_REQUIRE(text.data != NULL);
    read_profiles(&text, true);
    read_profiles(&text, false);
    read_credentials(&text);
    read_urls(text.data);
    wp_buffer_free(&text);
    return 0;
}
