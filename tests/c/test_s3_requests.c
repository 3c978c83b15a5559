/* Addresses, signatures and replies. Nothing here opens a socket. */
#include "support/test.h"

#include "s3/objects.h"

#include <stdio.h>
#include <string.h>

static void expect_signed(wp_unsigned_request request, const wp_credentials *credentials,
                          const char *expected_url, const char *signature) {
    const wp_endpoint endpoint = {.secure = true, .host = "runs.s3.eu-west-1.amazonaws.com"};
    request.endpoint = &endpoint;
    request.payload_hash = "UNSIGNED-PAYLOAD";
    request.region = "eu-west-1";
    request.time = 1893553445;
    wp_buffer url = {0};
    wp_buffer headers = {0};
    assert_ok(wp_sign(&request, credentials, &url, &headers, &test_error));
    assert_string_equal(url.data + strlen("https://") + strlen(endpoint.host), expected_url);
    assert_non_null(strstr(headers.data, signature));
    assert_null(strstr(headers.data, credentials->secret_key));
    wp_buffer_free(&url);
    wp_buffer_free(&headers);
}

static void signatures_match_botocore_whatever_the_order_given(void **state) {
    (void)state;
    const wp_field query[WP_MAX_FIELDS] = {{"uploadId", "a/b="}, {"partNumber", "2"}};
    const wp_field headers[WP_MAX_FIELDS] = {{"x-amz-copy-source-range", "bytes=0-9"},
                                             {"if-match", NULL},
                                             {"x-amz-copy-source", "/runs/old"}};
    expect_signed((wp_unsigned_request){"PUT", .key = "my run/caf\xc3\xa9+1", query, headers},
                  &(wp_credentials){"id", "secret", "token", 0},
                  "/my%20run/caf%C3%A9%2B1?partNumber=2&uploadId=a%2Fb%3D",
                  "Signature=31027eb2f43d50efea2593700595623020675fde26290741dc9f58cc18e42857\n");
}

static void a_secret_longer_than_a_block_signs_as_in_botocore(void **state) {
    (void)state;
    const wp_field query[WP_MAX_FIELDS] = {{"uploads", ""}, {"prefix", "a b/"}};
    const wp_field headers[WP_MAX_FIELDS] = {0};
    wp_credentials credentials = {.access_key = "id"};
    memset(credentials.secret_key, 's', 100);
    expect_signed((wp_unsigned_request){"GET", .query = query, headers}, &credentials,
                  "/?prefix=a%20b%2F&uploads=",
                  "Signature=df7bc978f552e06c2d04b88fbeec857c5e47dba1e26fd75f8e7113998d970af3\n");
}

static void urls_split_into_bucket_and_prefix(void **state) {
    (void)state;
    wp_location location;
    assert_ok(wp_location_parse("s3://runs/a b/%20c//", &location, &test_error));
    assert_string_equal(location.bucket, "runs");
    assert_string_equal(location.prefix, "a b/%20c/");
    assert_string_equal(location.url, "s3://runs/a b/%20c");
    assert_ok(wp_location_parse("S3://runs/", &location, &test_error));
    assert_string_equal(location.prefix, "");
    assert_string_equal(location.url, "s3://runs");
}

static void bad_urls_are_refused_without_quoting_secrets(void **state) {
    (void)state;
    wp_location location;
    char too_long[1100];
    (void)snprintf(too_long, sizeof too_long, "s3://runs/%01000d", 0);
    const char *const cases[][2] = {
        {"", "s3://bucket/prefix"},         {"gs://runs/a", "AWS_ENDPOINT_URL"},
        {"s3:///a", "bucket's name"},       {"s3://../a", "bucket's name"},
        {"s3://runs/a/../b", "\"..\""},     {"s3://runs/a//b", "empty"},
        {too_long, "longer than"},          {"s3://id:hunter2@runs/a", "not in the URL"},
        {"https://h/?sig=hunter2", "form"},
    };
    for (size_t i = 0; i < WP_COUNT(cases); i++) {
        assert_fails(wp_location_parse(cases[i][0], &location, &test_error), WP_INVALID,
                     cases[i][1]);
        assert_null(strstr(test_error.message, "hunter2"));
    }
}

static void endpoints_follow_the_region_the_bucket_and_the_style(void **state) {
    (void)state;
    static const struct {
        const char *custom, *region, *bucket;
        wp_addressing addressing;
        const char *expected;
    } cases[] = {
        {NULL, "eu-west-1", "runs", WP_ADDRESSING_AUTO, "https://runs.s3.eu-west-1.amazonaws.com"},
        {NULL, "us-east-1", "a.b", WP_ADDRESSING_AUTO, "https://s3.us-east-1.amazonaws.com/a.b"},
        {NULL, "us-east-1", "Old", WP_ADDRESSING_AUTO, "https://s3.us-east-1.amazonaws.com/Old"},
        {NULL, "us-east-1", "runs", WP_ADDRESSING_PATH, "https://s3.us-east-1.amazonaws.com/runs"},
        {NULL, "cn-north-1", "runs", WP_ADDRESSING_AUTO,
         "https://runs.s3.cn-north-1.amazonaws.com.cn"},
        {"http://[::1]:9000/", "auto", "runs", WP_ADDRESSING_AUTO, "http://[::1]:9000/runs"},
        {"https://s.test:443/s3", "auto", "runs", WP_ADDRESSING_AUTO, "https://s.test/s3/runs"},
        {"https://s.test", "auto", "runs", WP_ADDRESSING_VIRTUAL, "https://runs.s.test"},
    };
    for (size_t i = 0; i < WP_COUNT(cases); i++) {
        wp_endpoint endpoint;
        char url[1400];
        assert_ok(wp_endpoint_resolve(cases[i].custom, "s3", cases[i].region, cases[i].bucket,
                                      cases[i].addressing, &endpoint, &test_error));
        (void)snprintf(url, sizeof url, "%s://%s%s", endpoint.secure ? "https" : "http",
                       endpoint.host, endpoint.path);
        assert_string_equal(url, cases[i].expected);
    }
}

static void bad_endpoints_and_regions_are_refused(void **state) {
    (void)state;
    wp_endpoint endpoint;
    const char *const urls[] = {"localhost:9000", "file:///a", "http://", "http://id:hunter2@h"};
    for (size_t i = 0; i < WP_COUNT(urls); i++) {
        assert_fails(wp_endpoint_resolve(urls[i], "s3", "auto", "runs", 0, &endpoint, &test_error),
                     WP_INVALID, "AWS_ENDPOINT_URL");
        assert_null(strstr(test_error.message, "hunter2"));
    }
    assert_fails(wp_endpoint_resolve(NULL, "s3", "other.test/", "runs", 0, &endpoint, &test_error),
                 WP_INVALID, "not a region");
}

static void parts_stay_within_the_limits_of_s3(void **state) {
    (void)state;
    const uint64_t largest = WP_S3_MAX_PARTS * WP_S3_MAX_PART_BYTES;
    const uint64_t sizes[] = {0, 1, 160000 * WP_MIB, 160000 * WP_MIB + 1, 5000 * WP_GIB, largest};
    for (size_t i = 0; i < WP_COUNT(sizes); i++) {
        uint64_t part_bytes = wp_upload_part_bytes(sizes[i]);
        assert_in_range(part_bytes, WP_S3_MIN_PART_BYTES, WP_S3_MAX_PART_BYTES);
        assert_true(part_bytes * WP_S3_MAX_PARTS >= sizes[i]);
    }
    assert_int_equal(wp_upload_part_bytes(largest + 1), 0);
}

static wp_arena parsed;

static const wp_xml *root_of(const char *text, size_t size, const char *name) {
    const wp_xml *document = NULL;
    wp_arena_free(&parsed);
    assert_ok(
        wp_xml_parse(&(wp_buffer){(char *)text, .size = size}, &parsed, &document, &test_error));
    return wp_xml_child(document, name);
}

static void xml_finds_children_but_not_grandchildren(void **state) {
    (void)state;
    const char *text =
        " \n<?xml version='1.0'?><!-- <R> --><R a=\"/>\"><Owner><Key>no</Key></Owner>"
        "<Keys>no</Keys><Empty /><Key>&lt;&#34;&#xe9;<![CDATA[<&]]></Key></R>";
    const wp_xml *root = root_of(text, strlen(text), "R");
    assert_string_equal(wp_xml_text(root, "Key"), "<\"\xc3\xa9<&");
    assert_string_equal(wp_xml_text(root, "Empty"), "");
    assert_string_equal(wp_xml_text(root, "Owner"), "");
}

static void xml_that_is_cut_short_anywhere_has_no_root(void **state) {
    (void)state;
    const char *text = "<?xml version='1.0'?><R><A>1</A><R></R></R>";
    for (size_t size = 0; size < strlen(text); size++) {
        assert_null(root_of(text, size, "R"));
    }
    assert_non_null(root_of(text, strlen(text), "R"));
}

static wp_status parse_page(const char *text, bool uploads, wp_objects *objects,
                            wp_page_marks *next) {
    const wp_xml *page =
        root_of(text, strlen(text), uploads ? "ListMultipartUploadsResult" : "ListBucketResult");
    return wp_objects_add_page(page, uploads, "my run/", objects, next, &test_error);
}

static void listings_decode_keys_only_if_the_server_encoded_them(void **state) {
    (void)state;
    wp_objects objects = {0};
    wp_page_marks next = {0};
    assert_ok(parse_page("<ListBucketResult><Contents><Key>my+run/%C3%A9%2B</Key><Size>5</Size>"
                         "</Contents><Contents><Key>my+runs/a</Key><Size>1</Size></Contents>"
                         "<IsTruncated>true</IsTruncated><EncodingType>url</EncodingType>"
                         "<NextContinuationToken>a+b=</NextContinuationToken></ListBucketResult>",
                         false, &objects, &next));
    assert_string_equal(next.first, "a+b=");
    assert_ok(parse_page("<ListBucketResult><Contents><Key>my run/a+%41</Key><Size>0</Size>"
                         "</Contents></ListBucketResult>",
                         false, &objects, &next));
    assert_null(next.first);
    assert_ok(parse_page("<ListMultipartUploadsResult><EncodingType>url</EncodingType><Upload>"
                         "<Key>my+run/u</Key><UploadId>7</UploadId></Upload><IsTruncated>true"
                         "</IsTruncated><NextKeyMarker>my+run/u</NextKeyMarker>"
                         "<NextUploadIdMarker>7</NextUploadIdMarker></ListMultipartUploadsResult>",
                         true, &objects, &next));
    assert_string_equal(next.first, "my run/u");
    assert_string_equal(next.second, "7");
    assert_int_equal(objects.count, 3);
    assert_string_equal(objects.items[0].name, "\xc3\xa9+");
    assert_int_equal(objects.items[0].size_bytes, 5);
    assert_string_equal(objects.items[1].name, "a+%41");
    assert_string_equal(objects.items[2].tag, "7");
    wp_objects_free(&objects);
}

static void a_malformed_listing_is_never_taken_for_a_short_one(void **state) {
    (void)state;
    const char *const pages[] = {
        "<ListBucketResult><IsTruncated>true</IsTruncated></ListBucketResult>",
        "<ListBucketResult><Contents><Size>1</Size></Contents></ListBucketResult>",
        "<ListBucketResult><Contents><Key>my run/a</Key><Size>-1</Size></Contents>"
        "</ListBucketResult>",
        "<ListBucketResult><Contents><Key>my run/a</Key><Size>1</Size><ETag>a&#10;b: c</ETag>"
        "</Contents></ListBucketResult>",
    };
    for (size_t i = 0; i < WP_COUNT(pages); i++) {
        wp_objects objects = {0};
        assert_fails(parse_page(pages[i], false, &objects, &(wp_page_marks){0}), WP_STORAGE,
                     "malformed");
        wp_objects_free(&objects);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(signatures_match_botocore_whatever_the_order_given),
        cmocka_unit_test(a_secret_longer_than_a_block_signs_as_in_botocore),
        cmocka_unit_test(urls_split_into_bucket_and_prefix),
        cmocka_unit_test(bad_urls_are_refused_without_quoting_secrets),
        cmocka_unit_test(endpoints_follow_the_region_the_bucket_and_the_style),
        cmocka_unit_test(bad_endpoints_and_regions_are_refused),
        cmocka_unit_test(parts_stay_within_the_limits_of_s3),
        cmocka_unit_test(xml_finds_children_but_not_grandchildren),
        cmocka_unit_test(xml_that_is_cut_short_anywhere_has_no_root),
        cmocka_unit_test(listings_decode_keys_only_if_the_server_encoded_them),
        cmocka_unit_test(a_malformed_listing_is_never_taken_for_a_short_one),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
