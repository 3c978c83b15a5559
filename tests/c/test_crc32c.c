#include "source/tensorflow/table.h"
#include "support/test.h"

#include <string.h>

/* The examples of RFC 3720, appendix B.4, and the usual check value. */
static void both_versions_give_the_published_values(void **state) {
    (void)state;
    uint32_t (*const versions[])(uint32_t, const void *, size_t) = {wp_crc32c, wp_crc32c_portable};
    for (size_t v = 0; v < 2; v++) {
        uint8_t bytes[32] = {0};
        assert_int_equal(versions[v](0, bytes, sizeof bytes), 0x8a9136aa);
        memset(bytes, 0xff, sizeof bytes);
        assert_int_equal(versions[v](0, bytes, sizeof bytes), 0x62a8ab43);
        for (size_t i = 0; i < sizeof bytes; i++) {
            bytes[i] = (uint8_t)i;
        }
        assert_int_equal(versions[v](0, bytes, sizeof bytes), 0x46dd794e);
        assert_int_equal(versions[v](0, "123456789", 9), 0xe3069283);
    }
}

static void a_checksum_can_be_extended_from_any_byte(void **state) {
    (void)state;
    uint8_t bytes[100];
    for (size_t i = 0; i < sizeof bytes; i++) {
        bytes[i] = (uint8_t)(i * 37 + 11);
    }
    uint32_t whole = wp_crc32c_portable(0, bytes, sizeof bytes);
    for (size_t cut = 0; cut <= sizeof bytes; cut++) {
        size_t rest = sizeof bytes - cut;
        assert_int_equal(wp_crc32c(wp_crc32c_portable(0, bytes, cut), bytes + cut, rest), whole);
        assert_int_equal(wp_crc32c_portable(wp_crc32c(0, bytes, cut), bytes + cut, rest), whole);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(both_versions_give_the_published_values),
        cmocka_unit_test(a_checksum_can_be_extended_from_any_byte),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
