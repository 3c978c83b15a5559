#include "base/checked.h"
#include "support/test.h"

#include <string.h>

#define SECOND WP_SECOND_NS

static void durations_read_as_people_type_them(void **state) {
    (void)state;
    static const struct {
        const char *text;
        int64_t ns;
    } cases[] = {
        {"90s", 90 * SECOND},
        {"10 min", 600 * SECOND},
        {"2h", 7200 * SECOND},
        {"1.5H", 5400 * SECOND},
        {"1h30m", 5400 * SECOND},
        {" 1 Hour 30 minutes\n", 5400 * SECOND},
        {"45", 45 * SECOND},
        {"0.1", SECOND / 10},
        {".25s", SECOND / 4},
        {"250ms", SECOND / 4},
        {"3\xc2\xb5s", 3000},
        {"1w1d", 8 * 86400 * SECOND},
        {"0", 0},
        {"0.333333333333333333333333333333m", 20 * SECOND},
        {"9223372036854775807ns", INT64_MAX},
    };
    for (size_t i = 0; i < WP_COUNT(cases); i++) {
        int64_t ns = -1;
        assert_ok(wp_duration_parse(cases[i].text, &ns, &test_error));
        assert_int_equal(ns, cases[i].ns);
    }
}

static void a_bad_duration_is_refused_with_its_cause(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {NULL, "is not a duration"},
        {"", "Write it like 90s"},
        {"h", "\"h\" is not a duration"},
        {"nan", "is not a duration"},
        {"1,5h", "is not a duration"},
        {"1.2.3s", "is not a duration"},
        {"10:30", "is not a duration"},
        {"-5m", "negative"},
        {"3 months", "\"months\" is not a unit"},
        {"1h30", "has no unit"},
        {"5m5m", "smaller than the one before"},
        {"300000d", "too large"},
        {"9223372036854775808ns", "too large"},
        {"184467440737095516160000001ns", "too large"},
    };
    for (size_t i = 0; i < WP_COUNT(cases); i++) {
        int64_t ns = 7;
        assert_fails(wp_duration_parse(cases[i][0], &ns, &test_error), WP_INVALID, cases[i][1]);
        assert_int_equal(ns, 7);
    }
}

static void sizes_tell_decimal_from_binary_units(void **state) {
    (void)state;
    static const struct {
        const char *text;
        uint64_t bytes;
    } cases[] = {{"4096", 4096},   {"500MB", 500000000},    {"2 GiB", 2 * WP_GIB},
                 {"1.5kib", 1536}, {"1.49 gb", 1490000000}, {"5G", 5000000000},
                 {"12 bytes", 12}};
    uint64_t bytes = 0;
    for (size_t i = 0; i < WP_COUNT(cases); i++) {
        assert_ok(wp_size_parse(cases[i].text, &bytes, &test_error));
        assert_int_equal(bytes, cases[i].bytes);
    }
    assert_fails(wp_size_parse("5 GB 3 MB", &bytes, &test_error), WP_INVALID, "is not a size");
    assert_fails(wp_size_parse("5h", &bytes, &test_error), WP_INVALID, "\"h\" is not a unit");
    assert_fails(wp_size_parse("8EiB", &bytes, &test_error), WP_INVALID, "too large");
}

static void durations_are_written_with_two_units_at_most(void **state) {
    (void)state;
    char text[32];
    assert_string_equal(wp_duration_format(0, text), "0s");
    assert_string_equal(wp_duration_format(12, text), "12ns");
    assert_string_equal(wp_duration_format(SECOND / 4, text), "250ms");
    assert_string_equal(wp_duration_format(SECOND - 1, text), "1s");
    assert_string_equal(wp_duration_format(1050000000, text), "1.05s");
    assert_string_equal(wp_duration_format(60 * SECOND - 1, text), "1m");
    assert_string_equal(wp_duration_format(-90 * SECOND, text), "-1m30s");
    assert_string_equal(wp_duration_format(3600 * SECOND - 1, text), "1h");
    assert_string_equal(wp_duration_format(5410 * SECOND, text), "1h30m");
    assert_string_equal(wp_duration_format(180000 * SECOND, text), "2d2h");
    assert_string_equal(wp_duration_format(INT64_MIN, text), "-106752d");
}

static void sizes_are_written_with_three_digits_at_most(void **state) {
    (void)state;
    char text[32];
    assert_string_equal(wp_size_format(0, text), "0 B");
    assert_string_equal(wp_size_format(999, text), "999 B");
    assert_string_equal(wp_size_format(4096, text), "4.1 kB");
    assert_string_equal(wp_size_format(12345, text), "12.3 kB");
    assert_string_equal(wp_size_format(100000, text), "100 kB");
    assert_string_equal(wp_size_format(999500, text), "1 MB");
    assert_string_equal(wp_size_format(1493000000, text), "1.49 GB");
    assert_string_equal(wp_size_format(UINT64_MAX, text), "18.4 EB");
}

static const char *suggest(const char *word) {
    static const char *const known[] = {"ls",  "show",  "verify",      "prune",
                                        "pin", "unpin", "--keep-last", "--json"};
    const char *found = wp_word_suggest(word, known, WP_COUNT(known));
    return found ? found : "nothing";
}

static void a_misspelling_gets_the_nearest_word(void **state) {
    (void)state;
    assert_string_equal(suggest("verfy"), "verify");
    assert_string_equal(suggest("sl"), "ls");
    assert_string_equal(suggest("shwo"), "show");
    assert_string_equal(suggest("PRUNE"), "prune");
    assert_string_equal(suggest("upnin"), "unpin");
    assert_string_equal(suggest("--keep_lats"), "--keep-last");
    assert_string_equal(suggest("ver"), "verify");
}

static void an_unrelated_word_gets_no_suggestion(void **state) {
    (void)state;
    char long_word[2000] = {0};
    memset(long_word, 'a', sizeof long_word - 1);
    const char *const unrelated[] = {NULL, "", "x", "train", "--fast", long_word};
    for (size_t i = 0; i < WP_COUNT(unrelated); i++) {
        assert_string_equal(suggest(unrelated[i]), "nothing");
    }
    assert_null(wp_word_suggest("b", &unrelated[5], 1));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(durations_read_as_people_type_them),
        cmocka_unit_test(a_bad_duration_is_refused_with_its_cause),
        cmocka_unit_test(sizes_tell_decimal_from_binary_units),
        cmocka_unit_test(durations_are_written_with_two_units_at_most),
        cmocka_unit_test(sizes_are_written_with_three_digits_at_most),
        cmocka_unit_test(a_misspelling_gets_the_nearest_word),
        cmocka_unit_test(an_unrelated_word_gets_no_suggestion),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
