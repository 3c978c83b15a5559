/* The input is a duration or a size as someone typed it. */
#include "support.h"

#include <stdlib.h>
#include <string.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    char *text = strndup((const char *)data, size);
    char shown[32];
    wp_error error = {0};
    FUZZ_REQUIRE(text);

    int64_t duration_ns = 0;
    wp_status status = wp_duration_parse(text, &duration_ns, &error);
    fuzz_check_error(status, &error);
    FUZZ_REQUIRE(status != WP_OK || (duration_ns >= 0 && *wp_duration_format(duration_ns, shown)));

    uint64_t size_bytes = 0;
    status = wp_size_parse(text, &size_bytes, &error);
    fuzz_check_error(status, &error);
    FUZZ_REQUIRE(status != WP_OK || *wp_size_format(size_bytes, shown));
    free(text);
    return 0;
}
