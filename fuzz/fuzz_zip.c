/* Zip archives. A member that passed its check must give the same bytes in any order of reads. */
#include "source/zip/zip.h"

#include "base/checked.h"
#include "support.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_MEMBER_BYTES = 1 << 20 };

static void read_member(wp_zip *zip, size_t member) {
    FUZZ_REQUIRE(wp_zip_find(zip, zip->members[member].name) >= member);
    wp_region region = wp_zip_region(zip, member);
    size_t size = wp_min(region.size, MAX_MEMBER_BYTES);
    uint8_t *whole = malloc(size + 1);
    FUZZ_REQUIRE(whole);
    wp_error error = {0};
    wp_status status = wp_region_read(&region, 0, whole, size, &error);
    fuzz_check_error(status, &error);
    for (size_t quarter = 4; status == WP_OK && quarter-- > 0;) {
        uint8_t piece[64];
        size_t offset = size * quarter / 4;
        size_t piece_bytes = wp_min(sizeof piece, size - offset);
        FUZZ_REQUIRE(wp_region_read(&region, offset, piece, piece_bytes, &error) == WP_OK);
        FUZZ_REQUIRE(memcmp(piece, whole + offset, piece_bytes) == 0);
    }
    free(whole);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    wp_error error = {0};
    wp_zip *zip = NULL;
    wp_region file = wp_region_of_memory("input", data, size);
    fuzz_check_error(wp_zip_open(&file, &zip, &error), &error);
    if (zip) {
        for (size_t i = 0; i < zip->count; i++) {
            read_member(zip, i);
        }
        fuzz_check_error(wp_zip_verify(zip, &error), &error);
    }
    wp_zip_close(zip);
    return 0;
}
