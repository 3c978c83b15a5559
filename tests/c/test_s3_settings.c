/* Where settings and credentials come from. Nothing here opens a socket. */
#include "support/test.h"

#include "base/checked.h"
#include "s3/client.h"
#include "s3/settings.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static wp_s3_settings settings;
static wp_credentials found;

static int enter(void **state) {
    int result = scratch_enter(state);
    clearenv();
    setenv("HOME", ".", 1);
    setenv("PATH", "/usr/bin:/bin", 1);
    return result || wp_folder_create(".aws", NULL) != WP_OK;
}

static int leave(void **state) {
    wp_credentials_set_chain(NULL);
    wp_s3_settings_free(&settings);
    return scratch_leave(state);
}

static void write_text(const char *path, const char *text) {
    assert_ok(wp_path_remove(path, &test_error));
    assert_ok(wp_file_store(path, text, strlen(text), &test_error));
}

static wp_status load(void) {
    wp_s3_settings_free(&settings);
    return wp_s3_settings_load(&settings, &test_error);
}

static wp_status find(void) {
    assert_ok(load());
    return wp_credentials_find(&settings, false, NULL, &found, &test_error);
}

static void variables_override_the_profile(void **state) {
    (void)state;
    write_text(".aws/config", "[default]\nregion = eu-west-1\nendpoint_url = http://general\n"
                              "services = mine\nmax_attempts = 2\n"
                              "[services mine]\nsqs =\n  endpoint_url = http://queue\n"
                              "s3 =\n  endpoint_url = http://service\n");
    assert_ok(load());
    assert_string_equal(settings.region, "eu-west-1");
    assert_string_equal(settings.endpoint_url, "http://service");
    assert_int_equal(settings.attempts, 2);
    setenv("AWS_DEFAULT_REGION", "us-west-2", 1);
    setenv("AWS_ENDPOINT_URL", "http://all", 1);
    setenv("AWS_MAX_ATTEMPTS", "4", 1);
    assert_ok(load());
    assert_string_equal(settings.region, "us-west-2");
    assert_string_equal(settings.endpoint_url, "http://all");
    assert_int_equal(settings.attempts, 4);
    setenv("AWS_REGION", "ap-south-1", 1);
    setenv("AWS_ENDPOINT_URL_S3", "http://s3", 1);
    assert_ok(load());
    assert_string_equal(settings.region, "ap-south-1");
    assert_string_equal(settings.endpoint_url, "http://s3");
    setenv("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS", "True", 1);
    assert_ok(load());
    assert_null(settings.endpoint_url);
}

static void profiles_may_have_comments_quotes_nesting_and_crlf(void **state) {
    (void)state;
    write_text(".aws/config", "# mine\r\n[my lab]\r\nregion = wrong\r\n"
                              "[ profile  \"my lab\" ] ; here\r\n  Region=eu-north-1 \r\n  s3 =\r\n"
                              "    addressing_style = path\r\n    region = nested\r\n"
                              "  aws_access_key_id = old\r\n");
    write_text(".aws/credentials", "[my lab]\naws_access_key_id = id\n"
                                   "aws_secret_access_key = a=b#c\naws_session_token = token");
    setenv("AWS_PROFILE", "my lab", 1);
    assert_ok(find());
    assert_string_equal(settings.region, "eu-north-1");
    assert_int_equal(settings.addressing, WP_ADDRESSING_PATH);
    assert_string_equal(found.access_key, "id");
    assert_string_equal(found.secret_key, "a=b#c");
    assert_string_equal(found.session_token, "token");

    setenv("AWS_ACCESS_KEY_ID", "other", 1);
    assert_fails(find(), WP_INVALID, "no secret access key");
    setenv("AWS_SECRET_ACCESS_KEY", "secret\n", 1);
    assert_ok(find());
    assert_string_equal(found.secret_key, "secret");
    assert_string_equal(found.session_token, "");
    setenv("AWS_SESSION_TOKEN", "a\nx-other: b", 1);
    assert_fails(find(), WP_INVALID, "control character");
}

static void mistakes_in_settings_are_named(void **state) {
    (void)state;
    setenv("AWS_PROFILE", "absent", 1);
    assert_fails(load(), WP_INVALID, "\"absent\" is in neither");
    unsetenv("AWS_PROFILE");
    setenv("WAYPOST_S3_TIMEOUT", "soon", 1);
    assert_fails(load(), WP_INVALID, "WAYPOST_S3_TIMEOUT");
    setenv("AWS_MAX_ATTEMPTS", "0", 1);
    assert_fails(load(), WP_INVALID, "AWS_MAX_ATTEMPTS");
    write_text(".aws/credentials", "[default]\n\nhunter2\n");
    assert_fails(load(), WP_INVALID, "Line 3 of");
    assert_null(strstr(test_error.message, "hunter2"));
}

static void missing_credentials_and_roles_get_advice(void **state) {
    (void)state;
    setenv("AWS_SHARED_CREDENTIALS_FILE", "/dev/null", 1);
    assert_fails(find(), WP_INVALID, "Set AWS_ACCESS_KEY_ID");
    write_text(".aws/config", "[default]\nrole_arn = arn\naws_access_key_id = id\n"
                              "aws_secret_access_key = secret\n");
    assert_fails(find(), WP_INVALID, "export-credentials");
}

static void fips_and_dual_stack_choose_the_hosts_that_botocore_does(void **state) {
    (void)state;
    wp_endpoint endpoint;
    write_text(".aws/config", "[default]\nuse_dualstack_endpoint = true\n");
    setenv("AWS_USE_FIPS_ENDPOINT", "True", 1);
    assert_ok(load());
    assert_ok(wp_endpoint_resolve(NULL, settings.service, "us-east-2", "runs", settings.addressing,
                                  &endpoint, &test_error));
    assert_string_equal(endpoint.host, "runs.s3-fips.dualstack.us-east-2.amazonaws.com");
}

static void conditions_are_not_trusted_at_google(void **state) {
    (void)state;
    for (int google = 0; google < 2; google++) {
        wp_s3 *s3 = NULL;
        setenv("AWS_ENDPOINT_URL", google ? "https://storage.googleapis.com" : "", 1);
        assert_ok(wp_s3_open("s3://runs", NULL, NULL, &s3, &test_error));
        assert_int_equal(wp_s3_lacks_conditions(s3), google);
        wp_s3_close(s3);
    }
}

static void a_chain_serves_roles_and_says_why_it_fails(void **state) {
    (void)state;
    wp_credentials_set_chain("cat \"$AWS_PROFILE\"; test -e works");
    setenv("AWS_DEFAULT_PROFILE", "role", 1);
    write_text(".aws/config", "[profile role]\nrole_arn = arn\n");
    write_text("role", "Sign on again.\nhunter2");
    assert_fails(find(), WP_STORAGE, "Sign on again.");
    assert_null(strstr(test_error.message, "hunter2"));
    write_text("works", "");
    write_text("role", "{\"Version\": 1, \"AccessKeyId\": \"id\", \"SecretAccessKey\": \"s\"}");
    assert_ok(find());
    assert_string_equal(found.access_key, "id");
}

static void a_credential_process_supplies_keys_and_their_expiry(void **state) {
    (void)state;
    write_text(".aws/config", "[default]\ncredential_process = cat \"my keys\"\n");
    write_text("my keys", "{\"Version\": 1, \"AccessKeyId\": \"id\", \"SecretAccessKey\": \"s\","
                          "\"SessionToken\": \"t\","
                          "\"Expiration\": \"2030-01-02T04:04:05.25+01:00\"}");
    assert_ok(find());
    assert_string_equal(found.session_token, "t");
    assert_int_equal(found.expires, 1893553445);
}

static void a_failing_credential_process_is_never_quoted(void **state) {
    (void)state;
    const char *const cases[][2] = {
        {"[default]\ncredential_process = echo hunter2; exit 3", "status 3"},
        {"[default]\ncredential_process = echo '{\"hunter2'", "not JSON"},
        {"[default]\ncredential_process = exec yes hunter2", "far more"},
    };
    for (size_t i = 0; i < WP_COUNT(cases); i++) {
        write_text(".aws/config", cases[i][0]);
        assert_int_not_equal(find(), WP_OK);
        assert_non_null(strstr(test_error.message, cases[i][1]));
        assert_null(strstr(test_error.message, "hunter2"));
    }
}

static bool refuse(void *context, uint64_t done_bytes, uint64_t total_bytes) {
    (void)context;
    (void)done_bytes;
    (void)total_bytes;
    return false;
}

static void a_credential_process_that_hangs_can_be_interrupted(void **state) {
    (void)state;
    write_text(".aws/config", "[default]\ncredential_process = exec sleep 1000\n");
    assert_ok(load());
    assert_fails(wp_credentials_find(&settings, false,
                                     &(wp_progress){.io = &(wp_io){.progress = refuse}}, &found,
                                     &test_error),
                 WP_CANCELLED, "Interrupted");
}

static void certificates_are_found_when_libcurl_was_built_elsewhere(void **state) {
    (void)state;
    assert_int_equal(access(wp_http_system_bundle("another/distribution.crt"), R_OK), 0);
    write_text("here.crt", "");
    assert_string_equal(wp_http_system_bundle("here.crt"), "here.crt");
}

#define test_at_home(test) cmocka_unit_test_setup_teardown(test, enter, leave)

int main(void) {
    const struct CMUnitTest tests[] = {
        test_at_home(variables_override_the_profile),
        test_at_home(profiles_may_have_comments_quotes_nesting_and_crlf),
        test_at_home(mistakes_in_settings_are_named),
        test_at_home(missing_credentials_and_roles_get_advice),
        test_at_home(fips_and_dual_stack_choose_the_hosts_that_botocore_does),
        test_at_home(conditions_are_not_trusted_at_google),
        test_at_home(a_chain_serves_roles_and_says_why_it_fails),
        test_at_home(a_credential_process_supplies_keys_and_their_expiry),
        test_at_home(a_failing_credential_process_is_never_quoted),
        test_at_home(a_credential_process_that_hangs_can_be_interrupted),
        test_at_home(certificates_are_found_when_libcurl_was_built_elsewhere),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
